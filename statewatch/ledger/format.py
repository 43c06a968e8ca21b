"""The stored form of an entry, which docs/reference/ledger.md describes.

An entry is one line of JSON: a small, flat head, then `data`. PostgreSQL parses the head alone.
"""

import hashlib
import re
from typing import Any

import orjson

VERSION = 1
WITH_REFERENCES = 2  # the format of an entry that names long values, which an earlier one may hold
ERASED_FORMAT = 3  # of what is left of an erased entry
DATA = b',"data":'
# Where a decision's rows begin. The space makes it unique: the serializer writes none of its own.
ROWS = b', "tables":'
GENESIS = bytes(32)  # what the first entry is chained to
# The keys of the head that `statewatch.entries` repeats as columns.
COLUMNS = (
    *("at", "kind", "agent", "run", "workflow", "ref", "decision", "rules", "ending", "verdict"),
    *("silent", "kinds", "broken", "origin", "task", "model", "rehearse", "started_at"),
    *("cost_usd", "calls", "last_call_failed", "records"),
)
# These are SQL about a row of `statewatch.entries`.
ERASED = f"""starts_with(entries.body, '{{"format":{ERASED_FORMAT},')"""
ERASED_BY = """
    substring(split_part(entries.body, ',"data":', 1) from ',"erased":([0-9]{1,18})$')::bigint
"""
_PLACE = """
    coalesce(
        (select hash from statewatch.entries as previous where previous.seq = entries.seq - 1),
        (select pruned_hash from statewatch.chain where pruned_seq = entries.seq - 1)
    ) || int8send(entries.seq)
"""
# Whether it matches its hash or, once erased, its erasure. It is taken to if the entry before is
# missing, which only `audit verify` can judge.
INTACT = f"""
    coalesce(case when {ERASED} then strpos(
        coalesce((
            select body from statewatch.entries as erasure
            where erasure.seq = {ERASED_BY} and erasure.kind = 'erasure'
        ), ''),
        encode(sha256({_PLACE} || entries.hash || convert_to(entries.body, 'UTF8')), 'hex')
    ) > 0 else entries.hash = sha256({_PLACE} || convert_to(entries.body, 'UTF8')) end, true)
"""

_IN_LINEAGE = ("kind", "decision", "ending", "verdict", "silent", "agent", "run", "workflow")
_LONGEST_LABEL = 500  # characters; at four bytes each, that still fits an index
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def link(previous: bytes, seq: int, body: bytes) -> bytes:
    """An entry's hash, as `statewatch.extend_chain` computes it."""
    digest = hashlib.sha256(previous + seq.to_bytes(8, "big", signed=True))
    digest.update(body)
    return digest.digest()


def descend(lineage: bytes, digest: bytes, head: dict[str, Any]) -> bytes:
    """The lineage after one more entry, as `statewatch.lineage` computes it."""
    facts = "\n".join([_as_column(head.get(name)) for name in _IN_LINEAGE])
    return hashlib.sha256(lineage + digest + facts.encode()).digest()


def _as_column(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else orjson.dumps(value).decode()


def head_of(body: bytes) -> dict[str, Any]:
    """Raises ValueError if `body` is no entry."""
    head: dict[str, Any] = orjson.loads(body[: body.index(DATA)] + b"}")
    return head


def label(text: str) -> str:
    """Text that a column can hold and index. All but the oddest stays as it is."""
    if len(text) <= _LONGEST_LABEL and text.isprintable():
        return text
    safe = text.encode(errors="backslashreplace").replace(b"\0", b"\\x00")
    if len(safe.decode()) <= _LONGEST_LABEL:
        return safe.decode()
    return f"{safe.decode()[: _LONGEST_LABEL - 19]}...{hashlib.sha256(safe).hexdigest()[:16]}"


def search_term(text: str) -> str:
    """As the lists `metadata` and `intents` of a head have it: in ASCII, for any database."""
    return text.encode("unicode_escape").decode()


def metadata_term(key: str, value: str) -> str:
    return search_term(f"{key}={value}")


def ascii_json(text: bytes) -> bytes:
    """The same JSON with escapes for all that is not ASCII, which every database can store."""
    if text.isascii():
        return text
    escaped = _NOT_ASCII.sub(
        lambda match: "\\u" + match[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u"),
        text.decode(),
    )
    return escaped.encode()
