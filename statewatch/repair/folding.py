"""Folding a run's commits into the step back for each record.

A run's net changes will not do: they blend in what others wrote between its commits.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from statewatch.core.records import Change, Row, Table

RowTexts = dict[str, str | None]  # PostgreSQL's text, by column


@dataclass
class Reversal:
    """Of an update, both sides have just the key and the columns that the run set."""

    left: RowTexts | None  # what the run left; None if it deleted the row
    back: RowTexts | None  # what it found; None if it inserted the row
    # Columns that someone else changed between two of the run's commits that changed them.
    contested: set[str] = field(default_factory=set)
    interrupted: bool = False  # between two of them, someone else deleted or inserted the row
    # One commit both deleted and inserted rows of the table, this among them, as a new key does.
    may_have_moved: bool = False

    @property
    def cells(self) -> RowTexts:
        return self.left or self.back or {}


def reversals_of(commits: Iterable[Sequence[Change]]) -> list[Reversal]:
    """For each commit's changes to one table, in order. Some may come to nothing."""
    keyed: dict[Hashable, Reversal] = {}
    copies: Counter[tuple[tuple[str, str | None], ...]] = Counter()
    for changes in commits:
        steps = [step for change in changes for step in _by_record(change)]
        has_both = {step.op for step in steps} >= {"insert", "delete"}
        for step in steps:
            table, before, after = step.table, step.before, step.after
            old, new = _cells(table, before), _cells(table, after)
            if not table.key:
                copies.subtract([tuple(old.items())] if old is not None else [])
                copies.update([tuple(new.items())] if new is not None else [])
                continue
            if old is not None and new is not None:
                same = {name for name in old if old[name] == new[name]}.difference(table.key)
                old, new = without(old, same), without(new, same)
            record = step.identity
            if record in keyed:
                _continue(keyed[record], old, new)
            else:
                keyed[record] = Reversal(new, old)
            keyed[record].may_have_moved |= has_both and step.op != "update"
    inserted = [Reversal(dict(row), None) for row in (+copies).elements()]
    deleted = [Reversal(None, dict(row)) for row in (-copies).elements()]
    return [*keyed.values(), *inserted, *deleted]


def without(cells: RowTexts, names: set[str]) -> RowTexts:
    return {name: text for name, text in cells.items() if name not in names}


def _by_record(change: Change) -> Iterator[Change]:
    """A move to another partition may change the key, and is then two steps."""
    table, before, after = change.table, change.before, change.after
    if before and after and table.identity(before) != table.identity(after):
        yield Change(table, before, None)
        yield Change(table, None, after)
    else:
        yield change


def _cells(table: Table, row: Row | None) -> RowTexts | None:
    return None if row is None else dict(zip(table.positions, row, strict=True))


def _continue(reversal: Reversal, old: RowTexts | None, new: RowTexts | None) -> None:
    left = reversal.left
    reversal.interrupted |= (left is None) != (old is None)
    if left is not None and old is not None:
        reversal.contested.update(name for name in old if left.get(name, old[name]) != old[name])
        if reversal.back is not None:
            reversal.back = old | reversal.back
    reversal.left = None if new is None else (left or {}) | new
