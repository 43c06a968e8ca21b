"""What a set of good runs had in common: the evidence for a drafted policy."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from statewatch.core import values
from statewatch.core.model import Run
from statewatch.core.records import Change, Column, Op
from statewatch.core.redaction import is_redacted

_CLOCK_SKEW = timedelta(minutes=1)
_BOOKKEEPING = re.compile(r"(last_)?(created|inserted|updated|modified)(_at|_on)?", re.IGNORECASE)
_PARAM = re.compile(r"(?!(now|reply)$)[A-Za-z_][A-Za-z0-9_]*")
_LONGEST_CONSTANT = 200  # characters; past that, a value is prose or a document

RunChange = tuple[Run, Change]


@dataclass
class Habit:
    """One operation on one table."""

    table: str
    op: Op
    runs: int  # in how many it happened
    records: int  # in all of them together
    fewest: int  # records in one run, counting the runs without any
    most: int
    selectors: dict[Column, str] = field(default_factory=dict)  # always equal to this param
    copies: dict[Column, str] = field(default_factory=dict)  # always set to this param
    constants: dict[str, Any] = field(default_factory=dict)  # always set to this JSON value
    varying: list[str] = field(default_factory=list)  # the other columns that updates changed


def clock_columns(runs: Sequence[Run]) -> dict[tuple[str, str], int]:
    """The (table, column) pairs that only record when a write happened, and how often they did."""
    written: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for run in runs:
        for change in run.changes:
            changed = change.changed_columns() if change.after else []
            for column, text in zip(change.table.columns, change.row, strict=True):
                if column.name in changed and column.base.startswith("timestamp") and text:
                    is_clock = bool(_BOOKKEEPING.fullmatch(column.name)) or _during(run, text)
                    written[change.table.name, column.name].append(is_clock)
    return {place: len(seen) for place, seen in sorted(written.items()) if all(seen)}


def _during(run: Run, text: str) -> bool:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return False
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    return run.started_at - _CLOCK_SKEW <= moment <= (run.ended_at or run.started_at) + _CLOCK_SKEW


def find_habits(runs: Sequence[Run], ignored: Sequence[tuple[str, str]]) -> list[Habit]:
    groups: dict[tuple[str, Op], list[RunChange]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started_at):
        for change in run.changes:
            if change.op != "update" or _written(change, ignored):
                groups[change.table.name, change.op].append((run, change))
    return [_habit(groups[group], len(runs), ignored) for group in sorted(groups)]


def _written(change: Change, ignored: Sequence[tuple[str, str]]) -> set[str]:
    return {name for name in change.changed_columns() if (change.table.name, name) not in ignored}


def _habit(seen: list[RunChange], run_count: int, ignored: Sequence[tuple[str, str]]) -> Habit:
    table, op = seen[-1][1].table, seen[-1][1].op  # the latest shape, if it was migrated
    per_run = Counter(run for run, _ in seen)
    fewest = min(per_run.values()) if len(per_run) == run_count else 0
    habit = Habit(table.name, op, len(per_run), len(seen), fewest, max(per_run.values()))
    written = set().union(*(_written(change, ignored) for _, change in seen))
    for column in table.columns:
        # A fresh serial id can march in step with a param by chance.
        is_made_up = op == "insert" and column.generated
        if is_made_up or (table.name, column.name) in ignored:
            continue
        is_key, is_written = column.name in table.key, column.name in written
        texts = _texts(column, seen)
        if param := _equal_param(column, is_key, seen, texts):
            is_copy = is_written and (op == "update" or (op == "insert" and bool(habit.selectors)))
            (habit.copies if is_copy else habit.selectors)[column] = param
        elif op == "update" and is_written:
            if not _add_constant(habit, column, texts):
                habit.varying.append(column.name)
        # One run cannot tell what an insert always holds from what it held that once.
        elif op == "insert" and habit.runs > 1 and not is_key:
            _add_constant(habit, column, texts)
    return habit


def _texts(column: Column, seen: list[RunChange]) -> list[str | None]:
    """The column in each change; empty if a migration added it along the way."""
    if any(column.name not in change.table.positions for _, change in seen):
        return []
    return [change.row[change.table.positions[column.name]] for _, change in seen]


def _equal_param(
    column: Column, is_key: bool, seen: list[RunChange], texts: list[str | None]
) -> str | None:
    if not texts:
        return None
    names = sorted(filter(_PARAM.fullmatch, seen[0][0].params), key=lambda n: n != column.name)
    for name in names:
        pairs = zip(seen, texts, strict=True)
        always = all(_same(column, text, run.params.get(name)) for (run, _), text in pairs)
        # A quantity of 1 beside a customer 1 is chance, unless the two also vary together.
        if always and (is_key or name == column.name or len(set(texts)) > 1):
            return name
    return None


def _same(column: Column, text: str | None, param: Any) -> bool:
    if text is None or not isinstance(param, str | int | Decimal) or "json" in column.base:
        return False
    if isinstance(param, bool):
        return param is values.to_json(column.base, text)
    return values.comparable(column.base, text) == values.comparable(column.base, str(param))


def _add_constant(habit: Habit, column: Column, texts: list[str | None]) -> bool:
    if len({values.comparable(column.base, text) for text in texts}) != 1:
        return False
    text = texts[0]
    value = values.to_json(column.base, text)
    if text is not None and (is_redacted(text) or len(text) > _LONGEST_CONSTANT):
        return False
    # A bare JSON scalar has no spelling in a policy that differs from text or NULL.
    if text is not None and column.base.startswith("json") and not isinstance(value, dict | list):
        return False
    habit.constants[column.name] = value
    return True
