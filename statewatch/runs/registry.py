"""Finding runs by their id, and admitting new ones."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from statewatch.core.errors import Conflict, LimitExceeded, NotFound, Unavailable
from statewatch.core.model import Run
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun, Phase
from statewatch.runs.opening import DEFAULT_WORKFLOW, RUN_ID, RunRequest, prepare
from statewatch.runs.sizes import weight_of_run

_RECENT_RUNS, _RECENT_BYTES = 128, 16 << 20
_RECENT_SIZE = 200  # calls, decisions and changes of a run that is small enough to remember


class _Recent(NamedTuple):
    run: Run
    bytes: int


class Registry:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By id, from their opening until they have their verdict.
        self._live: dict[str, LiveRun] = {}
        # Ids that are being claimed in the ledger, each with an event for when that is over.
        self._opening: dict[str, asyncio.Event] = {}
        # Runs that have just ended, which the ledger may not have yet.
        self._recent: OrderedDict[str, _Recent] = OrderedDict()
        # These two count a run from before its id is claimed, so that no two slip past a limit.
        self.held: set[LiveRun] = set()
        self.trials: set[LiveRun] = set()

    def __len__(self) -> int:
        return len(self._live)

    @property
    def held_count(self) -> int:
        """A run that has lost its transaction stays open, to refuse its SQL, but takes no slot."""
        return sum(not (live.hold and live.hold.is_lost) for live in self.held)

    def all(self) -> list[LiveRun]:
        return list(self._live.values())

    def get(self, run_id: str) -> LiveRun | None:
        return self._live.get(run_id)

    def knows(self, run_id: str) -> bool:
        return run_id in self._live or run_id in self._opening

    def remembers(self, run: Run) -> bool:
        """Whether this ended run is the one in memory, and not the ledger's copy."""
        return run.id in self._recent and self._recent[run.id].run is run

    def forget_ended(self) -> None:
        """For when the database may have lost what they committed: the ledger knows best."""
        self._recent.clear()

    async def ended(self, run_id: str) -> Run:
        """A run that is not live here. Raises NotFound, or Conflict if it is open elsewhere."""
        run = await self.recorded(run_id)
        if not run.ending:
            raise Conflict(f"Run {run_id} belongs to another sidecar.")
        return run

    async def recorded(self, run_id: str) -> Run:
        """The same, also if it is open elsewhere."""
        await self._forget_if_erased(run_id)
        run = self._recent[run_id].run if run_id in self._recent else None
        if run is None and RUN_ID.fullmatch(run_id):
            run = await self._context.store.load_run(run_id)
        if run is None:
            raise NotFound(f"There is no run {run_id!r}. Open one with POST /v1/runs.")
        return run

    async def find_or_open(
        self, run_id: str, workflow: str | None, traceparent: str | None = None
    ) -> LiveRun | Run:
        """The run with this id, opened now if nobody has. It is live while writes count in it."""
        await self._forget_if_erased(run_id)
        while opening := self._opening.get(run_id):
            await opening.wait()
        if live := self._live.get(run_id):
            return live if live.takes_writes else live.run
        if run_id in self._recent:
            return self._recent[run_id].run
        request = RunRequest(workflow or DEFAULT_WORKFLOW, run_id, traceparent=traceparent)
        live = prepare(self._context, request, "implicit", check_workflow=workflow is not None)
        try:
            await self.add(live)
        except Conflict:
            stored = await self._context.store.load_run(run_id)
            if not (stored and stored.ending):
                raise Conflict(f"Run {run_id} belongs to another sidecar.") from None
            self.remember(stored)
            return stored
        return live

    async def add(self, live: LiveRun) -> None:
        run, context = live.run, self._context
        if run.id in self._live or run.id in self._opening or run.id in self._recent:
            raise Conflict(f"There is already a run {run.id}.")
        if run.per_run:
            self._take_held_slot(live)
        if live.outside_tools is not None:
            self.trials.add(live)
        try:
            context.sizes.open(run)
            if run.is_whole_job:
                await self._claim_id(live)
            elif context.feed:
                await context.feed.watch(live)
        except BaseException:
            self.remove(live)
            raise
        if run.per_run and context.new_hold:
            live.hold = context.new_hold()
        self._live[run.id] = live
        context.opened(run)

    def remove(self, live: LiveRun) -> None:
        live.phase = Phase.ENDED
        self._context.sizes.close(live.run)
        if self._context.feed:
            self._context.feed.forget(live)
        self.held.discard(live)
        self.trials.discard(live)
        self._live.pop(live.run.id, None)

    def remember(self, run: Run) -> None:
        size = len(run.calls) + sum(1 + len(decision.changes) for decision in run.decisions)
        if not run.is_whole_job or size > _RECENT_SIZE:
            return
        if (weight := weight_of_run(run)) <= _RECENT_BYTES:
            self._recent[run.id] = _Recent(run, weight)
        while len(self._recent) > _RECENT_RUNS or (
            sum(recent.bytes for recent in self._recent.values()) > _RECENT_BYTES
        ):
            self._recent.popitem(last=False)

    async def _forget_if_erased(self, run_id: str) -> None:
        """Or else it would be shown, and late work would bring it back into the ledger."""
        with suppress(Unavailable):
            if run_id in self._recent and await self._context.store.is_erased(run_id):
                self._recent.pop(run_id, None)

    def _take_held_slot(self, live: LiveRun) -> None:
        most = self._context.settings.limits.held_transactions
        if self.held_count >= most:
            raise LimitExceeded(
                f"{most} runs already hold a transaction (limits.held_transactions). "
                "Try again when one has finished."
            )
        self.held.add(live)

    async def _claim_id(self, live: LiveRun) -> None:
        run, feed = live.run, self._context.feed
        self._opening[run.id] = asyncio.Event()
        try:
            await self._context.store.open_run(run)
            if feed:
                await feed.watch(live)
        finally:
            self._opening.pop(run.id).set()
