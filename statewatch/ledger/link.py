"""A sidecar's connection to the ledger, which comes back by itself."""

import asyncio
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psycopg

from statewatch.core.errors import StatewatchError, Unavailable
from statewatch.database.connections import connect_async

# The races here are settled by row locks, whatever the database's defaults are. Every statement
# has an index to use, and must keep to it in plans that were made while the tables were small.
_SETTINGS = """
    set default_transaction_isolation = 'read committed'; set default_transaction_read_only = off;
    set client_encoding = 'UTF8'; set datestyle = 'ISO'; set enable_seqscan = off; set jit = off
"""
_PAUSE_SECONDS = 0.25  # after a failure to connect, callers are refused without another try
_Params = Sequence[Any] | Mapping[str, Any] | None


class LedgerLink:
    def __init__(self, url: str, seconds: float) -> None:
        self.connects = 0
        self._url = url
        self._seconds = seconds  # for one statement
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._turn = asyncio.Lock()
        self._refusal, self._refuse_until = "", 0.0

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        """Raises BadInput or Unavailable."""
        connection: psycopg.AsyncConnection[Any] = await connect_async(self._url, what="the ledger")
        try:
            await self._execute(connection, _SETTINGS, None)
        except BaseException:
            await connection.close()
            raise
        self._connection = connection
        self.connects += 1
        return connection

    async def rows(self, query: str, params: _Params = None, *, once: bool = False) -> list[Any]:
        """Run one statement, or raise Unavailable.

        Unless `once`, it is sent again if the connection turns out to be dead.
        """
        async with self._turn:
            if self._connection and not self._connection.closed:
                began = asyncio.get_running_loop().time()
                try:
                    return await self._execute(self._connection, query, params)
                except Unavailable as error:
                    if asyncio.get_running_loop().time() - began >= self._seconds:
                        self._refuse(error)
                    elif once or not self._connection.closed:
                        raise
            return await self._execute(await self._reconnect(), query, params)

    async def value(self, query: str, params: _Params = None) -> Any:
        return (await self.rows(query, params))[0][0]

    async def close(self) -> None:
        self._refusal, self._refuse_until = "The sidecar is shutting down.", float("inf")
        if self._connection and self._turn.locked():
            _cut(self._connection)
        async with self._turn:
            if self._connection:
                await self._connection.close()

    async def _reconnect(self) -> psycopg.AsyncConnection[Any]:
        if asyncio.get_running_loop().time() >= self._refuse_until:
            try:
                return await self.connect()
            except StatewatchError as error:
                self._refuse(error)
        raise Unavailable(self._refusal)

    def _refuse(self, error: Exception) -> None:
        self._refusal = str(error)
        self._refuse_until = asyncio.get_running_loop().time() + _PAUSE_SECONDS

    async def _execute(
        self, connection: psycopg.AsyncConnection[Any], query: str, params: _Params
    ) -> list[Any]:
        deadline = asyncio.get_running_loop().call_later(self._seconds, _cut, connection)
        try:
            cursor = await connection.execute(query, params)
            return await cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            # Not the whole text: its detail and context can quote an entry.
            reason = error.diag.message_primary or str(error).partition("\n")[0]
            raise Unavailable(f"The ledger is not available: {reason}") from error
        finally:
            deadline.cancel()


def _cut(connection: psycopg.AsyncConnection[Any]) -> None:
    """Fail the statement in flight. Cancelling it would wait for a server that may be gone."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
