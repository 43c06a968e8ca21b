"""A `tools/call`: judged, forwarded once, observed and recorded."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass

from statewatch.config.servers import ServerSettings
from statewatch.config.settings import Settings
from statewatch.core import tracing, values
from statewatch.core.model import Call, Run, Unjudged
from statewatch.core.records import Change
from statewatch.mcp.exchange import Exchange, Unanswered
from statewatch.mcp.messages import ClientMessage, Reply, member
from statewatch.mcp.naming import Naming, caller_of, traceparent_of
from statewatch.mcp.outcomes import Classifier, Failure, wants_input
from statewatch.mcp.peers import ServerFailed
from statewatch.mcp.probes import Prober, Sighting
from statewatch.runs.attribution import Claim
from statewatch.runs.ports import Captured
from statewatch.runs.service import Runs

_CANCELLED = Failure("the client cancelled it", "other", ran=False)
_TOO_LATE = Failure("its run or its time ended while it waited", "transient", ran=False)
_NO_INPUT = Failure("the client never gave the input that the server asked for", "other")


@dataclass
class _Paused:
    """A call whose server asked for input. The client's retry is the same call going on."""

    run: Run
    call: Call
    expiry: asyncio.Task[None]


class ToolCalls:
    def __init__(
        self, runs: Runs, settings: Settings, server: ServerSettings, naming: Naming
    ) -> None:
        self._runs, self._naming, self._limits = runs, naming, settings.limits
        self._uses_database = server.uses_database and settings.database is not None
        self._classifier = Classifier(server.errors)
        self._prober = Prober(server, self._classifier)
        self._paused: dict[Hashable, list[_Paused]] = {}

    async def close(self) -> None:
        for paused in [one for many in self._paused.values() for one in many]:
            paused.expiry.cancel()
            self._finish(paused.call, _NO_INPUT)
        self._paused.clear()

    async def relay(self, exchange: Exchange) -> None:
        request = exchange.request
        probes = self._prober.probes_for(request.params["name"])
        tracing.caller.set(caller_of(request))
        run, call = await self._start(request, outside=bool(probes) or not self._uses_database)
        if call.refusal:
            await exchange.client.answer(Reply.tool_text(request.id, call.refusal, is_error=True))
            return
        try:
            _pass_trace_on(request, call)
            await exchange.upstream.settled()
            if not probes:
                await self._forward(run, call, exchange, None)
                return
            async with self._prober.exclusive:
                seen = await self._prober.before(probes, exchange)
                with self._runs.probing(call):
                    await self._forward(run, call, exchange, seen)
        except BaseException:  # the sidecar is stopping; the turn must pass whatever happened
            self._finish(call, Failure("the sidecar stopped relaying it", "transient"))
            self._runs.release_call(call)
            raise

    async def _start(self, request: ClientMessage, outside: bool) -> tuple[Run, Call]:
        params = request.params
        if self._paused and ("inputResponses" in params or "requestState" in params):
            key = self._round_key(request, params.get("requestState"))
            if key in self._paused:
                paused = self._unpause(key)
                paused.expiry.cancel()
                run, call = paused.run, paused.call
                await self._runs.resume_call(call, uses_database=self._uses_database)
                return run, call
        run = await self._naming.join(request)
        call = await self._runs.start_call(
            run,
            params["name"],
            member(params, "arguments"),
            uses_database=self._uses_database,
            outside=outside,
            traceparent=traceparent_of(request),
        )
        return run, call

    async def _forward(
        self, run: Run, call: Call, exchange: Exchange, seen: Sighting | None
    ) -> None:
        request, client = exchange.request, exchange.client
        if exchange.cancelled:  # while it waited for its turn
            self._finish(call, _CANCELLED)
            await client.answer(None)
            return
        if call.ended_at:  # it has lost its turn, so its SQL would be taken for another run's
            await client.answer(_told(request, call, _explained(_TOO_LATE)))
            return
        try:
            reply = await exchange.reply()
        except Unanswered as cause:
            await self._abandon(run, call, exchange, str(cause), probed=seen is not None)
            return
        except ServerFailed as error:
            failure = Failure(str(error), error.outcome, error.reached)
            if seen and failure.ran:
                await self._observe(run, call, [], _unobserved(call, failure.text))
            self._finish(call, failure, unanswered=error.working)
            await client.answer(_told(request, call, _explained(failure)))
            return

        failed = self._classifier.failure(reply, in_session=request.session is not None)
        if isinstance(code := member(reply.message, "error").get("code"), int):
            call.jsonrpc_error = code
        goes_on = not failed and wants_input(reply)
        if seen and (failed is None or failed.ran):
            changes = await self._prober.after(seen, exchange, None if failed or goes_on else reply)
            if changes or seen.failure:
                await self._observe(run, call, changes, seen.failure)
        if goes_on and not call.refusal:
            self._pause(run, call, request, reply)
        else:
            self._finish(call, failed)
        await client.answer(_told(request, call).instead_of(reply) if call.refusal else reply)

    async def _abandon(
        self, run: Run, call: Call, exchange: Exchange, cause: str, probed: bool
    ) -> None:
        request, cancelled = exchange.request, exchange.cancelled
        failure = Failure(cause, "other" if cancelled else "transient")
        withdrawal = asyncio.create_task(exchange.withdraw())
        try:
            if probed:
                await self._observe(run, call, [], _unobserved(call, cause))
            self._finish(call, failure, unanswered=True)
            if not cancelled:
                await exchange.client.answer(_told(request, call, _explained(failure)))
            if late := await withdrawal:
                self._runs.release_call(call)
        finally:
            withdrawal.cancel()
        if cancelled:
            if late and call.refusal:
                late = _told(request, call).instead_of(late)
            await exchange.client.answer(late)

    async def _observe(
        self, run: Run, call: Call, changes: list[Change], failure: str | None
    ) -> None:
        seen = Captured(changes, [Unjudged(failure)] if failure else [])
        await self._runs.observe(
            Claim(self._runs.calls.owner(call), run.id, call=call), seen, "probe"
        )

    def _finish(self, call: Call, failure: Failure | None, unanswered: bool = False) -> None:
        self._runs.finish_call(
            call,
            is_error=failure is not None,
            error=failure.text if failure else None,
            outcome=failure.outcome if failure else None,
            unanswered=unanswered,
        )

    def _round_key(self, request: ClientMessage, state: object) -> Hashable:
        params = request.params
        sameness = [params["name"], member(params, "arguments"), state]
        return self._naming.run_id(request), values.frozen(sameness)

    def _pause(self, run: Run, call: Call, request: ClientMessage, reply: Reply) -> None:
        key = self._round_key(request, member(reply.message, "result").get("requestState"))

        async def expire() -> None:
            await asyncio.sleep(self._limits.call_seconds)
            self._unpause(key)
            self._finish(call, _NO_INPUT)

        self._runs.release_call(call)
        self._paused.setdefault(key, []).append(_Paused(run, call, asyncio.create_task(expire())))

    def _unpause(self, key: Hashable) -> _Paused:
        paused = self._paused[key].pop(0)
        if not self._paused[key]:
            del self._paused[key]
        return paused


def _pass_trace_on(request: ClientMessage, call: Call) -> None:
    if call.traceparent:
        context = {"traceparent": call.traceparent}
        if state := call.tracestate or tracing.caller.get().tracestate_in(call.traceparent):
            context["tracestate"] = state
        request.params["_meta"] = {**request.meta, **context}
        request.headers = {**request.headers, **context}
        request.raw = None


def _told(request: ClientMessage, call: Call, text: str = "") -> Reply:
    """A refusal comes before anything else that there is to say."""
    return Reply.tool_text(request.id, call.refusal or text, is_error=True)


def _explained(failure: Failure) -> str:
    if not failure.ran:
        effect = "Nothing was done."
    else:
        effect = "It may have taken effect all the same, so look at the current state first."
    advice = "A retry can help." if failure.outcome == "transient" else "A retry will not help."
    return f"statewatch: the call failed: {failure.text}. {advice} {effect}"


def _unobserved(call: Call, cause: str) -> str:
    return f"the probes cannot tell what {call.tool} changed: {cause}"
