"""Running policy SQL: the settings that it sees, and a reader on a psycopg connection."""

from collections.abc import Sequence
from typing import Any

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
    "row_security": "off",  # a row that would be hidden is an error, not a `not exists` that holds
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
# $1 is the time limit and $2 the search path, both as UTF-8 bytes.
PIN_SETTINGS = "select " + ", ".join(
    [f"pg_catalog.set_config('{name}', '{value}', true)" for name, value in _PINNED.items()]
    + [
        f"pg_catalog.set_config('{name}', pg_catalog.convert_from(${number}, 'UTF8'), true)"
        for number, name in enumerate(["statement_timeout", "search_path"], 1)
    ]
)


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
        self, connection: psycopg.AsyncConnection[Any], schemas: Sequence[str], seconds: float = 5
    ) -> None:
        self._connection = connection
        self._pins = (time_limit(seconds), search_path(schemas))

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        results: list[list[Row]] = []
        try:
            async with (
                self._connection.transaction(force_rollback=True),
                psycopg.AsyncRawCursor(self._connection) as cursor,
            ):
                cursor.adapters.register_dumper(str, StrDumper)
                cursor.adapters.register_dumper(type(None), _NullText)
                await cursor.execute(PIN_SETTINGS, self._pins, prepare=False)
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
