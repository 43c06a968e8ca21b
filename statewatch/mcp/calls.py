"""A `tools/call`: judged, forwarded once, observed and recorded."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass

from statewatch.config.servers import ServerSettings
from statewatch.config.settings import Settings
from statewatch.core import values
from statewatch.core.model import Call, Run, Unjudged
from statewatch.core.records import Change
from statewatch.mcp.coverage import Coverage
from statewatch.mcp.exchange import Exchange, Unanswered
from statewatch.mcp.late import LateWork, Proof, exchange_stopped, task_stopped, when_over
from statewatch.mcp.messages import ClientMessage, Reply, member
from statewatch.mcp.naming import Naming, pass_origin_on, traceparent_of
from statewatch.mcp.outcomes import Classifier, Failure, leaves_open, wants_input
from statewatch.mcp.peers import ServerFailed
from statewatch.mcp.probes import Prober, Sighting
from statewatch.mcp.results import result_of
from statewatch.mcp.task_board import TaskBoard
from statewatch.mcp.tasks import ServerTask, handle_in
from statewatch.mcp.workers import Workers
from statewatch.runs.attribution import NEVER_ITS_TURN, Claim
from statewatch.runs.ports import Captured
from statewatch.runs.service import Runs
from statewatch.runs.turns import Seat

_CANCELLED = Failure("the client cancelled it", "other", ran=False)
_TOO_LATE = Failure("its run or its time ended while it waited", "transient", ran=False)
_NO_INPUT = Failure("the client never gave the input that the server asked for", "other")


@dataclass
class _Paused:
    """A call whose server asked for input. The client's retry is the same call going on."""

    run: Run
    call: Call
    seat: Seat | None  # what the server has given the client may be good only there
    expiry: asyncio.Task[None]


@dataclass
class _Relayed:
    """A call that has its turn."""

    run: Run
    call: Call
    seat: Seat | None
    exchange: Exchange
    seen: Sighting | None = None  # if probes have to tell what it does


