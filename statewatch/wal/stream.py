"""The replication connection, and its slot, which goes when the connection does."""

import asyncio
import secrets
from contextlib import suppress
from typing import Self

import psycopg
from psycopg import pq

from statewatch.core.errors import Unavailable
from statewatch.database.connections import Connection, connect_async
from statewatch.wal import pgoutput
from statewatch.wal.publication import PUBLICATION

SLOT_PREFIX = "statewatch_"
# What one `read` gives at most, so that the event loop soon gets its turn again.
_MOST_MESSAGES, _MOST_BYTES = 4000, 2 << 20
# The first six make values read as they do from `statewatch.capture`. By the timeouts a frozen
# sidecar loses its slot, before the stream begins and after.
_SETTINGS = """
    set search_path = pg_catalog, pg_temp; set extra_float_digits = 3; set datestyle = 'ISO, MDY';
    set intervalstyle = 'postgres'; set timezone = 'UTC'; set bytea_output = 'hex';
    set statement_timeout = 0; set lock_timeout = '5min';
    set idle_session_timeout = {patience}; set wal_sender_timeout = {patience}
"""
# While it waits for a transaction to end, PostgreSQL would not notice that the sidecar has gone.
_NOTICE_LEAVING = "set client_connection_check_interval = 1000"
# The function, because that setting has no effect on the replication command.
_CREATE_SLOT = "select from pg_create_logical_replication_slot('{slot}', 'pgoutput', true)"
_START = (
    "START_REPLICATION SLOT {slot} LOGICAL 0/0 "
    f"(proto_version '1', publication_names '{PUBLICATION}', messages 'true')"
)
# A connection that a failover left dangling must not wait for ever.
_KEEPALIVES = {"keepalives_idle": "10", "keepalives_interval": "5", "keepalives_count": "3"}


class Stream:
    """Its methods raise Unavailable."""

    def __init__(self, connection: Connection) -> None:
        self.slot = SLOT_PREFIX + secrets.token_hex(8)
        self.pid = connection.info.backend_pid
        self.has_more = False  # the last `read` left something
        self._confirmed = 0
        self._connection, self._wire = connection, connection.pgconn

    @classmethod
    async def connect(cls, url: str) -> Self:
        options = {"replication": "database", "target_session_attrs": "primary", **_KEEPALIVES}
        return cls(await connect_async(url, "the database for replication", **options))

    async def start(self, patience_seconds: float) -> None:
        """Waits for the transactions that have written to end. It sends those that commit later."""
        connection, wire = self._connection, self._wire
        try:
            await connection.execute(_SETTINGS.format(patience=int(patience_seconds * 1000) + 1))
            with suppress(psycopg.errors.InvalidParameterValue):  # not on every platform
                await connection.execute(_NOTICE_LEAVING)
            await connection.execute(_CREATE_SLOT.format(slot=self.slot))
            wire.send_query(_START.format(slot=self.slot).encode())
            wire.flush()
            while wire.is_busy():
                await self._readable()
                wire.consume_input()
        except psycopg.Error as error:
            raise _lost(error.diag.message_primary) from None
        result = wire.get_result()
        if not result or result.status != pq.ExecStatus.COPY_BOTH:
            raise _ended(result)

    async def read(self) -> list[bytes]:
        """Waits for at least one message."""
        try:
            # Twice, since TLS may hold back what the socket has already given up.
            while not (messages := self._arrived() or self._arrived()):
                await self._readable()
        except psycopg.Error:
            raise _lost(None) from None
        return messages

    def confirm(self, position: int) -> None:
        """Let PostgreSQL recycle the WAL up to here. Other sidecars go by it too: see `rivals`."""
        if position > self._confirmed:
            self._confirmed = position
            self.report(wants_answer=False)

    def report(self, *, wants_answer: bool) -> None:
        """Repeat what is confirmed. A failure shows in the next `read`."""
        with suppress(psycopg.Error):
            self._wire.put_copy_data(pgoutput.status(self._confirmed, wants_answer=wants_answer))
            self._wire.flush()

    async def close(self) -> None:
        await self._connection.close()

    def _arrived(self) -> list[bytes]:
        messages: list[bytes] = []
        size, wire = 0, self._wire
        while self._has_room(len(messages), size):
            length, data = wire.get_copy_data(1)
            if not length:
                wire.consume_input()
                length, data = wire.get_copy_data(1)
            if length < 0:
                raise _ended(None if wire.is_busy() else wire.get_result())
            if not length:
                break
            messages.append(bytes(data))
            size += length
        self.has_more = not self._has_room(len(messages), size)
        return messages

    @staticmethod
    def _has_room(count: int, size: int) -> bool:
        return count < _MOST_MESSAGES and size < _MOST_BYTES

    async def _readable(self) -> None:
        loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._wire.socket
        loop.add_reader(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(descriptor)


def _ended(result: pq.abc.PGresult | None) -> Unavailable:
    cause = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) if result else None
    return _lost(cause.decode(errors="replace") if cause else None)


def _lost(cause: str | None) -> Unavailable:
    return Unavailable(f"Cannot read the WAL: {cause or 'the connection was lost'}.")
