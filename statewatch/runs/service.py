"""The runs of one sidecar, as the doors see them."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

from statewatch.core import values
from statewatch.core.errors import Conflict, Unavailable
from statewatch.core.model import UNATTRIBUTED, Call, Ending, Outcome, Run, Subject
from statewatch.dialogue.formats import Said
from statewatch.policy import PolicySet
from statewatch.runs import dialogues, doubts, endings, guests
from statewatch.runs.attribution import Attribution, Claim
from statewatch.runs.calls import Calls
from statewatch.runs.commits import Commits
from statewatch.runs.conclusions import Conclusions
from statewatch.runs.context import Context, new_id
from statewatch.runs.intents import merged_metadata, state_intents
from statewatch.runs.live import LiveRun
from statewatch.runs.opening import DEFAULT_WORKFLOW, RunRequest, prepare
from statewatch.runs.ports import Captured, PendingCommit
from statewatch.runs.refusals import Refusal
from statewatch.runs.registry import Registry
from statewatch.runs.traces import Traces
from statewatch.runs.turns import Seat
from statewatch.runs.unseen import GateUse
from statewatch.runs.writes import Writes

__all__ = ["RunRequest", "Runs"]


class Runs:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.redaction = context.redaction
        self.registry = Registry(context)
        self.attribution = Attribution(context, self.registry)
        self.calls = Calls(context, self.attribution, lambda live: self.conclusions.call_done(live))
        self.conclusions: Conclusions = Conclusions(context, self.registry, self.calls)
        self.gate_use = GateUse(self.registry)
        self.traces = Traces(context, self.registry)  # a sidecar makes it one of the listeners
        self.draining = False  # the sidecar is stopping, and starts nothing new
        self._writes = Writes(context, self.registry, self.attribution)
        self._commits = Commits(context)

    def active_calls(self) -> int:
        return sum(len(live.unfinished) for live in self.registry.all())

    # The two ways in for changes.

    async def propose(
        self, claim: Claim, pending: PendingCommit, *, vetoed: bool = False
    ) -> Refusal | None:
        """Judge a pending commit, then commit it or say why not. The caller rolls back.

        One that is `vetoed` is judged and recorded, but refused whatever the policies say.
        """
        live, objection = await self._writes.destination(
            claim, in_held_run=pending.in_held_run, xid=pending.xid
        )
        if claim.rivals and not objection:
            resolution = await doubts.resolve(live, claim.rivals, pending)
            if resolution is doubts.Resolution.REFUSED:
                doubts.tell(self.attribution.calls_of(live, claim), pending.captured.changes)
            if resolution.is_refusal:
                nobody = self._writes.nobodys().live
                return await self._commits.refuse(nobody, (), pending.captured, doubts.REFUSAL)
            vetoed |= resolution is doubts.Resolution.BLOCKED
            if resolution is doubts.Resolution.NOBODYS:
                live, objection = self._writes.nobodys()
            elif not live.takes_writes:  # it has ended while the doubt was weighed
                live, objection = await self._writes.destination(claim, in_held_run=False)
        calls = self.attribution.calls_of(live, claim)
        refusal: Refusal | None
        if objection:
            refusal = await self._commits.refuse(live, calls, pending.captured, Refusal(objection))
        else:
            refusal = await self._commits.propose(live, calls, pending, vetoed=vetoed)
        if refusal:
            await guests.leave(self.context, live)
        return refusal

    async def observe(self, claim: Claim, captured: Captured, subject: Subject) -> None:
        """Judge changes that have happened. Those of no run, or of an ended one, are let go."""
        if live := self.attribution.place(claim):
            calls = self.attribution.calls_of(live, claim)
            await self._commits.observe(live, calls, captured, subject)

    async def may_be_of_held_run(self, claim: Claim) -> bool:
        return await self._writes.may_be_of_held_run(claim)

    async def note_denial(self, claim: Claim, statements: Sequence[str]) -> None:
        """PostgreSQL has refused a write, so that it never came to a commit."""
        live, _ = await self._writes.destination(claim, in_held_run=True)
        self._commits.denied(live, self.attribution.calls_of(live, claim), statements)
        await guests.leave(self.context, live)

    # Runs.

    async def open(self, request: RunRequest) -> Run:
        if self.draining:
            raise Unavailable("This sidecar is shutting down.")
        live = prepare(self.context, request, "api", check_workflow=True)
        await self.registry.add(live)
        return live.run

    async def join(
        self, run_id: str | None, workflow: str | None, traceparent: str | None = None
    ) -> Run:
        """The run of an MCP call: an open one, a new implicit one, or one for this call alone."""
        if run_id:
            found = await self._run_of_call(run_id, workflow, traceparent)
            if isinstance(found, LiveRun):
                return found.run
            live = self._heir_of(found, traceparent)
        else:
            request = RunRequest(workflow or DEFAULT_WORKFLOW, traceparent=traceparent)
            live = prepare(self.context, request, "call", check_workflow=workflow is not None)
        await self.registry.add(live)
        return live.run

    async def get(self, run_id: str) -> Run:
        live = self.registry.get(run_id)
        if live is None:
            return await self.registry.ended(run_id)
        return await asyncio.shield(live.conclusion) if live.conclusion else live.run

    async def live(self, run_id: str) -> Run:
        run = await self.get(run_id)
        if run.ending:
            raise Conflict(f"Run {run_id} has ended.")
        return run

    async def amend(
        self, run_id: str, params: Mapping[str, Any], *, intents: Any = None, metadata: Any = None
    ) -> Run:
        """Set params, replace the intents and add to the metadata: all of that, or nothing."""
        if params or intents is not None:
            await self._keep_order(run_id, with_guests=intents is not None)
        run = await self.live(run_id)
        for name, value in params.items():
            known = run.params.get(name)
            if known is not None and values.frozen(known) != values.frozen(value):
                raise Conflict(f"The param {name} of run {run_id} is already set.")
        live = self._open_run(run_id)
        live.judge.check_params(params)
        new = {name: value for name, value in params.items() if run.params.get(name) is None}
        self.context.sizes.add_params(run, new)
        merged = run.metadata if metadata is None else merged_metadata(run.metadata, metadata)
        restated = intents is not None and state_intents(self.context, live, intents)
        live.last_active = time.monotonic()
        if params or restated or merged != run.metadata:
            run.params.update(params)
            run.metadata = merged
            self.context.store.note_params(run)
        if restated or (params and self.context.shares_runs):
            # A guest, or a sidecar that took the run over, could pass it without them.
            with suppress(Unavailable):
                await self.context.store.flush()
        if restated and live.takes_writes:  # so that later guests are known to have judged by them
            await guests.catch_up(self.context, live)
        return run

    async def add_messages(self, run_id: str, said: Sequence[Said]) -> Run:
        await self._keep_order(run_id)
        run = await self.live(run_id)
        dialogues.add_messages(self.context, self._open_run(run_id), said)
        with suppress(Unavailable):  # whoever takes the run over judges what the ledger has
            await self.context.store.flush()
        return run

    async def check(self, run_id: str) -> Run:
        live = self.registry.get(run_id)
        if live and live.takes_writes:
            return await endings.judged_now(self.context, live)
        return await self.get(run_id)

    async def finish(
        self,
        run_id: str,
        ending: Ending,
        reply: str | None = None,
        cost_usd: Decimal | None = None,
        *,
        said: Sequence[Said] = (),
        intents: Any = None,
        wait: bool = True,
    ) -> Run:
        """Without `wait`, a run that has to settle comes back with no verdict yet."""
        if said or intents is not None:
            await self._keep_order(run_id, with_guests=intents is not None)
        live = self.registry.get(run_id)
        if live and live.is_open:
            if intents is not None and state_intents(self.context, live, intents):
                self.context.store.note_params(live.run)
            dialogues.add_messages(self.context, live, said)
            live.run.reply, live.run.cost_usd = reply, cost_usd
            self.conclusions.settle(live, ending)
        if live and wait:
            await live.settled.wait()
        return await self.get(run_id)

    # Calls.

    def offers(self, run_id: str | None, workflow: str | None, tool: str) -> bool:
        if live := self.registry.get(run_id or ""):
            policies: PolicySet = live.policies
        else:
            policies = self.context.policies.for_workflow(workflow or DEFAULT_WORKFLOW)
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
        vetoed: bool = False,
        seat: Seat | None = None,
    ) -> Call:
        """Judge a call and wait for its turn. One that comes back with a `refusal` has finished.

        `outside` says that the tool acts outside the database. If a `vetoed` call breaks a rule,
        it is refused whatever the policy's mode.
        """
        await self._keep_order(run.id)
        live = self._open_run(run.id)
        call = self.calls.add(live, tool, arguments, traceparent)
        lack = self.context.sizes.add_call(run, call)
        try:
            if self.draining:
                refusal: Refusal | None = Refusal("The sidecar is shutting down.", "transient")
            elif outside and self.registry.trials and not run.is_whole_job:
                refusal = Refusal("A trial is running, and this call names no rehearsal.")
            else:
                refusal = await self.calls.judge(
                    live, call, outside=outside, vetoed=vetoed, lack=lack
                )
            if refusal:
                self.calls.refuse(call, refusal)
            else:
                await self.calls.admit(live, call, seat, uses_database=uses_database)
        except asyncio.CancelledError:
            self.calls.finish(call, is_error=True, error="cancelled", outcome="other")
            raise
        return call

    async def start_unlisted(
        self,
        method: str,
        run_id: str | None,
        workflow: str | None,
        *,
        opens: bool,
        traceparent: str | None,
        seat: Seat | None,
    ) -> Call:
        """Take a turn for a request that is no tool call, but may run SQL. No rule on calls
        sees it, and it is not recorded; its commits are. It is finished like any call.

        `opens` says whether it begins the run that it names, if nobody has.
        """
        found: LiveRun | Run | None = None
        if run_id and (opens or self.registry.get(run_id)):
            found = await self._run_of_call(run_id, workflow, traceparent)
        if isinstance(found, LiveRun):
            live = found
        else:
            live = self._heir_of(found, traceparent) if found else self._lone_request(workflow)
            await self.registry.add(live)
        call = self.calls.add_unlisted(live, method, traceparent)
        try:
            await self.calls.admit(live, call, seat, uses_database=True)
        except asyncio.CancelledError:
            self.calls.finish(call, is_error=True)
            raise
        return call

    async def resume_call(
        self, call: Call, seat: Seat | None, *, uses_database: bool = True
    ) -> None:
        """Take a turn again for a call that released it to ask the user something."""
        if live := self.calls.owner(call):
            await self.calls.admit(live, call, seat, uses_database=uses_database)
        else:
            call.refusal = Refusal("It waited for too long, or its run has ended.").of_call(call)

    def keep_result(self, call: Call, result: Any) -> None:
        """What the tool answered. It must come before `finish_call`, which records the call."""
        if (live := self.calls.owner(call)) and not (call.ended_at or call.refusal):
            dialogues.keep_result(self.context, live, call, result)

    def finish_call(
        self,
        call: Call,
        *,
        is_error: bool,
        error: str | None = None,
        outcome: Outcome | None = None,
        unanswered: bool = False,
    ) -> None:
        """`unanswered` says that its tool server may still be working on it."""
        self.calls.finish(
            call, is_error=is_error, error=error, outcome=outcome, unanswered=unanswered
        )

    def release_call(self, call: Call) -> None:
        """Pass the turn on: the server has answered at last, or waits for the user."""
        self.calls.release(call)

    @contextmanager
    def probing(self, call: Call) -> Iterator[None]:
        """While a probed call runs. A run that ends meanwhile cannot know what it changed."""
        live = self.calls.owner(call)
        probing = live.probing if live else set()
        probing.add(call)
        try:
            yield
        finally:
            probing.remove(call)

    async def _keep_order(self, run_id: str, *, with_guests: bool = False) -> None:
        """Commits that are seen late must still be judged by what the run was when it made them."""
        feed, live = self.context.feed, self.registry.get(run_id)
        if feed and live and live.is_open and live.run.is_whole_job:
            await feed.keep_order(live)
        if with_guests and live and live.is_open:
            await guests.catch_up(self.context, live)

    def _open_run(self, run_id: str) -> LiveRun:
        live = self.registry.get(run_id)
        if live is None or not live.is_open:
            raise Conflict(f"Run {run_id} has ended.")
        return live

    async def _run_of_call(
        self, run_id: str, workflow: str | None, traceparent: str | None
    ) -> LiveRun | Run:
        found = await self.registry.find_or_open(run_id, workflow, traceparent)
        return found.run if isinstance(found, LiveRun) and not found.is_open else found

    def _heir_of(self, ended: Run, traceparent: str | None) -> LiveRun:
        if reason := self.context.bars_late_work(ended):
            raise Conflict(reason)
        return self.context.heir_of(ended, "call", traceparent)

    def _lone_request(self, workflow: str | None) -> LiveRun:
        context, workflow = self.context, workflow or UNATTRIBUTED
        run = Run(new_id("r"), context.settings.agent, workflow, "call")
        return context.bring_to_life(run, context.policies.for_workflow(workflow))
