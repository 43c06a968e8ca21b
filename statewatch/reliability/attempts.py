"""One attempt at a task, from a file, the ledger or a trial."""

from collections.abc import Sequence
from typing import NamedTuple

UNFINISHED = frozenset({"truncated", "error", "abandoned"})

SIGNATURES = {
    "unfinished": "unfinished",
    "unrecovered_tool_error": "unrecovered tool error",
    "no_state_changing_action": "no state-changing action",
    "wrong_state_update": "wrong state update",
    "not_judged": "could not be judged",
}


class JudgedRun(NamedTuple):
    """What statewatch knows of an attempt that it judged itself."""

    id: str
    verdict: str
    ending: str
    silent: bool
    last_call_failed: bool
    changed_rows: bool
    kinds: Sequence[str]  # each once
    rules: Sequence[str]  # broken ones, each once, as policy/rule

    @property
    def signature(self) -> str:
        """How it failed: the first that fits."""
        if self.ending in UNFINISHED:
            return "unfinished"
        if self.last_call_failed:
            return "unrecovered_tool_error"
        if self.verdict == "error":
            return "not_judged"
        return "wrong_state_update" if self.changed_rows else "no_state_changing_action"


class Attempt(NamedTuple):
    task: str
    passed: bool | None  # None when it has no result: no policy applied, or it never ran
    model: str | None = None
    workflow: str | None = None
    cost_usd: float | None = None
    run: JudgedRun | None = None
    errored: bool = False  # a benchmark recorded an error, or no score, so it counts as failed
