"""One stdio process, shared by many clients: whose answer or question is this?"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import structlog

from statewatch.config.settings import Limits
from statewatch.mcp.framing import Overlong, StreamEvent
from statewatch.mcp.messages import (
    CANCELLED,
    INTERNAL_ERROR,
    RESERVED_META,
    ClientMessage,
    Message,
    Reply,
    encode,
    error_message,
    find_id,
    is_answer,
    is_id,
    member,
    own_id,
    starts_as_answer,
    too_large,
)
from statewatch.mcp.peers import NOBODY, Recipient, ServerFailed
from statewatch.mcp.process import Program, ServerProcess

log = structlog.get_logger()

BACKLOG = 1000  # messages that wait for one slow client; later notifications are dropped
_SUBSCRIPTION = RESERVED_META + "subscriptionId"

Outlet = Callable[[bytes], None]


@dataclass(slots=True, eq=False)
class McpSession:
    capabilities: Message = field(default_factory=dict)
    outlet: Outlet | None = None  # takes what belongs to no request


@dataclass(slots=True, eq=False)
class _OwedReply:
    request: ClientMessage
    session: McpSession | None  # None for the relay's own
    sent_at: float
    inbox: asyncio.Queue[bytes | Reply | ServerFailed] = field(default_factory=asyncio.Queue)

    def disown(self) -> None:
        """Its answer is still listened for, but the server's questions are no longer about it."""
        self.session = None

    def pass_on(self, raw: bytes) -> None:
        if self.inbox.qsize() < BACKLOG:
            self.inbox.put_nowait(raw)


class _OpenQuestion(NamedTuple):
    session: McpSession
    outlet: Outlet
    id: Any  # the server's own, which another process may use in the same session


