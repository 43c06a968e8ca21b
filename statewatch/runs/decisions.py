"""Turning a judgement into a decision, asking for approvals on the way."""

from dataclasses import replace

from statewatch.core import sqlstates
from statewatch.core.errors import Unavailable
from statewatch.core.model import Approval, Decision, Unjudged
from statewatch.policy.reader import Judgement
from statewatch.runs import rulings
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun


async def decide(context: Context, live: LiveRun, decision: Decision, judgement: Judgement) -> None:
    """Fill in the decision. A yes that it needed is spent."""
    decision.policy_digest = live.run.policy_digest
    decision.findings, decision.errors = judgement.findings, judgement.errors
    decision.needs = judgement.approvals
    decision.decision, decision.kept = rulings.rule(judgement, live.enforcing)
    needs = [need for need in judgement.approvals if need.policy in live.enforcing]
    # A rehearsed change is never saved, so nobody is asked about it. A call still has effects.
    if not (needs and decision.kept) or (live.run.rehearse and decision.subject == "commit"):
        return
    approvals: list[Approval] = []
    try:
        approvals = await context.store.claim_approvals(live.run, decision, needs)
    except Unavailable:
        policy, rule = needs[0].policy, needs[0].rule
        message = f"Rule {rule} of policy {policy} needs an approval, but the ledger is away."
        error = Unjudged(message, policy, rule, sqlstates.CONNECTION_FAILURE)
        judgement = replace(judgement, errors=[*judgement.errors, error])
    decision.errors, decision.approvals = judgement.errors, approvals
    decision.decision, decision.kept = rulings.rule(judgement, live.enforcing, approvals)
