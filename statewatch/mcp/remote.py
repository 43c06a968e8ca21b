"""A tool server that is reached over Streamable HTTP."""

import asyncio
import base64
import contextlib
from collections.abc import Callable, Mapping
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import structlog

from statewatch.mcp.framing import Events, EventTooLarge, StreamEvent
from statewatch.mcp.messages import (
    ClientMessage,
    Headers,
    Reply,
    is_answer,
    read_from_server,
    too_large,
)
from statewatch.mcp.peers import Recipient, ServerFailed
from statewatch.mcp.pool import Pool, Response, Unreachable

log = structlog.get_logger()

_RESUME_SECONDS = 0.1  # before resuming a stream, unless the server asks for another pause
_ONE_HOP = {
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_NOT_SENT = _ONE_HOP | {"content-encoding", "expect", "host", "origin", "statewatch-token"}
_NOT_RETURNED = {name.encode() for name in _ONE_HOP | {"date", "server"}}
_URL_SAFE = "/?%:@!$&'()*+,;=[]"


class RemoteServer:
    def __init__(self, name: str, url: str, limit: int, session_prefix: str = "") -> None:
        """Clients see the ids of a replica's sessions with its prefix, which leads them back."""
        self._name, self._limit, self._session_prefix = name, limit, session_prefix
        self.on_unreachable: Callable[[], None] = lambda: None
        self._url = urlsplit(url)
        self._pool = Pool(self._url)
        self.path = self._url.path
        self._target = _target(self._url.path, self._url.query)
        self._login: dict[str, str] = {}  # for callers that bring none
        if self._url.username:
            login = unquote_to_bytes(f"{self._url.username}:{self._url.password or ''}")
            self._login["authorization"] = f"Basic {base64.b64encode(login).decode()}"

    async def start(self) -> None:
        return

    async def close(self) -> None:
        self._pool.close()

    async def settled(self) -> None:
        return

    async def ask(self, request: ClientMessage, client: Recipient) -> Reply:
        response = await self._send("POST", request, request.headers, request.body)
        if not _is_stream(response):
            return await self._read(response)
        last_id, pause = None, _RESUME_SECONDS

        async def pass_on(event: StreamEvent) -> None:
            nonlocal last_id, pause
            last_id, pause = event.id or last_id, event.retry_seconds or pause
            await client.event(event)

        # The relay resumes a broken stream itself: it has to see the answer, client or no client.
        while True:
            events, reply = Events(self._limit), None
            try:
                await client.begin(self._returned(response))
                while chunk := await response.read():
                    for event in events.feed(chunk):
                        message = read_from_server(event.data)
                        if message and is_answer(message):
                            reply = Reply(event.data, message, event_id=event.id)
                            return reply
                        await pass_on(event)
            except EventTooLarge:
                raise self._too_large(working=True) from None
            except OSError:
                pass
            finally:
                response.release(nearly_over=reply is not None)
            if last_id is None or request.is_modern:
                raise self._failed("closed the stream before it answered")
            await asyncio.sleep(pause)
            response = await self._resume(request, last_id)

    async def tell(self, request: ClientMessage) -> Reply:
        return await self._read(await self._send("POST", request, request.headers, request.body))

    async def cancel(self, request: ClientMessage, notice: ClientMessage) -> bool:
        if request.is_modern:
            return False
        with contextlib.suppress(ServerFailed):  # the answer may come all the same
            await self.tell(notice)
        return True

    def exit_of(self, request: ClientMessage) -> asyncio.Future[int]:
        """Never: even a refused connection may be a proxy's, or a server's that is draining."""
        return asyncio.get_running_loop().create_future()

    async def other(self, verb: str, request: ClientMessage, client: Recipient) -> Reply | None:
        if verb not in ("GET", "DELETE", "OPTIONS"):
            return Reply(b"", None, 405, [(b"allow", b"GET, POST, DELETE")])
        response = await self._send(verb, request, request.headers, None)
        if not _is_stream(response):
            return await self._read(response)
        events = Events(self._limit)
        try:
            await client.begin(self._returned(response))
            while chunk := await response.read():
                for event in events.feed(chunk):
                    await client.event(event)
        except EventTooLarge:
            log.warning(str(self._too_large()), server=self._name)
        except OSError:
            pass  # the client sees the stream end, as it would without the relay
        finally:
            response.release()
        return None

    async def get(self, path: str) -> Reply:
        """A public document at the server's address. No credentials go with the request."""
        headers = {"accept": "application/json", "accept-encoding": "identity"}
        try:
            response = await self._pool.request("GET", _target(path, ""), headers, None)
        except OSError:
            raise self._failed("cannot be reached", reached=False) from None
        if _is_stream(response):
            response.release()
            return Reply(b"", None, 404)
        return await self._read(response)

    async def _resume(self, request: ClientMessage, last_id: bytes) -> Response:
        headers = {**request.headers, "last-event-id": last_id.decode(errors="surrogateescape")}
        try:
            response = await self._send("GET", request, headers, None)
            if _is_stream(response):
                return response
            response.release()
        except ServerFailed:
            pass
        raise self._failed("closed the stream before it answered, and did not resume it")

    async def _send(
        self, verb: str, request: ClientMessage, given: Mapping[str, str], body: bytes | None
    ) -> Response:
        headers = self._login | {name: given[name] for name in given if name not in _NOT_SENT}
        headers["accept-encoding"] = "identity"
        if "content-type" in headers:  # with another charset the server would read other text
            headers["content-type"] = headers["content-type"].partition(";")[0]
        if request.session:
            headers["mcp-session-id"] = request.session.removeprefix(self._session_prefix)
        target = self._target
        if request.query:
            target += ("&" if "?" in target else "?") + quote(request.query, _URL_SAFE, "latin-1")
        for _ in range(3):
            try:
                response = await self._pool.request(verb, target, headers, body)
            except Unreachable as error:
                log.warning("tool server unreachable", server=self._name, cause=str(error))
                self.on_unreachable()
                raise self._failed("cannot be reached", reached=False) from None
            except OSError:
                raise self._failed("closed the connection before it answered") from None
            if response.header(b"content-encoding").lower() not in (b"", b"identity"):
                response.release()
                cause = f"the tool server {self._name} compressed its answer although asked not to"
                raise ServerFailed(cause, "other", working=_is_stream(response))
            if response.status not in (301, 302, 303, 307, 308):
                return response
            # Passed on, a redirect would lead the client around the relay.
            status, moved = response.status, self._own_target(target, response.header(b"location"))
            response.release()
            if status < 307 or moved is None:
                break
            target = moved
        cause = f"the tool server {self._name} redirects elsewhere; correct its `url`"
        raise ServerFailed(cause, "other")

    def _own_target(self, base: str, location: bytes) -> str | None:
        """None if the location is on another server."""
        try:
            moved = urlsplit(urljoin(base, location.decode()))
        except ValueError:
            return None
        own = (self._url.scheme, self._url.netloc.rpartition("@")[2])
        return _target(moved.path, moved.query) if moved[:2] in (own, ("", "")) else None

    async def _read(self, response: Response) -> Reply:
        status, headers, body = response.status, self._returned(response), bytearray()
        try:
            while chunk := await response.read():
                body += chunk
                if len(body) > self._limit:
                    raise self._too_large()
        except OSError:
            raise self._failed("closed the connection before it answered") from None
        finally:
            response.release()
        raw = bytes(body)
        message = read_from_server(raw)
        return Reply(raw, message if message and is_answer(message) else None, status, headers)

    def _returned(self, response: Response) -> Headers:
        prefix = self._session_prefix.encode()
        return [
            (name, prefix + value if name == b"mcp-session-id" else value)
            for name, value in response.headers
            if name not in _NOT_RETURNED
        ]

    def _failed(self, what: str, *, reached: bool = True) -> ServerFailed:
        """A broken connection does not stop the work that was asked for over it."""
        cause = f"the tool server {self._name} {what}"
        return ServerFailed(cause, reached=reached, working=reached)

    def _too_large(self, *, working: bool = False) -> ServerFailed:
        cause = too_large("the tool server's message", self._limit)
        return ServerFailed(cause, "other", working=working)


def _target(path: str, query: str) -> str:
    return quote((path or "/") + (f"?{query}" if query else ""), _URL_SAFE)


def _is_stream(response: Response) -> bool:
    kind = response.header(b"content-type").lower()
    return response.status == 200 and kind.startswith(b"text/event-stream")
