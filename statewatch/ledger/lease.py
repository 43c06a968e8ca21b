"""A sidecar's hold on its runs and its gate key."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import structlog

from statewatch.core.errors import Conflict, Unavailable
from statewatch.core.model import Run
from statewatch.ledger.format import label
from statewatch.ledger.joint import JointStatement
from statewatch.ledger.link import LedgerLink

log = structlog.get_logger()

_LONGEST_BEAT_SECONDS, _RETRY_SECONDS, _GRACE_SECONDS = 5.0, 0.5, 2.0
_REGISTER = """
    insert into statewatch.sidecars (id, agent, expires_at, shares_runs, asked_to_share)
    values (%s, %s, now() + %s * interval '1 second', %s, case when %s then false end)
    on conflict do nothing
"""
# In the order of their ids, so that two sidecars that claim the same ones cannot deadlock.
_OPEN_RUNS = """
    select answer from (
        select n, statewatch.open_run(run, sidecar, started, entry) as answer
        from unnest(%s::text[], %s::text[], %s::timestamptz[], %b::bytea[])
            with ordinality as given (run, sidecar, started, entry, n)
        order by run
    ) as opened order by n
"""
_GIVE_UP = """
    with keys as (delete from statewatch.gate_keys where sidecar = %(id)s)
    delete from statewatch.sidecars where id = %(id)s
"""
_REVOKE = "update statewatch.sidecars set revoked = true where id = %s"
_RELEASE = "update statewatch.open_runs set sidecar = null where id = %s and started_at = %s"
_OPEN = "select id, started_at from statewatch.open_runs where sidecar = %s and not ended"
_ORPHANED = """
    not ended
    and not exists (select from statewatch.sidecars where id = run.sidecar and not revoked)
"""
_ANYTHING_EXPIRED = f"""
    select exists (select from statewatch.sidecars where not revoked and expires_at < now())
        or exists (select from statewatch.open_runs as run where {_ORPHANED})
"""
_NEXT_ORPHAN = f"""
    select id, sidecar, exists (
        select from statewatch.sidecars where id = run.sidecar and taking_over = run.id
    )
    from statewatch.open_runs as run where {_ORPHANED} limit 1
"""
_CLAIM = """
    with claimed as (
        update statewatch.open_runs as run set sidecar = %(me)s
        where id = %(run)s and sidecar is not distinct from %(owner)s and not ended returning id
    )
    update statewatch.sidecars set taking_over = claimed.id from claimed where sidecars.id = %(me)s
