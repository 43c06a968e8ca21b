"""The JSON form of runs, as the API and `--json` give it. Serialize with `jsontext.dumps`."""

from dataclasses import asdict
from typing import Any

from statewatch.core import values
from statewatch.core.model import Call, Decision, Finding, Run, Unjudged, Utterance
from statewatch.core.records import Change, Row, Table
from statewatch.core.redaction import Redaction

Document = dict[str, Any]


def row_document(table: Table, row: Row, redaction: Redaction) -> Document:
    return {
        column.name: values.to_json(column.base, text)
        for column, text in zip(table.columns, redaction.row(table, row), strict=True)
    }


def change_document(change: Change, redaction: Redaction) -> Document:
    table = change.table
    before = None if change.before is None else row_document(table, change.before, redaction)
    after = None if change.after is None else row_document(table, change.after, redaction)
    latest = after or before or {}
    document = {
        "table": table.name,
        "op": change.op,
        "key": {name: latest[name] for name in table.key or latest},
        "before": before,
        "after": after,
    }
    return {**document, "irreversible": True} if table.virtual else document


def finding_document(finding: Finding) -> Document:
    return {name: getattr(finding, name) for name in Finding.__slots__}


def unjudged_document(error: Unjudged, redaction: Redaction) -> Document:
    document = {name: getattr(error, name) for name in Unjudged.__slots__}
    return {**document, "detail": redaction.free_text(error.detail)}


def utterance_document(utterance: Utterance, redaction: Redaction) -> Document:
    text = redaction.free_text(utterance.text)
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


def decision_document(decision: Decision, redaction: Redaction) -> Document:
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
        "changes": [change_document(change, redaction) for change in decision.changes],
        "statements": decision.statements,
        "approval_rules": [f"{need.policy}/{need.rule}" for need in decision.needs],
        "approvals": [approval.id for approval in decision.approvals],
    }


def run_document(run: Run, redaction: Redaction) -> Document:
    return {
        "id": run.id,
        "agent": run.agent,
        "workflow": run.workflow,
        "params": redaction.params(run.params),
        "task": run.task,
        "model": run.model,
        "rehearse": run.rehearse,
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
        "changes": [change_document(change, redaction) for change in run.changes],
        "calls": [call_document(call, redaction) for call in run.calls],
        "decisions": [decision_document(decision, redaction) for decision in run.decisions],
        "messages": [utterance_document(utterance, redaction) for utterance in run.messages],
        "dialogue_cut": run.dialogue_cut,
    }
