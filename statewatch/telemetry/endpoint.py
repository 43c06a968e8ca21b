"""The listener for /metrics, /healthz and /readyz.

It has no password and often faces the pod network, so it shares no route with the run API. Each
connection gets one answer and a deadline.
"""

import socket
from collections.abc import Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from statewatch.listening.connection import ClientBounds
from statewatch.listening.server import HttpServer
from statewatch.telemetry.metrics import Metrics

MOST_CONNECTIONS = 128
_HEAD_BYTES = 16 << 10


class MetricsEndpoint(HttpServer):
    """`ready` returns None, or the reason why not. A connection lasts at most `seconds`."""

    def __init__(
        self,
        metrics: Metrics,
        ready: Callable[[], str | None],
        sock: socket.socket,
        seconds: float = 10,
    ) -> None:
        self._metrics, self._ready = metrics, ready
        bounds = ClientBounds(
            head_bytes=_HEAD_BYTES, connection_seconds=seconds, connections=MOST_CONNECTIONS
        )
        super().__init__(self._serve, sock, bounds)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            # Closing with input unread would reset the connection and lose the answer.
            async for _ in request.stream():
                pass
            response = self._answer(request)
            response.headers.update({"Allow": "GET, HEAD", "Connection": "close"})
            await response(scope, receive, send)

    def _answer(self, request: Request) -> Response:
        path = request.scope["path"]
        if path not in ("/metrics", "/healthz", "/readyz"):
            return _text(404, "this port serves /metrics, /healthz and /readyz")
        if request.method not in ("GET", "HEAD"):
            return _text(405, "use GET")
        if path == "/metrics":
            return self._exposition(",".join(request.headers.getlist("accept")))
        reason = self._ready() if path == "/readyz" else None
        return _text(200, "ok") if reason is None else _text(503, reason)

    def _exposition(self, accept: str) -> Response:
        try:
            body, content_type = self._metrics.render(accept)
        except ValueError:  # a media type's version that cannot be compared
            body, content_type = self._metrics.render()
        return Response(body, headers={"Content-Type": content_type})


def _text(status: int, text: str) -> Response:
    return PlainTextResponse(f"{text}\n", status)
