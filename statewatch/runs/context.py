"""What every part of a run's life shares."""

import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import structlog

from statewatch.config.settings import Settings
from statewatch.core.model import (
    UNATTRIBUTED,
    Call,
    Decision,
    IntentList,
    Origin,
    Run,
    valid_traceparent,
)
from statewatch.core.records import Catalog
from statewatch.core.redaction import Redaction
from statewatch.dialogue.masking import CannotMask, masked
from statewatch.policy import Judge, PolicySet
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import Database, Feed, HeldTransaction, Listener, Sharing, Store
from statewatch.runs.sizes import Sizes

log = structlog.get_logger()


def new_id(prefix: str) -> str:
    """Unique among all sidecars, and in time order, which keeps the ledger's indexes compact."""
    return f"{prefix}-{time.time_ns() // 1_000_000:011x}{os.urandom(6).hex()}"


def is_made_here(run_id: str) -> bool:
    """Whether it is of the form that `new_id` gives, and so not a caller's choice."""
    return re.fullmatch(r"r-[0-9a-f]{23}", run_id) is not None


@dataclass
class Context:
    settings: Settings
    store: Store
    database: Database
    redaction: Redaction
    listeners: Sequence[Listener] = ()
    policies: PolicySet = field(default_factory=PolicySet)
    # Begins a held run's transaction. None where no SQL passes a gate.
    new_hold: Callable[[], HeldTransaction] | None = None
    # Likewise None without a gate.
    sharing: Sharing | None = None
    # Where commits are read from the WAL instead.
    feed: Feed | None = None
    # False where runs are only played, so that there is nothing to wait for after `finish`.
    has_background_work: bool = True

    def __post_init__(self) -> None:
        self.sizes = Sizes(self.settings.limits)
        # Whether it looks for what other sidecars have written in its runs.
        self.shares_runs = self.settings.shares_runs

    def enforcing(self, policies: PolicySet) -> frozenset[str]:
        """The names of the policies that may refuse."""
        if self.settings.mode == "observe":
            return frozenset()
        return frozenset(policy.name for policy in policies.policies if policy.mode == "enforce")

    def bars_late_work(self, run: Run) -> str | None:
        """Why what comes in the name of an ended run is refused, if it is."""
        if run.rehearse:
            return f"The rehearsal {run.id} has ended."
        if self.settings.mode == "observe":
            return None
        if run.origin != "api" and run.ending != "abandoned":
            return None  # nobody ends such a run on purpose, so its job may go on
        everywhere = self.enforcing(self.policies.for_workflow(UNATTRIBUTED))
        own = self.enforcing(self.policies.for_workflow(run.workflow)) - everywhere
        own |= self.enforcing(self.policies).intersection(run.policies) - everywhere  # by intents
        if not (own or run.per_run or (run.request or {}).get("mode") == "enforce"):
            return None
        ended = "was abandoned" if run.ending == "abandoned" else "has ended"
        return f"Run {run.id} {ended}, so nothing more is done in it. Open a new run."

    def heir_of(self, ended: Run, origin: Origin, traceparent: str | None = None) -> LiveRun:
        """A run for one late call or write of a run that has ended, under that run's policies."""
        policies = self.policies.for_workflow(ended.workflow)
        if ended.request is not None:
            policies = policies.with_request(ended.request)
        workflow = UNATTRIBUTED if ended.origin == "api" else ended.workflow
        run = Run(new_id("r"), self.settings.agent, workflow, origin, dict(ended.params))
        run.request, run.traceparent = ended.request, valid_traceparent(traceparent)
        run.metadata = dict(ended.metadata)
        run.intent_lists = [replace(stated, calls=0, kept=0) for stated in ended.intent_lists]
        return self.bring_to_life(run, policies)

    def bring_to_life(
        self, run: Run, policies: PolicySet, loaded: PolicySet | None = None
    ) -> LiveRun:
        """`policies` are the run's own. Those of its intents come from `loaded`, or today's."""
        judge = Judge(policies, run, self._catalog, self.redaction)
        live = LiveRun(run, loaded or self.policies, judge, self.enforcing(policies))
        run.policies = [policy.name for policy in policies.policies]
        run.policy_digest = policies.digest
        _allow_for_settling(run, policies)
        for stated in run.intent_lists:
            self.follow(live, stated)
        return live

    def follow(self, live: LiveRun, stated: IntentList) -> None:
        """Put a list of intents in force. Raises BadInput, and then nothing has changed."""
        live.judge.follow(stated, live.loaded)
        run, policies = live.run, live.policies
        live.enforcing = self.enforcing(policies)
        run.policies = list(dict.fromkeys(policy.name for policy in policies.policies))
        run.policy_digest = policies.digest
        _allow_for_settling(run, policies)

    def _catalog(self) -> Catalog:
        return self.database.catalog

    def opened(self, run: Run) -> None:
        for listener in self.listeners:
            listener.run_opened(run)

    def decided(self, run: Run, decision: Decision, *, recorded: bool = False) -> None:
        """`recorded` says that the ledger has it already, from the commit that it describes."""
        run.decisions.append(decision)
        self.sizes.add_decision(run, decision)
        if not recorded:
            self.store.note_decision(run, decision)
        for listener in self.listeners:
            listener.decided(run, decision)

    def call_finished(self, run: Run, call: Call) -> None:
        for listener in self.listeners:
            listener.call_finished(run, call)

    def mask_dialogue(self, run: Run) -> None:
        """Replace the ledger's hashes of an ended run's dialogue, if the config allows it."""
        if not (run.messages and self.redaction and self.settings.redact.dialogue == "masked"):
            return
        try:
            dialogue = masked(run, self.redaction)
        except CannotMask as why:
            log.warning("a dialogue stays hashed", run=run.id, reason=str(why))
            return
        changed = [at for at, each in enumerate(dialogue) if each is not run.messages[at]]
        if changed:
            run.messages = dialogue
            self.store.note_messages(run, changed[0])

    def ended(self, run: Run, *, recorded: bool = False) -> None:
        self.mask_dialogue(run)
        if not recorded:
            self.store.note_end(run)
        for listener in self.listeners:
            listener.run_ended(run)

    def dropped(self, run: Run) -> None:
        for listener in self.listeners:
            listener.run_dropped(run)


def _allow_for_settling(run: Run, policies: PolicySet) -> None:
    """It never shrinks: the jobs of an intent that was withdrawn may still be on their way."""
    if run.is_whole_job:
        run.settle_seconds = max(run.settle_seconds, policies.settle_seconds)
