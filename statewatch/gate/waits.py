"""Breaking off SQL that waits for too long on the row locks of a held run.

That run may itself be waiting for its turn at the tool server, a cycle that PostgreSQL cannot see.
"""

from collections.abc import Iterable
from contextlib import suppress

from statewatch.core import sqlstates
from statewatch.core.errors import Unavailable
from statewatch.gate import wire
from statewatch.gate.backend import Backend
from statewatch.gate.services import Services

# The advisory lock by which a held transaction is known, whichever sidecar holds it.
HELD_MARK = (1937006964, 1)

_STUCK = f"""
with recursive waits (waiter, blocker) as (
    select pid, unnest(pg_blocking_pids(pid)) from pg_locks
    where pid = any (%s) and waitstart < clock_timestamp() - %s * interval '1 second'
    union
    select waiter, unnest(pg_blocking_pids(blocker)) from waits
)
select distinct waiter from waits join pg_locks on pid = blocker
where locktype = 'advisory' and (classid, objid) = {HELD_MARK} and waiter <> blocker
"""


class Watchdog:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._waiting: dict[Backend, int] = {}

    async def look(self, backends: Iterable[Backend]) -> None:
        """PostgreSQL is asked only about backends that have not moved since the last look."""
        earlier = self._waiting
        self._waiting = {backend: backend.flushes for backend in backends if backend.pending}
        stalled = {b.pid: b for b, flushes in self._waiting.items() if earlier.get(b) == flushes}
        if not stalled:
            return
        seconds = self._services.settings.limits.held_wait_seconds
        text = (
            f"statewatch: waited more than {seconds:g} s for rows that a run in progress has "
            "locked (limits.held_wait_seconds)"
        )
        with suppress(Unavailable):
            async with self._services.database.own.use() as connection:
                cursor = await connection.execute(_STUCK, [list(stalled), seconds])
                for (pid,) in await cursor.fetchall():
                    backend = stalled[pid]
                    if backend.pending and backend.flushes == earlier[backend]:
                        backend.instead_of_cancel = wire.report(
                            "ERROR", sqlstates.LOCK_NOT_AVAILABLE, text
                        )
                        backend.cancel()
