"""The rows that a run's rules may have read, which the ledger lacks, from today's tables."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import psycopg
from psycopg import errors, sql

from statewatch.core.documents import row_document
from statewatch.core.model import Run
from statewatch.core.records import Catalog, Row, Table
from statewatch.core.redaction import Redaction, leaves
from statewatch.database.catalog import read_catalog
from statewatch.database.connections import Connection, connect_async, query_failed

_SMALL_TABLE, _MOST_ROWS = 50, 300
_HOPS = 3  # from the run's own rows and arguments
_SESSION = """
    set default_transaction_read_only = on; set statement_timeout = '30s'; set row_security = off;
    set timezone = 'UTC'; set datestyle = 'ISO'; set intervalstyle = 'postgres'
"""
_REFERRING = """
    select attname::text from pg_constraint
    join pg_attribute on attrelid = conrelid and attnum = any (conkey)
    where conrelid = %s::regclass and contype in ('f', 'u')
"""


class Surroundings(NamedTuple):
    rows: dict[Table, list[Row]]
    found: set[str]  # the tables, as rules name them, of which no related row was left out


async def read_surroundings(url: str, run: Run, names: Collection[str]) -> Surroundings:
    """A small table whole, and of a large one the rows that share an id with what is known."""
    changes = [change for decision in run.decisions for change in decision.changes]
    schemas = {"public", *(change.table.schema for change in changes)}
    schemas |= {name.partition(".")[0] for name in names if "." in name}
    said = [run.params, run.stated_intents, [call.arguments for call in run.calls]]
    images = (
        row_document(c.table, row, Redaction())
        for c in changes
        for row in (c.before, c.after)
        if row
    )
    known = {str(value) for value in leaves([*said, *images])}
    try:
        async with await connect_async(url) as connection:
            await connection.execute(_SESSION)
            catalog = await read_catalog(connection, sorted(schemas))
            tables = {name: table for name in sorted(names) if (table := _named(catalog, name))}
            rows = await _follow(connection, dict.fromkeys(tables.values()), known)
    except psycopg.Error as error:
        raise query_failed(error) from None
    whole = {table: found for table, found in rows.items() if len(found) <= _MOST_ROWS}
    return Surroundings(whole, {name for name, table in tables.items() if table in whole})


def _named(catalog: Catalog, name: str) -> Table | None:
    spellings = (name.removeprefix("public."), *(f"{each}.{name}" for each in catalog.schemas))
    return next(filter(None, map(catalog.tables.get, spellings)), None)


async def _follow(
    connection: Connection, tables: Iterable[Table], known: set[str]
) -> dict[Table, list[Row]]:
    rows: dict[Table, list[Row]] = {}
    links: dict[Table, list[str]] = {}  # the columns that hold ids
    large = []
    for table in tables:
        with suppress(errors.InsufficientPrivilege):  # the case then says that it lacks them
            rows[table] = await _select(connection, table, sql.SQL("true"), _SMALL_TABLE)
            links[table] = await _id_columns(connection, table)
            if len(rows[table]) > _SMALL_TABLE:
                large.append(table)
                rows[table] = []
    for _ in range(_HOPS):
        for table in large:
            found = await _select(connection, table, _holds_one(links[table], known), _MOST_ROWS)
            if len(found) <= _MOST_ROWS or not rows[table]:  # else a far hop has led everywhere
                rows[table] = found
        for table, columns in links.items():
            ids = (row[table.positions[column]] for row in rows[table] for column in columns)
            known.update(filter(None, ids))
    # With no related row, the rule may well find its rows in a way that was not foreseen.
    return {table: found for table, found in rows.items() if found or table not in large}


def _holds_one(columns: Collection[str], known: Iterable[str]) -> sql.Composable:
    if not columns:
        return sql.SQL("true")
    ids = sql.Literal([text for text in known if text.isprintable()])
    test = sql.SQL("{}::text = any ({}::text[])")
    return sql.SQL(" or ").join(test.format(sql.Identifier(column), ids) for column in columns)


async def _id_columns(connection: Connection, table: Table) -> list[str]:
    name = sql.Identifier(table.schema, table.relation).as_string(connection)
    referring = {
        each for (each,) in await (await connection.execute(_REFERRING, [name])).fetchall()
    }
    return [c for c in table.positions if c in table.key or c in referring or c.endswith("_id")]


async def _select(
    connection: Connection, table: Table, condition: sql.Composable, most: int
) -> list[Row]:
    """One more than `most`, if there are more."""
    columns = [sql.SQL("{}::text").format(sql.Identifier(name)) for name in table.positions]
    query = sql.SQL("select {} from {} where {} limit {}").format(
        sql.SQL(", ").join(columns),
        sql.Identifier(table.schema, table.relation),
        condition,
        most + 1,
    )
    return await (await connection.execute(query)).fetchall()
