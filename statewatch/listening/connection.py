"""uvicorn's HTTP connection, with bounds on how slowly and how much a client may send."""

import asyncio
import time
from dataclasses import dataclass
from http import HTTPStatus

import httptools
from starlette.responses import JSONResponse
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState


@dataclass(frozen=True)
class ClientBounds:
    """What clients may cost a listener. None is no bound."""

    head_bytes: int = 64 << 10  # of a request's line and headers
    request_seconds: float | None = None  # for a request to arrive whole, and for a TLS handshake
    connection_seconds: float | None = None  # after which it is cut off, whatever it is doing
    connections: int | None = None  # open at once


class HttpConnection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, bounds: ClientBounds) -> None:
        super().__init__(config, state, {})
        self._bounds = bounds
        self.opened_at = time.monotonic()
        self._end_of_life: asyncio.TimerHandle | None = None
        self._cutoff: asyncio.TimerHandle | None = None  # runs while a request is arriving
        self._in_head = False  # a request has begun, and its headers have not ended
        self._in_body = False  # they have, and its body has not
        self._head_bytes = 0  # of the unfinished head

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()
        if seconds := self._bounds.connection_seconds:
            self._end_of_life = self.loop.call_later(seconds, transport.abort)
        if self._bounds.connections and len(self.connections) > self._bounds.connections:
            self._drop_the_oldest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        if self._end_of_life:
            self._end_of_life.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            hint = "" if self.scheme == "https" else " The listener has no TLS."
            self._refuse(400, "bad_request", f"This is not HTTP/1.1.{hint}")
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        else:
            self._head_bytes = self._head_bytes + len(data) if self._in_head else 0
            if self._head_bytes > (most := self._bounds.head_bytes):
                self._refuse(431, "limit_exceeded", f"The headers are over {most} bytes.")
            elif self._in_head or self._in_body:
                self._start_clock()
            elif self.cycle and self.cycle.response_complete:
                self.on_response_complete()  # the tail of a refused body: be idle again

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._in_head, self._in_body = False, True

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._in_body = False
            self._stop_clock()
            super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        """The idle timer runs from the last answer, so another request may have begun since."""
        answering = self.cycle and not self.cycle.response_complete
        if not (self._in_head or self._in_body or answering):
            super().timeout_keep_alive_handler()

    def _drop_the_oldest(self) -> None:
        """Not the newest: silent clients must not lock out a probe."""
        ours = [each for each in self.connections if isinstance(each, HttpConnection)]
        oldest = min(ours, key=lambda connection: connection.opened_at)
        self.connections.discard(oldest)
        oldest.transport.abort()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without its offer, or httptools would drop its body.

        Java's HTTP client and `curl --http2` offer h2c on an ordinary POST.
        """
        method, headers = self.parser.get_method(), self.headers
        if method == b"CONNECT":
            self._refuse(405, "method_not_allowed", "This listener is no proxy.")
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % header for header in headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _start_clock(self) -> None:
        if self._cutoff is None and self._bounds.request_seconds:
            self._cutoff = self.loop.call_later(self._bounds.request_seconds, self._time_is_up)

    def _stop_clock(self) -> None:
        if self._cutoff:
            self._cutoff.cancel()
            self._cutoff = None

    def _time_is_up(self) -> None:
        self._cutoff = None
        if self.flow.read_paused:  # we are the slow side
            self._start_clock()
            return
        seconds = self._bounds.request_seconds
        message = f"No whole request came in {seconds:g} s (limits.login_seconds)."
        self._refuse(408, "limit_exceeded", message)

    def _refuse(self, status: int, code: str, message: str) -> None:
        cycle = self.cycle
        answered = (
            cycle and cycle.response_started and (self._in_body or not cycle.response_complete)
        )
        if not answered and not self.transport.is_closing():
            error = {"error": {"code": code, "message": message}}
            response = JSONResponse(error, status, {"Connection": "close"})
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [b"%s: %s" % header for header in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()
