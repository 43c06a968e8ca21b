"""The ledger as a sidecar uses it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

from statewatch.config.settings import Settings
from statewatch.core.errors import Unavailable
from statewatch.core.model import (
    Approval,
    ApprovalNeed,
    Call,
    Decision,
    Run,
    RunResolution,
    RunUndo,
)
from statewatch.core.redaction import Redaction
from statewatch.database.lines import Patience
from statewatch.ledger import resolutions, undos
from statewatch.ledger.announcing import Announcer
from statewatch.ledger.asking import Asker
from statewatch.ledger.checkpoints import load_private_key
from statewatch.ledger.encoding import Encoder
from statewatch.ledger.format import ERASED, label
from statewatch.ledger.indexer import Indexer
from statewatch.ledger.inferences import Inferences
from statewatch.ledger.lease import Lease
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.loading import Loader
from statewatch.ledger.outbox import Outbox
from statewatch.ledger.reading import INSTALLED, explain
from statewatch.ledger.reviews import ReviewQueue
from statewatch.ledger.sealer import UNSEALED_SECONDS, Sealer
from statewatch.ledger.shared import SharedRuns

if TYPE_CHECKING:
    from statewatch.policy import PolicySet

log = structlog.get_logger()

_WRITE_SECONDS, _SEAL_SECONDS, _CLOSE_SECONDS = 10, 60, 8
_CLOSE_TRIES, _CLOSE_PAUSE_SECONDS = 3, 0.3
_TAKE_UTF8 = ("UTF8", "SQL_ASCII")  # the server encodings that store any text
_COMMITS = """
    select count(*) from statewatch.entries
    where run = %s and kind = 'decision'
        and (split_part(body, ',"data":', 1) || '}')::json ->> 'committed' = 'true'
"""
_IS_ERASED = f"""
    select bool_or(ending is not null and {ERASED}) from statewatch.entries where run = %s
