"""The sidecar's own connections to the application's database, and its view of the catalog."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import psycopg

from statewatch.config.settings import Limits, Settings
from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed, Unavailable
from statewatch.core.pacing import aside
from statewatch.core.records import Catalog, Change, Row, Table
from statewatch.database import coverage
from statewatch.database.catalog import Relation, catalog_of, read_relations
from statewatch.database.checks import IS_READ_ONLY
from statewatch.database.connections import Connection
from statewatch.database.images import Images, changes_from
from statewatch.database.lines import Patience
from statewatch.database.own import STATEMENT_SECONDS, OwnConnection
from statewatch.database.reader import ConnectionReader, Dialect, read_dialect, search_path
from statewatch.database.unhiding import Unhiding
from statewatch.policy.access import BlindCaller
from statewatch.policy.reader import Query, Reader

_READERS = 3
_SETTLE_SECONDS = 60
# Changes with nearly every migration. Columns are left out, being many: a renamed or dropped one
# shows in the signature that comes with a table's next change.
CATALOG_VERSION = """
select (count(*), sum(version::text::bigint))::text from (
    select xmin from pg_class where oid >= 16384 and relpersistence <> 't'
    union all select xmin from pg_trigger
    union all select xmin from pg_rewrite
    union all select xmin from pg_policy
    union all select xmin from pg_namespace where nspname !~ '^pg_'
    union all select xmin from pg_db_role_setting
    union all select xmin from pg_operator where oid >= 16384
    union all select xmin from pg_cast where oid >= 16384
    union all select xmin from pg_proc where oid >= 16384
    union all select xmin from pg_constraint where oid >= 16384
) as versions (version)
"""
_OWN_SETUP = "select statewatch.watched_schemas()::text[], statewatch.trigger_name(session_user)"
# The constraints that can be deferred and at first are not, and how many others can.
_DEFERRABLE = """
select coalesce(array_agg(oid::bigint) filter (where not condeferred), '{}'),
    count(*) filter (where condeferred)
from pg_constraint where condeferrable
"""
_HAS_READER = "select to_regproc('statewatch.read_as_reader') is not null"
_MASKING_CALLERS = "select * from statewatch.look_again(only_masking => true)"
# Whether a statement that calls no function by name could still reach one that writes.
_HIDDEN_CALLS = """
select exists (
    select from pg_proc p
    where p.oid >= 16384 and p.prolang not in (12, 13)  -- internal and C
        and p.pronamespace <> 'statewatch'::regnamespace and p.prorettype <> 'trigger'::regtype
        and (exists (
            select from pg_depend
            where refclassid = 'pg_proc'::regclass and refobjid = p.oid and classid in (
                'pg_rewrite'::regclass, 'pg_policy'::regclass, 'pg_operator'::regclass,
                'pg_cast'::regclass, 'pg_constraint'::regclass
            )
        ) or exists (select from pg_type where oid = p.proargtypes[0] and typtype in ('c', 'p'))
        or p.proname in (select proname from pg_proc where oid < 16384))
)
"""


class Deferrable(NamedTuple):
    """The database's deferrable constraints, by how a transaction finds them."""

    immediate: Sequence[int] = ()  # their oids
    deferred: int = 0  # how many


