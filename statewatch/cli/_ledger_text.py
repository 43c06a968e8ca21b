"""Runs and approvals as lines for a terminal. All that was recorded passes through `plain`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from statewatch.cli._terminal import (
    MOST_CHANGES,
    coloured,
    cut,
    diff_lines,
    indented,
    named_values,
    painted,
    plain,
    ruling_word,
    section,
    table_lines,
    time_text,
    value_text,
)
from statewatch.core.model import (
    Decision,
    Finding,
    IntentList,
    Review,
    Run,
    RunResolution,
    RunUndo,
    Unjudged,
)
from statewatch.ledger.approvals import ApprovalRequest, HeldAttempt
from statewatch.ledger.damage import SalvagedRun
from statewatch.ledger.reading import RunSummary


def runs_table(runs: Iterable[RunSummary]) -> Iterator[str]:
    rows = [
        (
            *(run.id, time_text(run.started_at), run.workflow, _ending(run)),
            *(_verdict(run), str(run.records or 0) if run.ending else ""),
            ", ".join(run.rules or ()),
        )
        for run in runs
    ]
    titles = ("RUN", "STARTED (UTC)", "WORKFLOW", "ENDING", "VERDICT", "CHANGES", "RULES")
    return table_lines(titles, rows)


def run_lines(
    found: SalvagedRun, requests: Mapping[str, ApprovalRequest], *, full: bool
) -> Iterator[str]:
    """Without `full`, long values and long lists of changes are cut short."""
    run = found.run
    verdict = coloured(_verdict(run)) if run.ending else "open"
    rehearsal = " (rehearsal)" if run.rehearse else ""
    yield f"{painted(f'Run {plain(run.id)}', bold=True)}: {verdict}{rehearsal}"
    yield from indented(painted(plain(doubt), fg="red") for doubt in found.doubts)
    if erased := run.erased:
        yield plain(f"  Erased by {erased.by} at {time_text(erased.at)} UTC: {erased.reason}")
    facts = {
        "workflow": run.workflow,
        "agent": run.agent,
        "task": run.task,
        "model": run.model,
        "params": named_values(run.params, full) if run.params else None,
        "metadata": named_values(run.metadata, full) if run.metadata else None,
        "policies": ", ".join(run.policies) or "none",
        "started": f"{time_text(run.started_at)} UTC",
        "ended": run.ended_at and f"{time_text(run.ended_at)} UTC, {run.ending}",
        "reply": run.reply and value_text(run.reply, full),
        "trace": run.trace_id,
    }
    yield from (f"  {name:9}{plain(fact)}" for name, fact in facts.items() if fact)
    yield from section("Undo", [_undo(run.undo)] if run.undo else ())
    yield from section("Resolution", resolution_lines(run.resolutions))
    yield from section("Intents", _intents(run.intent_lists, full))
    yield from section("Findings", _findings(run.findings, run.errors, full))
    yield from section("Warnings", (plain(warning.message) for warning in run.warnings))
    yield from section("Not exact: these read the tables later", map(plain, run.inexact_rules))
    yield from section("Review by a model", _review(run.review) if run.review else ())
    state = "committed" if run.committed else "not committed"
    changes = [*diff_lines(run.changes, full), *map(_count, erased.changes if erased else ())]
    yield from section(f"Net changes ({state})", changes or ["none"])
    calls = (
        f"{plain(call.id)} {plain(call.tool)} {named_values(call.arguments, full)}: "
        + ruling_word(call.outcome or "unfinished")
        + (f" -> {value_text(call.result, full)}" if call.result is not None else "")
        for call in run.calls
    )
    yield from section("Calls", calls)
    said = (f"{each.role:9} {'(late) ' * each.late}{cut(each.text, full)}" for each in run.messages)
    yield from section("Dialogue", [*said, *["(part of it is missing)"] * run.dialogue_cut])
    decisions = (line for each in run.decisions for line in _decision(each, requests, full))
    yield from section("Decisions", decisions)


def resolution_lines(resolutions: Sequence[RunResolution]) -> Iterator[str]:
    for each in reversed(resolutions):
        note = "" if each is resolutions[-1] else " (replaced)"
        yield plain(f"{each.outcome} by {each.by} at {time_text(each.at)} UTC{note}: {each.reason}")
        if each.mistaken and each.outcome != "false-alarm":
            yield plain(f"  false alarms: {', '.join(each.mistaken)}")


def _count(erased: Mapping[str, Any]) -> str:
    return f"{coloured(erased['op'])} {plain(erased['table'])}: {erased['records']:,} erased"


def _undo(undo: RunUndo) -> str:
    ignored = f" (ignored: {', '.join(undo.ignored)})" if undo.ignored else ""
    return plain(f"{undo.outcome} by {undo.by} at {time_text(undo.at)} UTC{ignored}: {undo.reason}")


def _intents(lists: Sequence[IntentList], full: bool) -> Iterator[str]:
    for stated in reversed(lists):
        note = "" if stated is lists[-1] else " (replaced)"
        if not stated.intents:
            yield f"none: nothing should change{note}"
        for intent in stated.intents:
            if "workflow" in intent:
                named = f"{intent['workflow']} {named_values(intent['params'], full)}"
                yield plain(named.rstrip()) + note
            else:
                yield plain(f"expect {value_text(intent['expect'], full)}") + note


def approval_lines(request: ApprovalRequest) -> Iterator[str]:
    rule = plain(f"{request.policy}/{request.rule}")
    yield f"{plain(request.id)}  {coloured(request.state)}  {rule}"
    lines = [
        request.summary,
        f"asked {time_text(request.requested_at)} UTC by agent {request.agent}, run {request.run}",
    ]
    if request.decided_by:
        lines.append(f"decided by {request.decided_by}: {request.reason or 'no reason given'}")
    if request.state in ("pending", "approved"):
        lines.append(f"expires {time_text(request.expires_at)} UTC")
    yield from indented(map(plain, lines))


def attempt_lines(attempt: HeldAttempt | None, full: bool) -> Iterator[str]:
    """What the answer covers comes first, and is never cut short."""
    if attempt is None:
        yield "  What was attempted cannot be shown: its entry is pruned, erased or damaged."
        return
    lines = [attempt.promise]
    if attempt.asked:
        unknown = "Attempted rows (the entry does not say which the rule selected):"
        lines.append("Covered by the answer:" if attempt.divided else unknown)
        lines += indented(diff_lines(attempt.asked, full=True))
    if call := attempt.decision.call:
        whole = full or attempt.decision.subject == "call"
        lines.append(f"call {plain(call.tool)} {named_values(call.arguments, whole)}")
    if attempt.others:
        lines += [
            "Also in the commit, and not covered:",
            *indented(diff_lines(attempt.others, full)),
        ]
    yield from indented(lines)


def _decision(
    decision: Decision, requests: Mapping[str, ApprovalRequest], full: bool
) -> Iterator[str]:
    where = f" in {plain(decision.call.id)}" if decision.call else ""
    count = len(decision.changes)
    size = f", {count} record{'s' * (count != 1)}" if count else ""
    ruling = ruling_word(decision.decision)
    yield f"{time_text(decision.at)} {decision.subject}{where}{size}: {ruling}"
    for approval in decision.approvals:
        line = f"  approval {approval.id} ({approval.rule})"
        if (request := requests.get(approval.id)) and request.decided_by:
            answer = "denied" if request.state == "denied" else "approved"
            line += f" {answer} by {request.decided_by}: {request.reason or 'no reason given'}"
        yield plain(line)
    if decision.decision != "allowed" or full:
        yield from indented(_findings(decision.findings, decision.errors, full))
        yield from indented(plain(f"{n.policy}/{n.rule}: {n.summary}") for n in decision.needs)
        if told := decision.told or (not decision.kept and decision.call and decision.call.refusal):
            yield f"  told: {plain(told)}"
        yield from indented(map(plain, decision.statements))
        yield from indented(diff_lines(decision.changes, full))


def _findings(findings: Sequence[Finding], errors: Sequence[Unjudged], full: bool) -> Iterator[str]:
    for finding in findings if full else findings[:MOST_CHANGES]:
        rule = f"{finding.policy}/{finding.rule}"
        yield f"{coloured(finding.kind)} {plain(rule)}: {plain(finding.message)}"
    if not full and len(findings) > MOST_CHANGES:
        yield f"and {len(findings) - MOST_CHANGES} more; --full shows all"
    for error in errors:
        yield f"{coloured('error')} {plain(error.message)} {plain(error.detail or '')}".rstrip()


def _review(review: Review) -> Iterator[str]:
    opinion = review.error or f"p_wrong {review.p_wrong}"
    shortened = ", from a shortened run" if review.shortened else ""
    hidden = ", with dialogue hidden" if review.dialogue_hidden else ""
    yield coloured(review.verdict) + plain(f" by {review.model}{shortened}{hidden}: {opinion}")
    for finding in review.findings:
        marks = dict.fromkeys(finding.unverified, " (unverified)")
        where = f" {finding.table}{marks.get('table', '')}" if finding.table else ""
        yield coloured(finding.kind) + plain(f"{where}: {finding.message}")
        if finding.quote:
            yield plain(f"  quote{marks.get('quote', '')}: {finding.quote}")


def _ending(run: RunSummary) -> str:
    note = " (rehearsal)" if run.rehearse else " (rolled back)" if run.rolled_back else ""
    return (run.ending or "open") + note + " (erased)" * run.erased


def _verdict(run: Run | RunSummary) -> str:
    if run.resolved_as:
        return f"{run.verdict} (resolved: {run.resolved_as})"
    return "fail (silent)" if run.silent else run.verdict or ""
