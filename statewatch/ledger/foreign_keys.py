"""The application's foreign keys, which sidecars copy into the ledger."""

from typing import NamedTuple

from statewatch.database.connections import SyncConnection
from statewatch.ledger.index import TableName


def _end(table: str, columns: str) -> str:
    """Rows are recorded under their partitioned table, so its name stands for a partition's."""
    return f"""(
        select array[nspname, relname]::text[] from pg_catalog.pg_class as class
        join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
        where class.oid = coalesce(pg_catalog.pg_partition_root({table}), {table})
    ), array(
        select attname::text from unnest({columns}) with ordinality as listed (number, place)
        join pg_catalog.pg_attribute on attrelid = {table} and attnum = number order by place
    )"""


# Any login may read the catalog.
IN_CATALOG = f"""
    select {_end("conrelid", "conkey")}, {_end("confrelid", "confkey")}
    from pg_catalog.pg_constraint
    where contype = 'f' and conparentid = 0 and connamespace::regnamespace::text <> 'statewatch'
"""
# One that is dropped stays, since older rows still refer to each other by it.
RECORD = """
    insert into statewatch.foreign_keys
    select * from json_populate_recordset(null::statewatch.foreign_keys, %s::json)
    on conflict do nothing
"""
RECORDED = "select * from statewatch.foreign_keys"


class ForeignKey(NamedTuple):
    child: TableName
    child_columns: tuple[str, ...]
    parent: TableName
    parent_columns: tuple[str, ...]


def read(connection: SyncConnection, query: str) -> set[ForeignKey]:
    return {ForeignKey._make(map(tuple, row)) for row in connection.execute(query)}
