"""The state of a run from its opening to its verdict."""

import asyncio
import enum
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from statewatch.core.model import Call, Decision, Run, Unjudged
from statewatch.core.records import Change
from statewatch.policy import Judge, PolicySet
from statewatch.policy.reader import Judgement
from statewatch.runs.ports import HeldTransaction
from statewatch.runs.premises import Premises

_MOST_SQLSTATES = 32


class Phase(enum.IntEnum):
    """A run goes through these in order."""

    OPEN = enum.auto()  # it takes calls and commits
    SETTLING = enum.auto()  # it has its ending and takes no calls, but commits still count
    ENDING = enum.auto()  # commits under way are finished, then it is judged
    ENDED = enum.auto()  # this sidecar is done with it


class LiveRun:
    def __init__(
        self, run: Run, loaded: PolicySet, judge: Judge, enforcing: frozenset[str]
    ) -> None:
        self.run = run
        # All that were in force when it began. Its intents take their policies from these.
        self.loaded = loaded
        self.judge = judge
        # The names of the policies that may refuse.
        self.enforcing = enforcing
        self.phase = Phase.OPEN
        # Set when it reaches ENDING.
        self.settled = asyncio.Event()
        # From then on: the work that gives it its verdict.
        self.conclusion: asyncio.Task[Run] | None = None
        # The one transaction of a `per_run` run or a rehearsal.
        self.hold: HeldTransaction | None = None
        # For the attempts of a trial: globs of the tools that may act outside the database.
        self.outside_tools: Sequence[str] | None = None
        # Calls without an outcome, each with the time from which it has been running.
        self.unfinished: dict[Call, float] = {}
        # Calls whose SQL may arrive. One that was cancelled or timed out stays for a while.
        self.in_flight: list[Call] = []
        # Calls that will be in flight once other sidecars know of them.
        self.arriving: set[Call] = set()
        # Calls whose effects a probe has yet to read.
        self.probing: set[Call] = set()
        self.began = self.last_active = time.monotonic()
        self.is_orphan = False  # it was taken over from a sidecar that died
        self.is_guest = False  # it is another sidecar's, and is here for one commit
        # As of its last look for guests: how many commits they had tried, and how many lists of
        # intents they could know of.
        self.guest_commits, self.intent_lists_shared = 0, len(run.intent_lists)
        # How many changes it has kept, before netting.
        self.kept_changes = 0
        # The size of the tool results that it has kept.
        self.result_bytes = 0
        # What bears on its verdict, and is in no decision that it has kept.
        self.errors: list[Unjudged] = []
        # What statewatch itself kept it from doing. With these it may pass, but cannot fail.
        self.handicaps: set[Unjudged] = set()
        # Calls that ended unanswered, and may still write. With these it may fail, but not pass.
        self.unanswered: set[Call] = set()
        # Of a held run: what must still be true when it commits.
        self.premises = Premises()
        # The changes of each commit that is being decided, by an event that is set when it is.
        self._deciding: dict[asyncio.Event, Sequence[Change]] = {}

    @property
    def policies(self) -> PolicySet:
        return self.judge.policies

    @property
    def is_open(self) -> bool:
        return self.phase is Phase.OPEN

    @property
    def takes_writes(self) -> bool:
        return self.phase <= Phase.SETTLING

    @property
    def takes_dialogue(self) -> bool:
        """Whether what is said now is still in time for its verdict."""
        return self.takes_writes

    @property
    def busy(self) -> bool:
        return bool(self.unfinished or self.in_flight or self._deciding)

    def keep(self, decision: Decision, judgement: Judgement) -> None:
        """Count the decision's changes among the run's."""
        self.judge.keep(decision.changes, judgement)
        self.run.changes.add(decision.changes)
        self.kept_changes += len(decision.changes)

    def saw_error(self, sqlstate: str) -> None:
        for call in self.in_flight:
            call.sqlstates[:] = [*call.sqlstates[-_MOST_SQLSTATES:], sqlstate]

    @asynccontextmanager
    async def deciding(self, changes: Sequence[Change]) -> AsyncIterator[None]:
        """Wait for the run's earlier commits on which the judgement of `changes` depends."""
        earlier = [
            done for done, theirs in self._deciding.items() if self._depends(changes, theirs)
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

    async def decided(self) -> None:
        """Wait for the commits that are under way."""
        for event in list(self._deciding):
            await event.wait()

    def _depends(self, mine: Sequence[Change], theirs: Sequence[Change]) -> bool:
        if self.judge.orders_commits:
            return True
        records = {change.identity for change in mine}
        return not records.isdisjoint(change.identity for change in theirs)
