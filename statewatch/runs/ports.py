"""What a run's life needs of the world around it. `sidecar.py` supplies each, and
`runs/memory.py` stands in where nothing is to be recorded."""

import enum
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from statewatch.core.model import (
    Approval,
    ApprovalNeed,
    Call,
    Decision,
    Run,
    RunResolution,
    RunUndo,
    Unjudged,
)
from statewatch.core.records import Catalog, Change
from statewatch.policy import PolicySet
from statewatch.policy.reader import Judgement, Reader

if TYPE_CHECKING:
    from statewatch.runs.live import LiveRun


class Store(Protocol):
    """The ledger. It redacts all that it is given.

    The `note_*` methods never wait or fail: they snapshot their arguments and queue the entry,
    which is written in order within moments, and kept and retried while the ledger is away.
    A lone call or write is never opened: its earliest entry creates its run.
    """

    async def open_run(self, run: Run) -> None:
        """Durably claim the id under this sidecar's lease. Raises Conflict or Unavailable."""

    def note_params(self, run: Run) -> None:
        """The run's params, metadata and latest intents, after a change to any of them."""

    def note_messages(self, run: Run, unchanged: int) -> None:
        """The run's dialogue is new after its first `unchanged` utterances."""

    def note_call(self, run: Run, call: Call) -> None:
        """A call that has finished."""

    def note_decision(self, run: Run, decision: Decision) -> None:
        """A decision that no application transaction carries: a refusal, a call, a probe."""

    def note_end(self, run: Run) -> None: ...

    def note_policies(self, policies: PolicySet) -> None:
        """A load or reload, with each policy's text."""

    def note_mode(self, mode: str) -> None: ...

    async def flush(self) -> None:
        """Wait until all that was noted is durable. Raises Unavailable, quickly."""

    def evidence(self, run: Run, decisions: Sequence[Decision], *, ended: bool) -> bytes:
        """What `statewatch.append_evidence` writes inside the application's own transaction.

        With `ended`, it also ends the run, as `note_end` would.
        """

    async def load_run(self, run_id: str) -> Run | None:
        """A run of any sidecar, whole, with its net changes; redacted values stay hashes."""

    async def load_with_policies(self, run_id: str) -> tuple[Run, Sequence[str]]:
        """And the texts of the policy files that it began with. Raises Unavailable."""

    async def resolutions_of(self, run_id: str) -> list[RunResolution]:
        """Oldest first. Raises Unavailable."""

    async def is_erased(self, run_id: str) -> bool:
        """Raises Unavailable."""

    async def undo_of(self, run_id: str) -> RunUndo | None:
        """The latest attempt. Raises Unavailable."""

    async def count_commits(self, run_id: str) -> int:
        """How many of the run's commits it has entries for. Raises Unavailable."""

    async def release_strays(self, is_known: Callable[[str], bool]) -> bool:
        """Make orphans of this sidecar's open runs that it does not know: their endings were lost.

        It looks once after each reconnection, and says whether it did. Raises Unavailable.
        """

    async def claim_orphan(self) -> tuple[Run, Sequence[str]] | None:
        """Take over one open run of a sidecar whose lease ran out, with the texts of the policy
        files that it began with. No two sidecars get the same run. If it could not be loaded
        whole, its `errors` say why."""

    async def claim_approvals(
        self, run: Run, decision: Decision, needs: Sequence[ApprovalNeed]
    ) -> list[Approval]:
        """One approval for each need. If all have a yes, all are spent at once and come back
        `used`; otherwise none is spent, and what was never asked becomes `pending`."""

    async def return_approvals(self, approvals: Sequence[Approval], run: Run | None = None) -> None:
        """Give back yeses that were spent on a commit which is known to have failed.

        With `run`, only those that it still holds: they may have been given back before.
        """


class Sharing(Protocol):
    """What a run's owner and its guests know of each other. Each method raises Unavailable."""

    has_peers: bool  # whether other sidecars could own runs, at the last look

    async def is_asked(self) -> bool:
        """Whether a guest waits for this sidecar to share its runs. It looks for peers too."""

    async def agree(self) -> None:
        """From now on, guests are let in."""

    async def share_call(self, run: Run, trace_id: str | None, in_flight: Sequence[Call]) -> bool:
        """Make the trace stand for the run. False if it stands for another that is open."""

    async def run_id_of_trace(self, trace_id: str) -> str | None: ...

    async def is_open_elsewhere(self, run_id: str) -> bool:
        """Whether its owner is another sidecar, which takes in what guests record.

        One that does not do so yet is asked to, and waited for.
        """

    async def workflow_of_lone_call(self, run_id: str) -> str | None:
        """Nothing says whose it is, so all that do not share yet are asked to."""

    async def calls_in_flight(self, run_id: str) -> list[Call]:
        """As they were last shared."""

    async def line_up_as_guest(self, run_id: str, xid: str | None) -> bool:
        """Wait for the run's earlier commits; later ones wait for this transaction.

        False if the line is closed.
        """

    async def line_up(self, run_id: str, xid: str | None = None, *, closes: bool = False) -> int:
        """The same for the owner. Returns how many commits guests have tried; all are over."""


