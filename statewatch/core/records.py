"""Tables, rows and the change of one record."""

import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Literal, NamedTuple

from statewatch.core import values

Op = Literal["insert", "update", "delete"]
Row = tuple[str | None, ...]  # PostgreSQL's text for each column, in the table's order
# How the database sets a column in every update, whatever the writer asks for: from the row's
# other columns, to the time, or to one more than before.
Upkeep = Literal["formula", "clock", "counter"]
# How a change that was read from the WAL came to its run. By scope, that is inferred.
Attributed = Literal["tag", "scope"]
UNKNOWN = "(not in the WAL)"  # stands in a row for a value that PostgreSQL did not log


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # as a cast spells it: `numeric(10,2)`, `billing.state`
    base: str  # the type under any domains, as `pg_type` names it: `numeric`, `_text`
    generated: bool = False  # the database makes it up: identity, sequence, clock or formula
    # The ledger does not keep the rest, so a table that was read from it has the defaults.
    under_domain: str = ""  # for a domain, the type under it, as a cast spells it
    collation: str = ""  # as COLLATE spells it, unless it is the database's own
    deterministic: bool = True  # false if the collation takes different texts for equal
    virtual_formula: str = ""  # a digest of it, if the column is computed when it is read
    upkeep: Upkeep | None = None
    trigger: str = ""  # one that may set it in an update


@dataclass(frozen=True, eq=False)
class Table:
    """One shape of a table. A migration makes a new one, so identity is a good cache key."""

    schema: str
    relation: str
    columns: tuple[Column, ...]
    key: tuple[str, ...]  # empty when there is no primary key
    virtual: bool = False  # seen through a probe: not in PostgreSQL, and irreversible
    # Of a partitioned table, the columns by which a row is known again in another partition.
    anchor: tuple[str, ...] = ()
    # The (schema, relation) of each table that it inherits from, whose SQL reaches its rows too.
    ancestors: tuple[tuple[str, str], ...] = ()
    has_heirs: bool = False  # other tables inherit from it; partitions do not count
    trigger: str = ""  # one that may write to it, on this table or another

    @cached_property
    def name(self) -> str:
        """As findings show it: with its schema, unless that is `public`."""
        bare = self.virtual or self.schema == "public"
        return self.relation if bare else f"{self.schema}.{self.relation}"

    @cached_property
    def positions(self) -> Mapping[str, int]:
        return {column.name: position for position, column in enumerate(self.columns)}

    @cached_property
    def key_positions(self) -> tuple[int, ...]:
        """What identifies a record: its primary key, or else the whole row."""
        return tuple(self.positions[name] for name in self.key) or tuple(range(len(self.columns)))

    @cached_property
    def has_virtual_columns(self) -> bool:
        return any(column.virtual_formula for column in self.columns)

    @cached_property
    def is_plain(self) -> bool:
        """Whether rows with different text always differ in value."""
        return not any(values.has_spellings(column.base) for column in self.columns)

    @cached_property
    def _key_of(self) -> Callable[[Row], Hashable]:
        bases = {at: self.columns[at].base for at in self.key_positions}
        if bases and not any(map(values.has_spellings, bases.values())):
            return itemgetter(*bases)
        return lambda row: tuple([values.identifying(base, row[at]) for at, base in bases.items()])

    def identity(self, row: Row) -> Hashable:
        """Equal for two rows exactly when they are images of one record."""
        return (self.name, self._key_of(row))

    def anchored(self, row: Row) -> Hashable:
        """Equal for a row's images before and after a move between partitions."""
        positions = [self.positions[name] for name in self.anchor]
        return (
            self.name,
            *[values.identifying(self.columns[at].base, row[at]) for at in positions],
        )

    def differs(self, position: int, one: str | None, other: str | None) -> bool:
        if one == other:
            return False
        base = self.columns[position].base
        return values.comparable(base, one) != values.comparable(base, other)


class OverlapKind(enum.Enum):
    """What became of a column that someone else changed between two of a run's commits."""

    THEIRS = enum.auto()  # the run left it alone; `other` is what it held at first
    SUMMED = enum.auto()  # a number whose steps were added up; `other` is what it held at first
    TOPPED_UP = enum.auto()  # a number in the run's own insert; `other` is the run's part of it
    # Of the rest, `other` is what the run found when it last wrote.
    REPLACED = enum.auto()  # each writer set a whole value
    EDITED = enum.auto()  # each may have built on the other's, so no old value is the run's own
    PERHAPS_UNDONE = enum.auto()  # likewise, and the run's edits may cancel out


class Overlap(NamedTuple):
    kind: OverlapKind
    other: str | None


@dataclass(slots=True)
class Change:
    """One record before and after. Treat it as immutable."""

    table: Table
    before: Row | None
    after: Row | None
    overlaps: Mapping[str, Overlap] | None = None  # by column; only a net change has any
    attributed: Attributed | None = None

    @property
    def op(self) -> Op:
        if self.before is None:
            return "insert"
        return "delete" if self.after is None else "update"

    @property
    def row(self) -> Row:
        """The record's latest image."""
        return self.after if self.after is not None else self.before or ()

    @property
    def identity(self) -> Hashable:
        return self.table.identity(self.row)

    def changed_columns(self) -> list[str]:
        """The columns whose value an update changed; all of them for an insert or a delete."""
        columns = self.table.columns
        if self.before is None or self.after is None:
            return [column.name for column in columns]
        return [
            columns[at].name
            for at, (old, new) in enumerate(zip(self.before, self.after, strict=True))
            if old != new and self.table.differs(at, old, new)
        ]

    def changes_something(self) -> bool:
        before, after = self.before, self.after
        if before is None or after is None:
            return before is not after
        return before != after and (self.table.is_plain or bool(self.changed_columns()))


@dataclass(frozen=True, eq=False)
class Catalog:
    """The watched tables and the probes' virtual ones, by `Table.name`. Replaced, never edited."""

    tables: Mapping[str, Table] = field(default_factory=dict)
    schemas: tuple[str, ...] = ("public",)  # where a table's bare name is looked up

    @cached_property
    def bare_names(self) -> frozenset[str]:
        return frozenset(table.relation for table in self.tables.values())