"""
_MINE = "select id from statewatch.open_runs where id = %s and sidecar = %s and not ended"


class ClaimedRun(NamedTuple):
    id: str
    deadly: bool  # its last owner died while taking it over


class Lease:
    def __init__(
        self, link: LedgerLink, agent: str, seconds: float, on_change: Callable[[bool], None]
    ) -> None:
        """`on_change` is told of each new id, and whether an earlier lease was lost."""
        self.id = ""
        self.gate_secret = secrets.token_bytes(32)
        self.shares_runs = False  # whether other sidecars may judge commits of its runs
        self.can_share = False  # whether they may once one of them has asked
        self.failing = False
        self.losses = 0
        self._lasts_until = 0.0  # by `time.monotonic`
        self._link, self._agent, self._seconds, self._on_change = link, agent, seconds, on_change
        self._beat = min(seconds / 3, _LONGEST_BEAT_SECONDS)
        self._open_runs = JointStatement(link, _OPEN_RUNS)
        self._forfeited = False
        self._doubtful: set[tuple[str, datetime]] = set()  # runs that may or may not be open
        self._claiming: ClaimedRun | None = None  # kept, in case the reply to a claim is lost
        self._steady_from = 0.0
        self._renewing, self._wake = asyncio.Lock(), asyncio.Event()

    @property
    def is_current(self) -> bool:
        return time.monotonic() < self._lasts_until

    async def renew(self) -> None:
        """Extend the lease, or take a new one if there is none."""
        async with self._renewing:
            if self._forfeited:
                await self._link.rows(_REVOKE, [self.id])
                self._forfeited = False
            if not (self.id and await self._extend(self.id)):
                await self._take_new()
            for run in list(self._doubtful):
                await self._link.rows(_RELEASE, run)
                self._doubtful.discard(run)

    async def keep_renewing(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self.failing else self._beat):
                    await self._wake.wait()
            self._wake.clear()
            try:
                await self.renew()
            except Unavailable as error:
                if not self.failing:
                    log.warning("the lease cannot be renewed", reason=str(error))
                self.failing = True
                continue
            if self.failing:
                # The others may have been cut off too, and need a moment to renew theirs.
                self.failing, self._steady_from = False, loop.time() + _GRACE_SECONDS
                log.info("the ledger is back")

    def check_soon(self) -> None:
        self._wake.set()

    def forfeit(self) -> None:
        """Let go of every open run, as a crash would."""
        self._forfeited = True

    async def give_up(self) -> None:
        await self._link.rows(_GIVE_UP, {"id": self.id})

    async def open(self, run: Run, encode: Callable[[], bytes]) -> None:
        answer = await self._try_open(run, encode())
        if answer == "no lease":
            await self.renew()
            answer = await self._try_open(run, encode())
        if answer == "taken":
            raise Conflict(f"There is already a run {run.id!r}. Give each run an id of its own.")
        if answer != "opened":
            raise Unavailable("This sidecar has lost its lease on the ledger. Try again.")

    async def strays(self, is_known: Callable[[str], bool]) -> list[tuple[str, datetime]]:
        """The runs that the ledger has as open under this lease, and that nobody here knows."""
        return [run for run in await self._link.rows(_OPEN, [self.id]) if not is_known(run[0])]

    async def release(self, runs: Iterable[tuple[str, datetime]]) -> None:
        for run in runs:
            await self._link.rows(_RELEASE, run)

    async def has_orphans(self) -> bool:
        if self.failing or asyncio.get_running_loop().time() < self._steady_from:
            return False
        return bool(self._claiming or await self._link.value(_ANYTHING_EXPIRED))

    async def claim(self) -> ClaimedRun | None:
        """Take over one run whose lease has ended. It is returned again until `claimed`."""
        await self.renew()  # so that its own lease is not among the expired
        await self._link.rows("select statewatch.revoke_expired_leases()")
        while not (self._claiming and await self._link.rows(_MINE, [self._claiming.id, self.id])):
            self._claiming = None
            if not (found := await self._link.rows(_NEXT_ORPHAN)):
                break
            [(run_id, owner, deadly)] = found
            self._claiming = ClaimedRun(run_id, deadly)
            await self._link.rows(_CLAIM, {"me": self.id, "run": run_id, "owner": owner})
        return self._claiming

    def claimed(self) -> None:
        self._claiming = None

    async def _try_open(self, run: Run, entry: bytes) -> str:
        key = (label(run.id), run.started_at)
        try:
            answer: str = (await self._open_runs.row(key[0], self.id, key[1], entry))[0]
        except BaseException as error:
            # With no cause, the statement was never sent.
            if error.__cause__ or not isinstance(error, Unavailable):
                self._doubtful.add(key)
            raise
        return answer

    async def _extend(self, lease_id: str) -> bool:
        key = hashlib.sha256(self.gate_secret).digest()
        query = "select statewatch.renew_lease(%s, %s, %s)"
        until = time.monotonic() + self._seconds
        extended = bool(await self._link.value(query, [lease_id, self._seconds, key]))
        self._lasts_until = until if extended else 0.0
        return extended

    async def _take_new(self) -> None:
        lost, new_id = bool(self.id), secrets.token_hex(8)
        terms = [label(self._agent), self._seconds, self.shares_runs, self.can_share]
        await self._link.rows(_REGISTER, [new_id, *terms])
        self.id = new_id
        if lost:
            self.losses += 1
            log.error("the lease was lost, and with it the runs that were open")
        # The runs are dropped before the gate key is back, so that none of them can commit.
        self._on_change(lost)
        await self._extend(new_id)
