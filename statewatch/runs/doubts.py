"""A write that more than one run may have made.

With serial attribution, nothing in a statement says whose it is. While another run's call has gone
unanswered at a worker, a write in this run's turn there may be that call's. It then has to satisfy
the policies of both, and nobody is blamed for it.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from statewatch.core.model import Call, Unjudged
from statewatch.core.records import Change
from statewatch.policy.reader import Judgement
from statewatch.runs import rulings
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import PendingCommit
from statewatch.runs.readers import WithoutLocks
from statewatch.runs.refusals import Refusal

_WHY = (
    "it cannot be told from the late work of a call that was never answered (limits.late_seconds)"
)
REFUSAL = Refusal(f"It is refused because {_WHY}.", "transient")
_REFUSED = Unjudged(f"a write that may have been its own was refused, since {_WHY}")
_SAVED = Unjudged(f"a write that may have been its own was saved, and {_WHY}")


class Resolution(enum.Enum):
    STAYS = enum.auto()  # with the run in which it was placed, which it cannot make fail
    BLOCKED = enum.auto()  # there too, to be refused in the words of the rule that it breaks
    NOBODYS = enum.auto()  # it commits as a write of no run
    REFUSED = enum.auto()  # the calls that have the turn are told, since it may be theirs
    REFUSED_AS_STRAY = enum.auto()  # they are not: their run has no business with it

    @property
    def is_refusal(self) -> bool:
        return self in (Resolution.REFUSED, Resolution.REFUSED_AS_STRAY)


class _Opinion(NamedTuple):
    """What one run's policies make of the write."""

    live: LiveRun
    judgement: Judgement

    @property
    def forbids(self) -> bool:
        return not rulings.rule(self.judgement, self.live.enforcing)[1] or any(
            need.policy in self.live.enforcing for need in self.judgement.approvals
        )

    @property
    def breaks_a_rule(self) -> bool:
        binding = rulings.binding_findings(self.judgement.findings, self.live.enforcing)
        return any(finding.kind != "extra" for finding in binding)

    @property
    def is_stray(self) -> bool:
        return any(finding.kind == "extra" for finding in self.judgement.findings)

    @property
    def asks_for_it(self) -> bool:
        """Its `expect` and `allow` rules select every change."""
        closed = any(policy.closed for policy in self.live.policies.policies)
        return closed and self.judgement.is_clear


async def resolve(placed: LiveRun, rivals: Sequence[LiveRun], pending: PendingCommit) -> Resolution:
    """`rivals` are the other runs that may have made it. Each run is told what that costs it."""
    resolution = await _weigh(placed, rivals, pending)
    if resolution.is_refusal:
        for live in [placed, *rivals]:
            live.handicaps.add(_REFUSED)
    elif resolution is not Resolution.BLOCKED:
        for live in [placed, *rivals] if resolution is Resolution.NOBODYS else rivals:
            if _SAVED not in live.errors:
                live.errors.append(_SAVED)
    return resolution


def tell(calls: Sequence[Call], changes: Sequence[Change]) -> None:
    """Of a refusal, which their tool server may swallow."""
    for call in calls:
        call.refused_as = REFUSAL.outcome
        call.refusal = REFUSAL.of_commit(changes, others_stand=False, certain=False)


async def _weigh(placed: LiveRun, rivals: Sequence[LiveRun], pending: PendingCommit) -> Resolution:
    own, *others = [await _opinion(live, pending) for live in [placed, *rivals]]
    if own.breaks_a_rule:
        return Resolution.BLOCKED
    refused = Resolution.REFUSED_AS_STRAY if own.is_stray else Resolution.REFUSED
    # A held run's write must be in its transaction, and nobody else's may.
    if any(live.run.per_run for live in [placed, *rivals]):
        return refused
    if any(other.forbids for other in others):
        return refused
    wanted_elsewhere = not own.asks_for_it and any(other.asks_for_it for other in others)
    if own.judgement.findings or wanted_elsewhere:
        return refused if own.forbids else Resolution.NOBODYS
    return Resolution.STAYS


async def _opinion(live: LiveRun, pending: PendingCommit) -> _Opinion:
    call = live.run.calls[-1] if live.run.calls else None
    reader = pending.reader if live.enforcing else WithoutLocks(pending.reader)
    judgement = await live.judge.commit(pending.captured.changes, reader, call)
    judgement.errors += pending.captured.blind_spots
    return _Opinion(live, judgement)
