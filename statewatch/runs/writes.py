"""Finding the run that judges a write, or the reason why none may."""

from contextlib import suppress
from typing import NamedTuple

from statewatch.core.errors import Conflict, NotFound, StatewatchError, Unavailable
from statewatch.core.model import UNATTRIBUTED, Run
from statewatch.runs import guests
from statewatch.runs.attribution import Attribution, Claim
from statewatch.runs.context import Context, is_made_here, new_id
from statewatch.runs.live import LiveRun
from statewatch.runs.opening import holding_policy
from statewatch.runs.registry import Registry

_SEVERAL_RUNS = "It has writes of several runs. End each request's transaction."


class Destination(NamedTuple):
    live: LiveRun  # an open run, or else one that is made for this write alone
    objection: str | None  # why it must not commit, whatever it changes


class Writes:
    def __init__(self, context: Context, registry: Registry, attribution: Attribution) -> None:
        self._context, self._registry, self._attribution = context, registry, attribution

    async def destination(
        self, claim: Claim, *, in_held_run: bool, xid: str | None = None
    ) -> Destination:
        # Runs that are open here can be told of the doubt. Any other would miss its write.
        if len(claim.writers) > 1 and not all(map(self._registry.get, claim.writers)):
            return Destination(self._lone_write(), _SEVERAL_RUNS)
        try:
            found = claim.live or await self._named(claim, xid)
        except StatewatchError as error:
            return Destination(self._lone_write(), str(error))
        if found is None:
            live = self._lone_write()
        elif isinstance(found, Run):
            if objection := self._context.bars_late_work(found):
                return Destination(self._lone_write(), objection)
            live = self._context.heir_of(found, "transaction")
        elif not found.takes_writes:
            if found.enforcing or found.run.per_run:
                objection = f"Its run, {found.run.id}, ended before it committed."
                return Destination(self._lone_write(), objection)
            live = self._context.heir_of(found.run, "transaction")
        elif found.is_guest and found.run.per_run:
            objection = f"Run {found.run.id} is held in one transaction by another sidecar."
            return Destination(found, objection)
        elif found.hold and not in_held_run:
            objection = "It began before its run, which is held in one transaction, was known."
            return Destination(found, objection)
        else:
            live = found
        return Destination(live, self._needs_a_run(live))

    def nobodys(self) -> Destination:
        """For a write that is not to be counted in any run."""
        live = self._lone_write()
        return Destination(live, self._needs_a_run(live))

    async def may_be_of_held_run(self, claim: Claim) -> bool:
        """Whether the run that it comes from, open or ended, is a held one. It opens none."""
        runs = [live.run for live in [claim.live, *claim.rivals] if live]
        with suppress(StatewatchError):
            run_id = None if claim.live else await self._run_id_of(claim)
            if run_id and not self._registry.get(run_id):
                runs.append(await self._registry.recorded(run_id))
        return any(run.per_run for run in runs)

    async def _named(self, claim: Claim, xid: str | None) -> LiveRun | Run | None:
        """The run that it names, which may have ended. Raises if it must not go unattributed."""
        try:
            run_id = await self._run_id_of(claim)
            if run_id is None:
                return None
            is_local = self._registry.knows(run_id)
            elsewhere = None if is_local else await guests.as_guest(self._context, run_id, xid)
            is_from_relay = claim.is_tagged or not claim.run_id
            if is_from_relay and is_made_here(run_id) and not (is_local or elsewhere):
                return await self._ended_or_lone_call(run_id)
            return elsewhere or await self._registry.find_or_open(run_id, claim.workflow)
        except Unavailable:
            # Where nothing is enforced, the ledger's trouble must not become the application's.
            if self._context.enforcing(self._context.policies) or self._registry.trials:
                raise
            return None

    async def _ended_or_lone_call(self, run_id: str) -> LiveRun | Run | None:
        """The relay also names the run of a lone call, which may be elsewhere or forgotten."""
        with suppress(NotFound):
            run = await self._registry.recorded(run_id)
            if run.ending:
                return run
            if run.is_whole_job:
                raise Conflict(f"Run {run_id} belongs to another sidecar.")
        workflow = await guests.workflow_of_lone_call(self._context, run_id)
        return self._lone_write(workflow) if workflow else None

    async def _run_id_of(self, claim: Claim) -> str | None:
        """The ledger knows best, since another sidecar's run may have entered the trace since."""
        if claim.writers or claim.run_id:
            return claim.writers[0] if claim.writers else claim.run_id
        trace_id, shared = claim.trace_id, None
        if trace_id and self._attribution.tags_count:
            shared = await guests.run_id_of_trace(self._context, trace_id)
        return shared or self._attribution.run_id_of_trace(trace_id)

    def _lone_write(self, workflow: str = UNATTRIBUTED) -> LiveRun:
        context = self._context
        run = Run(new_id("r"), context.settings.agent, workflow, "transaction")
        return context.bring_to_life(run, context.policies.for_workflow(workflow))

    def _needs_a_run(self, live: LiveRun) -> str | None:
        """Why a write that names no run, or comes from a call that names none, is refused."""
        run, settings = live.run, self._context.settings
        if self._registry.trials and not run.is_whole_job:
            return "A trial is running, and this write names no rehearsal. Pass on STATEWATCH_RUN."
        if settings.mode == "observe":
            return None
        if run.workflow == UNATTRIBUTED and settings.unattributed == "block":
            return "This write belongs to no open run, and the config says `unattributed: block`."
        if not run.is_whole_job and (name := holding_policy(live.policies, live.enforcing)):
            return f"This write belongs to no open run, and the policy {name} needs one."
        return None
