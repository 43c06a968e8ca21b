"""A sidecar's connection to the ledger, which comes back by itself."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg

from statewatch.core.errors import StatewatchError, Unavailable
from statewatch.database.lines import Patience, PrimaryLine

# The races here are settled by row locks, whatever the database's defaults are. Every statement
# has an index to use, and must keep to it in plans that were made while the tables were small.
_SETTINGS = """
    set default_transaction_isolation = 'read committed'; set default_transaction_read_only = off;
    set client_encoding = 'UTF8'; set datestyle = 'ISO'; set enable_seqscan = off; set jit = off
"""
_PAUSE_SECONDS = 0.25  # after a failure to connect, callers are refused without another try
_Params = Sequence[Any] | Mapping[str, Any] | None


class LedgerLink:
    def __init__(self, url: str, patience: Patience) -> None:
        self.connects = 0
        self._url, self._patience = url, patience
        self._line: PrimaryLine | None = None
        self._turn = asyncio.Lock()
        self._refusal, self._refuse_until = "", 0.0

    async def connect(self) -> PrimaryLine:
        """Raises BadInput or Unavailable."""
        self._line = await PrimaryLine.open(self._url, "the ledger", _SETTINGS, self._patience)
        self.connects += 1
        return self._line

    async def rows(self, query: str, params: _Params = None, *, once: bool = False) -> list[Any]:
        """Run one statement, or raise Unavailable.

        Unless `once`, it is sent again if the connection turns out to be dead.
        """
        async with self._turn:
            if (line := self._line) and await line.is_alive():
                began = time.monotonic()
                try:
                    return await _execute(line, query, params)
                except Unavailable as error:
                    if time.monotonic() - began >= self._patience.answer_seconds:
                        self._refuse(error)
                    elif once or not line.connection.closed:
                        raise
            return await _execute(await self._reconnect(), query, params)

    async def value(self, query: str, params: _Params = None) -> Any:
        return (await self.rows(query, params))[0][0]

    def cut(self) -> None:
        """Its next statement connects anew."""
        if self._line:
            self._line.cut()

    async def close(self) -> None:
        self._refusal, self._refuse_until = "The sidecar is shutting down.", float("inf")
        if self._turn.locked():
            self.cut()
        async with self._turn:
            if self._line:
                await self._line.connection.close()

    async def _reconnect(self) -> PrimaryLine:
        if time.monotonic() >= self._refuse_until:
            try:
                return await self.connect()
            except StatewatchError as error:
                self._refuse(error)
        raise Unavailable(self._refusal)

    def _refuse(self, error: Exception) -> None:
        self._refusal = str(error)
        self._refuse_until = max(self._refuse_until, time.monotonic() + _PAUSE_SECONDS)


async def _execute(line: PrimaryLine, query: str, params: _Params) -> list[Any]:
    try:
        with line.deadline():
            cursor = await line.connection.execute(query, params)
            return await cursor.fetchall() if cursor.description else []
    except psycopg.Error as error:
        # Not the whole text: its detail and context can quote an entry.
        reason = error.diag.message_primary or str(error).partition("\n")[0]
        raise Unavailable(f"The ledger is not available: {reason}") from error
