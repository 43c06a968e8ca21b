"""Undos in the ledger: an entry `undo_begun`, and then `undo` or `undo_failed`."""

from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from psycopg import errors

from statewatch.core import jsontext
from statewatch.core.model import RunUndo
from statewatch.ledger.decoding import decode_undo
from statewatch.ledger.format import INTACT, label
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.reading import UNREADABLE, SyncConnection, catch_up

_ENDING = f"""
    select min(seq) filter (where ending is not null), bool_and({INTACT})
    from statewatch.entries where run = %s
"""
_CLAIM = "select cluster, xid::text, done from statewatch.undos where ending = %s"
_LATEST = f"""
    select body from statewatch.entries where {INTACT} and seq = (
        select max(seq) filter (where kind in ('undo', 'undo_begun', 'undo_failed'))
        from statewatch.entries where run = %s
    )
"""


class UndoClaim(NamedTuple):
    """The transaction that puts a run's rows back."""

    cluster: int  # PostgreSQL's system identifier
    xid: str
    done: bool = False


def ending_of(connection: SyncConnection, run_id: str) -> tuple[int | None, bool]:
    """The entry that ended a run, and whether all of the run's entries match their hashes."""
    [(ending, intact)] = connection.execute(_ENDING, [label(run_id)])
    return ending, intact


def claim_on(connection: SyncConnection, ending: int) -> UndoClaim | None:
    row = connection.execute(_CLAIM, [ending]).fetchone()
    return UndoClaim(*row) if row else None


def begin(connection: SyncConnection, ending: int, claim: UndoClaim, undo: RunUndo) -> bool:
    """False if the run has an undo already."""
    query = "select statewatch.begin_undo(%s, %s, %s::xid8, %s::jsonb)"
    try:
        with connection.transaction():
            # The rows commit next, and a crash must not keep them and lose the claim.
            connection.execute("set local synchronous_commit = on")
            connection.execute(query, [ending, claim.cluster, claim.xid, stored(undo)])
    except errors.UniqueViolation:
        return False
    return True


def settle(
    connection: SyncConnection, ending: int, claim: UndoClaim, undo: RunUndo, *, committed: bool
) -> None:
    query = "select statewatch.settle_undo(%s, %s::xid8, %s, %s::jsonb)"
    connection.execute(query, [ending, claim.xid, committed, stored(undo)])
    catch_up(connection)


def stored(undo: RunUndo) -> str:
    """Its state and time are those of its entry."""
    fields = {name: value for name, value in asdict(undo).items() if name not in ("state", "at")}
    return jsontext.dumps(fields).decode()


async def latest(link: LedgerLink, run_id: str) -> RunUndo | None:
    """None also if its entry is damaged. Raises Unavailable."""
    for (body,) in await link.rows(_LATEST, [label(run_id)]):
        with suppress(*UNREADABLE):
            return decode_undo(jsontext.loads(body))
    return None
