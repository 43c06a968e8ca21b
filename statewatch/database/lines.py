"""A sidecar's connection to the primary, on which every wait has a deadline."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple, Self

import psycopg
from psycopg.pq import TransactionStatus

from statewatch.core.errors import Unavailable
from statewatch.database import silence
from statewatch.database.connections import (
    Connection,
    connect_async,
    connection_options,
    query_failed,
)

_SETUP_SECONDS = 10
# Should this process freeze in a transaction, or in the middle of a result, PostgreSQL hangs up.
_GREETING = """
    select pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(),
        pg_catalog.set_config('idle_in_transaction_session_timeout', %(ms)s, false),
        pg_catalog.set_config('tcp_user_timeout', %(ms)s, false)
"""


class Patience(NamedTuple):
    answer_seconds: float  # for a server that is at work, and sends nothing
    lease_seconds: float = 30  # for PostgreSQL to wait for this process

    @property
    def quiet_seconds(self) -> float:
        return silence.quiet_seconds(self.lease_seconds)


class PrimaryLine:
    def __init__(self, url: str, connection: Connection, pid: int, patience: Patience) -> None:
        self.connection = connection
        self.process = silence.Process(pid, time.monotonic())
        self.is_pooled = pid != connection.info.backend_pid  # a pooler's greeting makes one up
        self.went_silent = False
        self._url, self._patience = url, patience
        self._watching: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, url: str, what: str, settings: str, patience: Patience) -> Self:
        """`settings` are SET statements. Raises BadInput or Unavailable."""
        given = connection_options(url, what)
        several = "," in str(given.get("host", "")) + str(given.get("hostaddr", ""))
        choice = {"target_session_attrs": "primary"} if several else {}
        connection = await connect_async(url, what, **choice)
        try:
            with _cut_after(_SETUP_SECONDS, connection):
                await connection.execute(settings)
                limit = {"ms": str(int(patience.lease_seconds * 800) + 1)}
                [(pid, is_standby, *_)] = await (
                    await connection.execute(_GREETING, limit)
                ).fetchall()
            if is_standby:  # to stay would be to stay for good, wherever the address goes next
                raise Unavailable(f"{what.capitalize()} is a standby. Give the primary's URL.")
        except BaseException as error:
            await connection.close()
            if isinstance(error, psycopg.Error):
                raise query_failed(error) from None
            raise
        return cls(url, connection, pid, patience)

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """Inside it, a statement that will get no answer fails as if the connection broke."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._patience.quiet_seconds / 2, self._begin_watching)
        try:
            yield
        finally:
            timer.cancel()
            if self._watching:
                self._watching.cancel()
                self._watching = None

    def cut(self) -> None:
        silence.cut(self.connection)

    async def is_alive(self) -> bool:
        """Without a round trip: a server that went away has said so, or closed the socket."""
        try:
            for _ in range(2):
                self.connection.pgconn.consume_input()
        except psycopg.OperationalError:
            await self.connection.close()
        return not self.connection.closed

    def _begin_watching(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        half = self._patience.quiet_seconds / 2
        carried, since = self._traffic(), time.monotonic() - half
        while True:
            await asyncio.sleep(half)
            if carried is None or carried != self._traffic():
                carried, since = self._traffic(), time.monotonic()
                continue
            waited = time.monotonic() - since
            if waited >= self._patience.answer_seconds:
                return self.cut()
            if waited >= 2 * half and await self._is_silent(carried):
                self.went_silent = True
                return self.cut()

    def _traffic(self) -> bytes | None:
        """None while no answer is due."""
        if self.connection.pgconn.transaction_status != TransactionStatus.ACTIVE:
            return None
        return silence.traffic(self.connection.fileno())

    async def _is_silent(self, carried: bytes) -> bool:
        seconds = 2 * self._patience.quiet_seconds
        options = connection_options(self._url)
        options["connect_timeout"] = int(seconds)
        try:
            other = await psycopg.AsyncConnection.connect(autocommit=True, **options)
        except psycopg.Error as error:  # a refusal is an answer, and says nothing of this line
            timed_out = isinstance(error, psycopg.errors.ConnectionTimeout)
            return timed_out and carried == self._traffic()
        try:
            with suppress(psycopg.Error), _cut_after(seconds, other):
                await other.execute("set role none; set search_path = pg_catalog, pg_temp")
                is_working = any((await silence.working(other, [self.process])).values())
                if not is_working and carried == self._traffic():
                    await silence.terminate(other, [self.process])
                    return True
            return False
        finally:
            await other.close()


@asynccontextmanager
async def brief_connection(url: str, what: str) -> AsyncIterator[Connection]:
    """With nothing set on it, for a few checks. Raises Unavailable."""
    async with await connect_async(url, what) as connection:
        line = PrimaryLine(url, connection, connection.info.backend_pid, Patience(_SETUP_SECONDS))
        try:
            with line.deadline():
                yield connection
        except psycopg.Error as error:
            raise query_failed(error) from None


@contextmanager
def _cut_after(seconds: float, connection: Connection) -> Iterator[None]:
    timer = asyncio.get_running_loop().call_later(seconds, silence.cut, connection)
    try:
        yield
    finally:
        timer.cancel()
