"""Bare copies of a recorded run's tables, so that its case also plays without a schema.sql."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import psycopg
from psycopg import sql

from statewatch.authoring.cases import RecordedTable
from statewatch.core.documents import Document
from statewatch.core.records import Catalog, Table
from statewatch.database.catalog import read_relations
from statewatch.database.connections import Connection, connect_async, query_failed
from statewatch.policy import Rule
from statewatch.policy.bound import names_table

_BUILT_IN = "select typname::text from pg_type where typnamespace = 'pg_catalog'::regnamespace"


async def tables_for(url: str, written: Iterable[Table], rules: Collection[Rule]) -> list[Table]:
    """Those that were written, and those that the rules name. Any login may read the catalog."""
    try:
        async with await connect_async(url) as connection:
            relations = await read_relations(connection)
    except psycopg.Error as error:
        raise query_failed(error) from None
    today = {each.table.name: each.table for each in relations.values()}
    tables = {table.name: today.get(table.name, table) for table in written}
    catalog = Catalog(today, ("public", *sorted({table.schema for table in tables.values()})))
    selectors = [each for rule in rules for each in (rule.selector, rule.for_each) if each]
    names = {name for selector in selectors for name in selector.tables if "*" not in name}
    names.update(name for rule in rules for name in rule.live_tables)
    for table in today.values():
        if table.schema != "statewatch" and any(names_table(n, table, catalog) for n in names):
            tables[table.name] = table
    return [tables[name] for name in sorted(tables)]


def table_document(table: Table) -> Document:
    """A RecordedTable."""
    document = {
        "schema": None if table.virtual or table.schema == "public" else table.schema,
        "name": table.relation,
        "key": list(table.key),
        "columns": {column.name: column.base for column in table.columns},
        "generated": [column.name for column in table.columns if column.generated],
        "upkeep": {column.name: column.upkeep for column in table.columns if column.upkeep},
    }
    return {name: value for name, value in document.items() if value}


async def create(connection: Connection, tables: Sequence[RecordedTable]) -> None:
    """A type that PostgreSQL does not bring, such as an enum, becomes text."""
    built_in = {name for (name,) in await (await connection.execute(_BUILT_IN)).fetchall()}
    for schema in {table.in_schema for table in tables} - {"public"}:
        statement = sql.SQL("create schema if not exists {}").format(sql.Identifier(schema))
        await connection.execute(statement)
    for table in tables:
        parts = []
        for name, base in table.columns.items():
            known = base if base in built_in else "_text" if base.startswith("_") else "text"
            parts.append(sql.Identifier(name) + sql.SQL(" ") + sql.Identifier("pg_catalog", known))
        if table.key:
            key = sql.SQL(", ").join(map(sql.Identifier, table.key))
            parts.append(sql.SQL("primary key ({})").format(key))
        await connection.execute(
            sql.SQL("create table {} ({})").format(
                sql.Identifier(table.in_schema, table.name), sql.SQL(", ").join(parts)
            )
        )


def with_traits(catalog: Catalog, tables: Sequence[RecordedTable]) -> Catalog:
    """Rules treat the columns that the database keeps up as they would in the real tables."""
    recorded = {(table.in_schema, table.name): table for table in tables}
    traited = dict(catalog.tables)
    for name, table in catalog.tables.items():
        if real := recorded.get((table.schema, table.relation)):
            columns = tuple(
                replace(
                    each, generated=each.name in real.generated, upkeep=real.upkeep.get(each.name)
                )
                for each in table.columns
            )
            traited[name] = replace(table, columns=columns)
    return replace(catalog, tables=traited)
