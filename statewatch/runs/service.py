"""The runs of one sidecar, as the doors see them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

from statewatch.core import values
from statewatch.core.errors import Conflict, LimitExceeded, NotFound, Unavailable
from statewatch.core.model import (
    UNATTRIBUTED,
    Call,
    Decision,
    Ending,
    Origin,
    Outcome,
    Run,
    Unjudged,
)
from statewatch.core.records import Change
from statewatch.policy import PolicySet
from statewatch.runs import endings
from statewatch.runs.calls import Calls
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.opening import DEFAULT_WORKFLOW, RUN_ID, RunRequest, prepare
from statewatch.runs.refusals import Refusal

__all__ = ["RunRequest", "Runs"]

_RECENT_RUNS, _RECENT_SIZE = 128, 200  # ended runs kept in memory, if this small


class Runs:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.redaction = context.redaction
        self.calls = Calls(context, self._call_done)
        self.open_runs: dict[str, LiveRun] = {}
        self.held_runs: set[LiveRun] = set()
        self.trial_count = 0
        self.draining = False
        self._opening: dict[str, asyncio.Event] = {}
        self._recent: OrderedDict[str, Run] = OrderedDict()  # the ledger may not have them yet

    @property
    def policies(self) -> PolicySet:
        return self.context.policies

    @property
    def open_count(self) -> int:
        return len(self.open_runs)

    @property
    def held_count(self) -> int:
        """A run that has lost its transaction stays open, to refuse its SQL, but takes no slot."""
        return sum(not (live.hold and live.hold.is_lost) for live in self.held_runs)

    def active_calls(self) -> int:
        return sum(len(live.unfinished) for live in self.open_runs.values())

    async def open(self, request: RunRequest) -> Run:
        if self.draining:
            raise Unavailable("This sidecar is shutting down.")
        return (await self._open(request, "api")).run

    async def join(
        self, run_id: str | None, workflow: str | None, traceparent: str | None = None
    ) -> Run:
        """The run of an MCP call: an open one, a new implicit one, or one for this call alone."""
        found = await self.find_or_open(run_id, workflow, traceparent) if run_id else None
        if isinstance(found, LiveRun):
            return found.run
        if found and found.origin == "implicit":
            workflow = found.workflow  # going quiet for a while must not switch its checks off
        elif found:
            if reason := self.context.bars_late_work(found):
                raise Conflict(reason)
            workflow = UNATTRIBUTED
        request = RunRequest(workflow or DEFAULT_WORKFLOW, traceparent=traceparent)
        return (await self._open(request, "call", named=workflow is not None and not found)).run

    async def find_or_open(
        self, run_id: str, workflow: str | None, traceparent: str | None = None
    ) -> LiveRun | Run:
        """The open run with this id, opened now if nobody has; or the run, if it has ended."""
        while opening := self._opening.get(run_id):
            await opening.wait()
        if live := self.open_runs.get(run_id):
            return live.run if live.ending else live
        if run_id in self._recent:
            return self._recent[run_id]
        request = RunRequest(workflow or DEFAULT_WORKFLOW, run_id, traceparent=traceparent)
        try:
            return await self._open(request, "implicit", named=workflow is not None)
        except Conflict:
            stored = await self.context.store.load_run(run_id)
            if not (stored and stored.ending):
                raise Conflict(f"Run {run_id} belongs to another sidecar.") from None
            self._remember(stored)
            return stored

    async def get(self, run_id: str) -> Run:
        if live := self.open_runs.get(run_id):
            return await asyncio.shield(live.ending) if live.ending else live.run
        run = self._recent.get(run_id)
        if run is None and RUN_ID.fullmatch(run_id):
            run = await self.context.store.load_run(run_id)
        if run is None:
            raise NotFound(f"There is no run {run_id!r}. Open one with POST /v1/runs.")
        if not run.ending:
            raise Conflict(f"Run {run_id} belongs to another sidecar.")
        return run

    async def live(self, run_id: str) -> Run:
        run = await self.get(run_id)
        if run.ending:
            raise Conflict(f"Run {run_id} has ended.")
        return run

    async def set_params(self, run_id: str, params: Mapping[str, Any]) -> Run:
        run = await self.live(run_id)
        for name, value in params.items():
            known = run.params.get(name)
            if known is not None and values.frozen(known) != values.frozen(value):
                raise Conflict(f"The param {name} of run {run_id} is already set.")
        live = self.open_runs[run_id]
        live.judge.check_params(params)
        live.last_active = time.monotonic()
        run.params.update(params)
        self.context.store.note_params(run)
        return run

    async def check(self, run_id: str) -> Run:
        run = await self.get(run_id)
        return run if run.ending else await endings.judged_now(self.context, self.open_runs[run_id])

    async def finish(
        self, run_id: str, ending: Ending, reply: str | None = None, cost_usd: Decimal | None = None
    ) -> Run:
        live = self.open_runs.get(run_id)
        if live and not live.ending:
            live.run.reply, live.run.cost_usd = reply, cost_usd
            self.end(live, ending)
        return await self.get(run_id)

    def end(self, live: LiveRun, ending: Ending) -> None:
        """Stop new calls and commits at once; the judging follows. The first ending wins."""
        if not live.ending:
            live.run.ending = ending
            live.ending = asyncio.create_task(self._end(live))

    def offers(self, run_id: str | None, workflow: str | None, tool: str) -> bool:
        live = self.open_runs.get(run_id or "")
        policies = (
            live.policies if live else self.policies.for_workflow(workflow or DEFAULT_WORKFLOW)
        )
        enforcing = self.context.enforcing(policies)
        return not any(policy.name in enforcing for policy in policies.refusing_tool(tool))

    async def start_call(
        self,
        run: Run,
        tool: str,
        arguments: Any,
        *,
        uses_database: bool = True,
        outside: bool = False,
        traceparent: str | None = None,
    ) -> Call:
        """Judge a call and wait for its turn. One that comes back with a `refusal` has finished."""
        live = self.open_runs.get(run.id)
        if live is None or live.ending:
            raise Conflict(f"Run {run.id} has ended.")
        call = self.calls.add(live, tool, arguments, traceparent)
        try:
            if self.draining:
                refusal: Refusal | None = Refusal("The sidecar is shutting down.", "transient")
            elif outside and self.trial_count and run.origin == "call":
                refusal = Refusal("A trial is running, and this call names no rehearsal.")
            else:
                refusal = await self.calls.judge(live, call, outside=outside)
            await self._admit(live, call, refusal, uses_database)
        except asyncio.CancelledError:
            await self.finish_call(run, call, is_error=True, error="cancelled", outcome="other")
            raise
        return call

    async def resume_call(self, run: Run, call: Call, *, uses_database: bool = True) -> Call:
        """Take a turn again for a call that released it to ask the user something."""
        if live := self.calls.owners.get(call):
            await self._admit(live, call, None, uses_database)
        else:
            call.refusal = Refusal("It waited for too long, or its run has ended.").of_call(call)
        return call

    async def finish_call(
        self,
        run: Run,
        call: Call,
        *,
        is_error: bool,
        error: str | None = None,
        outcome: Outcome | None = None,
        unanswered: bool = False,
    ) -> Call:
        if live := self.calls.owners.get(call):
            self.calls.finish(
                live, call, is_error=is_error, error=error, outcome=outcome, unanswered=unanswered
            )
        return call

    def release_call(self, call: Call) -> None:
        """Pass the turn on: the server has answered at last, or waits for the user."""
        if live := self.calls.owners.get(call):
            self.calls.release(live, call)

    @contextmanager
    def probing(self, call: Call) -> Iterator[None]:
        """While a probed call runs. A run that ends meanwhile cannot know what it changed."""
        live = self.calls.owners.get(call)
        probing = live.probing if live else set()
        probing.add(call)
        try:
            yield
        finally:
            probing.remove(call)

    async def observe(
        self, run: Run, call: Call, changes: Sequence[Change], failure: str | None = None
    ) -> Decision:
        live = self.calls.owners.get(call) or self.open_runs.get(run.id)
        if live is None:
            raise Conflict(f"Run {run.id} has ended.")
        return await self.calls.observe(live, call, changes, failure)

    def forget_all(self) -> None:
        """After the lease was lost: whoever claims these runs will end them from the ledger."""
        for live in [live for live in self.open_runs.values() if not live.ending]:
            live.run.ending, live.run.verdict = "abandoned", "error"
            live.ending = asyncio.create_task(self._abandon(live))

    async def _open(self, request: RunRequest, origin: Origin, *, named: bool = True) -> LiveRun:
        context = self.context
        live = prepare(context, request, origin, check_workflow=named)
        run = live.run
        if run.id in self.open_runs or run.id in self._opening or run.id in self._recent:
            raise Conflict(f"There is already a run {run.id}.")
        if run.per_run and self.held_count >= (most := context.settings.limits.held_transactions):
            raise LimitExceeded(
                f"{most} runs already hold a transaction (limits.held_transactions). "
                "Try again when one has finished."
            )
        self._count(live, +1)
        if origin != "call":
            self._opening[run.id] = asyncio.Event()
            try:
                await context.store.open_run(run)
            except BaseException:
                self._count(live, -1)
                raise
            finally:
                self._opening.pop(run.id).set()
        if run.per_run and context.new_hold:
            live.hold = context.new_hold()
        self.open_runs[run.id] = live
        context.opened(run)
        return live

    def _count(self, live: LiveRun, step: int) -> None:
        if live.run.per_run:
            (self.held_runs.add if step > 0 else self.held_runs.remove)(live)
        self.trial_count += step * (live.outside_tools is not None)

    async def _admit(
        self, live: LiveRun, call: Call, refusal: Refusal | None, uses_database: bool
    ) -> None:
        refusal = refusal or await self.calls.admit(live, call, uses_database=uses_database)
        if call.ended_at:
            refusal = Refusal("Its run has ended.")
        if refusal:
            self.calls.refuse(live, call, refusal)
        else:
            live.unfinished[call] = time.monotonic()

    def _call_done(self, live: LiveRun) -> None:
        if live.run.origin != "call" or live.ending:
            return
        if live.run.decisions or live.busy:
            self.end(live, "completed")
        elif self.open_runs.pop(live.run.id, None):
            self.context.dropped(live.run)

    def _cut_calls_short(self, live: LiveRun) -> None:
        for call in list(live.unfinished):
            error = "the run ended before this call did"
            if call in live.probing:
                live.errors.append(Unjudged(f"the probes cannot tell what {call.id} did: {error}"))
            self.calls.finish(live, call, is_error=True, error=error, unanswered=True)

    async def _end(self, live: LiveRun) -> Run:
        run = live.run
        try:
            await live.settled()
            self._cut_calls_short(live)
            if run.origin == "call":
                for call in run.calls:
                    self.context.store.note_call(run, call)
            await endings.end(self.context, live)
            with suppress(Unavailable):  # the ending stays queued, and is written later
                await self.context.store.flush()
        finally:
            self._count(live, -1)
            del self.open_runs[run.id]
        self._remember(run)
        return run

    async def _abandon(self, live: LiveRun) -> Run:
        try:
            self._cut_calls_short(live)
            if live.hold:
                await live.hold.close()
        finally:
            self._count(live, -1)
            del self.open_runs[live.run.id]
        self.context.dropped(live.run)
        return live.run

    def _remember(self, run: Run) -> None:
        size = len(run.calls) + sum(1 + len(decision.changes) for decision in run.decisions)
        if run.origin != "call" and size <= _RECENT_SIZE:
            self._recent[run.id] = run
            if len(self._recent) > _RECENT_RUNS:
                self._recent.popitem(last=False)
