from fractions import Fraction
from itertools import combinations
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statewatch.reliability.attempts import Attempt, JudgedRun
from statewatch.reliability.estimators import estimate
from statewatch.reliability.summary import summarize


def attempts(**tasks):
    return [Attempt(task, mark == "1") for task, marks in tasks.items() for mark in marks]


def group_of(given_attempts, **options):
    (group,) = summarize(given_attempts, **options)["groups"]
    return group


@settings(max_examples=40)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=7), min_size=1, max_size=6))
def test_estimates_equal_counting_every_subset_of_attempts(tasks):
    ks = range(1, max(map(len, tasks)) + 1)
    for one in estimate([(len(task), sum(task)) for task in tasks], ks):
        kept = [task for task in tasks if len(task) >= one.k]
        subsets = [list(combinations(task, one.k)) for task in kept]
        assert one.tasks == len(kept)
        assert one.pass_hat_k == pytest.approx(mean(mean(map(all, s)) for s in subsets))
        assert one.pass_at_k == pytest.approx(mean(mean(map(any, s)) for s in subsets))
        plugin = mean(Fraction(sum(task), len(task)) ** one.k for task in kept)
        assert one.pass_hat_k_plugin == pytest.approx(float(plugin))
        if len(kept) > 1:
            assert one.pass_hat_k_interval[0] <= one.pass_hat_k <= one.pass_hat_k_interval[1]


def test_many_attempts_do_not_overflow():
    (one,) = estimate([(100_000, 99_999)], [50_000])
    assert one.pass_hat_k == pytest.approx(0.5)
    assert one.pass_hat_k_interval is None


def test_interval_across_tasks_narrows_with_tasks_and_not_with_attempts():
    def interval(tasks, n):
        return estimate([(n, n), (n, 0)] * (tasks // 2), [1])[0].pass_hat_k_interval

    assert interval(100, 2) == interval(100, 200) == pytest.approx((0.402, 0.598), abs=0.015)
    assert interval(10_000, 2) == pytest.approx((0.4902, 0.5098), abs=0.002)


def test_tasks_with_too_few_attempts_are_left_out_of_that_k():
    group = group_of(attempts(a="1111", b="1101", c="0", d="11"))
    assert group["tasks_left_out"] == {"1": 0, "2": 1, "3": 2, "4": 2}
    assert group["pass_at_1"] == (1 + 0.75 + 0 + 1) / 4
    assert group["pass_hat_k"]["4"] == 0.5
    assert group["notes"][0].startswith("Tasks have 1 to 4 attempts.")
    assert group["all_k"] == {"1": 3, "2": 3, "3": 1, "4": 1}
    assert group["all_k_share_of_pass_at_1"]["4"] == pytest.approx(0.5 / 0.875)
    assert (group["always"], group["sometimes"], group["never"]) == (2, 1, 1)
    assert [task["task"] for task in group["worst"]] == ["c", "b"]


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.text("01", min_size=1, max_size=7), min_size=1, max_size=6))
def test_figures_at_one_k_are_in_order_and_no_share_passes_100_percent(tasks):
    group = group_of(attempts(**{f"task {at}": marks for at, marks in enumerate(tasks)}))
    for k, pass_at_1 in group["pass_at_1_of_same_tasks"].items():
        assert 0 <= group["pass_hat_k"][k] <= pass_at_1 <= group["pass_at_k"][k] <= 1
        assert 0 <= (group["all_k_share_of_pass_at_1"][k] or 0) <= 1


def test_all_k_is_a_share_of_the_passes_among_the_same_attempts():
    shares = group_of(attempts(a="1100", b="1000"))["all_k_share_of_pass_at_1"]
    assert shares == pytest.approx({"1": 1, "2": 2 / 3, "3": 0, "4": 0})


def test_a_long_campaign_keeps_round_wanted_and_largest_ks():
    group = group_of(attempts(a="1" * 1234), ks=[777, 5000])
    assert list(group["pass_hat_k"])[98:] == ["99", "100", "200", "500", "777", "1000", "1234"]


def test_cost_per_dependable_task_bears_the_whole_campaign():
    priced = [attempt._replace(cost_usd=0.1) for attempt in attempts(a="111", b="100")]
    group = group_of(priced)
    assert (group["cost_usd"], group["cost_per_success"]) == (0.6, 0.15)
    assert group["cost_per_dependable_task"] == 0.6
    assert group_of(priced[3:])["cost_per_dependable_task"] is None
    assert group_of(attempts(a="1"))["cost_usd"] is None
    assert "lower bounds" in group_of(priced + attempts(c="111"))["notes"][0]


def test_names_that_differ_only_in_case_are_pointed_out():
    assert "only in letter case" in group_of(attempts(refund="1", Refund="0"))["notes"][0]


def test_pooling_models_is_pointed_out():
    mixed = [Attempt("a", True, "small", "w"), Attempt("a", False, "large", "w")]
    assert "several models" in group_of(mixed, by=["workflow"])["notes"][0]
    groups = summarize(mixed, ["model", "workflow"])["groups"]
    assert [(g["model"], g["always"], g["notes"]) for g in groups] == [
        ("large", 0, []),
        ("small", 1, []),
    ]


@pytest.mark.parametrize(
    ("verdict", "ending", "last_call_failed", "changed_rows", "signature"),
    [
        ("fail", "truncated", True, True, "unfinished"),
        ("fail", "abandoned", False, False, "unfinished"),
        ("fail", "completed", True, True, "unrecovered_tool_error"),
        ("fail", "handoff", False, False, "no_state_changing_action"),
        ("fail", "idle", False, True, "wrong_state_update"),
        ("error", "completed", False, True, "not_judged"),
    ],
)
def test_signature(verdict, ending, last_call_failed, changed_rows, signature):
    run = JudgedRun("r", verdict, ending, False, last_call_failed, changed_rows, (), ())
    assert run.signature == signature
