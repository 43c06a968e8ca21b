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
from statewatch.ledger.joint import JointStatement
from statewatch.ledger.lease import Lease
from statewatch.ledger.link import LedgerLink

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.002, 0.1
_AGREEMENT_SECONDS = 5
_RUN_OF_TRACE = "select run from statewatch.shared_traces where id = %s"
_CAN_SHARE = "(shares_runs or asked_to_share is not null) and not revoked"
_OTHER_OWNER = f"""
    select sidecars.id, shares_runs
    from statewatch.open_runs as run join statewatch.sidecars on sidecars.id = run.sidecar
    where run.id = %s and run.sidecar <> %s and not ended and {_CAN_SHARE}
"""
_ASK = "update statewatch.sidecars set asked_to_share = true where id = %s and not asked_to_share"
_YET_TO_SHARE = f"""
    select id from statewatch.sidecars
    where id <> %s and not shares_runs and {_CAN_SHARE} and expires_at > now()
"""
_AGREE = "update statewatch.sidecars set shares_runs = true where id = %s"
_LOOK_AROUND = f"""
    select bool_or(id <> %(me)s), bool_or(id = %(me)s and asked_to_share and not shares_runs)
    from statewatch.sidecars where {_CAN_SHARE}
"""
_SHARE_WORKFLOW = """
    insert into statewatch.shared_runs (id, workflow) values (%s, %s) on conflict do nothing
"""
_WORKFLOW = "select workflow from statewatch.shared_runs where id = %s"
_CALLS = "select calls from statewatch.shared_runs where id = %s and calls is not null"
# In the order of their traces, so that two sidecars that claim the same ones cannot deadlock.
_SHARE_CALLS = """
    select is_own from (
        select n, statewatch.share_call(run, trace, calls) as is_own
        from unnest(%s::text[], %s::text[], %s::text[])
            with ordinality as given (run, trace, calls, n)
        order by trace, n
    ) as shared order by n
"""
_LINE_UP_OWN = """
    select guests, earlier
    from unnest(%s::text[], %s::text[], %s::boolean[]) with ordinality as given (run, xid, last, n),
        statewatch.line_up(run, xid::xid8, false, last)
    order by n
"""
# Each by itself: two sidecars that locked several of the same runs at once could deadlock.
_LINE_UP_AS_GUEST = "select * from statewatch.line_up(%s, %s::text::xid8, true, false)"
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
        self.has_peers = False
        self._share_calls = JointStatement(link, _SHARE_CALLS)
        self._line_up_own = JointStatement(link, _LINE_UP_OWN)

    async def is_asked(self) -> bool:
        [(has_peers, is_asked)] = await self._link.rows(_LOOK_AROUND, {"me": self._lease.id})
        self.has_peers = bool(has_peers)
        return bool(is_asked)

    async def agree(self) -> None:
        self._lease.shares_runs = True
        await self._link.rows(_AGREE, [self._lease.id])

    async def share_call(self, run: Run, trace_id: str | None, in_flight: Sequence[Call]) -> bool:
        if not run.is_whole_job:
            await self._link.rows(_SHARE_WORKFLOW, [label(run.id), label(run.workflow)])
        given = [label(run.id), trace_id, self._encoder.calls(in_flight).decode()]
        return bool((await self._share_calls.row(*given))[0])

    async def run_id_of_trace(self, trace_id: str) -> str | None:
        found = await self._link.rows(_RUN_OF_TRACE, [trace_id])
        return found[0][0] if found else None

    async def is_open_elsewhere(self, run_id: str) -> bool:
        deadline = time.monotonic() + _AGREEMENT_SECONDS
        while found := await self._link.rows(_OTHER_OWNER, [label(run_id), self._lease.id]):
            [(owner, shares_runs)], self.has_peers = found, True
            if shares_runs:
                return True
            await self._ask([owner], deadline)
        return False

    async def workflow_of_lone_call(self, run_id: str) -> str | None:
        deadline = time.monotonic() + _AGREEMENT_SECONDS
        while True:
            silent = await self._link.rows(_YET_TO_SHARE, [self._lease.id])
            found = await self._link.rows(_WORKFLOW, [label(run_id)])
            if found or not silent:
                return found[0][0] if found else None
            await self._ask([sidecar for (sidecar,) in silent], deadline)

    async def calls_in_flight(self, run_id: str) -> list[Call]:
        found = await self._link.rows(_CALLS, [label(run_id)])
        return decode_calls(found[0][0]) if found else []

    async def line_up_as_guest(self, run_id: str, xid: str | None) -> bool:
        found = await self._link.rows(_LINE_UP_AS_GUEST, [label(run_id), xid])
        if found:
            await self._wait_for(found[0][1])
        return bool(found)

    async def line_up(self, run_id: str, xid: str | None = None, *, closes: bool = False) -> int:
        guest_commits, earlier = await self._line_up_own.row(label(run_id), xid, closes)
        if guest_commits:  # without guests, the owner orders the commits itself
            await self._wait_for(earlier)
        return int(guest_commits)

    async def tidy(self) -> None:
        with suppress(Unavailable):
            await self._link.rows(_TIDY)

    async def _ask(self, sidecars: Sequence[str], deadline: float) -> None:
        if time.monotonic() > deadline:
            raise Unavailable("That sidecar does not answer.")
        for sidecar in sidecars:
            await self._link.rows(_ASK, [sidecar])
        await asyncio.sleep(_LONGEST_POLL_SECONDS)

    async def _wait_for(self, xids: list[str]) -> None:
        deadline, pause = time.monotonic() + self._patience, _POLL_SECONDS
        while xids and not await self._link.value(_ARE_OVER, [xids]):
            if time.monotonic() > deadline:
                raise Unavailable("An earlier commit of the run is still under way.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
