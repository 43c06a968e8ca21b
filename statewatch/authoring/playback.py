"""Taking a run past the judge step by step, as the sidecar does, but with nothing to record."""

from collections.abc import Collection, Sequence
from typing import Literal

from statewatch.core.model import Approval, ApprovalNeed, Call, Decision, Run, Unjudged
from statewatch.core.records import Catalog, Change
from statewatch.core.redaction import Redaction
from statewatch.policy import Judge, PolicySet
from statewatch.policy.reader import Judgement, Reader
from statewatch.runs import rulings


class Playback:
    """Fills in `run`. Of the policies, only those named in `enforcing` may refuse."""

    def __init__(
        self,
        policies: PolicySet,
        run: Run,
        catalog: Catalog,
        reader: Reader,
        enforcing: Collection[str] = (),
    ) -> None:
        self.run = run
        self.needs: list[ApprovalNeed] = []  # all that `approve` rules selected
        self.judge = Judge(policies, run, lambda: catalog, Redaction())
        self._reader, self._enforcing = reader, enforcing
        run.policies = [policy.name for policy in policies.policies]

    async def call(self, call: Call, *, approved: bool = False) -> Decision:
        self.run.calls.append(call)
        judgement = await self.judge.call(call, self._reader)
        return self._decide("call", call, judgement, approved)

    async def commit(
        self,
        changes: Sequence[Change],
        call: Call | None,
        *,
        approved: bool = False,
        may_keep: bool = True,
    ) -> Decision:
        judgement = await self.judge.commit(changes, self._reader, call)
        decision = self._decide("commit", call, judgement, approved)
        decision.changes = changes
        decision.kept &= may_keep
        if decision.kept:
            self.judge.keep(changes, judgement)
            self.run.changes.add(changes)
        return decision

    async def end(self, errors: Sequence[Unjudged] = ()) -> None:
        whole = rulings.is_judged_at_end(self.run)
        judgement = await self.judge.end(self._reader) if whole else Judgement()
        judgement.errors += errors
        rulings.conclude(self.run, judgement)

    def _decide(
        self,
        subject: Literal["call", "commit"],
        call: Call | None,
        judgement: Judgement,
        approved: bool,
    ) -> Decision:
        approvals = [
            Approval("", need.policy, need.rule, "used" if approved else "pending")
            for need in judgement.approvals
            if need.policy in self._enforcing
        ]
        ruling, kept = rulings.rule(judgement, self._enforcing, approvals)
        decision = Decision(f"d-{len(self.run.decisions) + 1}", subject, ruling, call, kept=kept)
        decision.findings, decision.errors = judgement.findings, judgement.errors
        self.needs += judgement.approvals
        self.run.decisions.append(decision)
        return decision
