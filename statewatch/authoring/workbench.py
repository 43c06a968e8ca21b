"""The database that test cases run in, inside a transaction that is always rolled back."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any

import psycopg
from psycopg import errors, sql

from statewatch.authoring import stand_ins
from statewatch.authoring.cases import Case, CaseChange, Start, Suite
from statewatch.authoring.recorded_rows import RowWriter, clear_obstacles
from statewatch.core.errors import BadInput
from statewatch.core.records import Catalog, Change
from statewatch.core.yamlfile import Location, suggestion
from statewatch.database.catalog import read_catalog
from statewatch.database.connections import Connection
from statewatch.database.reader import ConnectionReader, read_dialect
from statewatch.database.scratch import ScratchCapture
from statewatch.policy.literals import as_text

# Where the stand-ins for probed tables are put. A case's SQL finds them there, and a rule's does
# not, just as a sidecar finds no such table in PostgreSQL.
_PROBED = "statewatch_probed"

# Each serial column goes on from its largest value. A rollback undoes RESTART, and with it every
# later nextval, so no case sees what another one drew.
_CONTINUE_SEQUENCES = """
do $$ declare owned record; top bigint; begin
    for owned in
        select s.seqrelid::regclass as name, s.seqstart, a.attrelid::regclass as host, a.attname
        from pg_sequence s
        join pg_depend d on (d.classid, d.objid) = ('pg_class'::regclass, s.seqrelid)
        join pg_attribute a on (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
        join pg_class c on c.oid = a.attrelid
        where s.seqincrement > 0 and a.atttypid::regtype::text in ('smallint', 'integer', 'bigint')
            and pg_has_role(c.relowner, 'usage')
            and c.relnamespace::regnamespace::text <> 'statewatch'
    loop
        execute format('select max(%I) from %s', owned.attname, owned.host) into top;
        top := greatest(top + 1, owned.seqstart);
        execute format('alter sequence %s restart %s', owned.name, top);
    end loop;
end $$
"""


class Workbench:
    def __init__(
        self, connection: Connection, suite: Suite, catalog: Catalog, *, has_stand_ins: bool
    ) -> None:
        self.has_stand_ins, self._tables = has_stand_ins, catalog.tables  # as rows are written
        if has_stand_ins:
            catalog = stand_ins.with_traits(catalog, suite.spec.recorded_tables or ())
        self.catalog = catalog
        self.reader = ConnectionReader(connection, catalog.schemas)
        self.capture = ScratchCapture(connection, catalog)
        self._connection, self._suite = connection, suite

    def undone(self) -> AbstractAsyncContextManager[object]:
        return self._connection.transaction(force_rollback=True)

    async def prepare(self, start: Start, at: Location) -> None:
        """Insert the given rows and run the setup. Neither counts as a change of the run."""
        where = self._suite.document.where
        await self._connection.execute(_CONTINUE_SEQUENCES)
        is_recorded = False
        if isinstance(start, Case) and (is_recorded := start.recorded is not None):
            await self._make_way(start, where(*at))
        for name, rows in start.given.items():
            for number, row in enumerate(rows):
                await self._insert(name, row, where(*at, "given", name, number), is_recorded)
        try:
            if any(start.given.values()):
                await self._connection.execute(_CONTINUE_SEQUENCES)
            if start.setup.strip():
                await _execute(self._connection, start.setup)
                await self._connection.execute(_CONTINUE_SEQUENCES)
            await self.capture.take()
        except psycopg.Error as error:
            raise BadInput(f"{where(*at, 'setup')}: the setup failed: {reason(error)}") from None

    @asynccontextmanager
    async def transaction(self, text: str) -> AsyncIterator[Sequence[Change]]:
        """Run SQL and give its changes. Raise psycopg.Rollback to undo them."""
        async with self._connection.transaction():
            await _execute(self._connection, text)
            yield await self.capture.take()

    def sql_of(self, changes: Sequence[CaseChange], where: str) -> str:
        statements = (
            self._writer(each.table, each.key | each.values, where).statement(each)
            # So that a unique value is given up before it is taken.
            for each in sorted(changes, key=lambda each: (each.op != "delete", each.op == "insert"))
        )
        return sql.SQL(";\n").join(statements).as_string(self._connection)

    async def _make_way(self, case: Case, where: str) -> None:
        """The database may have the run's rows already, as they were before it or after."""
        changes = [each for call in case.calls for made in call.commits for each in made.changes]
        rows = [(name, row) for name, given in case.given.items() for row in given]
        arriving = [c for c in changes if c.op == "insert" or c.key.keys() & c.values.keys()]
        rows += [(each.table, each.key | each.values) for each in arriving]
        names = {*case.given, *(each.table for each in changes)}
        try:
            await clear_obstacles(
                self._connection, [self._writer(n, (), where).name for n in names]
            )
            for name, row in rows:
                await self._connection.execute(self._writer(name, row, where).removal(row))
        except psycopg.Error as error:
            raise BadInput(f"{where}: cannot make way for its rows: {reason(error)}") from None

    def _writer(self, name: str, columns: Iterable[str], where: str) -> RowWriter:
        table = self._tables.get(name) or self._tables.get(name.removeprefix("public."))
        if table is None:
            raise BadInput(
                f"{where}: there is no table `{name}`{suggestion(name, self.catalog.tables)}"
            )
        for column in columns:
            if column not in table.positions:
                hint = suggestion(column, table.positions)
                raise BadInput(f"{where}: `{name}` has no column `{column}`{hint}")
        schema = _PROBED if table.virtual else table.schema
        return RowWriter(table, sql.Identifier(schema, table.relation))

    async def _insert(self, name: str, row: dict[str, Any], where: str, is_recorded: bool) -> None:
        writer = self._writer(name, row, where)
        if not is_recorded:  # then a text in a JSON column is a JSON string
            row = {column: as_text(writer.column(column).base, row[column]) for column in row}
        try:
            await self._connection.execute(writer.insert(row))
        except psycopg.Error as error:
            raise BadInput(f"{where}: cannot insert this row: {reason(error)}") from None


@asynccontextmanager
async def open_workbench(connection: Connection, suite: Suite) -> AsyncIterator[Workbench]:
    schemas = suite.spec.schemas
    async with connection.transaction(force_rollback=True):
        await _create_tables(connection, suite)
        has_stand_ins = await _create_stand_ins(connection, suite)
        # After the schema, since a dump changes settings.
        await connection.execute(
            "reset all; set local timezone = 'UTC'; set local lock_timeout = '5s'"
        )
        path = (await read_dialect(connection, [*schemas, _PROBED])).search_path.decode()
        await connection.execute("select set_config('search_path', %s, true)", [path])
        catalog = _with_probes(suite, await read_catalog(connection, schemas))
        bench = Workbench(connection, suite, catalog, has_stand_ins=has_stand_ins)
        if not (catalog.tables or has_stand_ins):
            raise BadInput(
                f"{suite.document.where()}: there are no tables in {', '.join(schemas)}. Create "
                "them in a schema.sql beside this file, or pass --database."
            )
        try:
            await bench.capture.install()
            await _set_probed_apart(connection, bench.catalog)
        except psycopg.Error as error:
            raise BadInput(
                f"Cannot watch the tables: {reason(error)}. Give --database the URL of their "
                "owner, on a database that is not busy."
            ) from None
        await bench.prepare(suite.spec, ())
        yield bench


def _with_probes(suite: Suite, catalog: Catalog) -> Catalog:
    tables = dict(catalog.tables)
    for number, name in enumerate(suite.spec.probed):
        where = suite.document.where("probed", number)
        if name not in tables:
            raise BadInput(f"{where}: there is no table `{name}`{suggestion(name, tables)}")
        if not tables[name].key:
            raise BadInput(f"{where}: give `{name}` the probe's key as its primary key")
        tables[name] = replace(tables[name], virtual=True)
    return replace(catalog, tables=tables)


async def _set_probed_apart(connection: Connection, catalog: Catalog) -> None:
    probed = [table for table in catalog.tables.values() if table.virtual]
    if probed:
        await connection.execute(f"create schema {_PROBED}")
    for table in probed:
        move = sql.SQL("alter table {} set schema {}")
        name = sql.Identifier(table.schema, table.relation)
        await connection.execute(move.format(name, sql.Identifier(_PROBED)))


async def _create_tables(connection: Connection, suite: Suite) -> None:
    if not (text := suite.schema_sql()).strip():
        return
    had_tables = bool((await read_catalog(connection, suite.spec.schemas)).tables)
    try:
        async with connection.transaction():
            await connection.execute("set local lock_timeout = '5s'")
            await _execute(connection, text)
    except psycopg.Error as error:
        exists = errors.DuplicateTable | errors.DuplicateObject | errors.DuplicateSchema
        if not (had_tables and isinstance(error, exists | errors.DuplicateFunction)):
            position = error.diag.internal_position if error.diag.internal_query == text else None
            line = f":{text.count(chr(10), 0, int(position) - 1) + 1}" if position else ""
            raise BadInput(f"{suite.schema_path}{line}: {reason(error)}") from None


async def _create_stand_ins(connection: Connection, suite: Suite) -> bool:
    spec = suite.spec
    if spec.recorded_tables is None or (await read_catalog(connection, spec.schemas)).tables:
        return False
    try:
        await stand_ins.create(connection, spec.recorded_tables)
    except psycopg.Error as error:
        raise BadInput(f"{suite.document.where('recorded_tables')}: {reason(error)}") from None
    return True


async def _execute(connection: Connection, text: str) -> None:
    """Through EXECUTE, which refuses a COMMIT that would make the test's rows real."""
    block = sql.SQL("begin execute {}; end").format(text).as_string(connection)
    await connection.execute(sql.SQL("do {}").format(block))


def reason(error: psycopg.Error) -> str:
    message = error.diag.message_primary or str(error).partition("\n")[0]
    if "EXECUTE of transaction commands" in message:
        return "leave out BEGIN, COMMIT and ROLLBACK, since each piece of SQL is one transaction"
    return message
