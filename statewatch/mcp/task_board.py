"""What clients are told of the tasks that their calls have become.

A client learns that a task has ended only once its call has finished, since it may then end the
run. And if the call was refused or given up, that replaces whatever the server says of the task.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from statewatch.core.model import now
from statewatch.mcp.exchange import Exchange
from statewatch.mcp.framing import StreamEvent
from statewatch.mcp.messages import (
    RESERVED_META,
    ClientMessage,
    Headers,
    Message,
    Reply,
    encode,
    member,
    own_id,
    read_from_server,
)
from statewatch.mcp.peers import Recipient, ToolServer
from statewatch.mcp.tasks import CANCEL, GET, RESULT, ServerTask, has_ended

_REMEMBERED = 4096  # tasks; the server alone then speaks for the oldest that has ended
_NOTICES = ("notifications/tasks", "notifications/tasks/status")
_LASTING_FIELDS = ("taskId", "createdAt", "lastUpdatedAt", "ttl", "ttlMs")


@dataclass(slots=True, eq=False)
class Posting:
    session: str | None
    authorization: str | None
    is_extension: bool
    task: ServerTask | None = None  # until its call has finished
    server: ToolServer | None = None  # the worker that has the task
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    waiting: set[Exchange] = field(default_factory=set)  # requests for its result
    # If the relay overrules the server: what the agent is told, and the state that says so.
    told: str | None = None
    state: Message = field(default_factory=dict)

    def overrule(self, state: Message, told: str) -> None:
        self.told = told
        self.state = {name: state[name] for name in _LASTING_FIELDS if name in state}
        self.state["statusMessage"] = told
        if state.get("status") == "cancelled":
            self.state["status"] = "cancelled"
        elif self.is_extension:  # where `failed` is for protocol errors alone
            result = member(Reply.tool_text(None, told, is_error=True).message, "result")
            self.state |= {"status": "completed", "result": result}
        else:
            self.state["status"] = "failed"
        for exchange in self.waiting:
            exchange.stop_waiting()

    def belongs_to(self, request: ClientMessage) -> bool:
        caller = request.session, request.headers.get("authorization")
        return caller == (self.session, self.authorization)

    def answer(self, request: ClientMessage) -> Reply:
        assert self.told
        if request.method == GET:
            return Reply.result(request.id, {**self.state, "resultType": "complete"})
        result = member(Reply.tool_text(None, self.told, is_error=True).message, "result")
        related = {RESERVED_META + "related-task": {"taskId": self.state["taskId"]}}
        return Reply.result(request.id, {**result, "_meta": related})


class TaskBoard:
    def __init__(self) -> None:
        # By the task's id, and then by session, since a server may count anew in each.
        self._postings: OrderedDict[str, dict[str | None, Posting]] = OrderedDict()
        self._running: set[Posting] = set()

    def close(self) -> None:
        for posting in self._running:
            if posting.task:
                posting.task.drop()

    @contextmanager
    def following(self, request: ClientMessage, task: ServerTask) -> Iterator[Posting]:
        """Until the task's call has finished."""
        posting = self._post(request, task.id, is_extension=task.is_extension)
        posting.task, posting.server = task, task.server
        self._running.add(posting)
        try:
            yield posting
        finally:
            self._running.remove(posting)
            posting.task = None
            posting.finished.set()

    def refusal(self, request: ClientMessage, told: str) -> Reply:
        """The answer to a call that failed here. A client that asked for a task expects one."""
        reply = Reply.tool_text(request.id, told, is_error=True)
        if not isinstance(request.params.get("task"), dict) or request.is_modern:
            return reply
        id, moment = own_id(), now().isoformat()
        posting = self._post(request, id, is_extension=False)
        state = {"taskId": id, "createdAt": moment, "lastUpdatedAt": moment, "ttl": None}
        posting.overrule(state, told)
        posting.finished.set()
        return Reply.result(request.id, {**member(reply.message, "result"), "task": posting.state})

    def server_of(self, request: ClientMessage) -> ToolServer | None:
        """The worker that knows the task which the request is about."""
        posting = self._find(request.session, request.params)
        return posting.server if posting else None

    def running_for(self, request: ClientMessage) -> list[Posting]:
        return [posting for posting in self._running if posting.belongs_to(request)]

    def own_answer(self, request: ClientMessage) -> Reply | None:
        """To the caller of an overruled task, which the server may never have had, or has lost."""
        if request.method not in (GET, RESULT):
            return None
        posting = self._find(request.session, request.params)
        if posting and posting.told and posting.belongs_to(request):
            return posting.answer(request)
        return None

    @contextmanager
    def asking(self, exchange: Exchange) -> Iterator[None]:
        """While a client's request is with the server."""
        request = exchange.request
        posting = self._find(request.session, request.params)
        if posting and posting.task and request.method == CANCEL:
            posting.task.told_to_stop = True
        waits = posting and request.method == RESULT and posting.belongs_to(request)
        waiting = posting.waiting if posting and waits else set()
        waiting.add(exchange)
        try:
            yield
        finally:
            waiting.remove(exchange)

    async def shown(self, request: ClientMessage, reply: Reply) -> Reply:
        """The server's answer to any request, as its client may see it."""
        result = member(reply.message, "result")
        if request.method == RESULT:
            return await self._shown_result(request, reply)
        if request.method in (GET, CANCEL) and result:
            posting = self._find(request.session, request.params)
            if posting and posting.task and posting.session == request.session:
                posting.task.overhear(request, reply)
            shown = await self._shown_state(request.session, result)
        elif request.method == "tasks/list" and isinstance(states := result.get("tasks"), list):
            listed = [await self._shown_state(request.session, state) for state in states]
            shown = {**result, "tasks": listed}
        else:
            return reply
        return reply if shown == result else Reply.result(request.id, shown).instead_of(reply)

    def notice_in(self, raw: bytes) -> Message | None:
        """The server's message, if it announces the state of a task."""
        message = read_from_server(raw) if self._postings and b"taskId" in raw else None
        return message if message and message.get("method") in _NOTICES else None

    async def shown_notice(self, session: str | None, notice: Message) -> bytes:
        return encode({**notice, "params": await self._shown_state(session, notice.get("params"))})

    async def _shown_result(self, request: ClientMessage, reply: Reply) -> Reply:
        posting = self._find(request.session, request.params)
        if posting is None or reply.status != 200 or reply.message is None:
            return reply
        if "result" not in reply.message and not posting.belongs_to(request):
            return reply  # the server has turned a stranger away
        if posting.task:
            posting.task.overhear(request, reply)
        await posting.finished.wait()
        return posting.answer(request).instead_of(reply) if posting.told else reply

    async def _shown_state(self, session: str | None, state: Any) -> Any:
        if not isinstance(state, dict) or (posting := self._find(session, state)) is None:
            return state
        if has_ended(state):
            if posting.task and posting.session == session:
                posting.task.hear(state)
            await posting.finished.wait()
        if not posting.told:
            return state
        envelope = {name: state[name] for name in ("_meta", "resultType") if name in state}
        return {**envelope, **posting.state}

    def _find(self, session: str | None, about: Message) -> Posting | None:
        id = about.get("taskId")
        postings = self._postings.get(id, {}) if isinstance(id, str) else {}
        if session in postings:
            return postings[session]
        return next(iter(postings.values())) if len(postings) == 1 else None  # it outlived one

    def _post(self, request: ClientMessage, id: str, *, is_extension: bool) -> Posting:
        posting = Posting(request.session, request.headers.get("authorization"), is_extension)
        sessions = self._postings.setdefault(id, {})
        sessions[request.session] = posting
        self._postings.move_to_end(id)
        if len(sessions) > _REMEMBERED:
            del sessions[next(iter(sessions))]
        if len(self._postings) > _REMEMBERED:
            ended = (
                id for id, of in self._postings.items() if self._running.isdisjoint(of.values())
            )
            del self._postings[next(ended)]
        return posting


class NoticeFilter(Recipient):
    """Passes a server's stream on to a client, with the notices of tasks as the board has them."""

    def __init__(self, board: TaskBoard, session: str | None, client: Recipient) -> None:
        self._board, self._session, self._client = board, session, client

    async def begin(self, headers: Headers | None = None) -> None:
        await self._client.begin(headers)

    async def event(self, event: StreamEvent) -> None:
        if notice := self._board.notice_in(event.data):
            event = StreamEvent.of(await self._board.shown_notice(self._session, notice), event.id)
        await self._client.event(event)
