"""Runs and approvals as lines for a terminal. All that was recorded passes through `plain`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len
from typer import style

from statewatch.core import jsontext
from statewatch.core.differences import Passage, compare
from statewatch.core.documents import change_document
from statewatch.core.model import (
    AWAITING_APPROVAL,
    Decision,
    Finding,
    IntentList,
    Review,
    Run,
    RunResolution,
    RunUndo,
    Unjudged,
)
from statewatch.core.records import Change
from statewatch.core.redaction import Redaction
from statewatch.ledger.approvals import ApprovalRequest, HeldAttempt
from statewatch.ledger.damage import SalvagedRun
from statewatch.ledger.reading import RunSummary

_COLOURS = {
    **dict.fromkeys(("pass", "ok", "allowed", "approved", "used", "insert"), "green"),
    **dict.fromkeys(("fail", "fail (silent)", "blocked", "denied", "delete"), "red"),
    **dict.fromkeys(("wrong", "missing", "extra"), "red"),
    **dict.fromkeys(("error", "unchecked", "would_block", "pending", "update"), "yellow"),
    "suspect": "yellow",
}
_ATTRIBUTED = {None: "", "tag": " (by tag)", "scope": " (inferred from its scope)"}
_MOST_CHANGES, _LONGEST_VALUE = 50, 120


def plain(text: str) -> str:
    """With control characters spelt out, so that none can steer the terminal or fake a line."""
    return text if text.isprintable() else "".join(map(_spelt, text))


def runs_table(runs: Iterable[RunSummary]) -> Iterator[str]:
    rows = [
        (
            *(run.id, _time(run.started_at), run.workflow, _ending(run)),
            *(_verdict(run), str(run.records or 0) if run.ending else ""),
            ", ".join(run.rules or ()),
        )
        for run in runs
    ]
    titles = ("RUN", "STARTED (UTC)", "WORKFLOW", "ENDING", "VERDICT", "CHANGES", "RULES")
    return table_lines(titles, rows)


def table_lines(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [
        max(cell_len(plain(cell)) for cell in cells) for cells in zip(titles, *rows, strict=True)
    ]
    for row in (titles, *rows):
        cells = [
            (_word(cell) if title == "VERDICT" else plain(cell))
            + " " * (width - cell_len(plain(cell)))
            for title, cell, width in zip(titles, row, widths, strict=True)
        ]
        yield "  ".join(cells).rstrip()


def run_lines(
    found: SalvagedRun, requests: Mapping[str, ApprovalRequest], *, full: bool
) -> Iterator[str]:
    """Without `full`, long values and long lists of changes are cut short."""
    run = found.run
    verdict = _word(_verdict(run)) if run.ending else "open"
    rehearsal = " (rehearsal)" if run.rehearse else ""
    yield f"{_painted(f'Run {plain(run.id)}', bold=True)}: {verdict}{rehearsal}"
    yield from _indented(_painted(plain(doubt), fg="red") for doubt in found.doubts)
    if erased := run.erased:
        yield plain(f"  Erased by {erased.by} at {_time(erased.at)} UTC: {erased.reason}")
    facts = {
        "workflow": run.workflow,
        "agent": run.agent,
        "task": run.task,
        "model": run.model,
        "params": _named_values(run.params, full) if run.params else None,
        "metadata": _named_values(run.metadata, full) if run.metadata else None,
        "policies": ", ".join(run.policies) or "none",
        "started": f"{_time(run.started_at)} UTC",
        "ended": run.ended_at and f"{_time(run.ended_at)} UTC, {run.ending}",
        "reply": run.reply and _value(run.reply, full),
        "trace": run.trace_id,
    }
    yield from (f"  {name:9}{plain(fact)}" for name, fact in facts.items() if fact)
    yield from _section("Undo", [_undo(run.undo)] if run.undo else ())
    yield from _section("Resolution", resolution_lines(run.resolutions))
    yield from _section("Intents", _intents(run.intent_lists, full))
    yield from _section("Findings", _findings(run.findings, run.errors, full))
    yield from _section("Warnings", (plain(warning.message) for warning in run.warnings))
    yield from _section("Not exact: these read the tables later", map(plain, run.inexact_rules))
    yield from _section("Review by a model", _review(run.review) if run.review else ())
    state = "committed" if run.committed else "not committed"
    changes = [*_diff(run.changes, full), *map(_count, erased.changes if erased else ())]
    yield from _section(f"Net changes ({state})", changes or ["none"])
    calls = (
        f"{plain(call.id)} {plain(call.tool)} {_named_values(call.arguments, full)}: "
        + _ruling(call.outcome or "unfinished")
        + (f" -> {_value(call.result, full)}" if call.result is not None else "")
        for call in run.calls
    )
    yield from _section("Calls", calls)
    said = (
        f"{each.role:9} {'(late) ' * each.late}{_cut(each.text, full)}" for each in run.messages
    )
    yield from _section("Dialogue", [*said, *["(part of it is missing)"] * run.dialogue_cut])
    decisions = (line for each in run.decisions for line in _decision(each, requests, full))
    yield from _section("Decisions", decisions)


def resolution_lines(resolutions: Sequence[RunResolution]) -> Iterator[str]:
    for each in reversed(resolutions):
        note = "" if each is resolutions[-1] else " (replaced)"
        yield plain(f"{each.outcome} by {each.by} at {_time(each.at)} UTC{note}: {each.reason}")
        if each.mistaken and each.outcome != "false-alarm":
            yield plain(f"  false alarms: {', '.join(each.mistaken)}")


def _count(erased: Mapping[str, Any]) -> str:
    return f"{_word(erased['op'])} {plain(erased['table'])}: {erased['records']:,} erased"


def _undo(undo: RunUndo) -> str:
    ignored = f" (ignored: {', '.join(undo.ignored)})" if undo.ignored else ""
    return plain(f"{undo.outcome} by {undo.by} at {_time(undo.at)} UTC{ignored}: {undo.reason}")


def _intents(lists: Sequence[IntentList], full: bool) -> Iterator[str]:
    for stated in reversed(lists):
        note = "" if stated is lists[-1] else " (replaced)"
        if not stated.intents:
            yield f"none: nothing should change{note}"
        for intent in stated.intents:
            if "workflow" in intent:
                named = f"{intent['workflow']} {_named_values(intent['params'], full)}"
                yield plain(named.rstrip()) + note
            else:
                yield plain(f"expect {_value(intent['expect'], full)}") + note


def approval_lines(request: ApprovalRequest) -> Iterator[str]:
    rule = plain(f"{request.policy}/{request.rule}")
    yield f"{plain(request.id)}  {_word(request.state)}  {rule}"
    lines = [
        request.summary,
        f"asked {_time(request.requested_at)} UTC by agent {request.agent}, run {request.run}",
    ]
    if request.decided_by:
        lines.append(f"decided by {request.decided_by}: {request.reason or 'no reason given'}")
    if request.state in ("pending", "approved"):
        lines.append(f"expires {_time(request.expires_at)} UTC")
    yield from _indented(map(plain, lines))


def attempt_lines(attempt: HeldAttempt | None, full: bool) -> Iterator[str]:
    """What the answer covers comes first, and is never cut short."""
    if attempt is None:
        yield "  What was attempted cannot be shown: its entry is pruned, erased or damaged."
        return
    lines = [attempt.promise]
    if attempt.asked:
        unknown = "Attempted rows (the entry does not say which the rule selected):"
        lines.append("Covered by the answer:" if attempt.divided else unknown)
        lines += _indented(_diff(attempt.asked, full=True))
    if call := attempt.decision.call:
        whole = full or attempt.decision.subject == "call"
        lines.append(f"call {plain(call.tool)} {_named_values(call.arguments, whole)}")
    if attempt.others:
        lines += ["Also in the commit, and not covered:", *_indented(_diff(attempt.others, full))]
    yield from _indented(lines)


def _decision(
    decision: Decision, requests: Mapping[str, ApprovalRequest], full: bool
) -> Iterator[str]:
    where = f" in {plain(decision.call.id)}" if decision.call else ""
    count = len(decision.changes)
    size = f", {count} record{'s' * (count != 1)}" if count else ""
    yield f"{_time(decision.at)} {decision.subject}{where}{size}: {_ruling(decision.decision)}"
    for approval in decision.approvals:
        line = f"  approval {approval.id} ({approval.rule})"
        if (request := requests.get(approval.id)) and request.decided_by:
            answer = "denied" if request.state == "denied" else "approved"
            line += f" {answer} by {request.decided_by}: {request.reason or 'no reason given'}"
        yield plain(line)
    if decision.decision != "allowed" or full:
        yield from _indented(_findings(decision.findings, decision.errors, full))
        yield from _indented(plain(f"{n.policy}/{n.rule}: {n.summary}") for n in decision.needs)
        if told := decision.told or (not decision.kept and decision.call and decision.call.refusal):
            yield f"  told: {plain(told)}"
        yield from _indented(map(plain, decision.statements))
        yield from _indented(_diff(decision.changes, full))


def _findings(findings: Sequence[Finding], errors: Sequence[Unjudged], full: bool) -> Iterator[str]:
    for finding in findings if full else findings[:_MOST_CHANGES]:
        rule = f"{finding.policy}/{finding.rule}"
        yield f"{_word(finding.kind)} {plain(rule)}: {plain(finding.message)}"
    if not full and len(findings) > _MOST_CHANGES:
        yield f"and {len(findings) - _MOST_CHANGES} more; --full shows all"
    for error in errors:
        yield f"{_word('error')} {plain(error.message)} {plain(error.detail or '')}".rstrip()


def _review(review: Review) -> Iterator[str]:
    opinion = review.error or f"p_wrong {review.p_wrong}"
    shortened = ", from a shortened run" if review.shortened else ""
    hidden = ", with dialogue hidden" if review.dialogue_hidden else ""
    yield f"{_word(review.verdict)} by {plain(review.model)}{shortened}{hidden}: {plain(opinion)}"
    for finding in review.findings:
        marks = dict.fromkeys(finding.unverified, " (unverified)")
        where = f" {finding.table}{marks.get('table', '')}" if finding.table else ""
        yield _word(finding.kind) + plain(f"{where}: {finding.message}")
        if finding.quote:
            yield plain(f"  quote{marks.get('quote', '')}: {finding.quote}")


def _diff(changes: Iterable[Change], full: bool) -> Iterator[str]:
    listed = list(changes)
    for change in listed if full else listed[:_MOST_CHANGES]:
        document, table = change_document(change, Redaction()), change.table
        key = ", ".join(f"{name}={_value(document['key'][name], full)}" for name in table.key)
        note = " (irreversible)" if table.virtual else _ATTRIBUTED[change.attributed]
        yield f"{_word(change.op)} {plain(f'{table.name} {key}').rstrip()}{note}"
        names = [name for name in change.changed_columns() if name not in table.key]
        width = max((len(plain(name)) for name in names), default=0)
        for name in names:
            values = [document[side][name] for side in ("before", "after") if document[side]]
            colours = {"insert": ["green"], "delete": ["red"]}.get(change.op, ["red", "green"])
            sides = [_value(value, full) for value in values]
            if len(sides) == 2 and max(map(len, sides)) > _LONGEST_VALUE:
                before, after = (jsontext.dumps(value).decode() for value in values)
                sides = [_marked(passages, full) for passages in compare(before, after)]
            shown = [_painted(text, fg=fg) for text, fg in zip(sides, colours, strict=True)]
            yield f"  {plain(name):{width}}  {' -> '.join(shown)}"
    if not full and len(listed) > _MOST_CHANGES:
        yield f"and {len(listed) - _MOST_CHANGES} more; --full shows all"


def _section(title: str, lines: Iterable[str]) -> list[str]:
    body = list(_indented(lines))
    return ["", _painted(title, bold=True), *body] if body else []


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _marked(passages: Iterable[Passage], full: bool) -> str:
    """One side of a long value, with «» around what changed."""
    parts = []
    for kind, text in passages:
        if kind == "changed":
            parts.append(f"«{_cut(text, full)}»")
        elif kind == "folded" and not full:
            parts.append(f"...({len(text)} unchanged characters)...")
        else:
            parts.append(plain(text))
    return "".join(parts)


def _named_values(values: Any, full: bool) -> str:
    """Arguments or params. Each is cut on its own, so that a long one hides no other."""
    if not isinstance(values, dict):
        return _value(values, full)
    pairs = (f"{_value(name, full)}:{_named_values(value, full)}" for name, value in values.items())
    return "{" + ",".join(pairs) + "}"


def _value(value: Any, full: bool) -> str:
    return _cut(jsontext.dumps(value).decode(), full)


def _cut(text: str, full: bool) -> str:
    if not full and len(text) > _LONGEST_VALUE:
        text = f"{text[:_LONGEST_VALUE]}... ({len(text)} characters; --full shows all)"
    return plain(text)


def _ending(run: RunSummary) -> str:
    note = " (rehearsal)" if run.rehearse else " (rolled back)" if run.rolled_back else ""
    return (run.ending or "open") + note + " (erased)" * run.erased


def _verdict(run: Run | RunSummary) -> str:
    if run.resolved_as:
        return f"{run.verdict} (resolved: {run.resolved_as})"
    return "fail (silent)" if run.silent else run.verdict or ""


def _ruling(word: str) -> str:
    """A decision, or a call's outcome."""
    return _painted("awaiting approval", fg="yellow") if word == AWAITING_APPROVAL else _word(word)


def _word(word: str) -> str:
    return _painted(word, fg=_COLOURS[word]) if word in _COLOURS else plain(word)


def _painted(text: str, **how: Any) -> str:
    return text if os.environ.get("NO_COLOR") else style(text, **how)


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def _spelt(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
