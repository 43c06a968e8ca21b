"""Turning a judgement into a decision, asking for approvals on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from statewatch.core import sqlstates
from statewatch.core.errors import Unavailable
from statewatch.core.model import (
    AWAITING_APPROVAL,
    Approval,
    ApprovalNeed,
    Call,
    Decision,
    Ruling,
    Run,
    Subject,
    Unjudged,
    now,
)
from statewatch.policy.reader import Judgement
from statewatch.runs import rulings
from statewatch.runs.context import Context, new_id
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import Captured


@dataclass(frozen=True, slots=True)
class Question:
    """What is to be decided."""

    live: LiveRun
    subject: Subject
    call: Call | None
    captured: Captured
    # It does not go through, whatever the policies say. It is judged all the same.
    vetoed: bool = False

    def answered(
        self,
        judgement: Judgement,
        ruling: Ruling,
        *,
        kept: bool,
        committed: bool = False,
        approvals: Sequence[Approval] = (),
    ) -> Decision:
        return Decision(
            id=new_id("d"),
            subject=self.subject,
            decision=ruling,
            call=self.call,
            at=_next_moment(self.live.run),
            policy_digest=self.live.run.policy_digest,
            findings=judgement.findings,
            errors=judgement.errors,
            changes=self.captured.changes,
            statements=self.captured.statements,
            needs=judgement.approvals,
            approvals=approvals,
            kept=kept,
            committed=committed,
            by_guest=self.live.is_guest,
        )


async def decide(context: Context, question: Question, judgement: Judgement) -> Decision:
    """On something that can still be refused. A yes that it needs is spent."""
    live = question.live
    if question.vetoed:
        return question.answered(judgement, "blocked", kept=False)
    approvals: Sequence[Approval] = ()
    ruling, kept = rulings.rule(judgement, live.enforcing)
    if kept and (needs := _binding_needs(question, judgement)):
        attempt = question.answered(judgement, AWAITING_APPROVAL, kept=True)
        try:
            approvals = await context.store.claim_approvals(live.run, attempt, needs)
        except Unavailable:
            judgement = replace(judgement, errors=[*judgement.errors, _nobody_to_ask(needs[0])])
        ruling, kept = rulings.rule(judgement, live.enforcing, approvals)
    committed = kept and question.subject == "commit" and live.hold is None
    return question.answered(judgement, ruling, kept=kept, committed=committed, approvals=approvals)


def flag(question: Question, judgement: Judgement) -> Decision:
    """On something that has happened, and so is kept whatever the policies say."""
    ruling, _ = rulings.rule(judgement, enforcing=())
    return question.answered(judgement, ruling, kept=True, committed=True)


def _next_moment(run: Run) -> datetime:
    """The ledger orders a run's decisions by time, and another sidecar's clock may be ahead."""
    return max(now(), run.decisions[-1].at + timedelta(microseconds=1)) if run.decisions else now()


def _binding_needs(question: Question, judgement: Judgement) -> list[ApprovalNeed]:
    live = question.live
    # A rehearsed change is never saved, so nobody is asked about it. A call still has effects.
    if live.run.rehearse and question.subject == "commit":
        return []
    return [need for need in judgement.approvals if need.policy in live.enforcing]


def _nobody_to_ask(need: ApprovalNeed) -> Unjudged:
    message = f"Rule {need.rule} of policy {need.policy} needs an approval, but the ledger is away."
    return Unjudged(message, need.policy, need.rule, sqlstates.CONNECTION_FAILURE)
