"""Capture without `init`, inside a transaction that will be rolled back, for `policy test`."""

from typing import Any

import psycopg
from psycopg import sql

from statewatch.core.records import Catalog, Change
from statewatch.database.catalog import Relation, read_relations
from statewatch.database.formulas import with_virtual_columns
from statewatch.database.images import changes_from
from statewatch.database.reader import ConnectionReader

_INSTALL = """
create temp table statewatch_scratch (relid oid, before text, after text);
create function pg_temp.statewatch_scratch() returns trigger language plpgsql
set extra_float_digits = 3 set datestyle = 'ISO, MDY' set intervalstyle = 'postgres'
set timezone = 'UTC' set bytea_output = 'hex'
as $$ begin
    insert into pg_temp.statewatch_scratch values (tg_relid, old::text, new::text);
    return null;
end $$
"""
_TRIGGER = sql.SQL(
    "create trigger statewatch_scratch after insert or update or delete on {} "
    "for each row execute function pg_temp.statewatch_scratch()"
)
# Rules see every row, here as behind a sidecar.
_FORCED = "select oid::regclass::text from pg_class where relforcerowsecurity and oid = any (%s)"
_TAKE = """
with gone as (delete from pg_temp.statewatch_scratch returning *)
select relid::bigint, '', array_agg(before), array_agg(after) from gone group by relid
"""
# The deferred constraints are looked up each time, since a case may drop or add some.
_FLUSH = """
do $$ declare deferred text; begin
    set constraints all immediate;
    select string_agg(distinct connamespace::regnamespace || '.' || quote_ident(conname), ', ')
    into deferred from pg_constraint
    where condeferred and connamespace::regnamespace::text <> 'statewatch'
        and has_schema_privilege(connamespace, 'usage')
        and not pg_is_other_temp_schema(connamespace);
    if deferred is not null then
        execute 'set constraints ' || deferred || ' deferred';
    end if;
end $$
"""


class ScratchCapture:
    """The connection's role must own the catalog's tables."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], catalog: Catalog) -> None:
        self._connection = connection
        self._catalog = catalog
        self._reader = ConnectionReader(connection, catalog.schemas)
        self._relations: dict[int, Relation] = {}

    async def install(self) -> None:
        tables = self._catalog.tables
        for oid, found in (await read_relations(self._connection)).items():
            if found.table.name in tables:
                self._relations[oid] = Relation(tables[found.table.name], "", found.order)
        await self._connection.execute(_INSTALL)
        for table in {relation.table for relation in self._relations.values()}:
            await self._connection.execute(
                _TRIGGER.format(sql.Identifier(table.schema, table.relation))
            )
        forced = await self._connection.execute(_FORCED, [list(self._relations)])
        for (name,) in await forced.fetchall():
            await self._connection.execute(
                f"alter table {name} no force row level security".encode()
            )

    async def take(self) -> list[Change]:
        """The changes since the last call, once deferred triggers have fired as at a commit."""
        await self._connection.execute(_FLUSH)
        images = await (await self._connection.execute(_TAKE)).fetchall()
        return await with_virtual_columns(changes_from(images, self._relations), self._reader)
