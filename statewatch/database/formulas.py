"""Generated columns that capture is not given: virtual ones, and in the WAL stored ones too."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.core.records import Change, Row, Table
from statewatch.core.values import array_literal, parse_record
from statewatch.policy.reader import Query, Reader
from statewatch.policy.sql import quoted, typed

# This locks the table, so it is left to the transaction that has written to it.
_FORMULAS = """
select distinct a.attname::text, pg_get_expr(d.adbin, d.adrelid)
from pg_attribute a
join pg_attrdef d on (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
join pg_class c on c.oid = a.attrelid
join pg_class root on root.oid = coalesce(pg_partition_root(c.oid), c.oid)
join pg_namespace n on n.oid = root.relnamespace
where a.attgenerated <> '' and (n.nspname::text, root.relname::text) = ($1, $2)
    and a.attname::text = any ($3::text[])
"""
# By table, the SQL of each virtual column by its position. A new formula makes a new `Table`.
_known: WeakKeyDictionary[Table, dict[int, str]] = WeakKeyDictionary()


async def with_virtual_columns(changes: list[Change], reader: Reader) -> list[Change]:
    """The changes with the values that a SELECT would give. Raises QueryFailed."""
    for table in {change.table for change in changes if change.table.has_virtual_columns}:
        own = [change for change in changes if change.table is table]
        rows = list({row for change in own for row in (change.before, change.after) if row})
        try:
            whole = dict(zip(rows, await _completed(table, rows, reader), strict=True))
        except QueryFailed as error:
            # PostgreSQL's own words can quote a row.
            reason = f"a virtual column of {table.name} cannot be computed ({error.sqlstate})"
            raise QueryFailed(error.sqlstate, reason) from None
        changes = [
            Change(
                table, change.before and whole[change.before], change.after and whole[change.after]
            )
            if change.table is table
            else change
            for change in changes
        ]
    return changes


async def with_formulas(
    table: Table, names: Sequence[str], rows: Sequence[Row], reader: Reader
) -> list[Row]:
    """The rows with these generated columns filled in. Raises QueryFailed."""
    return await _computed(table, await _read_formulas(table, names, reader), rows, reader)


async def _completed(table: Table, rows: Sequence[Row], reader: Reader) -> list[Row]:
    if table not in _known:
        virtual = [column.name for column in table.columns if column.virtual_formula]
        _known[table] = await _read_formulas(table, virtual, reader)
    return await _computed(table, _known[table], rows, reader)


async def _computed(
    table: Table, formulas: dict[int, str], rows: Sequence[Row], reader: Reader
) -> list[Row]:
    (answers,) = await reader.read([_computing(table, formulas, rows)])
    completed = []
    for row, (record,) in zip(rows, answers, strict=True):
        computed = dict(zip(formulas, parse_record(record or ""), strict=True))
        completed.append(tuple(computed.get(at, text) for at, text in enumerate(row)))
    return completed


async def _read_formulas(table: Table, names: Sequence[str], reader: Reader) -> dict[int, str]:
    params = [table.schema, table.relation, array_literal(names)]
    (found,) = await reader.read([Query(_FORMULAS, params)])
    if sorted(name or "" for name, _ in found) != sorted(names):
        raise QueryFailed(sqlstates.FEATURE_NOT_SUPPORTED, "its partitions differ in a formula")
    return {table.positions[name or ""]: sql or "" for name, sql in found}


def _computing(table: Table, formulas: dict[int, str], rows: Sequence[Row]) -> Query:
    """One record of the virtual columns for each row. Only what they may read is sent."""
    columns, text = table.columns, " ".join(formulas.values())
    inputs = [at for at, column in enumerate(columns) if quoted(column.name)[1:-1] in text]
    # The first array gives the number of rows, even if no formula reads a column.
    params = [array_literal([None] * len(rows))]
    params += [array_literal(row[at] for row in rows) for at in inputs]
    arrays = ", ".join(f"${number}::text[]" for number in range(1, len(params) + 1))
    names = ", ".join(['"#none"', *(f'"#{at}"' for at in inputs), '"#"'])
    cells = ", ".join(
        typed(columns[at], f'"#{at}"') + f" as {quoted(columns[at].name)}" for at in inputs
    )
    results = ", ".join(f"({sql})::{columns[at].type}" for at, sql in formulas.items())
    return Query(
        f'select row({results})::text from unnest({arrays}) with ordinality "#rows"({names}), '
        f'lateral (select {cells}) "#cells" order by "#"',
        params,
    )
