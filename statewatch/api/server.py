"""The listener for MCP and the run API."""

import socket
import ssl

from starlette.types import ASGIApp, Receive, Scope, Send

from statewatch.api.guard import Guard, asks_how_to_log_in
from statewatch.api.routes import RunApi
from statewatch.config.settings import Settings
from statewatch.listening.connection import ClientBounds
from statewatch.listening.server import HttpServer
from statewatch.review.reviewer import Reviewer
from statewatch.runs.service import Runs


class HttpDoor(HttpServer):
    """Serves the run API, and hands `/mcp/...` to the relay with its path unchanged."""

    def __init__(
        self,
        runs: Runs,
        reviewer: Reviewer,
        settings: Settings,
        mcp: ASGIApp,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._api = RunApi(runs, reviewer, settings.limits.api_body_bytes).application()
        self._mcp = mcp
        bounds = ClientBounds(request_seconds=settings.limits.login_seconds)
        super().__init__(Guard(self._dispatch, settings), sock, bounds, tls)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        application = (
            self._mcp
            if scope["path"].startswith("/mcp/") or asks_how_to_log_in(scope)
            else self._api
        )
        await application(scope, receive, send)
