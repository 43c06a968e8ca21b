"""Statements that would mean something else in a held run, whose clients share one session."""

import re
from collections.abc import Sequence

from statewatch.core.errors import QueryFailed
from statewatch.gate import wire
from statewatch.gate.backend import Backend
from statewatch.gate.statements import ClientStatement, Nature, Traits
from statewatch.gate.steps import RawStep, Step

_STRICT_LEVELS = ("serializable", "repeatable read")
_CALL = re.compile(r"(\w+)\"? ?\(")
_LOCK_CALL = re.compile(r"pg_(try_)?advisory_\w+|hashtext\w*|cast|md5|abs|substr|substring")
_SESSION_VERBS = (b"set", b"reset", b"listen", b"unlisten", b"close", b"discard", b"show")
STRANDED = (
    "this transaction wrote or locked something before its run, which is held in one transaction, "
    "was known, so it cannot see what the run has written. Roll it back and begin again."
)

_SAVE = Step("savepoint statewatch_reads")
_RESTORE = [Step("rollback to statewatch_reads"), Step("release statewatch_reads")]
# Whether this backend has a lock on a table that another has written, or on a parent of one.
_OVERLAP = """
with recursive written (relation) as (
    select relation from pg_catalog.pg_locks where pid = {pid} and mode = 'RowExclusiveLock'
    union
    select inhparent from written join pg_catalog.pg_inherits on inhrelid = relation
)
select from pg_catalog.pg_locks join written using (relation)
where pid = pg_catalog.pg_backend_pid() limit 1
"""


def is_only_session_lock(traits: Traits) -> bool:
    """It takes or frees an advisory lock and reads no table, so its client's own session serves."""
    if not traits.locks_session:
        return False
    text = traits.fingerprint.lower()
    reads = re.search(r"\b(?:from|table|into)\b", text)
    return not reads and all(_LOCK_CALL.fullmatch(name) for name in _CALL.findall(text))


def session_lock_among(statements: Sequence[ClientStatement]) -> ClientStatement | None:
    """The one that leads them to their client's own session, if none of them needs a table.

    Pools reset a connection with such a string.
    """
    locks = [each for each in statements if is_only_session_lock(each.traits)]
    if all(each in locks or each.traits.verb in _SESSION_VERBS for each in statements):
        return next(iter(locks), None)
    return None


def obstacle_to_visit(traits: Traits, isolation: str, *, others_inserted: bool) -> str | None:
    """Why a statement is refused in a visit whose transaction has asked for this isolation."""
    sets_modes = traits.kind in (Nature.BEGIN, Nature.MODES, Nature.SETTING)
    level = traits.isolation if sets_modes else isolation
    if level in _STRICT_LEVELS:
        return (
            f"this run is held in one READ COMMITTED transaction, and cannot give {level.upper()}. "
            "Use READ COMMITTED with SELECT ... FOR UPDATE, or a run that is not held."
        )
    if traits.locks_session:
        return (
            "the connections of a held run share a session, so this advisory lock would exclude "
            "none of them. Use pg_advisory_xact_lock, or take and free it in a statement of its "
            "own, outside a transaction that has written."
        )
    if traits.recalls_sequence and others_inserted:
        return (
            "the connections of a held run share a session, and another has inserted since, so "
            "currval and lastval could give its value. Use RETURNING."
        )
    return None


async def avoids_tables_of(pid: int | None, own: Backend, statement: ClientStatement) -> bool:
    """Whether a query reads no table that the backend `pid` has written. Parsing locks them."""
    if own.status == wire.IDLE:
        enter, leave = [Step("begin")], [Step("rollback")]
    else:
        enter, leave = [_SAVE], _RESTORE
    parse = RawStep(wire.definition(statement.text), parse_only=True)
    try:
        *_, overlap = await own.run([*enter, parse, Step(_OVERLAP.format(pid=int(pid or 0)))])
    except QueryFailed:  # such as a temporary table of the run, or a parameter of unknown type
        overlap = [b""]
    await own.run(leave)
    return not overlap
