"""A tool server that the sidecar starts, and starts again when it has died.

All sessions share one process, so its state outlives them and a new session costs no start. A
server that speaks both protocol eras keeps to the one it hears first, so it may get two. A
pool has one of these for each worker, and they share their clients.
"""

import asyncio
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from functools import partial

import structlog

from statewatch.config.settings import Limits
from statewatch.core.errors import BadInput
from statewatch.mcp.channel import BACKLOG, Channel, McpSession
from statewatch.mcp.framing import StreamEvent
from statewatch.mcp.messages import (
    CANCELLED,
    INVALID_REQUEST,
    RESERVED_META,
    UNSUPPORTED_VERSION,
    ClientMessage,
    Message,
    Reply,
    member,
    own_id,
)
from statewatch.mcp.peers import NOBODY, Recipient, ServerFailed
from statewatch.mcp.process import Program
from statewatch.runs.turns import Worker

log = structlog.get_logger()

_SESSIONS = 10_000  # the least recently used one then gets a 404, and its client starts anew
_INITIALIZED = "notifications/initialized"
_KEEP_ALIVE = StreamEvent(b": keep-alive\n\n")
_KEEP_ALIVE_SECONDS = 15


@dataclass
class Clients:
    """What a server's processes have in common, and what outlives them."""

    sessions: OrderedDict[str, McpSession] = field(default_factory=OrderedDict)
    sole: McpSession | None = None  # under `wrap`
    greeting: ClientMessage | None = None  # the `initialize` that a new process is given
    welcomes: dict[str, Message] = field(default_factory=dict)  # its result, by version asked for
    welcoming: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while those two change

    def all(self) -> list[McpSession]:
        return [self.sole] if self.sole else list(self.sessions.values())


class LocalServer:
    def __init__(
        self, program: Program, limits: Limits, clients: Clients, worker: Worker | None
    ) -> None:
        """`worker` is its place in a pool, if it is in one."""
        self._program, self._limits, self._clients, self._worker = program, limits, clients, worker
        self._channels: dict[bool | None, Channel] = {}  # by `is_modern`; None is still unused
        self._changing = asyncio.Lock()  # held while a process is started or greeted
        self._one_era = False
        self._sessions = clients.sessions
        self._closed = False
        self.never_came_up: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._came_up = False

    async def start(self) -> None:
        try:
            self._channels[None] = await self._spawn()
        except ServerFailed as failure:
            raise BadInput(f"{failure}; correct its command") from None

    def dedicate(self, session: McpSession) -> None:
        """Serve this one client alone, which then hears everything."""
        self._clients.sole = session
        if self._worker is None:  # several processes would use the same ids
            self._one_era = True
            for channel in self._channels.values():
                channel.sole = session

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(channel.process.stop() for channel in self._channels.values()))

    async def settled(self) -> None:
        for channel in list(self._channels.values()):
            await channel.settled.wait()

    async def ask(self, request: ClientMessage, client: Recipient) -> Reply:
        if request.method == "initialize":
            return await self._initialize(request)
        session = self._session(request)
        if session is None and client is not NOBODY:  # a task or a probe may outlast its session
            return _unknown_session(request)
        async with self._changing:
            channel = await self._channel(request)
        reply = await channel.ask(request, session, client)
        if request.method == "server/discover" and _knows_no_discovery(request, reply):
            await self._keep_one_era()
        return reply

    async def tell(self, request: ClientMessage) -> Reply:
        if (session := self._session(request)) is None:
            return _unknown_session(request)
        # The relay ends the handshake itself, and `cancel` translates the ids that it knows.
        if request.method not in (_INITIALIZED, CANCELLED):
            if request.method is not None:  # an answer may be what a greeting waits for
                async with self._changing:
                    pass
            if channel := self._channels.get(request.is_modern and not self._one_era):
                channel.tell(request.message, session)
        return Reply(b"", None, 202)

    async def cancel(self, request: ClientMessage, notice: ClientMessage) -> bool:
        if not any(channel.cancel(request, notice) for channel in self._channels.values()):
            raise ServerFailed("it was withdrawn before it was sent", reached=False)
        return True

    def exit_of(self, request: ClientMessage) -> asyncio.Future[int]:
        channel = self._channels.get(request.is_modern and not self._one_era)
        return channel.process.ended if channel else asyncio.get_running_loop().create_future()

    async def other(self, verb: str, request: ClientMessage, client: Recipient) -> Reply | None:
        if verb not in ("GET", "DELETE") or request.session is None:
            return Reply(b"", None, 405, [(b"allow", b"POST")])
        if (session := self._session(request)) is None:
            return _unknown_session(request)
        if verb == "DELETE":
            del self._sessions[request.session]
            _hang_up(session)
            return Reply(b"", None, 200)
        await _stream(session, client)
        return None

    def _session(self, request: ClientMessage) -> McpSession | None:
        if request.session is None or request.is_modern:
            return self._clients.sole or McpSession()
        if request.session in self._sessions:
            self._sessions.move_to_end(request.session)
        return self._sessions.get(request.session)

    async def _initialize(self, request: ClientMessage) -> Reply:
        """The server is greeted again only by a client that brings something new."""
        offered = member(request.params, "capabilities")
        version = str(request.params.get("protocolVersion"))
        clients = self._clients
        async with clients.welcoming:
            known = member(clients.greeting.params, "capabilities") if clients.greeting else {}
            if version not in clients.welcomes or offered.keys() - known.keys():
                params = {**request.params, "capabilities": {**known, **offered}}
                greeting = ClientMessage({**request.message, "params": params})
                async with self._changing:
                    reply = await _greet(await self._channel(request), greeting)
                if welcome := member(reply.message, "result"):
                    clients.greeting = greeting
                    clients.welcomes = dict([*clients.welcomes.items(), (version, welcome)][-16:])
                elif not clients.welcomes:
                    return reply
            elif self._worker is None:  # a dead server is found out at once
                async with self._changing:
                    await self._channel(request)
        # A server that refuses a second greeting goes on under its first.
        welcome = clients.welcomes.get(version) or next(iter(clients.welcomes.values()))
        reply, id = Reply.result(request.id, welcome), secrets.token_hex(16)
        self._sessions[id] = McpSession(offered)
        if len(self._sessions) > _SESSIONS:
            _hang_up(self._sessions.popitem(last=False)[1])
        headers = [(b"content-type", b"application/json"), (b"mcp-session-id", id.encode())]
        return replace(reply, headers=headers)

    async def _channel(self, request: ClientMessage) -> Channel:
        modern = request.is_modern and not self._one_era
        channel = self._channels.get(modern) or self._channels.pop(None, None)
        if channel is None or channel.process.ended.done():
            channel = await self._spawn()
        self._channels[modern] = channel
        greeting = None if modern else self._clients.greeting
        if modern and self._worker and channel.is_unused:  # to learn when it is up
            meta = {k: v for k, v in request.meta.items() if k.startswith(RESERVED_META)}
            greeting = request.sibling("server/discover", {"_meta": meta})
        if greeting and (channel.is_unused or _capabilities(greeting) - channel.capabilities):
            await self._warm_up(channel, ClientMessage({**greeting.message, "id": own_id()}))
        return channel

    async def _warm_up(self, channel: Channel, greeting: ClientMessage) -> None:
        """What a worker writes as it starts is not the work of the run that waits for it."""
        running = [one for one in self._channels.values() if not one.process.ended.done()]
        if self._worker:
            self._worker.is_starting = channel.is_unused and running == [channel]
        try:
            await _greet(channel, greeting)
        except ServerFailed as failure:
            raise ServerFailed(str(failure), reached=False) from None
        finally:
            if self._worker:
                self._worker.is_starting = False

    async def _keep_one_era(self) -> None:
        async with self._changing:
            self._one_era = True
            spare = self._channels.pop(True, None)
            if spare and self._channels.setdefault(False, spare) is not spare:
                spare.process.kill()

    async def _spawn(self) -> Channel:
        name = self._program.name
        if self._closed:
            raise ServerFailed("the sidecar is shutting down", reached=False)
        channel = Channel(self._program, self._limits, self._clients.all)
        channel.sole = None if self._worker else self._clients.sole
        try:
            await channel.process.spawn()
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            cause = f"cannot start the tool server {name} ({self._program.command[0]}: {reason})"
            raise ServerFailed(cause, "other", reached=False) from None
        channel.process.ended.add_done_callback(partial(self._note_exit, channel))
        return channel

    def _note_exit(self, channel: Channel, ended: asyncio.Future[int]) -> None:
        self._came_up |= channel.has_answered
        if not self._closed and channel in self._channels.values():
            log.warning("tool server exited", server=self._program.name, status=ended.result())
        if not self._came_up and not self.never_came_up.done():
            self.never_came_up.set_result(ended.result())


