"""The application's database when it has no schema of ours, as a role that only reads."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from statewatch.config.settings import Limits, Settings
from statewatch.core.errors import BadInput, Unavailable
from statewatch.core.records import Table
from statewatch.database.application import CATALOG_VERSION, ApplicationDatabase
from statewatch.database.catalog import catalog_of, read_relations
from statewatch.database.lines import Patience
from statewatch.database.own import OwnConnection
from statewatch.database.reader import read_dialect
from statewatch.database.selection import TableChoice
from statewatch.runs.feeds import NEEDS_GATE
from statewatch.wal.publication import PUBLICATION, Setup

_ANSWER_SECONDS = 10
# Differs after any change to what is published, even one that was taken back.
_PUBLISHED = f"""
select concat_ws(' ', p.xmin,
    (select concat(count(*), '-', sum(oid::bigint)) from pg_publication_rel where prpubid = p.oid),
    (select sum(oid::bigint) from pg_publication_namespace where pnpubid = p.oid))
from pg_publication p where pubname = '{PUBLICATION}'
"""
_SETUP = f"""
select obj_description(oid, 'pg_publication') from pg_publication where pubname = '{PUBLICATION}'
"""
_VERSION = f"select concat(({CATALOG_VERSION}), ({_PUBLISHED}), md5(({_SETUP})))"
# Whether all that happens to each table or partition is sent. pg_publication_tables would say
# that too, but it waits for a migration's locks.
_STORES = f"""
select c.oid::bigint, relpersistence = 'p' and relkind = 'r' and exists (
    select from pg_publication p, pg_class member
    where pubname = '{PUBLICATION}'
        and pubinsert and pubupdate and pubdelete and pubtruncate and not pubviaroot
        and member.oid = any (array(select relid::oid from pg_partition_ancestors(c.oid)) || c.oid)
        and (puballtables or exists (
            select from pg_publication_rel
            where (prpubid, prrelid) = (p.oid, member.oid) and prqual is null and prattrs is null
        ) or exists (
            select from pg_publication_namespace
            where (pnpubid, pnnspid) = (p.oid, member.relnamespace)
        ))
)
from pg_class c
where relkind in ('r', 'f') and c.oid >= 16384 and relpersistence <> 't' and not exists (
    select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
)
"""
_MOMENT = f"""
select (pg_current_wal_insert_lsn() - '0/0')::bigint, (pg_current_wal_flush_lsn() - '0/0')::bigint,
    exists (select from pg_replication_slots where slot_name = %s and active), ({_PUBLISHED}),
    strpos(current_setting('synchronous_standby_names'), '*') > 0
"""
# The stream has only what is on disk, and nothing else may put it there for many seconds. This
# commit does. It touches no table.
_FLUSH = """
set local synchronous_commit = local; select pg_logical_emit_message(true, 'statewatch.flush', '')
"""
_SNAPSHOT = """
select pg_snapshot_xmax(now)::text::bigint, array(select pg_snapshot_xip(now)::text::bigint)
from pg_current_snapshot() as now
"""
_XIDS = 1 << 32


class Moment(NamedTuple):
    written: int  # every commit so far lies before this position
    flushed: int  # the stream can get as far as this one
    has_slot: bool  # if not, this is another server than the stream's, or the stream is dead
    publication: str | None  # its version
    awaits_any_standby: bool  # and to PostgreSQL, a stream is one


class WatchedDatabase(ApplicationDatabase):
    """Its methods raise Unavailable."""

    def __init__(self, url: str, virtual: Sequence[Table], limits: Limits) -> None:
        super().__init__(url, virtual, limits, gated=False)
        # Apart from `own`, where reading the catalog may take long.
        self._clock = OwnConnection(url, Patience(_ANSWER_SECONDS, limits.lease_seconds))

    def table_of(self, oid: int) -> Table | None:
        """Of a table or a partition, whether it is watched or not."""
        return self._relations[oid].table if oid in self._relations else None

    async def load(self, *, always: bool) -> None:
        async with self.own.use() as connection:
            [(version,)] = await (await connection.execute(_VERSION)).fetchall()
            if version == self._version and not always:
                return
            (comment,) = await (await connection.execute(_SETUP)).fetchone() or (None,)
            stores = dict(await (await connection.execute(_STORES)).fetchall())
            self._relations = relations = await read_relations(connection, self._relations)
            tables = {oid: relations[oid].table for oid in stores if oid in relations}
            choice = _choice(comment, [tables[oid] for oid in tables if stores[oid]])
            chosen = {
                oid: relation
                for oid, relation in relations.items()
                if not choice.leaves_out(relation.table.schema, relation.table.relation)
            }
            catalog = catalog_of(chosen, choice.schemas or self.catalog.schemas, self._virtual)
            if (catalog.tables, catalog.schemas) != (self.catalog.tables, self.catalog.schemas):
                self.catalog = catalog
            unsent = {tables[oid].name for oid in tables if not stores[oid]}
            self.unwatched = sorted(unsent.intersection(catalog.tables))
            self.dialect = await read_dialect(connection, catalog.schemas)
            self._version = version

    async def moment(self, slot: str) -> Moment:
        return Moment._make((await self.ask(_MOMENT, slot))[0])

    async def flush(self) -> None:
        with suppress(Unavailable):  # then the wait is longer
            async with self._clock.use() as connection:
                await connection.execute(_FLUSH, prepare=False)

    async def shows(self, xids: Sequence[int]) -> bool:
        """Whether queries see these commits. The stream can be ahead of them."""
        [(limit, running)] = await self.ask(_SNAPSHOT)
        unseen = {xid % _XIDS for xid in running}
        return all(xid not in unseen and 0 < (limit - xid) % _XIDS < _XIDS // 2 for xid in xids)

    async def ask(self, query: str, *params: object) -> list[Any]:
        """A quick read. It is tried twice, since a NAT may have dropped an idle connection."""
        with suppress(Unavailable):
            return await self._ask(query, params)
        return await self._ask(query, params)

    async def _ask(self, query: str, params: Sequence[object]) -> list[Any]:
        async with self._clock.use() as connection:
            return await (await connection.execute(query, params or None)).fetchall()

    async def close(self) -> None:
        await self._clock.close()
        await super().close()


def database_of(settings: Settings, virtual: Sequence[Table]) -> ApplicationDatabase:
    """For either kind of capture. Raises BadInput."""
    if settings.capture == "gate":
        return ApplicationDatabase.of(settings, virtual)
    if settings.database is None:
        raise BadInput("`capture: wal` needs --database, as the role that reads the WAL.")
    if settings.unattributed == "block":
        raise BadInput(f"`unattributed: block` {NEEDS_GATE}.")
    return WatchedDatabase(settings.database.get_secret_value(), virtual, settings.limits)


def _choice(comment: str | None, published: Sequence[Table]) -> TableChoice:
    """What `init` was told to watch. Of a DBA's own publication, all in the same schemas."""
    try:
        return Setup.model_validate_json(comment or "").choice
    except ValidationError:
        return TableChoice().adding(sorted({table.schema for table in published}))
