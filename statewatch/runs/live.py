"""The state of a run while it is open."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from statewatch.core.model import Call, Decision, Run, Unjudged
from statewatch.core.records import Change
from statewatch.policy import Judge, PolicySet
from statewatch.policy.reader import Judgement, Reader
from statewatch.runs.ports import Database, HeldTransaction

_MOST_SQLSTATES = 32


class LiveRun:
    def __init__(
        self, run: Run, policies: PolicySet, judge: Judge, enforcing: frozenset[str]
    ) -> None:
        self.run = run
        self.policies = policies
        self.judge = judge
        self.enforcing = enforcing  # names of the policies that may refuse
        self.hold: HeldTransaction | None = None  # of a `per_run` run or a rehearsal
        self.outside_tools: Sequence[str] | None = None  # set for the attempts of a trial
        self.unfinished: dict[Call, float] = {}  # with the time from which each has been running
        self.in_flight: list[Call] = []  # calls whose SQL may arrive, unanswered ones included
        self.probing: set[Call] = set()  # calls whose effects a probe has yet to read
        self.last_active = time.monotonic()
        self.kept_changes = 0  # before netting
        self.errors: list[Unjudged] = []  # that no kept decision carries
        self.ending: asyncio.Task[Run] | None = None  # once set, nothing new starts
        self._deciding: dict[asyncio.Event, Sequence[Change]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.unfinished or self.in_flight or self._deciding)

    def keep(self, decision: Decision, judgement: Judgement) -> None:
        self.judge.keep(decision.changes, judgement)
        self.run.changes.add(decision.changes)
        self.kept_changes += len(decision.changes)

    def saw_error(self, sqlstate: str) -> None:
        for call in self.in_flight:
            call.sqlstates[:] = [*call.sqlstates[-_MOST_SQLSTATES:], sqlstate]

    def calls_in_trace(self, trace_id: str | None) -> list[Call]:
        return [call for call in self.in_flight if (call.traceparent or "")[3:35] == trace_id]

    def calls_with(self, trace_id: str | None) -> list[Call]:
        """The calls that a statement with this tag can belong to, latest last."""
        return self.calls_in_trace(trace_id) or list(self.in_flight or self.unfinished)

    @asynccontextmanager
    async def deciding(self, changes: Sequence[Change]) -> AsyncIterator[None]:
        """Wait for the run's earlier commits on which the judgement of `changes` depends."""
        earlier = [
            done for done, theirs in self._deciding.items() if self._follows(changes, theirs)
        ]
        done = asyncio.Event()
        self._deciding[done] = changes
        try:
            for event in earlier:
                await event.wait()
            yield
        finally:
            del self._deciding[done]
            done.set()
            self.last_active = time.monotonic()

    async def settled(self) -> None:
        for event in list(self._deciding):
            await event.wait()

    @asynccontextmanager
    async def reader(self, database: Database) -> AsyncIterator[Reader]:
        """A view of the tables with this run's changes in them."""
        if self.hold is None:
            yield database.reader
        else:
            async with self.hold.stopped() as transaction:
                yield transaction

    def _follows(self, mine: Sequence[Change], theirs: Sequence[Change]) -> bool:
        if self.judge.orders_commits:
            return True
        return not {c.identity for c in mine}.isdisjoint(c.identity for c in theirs)
