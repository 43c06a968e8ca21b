"""A tool call, from the judgement before it is forwarded to its outcome."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from statewatch.core.errors import Unavailable
from statewatch.core.model import Call, Outcome, Unjudged, now, valid_traceparent
from statewatch.policy.reader import Judgement
from statewatch.runs import guests
from statewatch.runs.attribution import NEVER_ITS_TURN, Attribution
from statewatch.runs.context import Context
from statewatch.runs.decisions import Question, decide
from statewatch.runs.live import LiveRun
from statewatch.runs.outcomes import outcome_of
from statewatch.runs.ports import Captured
from statewatch.runs.readers import RunReader
from statewatch.runs.refusals import Refusal, refusal_of
from statewatch.runs.turns import Seat
from statewatch.runs.unseen import warn


class Calls:
    """A call is *finished* when it has its outcome, and *done* when no more SQL can be its."""

    def __init__(
        self, context: Context, attribution: Attribution, on_done: Callable[[LiveRun], None]
    ) -> None:
        self._context, self._attribution, self._on_done = context, attribution, on_done
        # The run of each call that is not done.
        self._owners: dict[Call, LiveRun] = {}
        # For each call that finished unanswered: when it loses its turn, and then when it is done.
        self._timers: dict[Call, asyncio.TimerHandle] = {}

    def owner(self, call: Call) -> LiveRun | None:
        return self._owners.get(call)

    def add(self, live: LiveRun, tool: str, arguments: Any, traceparent: str | None) -> Call:
        run = live.run
        seq = run.calls[-1].seq + 1 if run.calls else 1
        call = Call(f"c-{seq}", seq, tool, arguments, traceparent=valid_traceparent(traceparent))
        run.calls.append(call)
        live.unfinished[call] = math.inf  # its time runs only once it is admitted
        self._owners[call] = live
        for listener in self._context.listeners:
            listener.call_started(run, call)
        return call

    def add_unlisted(self, live: LiveRun, method: str, traceparent: str | None) -> Call:
        call = Call(method, 0, method, {}, traceparent=valid_traceparent(traceparent))
        live.unfinished[call] = math.inf
        self._owners[call] = live
        return call

    async def judge(
        self, live: LiveRun, call: Call, *, outside: bool, vetoed: bool, lack: Unjudged | None
    ) -> Refusal | None:
        """`lack` says why its run had no room for its arguments."""
        if outside and not _may_act_outside(live, call.tool):
            return Refusal("This is a trial, and the tool acts outside the database.")
        reader = RunReader(self._context.database, live)
        unknown = await guests.catch_up(self._context, live) if live.judge.selects_calls else []
        judgement = Judgement(errors=[lack]) if lack else await live.judge.call(call, reader)
        judgement.errors += unknown
        if judgement.is_clear or call.ended_at:
            return None
        question = Question(live, "call", call, Captured(), vetoed)
        decision = await decide(self._context, question, judgement)
        call.decision, call.findings = decision.decision, decision.findings
        if decision.kept:
            self._context.decided(live.run, decision)
            return None
        refusal = refusal_of(decision, live.enforcing)
        self._context.decided(live.run, replace(decision, told=refusal.of_call(call)))
        with suppress(Unavailable):
            await self._context.store.flush()
        return refusal

    async def admit(
        self, live: LiveRun, call: Call, seat: Seat | None, *, uses_database: bool
    ) -> None:
        """Let the call run, once its SQL can be told from that of other runs; or refuse it."""
        refusal = None
        if uses_database and not call.ended_at and call not in live.in_flight:
            refusal = await self._attribution.admit(live, call, seat)
        if call.ended_at:
            refusal = Refusal("Its run has ended.")
        if refusal:
            self.refuse(call, refusal)
        else:
            live.unfinished[call] = time.monotonic()

    def refuse(self, call: Call, refusal: Refusal) -> None:
        call.refusal, call.refused_as = refusal.of_call(call), refusal.outcome
        if not call.ended_at and call.decision in ("allowed", "would_block"):
            call.decision = "blocked" if refusal.outcome == "blocked" else "error"
        self.finish(call, is_error=True)

    def finish(
        self,
        call: Call,
        *,
        is_error: bool,
        error: str | None = None,
        outcome: Outcome | None = None,
        unanswered: bool = False,
    ) -> None:
        """`unanswered` says that its tool server may still be working on it."""
        live = self._owners.get(call)
        if live is None:
            return
        if call.ended_at:
            if not unanswered:  # it was cut short, and its server has answered at last
                self.release(call)
            return
        call.ended_at, call.error = now(), self._context.sizes.add_error(live.run, error)
        call.is_error = is_error or call.refusal is not None
        fallback = outcome_of(call.sqlstates) if call.is_error else "ok"
        call.outcome = call.refused_as or outcome or fallback
        del live.unfinished[call]
        if self._attribution.is_waiting(call):
            live.handicaps.add(NEVER_ITS_TURN)
        if call.warning:
            warn(live, call.warning)
        live.last_active = time.monotonic()
        if call.is_listed:
            if live.run.is_whole_job:  # a lone call is recorded only with its decisions
                self._context.store.note_call(live.run, call)
            self._context.call_finished(live.run, call)
        if unanswered and call in live.in_flight:
            live.unanswered.add(call)
            self._after(self._context.settings.limits.grace_seconds, self._straggle, call)
        else:
            self.release(call)

    @asynccontextmanager
    async def answered(self, call: Call, *, looks: bool = False) -> AsyncIterator[None]:
        """Around the finishing of a call whose SQL may have passed another sidecar's gate.

        A refusal there is the call's too. With `looks`, it looks even if nothing can be refused.
        """
        live = self._owners.get(call)
        if live and call in live.in_flight and (live.enforcing or live.hold or looks):
            await guests.catch_up(self._context, live)
        yield
        if live:
            await guests.share_outcome(self._context, live)

    def release(self, call: Call) -> None:
        """No SQL is the call's from here on, unless it is admitted again."""
        live = self._owners.get(call)
        if live is None:
            return
        if timer := self._timers.pop(call, None):
            timer.cancel()
        live.unanswered.discard(call)
        self._attribution.release(live, call)
        if call.ended_at:
            del self._owners[call]
            self._on_done(live)

    def cut_short(self, live: LiveRun) -> None:
        """Finish the calls of a run that is ending."""
        error = "the run ended before this call did"
        for call in list(live.unfinished):
            if call in live.probing:
                live.errors.append(Unjudged(f"the probes cannot tell what {call.id} did: {error}"))
            self.finish(call, is_error=True, error=error, unanswered=True)

    def _straggle(self, call: Call) -> None:
        """Its grace is over. Other runs go on, though it may still write."""
        live = self._owners[call]
        self._attribution.straggle(live, call)
        self._after(self._context.settings.limits.late_seconds, self.release, call)
        self._on_done(live)

    def _after(self, seconds: float, then: Callable[[Call], None], call: Call) -> None:
        self._timers[call] = asyncio.get_running_loop().call_later(seconds, then, call)


def _may_act_outside(live: LiveRun, tool: str) -> bool:
    allowed = live.outside_tools
    return allowed is None or any(fnmatchcase(tool, glob) for glob in allowed)
