"""What sidecars tell each other about open runs, by way of the ledger's database."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from statewatch.core.errors import Unavailable
from statewatch.core.model import Call, Run
from statewatch.ledger.decoding import decode_calls
from statewatch.ledger.encoding import Encoder
from statewatch.ledger.format import label
from statewatch.ledger.lease import Lease
from statewatch.ledger.link import LedgerLink

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.002, 0.1
_RUN_OF_TRACE = "select run from statewatch.shared_traces where id = %s"
_IS_SHARED_BY_ANOTHER = """
    select run.id
    from statewatch.open_runs as run join statewatch.sidecars on sidecars.id = run.sidecar
    where run.id = %s and run.sidecar <> %s and shares_runs and not ended and not revoked
"""
_CALLS = "select calls from statewatch.shared_runs where id = %s and calls is not null"
_LINE_UP = "select * from statewatch.line_up(%s, %s::text::xid8, %s, %s)"
_ARE_OVER = """
    select bool_and(pg_visible_in_snapshot(xid::xid8, pg_current_snapshot()))
    from unnest(%s::text[]) as xid
"""
# A closed run's traces stay for a day, so that a late job is still known for what it is.
_TIDY = """
    with closed as (
        update statewatch.shared_runs as shared set closed_at = now(), calls = null
        where closed_at is null
            and not exists (select from statewatch.open_runs where id = shared.id)
    )
    delete from statewatch.shared_runs where id in (
        select id from statewatch.shared_runs where closed_at < now() - interval '1 day'
        limit 5000 for update skip locked
    )
"""


class SharedRuns:
    """Implements `runs.ports.Sharing`, which says what each method promises."""

    def __init__(self, link: LedgerLink, lease: Lease, encoder: Encoder, patience: float) -> None:
        self._link, self._lease, self._encoder, self._patience = link, lease, encoder, patience

    async def share_call(self, run: Run, trace_id: str, in_flight: Sequence[Call]) -> bool:
        given = [label(run.id), trace_id, self._encoder.calls(in_flight).decode()]
        return bool(await self._link.value("select statewatch.share_call(%s, %s, %s)", given))

    async def run_id_of_trace(self, trace_id: str) -> str | None:
        found = await self._link.rows(_RUN_OF_TRACE, [trace_id])
        return found[0][0] if found else None

    async def is_open_elsewhere(self, run_id: str) -> bool:
        return bool(await self._link.rows(_IS_SHARED_BY_ANOTHER, [label(run_id), self._lease.id]))

    async def calls_in_flight(self, run_id: str) -> list[Call]:
        found = await self._link.rows(_CALLS, [label(run_id)])
        return decode_calls(found[0][0]) if found else []

    async def line_up_as_guest(self, run_id: str, xid: str | None) -> bool:
        return await self._line_up(run_id, xid, is_guest=True) is not None

    async def line_up(self, run_id: str, xid: str | None = None, *, closes: bool = False) -> int:
        return await self._line_up(run_id, xid, closes=closes) or 0

    async def tidy(self) -> None:
        with suppress(Unavailable):
            await self._link.rows(_TIDY)

    async def _line_up(
        self, run_id: str, xid: str | None, *, is_guest: bool = False, closes: bool = False
    ) -> int | None:
        found = await self._link.rows(_LINE_UP, [label(run_id), xid, is_guest, closes])
        if not found:
            return None
        [(guest_commits, earlier)] = found
        if earlier and guest_commits:  # without guests, the owner orders the commits itself
            await self._wait_for(earlier)
        return int(guest_commits)

    async def _wait_for(self, xids: list[str]) -> None:
        deadline, pause = time.monotonic() + self._patience, _POLL_SECONDS
        while not await self._link.value(_ARE_OVER, [xids]):
            if time.monotonic() > deadline:
                raise Unavailable("An earlier commit of the run is still under way.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