class Listener:
    """Told what happens, for metrics, traces and logs. It must not wait."""

    def policies_loaded(self, policies: PolicySet) -> None: ...

    def run_opened(self, run: Run) -> None:
        """May replace `run.traceparent` with that of the run's own span."""

    def call_started(self, run: Run, call: Call) -> None:
        """May replace `call.traceparent` with that of the call's own span."""

    def call_finished(self, run: Run, call: Call) -> None: ...

    def decided(self, run: Run, decision: Decision) -> None: ...

    def run_ended(self, run: Run) -> None: ...

    def run_dropped(self, run: Run) -> None:
        """Instead of `run_ended`: a lone call left nothing to record, or the lease was lost."""


@dataclass(slots=True)
class Captured:
    """What a transaction did, or what a probe saw."""

    changes: Sequence[Change] = ()
    blind_spots: Sequence[Unjudged] = ()  # writes that are not among `changes`
    statements: Sequence[str] = ()  # fingerprints of its writing statements
    started: float = 0.0  # when the gate began to work on its commit, by `time.perf_counter`


class Evidence(NamedTuple):
    """Ledger entries that commit with the changes which they describe."""

    entries: bytes
    # By these the entries are found again, if the answer to the commit is lost.
    run_id: str
    decision_id: str


class Fate(enum.Enum):
    """What came of an attempt to commit."""

    COMMITTED = enum.auto()
    FAILED = enum.auto()  # nothing was saved
    UNKNOWN = enum.auto()  # the answer was lost, and PostgreSQL stayed away
    LOOK_AGAIN = enum.auto()  # the judgement rested on a wrong guess; the commit still waits


Judging = Callable[[Reader], Awaitable[Judgement]]


class PendingCommit(Protocol):
    """An application's transaction, stopped at its commit with its changes taken."""

    @property
    def captured(self) -> Captured: ...

    @property
    def xid(self) -> str | None:
        """PostgreSQL's id of it."""

    @property
    def in_held_run(self) -> bool:
        """Whether it is a part of a held run's transaction, so that it saves nothing yet."""

    @property
    def reader(self) -> Reader:
        """Reads inside the transaction."""

    async def judged(self, judging: Judging, policy_digest: str) -> Judgement:
        """Let the judge give its word on the commit.

        A judgement that has no objection may rest on a guess, which `commit` then checks. Whether
        guessing pays depends on the policies, which `policy_digest` stands for.
        """

    async def commit(self, evidence: Evidence | None) -> Fate: ...


class HeldCommit(Reader, Protocol):
    """A held run's transaction at the run's end, when nothing more can be done in it."""

    async def commit(self, evidence: Evidence | None) -> Fate:
        """Raises QueryFailed if PostgreSQL refuses."""


class HeldTransaction(Protocol):
    """The one transaction of a `per_run` run or a rehearsal."""

    @property
    def is_lost(self) -> bool:
        """Whether it has been rolled back for good."""

    def reading(self) -> AbstractAsyncContextManager[Reader]:
        """Wait until no tool server is using it. Raises QueryFailed if it is lost."""

    def closing(self) -> AbstractAsyncContextManager[HeldCommit]:
        """As `reading`, but what a tool server has left uncommitted is rolled back first."""

    async def close(self) -> None:
        """Roll back whatever is not committed and give up the backend."""


class Feed(Protocol):
    """Commits that arrive after they have happened, by `Runs.observe`.

    No method fails. A run that it cannot answer for gets an error, and so cannot pass.
    """

    async def watch(self, live: "LiveRun") -> None:
        """What commits from here on may be the run's."""

    async def catch_up(self, live: "LiveRun") -> None:
        """Wait until all that has committed is judged. If the run is ending, no more is its."""

    async def keep_order(self, live: "LiveRun") -> None:
        """The same before a run does or learns more, but briefly unless a rule depends on it."""

    async def add_doubts(self, live: "LiveRun", judgement: Judgement) -> None:
        """Amend the judgement of a whole run by what the run may have missed."""

    def forget(self, live: "LiveRun") -> None: ...


class Database(Protocol):
    """The application's database, over the sidecar's own connections."""

    @property
    def catalog(self) -> Catalog: ...

    @property
    def reader(self) -> Reader:
        """Sees what is committed."""

    async def refresh(self) -> None:
        """Catch up with migrations, cheaply when there were none."""

    async def has_been_up_since(self, moment: float) -> bool:
        """Whether a connection from before that `time.monotonic` still answers."""
