"""A record's history, and its forms as JSON and CSV."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from statewatch.core.documents import Document, change_document
from statewatch.core.model import Decision, Finding, Run
from statewatch.core.records import Change
from statewatch.core.redaction import Redaction
from statewatch.ledger import spreadsheet

ChangeOutcome = Literal[
    "committed", "undone", "blocked", "held", "error", "rehearsed", "rolled_back", "uncommitted"
]
_CSV_COLUMNS = (
    *("at", "outcome", "table", "op", "key", "before", "after", "related", "run", "agent"),
    *("workflow", "verdict", "tool", "arguments", "rules"),
)


class RecordEvent(NamedTuple):
    """One change that a run made or attempted."""

    run: Run
    decision: Decision
    change: Change
    related: bool  # its record is not one that was asked for, but refers to one

    @property
    def outcome(self) -> ChangeOutcome:
        run, decision = self.run, self.decision
        if not decision.kept:
            ruling = decision.decision
            return ruling if ruling in ("blocked", "held") else "error"
        if decision.committed or self.change.table.virtual:
            return "undone" if run.undo and run.undo.covers(self.change) else "committed"
        if run.rehearse:
            return "rehearsed"
        return "rolled_back" if run.ending else "uncommitted"

    @property
    def rules(self) -> dict[str, str]:
        """What each `policy/rule` said of its commit, or of this record when the run ended."""
        said = [(each.policy, each.rule, each.message) for each in self._findings()]
        said += [(need.policy, need.rule, need.summary) for need in self.decision.needs]
        return {f"{policy}/{rule}": why for policy, rule, why in said}

    def _findings(self) -> Iterator[Finding]:
        yield from self.decision.findings
        if self.decision.kept and self.run.findings:
            key = change_document(self.change, Redaction())["key"]
            for each in self.run.findings:
                if each.table == self.change.table.name and each.key in (None, key):
                    yield each


@dataclass
class RecordHistory:
    events: list[RecordEvent] = field(default_factory=list)  # oldest first
    gaps: list[str] = field(default_factory=list)  # what was not searched, and how it could be
    notes: list[str] = field(default_factory=list)  # what the ledger no longer has

    @property
    def nothing(self) -> str:
        """What to say if there is no event."""
        if self.gaps or self.notes:
            return "No change was found in what could be searched."
        return "No agent has changed a row with these values, or tried to."

    def document(self) -> Document:
        changes = list(map(_event_document, self.events))
        return {"changes": changes, "complete": not self.gaps, "notes": [*self.gaps, *self.notes]}

    def csv_lines(self) -> Iterator[bytes]:
        """A file may travel alone, so what was not searched stands in it too."""
        documents = map(_event_document, self.events)
        rows = [
            each | (each["call"] or {}) | {"rules": ", ".join(each["rules"])} for each in documents
        ]
        if not self.gaps:
            return spreadsheet.lines(_CSV_COLUMNS, rows)
        gaps = [{"not_searched": gap} for gap in self.gaps]
        return spreadsheet.lines((*_CSV_COLUMNS, "not_searched"), [*rows, *gaps])


def _event_document(event: RecordEvent) -> Document:
    run, call = event.run, event.decision.call
    return {
        "at": event.decision.at,
        "outcome": event.outcome,
        **change_document(event.change, Redaction()),
        "related": event.related,
        "run": run.id,
        "agent": run.agent,
        "workflow": run.workflow,
        "verdict": run.verdict,
        "decision": event.decision.id,
        "call": call and {"id": call.id, "tool": call.tool, "arguments": call.arguments},
        "rules": list(event.rules),
    }
