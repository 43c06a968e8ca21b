"""Putting a run together again from its entries."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.model import (
    Approval,
    ApprovalNeed,
    Call,
    Decision,
    Finding,
    Run,
    RunWarning,
    Unjudged,
)
from statewatch.core.records import Change, Column, Table
from statewatch.ledger.dialogue import restore_dialogue

RUN_ENTRIES = """
    select body from statewatch.entries where run = %s and kind <> 'approval' order by seq
"""
POLICY_ENTRY = "select body from statewatch.entries where ref = %s order by seq desc limit 1"
PRUNED = Unjudged("The beginning of this run was pruned from the ledger, so it is not shown whole.")

_Value = TypeVar("_Value", Finding, Unjudged, Approval, ApprovalNeed, RunWarning)


def assemble(bodies: Iterable[str]) -> Run | None:
    """Entries come in the chain's order, in which a call may follow the end of its run."""
    entries: list[Document] = [jsontext.loads(body) for body in bodies]
    described = [entry["data"]["run"] for entry in entries if "run" in entry["data"]]
    if not described:
        return None
    run = _run(described[0])
    calls: dict[str, Call] = {}
    decisions: dict[str, Decision] = {}
    for entry in entries:
        data = entry["data"]
        run.params |= data.get("params") or data.get("run", {}).get("params", {})
        if "dialogue" in data:
            restore_dialogue(run, data["dialogue"])
        if "call" in data:
            calls[data["call"]["id"]] = _call(data["call"])
        if "decision" in data:
            decision = decode_decision(data)
            # A held run's decision is entered again when it commits.
            if decision.committed or decision.id not in decisions:
                decisions.pop(decision.id, None)
                decisions[decision.id] = decision
        if "end" in data and run.ending is None:
            _end(run, entry)
    for decision in decisions.values():
        if decision.call:  # its own copy of the call lacks the outcome
            decision = replace(decision, call=calls.setdefault(decision.call.id, decision.call))
        run.decisions.append(decision)
        if decision.kept:
            run.changes.add(decision.changes)
    run.calls = sorted(calls.values(), key=lambda call: call.seq)
    run.decisions.sort(key=lambda decision: decision.at)
    if run.is_whole_job and not any(e["kind"] == "open" for e in entries):
        run.errors = [*run.errors, PRUNED]
    return run


def policy_set_of(bodies: Iterable[str]) -> str | None:
    """The digest under which the texts of a run's policies are entered."""
    for body in bodies:
        if digest := jsontext.loads(body)["data"].get("run", {}).get("policy_set"):
            return str(digest)
    return None


def policy_texts(body: str, run: Run) -> dict[str, str]:
    """Of the policies that were loaded together, the texts of the run's, by name."""
    loaded = jsontext.loads(body)["data"]["policies"]
    return {policy["name"]: policy["text"] for policy in loaded if policy["name"] in run.policies}


def decode_decision(data: Document) -> Decision:
    document = data["decision"]
    return Decision(
        id=document["id"],
        subject=document["subject"],
        decision=document["decision"],
        call=_call(document["call"]) if "call" in document else None,
        at=datetime.fromisoformat(document["at"]),
        policy_digest=document["policy_digest"],
        findings=_each(Finding, document.get("findings")),
        errors=_each(Unjudged, document.get("errors")),
        changes=decode_changes(data),
        statements=document["statements"],
        needs=_each(ApprovalNeed, document.get("needs")),
        approvals=_each(Approval, document.get("approvals")),
        told=document.get("told"),
        kept=document["kept"],
        committed=document["committed"],
    )


def decode_changes(data: Document) -> list[Change]:
    tables = [
        _table(schema, relation, tuple(map(tuple, columns)), tuple(key), bool(virtual), *anchor)
        for schema, relation, columns, key, virtual, *anchor in data.get("tables", ())
    ]
    return [
        Change(
            tables[number],
            None if before is None else tuple(before),
            None if after is None else tuple(after),
        )
        for number, before, after in data.get("rows", ())
    ]


@lru_cache(maxsize=2048)  # equal shapes should be one object: caches elsewhere go by identity
def _table(
    schema: str,
    relation: str,
    columns: tuple[Any, ...],
    key: tuple[str, ...],
    virtual: bool,
    *anchor: str,
) -> Table:
    made = tuple(Column(name, cast, base, bool(made_up)) for name, cast, base, made_up in columns)
    return Table(schema, relation, made, key, virtual, anchor)


def _fields(kind: Any, document: Document) -> Document:
    """Without the keys that it does not know: a newer sidecar may share the ledger."""
    return {name: value for name, value in document.items() if name in kind.__slots__}


def _each(kind: type[_Value], documents: Iterable[Document] | None) -> list[_Value]:
    return [kind(**_fields(kind, document)) for document in documents or ()]


def _run(document: Document) -> Run:
    fields = _fields(Run, document)
    fields["started_at"] = datetime.fromisoformat(document["started_at"])
    run = Run(**fields)
    run.committed = not (run.per_run or run.rehearse)
    return run


def _call(document: Document) -> Call:
    fields = _fields(Call, document)
    for name in ("started_at", "ended_at"):
        if fields.get(name):
            fields[name] = datetime.fromisoformat(fields[name])
    fields["findings"] = _each(Finding, fields.get("findings"))
    fields["result_kept"] = "result" in document
    return Call(**fields)


def _end(run: Run, entry: Document) -> None:
    end = entry["data"]["end"]
    run.ending, run.verdict = entry["ending"], entry["verdict"]
    run.ended_at = datetime.fromisoformat(end["at"])
    run.committed, run.reply = end["committed"], end.get("reply")
    run.cost_usd = Decimal(entry["cost_usd"]) if "cost_usd" in entry else None
    run.findings = _each(Finding, end.get("findings"))
    run.errors = _each(Unjudged, end.get("errors"))
    run.warnings = _each(RunWarning, end.get("warnings"))
