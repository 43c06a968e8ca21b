"""The two kinds of tag, apart from any driver.

The gate makes itself known in its greeting, and gets a comment at the end of each statement. It is
part of the statement's text, so no cache of prepared statements can mix runs up.

Any other connection gets a message in the WAL, just before the commit. There no rollback to a
savepoint can take it away, and PostgreSQL knows by then whether the transaction has written.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from statewatch.instrument.hooking import warn
from statewatch.instrument.origins import current_origin, knows_requests

GATE_PARAMETER = "statewatch.gate"

# Asked once on a connection, since a message that fails would take its transaction with it.
CAN_EMIT = """select (pg_catalog.current_setting('wal_level') = 'logical'
    or pg_catalog.pg_is_in_recovery())
  and pg_catalog.bool_and(pg_catalog.has_function_privilege(oid, 'execute'))
from pg_catalog.pg_proc where proname = 'pg_logical_emit_message'"""

# What a procedure or a DO block that commits gets, when it is run in a transaction block.
INVALID_TERMINATION = "2D000"

_MAY_WRITE = {
    *("insert", "update", "delete", "merge", "copy", "truncate", "call", "do"),
    *("select", "with", "values", "table", "execute", "explain", "declare", "fetch"),
}
_TOKEN = re.compile(
    r"""--[^\n\r]*|(?P<comment>/\*)|[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"
    |(?P<quote>\$(?:[^\W\d]\w*)?\$).*?(?P=quote)|(?P<word>[^\W\d][\w$]*)|(?P<end>;)""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")


def comment_for(gate_key: str) -> str:
    """On a line of its own, in case the statement ends in a comment."""
    origin = current_origin()
    if not (origin or knows_requests()):
        warn("SQL that comes before any MCP or HTTP request of a known kind is not tagged")
        return ""
    run = f",run='{origin.run_id}'" if origin else ""
    trace = f",traceparent='{origin.traceparent}'" if origin and origin.traceparent else ""
    return f"\n/*statewatch='{gate_key if gate_key.isalnum() else ''}'{run}{trace}*/"


def message_for(run_id: str) -> str:
    return (
        f"select pg_catalog.pg_logical_emit_message(true, 'statewatch', '{run_id}'::text) "
        "where pg_catalog.txid_current_if_assigned() is not null"
    )


class MessagePlan(NamedTuple):
    """What a driver has to do around the application's SQL."""

    sql: str  # as it is to be sent
    before: str | None = None
    # If it is given, `before` began a block. It ends that block, unless the SQL has failed.
    after: str | None = None
    added: tuple[int, ...] = ()  # which of the results of `sql` the application must not see
    may_commit: bool = False  # so it may have to be sent again, without the block


class Messages:
    """Plans the WAL messages of one connection."""

    def __init__(self) -> None:
        self.can_emit: bool | None = None  # None until the driver has asked CAN_EMIT
        self.owner: str | None = None  # the run whose statement was the open transaction's last

    def learn(self, can_emit: bool) -> None:
        self.can_emit = can_emit
        if not can_emit:
            warn(
                "a run's SQL is not tagged: its connection leads neither to the gate nor to a "
                "database with wal_level=logical where it may call pg_logical_emit_message"
            )

    def concerns(self, run_id: str | None) -> bool:
        return bool(run_id or self.owner) and self.can_emit is not False

    def plan(self, sql: str, run_id: str | None, *, in_block: bool) -> MessagePlan | None:
        """None if the SQL can go as it is. `in_block` is false if it would commit by itself."""
        if not in_block:
            self.owner = None
        statements = list(_statements(sql))
        verbs = [verb for _, verb in statements]
        if not (in_block or {"begin", "commit", "rollback"}.intersection(verbs)):
            # In a block, a DECLARE that has to fail would pass.
            if not (run_id and _MAY_WRITE.intersection(verbs)) or verbs == ["declare"]:
                return None
            may_commit = verbs in (["call"], ["do"])
            return MessagePlan(
                sql, "begin", f"{message_for(run_id)}; commit", may_commit=may_commit
            )
        messages: dict[int, str] = {}  # by the number of the statement that each must precede
        for number, verb in enumerate(verbs):
            is_handed_on = verb in _MAY_WRITE and run_id != self.owner
            if self.owner and (verb == "commit" or is_handed_on):
                messages[number] = message_for(self.owner)
            if verb in ("begin", "commit", "rollback"):
                in_block = verb == "begin"
                self.owner = self.owner if in_block else None
            elif verb in _MAY_WRITE:
                self.owner = run_id
        before = messages.pop(0, None)
        if self.owner and not in_block:
            self.owner = None
            warn("a string of statements goes on after its last COMMIT, and that part is untagged")
        for number in sorted(messages, reverse=True):
            start = statements[number][0]
            sql = f"{sql[:start]}{messages[number]};{sql[start:]}"
        added = tuple(number + earlier for earlier, number in enumerate(sorted(messages)))
        return MessagePlan(sql, before, added=added) if before or added else None


def _statements(sql: str) -> Iterator[tuple[int, str]]:
    """Where each begins, and its verb."""
    start = position = 0
    words: list[str] = []
    has_several = ";" in sql.rstrip("; \n")
    while (has_several or len(words) < 3) and (token := _TOKEN.search(sql, position)):
        position = _end_of_comment(sql, token.start()) if token["comment"] else token.end()
        if token["word"]:
            words.append(token["word"].lower())
        elif token["end"] and not _is_in_function_body(words):
            if words:
                yield start, _verb(words)
            start, words = position, []
    if words:
        yield start, _verb(words)


def _verb(words: list[str]) -> str:
    """`begin`, `commit` and `rollback` stand for all that begins or ends a transaction."""
    if words[0] in ("commit", "rollback") and {"to", "prepared"}.intersection(words[1:3]):
        return ""
    if words[:2] == ["prepare", "transaction"]:
        return "commit"
    return {"start": "begin", "end": "commit", "abort": "rollback"}.get(words[0], words[0])


def _is_in_function_body(words: list[str]) -> bool:
    if words[:1] != ["create"] or "atomic" not in words:
        return False
    return words.count("end") <= words.count("case")


def _end_of_comment(sql: str, start: int) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(sql)


def warn_of_own_commits() -> None:
    warn("a procedure or DO block that commits by itself cannot be tagged in the WAL")
