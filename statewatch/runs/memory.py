"""The engine's ports for runs that are only played: nothing is recorded, and nothing commits."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from pydantic import SecretStr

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
from statewatch.core.records import Catalog, Row
from statewatch.core.redaction import Redaction
from statewatch.policy import PolicySet
from statewatch.policy.reader import Judgement, Query, Reader
from statewatch.runs.context import Context
from statewatch.runs.ports import Captured, Evidence, Fate, Judging
from statewatch.runs.service import Runs


class MemoryStore:
    """A `Store` that leaves each run where it is, in memory."""

    def __init__(self) -> None:
        self.approving = False  # whether a person has said yes to whatever is asked

    async def claim_approvals(
        self, run: Run, decision: Decision, needs: Sequence[ApprovalNeed]
    ) -> list[Approval]:
        return [
            Approval(
                f"ap-{number}", need.policy, need.rule, "used" if self.approving else "pending"
            )
            for number, need in enumerate(needs, 1)
        ]

    def evidence(self, run: Run, decisions: Sequence[Decision], *, ended: bool) -> bytes:
        return b""

    async def load_run(self, run_id: str) -> Run | None:
        return None

    async def load_with_policies(self, run_id: str) -> tuple[Run, Sequence[str]]:
        raise Unavailable("There is no ledger.")

    async def resolutions_of(self, run_id: str) -> list[RunResolution]:
        return []

    async def is_erased(self, run_id: str) -> bool:
        return False

    async def undo_of(self, run_id: str) -> RunUndo | None:
        return None

    async def count_commits(self, run_id: str) -> int:
        return 0

    async def release_strays(self, is_known: Callable[[str], bool]) -> bool:
        return False

    async def claim_orphan(self) -> tuple[Run, Sequence[str]] | None:
        return None

    # There is nowhere to write the rest.

    async def open_run(self, run: Run) -> None: ...

    def note_params(self, run: Run) -> None: ...

    def note_messages(self, run: Run, unchanged: int) -> None: ...

    def note_call(self, run: Run, call: Call) -> None: ...

    def note_decision(self, run: Run, decision: Decision) -> None: ...

    def note_end(self, run: Run) -> None: ...

    def note_policies(self, policies: PolicySet) -> None: ...

    def note_mode(self, mode: str) -> None: ...

    async def flush(self) -> None: ...

    async def return_approvals(
        self, approvals: Sequence[Approval], run: Run | None = None
    ) -> None: ...


@dataclass
class FixedDatabase:
    """A `Database` that no migration changes."""

    catalog: Catalog
    reader: Reader

    async def refresh(self) -> None: ...

    async def has_been_up_since(self, moment: float) -> bool:
        return True


@dataclass
class PlayedCommit:
    """A `PendingCommit` whose player keeps or undoes the changes itself."""

    captured: Captured
    reader: Reader
    in_held_run: bool = True  # a player has one connection, so it is there if its run is held
    xid: str | None = None

    async def judged(self, judging: Judging, policy_digest: str) -> Judgement:
        return await judging(self.reader)

    async def commit(self, evidence: Evidence | None) -> Fate:
        return Fate.COMMITTED


@dataclass
class _PlayedHold:
    """A `HeldTransaction`, and its `HeldCommit`, on a reader that sees the run's changes anyway."""

    reader: Reader
    is_lost: bool = False

    @asynccontextmanager
    async def reading(self) -> AsyncIterator["_PlayedHold"]:
        yield self

    closing = reading

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        return await self.reader.read(queries)

    async def lock(self, keys: Sequence[str]) -> None: ...

    async def commit(self, evidence: Evidence | None) -> Fate:
        return Fate.COMMITTED

    async def close(self) -> None: ...


def engine_in_memory(
    policies: PolicySet,
    database: FixedDatabase,
    *,
    workflow: str,
    mode: Literal["observe", "enforce"] = "enforce",
    store: MemoryStore | None = None,
    redaction: Redaction | None = None,
) -> Runs:
    """An engine as a sidecar with default settings has it, which accepts runs of `workflow`."""
    context = Context(
        Settings(
            ledger=SecretStr(""), agent="test", mode=mode, workflows=[workflow], record_results=True
        ),
        store or MemoryStore(),
        database,
        redaction or Redaction(),
        policies=policies,
        new_hold=lambda: _PlayedHold(database.reader),
        has_background_work=False,
    )
    return Runs(context)
