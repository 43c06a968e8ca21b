"""Removing old entries, and telling why the others stay."""

from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

import psycopg

from statewatch.ledger.filters import IS_UNRESOLVED
from statewatch.ledger.reading import SyncConnection
from statewatch.ledger.verifying import prune_waits

StopCause = Literal["end", "cutoff", "open_run", "live_approval", "run_goes_on"]

# The first entry that stays, but for a checkpoint that is kept to vouch for the cut.
_FIRST_KEPT = """
    select seq, at, run, exists (select from statewatch.open_runs where id = first.run),
        (
            select min(id) from statewatch.approvals
            where run = first.run and expires_at > now() and state <> 'used'
        ),
        (select max(at) from statewatch.entries where run = first.run)
    from statewatch.entries as first
    where seq > %(cut)s and seq <= %(tip)s
        and not (seq = %(cut)s + 1 and kind = 'checkpoint' and at < %(before)s)
    order by seq limit 1
"""


class Pruned(NamedTuple):
    entries: int
    cause: StopCause
    why: str  # it stopped there
    run: str | None = None  # that is in the way
    unresolved: int = 0  # runs that go while they are in the queue


def prune(connection: SyncConnection, before: datetime, *, dry_run: bool) -> Pruned:
    connection.execute("set statement_timeout = 0")
    [(start, tip)] = connection.execute("select pruned_seq, seq from statewatch.chain")
    queued = connection.execute(f"select seq from statewatch.alarms where {IS_UNRESOLVED}")
    [(count,)] = connection.execute("select statewatch.prune(%s, %s)", [before, dry_run])
    unresolved = sum(seq <= start + count for (seq,) in queued)
    places = {"cut": start + count, "tip": tip, "before": before}
    first_kept = connection.execute(_FIRST_KEPT, places).fetchone()
    return _explained(count, first_kept, before)._replace(unresolved=unresolved)


def _explained(count: int, first_kept: tuple[Any, ...] | None, before: datetime) -> Pruned:
    if first_kept is None:
        return Pruned(count, "end", "That is the whole ledger.")
    seq, at, run, is_open, approval, run_lasts = first_kept
    stopped = f"It stops at entry {seq}, of {at:%Y-%m-%d %H:%M:%S} UTC"
    if at >= before:
        return Pruned(count, "cutoff", f"{stopped}, which is not before the cutoff.")
    if is_open:
        why = f"run {run!r} is still open. Finish it, or start a sidecar to end it if its own died"
        return Pruned(count, "open_run", f"{stopped}: {why}.", run)
    if approval:
        why = f"run {run!r} asked for approval {approval}, which is neither used nor expired"
        return Pruned(count, "live_approval", f"{stopped}: {why}.", run)
    why = f"run {run!r} stays whole, and has entries until {run_lasts or at:%Y-%m-%d %H:%M:%S} UTC"
    return Pruned(count, "run_goes_on", f"{stopped}: {why}.", run)


def seal_prunes(connection: SyncConnection) -> bool:
    """After a prune of a ledger that may have been too full to take the record of it.

    Whether no record waits any more. If one does, a sidecar seals it once there is room.
    """
    if prune_waits(connection):
        with suppress(psycopg.errors.DiskFull):
            connection.execute("vacuum statewatch.entries")  # which skips it, but for its owner
        connection.execute("select statewatch.seal_prunes()")
    return not prune_waits(connection)