"""


class LedgerStore:
    """Implements `runs.ports.Store`, which says what each method promises.

    It holds two connections, so that sealing or loading a large run never delays a write or the
    lease.
    """

    def __init__(self, settings: Settings, redaction: Redaction) -> None:
        self.on_lease_lost: Callable[[], None] | None = None
        self._settings = settings
        url, agent = settings.ledger, settings.agent
        lease_seconds = settings.limits.lease_seconds
        self._writer = LedgerLink(url.get_secret_value(), Patience(_WRITE_SECONDS, lease_seconds))
        self._reader = LedgerLink(url.get_secret_value(), Patience(_SEAL_SECONDS, lease_seconds))
        self._connects_seen = 1  # of the writer, when it last looked for lost endings
        self.unsealed_seconds = 0.0  # how long the oldest entry has been waiting
        self._encoder = Encoder(agent, redaction)
        self._lease = Lease(self._writer, agent, lease_seconds, self._new_lease)
        self._lease.shares_runs, self._lease.can_share = settings.shares_runs, settings.has_gate
        patience = settings.limits.judge_seconds + _WRITE_SECONDS
        self.shared = SharedRuns(self._writer, self._lease, self._encoder, patience)
        self.inferences = Inferences(self._writer)
        self._outbox = Outbox(self._writer, self._encoder, self._lease)
        self._loader = Loader(self._reader, settings.limits.run_bytes)
        self._sealer = Sealer(
            self._reader,
            agent,
            load_private_key(settings.signing_key) if settings.signing_key else None,
            lambda data: self._outbox.add(lambda: self._encoder.event("checkpoint", data)),
        )
        database = settings.database.get_secret_value() if settings.database else None
        self._indexer = Indexer(self._reader, database, lambda: self._sealer.sealed)
        self.reviews = ReviewQueue(self._reader, self._lease, agent)
        self._asker = Asker(settings, redaction, self._writer, self._encoder, self._count_request)
        self._announcer = Announcer(settings.alarms, self._reader, agent)
        self._policies_noted = 0  # the place of the latest load in the outbox
        self._claiming = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self.gate_secret = self._lease.gate_secret

    @property
    def pending_approvals(self) -> int:
        """Of this agent, on all of its sidecars."""
        return self._sealer.pending_approvals

    @property
    def healthy(self) -> bool:
        running = bool(self._tasks) and not any(task.done() for task in self._tasks)
        return running and not (self._lease.failing or self._outbox.failing)

    @property
    def holds_lease(self) -> bool:
        return self._lease.is_current

    @property
    def leases_lost(self) -> int:
        return self._lease.losses

    @property
    def is_behind(self) -> bool:
        """Whether sealing fails, or has left an entry waiting for longer than the lease."""
        return self._sealer.failing or self.unsealed_seconds > self._settings.limits.lease_seconds

    async def measure_backlog(self) -> None:
        """Not on the sealer's connection, which may be what is stuck."""
        with suppress(Unavailable):
            self.unsealed_seconds = await self._writer.value(UNSEALED_SECONDS)

    def cut(self) -> None:
        self._writer.cut()
        self._reader.cut()

    async def start(self) -> None:
        try:
            await self._writer.connect()
            self._encoder.ascii_only = await self._writer.value(INSTALLED) not in _TAKE_UTF8
            await self._lease.renew()
        except BaseException as error:
            await self._writer.close()
            raise explain(error.__cause__) or error from None
        loops = (self._lease.keep_renewing, self._outbox.keep_writing, self._sealer.keep_sealing)
        self._tasks = [asyncio.create_task(loop()) for loop in loops]
        self._tasks.append(asyncio.create_task(self._indexer.keep_indexing()))
        if self._announcer.is_on:
            self._tasks.append(asyncio.create_task(self._announcer.keep_announcing()))
        for task in self._tasks:
            task.add_done_callback(_report_end)

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        if not tasks:
            return
        for task in tasks:
            task.cancel()
        leaving = asyncio.create_task(self._leave(tasks))
        await asyncio.wait([leaving], timeout=_CLOSE_SECONDS)
        await self._writer.close()
        await self._reader.close()
        await leaving

    async def open_run(self, run: Run) -> None:
        if self._outbox.written < self._policies_noted:  # whoever inherits the run needs them
            await self.flush()
        await self._lease.open(run, lambda: self._encoder.opening(run))

    def note_params(self, run: Run) -> None:
        self._outbox.add(lambda: self._encoder.params(run), vital=True)

    def note_messages(self, run: Run, unchanged: int) -> None:
        self._outbox.add(lambda: self._encoder.messages(run, unchanged))

    def note_call(self, run: Run, call: Call) -> None:
        self._outbox.add(lambda: self._encoder.call(run, call))

    def note_decision(self, run: Run, decision: Decision) -> None:
        self._outbox.add(lambda: self._encoder.decision(run, decision), vital=decision.kept)

    def note_end(self, run: Run) -> None:
        self._outbox.add(lambda: self._encoder.end(run), vital=True, ends=label(run.id))

    def note_policies(self, policies: "PolicySet") -> None:
        self._outbox.add(lambda: self._encoder.policies(policies), vital=True)
        self._policies_noted = self._outbox.noted

    def note_mode(self, mode: str) -> None:
        self._outbox.add(lambda: self._encoder.event("mode", {"mode": mode}), vital=True)

    async def flush(self) -> None:
        await self._outbox.flush()

    def evidence(self, run: Run, decisions: Sequence[Decision], *, ended: bool) -> bytes:
        return self._encoder.evidence(run, decisions, ended=ended)

    async def load_run(self, run_id: str) -> Run | None:
        await self.flush()
        await self._sealer.catch_up()
        return await self._loader.run(label(run_id))

    async def load_with_policies(self, run_id: str) -> tuple[Run, Sequence[str]]:
        await self._sealer.catch_up()
        return await self._loader.with_policies(label(run_id))

    async def resolutions_of(self, run_id: str) -> list[RunResolution]:
        if not self.healthy:  # an answer from memory must not wait for an outage
            raise Unavailable("The ledger is not available.")
        return await resolutions.of_run(self._reader, run_id)

    async def is_erased(self, run_id: str) -> bool:
        if not self.healthy:  # an answer from memory must not wait for an outage
            raise Unavailable("The ledger is not available.")
        return bool(await self._reader.value(_IS_ERASED, [label(run_id)]))

    async def undo_of(self, run_id: str) -> RunUndo | None:
        if not self.healthy:
            raise Unavailable("The ledger is not available.")
        return await undos.latest(self._reader, run_id)

    async def count_commits(self, run_id: str) -> int:
        await self.flush()
        await self._sealer.catch_up()
        return int(await self._reader.value(_COMMITS, [label(run_id)]))

    async def release_strays(self, is_known: Callable[[str], bool]) -> bool:
        if (connects := self._writer.connects) == self._connects_seen:
            return False
        if strays := await self._lease.strays(is_known):
            await self.flush()  # the ending of a run that has just ended
            await self._lease.release(strays)
        self._connects_seen = connects
        return True

    async def claim_orphan(self) -> tuple[Run, Sequence[str]] | None:
        async with self._claiming:
            while await self._lease.has_orphans():
                # It may hold the last orphan's ending, or that of a run from a lease that was lost.
                await self.flush()
                if not (claimed := await self._lease.claim()):
                    break
                await self.shared.line_up(claimed.id, closes=True)
                await self._sealer.catch_up()
                orphan = await self._loader.orphan(claimed.id, deadly=claimed.deadly)
                self._lease.claimed()
                if orphan:
                    return orphan
        return None

    async def claim_approvals(
        self, run: Run, decision: Decision, needs: Sequence[ApprovalNeed]
    ) -> list[Approval]:
        return await self._asker.claim(run, decision, needs)

    async def return_approvals(self, approvals: Sequence[Approval], run: Run | None = None) -> None:
        await self._asker.give_back(approvals, run)

    def _count_request(self) -> None:
        self._sealer.pending_approvals += 1

    def _new_lease(self, after_loss: bool) -> None:
        self._encoder.sidecar = self._lease.id
        if after_loss and self.on_lease_lost:
            self.on_lease_lost()

    async def _leave(self, cancelled: Sequence[asyncio.Task[None]]) -> None:
        await asyncio.wait(cancelled)
        for attempt in range(_CLOSE_TRIES):
            await asyncio.sleep(attempt * _CLOSE_PAUSE_SECONDS)
            try:
                await self.flush()
                await self._sealer.catch_up()
                await self._sealer.checkpoint(closing=True)
                await self.flush()
                await self._lease.give_up()
                await self._sealer.catch_up()
                break
            except Unavailable as error:
                reason = str(error)
        else:
            lost = self._outbox.noted - self._outbox.written
            log.error("the ledger was not closed cleanly", reason=reason, entries_lost=lost)
        await self._announcer.close()
        await self._asker.close()


def _report_end(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("the ledger's upkeep has stopped; restart the sidecar", exc_info=task.exception())
