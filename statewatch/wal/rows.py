"""From a transaction's messages to the changes that the gate would have seen."""

import asyncio
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from statewatch.core.errors import QueryFailed
from statewatch.core.netting import changes_between
from statewatch.core.records import UNKNOWN, Change, Column, Row, Table
from statewatch.database.formulas import with_formulas
from statewatch.wal import pgoutput
from statewatch.wal.database import WatchedDatabase
from statewatch.wal.pgoutput import Cells, Shape

_ROWS_PER_TURN = 1000  # of the event loop
_TYPES = """
select format_type(type::oid, modifier), coalesce(typname::text, 'text')
from unnest(%s::bigint[], %s::integer[]) with ordinality as sent (type, modifier, number)
left join pg_type t on t.oid = type::oid order by number
"""


class UnfitRows(Exception):
    """Rows that cannot be made into changes. It says why, as the end of a sentence."""


class Layout(NamedTuple):
    """How the cells of a shape make up a table's row."""

    table: Table
    sources: Sequence[int | None]  # by column, its cell; None for a formula, which is not sent
    is_watched: bool

    @property
    def unsent(self) -> list[str]:
        named = zip(self.table.columns, self.sources, strict=True)
        return [column.name for column, source in named if source is None]

    def row(self, cells: Cells) -> Row:
        return tuple([None if source is None else cells[source] for source in self.sources])


class Decoder:
    """Its methods raise Unavailable."""

    def __init__(self, database: WatchedDatabase) -> None:
        self._database = database
        # With the catalog's table from which each was made.
        self._layouts: WeakKeyDictionary[Shape, tuple[Table | None, Layout | None]]
        self._layouts = WeakKeyDictionary()

    async def layout(self, shape: Shape) -> Layout | None:
        """None if its table has been dropped since."""
        known = self._layouts.get(shape)
        if known is None or known[0] is not self._database.table_of(shape.oid):
            layout = await self._lay_out(shape, is_new=known is None)
            known = self._layouts[shape] = self._database.table_of(shape.oid), layout
        layout = known[1]
        is_watched = bool(layout and layout.table.name in self._database.catalog.tables)
        return layout and layout._replace(is_watched=is_watched)

    async def changes(self, rows: Mapping[Shape, Sequence[bytes]]) -> list[Change]:
        """Of one transaction. Raises UnfitRows."""
        by_name: dict[str, tuple[Table, list[Row], list[Row]]] = {}
        for shape, messages in rows.items():
            layout = await self.layout(shape)
            if layout is None:
                raise UnfitRows("it wrote to a table that has since been dropped")
            if not layout.is_watched:
                continue
            table, gone, come = by_name.setdefault(layout.table.name, (layout.table, [], []))
            if table.columns != layout.table.columns:
                raise UnfitRows(f"it altered {table.name} between two writes to it")
            befores, afters = await _rows(shape, layout, messages)
            gone += await self._completed(layout, befores)
            come += await self._completed(layout, afters)
        try:
            return [change for parts in by_name.values() for change in changes_between(*parts)]
        except ValueError as error:
            raise UnfitRows(str(error)) from None

    async def _lay_out(self, shape: Shape, *, is_new: bool) -> Layout | None:
        database = self._database
        oids, modifiers = [c.type_oid for c in shape.columns], [c.modifier for c in shape.columns]
        types = await database.ask(_TYPES, oids, modifiers)
        sent = [Column(c.name, *kind) for c, kind in zip(shape.columns, types, strict=True)]
        today = database.table_of(shape.oid)
        if is_new and (today is None or _as_sent(today, sent) is not today):
            await database.load(always=True)
        elif is_new:
            await database.load(always=False)  # it may have a new name, or be watched now
        if (today := database.table_of(shape.oid)) is None:
            return None
        table, cells = _as_sent(today, sent), {column.name: at for at, column in enumerate(sent)}
        return Layout(table, [cells.get(column.name) for column in table.columns], True)

    async def _completed(self, layout: Layout, rows: list[Row]) -> list[Row]:
        """With the generated columns, which their formulas give again, being immutable."""
        if not (layout.unsent and rows):
            return rows
        whole = [row for row in set(rows) if UNKNOWN not in row]
        try:
            computed = await with_formulas(layout.table, layout.unsent, whole, self._database)
            known = dict(zip(whole, computed, strict=True))
        except QueryFailed:
            known = {}
        return [known.get(row) or _without_unsent(layout, row) for row in rows]


def _as_sent(today: Table, sent: Sequence[Column]) -> Table:
    """The catalog's table, unless a migration has come between the rows and the catalog."""
    types = {column.name: column.type for column in sent}
    kept = [
        column
        for column in today.columns
        if types.get(column.name) == column.type
        or (column.name not in types and column.upkeep == "formula" and not column.trigger)
    ]
    names = {column.name for column in kept}
    if len(kept) == len(today.columns) and names.issuperset(types):
        return today
    columns = (*kept, *(column for column in sent if column.name not in names))
    names.update(types)
    return replace(
        today,
        columns=columns,
        key=today.key if names.issuperset(today.key) else (),
        anchor=today.anchor if names.issuperset(today.anchor) else (),
    )


def _without_unsent(layout: Layout, row: Row) -> Row:
    cells = zip(row, layout.sources, strict=True)
    return tuple(UNKNOWN if source is None else cell for cell, source in cells)


async def _rows(
    shape: Shape, layout: Layout, messages: Sequence[bytes]
) -> tuple[list[Row], list[Row]]:
    """The images before and after."""
    table = layout.table
    identifying = {column.name for column in shape.columns if column.identifies}
    gone: list[Row] = []
    come: list[Row] = []
    written: dict[Hashable, Row] = {}  # which stands in for an earlier image that is not sent
    for number, message in enumerate(messages, 1):
        old, new = pgoutput.images(message, shape)
        before = None if old is None else layout.row(old)
        after = None if new is None else layout.row(new)
        if before and not shape.has_full_identity:
            if not (table.key and identifying.issuperset(table.key)):
                raise UnfitRows(f"the replica identity of {table.name} is not its key, nor FULL")
            before = written.pop(table.identity(before), before)
            after = after and tuple(
                was if now is UNKNOWN else now for was, now in zip(before, after, strict=True)
            )
        if before is not None:
            gone.append(before)
        if after is not None:
            come.append(after)
            if not shape.has_full_identity:
                written[table.identity(after)] = after
        if not number % _ROWS_PER_TURN:
            await asyncio.sleep(0)
    return gone, come
