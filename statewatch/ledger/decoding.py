"""Putting a run together again from its entries."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeVar

from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.model import (
    Approval,
    ApprovalNeed,
    Call,
    Decision,
    Erasure,
    Finding,
    IntentList,
    Review,
    Run,
    RunResolution,
    RunUndo,
    RunWarning,
    Suspicion,
    UndoState,
    Unjudged,
)
from statewatch.core.records import Change
from statewatch.core.weights import SharedValues, weight_of
from statewatch.ledger.dialogue import restore_dialogue
from statewatch.ledger.rows import decode_changes, names_in

RUN_ENTRIES = """
    select body from statewatch.entries where run = %s and kind <> 'approval' order by seq
"""
POLICY_ENTRY = "select body from statewatch.entries where ref = %s order by seq desc limit 1"
PRUNED = Unjudged("The beginning of this run was pruned from the ledger, so it is not shown whole.")
TOO_LARGE = Unjudged("The run is too large to be loaded whole (limits.run_bytes).")
VALUES_LOST = Unjudged("An entry that held long values of this run's rows is missing.")
_UNDO_STATES: dict[str, UndoState] = {
    "undo_begun": "begun",
    "undo": "done",
    "undo_failed": "failed",
}

_Value = TypeVar("_Value", Finding, Unjudged, Approval, ApprovalNeed, RunWarning)


class Assembly:
    """Takes a run's entries in the chain's order, in which a call may follow the end of its run.

    Past `most_bytes`, it leaves out rows and arguments.
    """

    def __init__(self, most_bytes: float = math.inf) -> None:
        self.policy_set: str | None = None  # the digest under which its policies are entered
        self.bytes = 0  # that its rows and arguments take
        self._most_bytes = most_bytes
        self._run: Run | None = None  # from the first entry that describes it
        self._early: list[Document] = []  # entries that wait for that one
        self._opened = False
        self._calls: dict[str, Call] = {}
        self._decisions: dict[str, Decision] = {}
        self._intent_lists: dict[int, IntentList] = {}
        self._lacking: set[str] = set()  # the decisions that name a value which no entry gave
        self._values: dict[str, str] = {}  # by name
        self._shared = SharedValues()

    @property
    def _is_full(self) -> bool:
        return self.bytes > self._most_bytes

    def add(self, bodies: Iterable[str]) -> None:
        for body in bodies:
            entry = jsontext.loads(body)
            self._opened |= entry["kind"] == "open"
            self._early.append(entry)
            if described := entry["data"].get("run"):
                self._run = self._run or _run(described)
                self.policy_set = self.policy_set or described.get("policy_set")
            while self._run and self._early:
                self._add_entry(self._run, self._early.pop(0))

    def _add_entry(self, run: Run, entry: Document) -> None:
        data = entry["data"]
        run.params |= data.get("params") or data.get("run", {}).get("params", {})
        if "end" in data or entry["kind"] == "params":
            _amend(run, data.get("run") or data)
        for stated in data.get("intents") or data.get("run", {}).get("intents", ()):
            self._intent_lists[stated["number"]] = IntentList(**_fields(IntentList, stated))
        if "erasure" in data and run.erased is None:
            run.erased = _erasure(data["erasure"])
        if "dialogue" in data:
            restore_dialogue(run, data["dialogue"])
        if "review" in data:
            run.review = decode_review(data["review"])
        if "resolution" in data:
            run.resolutions.append(decode_resolution(data["resolution"]))
        if "undo" in data:
            run.undo = decode_undo(entry)
        if "call" in data:
            self._add_call(_call(data["call"]))
        if "decision" in data:
            self._add_decision(data)
        if "end" in data and run.ending is None:
            _end(run, entry)

    def run(self) -> Run | None:
        """Call it once, after the last entry."""
        if (run := self._run) is None:
            return None
        for decision in self._decisions.values():
            if decision.call:
                decision = replace(decision, call=self._calls[decision.call.id])
            run.decisions.append(decision)
            if decision.kept:
                run.changes.add(decision.changes)
        run.intent_lists = [stated for _, stated in sorted(self._intent_lists.items())]
        run.calls = sorted(self._calls.values(), key=lambda call: call.seq)
        run.decisions.sort(key=lambda decision: decision.at)
        if run.is_whole_job and not self._opened:
            run.errors = [*run.errors, PRUNED]
        elif any(self._decisions[each].kept for each in self._lacking):
            run.errors = [*run.errors, VALUES_LOST]
        if self._is_full and TOO_LARGE not in run.errors:
            run.errors = [*run.errors, TOO_LARGE]
        return run

    def _add_call(self, call: Call) -> None:
        if call.id not in self._calls:  # else it replaces a decision's copy, which has no outcome
            self.bytes += weight_of(call.arguments)
        if self._is_full:
            call.arguments = {}
        self._calls[call.id] = call

    def _add_decision(self, data: Document) -> None:
        document = data["decision"]
        own_id, call = document["id"], document.get("call")
        for name, text in data.get("values", ()) if not self._is_full else ():
            self._values.setdefault(name, text)
        # A held run's decision is entered again when it commits.
        earlier = self._decisions.get(own_id)
        if earlier and not document["committed"]:
            return
        if call and call["id"] not in self._calls:
            self._add_call(_call(call))
        if earlier and own_id not in self._lacking:
            changes = earlier.changes
        else:
            changes = self._changes(own_id, data)
        self._decisions.pop(own_id, None)
        own_call = self._calls[call["id"]] if call else None
        self._decisions[own_id] = _decision(document, own_call, changes)

    def _changes(self, decision_id: str, data: Document) -> Sequence[Change]:
        if self._is_full:
            return []
        if names_in(data) <= self._values.keys():
            self._lacking.discard(decision_id)
        else:
            self._lacking.add(decision_id)
        changes = decode_changes(data, self._values)
        weight, fresh = self._shared.share(changes)
        self.bytes += weight
        if self._is_full:
            return []
        self._shared.keep(fresh)
        return changes


def assemble(bodies: Iterable[str]) -> Run | None:
    assembly = Assembly()
    assembly.add(bodies)
    return assembly.run()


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
    """Of an entry on its own. A long value that only an earlier entry holds shows as its name."""
    document = data["decision"]
    call = _call(document["call"]) if "call" in document else None
    return _decision(document, call, decode_changes(data, dict(data.get("values", ()))))


def _decision(document: Document, call: Call | None, changes: Sequence[Change]) -> Decision:
    return Decision(
        id=document["id"],
        subject=document["subject"],
        decision=document["decision"],
        call=call,
        at=datetime.fromisoformat(document["at"]),
        policy_digest=document["policy_digest"],
        findings=_each(Finding, document.get("findings")),
        errors=_each(Unjudged, document.get("errors")),
        changes=changes,
        statements=document["statements"],
        needs=_each(ApprovalNeed, document.get("needs")),
        approvals=_each(Approval, document.get("approvals")),
        told=document.get("told"),
        inexact_rules=document.get("inexact_rules", ()),
        kept=document["kept"],
        committed=document["committed"],
        by_guest=document.get("by_guest", False),
    )


def decode_calls(text: str) -> list[Call]:
    return [_call(document) for document in jsontext.loads(text)]


def decode_review(document: Document) -> Review:
    fields = _fields(Review, document)
    fields["at"] = datetime.fromisoformat(document["at"])
    fields["p_wrong"] = None if document["p_wrong"] is None else float(document["p_wrong"])
    fields["findings"] = [Suspicion(**_fields(Suspicion, each)) for each in document["findings"]]
    return Review(**fields)


def decode_resolution(document: Document) -> RunResolution:
    fields = _fields(RunResolution, document)
    fields["at"] = datetime.fromisoformat(document["at"])
    return RunResolution(**fields)


def _erasure(document: Document) -> Erasure:
    fields = _fields(Erasure, document)
    fields["at"] = datetime.fromisoformat(document["at"])
    return Erasure(**fields)


def decode_undo(entry: Document) -> RunUndo:
    state, at = _UNDO_STATES[entry["kind"]], datetime.fromisoformat(entry["at"])
    return RunUndo(state, at=at, **_fields(RunUndo, entry["data"]["undo"]))


def _fields(kind: Any, document: Document) -> Document:
    """Without the keys that it does not know: a newer sidecar may share the ledger."""
    return {name: value for name, value in document.items() if name in kind.__slots__}


def _each(kind: type[_Value], documents: Iterable[Document] | None) -> list[_Value]:
    return [kind(**_fields(kind, document)) for document in documents or ()]


def _run(document: Document) -> Run:
    fields = _fields(Run, document)
    fields["started_at"] = datetime.fromisoformat(document["started_at"])
    fields["settle_seconds"] = float(document.get("settle_seconds", 0))
    run = Run(**fields)
    run.committed = not (run.per_run or run.rehearse)
    return run


def _amend(run: Run, document: Document) -> None:
    """Take over what may have changed since the run was opened."""
    run.metadata = document.get("metadata", {})
    run.policies = document.get("policies", run.policies)
    run.settle_seconds = float(document.get("settle_seconds", run.settle_seconds))
    run.policy_digest = document.get("policy_digest", run.policy_digest)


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
