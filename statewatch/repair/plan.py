"""What an undo is to do, what stands against it already, and what it has to leave."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from statewatch.core.records import Change, Column, Table
from statewatch.repair.folding import Reversal
from statewatch.repair.tables import LiveTable

ConflictKind = Literal["changed", "dependent", "trigger", "refused", "schema", "hidden", "undone"]
LeftoverKind = Literal["call", "probe", "hidden", "dropped", "sequence", "unseen", "ignored"]


class UndoConflict(NamedTuple):
    kind: ConflictKind
    message: str
    table: str | None = None
    key: Mapping[str, Any] | None = None
    column: str | None = None

    @property
    def place(self) -> str:
        return ".".join(filter(None, (self.table, self.column)))


class Leftover(NamedTuple):
    """Something that the undo does not put back."""

    kind: LeftoverKind
    message: str


class TablePlan(NamedTuple):
    table: LiveTable
    shape: Table  # as the run last saw it
    reversals: list[Reversal]
    unchecked: set[str]  # columns that are ignored, or that the database computes

    def changes(self) -> Iterator[Change]:
        """What the undo does, in the columns that it sets."""
        shapes: dict[object, Table] = {}
        for reversal in self.reversals:
            left, back = reversal.left, reversal.back
            names = tuple(name for name in self.table.columns if name in reversal.cells)
            # A key that changes is shown among the columns.
            is_moved = left and back and any(left[n] != back[n] for n in self.table.key)
            key = () if is_moved else self.shape.key
            if (names, key) not in shapes:
                columns = tuple(map(self.column, names))
                shapes[names, key] = Table(self.shape.schema, self.shape.relation, columns, key)
            rows = [None if side is None else tuple(map(side.get, names)) for side in (left, back)]
            yield Change(shapes[names, key], rows[0], rows[1])

    def column(self, name: str) -> Column:
        at = self.shape.positions.get(name)
        return Column(name, "text", "text") if at is None else self.shape.columns[at]


@dataclass
class UndoPlan:
    tables: list[TablePlan] = field(default_factory=list)  # parents before their children
    conflicts: list[UndoConflict] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    inferred: int = 0  # how many records are the run's only by inference

    @property
    def records(self) -> int:
        return sum(len(each.reversals) for each in self.tables)

    @property
    def inference(self) -> str | None:
        if not self.inferred:
            return None
        return (
            f"Attribution was inferred for {counted_rows(self.inferred)}: a policy's scope gave "
            "the changes to this run, and someone else may have made them."
        )

    def changes(self) -> Iterator[Change]:
        for table in self.tables:
            yield from table.changes()

    @property
    def is_partial(self) -> bool:
        """Whether changes that were seen in the database stay."""
        return any(each.kind in ("hidden", "dropped", "ignored") for each in self.leftovers)


def counted_rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
