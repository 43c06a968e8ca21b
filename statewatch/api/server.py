"""The HTTP listener's life."""

import asyncio
import socket

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn import Config
from uvicorn.server import ServerState

from statewatch.api.connection import HttpConnection
from statewatch.api.guard import Guard
from statewatch.api.routes import RunApi
from statewatch.config.settings import Settings
from statewatch.runs.service import Runs

# Longer than common clients keep an idle connection, so that they close it first and never send
# a request into one that is closing.
KEEP_ALIVE_SECONDS = 620
LAST_ANSWERS_SECONDS = 2


class HttpDoor:
    """Serves the run API, and hands `/mcp/...` to the relay with its path unchanged."""

    def __init__(self, runs: Runs, settings: Settings, mcp: ASGIApp, sock: socket.socket) -> None:
        self._api = RunApi(runs, settings.limits.api_body_bytes).application()
        self._mcp = mcp
        self._socket = sock
        self._request_seconds = settings.limits.login_seconds
        self._config = Config(
            Guard(self._dispatch, settings),
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._state = ServerState()
        self._listener: asyncio.Server | None = None

    async def start(self) -> None:
        # uvicorn's own Server would take over the signals and wake ten times a second.
        self._config.load()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: HttpConnection(self._config, self._state, self._request_seconds),
            sock=self._socket,
            backlog=2048,
        )

    async def close(self) -> None:
        """Stop listening, let the answers that are under way leave, then cut the rest off."""
        if self._listener:
            self._listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()
        await self._wait_for_requests()
        for connection in list(self._state.connections):
            connection.transport.abort()
        await self._wait_for_requests()

    async def _wait_for_requests(self) -> None:
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=LAST_ANSWERS_SECONDS)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        application = self._mcp if scope["path"].startswith("/mcp/") else self._api
        await application(scope, receive, send)
