"""Which run a transaction belongs to, and what becomes of its commit."""

from dataclasses import dataclass

from statewatch.core.errors import StatewatchError
from statewatch.core.model import UNATTRIBUTED, Run
from statewatch.runs.commits import Commits
from statewatch.runs.context import new_id
from statewatch.runs.live import LiveRun
from statewatch.runs.opening import holding_policy
from statewatch.runs.ports import Captured, Transaction
from statewatch.runs.refusals import Refusal
from statewatch.runs.service import Runs


@dataclass(slots=True)
class Claim:
    """What is known of a transaction's run."""

    run_id: str | None = None  # from the connection's options or, if tags count, from a tag
    workflow: str | None = None  # for a run that `run_id` opens
    trace_id: str | None = None
    live: LiveRun | None = None  # once it has written, this never changes


class Writes:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._context = runs.context
        self._commits = Commits(runs.context)
        # Under serial attribution tags name no run, since the model may be writing the SQL.
        self.tagged = runs.context.settings.attribution == "tagged"

    @property
    def any_held(self) -> bool:
        return bool(self._runs.held_runs)

    def run_now(self, claim: Claim) -> LiveRun | None:
        """The run that a transaction would belong to if it began to write now."""
        if claim.run_id:
            live = self._runs.open_runs.get(claim.run_id)
        elif self.tagged:
            live = self._runs.calls.run_with_trace(claim.trace_id or "")
        else:
            live = self._runs.calls.turns.holder
        if live and live.ending and not self._context.bars_late_work(live.run):
            return None  # a late write is nobody's
        return live

    async def commit(
        self, claim: Claim, captured: Captured, transaction: Transaction, *, held: bool
    ) -> Refusal | None:
        """Commit, or say why not. `held` is whether this is a turn in its run's transaction."""
        live, reason = claim.live, None
        if live is None and claim.run_id:
            live, reason = await self._named(claim.run_id, claim.workflow)
        if live and live.ending:
            # It wrote while the run was open, and must not slip past the run's policies.
            if live.enforcing or live.run.per_run:
                reason = f"Its run, {live.run.id}, ended before it committed."
            live = None
        if live is None:
            live = self._lone_write()
        elif live.hold and not held:
            reason = "It began before its run, which is held in one transaction, was known."
        if reason := reason or self._objection(live):
            return self._commits.refuse(live, captured, reason)
        calls = live.calls_with(claim.trace_id)
        return await self._commits.commit(live, calls, captured, transaction)

    async def _named(self, run_id: str, workflow: str | None) -> tuple[LiveRun | None, str | None]:
        """The run, or else the reason, if any, why a write in its name cannot go unattributed."""
        try:
            found = await self._runs.find_or_open(run_id, workflow)
        except StatewatchError as error:
            enforced = self._context.enforcing(self._context.policies) or self._runs.trial_count
            return None, str(error) if enforced or error.status < 500 else None
        if isinstance(found, LiveRun):
            return found, None
        return None, self._context.bars_late_work(found)

    def _lone_write(self) -> LiveRun:
        context = self._context
        run = Run(new_id("r"), context.settings.agent, UNATTRIBUTED, "transaction")
        return context.bring_to_life(run, context.policies.for_workflow(UNATTRIBUTED))

    def _objection(self, live: LiveRun) -> str | None:
        run, settings = live.run, self._context.settings
        if self._runs.trial_count and run.origin in ("call", "transaction"):
            return "A trial is running, and this write names no rehearsal. Pass on STATEWATCH_RUN."
        if run.workflow != UNATTRIBUTED or settings.mode == "observe":
            return None
        if settings.unattributed == "block":
            return "This write belongs to no open run, and the config says `unattributed: block`."
        if run.origin == "transaction" and (name := holding_policy(live.policies, live.enforcing)):
            return f"This write belongs to no open run, and the policy {name} needs one."
        return None
