"""Everything that a client sends to one tool server, whatever transport it came by."""

import asyncio
import contextlib
from typing import Any

import structlog

from statewatch.config.settings import Settings
from statewatch.core import tracing
from statewatch.core.errors import BadInput, Conflict, NotFound, StatewatchError
from statewatch.mcp import check
from statewatch.mcp.calls import ToolCalls
from statewatch.mcp.exchange import Exchange, Unanswered
from statewatch.mcp.late import LateWork, exchange_stopped
from statewatch.mcp.messages import (
    CANCELLED,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ClientMessage,
    Reply,
    is_id,
    member,
)
from statewatch.mcp.naming import Naming, caller_of
from statewatch.mcp.peers import NOBODY, Recipient, ServerFailed
from statewatch.mcp.reads import Reads, needs_turn
from statewatch.mcp.task_board import NoticeFilter, Posting
from statewatch.mcp.workers import Workers
from statewatch.runs.service import Runs

log = structlog.get_logger()

_ENDLESS = ("subscriptions/listen", "tasks/result")


class Route:
    def __init__(self, name: str, runs: Runs, settings: Settings, gate_url: str | None) -> None:
        server = settings.mcp[name]
        self._name, self._runs, self._settings = name, runs, settings
        self.workers = Workers(name, runs, settings, gate_url)
        self.naming = Naming(runs, server.workflow, settings.runs_by_trace)
        self._late = LateWork(settings.limits)
        self._calls = ToolCalls(name, runs, settings, self.naming, self._late, self.workers)
        self._reads = Reads(runs, server, self.naming, self._late, self.workers)
        self.tasks = self._calls.tasks
        self._goodbyes: set[asyncio.Task[None]] = set()  # sessions that end after their tasks
        self._in_flight: dict[tuple[str | None, Any], list[Exchange]] = {}  # by session and id

    async def close(self) -> None:
        await self._calls.close()
        self._late.close()
        for goodbye in self._goodbyes:
            goodbye.cancel()
        await self.workers.close()

    def exchange(self, request: ClientMessage, client: Recipient) -> Exchange:
        upstream = self.workers.any_for(request, self.tasks.server_of(request))
        exchange = Exchange(upstream, request, client, self._settings.limits)
        exchange.stream = NoticeFilter(self.tasks, request.session, client)
        return exchange

    async def relay(self, exchange: Exchange) -> None:
        """Relay a request, and answer its client."""
        request = exchange.request
        key = (request.session, request.id)
        self._in_flight.setdefault(key, []).append(exchange)
        tracing.caller.set(caller_of(request))
        try:
            if request.method != "tools/call":
                takes_turn = self._calls.uses_database and needs_turn(request)
                await (self._reads.relay if takes_turn else self._pass_through)(exchange)
            elif self._settings.check_tool and request.params["name"] == check.NAME:
                await exchange.client.answer(await self._check(request))
            else:
                await self._calls.relay(exchange)
        except StatewatchError as error:
            log.warning("MCP request refused", server=self._name, cause=str(error))
            await exchange.client.answer(_refusal(request, error))
        except Exception:
            log.exception("cannot relay an MCP request", server=self._name)
            text = "statewatch: the request failed in the sidecar; its log has the cause"
            await exchange.client.answer(Reply.error(request.id, INTERNAL_ERROR, text))
        finally:
            self._in_flight[key].remove(exchange)
            if not self._in_flight[key]:
                del self._in_flight[key]

    async def tell(self, request: ClientMessage) -> Reply:
        """Relay a notification, or the answer to a question of the server's."""
        if request.method == CANCELLED and is_id(id := request.params.get("requestId")):
            # Clients without a session may use the same id at the same time.
            meant = [
                exchange
                for exchange in self._in_flight.get((request.session, id), ())
                if exchange.is_awaited
                and (request.session or _same_caller(exchange.request, request))
            ]
            if len(meant) == 1:
                meant[0].cancel(request)
                return Reply(b"", None, 202)
        try:
            return await self.workers.tell(request)
        except ServerFailed as failure:
            return Reply.error(None, INTERNAL_ERROR, f"statewatch: {failure}", 502)

    async def other(self, verb: str, request: ClientMessage, client: Recipient) -> Reply | None:
        """An HTTP request with no message."""
        if verb == "DELETE" and request.session and (running := self.tasks.running_for(request)):
            goodbye = asyncio.create_task(self._end_session(request, running))
            self._goodbyes.add(goodbye)
            goodbye.add_done_callback(self._goodbyes.discard)
            return Reply(b"", None, 200)
        stream = NoticeFilter(self.tasks, request.session, client)
        return await self.workers.any_for(request).other(verb, request, stream)

    async def _end_session(self, request: ClientMessage, running: list[Posting]) -> None:
        """Its tasks would go on without it, and nobody could ask about them."""
        for posting in running:
            await posting.finished.wait()
        with contextlib.suppress(ServerFailed, TimeoutError):
            async with asyncio.timeout(self._settings.limits.call_seconds):
                await self.workers.any_for(request).other("DELETE", request, NOBODY)

    async def _pass_through(self, exchange: Exchange) -> None:
        request, client = exchange.request, exchange.client
        await exchange.upstream.settled()
        if (reply := self.tasks.own_answer(request)) or exchange.cancelled:
            await client.answer(reply)
            return
        try:
            with self.tasks.asking(exchange):
                reply = await exchange.reply(timed=request.method not in _ENDLESS)
        except ServerFailed as failure:
            reply = Reply.error(request.id, INTERNAL_ERROR, f"statewatch: {failure}")
        except Unanswered as cause:
            self._late.listen(exchange_stopped(exchange, 0), harmless=True)
            if not exchange.cancelled:
                error = Reply.error(request.id, INTERNAL_ERROR, f"statewatch: {cause}")
                await client.answer(self.tasks.own_answer(request) or error)
                return
            reply = await exchange.late_reply()
        await client.answer(reply and await self.tasks.shown(request, self._shown(request, reply)))

    def _shown(self, request: ClientMessage, reply: Reply) -> Reply:
        """A `tools/list` as this run may see it; any other reply as it is."""
        result = member(reply.message, "result")
        if request.method != "tools/list" or not isinstance(listed := result.get("tools"), list):
            return reply
        run_id, workflow = self.naming.run_id(request), self.naming.workflow(request)
        named = [(str(tool.get("name")), tool) for tool in listed if isinstance(tool, dict)]
        self._calls.coverage.note_hints(named)
        tools = [tool for name, tool in named if self._runs.offers(run_id, workflow, name)]
        if self._settings.check_tool:
            tools = [tool for tool in tools if tool.get("name") != check.NAME]
            tools += [] if request.params.get("cursor") else [check.TOOL]
        if tools == listed:
            return reply
        # The list now depends on the run, which a cache knows nothing of.
        uncached = {"ttlMs": 0, "cacheScope": "private"} if "ttlMs" in result else {}
        return Reply.result(request.id, {**result, "tools": tools, **uncached}).instead_of(reply)

    async def _check(self, request: ClientMessage) -> Reply:
        """It is no call of the run's: no rule sees it, and it takes no turn."""
        run_id = self.naming.run_id(request)
        if run_id is None:
            return Reply.tool_text(request.id, check.NO_RUN, is_error=True)
        try:
            run = await self._runs.get(run_id)
            if not run.ending:
                await self.naming.amend(run, request)
        except NotFound:  # an implicit run begins with this question
            run = await self.naming.join(request)
        run = await self._runs.check(run.id)
        return Reply.tool_text(request.id, check.describe(run), is_error=False)


def _same_caller(one: ClientMessage, other: ClientMessage) -> bool:
    names = ("authorization", "statewatch-run")
    return all(one.as_sent.headers.get(name) == other.as_sent.headers.get(name) for name in names)


def _refusal(request: ClientMessage, error: StatewatchError) -> Reply:
    """A mistake in the code that drives the agent is a protocol error; the rest is the model's."""
    if isinstance(error, BadInput | Conflict):
        return Reply.error(request.id, INVALID_PARAMS, f"statewatch: {error}", error.status)
    if request.method != "tools/call":
        return Reply.error(request.id, INTERNAL_ERROR, f"statewatch: {error}")
    advice = "A retry can help." if error.status in (429, 503) else "A retry will not help."
    text = f"statewatch: the call failed: {str(error).rstrip('.')}. {advice}"
    return Reply.tool_text(request.id, text, is_error=True)
