"""A request that is no tool call, but whose server may run SQL for it, as for a resource."""

from statewatch.config.servers import ServerSettings
from statewatch.core.model import Call
from statewatch.mcp.exchange import Exchange, Unanswered
from statewatch.mcp.late import LateWork, Proof, exchange_stopped, when_over
from statewatch.mcp.messages import INTERNAL_ERROR, ClientMessage, Reply
from statewatch.mcp.naming import Naming, pass_origin_on, traceparent_of
from statewatch.mcp.outcomes import leaves_open
from statewatch.mcp.peers import ServerFailed
from statewatch.mcp.workers import Workers
from statewatch.runs.service import Runs

# Clients send these to connect and to stay connected, so they never wait for another run.
_WITHOUT_TURN = frozenset(
    {
        "initialize",
        "server/discover",
        "ping",
        "logging/setLevel",
        "subscriptions/listen",
        "tools/list",
        "prompts/list",
        "resources/templates/list",
    }
)
# Clients send these unasked, perhaps before the run that their headers name has been opened.
_BEGIN_NO_RUN = frozenset(
    {"resources/list", "resources/subscribe", "resources/unsubscribe", "completion/complete"}
)


def needs_turn(request: ClientMessage) -> bool:
    """Any method that is not known may run SQL. A task works in the turn of its call."""
    return request.method not in _WITHOUT_TURN and not str(request.method).startswith("tasks/")


class Reads:
    def __init__(
        self, runs: Runs, server: ServerSettings, naming: Naming, late: LateWork, workers: Workers
    ) -> None:
        self._runs, self._naming, self._late, self._workers = runs, naming, late, workers
        self._cancel_delay = server.cancel_delay_seconds or 0

    async def relay(self, exchange: Exchange) -> None:
        request, naming = exchange.request, self._naming
        seat = self._workers.seat(request)
        call = await self._runs.start_unlisted(
            str(request.method),
            naming.run_id(request),
            naming.workflow(request),
            opens=naming.is_explicit(request) and request.method not in _BEGIN_NO_RUN,
            traceparent=traceparent_of(request),
            seat=seat,
        )
        exchange.upstream = self._workers.at(seat, call)
        try:
            await exchange.upstream.settled()
            reply = await self._forward(call, exchange)
        except BaseException:
            self._runs.finish_call(call, is_error=True, unanswered=exchange.was_sent)
            raise
        if reply and call.refusal:
            reply = _error(request, call.refusal).instead_of(reply)
        await exchange.client.answer(reply)

    async def _forward(self, call: Call, exchange: Exchange) -> Reply | None:
        request = exchange.request
        if exchange.cancelled:
            self._finish(call)
            return None
        if call.ended_at:
            self._finish(call)
            return _error(request, "statewatch: its run or its time ended while it waited")
        live = self._runs.calls.owner(call)
        if live and (live.run.is_whole_job or call.traceparent):  # or else its bytes pass unchanged
            pass_origin_on(request, live.run, call)
        try:
            reply = await exchange.reply()
        except Unanswered as cause:
            # Most reads end in a moment, and only their own answer proves that they have.
            delay = max(self._cancel_delay, exchange.limits.grace_seconds)
            self._finish(call, exchange_stopped(exchange, delay))
            return None if exchange.cancelled else _error(request, f"statewatch: {cause}")
        except ServerFailed as failure:
            self._finish(call, exchange.exited() if failure.working else None)
            return _error(request, f"statewatch: {failure}")
        self._finish(call, exchange.exited() if leaves_open(reply) else None)
        return reply

    def _finish(self, call: Call, proof: Proof | None = None) -> None:
        """With a `proof`, the server may still be at work."""
        self._runs.finish_call(call, is_error=False, unanswered=proof is not None)
        if proof:
            when_over(self._late.listen(proof), lambda: self._runs.release_call(call))


def _error(request: ClientMessage, text: str) -> Reply:
    return Reply.error(request.id, INTERNAL_ERROR, text)
