import re
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from statewatch.config.settings import Settings
from statewatch.core.model import Approval, ApprovalNeed, Call, Decision, Finding, Run, Unjudged
from statewatch.policy import parse_policies
from statewatch.telemetry.metrics import Metrics

TRACE = "0af7651916cd43dd8448eb211c80319c"


def policy(name, mode):
    return f"""
version: 1
name: {name}
mode: {mode}
workflows: [refund]
require:
  - {{name: small, table: refunds, check: new.amount < 10}}
"""


class Watched(Metrics):
    def __init__(self, **settings):
        super().__init__(
            Settings(ledger="unused", agent="desk", **settings), {"statewatch_open_runs": lambda: 3}
        )
        self.policies_loaded(parse_policies([policy("hard", "enforce"), policy("soft", "observe")]))

    def samples(self, name, **labels):
        text = self.render("application/openmetrics-text; version=1.0.0")[0].decode()
        return [
            sample
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"statewatch_{name}" and labels.items() <= sample.labels.items()
        ]

    def counts(self, name):
        """The series that are not 0, by their label values after `agent`, in name order."""
        return {
            " ".join(value for key, value in sorted(s.labels.items()) if key != "agent"): s.value
            for s in self.samples(name)
            if s.value
        }


def finding(kind="wrong", policy="hard", rule="small"):
    return Finding(kind, policy, rule, "a message")


def run(id="r-1", workflow="refund", ending="completed", verdict="fail", **fields):
    return Run(id, "desk", workflow, ending=ending, verdict=verdict, **fields)


@pytest.mark.parametrize("workflow", ["refund", "listed", "default", "unattributed", "other"])
def test_series_that_alerts_read_start_at_zero(workflow):
    metrics = Watched(workflows=["listed"])
    for name, labels in [
        ("silent_failures_total", {"workflow": workflow, "committed": "true"}),
        ("silent_effects_total", {"workflow": workflow, "kind": "missing"}),
        ("runs_total", {"workflow": workflow, "ending": "idle", "verdict": "error"}),
        ("commits_total", {"workflow": workflow, "decision": "error"}),
        ("blocks_total", {"policy": "hard", "rule": "small", "decision": "blocked"}),
    ]:
        assert [sample.value for sample in metrics.samples(name, agent="desk", **labels)] == [0]


def test_a_new_workflow_starts_at_zero_when_its_first_run_opens():
    metrics = Watched()
    metrics.run_opened(run(workflow="new"))
    assert [s.value for s in metrics.samples("silent_failures_total", workflow="new")] == [0, 0]


def test_a_silent_failure_counts_once_and_each_of_its_kinds_once():
    metrics = Watched()
    metrics.run_ended(run(model="m", findings=[finding(), finding(), finding("extra")]))
    assert metrics.counts("runs_total") == {"completed m fail refund": 1}
    assert metrics.counts("silent_failures_total") == {"true refund": 1}
    assert metrics.counts("silent_effects_total") == {"wrong refund": 1, "extra refund": 1}
    assert metrics.counts("findings_total") == {"wrong hard small": 2, "extra hard small": 1}


def test_a_loud_failure_is_not_silent():
    metrics = Watched()
    metrics.run_ended(run(ending="error", findings=[finding()]))
    metrics.run_ended(run(calls=[Call("c-1", 1, "pay", {}, is_error=True)], findings=[finding()]))
    assert sum(metrics.counts("runs_total").values()) == 2
    assert metrics.counts("silent_failures_total") == metrics.counts("silent_effects_total") == {}


def test_a_rehearsal_can_be_told_from_production():
    metrics = Watched()
    metrics.run_ended(run(rehearse=True, committed=False, findings=[finding()]))
    assert metrics.counts("silent_failures_total") == {"false refund": 1}
    assert metrics.counts("rehearsals_total") == {"true fail refund": 1}


@pytest.mark.parametrize(
    ("id", "traceparent", "expected"),
    [
        ("r-1", None, {"run_id": "r-1"}),
        ("r-1", f"00-{TRACE}-b7ad6b7169203331-01", {"run_id": "r-1", "trace_id": TRACE}),
        ("r" * 200, f"00-{TRACE}-b7ad6b7169203331-01", {"run_id": "r" * 82, "trace_id": TRACE}),
        ('a"\\\nb', None, {"run_id": 'a"\\\nb'}),
    ],
)
def test_the_exemplar_names_the_run(id, traceparent, expected):
    metrics = Watched()
    metrics.run_ended(run(id, traceparent=traceparent, findings=[finding()]))
    [sample] = metrics.samples("silent_failures_total", workflow="refund", committed="true")
    assert sample.exemplar.labels == expected


