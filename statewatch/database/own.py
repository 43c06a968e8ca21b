"""A connection of the sidecar's own, as the gated role."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psycopg

from statewatch.core.errors import Unavailable
from statewatch.database.connections import Connection, query_failed
from statewatch.database.lines import Patience, PrimaryLine

STATEMENT_SECONDS = 30
# The gated role can change its own defaults.
SETTINGS = f"""
    set role none; set search_path = pg_catalog, pg_temp; set jit = off;
    set statement_timeout = '{STATEMENT_SECONDS}s'; set idle_session_timeout = 0;
    set standard_conforming_strings = on; set default_transaction_isolation = 'read committed'
"""


class OwnConnection:
    """One connection, used by one task at a time, that comes back by itself."""

    def __init__(self, url: str, patience: Patience) -> None:
        self.url = url
        self.lock = asyncio.Lock()
        self.line: PrimaryLine | None = None  # the latest, which may have broken
        self._patience = patience
        self._refusal, self._refused_at = "", 0.0  # of the last attempt to connect that failed

    @property
    def is_pooled(self) -> bool:
        """Whether something between here and PostgreSQL answers the login."""
        return bool(self.line and self.line.is_pooled)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Connection]:
        """Raises Unavailable."""
        asked_at = time.monotonic()
        async with self.lock:
            if self.line is None or not await self.line.is_alive():
                self.line = await self._connect(asked_at)
            try:
                with self.line.deadline():
                    yield self.line.connection
            except psycopg.Error as error:
                raise query_failed(error) from None

    async def options(self) -> dict[str, str]:
        """Its settings as libpq resolved them, with the host that it chose.

        A password from the password file is not among them, since that may change.
        """
        connection = self.line.connection if self.line else None
        if connection is None or connection.closed or not self.lock.locked():
            async with self.use() as connection:
                pass
        info = connection.info
        given = {o.keyword.decode(): o.val.decode() for o in connection.pgconn.info if o.val}
        chosen = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
        return given | chosen

    def cut(self) -> None:
        """Its next use connects anew."""
        if self.line:
            self.line.cut()

    async def close(self) -> None:
        self._refusal, self._refused_at = "The sidecar is shutting down.", float("inf")
        if self.lock.locked():
            self.cut()  # whoever is using it closes it, on finding that out
        elif self.line:
            await self.line.connection.close()

    async def _connect(self, asked_at: float) -> PrimaryLine:
        # Those who queued behind an attempt share its failure, and do not each wait as long again.
        if asked_at > self._refused_at:
            try:
                return await PrimaryLine.open(self.url, "the database", SETTINGS, self._patience)
            except Unavailable as error:
                self._refusal = str(error)
                self._refused_at = max(self._refused_at, time.monotonic())
        raise Unavailable(self._refusal)
