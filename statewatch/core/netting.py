"""Folding row images into a transaction's changes, and those into a run's net changes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

from statewatch.core import steps
from statewatch.core.pacing import MANY_ROWS, paced
from statewatch.core.records import Change, Row, Table

Touched = dict[Hashable, Change | None]


def changes_between(table: Table, gone: Sequence[Row], come: Sequence[Row]) -> list[Change]:
    """The changes that turn one bag of rows into another.

    Triggers fire in no useful order, so equal images cancel each other out and what is left is
    paired by key. A changed key is therefore a delete and an insert, but for a move between
    partitions.
    """
    changes = _paired_by_key(table, gone, come)
    if not (table.anchor and gone and come):
        return changes
    groups: dict[Hashable, dict[Hashable, Change]] = {}
    for number, change in enumerate(changes):
        if change.op != "update":
            groups.setdefault(table.anchored(change.row), {})[number] = change
    joined: Touched = dict(enumerate(changes))
    for halves in groups.values():
        joined |= _as_move(halves)
    return [change for change in joined.values() if change]


def _as_move(halves: Mapping[Hashable, Change]) -> Touched:
    """One update in place of a delete and an insert, if no other row has their anchor."""
    if len(halves) != 2:
        return {}
    (left, gone), (arrived, come) = sorted(halves.items(), key=lambda half: half[1].before is None)
    if gone.before is None or come.after is None:
        return {}
    move = Change(come.table, _reshaped(gone, come).before, come.after)
    return {left: None, arrived: _attributed(move, gone, come)}


def _paired_by_key(table: Table, gone: Sequence[Row], come: Sequence[Row]) -> list[Change]:
    if not set(gone).isdisjoint(come):
        before, after = Counter(gone), Counter(come)
        gone, come = list((before - after).elements()), list((after - before).elements())
    if not (table.key and gone and come):
        deletes = [Change(table, row, None) for row in gone]
        return deletes + [Change(table, None, row) for row in come]
    identity = table.identity
    unpaired = {identity(row): row for row in gone}
    if len(unpaired) < len(gone):
        raise ValueError(f"two rows of {table.name} have the same key")
    changes = [Change(table, unpaired.pop(identity(row), None), row) for row in come]
    return [Change(table, row, None) for row in unpaired.values()] + changes


class _Former(NamedTuple):
    """The key of a change to a record that someone else has since deleted, or made anew."""

    record: Hashable
    number: int


class _Folded(NamedTuple):
    """What some changes make of the state of `NetChanges`, for the records that they touch."""

    touched: Touched
    copies: dict[Hashable, int]
    cancelled: Touched


class NetChanges:
    """A run's own changes, folded per record and column."""

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        self._by_record: dict[Hashable, Change] = {}
        # Equal rows of a keyless table: inserted copies count up, deleted ones down.
        self._copies: dict[Hashable, int] = {}
        # Updates that come to nothing, but in whose columns someone else had a hand.
        self._cancelled: dict[Hashable, Change] = {}
        # In partitioned tables: the inserts and deletes, of which two may show as one move.
        self._halves: dict[Hashable, Change] = {}
        self._by_anchor: dict[Hashable, dict[Hashable, Change]] = {}
        # A commit's changes are previewed, perhaps twice, and then added.
        self._folded: tuple[Iterable[Change], _Folded] | None = None
        self._additions = 0
        if changes:
            self.add(changes)

    def __iter__(self) -> Iterator[Change]:
        return iter(self._by_record.values())

    def __len__(self) -> int:
        return len(self._by_record)

    @property
    def by_record(self) -> Mapping[Hashable, Change]:
        """With the keys that `preview` gives."""
        return self._by_record

    def cancelled(self) -> list[Change]:
        """Updates that are no net change, unless their `overlaps` are read another way."""
        return list(self._cancelled.values())

    def superseded(self) -> list[Change]:
        """Those that someone else wiped out, after which the run changed the record again."""
        return [change for key, change in self._by_record.items() if isinstance(key, _Former)]

    def preview(self, changes: Iterable[Change]) -> Touched:
        """The net change of each record that `changes` touch, if they were added.

        None means that the record would be as it was. The keys are stable for the run's life.
        """
        return self._with_moves(self._fold(changes).touched)

    async def prepare(self, changes: Sequence[Change]) -> None:
        """Do most of the work of previewing many changes now, with pauses for other clients."""
        if len(changes) < MANY_ROWS or (self._folded and self._folded[0] is changes):
            return
        folded, additions = _Folded({}, {}, {}), self._additions
        async for change in paced(_moves_split(changes)):
            self._fold_in(change, folded)
        if additions == self._additions:  # or else another commit of the run has come between
            self._folded = changes, folded

    def size_with(self, changes: Iterable[Change]) -> int:
        touched = self.preview(changes).items()
        return len(self) + sum((net is not None) - (key in self._by_record) for key, net in touched)

    def add(self, changes: Iterable[Change]) -> None:
        touched, copies, cancelled = self._fold(changes)
        self._folded = None
        self._additions += 1
        self._copies.update(copies)
        shown = self._with_moves(touched)
        if shown is not touched:
            self._keep_halves(touched)
        _update(self._by_record, shown)
        _update(self._cancelled, cancelled)

    def _fold(self, changes: Iterable[Change]) -> _Folded:
        if self._folded and self._folded[0] is changes:
            return self._folded[1]
        folded = _Folded({}, {}, {})
        for change in _moves_split(changes):
            self._fold_in(change, folded)
        self._folded = changes, folded
        return folded

    def _fold_in(self, change: Change, folded: _Folded) -> None:
        record = change.identity
        if change.table.key:
            self._fold_keyed(record, change, folded)
            return
        was = folded.copies.get(record, self._copies.get(record, 0))
        now = folded.copies[record] = was + (1 if change.before is None else -1)
        if abs(now) > abs(was):
            folded.touched[record, now] = change
        else:
            folded.touched[record, was] = None

    def _fold_keyed(self, record: Hashable, change: Change, folded: _Folded) -> None:
        earlier = self._so_far(record, folded)
        if earlier and (earlier.after is None) != (change.before is None):
            # The run's changes to the old record and to the new one are two changes.
            if earlier.changes_something():
                keys = (_Former(record, number) for number in count())
                folded.touched[next(k for k in keys if not self._so_far(k, folded))] = earlier
            earlier = None
        net = _attributed(_followed_by(earlier, change), earlier, change) if earlier else change
        shows = net.changes_something()
        folded.touched[record] = net if shows else None
        if not shows and net.overlaps and net.after is not None:
            folded.cancelled[record] = net
        elif record in self._cancelled or record in folded.cancelled:
            folded.cancelled[record] = None

    def _so_far(self, record: Hashable, folded: _Folded) -> Change | None:
        if record in folded.touched:
            return folded.touched[record] or folded.cancelled.get(record)
        return (
            self._halves.get(record) or self._by_record.get(record) or self._cancelled.get(record)
        )

    def _with_moves(self, touched: Touched) -> Touched:
        """Moves are made from the net state, so it is all one how a row got where it is."""
        come = {record: net for record, net in touched.items() if net and _is_half(net)}
        gone = [self._halves[record] for record in touched if record in self._halves]
        if not (come or gone):
            return touched
        groups: dict[Hashable, dict[Hashable, Change]] = {_anchor(half): {} for half in gone}
        for record, half in come.items():
            groups.setdefault(_anchor(half), {})[record] = half
        shown = dict(touched)
        for anchor, halves in groups.items():
            kept = self._by_anchor.get(anchor, {})
            others = list(islice((item for item in kept.items() if item[0] not in touched), 3))
            if _as_move(kept):
                shown.update(others)  # it may be a move no longer
            shown |= _as_move({**halves, **dict(others)})
        return shown

    def _keep_halves(self, touched: Touched) -> None:
        for record, net in touched.items():
            if half := self._halves.pop(record, None):
                del self._by_anchor[_anchor(half)][record]
            if net and _is_half(net):
                self._halves[record] = net
                self._by_anchor.setdefault(_anchor(net), {})[record] = net


