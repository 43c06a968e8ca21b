"""Small results in the shapes that tau-bench, tau2-bench and Inspect write."""

import io
import json
import math

import pytest

from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt
from statewatch.reliability.bars import missed_bars
from statewatch.reliability.formats.inspect_archive import zipfile
from statewatch.reliability.results import read_results
from statewatch.reliability.summary import summarize

ZSTANDARD = 93


def outcomes(attempts):
    return [(attempt.task, attempt.passed) for attempt in attempts]


def refusal(path, *options):
    with pytest.raises(BadInput) as raised:
        read_results(path, *options)
    return str(raised.value)


@pytest.mark.parametrize("indent", [None, 2])
def test_tau_bench(write, indent):
    episodes = [
        {"task_id": 0, "reward": 0.0, "info": {"error": "timeout"}, "traj": [], "trial": 1},
        {"task_id": 0.0, "reward": 0.9999999, "info": {"user_cost": 0.1}, "traj": [], "trial": 0},
        {"task_id": " 1", "reward": 0.5, "info": {}, "traj": [{"role": "user"}], "trial": 0},
    ]
    attempts = read_results(write("run.json", json.dumps(episodes, indent=indent)))
    assert attempts == [Attempt("0", True), Attempt("1", False), Attempt("0", False, errored=True)]


@pytest.mark.parametrize("layout", ["simulations", "simulation_index"])
def test_tau2_bench(write, layout):
    def simulation(task, trial, reward, ending="user_stop"):
        facts = {"task_id": task, "trial": trial, "termination_reason": ending, "agent_cost": 0.25}
        if layout == "simulation_index":
            return facts | {"reward": reward}
        return facts | {"reward_info": None if reward is None else {"reward": reward}}

    info = {
        "num_trials": 2,
        "user_info": {"llm": "customer"},
        "agent_info": {"llm": "m"},
        "environment_info": {"domain_name": "shop"},
    }
    simulations = [
        simulation("a", 1, 0.0, "max_steps"),
        simulation("a", 0, 1.0),
        simulation("b", 0, None, "infrastructure_error"),
        simulation("b", 1, None, "agent_error"),
    ]
    results = {"info": info, "tasks": [{"id": name} for name in "abc"], layout: simulations}
    attempts = read_results(write("results.json", json.dumps(results, indent=2)))
    assert attempts[0] == Attempt("a", True, "m", "shop", 0.25)
    assert outcomes(attempts[1:]) == list(
        zip("babcc", [None, False, False, None, None], strict=True)
    )
    assert summarize(attempts)["groups"][0]["notes"][:2] == [
        "Left out: 3 attempts without a result (not run, or void).",
        "Counted as failed: 1 attempt with an error or no score.",
    ]


def sample(task, epoch, error=None, **values):
    scores = {scorer: {"value": value} for scorer, value in values.items()}
    return {"id": task, "epoch": epoch, "scores": scores, "error": error, "messages": []}


def header(ids=(), epochs=1):
    spec = {"task": "shop", "model": "m", "dataset": {"sample_ids": list(ids)}}
    return {"version": 2, "status": "success", "eval": spec | {"config": {"epochs": epochs}}}


def archive(members, compression=ZSTANDARD):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as packed:
        for name, value in members.items():
            packed.writestr(name, json.dumps(value))
    return buffer.getvalue()


def members_of(samples):
    return {f"samples/{one['id']}_epoch_{one['epoch']}.json": one for one in samples}


FORMS = {
    "json": lambda head, samples: json.dumps(head | {"samples": samples}, indent=2),
    "zstandard": lambda head, samples: archive({"header.json": head, "summaries.json": samples}),
    "deflate": lambda head, samples: archive(
        {"header.json": head, **members_of(samples)}, zipfile.ZIP_DEFLATED
    ),
    "never closed": lambda head, samples: archive(
        {"_journal/start.json": head, **members_of(samples)}
    ),
}


@pytest.fixture
def log(write):
    def log(*samples, form="json", **plan):
        return write("log", FORMS[form](header(**plan), list(samples)))

    return log