BOTH = [finding(), finding(), finding(policy="soft")]


@pytest.mark.parametrize(
    ("decision", "fields", "expected"),
    [
        ("allowed", {"kept": True}, []),
        ("blocked", {"findings": BOTH}, ["blocked hard small", "would_block soft small"]),
        (
            "would_block",
            {"findings": BOTH, "kept": True},
            ["would_block hard small", "would_block soft small"],
        ),
        (
            "blocked",
            {"findings": [finding(), finding(policy="request")]},
            ["blocked hard small", "would_block request small"],
        ),
        (
            "held",
            {
                "findings": [finding(policy="soft")],
                "approvals": [
                    Approval("a-1", "hard", "large", "pending"),
                    Approval("a-2", "hard", "mail", "approved"),
                ],
            },
            ["held hard large", "would_block soft small"],
        ),
        ("blocked", {"approvals": [Approval("a", "hard", "big", "denied")]}, ["blocked hard big"]),
        (
            "would_block",
            {
                "needs": [ApprovalNeed(name, "big", "", "") for name in ("hard", "soft")],
                "approvals": [Approval("a", "hard", "big", "used")],
                "kept": True,
            },
            ["would_block soft big"],
        ),
        ("error", {"errors": [Unjudged("no", "hard", "small")]}, ["blocked hard small"]),
        ("error", {"errors": [Unjudged("no")], "kept": True}, ["would_block all unjudged"]),
    ],
)
def test_each_rule_behind_a_decision_counts_once_as_what_it_did(decision, fields, expected):
    metrics = Watched()
    metrics.decided(run(request={"expect": []}), Decision("d", "commit", decision, **fields))
    assert metrics.counts("blocks_total") == dict.fromkeys(expected, 1)
    assert metrics.counts("commits_total") == {f"{decision} refund": 1}


def test_a_run_keeps_the_modes_that_it_began_with():
    metrics, early = Watched(), run()
    metrics.run_opened(early)
    metrics.policies_loaded(parse_policies([policy("hard", "observe"), policy("soft", "enforce")]))
    metrics.decided(early, Decision("d", "commit", "blocked", findings=BOTH))
    assert metrics.counts("blocks_total") == {"blocked hard small": 1, "would_block soft small": 1}


def test_only_commits_are_counted_and_timed_as_commits():
    metrics = Watched()
    metrics.decided(run(), Decision("d", "call", "blocked", findings=[finding()], seconds=1))
    metrics.decided(run(), Decision("d", "commit", "allowed", seconds=0.25))
    assert metrics.counts("commits_total") == {"allowed refund": 1}
    assert metrics.counts("gate_duration_seconds_sum") == {"": 0.25}
    assert metrics.counts("blocks_total") == {"blocked hard small": 1}


def test_past_the_cap_new_values_become_other_but_declared_ones_do_not():
    metrics = Watched(limits={"label_values": 2})
    for name in ["a", "b", "c", "d", "a", "refund"]:
        metrics.run_ended(run(workflow=name, model=name, verdict="pass"))
    assert metrics.counts("runs_total") == {
        "completed a pass a": 2,
        "completed b pass b": 1,
        "completed other pass other": 2,
        "completed other pass refund": 1,
    }


@pytest.mark.parametrize(
    ("tool", "label"),
    [('sé"nd\\', 'sé"nd\\'), ("x" * 129, "other"), ("\ud800", "other"), ("a\n", "other")],
    ids=["quotes", "long", "surrogate", "newline"],
)
def test_no_tool_name_breaks_a_scrape(tool, label):
    metrics = Watched()
    metrics.call_finished(run(), Call("c-1", 1, tool, {}, outcome="not_found"))
    assert metrics.counts("tool_calls_total") == {f"not_found {label}": 1}


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    exposed = re.findall(r"# TYPE (statewatch_\w+)", Watched().render()[0].decode())
    assert len(exposed) >= 11
    assert [name for name in exposed if not re.search(f"`{name}[`{{]", manual)] == []
