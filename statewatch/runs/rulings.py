"""From the judge's findings to a decision, and from a run's decisions to its verdict."""

from collections.abc import Collection, Iterable, Sequence

from statewatch.core.model import (
    AWAITING_APPROVAL,
    Approval,
    Decision,
    Finding,
    Ruling,
    Run,
    Unjudged,
    Verdict,
)
from statewatch.policy.reader import Judgement


def binding_findings(findings: Iterable[Finding], enforcing: Collection[str]) -> list[Finding]:
    return [finding for finding in findings if finding.policy in enforcing]


def binding_errors(errors: Iterable[Unjudged], enforcing: Collection[str]) -> list[Unjudged]:
    """An error that names no policy concerns all of them."""
    if not enforcing:
        return []
    return [error for error in errors if error.policy is None or error.policy in enforcing]


def rule(
    judgement: Judgement, enforcing: Collection[str], approvals: Sequence[Approval] = ()
) -> tuple[Ruling, bool]:
    """The decision on a commit or call, and whether it goes through.

    `enforcing` names the policies that may refuse; `approvals` answer what those asked for.
    """
    if binding_findings(judgement.findings, enforcing):
        return "blocked", False
    if binding_errors(judgement.errors, enforcing):
        return "error", False
    if any(approval.state == "denied" for approval in approvals):
        return "blocked", False
    if any(approval.state != "used" for approval in approvals):
        return AWAITING_APPROVAL, False
    if judgement.findings or len(judgement.approvals) > len(approvals):
        return "would_block", True
    return "error" if judgement.errors else "allowed", True


def conclude(run: Run, at_end: Judgement, *last: Decision) -> None:
    """Set the run's findings and verdict from what it kept and from the judgement at its end.

    `last` are decisions that are not yet among the run's.
    """
    findings: list[Finding] = []
    errors: list[Unjudged] = []
    for decision in [*run.decisions, *last]:
        if decision.kept:
            # At a commit the closed world is provisional: a stray write may yet be undone, and a
            # param may yet be given. The judgement at the end has the last word.
            final = decision.subject == "call" or not run.is_whole_job
            findings += [f for f in decision.findings if final or f.kind != "extra"]
            errors += [e for e in decision.errors if (e.policy, e.rule) not in at_end.final_for]
    run.findings = [*findings, *at_end.findings]
    run.errors = list(dict.fromkeys([*errors, *at_end.errors]))
    run.verdict = _verdict(run)


def _verdict(run: Run) -> Verdict:
    # With changes out of sight, even the findings may be false.
    if any(error.policy is None for error in run.errors):
        return "error"
    if run.findings:
        return "fail"
    if run.errors:
        return "error"
    return "pass" if run.policies else "unchecked"
