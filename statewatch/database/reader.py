"""Running policy SQL: the settings that it sees, and a reader on a psycopg connection."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg import postgres
from psycopg.types.none import NoneDumper
from psycopg.types.string import StrDumper

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.core.records import Row
from statewatch.policy.reader import Query

# Policy SQL shares its session with the client, so whatever could change its answer is set anew.
_PINNED = {
    "transaction_read_only": "on",
    "role": "none",
    "row_security": "off",  # a row that would be hidden is an error, which unhiding.py answers
    "client_encoding": "UTF8",
    "standard_conforming_strings": "on",
    "transform_null_equals": "off",
    "array_nulls": "on",
    "gin_fuzzy_search_limit": "0",
    "timezone": "UTC",
    "datestyle": "ISO, MDY",
    "intervalstyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "jit": "off",
}
# $1 is the time limit and the rest are the `Dialect`, all as UTF-8 bytes.
PIN_SETTINGS = "select " + ", ".join(
    [f"pg_catalog.set_config('{name}', '{value}', true)" for name, value in _PINNED.items()]
    + [
        f"pg_catalog.set_config('{name}', pg_catalog.convert_from(${number}, 'UTF8'), true)"
        for number, name in enumerate(["statement_timeout", "search_path", "lc_monetary"], 1)
    ]
)
# Where the application finds its functions and operators: along the search path of the database,
# of the gated roles and of this login, and with any extension. Rules must not look where the agent
# can create objects, and no setting of the agent's takes the first or the last of these away.
_FURTHER_SCHEMAS = """
with gated as (
    select oid from pg_roles
    where 'statewatch_' || left(encode(sha256(convert_to(rolname, 'UTF8')), 'hex'), 12)
        in (select tgname::text from pg_trigger)
), paths (rank, path) as (
    select case when setrole = 0 then 1 else 3 end, substr(setting, length('search_path=') + 1)
    from pg_db_role_setting, unnest(setconfig) as setting
    where starts_with(setting, 'search_path=') and (setrole = 0 or setrole in (table gated))
        and setdatabase in (0, (select oid from pg_database where datname = current_database()))
    union all
    select 2, extnamespace::regnamespace::text from pg_extension
    union all
    select 4, reset_val from pg_settings where name = 'search_path'
)
select nspname::text
from paths, regexp_matches(path, '"((?:[^"]|"")+)"|([^[:space:],"]+)', 'g')
    with ordinality part (name, at)
join pg_namespace n on nspname = coalesce(replace(name[1], '""', '"'), lower(name[2]))
where nspname !~ '^pg_' and nspname <> 'statewatch' and not exists (
    select from gated, pg_roles guise
    where pg_has_role(gated.oid, guise.oid, 'member')
        and (guise.oid = nspowner or has_schema_privilege(guise.oid, n.oid, 'create'))
)
order by rank, path, at
"""
# That in which capture writes `money`.
_MONEY_LOCALE = """
select coalesce((
    select substr(setting, length('lc_monetary=') + 1) from pg_proc, unnest(proconfig) as setting
    where proname = 'capture' and pronamespace = to_regnamespace('statewatch')
        and starts_with(setting, 'lc_monetary=')
), reset_val)
from pg_settings where name = 'lc_monetary'
"""


class Dialect(NamedTuple):
    """The settings that policy SQL takes from the application, so that it means the same."""

    search_path: bytes
    money_locale: bytes = b"C"


async def read_dialect(connection: psycopg.AsyncConnection[Any], schemas: Sequence[str]) -> Dialect:
    async with connection.transaction(force_rollback=True):
        await connection.execute("set local search_path = pg_catalog, pg_temp; set local jit = off")
        further = await (await connection.execute(_FURTHER_SCHEMAS)).fetchall()
        [(locale,)] = await (await connection.execute(_MONEY_LOCALE)).fetchall()
    path = search_path([*searched_schemas(schemas), *(name for (name,) in further)])
    return Dialect(path, locale.encode())


def searched_schemas(schemas: Sequence[str]) -> list[str]:
    """`public` is always among them, since extensions keep their operators there."""
    return list(dict.fromkeys([*schemas, "public"]))


def search_path(schemas: Sequence[str]) -> bytes:
    """With the temporary schema last, where a client's table cannot shadow a real one."""
    quoted = ['"' + schema.replace('"', '""') + '"' for schema in searched_schemas(schemas)]
    return ", ".join([*quoted, "pg_temp"]).encode()


def time_limit(seconds: float) -> bytes:
    return b"%d" % max(1, seconds * 1000)


class _NullText(NoneDumper):
    oid = postgres.types["text"].oid


class ConnectionReader:
    """A Reader on a psycopg connection, inside a transaction or outside one."""

    def __init__(
        self,
        connection: psycopg.AsyncConnection[Any],
        schemas: Sequence[str],
        seconds: float = 5,
        dialect: Dialect | None = None,
    ) -> None:
        self._connection, self._schemas, self._seconds = connection, schemas, seconds
        self._dialect = dialect  # if not given, it is read when it is first needed

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        results: list[list[Row]] = []
        try:
            self._dialect = self._dialect or await read_dialect(self._connection, self._schemas)
            pins = (time_limit(self._seconds), *self._dialect)
            async with (
                self._connection.transaction(force_rollback=True),
                psycopg.AsyncRawCursor(self._connection) as cursor,
            ):
                cursor.adapters.register_dumper(str, StrDumper)
                cursor.adapters.register_dumper(type(None), _NullText)
                await cursor.execute(PIN_SETTINGS, pins, prepare=False)
                for query in queries:
                    await cursor.execute(query.sql, query.params, prepare=False)
                    results.append(await cursor.fetchall())
        except (psycopg.Error, UnicodeError) as error:
            raise self._failure(error, min(len(results), len(queries) - 1)) from None
        return results

    async def lock(self, keys: Sequence[str]) -> None:
        """Nothing commits from here, so there is nobody to wait for."""

    def _failure(self, error: psycopg.Error | UnicodeError, index: int) -> QueryFailed:
        if self._connection.closed:
            return QueryFailed(
                sqlstates.CONNECTION_FAILURE, "the connection to PostgreSQL was lost", index
            )
        if isinstance(error, psycopg.Error) and error.sqlstate:
            return QueryFailed(error.sqlstate, error.diag.message_primary or "", index)
        return QueryFailed(
            sqlstates.CHARACTER_NOT_IN_REPERTOIRE,
            "a value holds a character that PostgreSQL cannot store",
            index,
        )
