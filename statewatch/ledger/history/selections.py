"""What a search looks for: some values in some columns of a table, during some time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from statewatch.core import values
from statewatch.core.model import Decision, Run
from statewatch.core.records import Row, Table
from statewatch.ledger.index import TableName


class Extent(NamedTuple):
    """What a selection hands on to those that follow from it."""

    related: bool = False
    # A key may have been another record's at another time.
    since: datetime = datetime.min.replace(tzinfo=UTC)
    until: datetime = datetime.max.replace(tzinfo=UTC)

    def covers(self, other: "Extent") -> bool:
        is_longer = self.since <= other.since and other.until <= self.until
        return is_longer and self.related <= other.related

    def within(self, run: Run) -> "Extent":
        """For a row that was only attempted, which says nothing of other times."""
        first, last = run.decisions[0].at, run.decisions[-1].at
        return self._replace(since=max(self.since, first), until=min(self.until, last))


class ColumnSet(NamedTuple):
    table: TableName
    names: tuple[str, ...]

    def images_in(self, run: Run) -> Iterator[tuple[Decision, int, Row]]:
        """The rows that have these columns, each with its change's place in its decision."""
        for decision in run.decisions:
            for at, change in enumerate(decision.changes):
                table = change.table
                is_its_table = (table.schema, table.relation) == self.table
                if is_its_table and all(name in table.positions for name in self.names):
                    yield from ((decision, at, row) for row in (change.before, change.after) if row)


class RowSelection(NamedTuple):
    texts: tuple[str, ...]  # one for each column
    extent: Extent
    is_of_known_row: bool  # so the table itself has nothing to add


class Matcher:
    """Tells which of many selections a row's values meet."""

    def __init__(
        self, columns: ColumnSet, selections: Sequence[RowSelection], bases: dict[str, str]
    ) -> None:
        self.cells = {  # what to ask a database for, which finds those rows and perhaps more
            name: {each.texts[at] for each in selections} for at, name in enumerate(columns.names)
        }
        self._bases = [bases.get(name, "text") for name in columns.names]
        self._extents: defaultdict[Hashable, list[Extent]] = defaultdict(list)
        for each in selections:
            self._extents[self._meaning(each.texts)].append(each.extent)

    def extents(self, texts: Row) -> Sequence[Extent]:
        return self._extents.get(self._meaning(texts), ())

    def _meaning(self, texts: Row) -> Hashable:
        """Equal for values that PostgreSQL takes for equal."""
        meanings = []
        for base, text in zip(self._bases, texts, strict=True):
            if text and base in ("bpchar", "citext"):
                text = text.rstrip(" ") if base == "bpchar" else text.lower()
            meanings.append(values.comparable(base, text))
        return tuple(meanings)


def picked(table: Table, row: Row, names: Iterable[str]) -> Row:
    return tuple(row[table.positions[name]] for name in names)
