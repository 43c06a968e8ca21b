"""The Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from statewatch.config.settings import Settings
from statewatch.core.model import (
    AWAITING_APPROVAL,
    UNATTRIBUTED,
    Call,
    Decision,
    Ending,
    Kind,
    Review,
    Ruling,
    Run,
    Verdict,
    WarningKind,
)
from statewatch.core.tracing import is_sampled
from statewatch.policy import PolicySet
from statewatch.policy.rules import INTENTS
from statewatch.runs.ports import Listener
from statewatch.telemetry.reviews import ReviewMetrics
from statewatch.telemetry.series import OTHER, Label, Series, exemplar

NO_MODEL = "unknown"
# The `policy` and `rule` of a refusal that no one rule caused, such as a write without capture.
EVERY_POLICY, NO_RULE = "all", "unjudged"

_TRUTH = ("false", "true")
_BLOCKS = ("blocked", "would_block", AWAITING_APPROVAL)
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
GAUGES = {
    "statewatch_open_runs": "Runs that have not ended.",
    "statewatch_held_transactions": "Runs that are held in one open transaction.",
    "statewatch_pending_approvals": "Approvals that wait for a person.",
    "statewatch_unwatched_tables": "Tables that the gated role can write and capture misses.",
    "statewatch_wal_lag_seconds": "How far the reader of the WAL is behind, or has been away.",
    "statewatch_policies_stale": "1 while the policy files are broken and the last good set holds.",
}


class Metrics(Listener):
    """`gauges` are read at each scrape."""

    def __init__(self, settings: Settings, gauges: Mapping[str, Callable[[], float]]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they double the series
        self._registry = registry = CollectorRegistry()
        counter = partial(Series, registry, settings.agent)
        self._runs = counter(
            "statewatch_runs_total", ["workflow", "model", "ending", "verdict"], "Runs that ended."
        )
        self._rehearsals = counter(
            "statewatch_rehearsals_total",
            ["workflow", "verdict", "silent"],
            "The rehearsals among the runs that ended.",
        )
        self._silent_failures = counter(
            "statewatch_silent_failures_total",
            ["workflow", "committed"],
            "Runs that ended cleanly with wrong, missing or extra effects.",
        )
        self._silent_effects = counter(
            "statewatch_silent_effects_total",
            ["workflow", "kind"],
            "Silent failures, once for each kind of finding in them.",
        )
        self._findings = counter(
            "statewatch_findings_total", ["policy", "rule", "kind"], "Findings of runs that ended."
        )
        self._warnings = counter(
            "statewatch_warnings_total",
            ["server", "kind"],
            "Runs that ended with a warning that a tool server's effects may be unseen.",
        )
        self._commits = counter(
            "statewatch_commits_total", ["workflow", "decision"], "Commits that the gate decided."
        )
        self._blocks = counter(
            "statewatch_blocks_total",
            ["policy", "rule", "decision"],
            "Commits and calls that a rule refused, or would have refused.",
        )
        self._calls = counter(
            "statewatch_tool_calls_total", ["tool", "outcome"], "Tool calls that finished."
        )
        self._reviews = ReviewMetrics(counter)
        self._times_commits = settings.capture == "gate"
        self._gate_duration = Histogram(
            "statewatch_gate_duration_seconds",
            "Time that the gate added to a commit.",
            ["agent"],
            buckets=_BUCKETS,
            registry=registry,
        ).labels(settings.agent)
        for name, read in gauges.items():
            gauge = Gauge(name, GAUGES[name], ["agent"], registry=registry)
            gauge.labels(settings.agent).set_function(read)
        ProcessCollector(registry=registry)

        cap = settings.limits.label_values
        self._workflow, self._tool = Label(cap), Label(cap)
        self._model = Label(cap, [NO_MODEL])
        self._policy, self._rule = Label(cap, [EVERY_POLICY]), Label(cap, [NO_RULE])
        self._started: set[str] = set()  # workflows whose series exist
        self._observing: frozenset[str] = frozenset()  # policies, by name
        self._observing_in: dict[Run, frozenset[str]] = {}  # a run keeps the set it began with

        for workflow in ("default", UNATTRIBUTED, OTHER, *settings.workflows):
            self._declare(workflow)
        self._blocks.start([EVERY_POLICY], [NO_RULE], _BLOCKS[:2])
        self._warnings.start(list(settings.mcp), get_args(WarningKind))

    def add(self, collector: Collector) -> None:
        self._registry.register(collector)

    def render(self, accept: str = "") -> tuple[bytes, str]:
        """The exposition and its content type. Only OpenMetrics carries exemplars."""
        encode, content_type = choose_encoder(accept)
        return encode(self._registry), content_type

    def policies_loaded(self, policies: PolicySet) -> None:
        self._observing = frozenset(p.name for p in policies.policies if p.mode == "observe")
        for workflow in policies.workflows:
            self._declare(workflow)
        for policy in policies.policies:
            self._policy.declare([policy.name])
            self._rule.declare(policy.rule_names)
            self._findings.start([policy.name], policy.rule_names, get_args(Kind))
            self._blocks.start([policy.name], policy.rule_names, _BLOCKS)

    def run_opened(self, run: Run) -> None:
        self._workflow_of(run)
        if run.origin != "transaction":
            self._observing_in[run] = self._observing

    def call_finished(self, run: Run, call: Call) -> None:
        self._calls[self._tool(call.tool), call.outcome or OTHER].inc()

    def decided(self, run: Run, decision: Decision) -> None:
        if decision.subject == "commit":
            self._commits[self._workflow_of(run), decision.decision].inc()
            if self._times_commits:
                self._gate_duration.observe(decision.seconds)
        if decision.decision != "allowed":
            causes = {(policy, rule): did for policy, rule, did in self._causes(run, decision)}
            for (policy, rule), did in causes.items():
                self._blocks[self._policy(policy), self._rule(rule), did].inc()

    def run_ended(self, run: Run) -> None:
        self._observing_in.pop(run, None)
        workflow, verdict = self._workflow_of(run), run.verdict or "error"
        model = self._model(run.model or NO_MODEL)
        self._runs[workflow, model, run.ending or "error", verdict].inc()
        if run.rehearse:
            self._rehearsals[workflow, verdict, _TRUTH[run.silent]].inc()
        for finding in run.findings:
            self._findings[
                self._policy(finding.policy), self._rule(finding.rule), finding.kind
            ].inc()
        for server, warned_of in {(warning.server, warning.kind) for warning in run.warnings}:
            self._warnings[server, warned_of].inc()
        if run.silent:
            committed = _TRUTH[run.committed]
            trace_id = run.trace_id if is_sampled(run.traceparent) else None
            self._silent_failures[workflow, committed].inc(1, exemplar(run.id, trace_id))
            for kind in {finding.kind for finding in run.findings}:
                self._silent_effects[workflow, kind].inc()

    def reviewed(self, run: Run, review: Review) -> None:
        self._reviews.count(self._workflow_of(run), run, review)

    def run_dropped(self, run: Run) -> None:
        self._observing_in.pop(run, None)

    def _causes(self, run: Run, decision: Decision) -> Iterator[tuple[str, str, str]]:
        """Each policy and rule behind a decision, with what that rule itself did."""
        refused = decision.decision != "would_block" and not decision.kept
        observing = self._observing_in.get(run, self._observing) | {INTENTS}
        if run.request is not None and run.request.get("mode") != "enforce":
            observing |= {"request"}
        objections = [(finding.policy, finding.rule) for finding in decision.findings]
        objections += [(e.policy or EVERY_POLICY, e.rule or NO_RULE) for e in decision.errors]
        for policy, rule in objections:
            yield policy, rule, "blocked" if refused and policy not in observing else "would_block"
        for need in decision.needs:
            if need.policy in observing or (decision.kept and not decision.approvals):
                yield need.policy, need.rule, "would_block"
        for approval in decision.approvals:
            if approval.state == "denied":
                yield approval.policy, approval.rule, "blocked"
            elif approval.state not in ("approved", "used"):
                yield approval.policy, approval.rule, AWAITING_APPROVAL

    def _declare(self, workflow: str) -> None:
        self._workflow.declare([workflow])
        self._start(workflow)

    def _workflow_of(self, run: Run) -> str:
        workflow = self._workflow(run.workflow)
        if workflow not in self._started:
            self._start(workflow)
        return workflow

    def _start(self, workflow: str) -> None:
        """`increase()` misses the count with which a series is born, so these are born at 0."""
        self._started.add(workflow)
        self._runs.start([workflow], [NO_MODEL], get_args(Ending), get_args(Verdict))
        self._rehearsals.start([workflow], get_args(Verdict), ["false"])
        self._rehearsals.start([workflow], ["fail"], ["true"])
        self._silent_failures.start([workflow], _TRUTH)
        self._silent_effects.start([workflow], get_args(Kind))
        self._commits.start([workflow], get_args(Ruling))
        self._reviews.start(workflow)
