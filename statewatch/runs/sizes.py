"""Keeping each run, and all open runs together, within their limits of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from statewatch.config.settings import Limits
from statewatch.core import sqlstates
from statewatch.core.errors import LimitExceeded
from statewatch.core.model import Call, Decision, Run, Unjudged
from statewatch.core.records import Change
from statewatch.core.weights import SharedValues, weight_of

# What each of these takes, apart from the values in it.
_RUN_BYTES, _CALL_BYTES, _DECISION_BYTES, _FINDING_BYTES = 4096, 768, 768, 512
_SHORT_ERROR = 1000  # characters that are kept of a call's error when there is no room
# Past a limit, calls and decisions have no values, but could still come without end. A run keeps
# this many of them, the first and the latest. The ledger has them all.
_MOST_BARE = 1000


def run_too_large(limits: Limits) -> Unjudged:
    return Unjudged(f"the run takes more than {limits.run_bytes:,} bytes (limits.run_bytes)")


@dataclass
class _Account:
    bytes: int = 0
    values: SharedValues = field(default_factory=SharedValues)
    bare: list[Call | Decision] = field(default_factory=list)  # what came past a limit
    in_error: bool = False  # whether it has kept a decision that makes its verdict `error`


class Sizes:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._accounts: dict[Run, _Account] = {}  # of the open runs; a lone write has none
        self._total = 0

    def open(self, run: Run) -> None:
        """Raises LimitExceeded. A run that a call or a write names is always opened."""
        size = _RUN_BYTES + weight_of([run.params, run.request, run.task, run.model])
        size += weight_of([run.stated_intents, run.metadata])
        if run.origin == "api":
            self._demand(_Account(), size)
        self._accounts[run] = _Account()
        self._add(run, size)

    def close(self, run: Run) -> None:
        if account := self._accounts.pop(run, None):
            self._total -= account.bytes

    def add_params(self, run: Run, params: Any) -> None:
        """Raises LimitExceeded."""
        size = weight_of(params)
        self._demand(self._account(run), size)
        self._add(run, size)

    def objection(self, run: Run, changes: Sequence[Change]) -> Unjudged | None:
        """Why there is no room for a commit's changes."""
        if not changes:
            return None
        account = self._account(run)
        size, _ = account.values.share(changes)
        if run not in self._accounts and size <= self._limits.run_bytes:
            return None  # nothing of it stays in memory
        return self._lack(account, size)

    def add_decision(self, run: Run, decision: Decision) -> None:
        """It is among the run's already."""
        if (account := self._accounts.get(run)) is None:
            return
        size = _weight_without_rows(decision)
        if decision.changes:
            rows, fresh = account.values.share(decision.changes)
            account.values.keep(fresh)
            size += rows
        elif self._lack(account, size) and (account.in_error or not decision.kept):
            self._add_bare(run, account, decision)
            return
        account.in_error |= decision.kept and any(e.policy is None for e in decision.errors)
        self._add(run, size)

    def add_call(self, run: Run, call: Call) -> Unjudged | None:
        """If there is no room for it, it loses its arguments, and the answer says why."""
        account, size = self._account(run), _CALL_BYTES + weight_of([call.tool, call.arguments])
        if objection := self._lack(account, size):
            call.arguments = {}
            self._add_bare(run, account, call)
        else:
            self._add(run, size)
        return objection

    def add_error(self, run: Run, error: str | None) -> str | None:
        """As much of a call's error as there is room for."""
        return (
            error[:_SHORT_ERROR] if error and not self.make_room(run, weight_of(error)) else error
        )

    def make_room(self, run: Run, size: int) -> bool:
        """Count what the run can do without, if there is room for it."""
        if size > 0 and self._lack(self._account(run), size):
            return False
        self._add(run, size)
        return True

    def _account(self, run: Run) -> _Account:
        return self._accounts.get(run) or _Account()

    def _add(self, run: Run, size: int) -> None:
        if account := self._accounts.get(run):
            account.bytes += size
            self._total += size

    def _lack(self, account: _Account, size: int) -> Unjudged | None:
        limits = self._limits
        if account.bytes + size > limits.run_bytes:
            return run_too_large(limits)
        if self._total + size > limits.open_bytes:
            text = f"the open runs take more than {limits.open_bytes:,} bytes (limits.open_bytes)"
            return Unjudged(text, sqlstate=sqlstates.OUT_OF_MEMORY)
        return None

    def _demand(self, account: _Account, size: int) -> None:
        if objection := self._lack(account, size):
            raise LimitExceeded(f"There is no room: {objection.message}.")

    def _add_bare(self, run: Run, account: _Account, item: Call | Decision) -> None:
        account.bare.append(item)
        if len(account.bare) <= _MOST_BARE:
            return
        dropped = account.bare.pop(_MOST_BARE // 2)
        if isinstance(dropped, Decision):
            run.decisions.remove(dropped)
        elif dropped.ended_at:
            run.calls.remove(dropped)


def weight_of_run(run: Run) -> int:
    """Of one that has ended, in bytes."""
    described: list[Any] = [run.params, run.request, run.task, run.model, run.reply]
    described += [run.stated_intents, run.metadata]
    described += [utterance.text for utterance in run.messages]
    total = _RUN_BYTES + weight_of(described) + _weight_without_rows(run)
    total += sum(
        _CALL_BYTES + weight_of([c.tool, c.arguments, c.error, c.result]) for c in run.calls
    )
    total += sum(map(_weight_without_rows, run.decisions))
    changes = (change for decision in run.decisions for change in decision.changes)
    return total + SharedValues().share(changes)[0]


def _weight_without_rows(judged: Run | Decision) -> int:
    total = _DECISION_BYTES + _FINDING_BYTES * (len(judged.findings) + len(judged.errors))
    for finding in judged.findings:
        total += weight_of([finding.message, finding.key, finding.expected, finding.actual])
    return total + (weight_of(judged.statements) if isinstance(judged, Decision) else 0)
