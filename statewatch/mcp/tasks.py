"""A call that its server has turned into a task, followed by the relay to its end.

Revision 2025-11-25 nests the handle under `task`, and keeps the result for `tasks/result`. The
tasks extension of 2026-07-28 marks the handle by `resultType`, and puts the result into the state.
"""

import asyncio
import contextlib
from typing import Any

from statewatch.mcp.exchange import Exchange, Unanswered
from statewatch.mcp.messages import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RESERVED_META,
    ClientMessage,
    Message,
    Reply,
    member,
    own_id,
)
from statewatch.mcp.peers import NOBODY, ServerFailed

GET, RESULT, CANCEL = "tasks/get", "tasks/result", "tasks/cancel"
_ENDED = ("completed", "failed", "cancelled")
# Other runs wait for the turn, so the relay asks sooner than a client would.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0


def has_ended(state: Message) -> bool:
    return state.get("status") in _ENDED


def handle_in(request: ClientMessage, reply: Reply) -> Message | None:
    """The first state of the task with which `reply` answers, if it does."""
    result = member(reply.message, "result")
    if result.get("resultType") == "task":
        state = result
    elif "task" in request.params or "content" not in result:
        state = member(result, "task")
    else:
        return None
    return state if isinstance(state.get("taskId"), str) else None


class ServerTask:
    def __init__(self, exchange: Exchange, reply: Reply, state: Message) -> None:
        self.id: str = state["taskId"]
        self.is_extension = member(reply.message, "result").get("resultType") == "task"
        self.state = state  # the latest that is known
        self.told_to_stop = exchange.told_to_stop
        self._exchange, self.server = exchange, exchange.upstream
        self._exited = exchange.upstream.exit_of(exchange.request)
        self._caller = exchange.request  # whose session and credentials the relay asks with
        self._result: Reply | None = None  # the answer to a `tasks/result`
        self._news = asyncio.Event()
        self._is_dropped = False

    def hear(self, state: Message) -> None:
        if not has_ended(self.state):
            self.state = {**state, "taskId": self.id}
        if has_ended(state):
            self._news.set()

    def overhear(self, request: ClientMessage, reply: Reply) -> None:
        """Learn from what the server has answered to a client, whose token may be newer."""
        self._caller = request
        if request.method == RESULT:
            self._result = reply
            self._news.set()

    def drop(self) -> None:
        """The sidecar is stopping."""
        self._is_dropped = True
        self._news.set()

    async def reply(self) -> Reply:
        """What the call would have been answered without a task. Raises as `Exchange.reply`."""
        try:
            async with asyncio.timeout_at(self._exchange.deadline):
                return await self._end()
        except TimeoutError:
            seconds = self._exchange.limits.call_seconds
            cause = f"its task did not end in {seconds:g} s (limits.call_seconds)"
            raise Unanswered(cause) from None

    async def withdraw(self, delay: float) -> Reply:
        """As `Exchange.withdraw`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay):
                return await self._end()
        self.told_to_stop = True
        await self._ask(CANCEL)
        return await self._end()

    async def exited(self) -> None:
        await asyncio.shield(self._exited)

    async def _end(self) -> Reply:
        pause = _FIRST_PAUSE_SECONDS
        while not self._is_dropped:
            self._news.clear()
            if not has_ended(self.state):
                await self._poll()
            if has_ended(self.state) and (reply := await self._outcome()):
                return reply
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
        raise ServerFailed("the sidecar stopped following its task", working=True)

    async def _poll(self) -> None:
        """Any other failure than a lost task may pass, as an expired token or a restart does."""
        reply = await self._ask(GET)
        if reply is None:
            return
        if state := member(reply.message, "result"):
            self.hear(state)
        elif _says_unknown(reply) and not has_ended(self.state):
            if self._result is None:
                cause = "the tool server no longer knows its task"
                raise ServerFailed(cause, working=not self._exited.done())
            self.hear({**self.state, "status": "completed"})  # it was dropped once delivered

    async def _outcome(self) -> Reply | None:
        """None if it cannot be had just now."""
        status, id = self.state["status"], self._exchange.request.id
        # SDKs set these states at once, and leave it to the work to notice.
        if status == "cancelled" or (status == "failed" and self.told_to_stop):
            raise ServerFailed("its task was cancelled", "other", working=True)
        if self.is_extension:
            answer: Message | None = self.state
        else:
            reply = self._result or await self._ask(RESULT)
            if reply is None or not (reply.status == 200 or _says_unknown(reply)):
                return None
            answer = reply.message
        result, error = member(answer, "result"), member(answer, "error")
        if result.get("isError") or (status == "completed" and not error):
            return Reply.result(id, result)
        cause: Any = error.get("message") or self.state.get("statusMessage") or "its task failed"
        return Reply.tool_text(id, str(cause), is_error=True)

    async def _ask(self, method: str) -> Reply | None:
        meta = {k: v for k, v in self._caller.meta.items() if k.startswith(RESERVED_META)}
        params = {"taskId": self.id, **({"_meta": meta} if meta else {})}
        request = self._caller.sibling(method, params, own_id()).routed(self.id)
        try:
            return await self.server.ask(request, NOBODY)
        except ServerFailed as failure:
            if failure.outcome == "transient":
                return None
            raise ServerFailed(str(failure), "other", working=not has_ended(self.state)) from None


def _says_unknown(reply: Reply) -> bool:
    code = member(reply.message, "error").get("code")
    return reply.status == 404 or code in (INVALID_PARAMS, METHOD_NOT_FOUND)