class ToolCalls:
    def __init__(
        self,
        name: str,
        runs: Runs,
        settings: Settings,
        naming: Naming,
        late: LateWork,
        workers: Workers,
    ) -> None:
        server: ServerSettings = settings.mcp[name]
        self._name, self._runs, self._naming, self._late = name, runs, naming, late
        self._limits, self._cancel_delay = settings.limits, server.cancel_delay_seconds or 0
        self.uses_database = server.uses_database and settings.database is not None
        self._workers = workers
        self._classifier = Classifier(server.errors)
        self._prober = Prober(server, self._classifier)
        self.coverage = Coverage(name, server)
        self.tasks = TaskBoard()
        self._paused: dict[Hashable, list[_Paused]] = {}

    async def close(self) -> None:
        for paused in [one for many in self._paused.values() for one in many]:
            paused.expiry.cancel()
            self._finish(paused.call, _NO_INPUT)
        self._paused.clear()
        self.tasks.close()

    async def relay(self, exchange: Exchange) -> None:
        """If the call becomes a task, this goes on after the client has been answered."""
        request = exchange.request
        probes = self._prober.probes_for(request)
        # Where `when` has passed a call by, the tool is still one that acts outside.
        outside = self._prober.names(request.params["name"]) or not self.uses_database
        run, call, seat = await self._start(request, outside)
        if call.refusal:
            self._runs.gate_use.conclude(None, call, may_have_written=False)  # if it was paused
            await exchange.client.answer(self.tasks.refusal(request, call.refusal))
            return
        try:
            pass_origin_on(request, run, call)
            exchange.upstream = self._workers.at(seat, call)
            await exchange.upstream.settled()
            if not probes:
                await self._relay_unprobed(_Relayed(run, call, seat, exchange))
                return
            async with self._prober.exclusive:
                seen = await self._prober.before(probes, exchange)
                with self._runs.probing(call):
                    await self._forward(_Relayed(run, call, seat, exchange, seen))
        except BaseException:  # the sidecar is stopping; the turn must pass whatever happened
            failure = Failure("the sidecar stopped relaying it", "transient")
            self._finish(call, failure, unanswered=exchange.was_sent)
            raise

    async def _relay_unprobed(self, relayed: _Relayed) -> None:
        call = relayed.call
        uses_gate = self.uses_database and self._runs.context.settings.has_gate
        if uses_gate and not self.coverage.is_read_only(call.tool):
            self._runs.gate_use.watch(call, self._name)
        if gap := self.coverage.gap(call.tool):
            relayed.seen = Sighting(failure=gap)
            with self._runs.probing(call):
                await self._forward(relayed)
        else:
            call.warning = self.coverage.warning(call.tool)
            await self._forward(relayed)

    async def _start(self, request: ClientMessage, outside: bool) -> tuple[Run, Call, Seat | None]:
        params = request.params
        if self._paused and ("inputResponses" in params or "requestState" in params):
            key = self._round_key(request, params.get("requestState"))
            if key in self._paused:
                paused = self._unpause(key)
                paused.expiry.cancel()
                run, call, seat = paused.run, paused.call, paused.seat
                await self._runs.resume_call(call, seat, uses_database=self.uses_database)
                return run, call, seat
        run, seat = await self._naming.join(request), self._workers.seat(request)
        call = await self._runs.start_call(
            run,
            params["name"],
            member(params, "arguments"),
            uses_database=self.uses_database,
            outside=outside,
            traceparent=traceparent_of(request),
            seat=seat,
        )
        return run, call, seat

    async def _forward(self, relayed: _Relayed) -> None:
        call, exchange = relayed.call, relayed.exchange
        request, client = exchange.request, exchange.client
        if exchange.cancelled:  # while it waited for its turn
            if live := self._runs.calls.owner(call):
                live.handicaps.add(NEVER_ITS_TURN)
            self._finish(call, _CANCELLED)
            await client.answer(None)
            return
        if call.ended_at:  # it has lost its turn, so its SQL would be taken for another run's
            self._finish(call, _TOO_LATE)
            await client.answer(self.tasks.refusal(request, _told(call, _TOO_LATE)))
            return
        try:
            reply = await exchange.reply()
        except Unanswered as cause:
            await self._abandon(relayed, str(cause))
            return
        except ServerFailed as error:
            failure = Failure(str(error), error.outcome, error.reached)
            await self._give_up(relayed, failure, exchange.exited() if error.working else None)
            await client.answer(self.tasks.refusal(request, _told(call, failure)))
            return
        if state := handle_in(request, reply):
            await self._follow(relayed, ServerTask(exchange, reply, state), reply)
            return
        await self._conclude(relayed, reply, self._failure_in(call, request, reply))
        if call.refusal:
            reply = self.tasks.refusal(request, call.refusal).instead_of(reply)
        await client.answer(reply)

    async def _follow(self, relayed: _Relayed, task: ServerTask, handle: Reply) -> None:
        call, request = relayed.call, relayed.exchange.request
        with self.tasks.following(request, task) as posting:
            await relayed.exchange.client.answer(handle)
            try:
                reply = await task.reply()
            except Unanswered as cause:
                failure, state = Failure(str(cause), "transient"), task.state
                await self._give_up(relayed, failure, task_stopped(task, self._cancel_delay))
                posting.overrule(state, _told(call, failure))
            except ServerFailed as error:
                failure = Failure(str(error), error.outcome)
                await self._give_up(relayed, failure, task.exited() if error.working else None)
                if call.refusal or task.state.get("status") != "cancelled":
                    posting.overrule(task.state, _told(call, failure))
            else:
                failed = self._failure_in(call, request, reply)
                was_cut_short = call.ended_at is not None
                await self._conclude(relayed, reply, failed and failed._replace(ran=True))
                if call.refusal or was_cut_short:  # its later commits may have been refused
                    posting.overrule(task.state, _told(call, Failure(call.error or "", "other")))

    def _failure_in(self, call: Call, request: ClientMessage, reply: Reply) -> Failure | None:
        if isinstance(code := member(reply.message, "error").get("code"), int):
            call.jsonrpc_error = code
        return self._classifier.failure(reply, in_session=request.session is not None)

    async def _conclude(self, relayed: _Relayed, reply: Reply, failed: Failure | None) -> None:
        call, exchange, seen = relayed.call, relayed.exchange, relayed.seen
        if failed and leaves_open(reply):
            await self._give_up(relayed, failed, exchange.exited())
            return
        goes_on = not failed and wants_input(reply)
        if seen and (failed is None or failed.ran):
            result = None if failed or goes_on else reply
            changes = await self._prober.after(seen, exchange, result, failed)
            if seen.is_presumed_harmless:
                call.warning = self.coverage.unread_failure(call.tool)
            if changes or seen.failure:
                await self._observe(relayed, changes, seen.failure)
        async with self._runs.calls.answered(call, looks=call in self._runs.gate_use.watched):
            if goes_on and not call.refusal:
                self._pause(relayed, reply)
            else:
                if self._runs.context.settings.record_results:
                    self._runs.keep_result(call, result_of(reply))
                self._finish(call, failed)

    async def _abandon(self, relayed: _Relayed, cause: str) -> None:
        call, exchange = relayed.call, relayed.exchange
        request, cancelled = exchange.request, exchange.cancelled
        failure = Failure(cause, "other" if cancelled else "transient")
        await self._give_up(relayed, failure, exchange_stopped(exchange, self._cancel_delay))
        if not cancelled:
            await exchange.client.answer(self.tasks.refusal(request, _told(call, failure)))
        late = await exchange.late_reply()  # the server's next probed call waits for this too
        if not cancelled:
            return
        if late and handle_in(request, late):
            late = None  # that task is being cancelled
        elif late and call.refusal:
            late = self.tasks.refusal(request, call.refusal).instead_of(late)
        await exchange.client.answer(late)

    async def _give_up(self, relayed: _Relayed, failure: Failure, proof: Proof | None) -> None:
        """Finish a call that has no answer. With a `proof`, its server may still be at work."""
        call, seen = relayed.call, relayed.seen
        harmless = self.coverage.is_read_only(call.tool) and not seen
        listening = self._late.listen(proof, harmless=harmless) if proof else None
        if seen and failure.ran:
            cause = f"the probes cannot tell what {call.tool} changed: {failure.text}"
            await self._observe(relayed, [], cause)
        self._finish(call, failure, unanswered=listening is not None)
        if listening:
            when_over(listening, lambda: self._runs.release_call(call))
            if seen:
                self._prober.beware_of(seen, until=listening)

    async def _observe(self, relayed: _Relayed, changes: list[Change], failure: str | None) -> None:
        seen = Captured(changes, [Unjudged(failure)] if failure else [])
        claim = Claim(self._runs.calls.owner(relayed.call), relayed.run.id, call=relayed.call)
        await self._runs.observe(claim, seen, "probe")

    def _finish(self, call: Call, failure: Failure | None, unanswered: bool = False) -> None:
        if failure and not failure.ran:
            call.warning = None
        live = self._runs.calls.owner(call)
        may_have_written = failure is None or unanswered or failure.may_have_written
        self._runs.gate_use.conclude(live, call, may_have_written=may_have_written)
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
        return self._naming.run_id(request.as_sent), values.frozen(sameness)

    def _pause(self, relayed: _Relayed, reply: Reply) -> None:
        call, request = relayed.call, relayed.exchange.request
        key = self._round_key(request, member(reply.message, "result").get("requestState"))

        async def expire() -> None:
            await asyncio.sleep(self._limits.call_seconds)
            self._unpause(key)
            self._finish(call, _NO_INPUT)

        self._runs.release_call(call)
        paused = _Paused(relayed.run, call, relayed.seat, asyncio.create_task(expire()))
        self._paused.setdefault(key, []).append(paused)

    def _unpause(self, key: Hashable) -> _Paused:
        paused = self._paused[key].pop(0)
        if not self._paused[key]:
            del self._paused[key]
        return paused


def _told(call: Call, failure: Failure) -> str:
    """A refusal comes before anything else that there is to say."""
    if call.refusal:
        return call.refusal
    if not failure.ran:
        effect = "Nothing was done."
    else:
        effect = "It may have taken effect all the same, so look at the current state first."
    advice = "A retry can help." if failure.outcome == "transient" else "A retry will not help."
    return f"statewatch: the call failed: {failure.text}. {advice} {effect}"