class ApplicationDatabase:
    """Without `gated` there is no application: `url` is the ledger's, for running policy SQL."""

    def __init__(self, url: str, virtual: Sequence[Table], limits: Limits, *, gated: bool) -> None:
        seconds = limits.judge_seconds
        patience = Patience(max(seconds, STATEMENT_SECONDS) + 5, limits.lease_seconds)
        self.own = OwnConnection(url, patience)
        self._readers = [OwnConnection(url, patience) for _ in range(_READERS)]
        self._virtual, self._seconds, self._gated = virtual, seconds, gated
        self._relations: dict[int, Relation] = {}
        self._version: str | None = None
        self.catalog: Catalog = catalog_of({}, ("public",), virtual)
        self.dialect = Dialect(search_path(self.catalog.schemas))
        self.unhiding = Unhiding()
        self.trigger_name = b""  # of the gated role's capture
        self.deferrable = Deferrable()
        self.unwatched: Sequence[str] = ()  # tables that the role can write without capture
        self._excluded: set[int] = set()  # tables that are left unwatched on purpose
        self._remedies: dict[str, str] = {}  # commands by table, until the catalog changes
        self.reads_may_write = False
        self.reachable = True
        self.is_read_only = False

    @classmethod
    def of(cls, settings: Settings, virtual: Sequence[Table]) -> Self:
        url = (settings.database or settings.ledger).get_secret_value()
        return cls(url, virtual, settings.limits, gated=settings.database is not None)

    @property
    def version(self) -> str | None:
        """Changes when a migration has been noticed."""
        return self._version

    @property
    def has_excluded_tables(self) -> bool:
        return bool(self._excluded)

    @property
    def reader(self) -> Reader:
        return self

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        return await self.unhiding.read(queries, self._read)

    async def _read(self, queries: Sequence[Query]) -> list[list[Row]]:
        free = (reader for reader in self._readers if not reader.lock.locked())
        own = next(free, self._readers[0])
        try:
            try:
                return await self._read_on(own, queries)
            except QueryFailed as error:
                if error.sqlstate != sqlstates.CONNECTION_FAILURE:
                    raise
            # A NAT may have dropped it while it was idle, and a read is safe to repeat.
            return await self._read_on(own, queries)
        except Unavailable as error:
            raise QueryFailed(sqlstates.CONNECTION_FAILURE, str(error)) from None

    async def _read_on(self, own: OwnConnection, queries: Sequence[Query]) -> list[list[Row]]:
        async with own.use() as connection:
            reader = ConnectionReader(connection, self.catalog.schemas, self._seconds, self.dialect)
            return await reader.read(queries)

    async def lock(self, keys: Sequence[str]) -> None:
        """Nothing commits from here."""

    async def refresh(self) -> None:
        with suppress(Unavailable):
            await self.load(always=True)

    async def poll(self) -> None:
        try:
            await self.load(always=False)
            async with self.own.use() as connection:
                (self.is_read_only,) = await _one(connection, IS_READ_ONLY)
            self.reachable = True
        except Unavailable:
            self.reachable = False

    async def load(self, *, always: bool) -> None:
        if not self._gated:
            return
        async with self.own.use() as connection:
            (version,) = await _one(connection, CATALOG_VERSION)
            if version == self._version and not always:
                return
            schemas, trigger_name = await _one(connection, _OWN_SETUP)
            self.trigger_name = trigger_name.encode()
            self.deferrable = Deferrable(*await _one(connection, _DEFERRABLE))
            excluded, unwatched = await coverage.read_gaps(connection)
            self._relations = await read_relations(connection, self._relations)
            # A rule on an excluded table could never apply, so policies do not get to name one.
            watched = {oid: one for oid, one in self._relations.items() if oid not in excluded}
            catalog = catalog_of(watched, schemas or self.catalog.schemas, self._virtual)
            if (catalog.tables, catalog.schemas) != (self.catalog.tables, self.catalog.schemas):
                self.catalog = catalog
            self.dialect = await read_dialect(connection, catalog.schemas)
            (has_reader,) = await _one(connection, _HAS_READER)
            masking = await (await connection.execute(_MASKING_CALLERS)).fetchall()
            self.unhiding.reset(
                self.dialect.search_path.decode() if has_reader else None,
                tuple(map(BlindCaller._make, masking)),
            )
            self._excluded, self.unwatched = excluded, unwatched
            self._remedies.clear()
            (self.reads_may_write,) = await _one(connection, _HIDDEN_CALLS)
            self._version = version

    async def remedy(self, table: str) -> str:
        """What makes a write to this table, which has no capture, pass."""
        if table not in self._remedies:
            with suppress(Unavailable):
                async with self.own.use() as connection:
                    if found := await coverage.read_remedy(connection, table):
                        self._remedies[table] = found
        return f"The tables' owner must run `{self._remedies.get(table, 'statewatch init')}`"

    async def changes(self, images: Sequence[Images], rows: int) -> list[Change]:
        """The caller's transaction has these tables locked, so the catalog cannot move on."""
        known = self._relations
        # Rows of an excluded table show that it has been given capture since.
        if all(
            oid in known and known[oid].signature == signature and oid not in self._excluded
            for oid, signature, *_ in images
        ):
            with suppress(ValueError):
                return await aside(rows, partial(changes_from, images, known))
        try:
            await self.load(always=True)
            return await aside(rows, partial(changes_from, images, self._relations))
        except Unavailable as error:
            raise QueryFailed(
                sqlstates.CONNECTION_FAILURE, "the catalog is out of reach"
            ) from error
        except (LookupError, ValueError) as error:
            raise QueryFailed(
                sqlstates.NOT_IN_PREREQUISITE_STATE, "its rows do not fit the table's definition"
            ) from error

    async def transaction_committed(self, xid: str) -> bool | None:
        """Wait for a transaction's fate; None if PostgreSQL stays out of reach."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                async with self.own.use() as connection:
                    try:
                        (status,) = await _one(connection, "select pg_xact_status(%s::xid8)", xid)
                    except psycopg.errors.InvalidParameterValue:
                        return False  # "in the future": a crash has erased all trace of it
                if status != "in progress":
                    return bool(status == "committed")
            await asyncio.sleep(0.1)
        return None

    async def has_been_up_since(self, moment: float) -> bool:
        line = self.own.line
        if line and line.process.known_since < moment:
            with suppress(Unavailable):
                async with self.own.use() as connection:
                    await connection.execute("select")
                    return connection is line.connection
        return False

    def cut(self) -> None:
        for connection in (self.own, *self._readers):
            connection.cut()

    async def close(self) -> None:
        for connection in (self.own, *self._readers):
            await connection.close()


async def _one(connection: Connection, query: str, *params: object) -> Any:
    return await (await connection.execute(query, params or None)).fetchone()
