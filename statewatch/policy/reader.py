"""What the judge needs of a database, and what it answers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from statewatch.core.model import ApprovalNeed, Finding, Unjudged
from statewatch.core.records import Row


class Query(NamedTuple):
    """One SELECT. Every `$n` is bound as `text`; the result comes back as text too.

    The gate prepares each distinct `sql` once per connection, so values belong in `params`.
    """

    sql: str
    params: Sequence[str | None] = ()


class Reader(Protocol):
    """Runs policy SQL read-only, timed, as the gated role, with its settings pinned."""

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        """Run all queries in one round trip. After QueryFailed the reader is still usable."""

    async def lock(self, keys: Sequence[str]) -> None:
        """Wait for other gated commits that hold any of these keys, and hold them until ours ends.

        Raises QueryFailed where the isolation level would hide what those commits did.
        """


class Guessing:
    """A Reader that answers each query with no rows, unasked, and keeps it for later."""

    def __init__(self, locker: Reader | None = None) -> None:
        self._locker = locker
        self.queries: list[Query] = []

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        self.queries += queries
        return [[] for _ in queries]

    async def lock(self, keys: Sequence[str]) -> None:
        if self._locker:
            await self._locker.lock(keys)


@dataclass(slots=True)
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    errors: list[Unjudged] = field(default_factory=list)
    approvals: list[ApprovalNeed] = field(default_factory=list)
    # At a run's end: the (policy, rule) of each rule on which this has the last word.
    final_for: Collection[tuple[str | None, str | None]] = ()
    # Of a commit: how many lists of intents the run had been given when it was judged.
    intent_lists: int = 0

    @property
    def is_clear(self) -> bool:
        return not (self.findings or self.errors or self.approvals)
