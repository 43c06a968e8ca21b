"""The listener to which tool servers connect instead of PostgreSQL."""

import asyncio
import hmac
import secrets
import socket
from contextlib import suppress

from statewatch.core import sqlstates
from statewatch.core.errors import BadInput
from statewatch.gate import wire
from statewatch.gate.client import ClientEnd
from statewatch.gate.handshake import Handshake
from statewatch.gate.login import Doorkeeper, Startup
from statewatch.gate.services import Services
from statewatch.gate.session import Session
from statewatch.gate.tags import KEY_PARAMETER
from statewatch.gate.upstream import LoginFailed
from statewatch.gate.waits import Watchdog


class Gate:
    def __init__(self, services: Services, listener: socket.socket) -> None:
        self._services, self._listener = services, listener
        self._doorkeeper = Doorkeeper(services.settings)
        self._watchdog = Watchdog(services)
        self._sessions: dict[bytes, Session] = {}  # by cancel key
        self._logins: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Handshake(self._on_connect), sock=self._listener, backlog=512
        )

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for login in self._logins:
            login.cancel()
        # A commit under way is seen to its end.
        working = [s.task for s in self._sessions.values() if s.task and s.client.judging]
        if working:
            await asyncio.wait(working, timeout=self._services.settings.limits.judge_seconds)
        for session in list(self._sessions.values()):
            session.client.hang_up(sqlstates.ADMIN_SHUTDOWN, "the sidecar is shutting down")
            session.client.own.close()

    async def watch_waits(self) -> None:
        await self._watchdog.look(session.tx.backend for session in self._sessions.values())

    def _on_connect(self, client: Handshake) -> None:
        login = asyncio.create_task(self._log_in(client))
        self._logins.add(login)
        login.add_done_callback(self._logins.discard)

    async def _log_in(self, client: Handshake) -> None:
        seconds = self._services.settings.limits.login_seconds
        failure = None
        try:
            async with asyncio.timeout(seconds):
                admitted = await self._doorkeeper.admit(client)
            if isinstance(admitted, Startup):
                return await self._open_session(client, admitted)
            await self._cancel(admitted)
        except TimeoutError:
            failure = (
                sqlstates.QUERY_CANCELED,
                f"no login within {seconds:g} s (limits.login_seconds)",
            )
        except LoginFailed as error:
            failure = error.sqlstate, str(error)
        except wire.ProtocolError as error:
            failure = sqlstates.PROTOCOL_VIOLATION, str(error)
        except OSError:
            pass
        if failure:
            client.write(wire.report("FATAL", failure[0], f"statewatch: {failure[1]}"))
        return client.transport.close()

    async def _open_session(self, handshake: Handshake, startup: Startup) -> None:
        upstream, parameters = await self._services.upstream(), startup.parameters
        database, asked = upstream.options["dbname"], parameters.get(b"database")
        # libpq names the user when it is given no database.
        if asked and asked not in (database.encode(), parameters.get(b"user")):
            text = f'this gate leads to the database "{database}", and to no other'
            raise LoginFailed(text, sqlstates.INVALID_CATALOG_NAME)
        try:
            user = parameters.get(b"user", b"").decode(errors="replace")
            worker = self._services.runs.attribution.pools.log_in(user)
        except BadInput as error:
            raise LoginFailed(str(error), sqlstates.INVALID_AUTHORIZATION) from None
        backend, greeting = await self._services.connect(parameters)
        # The real process id, since notifications and pg_backend_pid() show it too.
        key = backend.pid.to_bytes(4) + secrets.token_bytes(32 if startup.minor_version >= 2 else 4)
        welcome = [wire.message(b"R", bytes(4)), greeting, KEY_PARAMETER, wire.message(b"K", key)]
        handshake.write(b"".join([*welcome, wire.ready(wire.IDLE)]))
        with suppress(OSError, AttributeError):
            connection = handshake.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        limit = self._services.settings.limits.sql_message_bytes
        client = ClientEnd(handshake.transport, backend, limit)
        session = Session(client, self._services, startup.settings, worker)
        self._sessions[key], session.on_end = session, lambda: self._sessions.pop(key, None)
        handshake.hand_over(client)
        if backend.closed:
            client.hang_up()

    async def _cancel(self, key: bytes) -> None:
        for known, session in self._sessions.items():
            # Once its rows are taken, a commit is seen through, as PostgreSQL does with its own.
            if hmac.compare_digest(known, key) and not session.client.judging:
                if session.tx.backend.pending:
                    await session.tx.backend.cancel()
                return
