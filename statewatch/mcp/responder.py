"""The HTTP response to one MCP request, and its resumption after a broken connection."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from statewatch.mcp.framing import StreamEvent
from statewatch.mcp.messages import Headers, Reply
from statewatch.mcp.peers import Recipient

Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_JSON = [(b"content-type", b"application/json")]
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_REMEMBERED = 256  # finished streams whose answer was not the server's


class Responder(Recipient):
    """Plain JSON, unless the server streams or has something to say before its answer."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._streaming = False
        self.finished = False

    async def begin(self, headers: Headers | None = None) -> None:
        if not self._streaming and not self.finished:
            self._streaming = True
            await self._start(200, headers or _STREAM)

    async def event(self, event: StreamEvent) -> None:
        await self.begin()
        if not self.finished:
            await self._write(event.raw, more=True)

    async def answer(self, reply: Reply | None) -> None:
        if self.finished:
            return
        if reply is None:
            await self.begin()
        self.finished = True
        if reply is None:
            await self._write(b"")
        elif self._streaming:
            await self._write(StreamEvent.of(reply.body, reply.event_id).raw)
        else:
            headers = reply.headers if reply.headers is not None else _JSON if reply.body else []
            length = [] if reply.status == 204 else [(b"content-length", b"%d" % len(reply.body))]
            await self._start(reply.status, headers + length)
            await self._write(reply.body)

    async def _start(self, status: int, headers: Headers) -> None:
        with contextlib.suppress(OSError):  # the client has gone
            await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, body: bytes, more: bool = False) -> None:
        with contextlib.suppress(OSError):
            await self._send({"type": "http.response.body", "body": body, "more_body": more})


class Resumptions:
    """The streams that a client must resume here and not at the server.

    The server would replay its own answer: a success, say, although the commit was blocked.
    """

    def __init__(self) -> None:
        self.streams: dict[tuple[object, bytes], Resumable] = {}  # by session and event id
        self._remembered: deque[Resumable] = deque()

    def retire(self, stream: "Resumable", remember: bool) -> None:
        if remember:
            self._remembered.append(stream)
            if len(self._remembered) <= _REMEMBERED:
                return
            stream = self._remembered.popleft()
        for event in stream.events:
            if event.id and self.streams.get((stream.session, event.id)) is stream:
                del self.streams[stream.session, event.id]


class Resumable(Responder):
    def __init__(self, send: Send, session: object, resumptions: Resumptions) -> None:
        super().__init__(send)
        self.session, self._resumptions = session, resumptions
        self.events: list[StreamEvent] = []  # from the first one that has an id
        self._grown = asyncio.Event()

    async def event(self, event: StreamEvent) -> None:
        if not self.finished and (event.id or (self.events and event.data)):
            if event.id:
                self._resumptions.streams[self.session, event.id] = self
            self.events.append(event)
            self._grown.set()
        await super().event(event)

    async def answer(self, reply: Reply | None) -> None:
        if self.events and not self.finished:
            if reply:
                self.events.append(StreamEvent.of(reply.body, reply.event_id))
            self._resumptions.retire(self, remember=reply is not None and reply.ours)
            self._grown.set()
        await super().answer(reply)

    async def replay(self, last_id: bytes, client: Recipient) -> None:
        sent = 1 + max(at for at, event in enumerate(self.events) if event.id == last_id)
        await client.begin()
        while sent < len(self.events) or not self.finished:
            if sent < len(self.events):
                await client.event(self.events[sent])
                sent += 1
            else:
                self._grown.clear()
                await self._grown.wait()
