"""Finding the run that judges a write, or the reason why none may."""

from typing import NamedTuple

from statewatch.core.errors import StatewatchError, Unavailable
from statewatch.core.model import UNATTRIBUTED, Run
from statewatch.runs.attribution import Claim
from statewatch.runs.context import Context, new_id
from statewatch.runs.live import LiveRun
from statewatch.runs.opening import holding_policy
from statewatch.runs.registry import Registry


class Destination(NamedTuple):
    live: LiveRun  # an open run, or else one that is made for this write alone
    objection: str | None  # why it must not commit, whatever it changes


class Writes:
    def __init__(self, context: Context, registry: Registry) -> None:
        self._context, self._registry = context, registry

    async def destination(self, claim: Claim, *, in_held_run: bool) -> Destination:
        live, objection = claim.live, None
        if live is None and claim.run_id:
            live, objection = await self._named(claim.run_id, claim.workflow)
        if live and not live.is_open:
            # It wrote while the run was open, and must not slip past the run's policies.
            if live.enforcing or live.run.per_run:
                objection = f"Its run, {live.run.id}, ended before it committed."
            live = None
        if live is None:
            live = self._lone_write()
        elif live.hold and not in_held_run:
            objection = "It began before its run, which is held in one transaction, was known."
        return Destination(live, objection or self._needs_a_run(live))

    async def _named(self, run_id: str, workflow: str | None) -> tuple[LiveRun | None, str | None]:
        """The run, or else the reason, if any, why a write in its name cannot go unattributed."""
        context = self._context
        try:
            found = await self._registry.find_or_open(run_id, workflow)
        except Unavailable as error:
            # Where nothing is enforced, the ledger's trouble must not become the application's.
            enforced = context.enforcing(context.policies) or self._registry.trials
            return None, str(error) if enforced else None
        except StatewatchError as error:
            return None, str(error)
        if isinstance(found, LiveRun):
            return found, None
        return None, context.bars_late_work(found)

    def _lone_write(self) -> LiveRun:
        context = self._context
        run = Run(new_id("r"), context.settings.agent, UNATTRIBUTED, "transaction")
        return context.bring_to_life(run, context.policies.for_workflow(UNATTRIBUTED))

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
