"""A tool call, from the judgement before it is forwarded to its outcome."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from statewatch.core.errors import Unavailable
from statewatch.core.model import Call, Decision, Outcome, Unjudged, now, valid_traceparent
from statewatch.core.records import Change, Row
from statewatch.policy.reader import Judgement, Query, Reader
from statewatch.runs import rulings
from statewatch.runs.context import Context, new_id
from statewatch.runs.decisions import decide
from statewatch.runs.live import LiveRun
from statewatch.runs.outcomes import outcome_of
from statewatch.runs.refusals import Refusal, refusal_of
from statewatch.runs.turns import Turns


class RunReader:
    """A Reader that touches the database, and a held run's transaction, only when it is asked."""

    def __init__(self, context: Context, live: LiveRun) -> None:
        self._context, self._live = context, live

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        reader: Reader
        async with self._live.reader(self._context.database) as reader:
            return await reader.read(queries)

    async def lock(self, keys: Sequence[str]) -> None:
        """Nothing commits from here."""


class Calls:
    def __init__(self, context: Context, on_done: Callable[[LiveRun], None]) -> None:
        self._context = context
        self._on_done = on_done  # when a call has finished and no more SQL can be its
        self._serial = context.settings.attribution == "serial" and context.new_hold is not None
        self.turns = Turns()
        self._by_trace: dict[str, LiveRun] = {}  # for tagged attribution
        self._graces: dict[Call, asyncio.TimerHandle] = {}  # of unanswered calls
        self.owners: dict[Call, LiveRun] = {}  # until a call is done

    def run_with_trace(self, trace_id: str) -> LiveRun | None:
        return self._by_trace.get(trace_id)

    def add(self, live: LiveRun, tool: str, arguments: Any, traceparent: str | None) -> Call:
        run = live.run
        seq = len(run.calls) + 1
        call = Call(f"c-{seq}", seq, tool, arguments, traceparent=valid_traceparent(traceparent))
        run.calls.append(call)
        live.unfinished[call] = math.inf
        self.owners[call] = live
        for listener in self._context.listeners:
            listener.call_started(run, call)
        return call

    async def judge(self, live: LiveRun, call: Call, *, outside: bool) -> Refusal | None:
        allowed = live.outside_tools
        if outside and allowed is not None and not any(fnmatchcase(call.tool, g) for g in allowed):
            return Refusal("This is a trial, and the tool acts outside the database.")
        judgement = await live.judge.call(call, RunReader(self._context, live))
        if judgement == Judgement() or call.ended_at:
            return None
        decision = Decision(new_id("d"), "call", "error", call)
        await decide(self._context, live, decision, judgement)
        call.decision, call.findings = decision.decision, decision.findings
        self._context.decided(live.run, decision)
        if decision.kept:
            return None
        with suppress(Unavailable):
            await self._context.store.flush()
        return refusal_of(decision, live.enforcing)

    async def admit(self, live: LiveRun, call: Call, *, uses_database: bool) -> Refusal | None:
        """From here until its release, the call's SQL is known to be the run's."""
        if not uses_database or call.ended_at or call in live.in_flight:
            return None
        seconds = self._context.settings.limits.turn_seconds
        if self._serial and not await self.turns.take(live, call, seconds):
            reason = (
                f"Other runs kept it waiting for more than {seconds:g} s (limits.turn_seconds)."
            )
            return Refusal(reason, "transient")
        if not self._serial:
            # SQL carries the trace id, but the span id of the tool server's own span.
            if not call.traceparent or self.run_with_trace(call.traceparent[3:35]) not in (
                None,
                live,
            ):
                call.traceparent = f"00-{os.urandom(16).hex()}-{os.urandom(8).hex()}-01"
            self._by_trace[call.traceparent[3:35]] = live
        live.in_flight.append(call)
        return None

    def refuse(self, live: LiveRun, call: Call, refusal: Refusal) -> None:
        call.refusal, call.refused_as = refusal.of_call(call), refusal.outcome
        if not call.ended_at and call.decision in ("allowed", "would_block"):
            call.decision = "blocked" if refusal.outcome == "blocked" else "error"
        self.finish(live, call, is_error=True)

    def finish(
        self,
        live: LiveRun,
        call: Call,
        *,
        is_error: bool,
        error: str | None = None,
        outcome: Outcome | None = None,
        unanswered: bool = False,
    ) -> None:
        if call.ended_at:
            if not unanswered:  # it was cut short, and its server has answered at last
                self.release(live, call)
            return
        call.ended_at, call.error = now(), error
        call.is_error = is_error or call.refusal is not None
        fallback = outcome_of(call.sqlstates) if call.is_error else "ok"
        call.outcome = call.refused_as or outcome or fallback
        del live.unfinished[call]
        live.last_active = time.monotonic()
        if rulings.is_judged_at_end(live.run):  # a lone call is recorded only with its decisions
            self._context.store.note_call(live.run, call)
        self._context.call_finished(live.run, call)
        if unanswered and call in live.in_flight:
            loop, grace = asyncio.get_running_loop(), self._context.settings.limits.grace_seconds
            self._graces[call] = loop.call_later(grace, self.release, live, call)
        else:
            self.release(live, call)

    def release(self, live: LiveRun, call: Call) -> None:
        if grace := self._graces.pop(call, None):
            grace.cancel()
        self.turns.release(call)
        if call in live.in_flight:
            live.in_flight.remove(call)
            trace_id = (call.traceparent or "")[3:35]
            if self._by_trace.get(trace_id) is live and not live.calls_in_trace(trace_id):
                del self._by_trace[trace_id]
        if call.ended_at and self.owners.pop(call, None):
            self._on_done(live)

    async def observe(
        self, live: LiveRun, call: Call, changes: Sequence[Change], failure: str | None
    ) -> Decision:
        """Judge what a probe saw. It has happened, so it is kept whatever the policies say."""
        decision = Decision(new_id("d"), "probe", "error", call, changes=changes, kept=True)
        decision.policy_digest, decision.committed = live.run.policy_digest, True
        async with live.deciding(changes):
            judgement = await live.judge.commit(changes, RunReader(self._context, live), call)
            if failure:
                judgement.errors.append(Unjudged(failure))
            decision.findings, decision.errors = judgement.findings, judgement.errors
            decision.needs = judgement.approvals
            decision.decision, _ = rulings.rule(judgement, ())
            if (changes or failure) and not live.run.ended_at:
                live.keep(decision, judgement)
                self._context.decided(live.run, decision)
        return decision