@pytest.mark.parametrize("form", FORMS)
def test_inspect_epochs_are_attempts_and_errors_fail(log, form):
    usage = {"model_usage": {"m": {"total_cost": 0.25}, "grader": {"total_cost": 0.5}}}
    samples = [
        sample(7, 2, {"message": "boom"}, match="C"),
        sample(7, 1, match="C") | usage,
        sample("b", 1, match="I") | {"model_usage": {"m": {"total_cost": math.nan}}},
        sample("b", 2, match=math.nan),
    ]
    assert read_results(log(*samples, form=form, ids=[7, "b"], epochs=2)) == [
        Attempt("7", True, "m", "shop", 0.75),
        Attempt("b", False, "m", "shop"),
        Attempt("7", False, "m", "shop", errored=True),
        Attempt("b", False, "m", "shop", errored=True),
    ]


def test_inspect_passes_full_marks_alone(log):
    passing, failing = ["C", 1, 1.0, True, "yes", "1"], ["I", "P", "N", 0, 0.99, False, "no", None]
    samples = [sample(at, 1, match=value) for at, value in enumerate(passing + failing)]
    assert [one.passed for one in read_results(log(*samples))] == [True] * 6 + [False] * 8


@pytest.mark.parametrize("value", [4, -1, "good", [1, 0]])
def test_a_score_on_another_scale_is_refused(log, value):
    path = log(sample("a", 1, grade=1), sample("b", 1, grade=value))
    assert "sample b, epoch 1: the score 'grade' is" in refusal(path)


def test_of_several_scorers_the_chosen_ones_must_all_pass(log, write):
    path = log(sample("a", 1, state="C", style={"polite": True, "short": 0.5}))
    assert "--scorer: state, style.polite, style.short." in refusal(path)
    assert "no score 'stat'" in refusal(path, [], ["stat"])
    choices = (["state"], ["state", "style.polite"], ["style"], ["state", "style.short"])
    assert [read_results(path, [], one)[0].passed for one in choices] == [True, True, False, False]
    assert "--scorer is for Inspect" in refusal(write("a.csv", "task,passed\na,1"), [], ["state"])


def test_a_log_that_stopped_early_clears_no_bar_by_the_samples_that_it_reached(log):
    attempts = read_results(log(sample("a", 1, match="C"), ids="abcd"))
    assert "pass^1 is 0.25" in missed_bars(summarize(attempts), {1: 0.9})[0]


def test_a_repeated_sample_counts_once_and_an_invalidated_one_not_at_all(log, write):
    again = log(sample("a", 1, "boom"), sample("a", 1, match="C"), form="zstandard")
    assert outcomes(read_results(again)) == [("a", True)]
    scored = sample("a", 1, match="C")
    members = {"header.json": header() | {"invalidated": True}, "summaries.json": [scored]}
    members |= members_of([scored | {"invalidation": {"reason": "saw the answer"}}])
    assert outcomes(read_results(write("void.eval", archive(members)))) == [("a", None)]


WHOLE = FORMS["zstandard"](header(), [sample("a", 1, match="C")])
UNREADABLE = {
    "holds no samples": FORMS["json"](header(), []),
    "at line 3": '{"eval": {},\n "samples": [\n  oops]}',
    "holds no scores": FORMS["json"](header(), [sample("a", 1)]),
    "not a log of Inspect: `samples.0.epoch`": FORMS["json"](header(), [{"id": "a"}]),
    "damaged or cut off": WHOLE[:-30],
    "an archive that is damaged": WHOLE[:50] + bytes(20) + WHOLE[70:],
    "save the sheet as CSV": archive({"xl/workbook.xml": ""}),
    "not a result of tau-bench: `reward`": '[{"task_id": 0, "reward": "n/a", "trial": 0}]',
    "not results of tau2-bench: `simulations.0.task_id`": '{"info": {}, "simulations": [{}]}',
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_what_cannot_be_read_is_named(write, message):
    assert message in refusal(write("results", UNREADABLE[message]))
