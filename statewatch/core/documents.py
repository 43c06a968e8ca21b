"""The JSON form of runs, as the API and `--json` give it. Serialize with `jsontext.dumps`."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from statewatch.core import jsontext, values
from statewatch.core.model import Call, Decision, Finding, Run, Unjudged, Utterance
from statewatch.core.records import Change, Row, Table
from statewatch.core.redaction import Redaction
from statewatch.core.weights import long_unchanged

Document = dict[str, Any]

# Past this many characters of long values that a run's decisions repeat, they leave them out.
_MOST_REPEATED = 8 << 20


def unparsed_json(base: str, text: str | None) -> Any:
    """As `values.to_json`, but huge JSON stays text, which only `jsontext` can serialize."""
    if text and values.is_huge_json(base, text):
        return jsontext.verbatim(text)
    return values.to_json(base, text)


def row_document(table: Table, row: Row, redaction: Redaction, *, parsed: bool = True) -> Document:
    shown = values.to_json if parsed else unparsed_json
    return {
        column.name: shown(column.base, text)
        for column, text in zip(table.columns, redaction.row(table, row), strict=True)
    }


def change_document(
    change: Change, redaction: Redaction, *, parsed: bool = True, omit: Collection[int] = ()
) -> Document:
    """`omit` has the positions of columns to leave out."""
    table = change.table
    omitted = [table.columns[at].name for at in omit]

    def image(row: Row | None) -> Document | None:
        if row is None:
            return None
        if omit:
            row = tuple(None if at in omit else text for at, text in enumerate(row))
        document = row_document(table, row, redaction, parsed=parsed)
        for name in omitted:
            del document[name]
        return document

    before, after = image(change.before), image(change.after)
    latest = after or before or {}
    document: Document = {
        "table": table.name,
        "op": change.op,
        "key": {name: latest[name] for name in table.key or latest},
        "before": before,
        "after": after,
    }
    if omitted:
        document["omitted"] = omitted
    if change.attributed:
        document["attributed"] = change.attributed
    return {**document, "irreversible": True} if table.virtual else document


def omissible(change: Change) -> dict[int, str]:
    """By position, the long values that an update left alone, unless they identify its record."""
    unchanged = long_unchanged(change)
    return unchanged and {
        at: text for at, text in unchanged.items() if at not in change.table.key_positions
    }


class _Repeats:
    """Keeps a document from growing by a wide row's width with each update of it."""

    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._room = _MOST_REPEATED

    def to_omit(self, change: Change) -> list[int]:
        omit = []
        for at, text in omissible(change).items():
            if text in self._shown:
                self._room -= len(text)
                omit += [at] if self._room < 0 else []
            self._shown.add(text)
        return omit


def finding_document(finding: Finding) -> Document:
    return {name: getattr(finding, name) for name in Finding.__slots__}


def unjudged_document(error: Unjudged, redaction: Redaction) -> Document:
    document = {name: getattr(error, name) for name in Unjudged.__slots__}
    return {**document, "detail": redaction.free_text(error.detail)}


def utterance_document(utterance: Utterance, redaction: Redaction) -> Document:
    text = utterance.mask.text if utterance.mask else redaction.free_text(utterance.text)
    document = {"seq": utterance.seq, "role": utterance.role, "text": text}
    return {**document, "late": True} if utterance.late else document


def call_document(call: Call, redaction: Redaction) -> Document:
    document = {
        "id": call.id,
        "seq": call.seq,
        "tool": call.tool,
        "arguments": redaction.arguments(call.tool, call.arguments),
        "started_at": call.started_at,
        "ended_at": call.ended_at,
        "is_error": call.is_error,
        "outcome": call.outcome,
        "retryable": call.retryable,
        "error": redaction.free_text(call.error),
        "decision": call.decision,
        "findings": [finding_document(finding) for finding in call.findings],
        "refusal": call.refusal,
    }
    if call.result_kept:  # as free text, it may quote any value
        document["result"] = redaction.digest(call.result) if redaction else call.result
    return document


def _decision_document(decision: Decision, redaction: Redaction) -> Document:
    return {
        "id": decision.id,
        "subject": decision.subject,
        "call": decision.call.id if decision.call else None,
        "at": decision.at,
        "decision": decision.decision,
        "committed": decision.committed,
        "policy_digest": decision.policy_digest,
        "findings": [finding_document(finding) for finding in decision.findings],
        "errors": [unjudged_document(error, redaction) for error in decision.errors],
        "statements": decision.statements,
        "inexact_rules": decision.inexact_rules,
        "approval_rules": [f"{need.policy}/{need.rule}" for need in decision.needs],
        "approvals": [approval.id for approval in decision.approvals],
    }


def run_document(run: Run, redaction: Redaction) -> Document:
    document = _lazy_run_document(run, redaction, parsed=True)
    decisions = [each | {"changes": list(each["changes"])} for each in document["decisions"]]
    lists = {name: list(document[name]) for name in ("changes", "calls")}
    return document | lists | {"decisions": decisions}


def run_json(run: Run, redaction: Redaction) -> Iterator[bytes]:
    """The run as it is at the first piece. It stays referenced, as in use, until the last."""
    yield from jsontext.pieces(_lazy_run_document(run, redaction, parsed=False))


def _lazy_run_document(run: Run, redaction: Redaction, *, parsed: bool) -> Document:
    shown, repeats = partial(change_document, redaction=redaction, parsed=parsed), _Repeats()

    def with_changes(decision: Decision) -> Document:
        changes = (shown(change, omit=repeats.to_omit(change)) for change in decision.changes)
        return _decision_document(decision, redaction) | {"changes": changes}

    return {
        "id": run.id,
        "agent": run.agent,
        "workflow": run.workflow,
        "params": redaction.params(run.params),
        "intents": None if run.intents is None else redaction.intents(run.intents),
        "metadata": redaction.params(run.metadata),
        "task": run.task,
        "model": run.model,
        "rehearse": run.rehearse,
        "settle_seconds": run.settle_seconds,
        "policies": run.policies,
        "policy_digest": run.policy_digest,
        "trace_id": run.trace_id,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "ending": run.ending,
        "cost_usd": run.cost_usd,
        "verdict": run.verdict,
        "silent": run.silent,
        "committed": run.committed,
        "findings": [finding_document(finding) for finding in run.findings],
        "errors": [unjudged_document(error, redaction) for error in run.errors],
        "warnings": [asdict(warning) for warning in run.warnings],
        "inexact_rules": run.inexact_rules,
        "erased": run.erased and asdict(run.erased),
        "review": run.review and asdict(run.review),
        "resolution": run.resolution and asdict(run.resolution),
        "earlier_resolutions": [asdict(each) for each in run.resolutions[:-1]],
        "undo": run.undo and asdict(run.undo),
        "messages": [utterance_document(utterance, redaction) for utterance in run.messages],
        "dialogue_cut": run.dialogue_cut,
        "changes": (shown(change) for change in list(run.changes)),
        "calls": (call_document(call, redaction) for call in list(run.calls)),
        "decisions": (with_changes(decision) for decision in list(run.decisions)),
    }
