"""The MCP endpoints, /mcp/NAME, as a plain ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from statewatch.config.servers import RESOURCE_METADATA_PATH
from statewatch.config.settings import Settings
from statewatch.mcp.exchange import Exchange
from statewatch.mcp.messages import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    ClientMessage,
    Malformed,
    Reply,
    encode,
    find_id,
    header_text,
    read_from_client,
    too_large,
)
from statewatch.mcp.oauth import ProtectedResource, origin_of
from statewatch.mcp.peers import ServerFailed
from statewatch.mcp.remote import RemoteServer
from statewatch.mcp.responder import Responder, Resumable, Resumptions, Send
from statewatch.mcp.route import Route
from statewatch.runs.service import Runs

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]


class Relay:
    def __init__(self, runs: Runs, settings: Settings, gate_url: str | None) -> None:
        self._runs, self._gate_url = runs, gate_url
        self.settings = settings
        self.routes: dict[str, Route] = {}
        self._protected: dict[str, ProtectedResource] = {}  # any HTTP server may be, by name
        self._resumptions = Resumptions()
        self._streams: set[asyncio.Future[Any]] = set()  # the GETs that are open

    async def start(self) -> None:
        """Starts the stdio servers, and waits for no server to be ready."""
        try:
            for name in self.settings.mcp:
                route = Route(name, self._runs, self.settings, self._gate_url)
                await route.workers.first.start()
                self.routes[name] = route
                if isinstance(route.workers.first, RemoteServer):
                    self._protected[name] = ProtectedResource(name, route.workers.first)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*(route.close() for route in self.routes.values()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = _headers(scope)
        origin = origin_of(scope["scheme"], headers)
        if scope["path"].startswith(RESOURCE_METADATA_PATH):
            await Responder(send).answer(await self._resource_metadata(scope["path"], origin))
            return
        name = scope["path"].removeprefix("/mcp/").removesuffix("/")
        if origin and name in self._protected:
            send = _redirecting_challenges(send, self._protected[name], origin)
        try:
            if (route := self.routes.get(name)) is None:
                known = ", ".join(self.routes) or "none; add one with --mcp NAME=URL"
                raise Malformed(INVALID_REQUEST, f"no such tool server (known: {known})", None, 404)
            request = ClientMessage({}, None, headers, scope["query_string"].decode("latin-1"))
            if scope["method"] != "POST":
                await self._without_message(name, scope["method"], request, receive, send)
                return
            request.raw = await _body(receive, self.settings.limits.mcp_message_bytes)
            if request.raw is None:
                return
            request.message = read_from_client(request.raw)
            _check_routing_headers(request)
        except Malformed as error:
            await Responder(send).answer(error.reply)
            return

        if not request.expects_answer:
            await Responder(send).answer(await route.tell(request))
        elif request.is_modern:
            await _cancel_on_disconnect(route, route.exchange(request, Responder(send)), receive)
        else:  # here a disconnect is no cancellation
            client = Resumable(send, (name, request.session), self._resumptions)
            await route.relay(route.exchange(request, client))

    async def _resource_metadata(self, path: str, origin: str | None) -> Reply:
        """At the root, that of the one server which has any. The asker may have no token."""
        about = path.removeprefix(RESOURCE_METADATA_PATH).removesuffix("/")
        meant = [one for name, one in self._protected.items() if about in ("", f"/mcp/{name}")]
        answers = await asyncio.gather(
            *(one.metadata(origin) for one in meant if origin), return_exceptions=True
        )
        found = [answer for answer in answers if isinstance(answer, dict)]
        if len(found) == 1:
            headers = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
            return Reply(encode(found[0]), None, 200, headers)
        if about and any(isinstance(answer, BaseException) for answer in answers):
            text = "statewatch: the tool server's OAuth metadata cannot be fetched"
            return Reply.error(None, INTERNAL_ERROR, text, 502)
        return Reply.error(None, INVALID_REQUEST, "statewatch: no OAuth metadata is here", 404)

    async def _without_message(
        self, name: str, verb: str, request: ClientMessage, receive: Receive, send: Send
    ) -> None:
        client = Responder(send)
        last_id = request.headers.get("last-event-id", "").encode(errors="surrogateescape")
        resumed = self._resumptions.streams.get(((name, request.session), last_id))
        work: asyncio.Future[Reply | None] = asyncio.ensure_future(
            resumed.replay(last_id, client)
            if resumed and verb == "GET"
            else self.routes[name].other(verb, request, client)
        )
        gone = asyncio.create_task(_disconnect(receive, work.cancel))
        self._streams.add(work)
        try:
            await asyncio.wait([work])
            await client.answer(None if work.cancelled() else work.result())
        except ServerFailed as failure:
            await client.answer(Reply.error(None, INTERNAL_ERROR, f"statewatch: {failure}", 502))
        finally:
            self._streams.discard(work)
            work.cancel()
            gone.cancel()


def _redirecting_challenges(send: Send, resource: ProtectedResource, origin: str) -> Send:
    async def redirecting(part: MutableMapping[str, Any]) -> None:
        if part.get("status") in (401, 403):
            part["headers"] = resource.redirect_challenges(part["headers"], origin)
        await send(part)

    return redirecting


def _headers(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="surrogateescape")
        joint = "; " if name == "cookie" else ", "
        headers[name] = headers[name] + joint + value if name in headers else value
    return headers


async def _body(receive: Receive, limit: int) -> bytes | None:
    """None if the client left before it had sent it all."""
    body = bytearray()
    while (part := await receive())["type"] == "http.request":
        body += part.get("body", b"")
        if len(body) > limit:
            id = find_id(bytes(body[:1024]), b"")
            raise Malformed(INVALID_REQUEST, too_large("the message", limit), id, 413)
        if not part.get("more_body"):
            return bytes(body)
    return None


def _check_routing_headers(request: ClientMessage) -> None:
    """The rules go by the body, so nothing behind the relay may be led elsewhere by a header."""
    method, name = request.headers.get("mcp-method"), request.headers.get("mcp-name")
    if method is not None and method != request.method:
        raise Malformed(HEADER_MISMATCH, "Mcp-Method differs from the body's method", request.id)
    if request.method == "tools/call" and name and header_text(name) != request.params["name"]:
        raise Malformed(HEADER_MISMATCH, "Mcp-Name differs from the body's tool name", request.id)


async def _cancel_on_disconnect(route: Route, exchange: Exchange, receive: Receive) -> None:
    def cancel() -> None:
        if isinstance(exchange.client, Responder) and not exchange.client.finished:
            exchange.cancel()

    gone = asyncio.create_task(_disconnect(receive, cancel))
    try:
        await route.relay(exchange)
    finally:
        gone.cancel()


async def _disconnect(receive: Receive, then: Callable[[], object]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    then()
