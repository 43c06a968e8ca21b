"""Everything that a client sends to one tool server, whatever transport it came by."""

import os
from typing import Any

import structlog

from statewatch.config.servers import ServerSettings
from statewatch.config.settings import Settings
from statewatch.core.errors import BadInput, Conflict, NotFound, StatewatchError
from statewatch.mcp import check
from statewatch.mcp.calls import ToolCalls
from statewatch.mcp.environment import child_environment, passwords_in
from statewatch.mcp.exchange import Exchange, Unanswered
from statewatch.mcp.local import LocalServer
from statewatch.mcp.messages import (
    CANCELLED,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ClientMessage,
    Reply,
    is_id,
    member,
)
from statewatch.mcp.naming import Naming
from statewatch.mcp.peers import Recipient, ServerFailed, ToolServer
from statewatch.mcp.process import Program
from statewatch.mcp.remote import RemoteServer
from statewatch.runs.service import Runs

log = structlog.get_logger()

_ENDLESS = ("subscriptions/listen", "tasks/result")


class Route:
    def __init__(self, name: str, runs: Runs, settings: Settings, gate_url: str | None) -> None:
        server = settings.mcp[name]
        self._name, self._runs, self._settings = name, runs, settings
        self.upstream = _upstream(name, server, runs, settings, gate_url)
        self.naming = Naming(runs, server.workflow, settings.runs_by_trace)
        self._calls = ToolCalls(runs, settings, server, self.naming)
        self._in_flight: dict[tuple[str | None, Any], list[Exchange]] = {}  # by session and id

    async def close(self) -> None:
        await self._calls.close()
        await self.upstream.close()

    def exchange(self, request: ClientMessage, client: Recipient) -> Exchange:
        return Exchange(self.upstream, request, client, self._settings.limits)

    async def relay(self, exchange: Exchange) -> None:
        """Relay a request, and answer its client."""
        request = exchange.request
        key = (request.session, request.id)
        self._in_flight.setdefault(key, []).append(exchange)
        try:
            if request.method != "tools/call":
                await self._pass_through(exchange)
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
                if request.session or _same_caller(exchange.request, request)
            ]
            if len(meant) == 1:
                meant[0].cancel(request)
                return Reply(b"", None, 202)
        try:
            return await self.upstream.tell(request)
        except ServerFailed as failure:
            return Reply.error(None, INTERNAL_ERROR, f"statewatch: {failure}", 502)

    async def _pass_through(self, exchange: Exchange) -> None:
        request, client = exchange.request, exchange.client
        try:
            await self.upstream.settled()
            if exchange.cancelled:
                await client.answer(None)
                return
            reply = await exchange.reply(timed=request.method not in _ENDLESS)
        except ServerFailed as failure:
            reply = Reply.error(request.id, INTERNAL_ERROR, f"statewatch: {failure}")
        except Unanswered as cause:
            if exchange.cancelled:
                late = await exchange.withdraw()
                await client.answer(late and self._shown(request, late))
            else:
                await client.answer(Reply.error(request.id, INTERNAL_ERROR, f"statewatch: {cause}"))
                await exchange.withdraw()
            return
        await client.answer(self._shown(request, reply))

    def _shown(self, request: ClientMessage, reply: Reply) -> Reply:
        """A `tools/list` as this run may see it; any other reply as it is."""
        result = member(reply.message, "result")
        if request.method != "tools/list" or not isinstance(listed := result.get("tools"), list):
            return reply
        run_id, workflow = self.naming.run_id(request), self.naming.workflow(request)
        named = [(str(tool.get("name")), tool) for tool in listed if isinstance(tool, dict)]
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
            run = await self._runs.check(run_id)
        except NotFound:  # an implicit run begins with this question
            run = await self._runs.check((await self.naming.join(request)).id)
        return Reply.tool_text(request.id, check.describe(run), is_error=False)


def _same_caller(one: ClientMessage, other: ClientMessage) -> bool:
    names = ("authorization", "statewatch-run")
    return all(one.headers.get(name) == other.headers.get(name) for name in names)


def _refusal(request: ClientMessage, error: StatewatchError) -> Reply:
    """A mistake in the code that drives the agent is a protocol error; the rest is the model's."""
    if isinstance(error, BadInput | Conflict):
        return Reply.error(request.id, INVALID_PARAMS, f"statewatch: {error}", error.status)
    if request.method != "tools/call":
        return Reply.error(request.id, INTERNAL_ERROR, f"statewatch: {error}")
    advice = "A retry can help." if error.status in (429, 503) else "A retry will not help."
    text = f"statewatch: the call failed: {str(error).rstrip('.')}. {advice}"
    return Reply.tool_text(request.id, text, is_error=True)


def _upstream(
    name: str, server: ServerSettings, runs: Runs, settings: Settings, gate_url: str | None
) -> ToolServer:
    limit = settings.limits.mcp_message_bytes
    if server.url:
        return RemoteServer(name, server.url, limit)

    def loggable(line: str) -> str | None:
        for password in passwords_in(gate_url or "") | passwords_in(line):
            line = line.replace(password, "***")
        return runs.redaction.free_text(line)

    environment = child_environment(os.environ, settings, server, gate_url)
    program = Program(name, server.command or (), environment, limit, loggable)
    return LocalServer(program, settings.limits)
