"""The comment with which `statewatch instrument` ends each statement, to say whose it is.

SQL that a model wrote could end in such a comment too. So the gate greets each client with a key
that no query can read, and a comment that repeats it counts under either kind of attribution. The
comment is cut off: PostgreSQL's errors, logs and views never show the key, and statements that
differ only in their run look alike to the gate's caches.
"""

import hmac
import re
import secrets
from typing import NamedTuple

from statewatch.gate import wire
from statewatch.runs.opening import RUN_ID

_KEY = secrets.token_hex(12).encode()
KEY_PARAMETER = wire.message(b"S", b"statewatch.gate\0%s\0" % _KEY)

_OPENING = b"\n/*statewatch='"
_TAG = re.compile(
    rb"\n/\*statewatch='(\w*)'(?:,run='(%s)')?" % RUN_ID.pattern.encode()
    + rb"(?:,traceparent='[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}')?\*/"
)


class RunTag(NamedTuple):
    run_id: str | None  # None says that the statement is no run's
    trace_id: str | None
    has_key: bool


def cut_tag(sql: bytes) -> tuple[bytes, RunTag | None]:
    """The SQL as its application wrote it, and the tag of all its statements."""
    start = sql.rfind(_OPENING) if sql.endswith(b"'*/") else -1
    if start < 0 or not (found := _TAG.fullmatch(sql, start)):
        return sql, None
    key, run_id, trace_id = found.groups(b"")
    has_key = hmac.compare_digest(key, _KEY)
    return sql[:start], RunTag(run_id.decode() or None, trace_id.decode() or None, has_key)