def _update(kept: dict[Hashable, Change], touched: Touched) -> None:
    for record, change in touched.items():
        if change is None:
            kept.pop(record, None)
        else:
            kept[record] = change


def _is_half(change: Change) -> bool:
    return bool(change.table.anchor) and change.op != "update"


def _anchor(change: Change) -> Hashable:
    return change.table.anchored(change.row)


def _moves_split(changes: Iterable[Change]) -> Iterator[Change]:
    for change in changes:
        table, before, after = change.table, change.before, change.after
        if not (table.anchor and before and after) or (
            table.key and table.identity(before) == table.identity(after)
        ):
            yield change
        else:
            yield Change(table, before, None, attributed=change.attributed)
            yield Change(table, None, after, attributed=change.attributed)


def _attributed(net: Change, first: Change, second: Change) -> Change:
    """It is inferred if either part is."""
    net.attributed = first.attributed if first.attributed == "scope" else second.attributed
    return net


def _followed_by(first: Change, second: Change) -> Change:
    first = _reshaped(first, second)
    if first.after is None:
        return Change(second.table, first.before, second.after, first.overlaps)
    return steps.joined(first, second)


def _reshaped(change: Change, later: Change) -> Change:
    """An earlier change in the columns that its table has after a migration."""
    if change.table is later.table:
        return change
    known = dict(change.table.positions)
    found = later.before if later.before is not None else later.row
    # A new column that holds what a vanished one held is that column, renamed.
    vanished = [at for name, at in known.items() if name not in later.table.positions]
    for column, value in zip(later.table.columns, found, strict=True):
        for at in vanished if column.name not in known else ():
            if (change.table.columns[at].type, change.row[at]) == (column.type, value):
                known[column.name] = at
                vanished.remove(at)
                break

    def reshape(row: Row | None) -> Row | None:
        if row is None:
            return None
        return tuple(
            row[known[column.name]] if column.name in known else found[at]
            for at, column in enumerate(later.table.columns)
        )

    return Change(later.table, reshape(change.before), reshape(change.after), change.overlaps)