def _capabilities(greeting: ClientMessage) -> set[str]:
    return set(member(greeting.params, "capabilities"))


async def _greet(channel: Channel, greeting: ClientMessage) -> Reply:
    try:
        reply = await channel.ask(greeting, None, NOBODY)
    except asyncio.CancelledError:
        if not channel.has_answered:  # it hangs, or half greeted would refuse every request
            channel.process.kill()
        raise
    channel.capabilities |= _capabilities(greeting)
    if greeting.method == "initialize" and member(reply.message, "result"):
        channel.process.write({"jsonrpc": "2.0", "method": _INITIALIZED})
    return reply


async def _stream(session: McpSession, client: Recipient) -> None:
    """Pass on what belongs to no request, until the session ends or opens another stream."""
    queue: asyncio.Queue[bytes] = asyncio.Queue()

    def outlet(raw: bytes) -> None:
        if queue.qsize() < BACKLOG or not raw:
            queue.put_nowait(raw)

    _hang_up(session)
    session.outlet = outlet
    try:
        await client.begin()
        while True:
            try:
                raw = await asyncio.wait_for(queue.get(), _KEEP_ALIVE_SECONDS)
            except TimeoutError:
                await client.event(_KEEP_ALIVE)
                continue
            if not raw:
                return
            await client.event(StreamEvent.of(raw))
    finally:
        if session.outlet is outlet:
            session.outlet = None


def _hang_up(session: McpSession) -> None:
    if session.outlet:
        session.outlet(b"")


def _unknown_session(request: ClientMessage) -> Reply:
    text = "statewatch: the session is unknown; initialize again"
    return Reply.error(request.id, INVALID_REQUEST, text, 404)


def _knows_no_discovery(request: ClientMessage, reply: Reply) -> bool:
    error = member(reply.message, "error")
    well_formed = isinstance(request.meta.get(RESERVED_META + "clientCapabilities"), dict)
    return well_formed and bool(error) and error.get("code") != UNSUPPORTED_VERSION
