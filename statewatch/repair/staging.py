"""What the SQL for keyed and keyless tables has in common.

A table's reversals are staged in two temporary tables: `l` has what the run left, and `b` what is
to come back. A reversal has one `n` in both, and `known` numbers the columns that it has. `t` is
the application's table. Values are compared as the text of their types, which every type has and
which keeps 25 apart from 25.00.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from statewatch.repair.folding import RowTexts
from statewatch.repair.plan import ConflictKind, TablePlan

MOST_CONFLICTS = 50  # that one check reports
DIFFERS = "A trigger, a rule or a cascade makes the result differ."
_ROWS_PER_STATEMENT = 1000


class TableWrites(NamedTuple):
    """Statements that each return a row for every row that they write."""

    deletes: list[str]
    updates: list[str]
    inserts: list[str]


def literal(text: str | None) -> str:
    """On one line, with nothing that could steer a terminal, and the same under any setting."""
    if text is None:
        return "null"
    quoted = text.replace("'", "''")
    if text.isprintable() and "\\" not in text:
        return f"'{quoted}'"
    spelt = (c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted.replace("\\", "\\\\"))
    return f"E'{''.join(spelt)}'"


def report(
    kind: ConflictKind,
    message: str,
    table: str,
    source: str,
    key: str = "null",
    column: str = "null",
) -> str:
    """Notes a conflict for each row of `source`. All arguments after `kind` are SQL."""
    return (
        f"insert into pg_temp.undo_conflicts select jsonb_build_object('kind', '{kind}',\n"
        f"    'message', {message}, 'table', {table}, 'key', {key}, 'column', {column})\n"
        f"{source} limit {MOST_CONFLICTS};"
    )


class StagedTable(ABC):
    def __init__(self, number: int, plan: TablePlan) -> None:
        self.plan, self.table = plan, plan.table
        self.name = literal(plan.table.name)
        self.left, self.back = f"pg_temp.undo_left_{number}", f"pg_temp.undo_back_{number}"
        self.numbers = {name: at for at, name in enumerate(plan.table.columns, 1)}
        self.checked = [name for name in self.numbers if name not in plan.unchecked]

    @abstractmethod
    def preparation(self) -> Iterator[str]:
        """Locks the rows, and reports what others have changed."""

    @abstractmethod
    def writes(self, *, rewriting: bool) -> TableWrites:
        """They write whatever is not yet as wanted, and so can be repeated."""

    @abstractmethod
    def verification(self) -> Iterator[str]:
        """Reports the rows that are not as wanted."""

    @abstractmethod
    def is_own(self, alias: str) -> str:
        """Whether a row of the table is one that the undo writes or verifies."""

    def staging(self) -> Iterator[str]:
        columns = self.table.columns
        definitions = ", ".join(f"c{self.numbers[name]} {columns[name].type}" for name in columns)
        numbered = list(enumerate(self.plan.reversals))
        for staged, rows in (
            (self.left, [(n, each.left, each.back) for n, each in numbered]),
            (self.back, [(n, each.back, each.left) for n, each in numbered]),
        ):
            yield (
                f"create temp table {staged} (n integer, is_update boolean, known integer[], "
                f"{definitions}) on commit drop;"
            )
            yield from self._inserts(staged, [(n, c, o) for n, c, o in rows if c is not None])
            yield f"analyze {staged} (n, is_update{self._cells_of_key()});"

    def _cells_of_key(self) -> str:
        return "".join(f", c{self.numbers[name]}" for name in self.table.key)

    def _inserts(
        self, staged: str, rows: list[tuple[int, RowTexts, RowTexts | None]]
    ) -> Iterator[str]:
        names = self.among(cells for _, cells, _ in rows)
        listed = "".join(f", c{self.numbers[name]}" for name in names)
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            values = ",\n".join(
                f"({n}, {other is not None}, {self.known(cells)}"
                + "".join(f", {literal(cells.get(name))}" for name in names)
                + ")"
                for n, cells, other in rows[start : start + _ROWS_PER_STATEMENT]
            )
            yield f"insert into {staged} (n, is_update, known{listed}) values\n{values};"

    def among(self, rows: Iterable[Iterable[str]]) -> list[str]:
        """The columns that any of these has, in the table's order."""
        names = set[str]().union(*rows)
        return [name for name in self.numbers if name in names]

    def known(self, names: Iterable[str]) -> str:
        return "'{" + ",".join(map(str, sorted(self.numbers[name] for name in names))) + "}'"

    def cell(self, alias: str, name: str) -> str:
        staged = alias in ("l", "b")
        return f"{alias}.{f'c{self.numbers[name]}' if staged else self.table.columns[name].quoted}"

    def cells(self, alias: str, names: Sequence[str]) -> str:
        return ", ".join(self.cell(alias, name) for name in names)

    def image(self, alias: str, names: Sequence[str]) -> str:
        return f'(row({self.cells(alias, names)})::text collate "C")'

    def insertion(self, names: Iterable[str], source: str) -> str:
        columns = self.table.columns
        written = [name for name in self.among([names]) if not columns[name].is_computed]
        listed = ", ".join(columns[name].quoted for name in written)
        return (
            f"insert into {self.table.qualified} {listed and f'({listed})'} overriding system value"
            f"\n    select {self.cells('b', written)} {source} returning 1"
        )

    def inserted_columns(self) -> list[tuple[str, ...]]:
        """Each set that some deleted row has. Other columns get their defaults."""
        deleted = (each.cells for each in self.plan.reversals if each.left is None)
        return list(dict.fromkeys(map(tuple, deleted)))

    def digest_of_the_rest(self) -> str:
        return (
            f"select count(*) || ' ' || coalesce(sum(hashtextextended("
            f"{self.image('t', self.checked)}, 0)), 0)\n"
            f"from {self.table.rows} t where not {self.is_own('t')}"
        )