class Channel:
    """Requests get ids of the channel's own, unless `sole` is the one client that it ever has."""

    def __init__(
        self, program: Program, limits: Limits, sessions: Callable[[], Iterable[McpSession]]
    ) -> None:
        self._program, self._limits, self._sessions = program, limits, sessions
        self.sole: McpSession | None = None
        self._loop = asyncio.get_running_loop()
        self._pending: dict[Any, _OwedReply] = {}  # by the id that the server sees
        self._questions: dict[
            Any, _OpenQuestion
        ] = {}  # the server's open requests, by the client's id
        self._verdict: asyncio.TimerHandle | None = None  # kills it unless it speaks first
        self.settled = asyncio.Event()  # clear while it is past a time limit and silent
        self.settled.set()
        self.is_unused, self.has_answered = True, False
        self.capabilities: set[str] = set()  # of clients, that it has been greeted with
        self.process = ServerProcess(program, self._receive, self._skip)
        self.process.ended.add_done_callback(self._fail_all)

    async def ask(
        self, request: ClientMessage, session: McpSession | None, client: Recipient
    ) -> Reply:
        if self.process.ended.done():
            raise self._exit(reached=False)
        message, id = request.message, request.id
        if not self.sole or id in self._pending:
            id = own_id()
            message = {**message, "id": id}
            if "progressToken" in request.meta and not self.sole:
                meta = {**request.meta, "progressToken": id}
                message["params"] = {**request.params, "_meta": meta}
        pending = _OwedReply(request, None if client is NOBODY else session, self._loop.time())
        self._pending[id], self.is_unused = pending, False
        try:
            self.process.write(message)
            while isinstance(item := await pending.inbox.get(), bytes):
                await client.event(StreamEvent.of(item))
        finally:
            del self._pending[id]
        if isinstance(item, ServerFailed):
            raise item
        return item

    def tell(self, message: Message, session: McpSession) -> None:
        if "method" not in message and not self.sole:
            id = message.get("id")
            if not is_id(id) or self._questions.get(id, (None,))[0] is not session:
                return
            message = {**message, "id": self._questions.pop(id).id}
        self.process.write(message)

    def cancel(self, request: ClientMessage, notice: ClientMessage) -> bool:
        for id, pending in self._pending.items():
            if pending.request is request:
                self.process.write({**notice.message, "params": {**notice.params, "requestId": id}})
                self._suspect(pending)
                self._loop.call_later(self._limits.grace_seconds, pending.disown)
                return True
        return False

    def _suspect(self, pending: _OwedReply) -> None:
        """A server that answers nothing, not even a ping, until the call's time is up, hangs."""
        remaining = pending.sent_at + self._limits.call_seconds - self._loop.time()
        if remaining < self._limits.call_seconds / 10:
            self.settled.clear()
        if self._verdict is None:
            wait = max(remaining, 0) + self._limits.grace_seconds
            self._verdict = self._loop.call_later(wait, self._kill)
            meta = {k: v for k, v in pending.request.meta.items() if k.startswith(RESERVED_META)}
            ping = pending.request.sibling("ping", {"_meta": meta} if meta else {}, own_id())
            self.process.write(ping.message)

    def _kill(self) -> None:
        log.warning("tool server hangs and is killed", server=self._program.name)
        self.settled.clear()
        self.process.kill()

    def _acquit(self) -> None:
        if self._verdict:
            self._verdict.cancel()
            self._verdict = None
            self.settled.set()

    def _find(self, id: Any) -> _OwedReply | None:
        return self._pending.get(id) if is_id(id) else None

    def _receive(self, message: Message, raw: bytes) -> None:
        self._acquit()
        if is_answer(message):
            self.has_answered = True
            if pending := self._find(message.get("id")):
                if message["id"] != pending.request.id:
                    message["id"] = pending.request.id
                    _restore_subscription(member(message, "result"), pending)
                    raw = encode(message)
                pending.inbox.put_nowait(Reply(raw, message))
        elif self.sole and self.sole.outlet:
            self.sole.outlet(raw)
        elif "id" not in message:
            self._notify(message, raw)
        elif is_id(message["id"]):
            self._question(message)

    def _notify(self, message: Message, raw: bytes) -> None:
        method, params = message["method"], member(message, "params")
        if method == "notifications/progress":
            if pending := self._find(params.get("progressToken")):
                params["progressToken"] = pending.request.meta.get("progressToken")
                pending.pass_on(encode(message))
        elif _SUBSCRIPTION in member(params, "_meta"):
            if pending := self._find(params["_meta"][_SUBSCRIPTION]):
                _restore_subscription(params, pending)
                pending.pass_on(encode(message))
        elif method == CANCELLED:
            for id, asked in list(self._questions.items()):
                if asked.id == params.get("requestId"):
                    del self._questions[id]
                    asked.outlet(encode({**message, "params": {**params, "requestId": id}}))
        elif method.endswith(("/list_changed", "/updated")) or not self._working():
            for session in self._sessions():
                if session.outlet:
                    session.outlet(raw)
        elif len(working := self._working()) == 1:
            next(iter(working.values()))(raw)

    def _question(self, message: Message) -> None:
        id, method = message["id"], message["method"]
        if method == "ping":
            self.process.write({"jsonrpc": "2.0", "id": id, "result": {}})
            return
        # Nothing on stdio says which request a question is about, and it must not reach a
        # client whose request it is not.
        candidates = self._working() or {s: s.outlet for s in self._sessions() if s.outlet}
        if len(candidates) > 1:
            needed = method.partition("/")[0]
            candidates = {s: way for s, way in candidates.items() if needed in s.capabilities}
        if len(candidates) == 1 and len(self._questions) < BACKLOG:
            shown, asked = own_id(), _OpenQuestion(*candidates.popitem(), id)
            self._questions[shown] = asked
            asked.outlet(encode({**message, "id": shown}))
        else:
            self._turn_down(id, "cannot tell which of this server's clients to ask")

    def _turn_down(self, id: Any, cause: str) -> None:
        self.process.write(error_message(id, INTERNAL_ERROR, f"statewatch: {cause}"))

    def _working(self) -> dict[McpSession, Outlet]:
        """The sessions that the server is working for, and the way to each."""
        asking = [p for p in self._pending.values() if p.request.method != "subscriptions/listen"]
        asking.sort(key=lambda pending: pending.request.method == "tools/call")
        return {pending.session: pending.pass_on for pending in asking if pending.session}

    def _skip(self, line: Overlong) -> None:
        self._acquit()
        cause = too_large("the tool server's message", self._program.limit)
        log.warning(cause, server=self._program.name)
        id = find_id(*line)
        if not starts_as_answer(line.head):
            if id is not None:
                self._turn_down(id, cause)
            return
        for pending in self._pending.values() if id is None else filter(None, [self._find(id)]):
            pending.inbox.put_nowait(ServerFailed(cause, "other", working=id is None))

    def _fail_all(self, _: object) -> None:
        self._acquit()
        for pending in self._pending.values():
            pending.inbox.put_nowait(self._exit(reached=True))

    def _exit(self, *, reached: bool) -> ServerFailed:
        status = self.process.ended.result()
        cause = f"the tool server {self._program.name} exited with status {status}"
        return ServerFailed(cause, reached=reached)


def _restore_subscription(holder: Message, pending: _OwedReply) -> None:
    if _SUBSCRIPTION in member(holder, "_meta"):
        holder["_meta"][_SUBSCRIPTION] = pending.request.id
