"""What a SQLSTATE says about a failed call."""

from collections.abc import Sequence

from statewatch.core import sqlstates
from statewatch.core.model import Outcome

# By whole code, or else by its two-character class.
_OUTCOMES: dict[str, Outcome] = {
    sqlstates.CONNECTION_CLASS: "transient",
    sqlstates.ROLLBACK_CLASS: "transient",
    sqlstates.RESOURCE_CLASS: "transient",
    sqlstates.INTERVENTION_CLASS: "transient",
    sqlstates.LOCK_NOT_AVAILABLE: "transient",
    sqlstates.OBJECT_IN_USE: "transient",
    sqlstates.NO_DATA_CLASS: "not_found",
    sqlstates.NO_DATA_FOUND: "not_found",
    sqlstates.DATA_CLASS: "invalid_arguments",
    sqlstates.NOT_NULL_VIOLATION: "invalid_arguments",
    # SQL that the model wrote.
    sqlstates.SYNTAX_ERROR: "invalid_arguments",
    sqlstates.UNDEFINED_COLUMN: "invalid_arguments",
    sqlstates.DATATYPE_MISMATCH: "invalid_arguments",
    sqlstates.UNDEFINED_FUNCTION: "invalid_arguments",
    sqlstates.UNDEFINED_TABLE: "invalid_arguments",
    sqlstates.CONSTRAINT_CLASS: "precondition",
    sqlstates.CHECK_OPTION_CLASS: "precondition",
    sqlstates.PREREQUISITE_CLASS: "precondition",
    sqlstates.RAISE_EXCEPTION: "precondition",
}


def _outcome(sqlstate: str) -> Outcome:
    return _OUTCOMES.get(sqlstate) or _OUTCOMES.get(sqlstate[:2], "other")


def is_transient(sqlstate: str) -> bool:
    return _outcome(sqlstate) == "transient"


def outcome_of(met: Sequence[str]) -> Outcome:
    """The class of a call that failed after its SQL met these errors: the last real one counts."""
    causes = [state for state in met if state != sqlstates.IN_FAILED_TRANSACTION]
    return _outcome(causes[-1]) if causes else "other"
