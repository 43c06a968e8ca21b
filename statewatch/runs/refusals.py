"""What a tool server and its agent are told when something is refused."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from statewatch.core import sqlstates
from statewatch.core.model import AWAITING_APPROVAL, Call, Decision, Outcome
from statewatch.core.records import Change
from statewatch.runs.outcomes import is_transient
from statewatch.runs.rulings import binding_errors, binding_findings

_RETRY_TRANSACTION = (
    sqlstates.SERIALIZATION_FAILURE,
    sqlstates.DEADLOCK_DETECTED,
    sqlstates.LOCK_NOT_AVAILABLE,
)  # drivers and frameworks know to retry these
_MOST_REASONS = 5

_ADVICE: dict[Outcome, str] = {
    "blocked": "Retrying the same thing will not help: change what you do, or hand over.",
    AWAITING_APPROVAL: (
        "A retry with exactly the same arguments can succeed once a person has approved it."
    ),
    "transient": "The cause is temporary, so a retry can help.",
}


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    outcome: Outcome = "blocked"
    sqlstate: str = sqlstates.CHECK_VIOLATION
    rule: str | None = None

    @property
    def may_be_retried_unseen(self) -> bool:
        """A tool server may well retry a serialization failure itself, and succeed."""
        return self.sqlstate.startswith(sqlstates.ROLLBACK_CLASS)

    def of_sql(self) -> str:
        return f"nothing was saved. {self.reason}"

    def of_call(self, call: Call) -> str:
        return (
            f"The call to {call.tool} failed: statewatch did not let it run, so it saved nothing. "
            f"{self.reason} {_ADVICE[self.outcome]}"
        )

    def of_commit(self, changes: Sequence[Change], *, others_stand: bool, certain: bool) -> str:
        """`certain` is false when calls overlapped, and the commit may be another one's."""
        counts = Counter((change.op, change.table.name) for change in changes)
        lost = ", ".join(
            f"{op} of {count} {'row' if count == 1 else 'rows'} in {table}"
            for (op, table), count in counts.most_common(_MOST_REASONS)
        )
        sentences = [
            "This call failed: statewatch refused its database transaction."
            if certain
            else "This call, or one made at the same time, failed: statewatch refused a database "
            "transaction while they ran. Check what was saved.",
            f"This was not saved: {lost}." if lost else "Its changes were not saved.",
            self.reason,
            "What the call had committed before that stands." if others_stand else "",
            _ADVICE[self.outcome],
        ]
        return " ".join(filter(None, sentences))


def refusal_of(decision: Decision, enforcing: Collection[str]) -> Refusal:
    if findings := binding_findings(decision.findings, enforcing):
        reasons = [f"Rule {f.rule} of policy {f.policy}: {f.message}" for f in findings]
        return Refusal(_listed(reasons), rule=findings[0].rule)
    if errors := binding_errors(decision.errors, enforcing):
        # The message of a rule's error names the rule.
        reason = _listed(
            [e.message if e.rule else f"It could not be judged: {e.message}" for e in errors]
        )
        state = errors[0].sqlstate or ""
        return Refusal(
            reason,
            "transient" if all(is_transient(e.sqlstate or "") for e in errors) else "blocked",
            state if state in _RETRY_TRANSACTION else sqlstates.CHECK_VIOLATION,
            errors[0].rule,
        )
    if denied := [a for a in decision.approvals if a.state == "denied"]:
        reasons = [
            f"Rule {a.rule} of policy {a.policy}: a person denied approval {a.id}"
            + (f": {a.reason}" if a.reason else "")
            for a in denied
        ]
        return Refusal(_listed(reasons), rule=denied[0].rule)
    if decision.decision != AWAITING_APPROVAL:
        return Refusal("It was vetoed.")
    waiting = [a for a in decision.approvals if a.state != "approved"] or decision.approvals
    reasons = [f"Rule {a.rule} of policy {a.policy}: held for approval {a.id}" for a in waiting]
    return Refusal(_listed(reasons), AWAITING_APPROVAL, rule=waiting[0].rule)


def _listed(reasons: list[str]) -> str:
    reasons = list(dict.fromkeys(reasons))
    shown = [text if text.endswith((".", "!", "?")) else f"{text}." for text in reasons]
    if (more := len(shown) - _MOST_REASONS) > 0:
        shown[_MOST_REASONS:] = [f"There are {more} more like these."]
    return " ".join(shown)
