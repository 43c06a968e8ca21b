"""Making the plan of an undo from a run and the tables as they are now."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from statewatch.core.model import Decision, Run
from statewatch.core.records import Change, Table
from statewatch.core.redaction import is_withheld
from statewatch.core.values import to_json
from statewatch.repair.folding import Reversal, RowTexts, reversals_of, without
from statewatch.repair.plan import (
    ConflictKind,
    Leftover,
    LeftoverKind,
    TablePlan,
    UndoConflict,
    UndoPlan,
    counted_rows,
)
from statewatch.repair.tables import Ignored, LiveTable

_UNCHECKED = "is not in the ledger, so a row is deleted without a check for changes to it"
_DELETED_ANYWAY = "is ignored, so a row is deleted with whatever others wrote there"
_STAYS_DELETED = (
    "is redacted or was not recorded, so a deleted row stays deleted. With --ignore for that "
    "column, it comes back with the default"
)


def committed_changes(run: Run) -> dict[tuple[str, str], list[list[Change]]]:
    """Those in the database, by their table's schema and name, with a list for each commit."""
    commits = defaultdict(list)
    for decision in _committed(run):
        changes = defaultdict(list)
        for change in decision.changes:
            if not change.table.virtual:
                changes[change.table.schema, change.table.relation].append(change)
        for name, of_table in changes.items():
            commits[name].append(of_table)
    return commits


def make_plan(
    run: Run, doubts: Sequence[str], tables: Mapping[tuple[str, str], LiveTable], ignored: Ignored
) -> UndoPlan:
    plan = UndoPlan()
    for name, commits in committed_changes(run).items():
        changes = list(chain(*commits))
        shape, table = changes[-1].table, tables.get(name)
        if ignored.table(*name):
            plan.leftovers.append(Leftover("ignored", f"The changes to {shape.name} are ignored."))
        elif table is None:
            plan.conflicts.append(UndoConflict("schema", "The table is gone.", shape.name))
        elif any(set(each.key) != set(table.key) for each in {c.table for c in changes}):
            plan.conflicts.append(UndoConflict("schema", "Its primary key is another.", shape.name))
        else:
            _TablePlanner(plan, table, shape, ignored).add(commits)
            plan.inferred += len({each.identity for each in changes if each.attributed == "scope"})
    plan.tables = _parents_first(plan.tables)
    if run.erased and run.erased.changes and run.committed:
        plan.leftovers.append(Leftover("hidden", "The run's rows were erased from the ledger."))
    plan.leftovers += _outside_the_database(run)
    unseen = [error.message for error in run.errors]
    unseen += [error.message for decision in _committed(run) for error in decision.errors]
    unseen += [warning.message for warning in run.warnings]
    plan.leftovers += [
        Leftover("unseen", f"A write that was not seen stays, and there may be one: {reason}")
        for reason in dict.fromkeys([*unseen, *doubts])
    ]
    return plan


def _committed(run: Run) -> list[Decision]:
    return [decision for decision in run.decisions if decision.committed]


def _outside_the_database(run: Run) -> Iterator[Leftover]:
    probed = Counter(change.table.name for change in run.changes if change.table.virtual)
    for name, count in probed.items():
        yield Leftover(
            "probe", f"{name} is in another system, where {counted_rows(count)} changed."
        )
    made = Counter(call.tool for call in run.calls if call.decision in ("allowed", "would_block"))
    if made:
        tools = ", ".join(f"{tool} ({count})" for tool, count in made.items())
        yield Leftover("call", f"Whatever these calls did in other systems: {tools}.")


def _parents_first(plans: Sequence[TablePlan]) -> list[TablePlan]:
    """As far as cycles allow. Foreign keys do not need it, but a trigger may look for a parent."""
    unplaced = {plan.table.oid: plan for plan in plans}
    children_first: list[TablePlan] = []

    def place(oid: int) -> None:
        if plan := unplaced.pop(oid, None):
            for reference in plan.table.referrers:
                place(reference.child)
            children_first.append(plan)

    for plan in plans:
        place(plan.table.oid)
    return children_first[::-1]


