"""The life of an HTTP listener."""

import asyncio
import socket
import ssl
from pathlib import Path

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.server import ServerState

from statewatch.core.errors import BadInput
from statewatch.listening.connection import ClientBounds, HttpConnection

# Longer than common clients keep an idle connection, so that they close it first and never send
# a request into one that is closing.
KEEP_ALIVE_SECONDS = 620
LAST_ANSWERS_SECONDS = 2


class HttpServer:
    """Stands in for uvicorn's own Server, which takes the signals and wakes ten times a second."""

    def __init__(
        self,
        application: ASGIApp,
        sock: socket.socket,
        bounds: ClientBounds,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._socket, self._bounds, self._tls = sock, bounds, tls
        self._config = Config(
            application,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._state = ServerState()  # the open connections, and a task for each request
        self._listener: asyncio.Server | None = None

    async def start(self) -> None:
        self._config.load()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: HttpConnection(self._config, self._state, self._bounds),
            sock=self._socket,
            backlog=2048,
            ssl=self._tls,
            ssl_handshake_timeout=self._bounds.request_seconds if self._tls else None,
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


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """From the settings `http_tls_cert` and `http_tls_key`. None stands for plain HTTP."""
    if certificate is None:
        if key:
            raise BadInput("http_tls_key is set without http_tls_cert. Set both, or neither.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = f"http_tls_cert {certificate}" + (f" with http_tls_key {key}" if key else "")
        raise BadInput(
            f"Cannot use {files}: {error.strerror}. http_tls_cert takes a PEM certificate chain, "
            "and http_tls_key the unencrypted key that goes with it."
        ) from None
    return context