class _TablePlanner:
    """Fits one table's reversals to the table as it is now, and to the values that were kept."""

    def __init__(self, plan: UndoPlan, table: LiveTable, shape: Table, ignored: Ignored) -> None:
        self._plan, self._table, self._shape = plan, table, shape
        others = [column for column in table.columns.values() if not column.in_key]
        self._ignored = {each.name for each in others if ignored.column(table, each.name)}
        self._computed = {each.name for each in others if each.is_computed}
        self._unchecked = self._ignored | self._computed
        self._first_values = {
            each.name: each.first_value for each in others if each.has_first_value
        }
        self._left_in: Counter[Leftover] = Counter()  # in how many rows

    def add(self, commits: Sequence[Sequence[Change]]) -> None:
        reversals = reversals_of(commits)
        for reversal in reversals:
            self._check_between_commits(reversal)
        reversals = [each for each in reversals if each.left != each.back]
        if any(change.op == "insert" for change in chain(*commits)):
            self._plan.leftovers += [
                Leftover("sequence", f"The sequence {sequence.name} is not set back.")
                for sequence in self._table.sequences
            ]
        if self._table.key:
            reversals = self._with_key_changes(reversals)
        self._check_for_loss(reversals)
        if fitted := list(filter(None, map(self._fitted, reversals))):
            self._plan.tables.append(TablePlan(self._table, self._shape, fitted, self._unchecked))
        self._plan.leftovers += [
            Leftover(kind, f"{message} ({counted_rows(count)})")
            for (kind, message), count in self._left_in.items()
        ]

    def _check_between_commits(self, reversal: Reversal) -> None:
        if reversal.interrupted:
            message = "Someone else deleted or inserted it between two of the run's commits."
            self._conflict("changed", message, reversal)
        for name in sorted(reversal.contested & self._table.columns.keys() - self._unchecked):
            message = "Someone else changed it between two of the run's commits."
            self._conflict("changed", message, reversal, name)

    def _with_key_changes(self, reversals: list[Reversal]) -> list[Reversal]:
        """A new key is recorded as a delete and an insert. As one update, it keeps the rest."""
        columns = self._table.columns
        if any(columns[name].is_always_identity for name in self._table.key):
            return reversals
        rest = [name for name, each in columns.items() if not each.in_key]
        for names in (self._shape.anchor, [name for name in rest if name not in self._unchecked]):
            if names:
                reversals = _joined(reversals, names)
        return reversals

    def _check_for_loss(self, reversals: Sequence[Reversal]) -> None:
        """An inserted row may be a deleted one under another key, and hold the only copy."""
        deleted = [each for each in reversals if each.left is None]
        lacking = next((each for each in deleted if _hidden(each.cells) - self._computed), None)
        if lacking and any(each.back is None for each in reversals):
            message = (
                "The ledger lacks values of this deleted row, and a row that the run inserted "
                "may be all that is left of them."
            )
            self._conflict("hidden", message, lacking)

    def _fitted(self, reversal: Reversal) -> Reversal | None:
        """None if nothing of it can be done."""
        left, back = reversal.left, reversal.back
        hidden = (_hidden(left or {}) | _hidden(back or {})) - self._computed
        if hidden & set(self._table.key or self._table.columns.keys() - self._ignored):
            self._leave("hidden", "rows that are known by a redacted value stay")
            return None
        if left is not None and back is not None:
            return self._update(left, back, hidden)
        cells = reversal.cells
        dropped = cells.keys() - self._table.columns.keys()
        # A column that was added since must still hold what it was given then.
        added = self._first_values
        if left is not None:
            unknown = self._table.columns.keys() - left.keys() - added.keys()
            self._leave_columns("unseen", (hidden | unknown) - self._unchecked, _UNCHECKED)
            self._leave_columns("unseen", self._ignored, _DELETED_ANYWAY)
            return Reversal(without(added | left, hidden | dropped | self._unchecked), None)
        if needed := hidden - dropped - self._ignored:
            self._leave_columns("hidden", needed, _STAYS_DELETED)
            return None
        self._leave_columns("dropped", dropped, "no longer exists")
        self._leave_columns("ignored", hidden - dropped, "is ignored, and gets its default")
        if not self._table.key:  # rows are matched by the columns that all of them have
            cells = added | cells
        return Reversal(None, without(cells, hidden | dropped | self._computed))

    def _update(self, left: RowTexts, back: RowTexts, hidden: set[str]) -> Reversal | None:
        changed = {name for name in left.keys() & back.keys() if left[name] != back[name]}
        dropped = changed - self._table.columns.keys()
        changed -= dropped | self._computed
        self._leave_columns("dropped", dropped, "no longer exists")
        self._leave_columns("ignored", changed & self._ignored, "is ignored")
        changed -= self._ignored
        self._leave_columns(
            "hidden", changed & hidden, "is redacted or was not recorded, and stays"
        )
        if not changed - hidden:
            return None
        names = [*self._table.key, *(changed - hidden)]
        return Reversal({name: left[name] for name in names}, {name: back[name] for name in names})

    def _leave(self, kind: LeftoverKind, what: str) -> None:
        self._left_in[Leftover(kind, f"In {self._shape.name}, {what}.")] += 1

    def _leave_columns(self, kind: LeftoverKind, names: set[str], why: str) -> None:
        for name in sorted(names):
            self._left_in[Leftover(kind, f"{self._shape.name}.{name} {why}.")] += 1

    def _conflict(
        self, kind: ConflictKind, message: str, reversal: Reversal, column: str | None = None
    ) -> None:
        shape = self._shape
        key = {
            name: to_json(shape.columns[shape.positions[name]].base, reversal.cells[name])
            for name in shape.key
            if name in reversal.cells
        }
        self._plan.conflicts.append(UndoConflict(kind, message, shape.name, key, column))


def _hidden(cells: RowTexts) -> set[str]:
    return {name for name, text in cells.items() if is_withheld(text)}


def _joined(reversals: list[Reversal], names: Sequence[str]) -> list[Reversal]:
    """With one update for each delete and insert that agree in these columns, if no third does."""
    joined, halves = [], defaultdict(list)
    for reversal in reversals:
        if reversal.may_have_moved and None in (reversal.left, reversal.back):
            halves[tuple(map(reversal.cells.get, names))].append(reversal)
        else:
            joined.append(reversal)
    for alike in halves.values():
        inserted = [each.left for each in alike if each.left is not None]
        deleted = [each.back for each in alike if each.back is not None]
        is_pair = len(inserted) == len(deleted) == 1
        joined += [Reversal(inserted[0], deleted[0])] if is_pair else alike
    return joined
