import json
import re
from decimal import Decimal

import pytest

from benchmarks.corpus import read_corpus
from benchmarks.player import Options, replay
from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt
from statewatch.reliability.bars import missed_bars, parse_bars
from statewatch.reliability.figures import k_rows, percent
from statewatch.reliability.page import report_page
from statewatch.reliability.results import read_results
from statewatch.reliability.summary import summarize
from tests.ledger.recording import WRONG, Recorder, end, new_call, new_run
from tests.support.sidecar import statewatch

NASTY = "[red]</td><script>\x1b[2J"


@pytest.fixture
def results(tmp_path):
    marks = {("small", "a"): "1111", ("small", NASTY): "1010", ("large", "a"): "1111"}
    rows = [f"{task},{mark},{model},0.25" for (model, task), m in marks.items() for mark in m]
    (tmp_path / "results.csv").write_text("\n".join(["task,passed,model,cost_usd", *rows]))
    return tmp_path / "results.csv"


def groups(*arguments, **options):
    result = statewatch("report", "--json", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["groups"]


def test_json_from_standard_input(results):
    large, small = groups("-", input=results.read_text())
    assert (large["model"], large["pass_hat_k"]["4"], large["failures"]) == ("large", 1, None)
    assert (small["tasks"], small["runs"], small["always"], small["sometimes"]) == (2, 8, 1, 1)
    assert small["pass_at_k"] == pytest.approx({"1": 0.75, "2": 11 / 12, "3": 1, "4": 1})
    assert small["pass_hat_k"] == pytest.approx({"1": 0.75, "2": 7 / 12, "3": 0.5, "4": 0.5})
    assert small["pass_hat_k_plugin"]["2"] == 0.625
    assert small["cost_per_dependable_task"] == 2


def test_a_missed_bar_exits_1_after_the_table_and_the_page(results, tmp_path):
    page = tmp_path / "report.html"
    result = statewatch("report", results, "--html", page, "--min-pass-hat", "2=0.6")
    assert result.returncode == 1
    assert result.stderr == "statewatch: model small: pass^2 is 0.583333, below 0.6.\n"
    assert re.search(r"^2 +0\.9167 +0\.5833 +\S+ +0\.6250 +1 +66\.7% +0$", result.stdout, re.M)
    assert "[red]</td><script>\\x1b[2J" in result.stdout
    html = page.read_text()
    assert not re.search(r"<script|<link|\bsrc=|\bhref=|url\(|@import", html)
    assert "&lt;script&gt;" in html
    assert html.count("<polyline") == 6
    assert (html.count('title="passed"'), html.count('title="failed"')) == (10, 2)


def test_rounding_never_shows_nearly_all_as_all():
    shares = [None, 0, 0.0004, 0.53, 0.679, 0.9996, 1]
    assert list(map(percent, shares)) == ["-", "0%", "<0.1%", "53%", "67.9%", ">99.9%", "100%"]


def test_a_bar_is_cleared_by_its_own_value_and_never_by_too_few_attempts(results):
    report = summarize(read_results(results))
    assert missed_bars(report, parse_bars(["4=0.5", "1 = 75%"])) == []
    assert len(missed_bars(report, parse_bars(["5=0"]))) == 2
    assert missed_bars(summarize([]), {1: 0})


def records(marks_by_task):
    results = {"1": True, "0": False, "-": None}
    return [
        Attempt(f"task {at}", results[mark])
        for at, marks in enumerate(marks_by_task)
        for mark in marks
    ]


@pytest.mark.parametrize("others", ["0000", "1111", "1111-", "-----"])
def test_tasks_with_too_few_attempts_count_as_0_against_a_bar(others):
    report = summarize(records(["11111"] + [others] * 9))
    assert missed_bars(report, {5: 0.9}) == [
        "All runs: pass^5 is 0.1, below 0.9, counting as 0 the 9 of 10 tasks with too few judged "
        "attempts."
    ]
    assert missed_bars(report, {5: 0.1}) == []


def test_figures_side_by_side_are_on_the_same_tasks():
    report = summarize(records(["1" * 24, "00"]))
    page = report_page(report)
    stats = re.findall(r'"label">(pass.*?)</span><strong[^>]*>(.*?)<', page)
    assert stats == [("pass@1", "50%"), ("pass@2", "50%"), ("pass^2", "50%")]
    assert [len(line.split()) for line in re.findall(r'points="(.*?)"', page)] == [4, 2, 2, 2]
    head, first, *_, last = k_rows(report["groups"][0])
    assert head[:4] == ["k", "their pass@1", "pass@k", "pass^k unbiased"]
    assert first[:4] == ["1", "0.5000", "0.5000", "0.5000"]
    assert last[:4] == ["24", "1.0000", "1.0000", "1.0000"]


def test_columns_are_mapped_and_a_missed_bar_counts_every_task():
    rows = ["Case;Outcome", *["good;pass"] * 5, *(f"bad {n % 9};fail" for n in range(36))]
    flags = ("--column", "task=Case", "--column", "passed=Outcome", "--min-pass-hat", "5=0.9")
    result = statewatch("report", "-", *flags, input="\n".join(rows))
    assert result.returncode == 1
    assert "pass^5 is 0.1, below 0.9" in result.stderr
    assert re.search(r"^5 +1\.0000 +1\.0000 +1\.0000 +- +1\.0000 +1 +100% +9$", result.stdout, re.M)


@pytest.mark.parametrize("text", ["4", "0=0.5", "4=90", "4=nan", "k=1", "4=-1"])
def test_an_unreadable_bar_is_refused(text):
    with pytest.raises(BadInput, match="K=VALUE"):
        parse_bars([text])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give a FILE"),
        (("absent.csv",), "Cannot read absent.csv"),
        (("results.csv", "--by", "colour"), "Cannot group by"),
        (("results.csv", "--html", "results.csv"), "would overwrite"),
        (("results.csv", "--model", "huge"), "No attempt"),
    ],
)
def test_bad_usage_is_one_message(results, arguments, message):
    result = statewatch("report", *arguments, cwd=results.parent, env={"STATEWATCH_LEDGER": ""})
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_from_the_ledger(make_app):
    store = Recorder(make_app())
    store.start()

    def record(run_id, verdict, ending="completed", call_failed=False, task="a"):
        run = new_run(run_id, task=task, cost_usd=Decimal("0.5"))
        store.open_run(run)
        new_call(run, is_error=call_failed)
        end(run, [WRONG] if verdict == "fail" else [], ending).verdict = verdict
        store.note_end(run)

    store.record(new_run("wrote", task="a"), [WRONG])
    record("idle", "fail")
    record("stuck", "fail", call_failed=True)
    record("cut", "fail", "truncated")
    record("unjudged", "error")
    record("fine", "pass", task="b")
    record("unchecked", "unchecked", task="b")
    record("no-task", "fail", task=None)
    store.open_run(new_run("open", task="b"))
    store.stop()

    [group] = groups("--ledger", store.app.ledger_url, "--by", "workflow", "--since", "1h")
    assert (group["workflow"], group["runs"], group["unchecked"]) == ("support", 6, 1)
    assert (group["always"], group["never"], group["cost_usd"]) == (1, 1, 2.5)
    failures = group["failures"]
    assert (failures["count"], failures["silent_share"]) == (5, 0.4)
    assert failures["kind_shares"] == {"wrong": 0.8, "missing": 0, "extra": 0}
    assert failures["silent_kind_shares"]["wrong"] == 1
    assert failures["rules"] == [{"rule": "support/stay-open", "runs": 4}]
    assert {run["run"]: run["signature"] for run in failures["runs"]} == {
        "wrote": "wrong_state_update",
        "idle": "no_state_changing_action",
        "stuck": "unrecovered_tool_error",
        "cut": "unfinished",
        "unjudged": "not_judged",
    }


def test_a_run_that_broke_no_rule_fails_if_its_agent_crashed_or_hung(make_app):
    store = Recorder(make_app())
    store.start()
    endings = ("completed", "handoff", "idle", "truncated", "error", "abandoned")
    for ending in endings:
        for task in ("real", "rehearsed"):
            run = new_run(task=task, rehearse=task == "rehearsed")
            store.open_run(run)
            store.note_end(end(run, ending=ending))
    store.stop()

    [group] = groups("--ledger", store.app.ledger_url)
    assert {task["task"]: task["outcomes"] for task in group["per_task"]} == {
        "real": [True, True, True, True, False, False],
        "rehearsed": [True, True, True, False, False, False],
    }
    assert group["notes"] == [
        "Counted as failed: 5 unfinished runs that broke no rule.",
        "Counted as passed: 1 unfinished run with a right state.",
    ]


@pytest.mark.long
def test_the_replayed_airline_runs_give_the_benchmarks_figures(corpus):
    with replay(read_corpus(corpus / "airline"), Options()) as [result]:
        [group] = groups("--ledger", result.database.ledger_url, "--min-pass-hat", "4=0.36")
    assert group["pass_hat_k"] == {"1": 0.53, "2": 0.44, "3": 0.39, "4": 0.36}
    assert group["pass_hat_k_plugin"]["4"] == pytest.approx(0.4058, abs=5e-5)
    assert group["pass_at_k"]["4"] == 0.68
    assert (group["always"], group["sometimes"], group["never"]) == (9, 8, 8)
    assert (group["failures"]["count"], group["failures"]["silent"]) == (47, 41)
    shares = {"wrong": 22 / 41, "missing": 20 / 41, "extra": 16 / 41}
    assert group["failures"]["silent_kind_shares"] == pytest.approx(shares)
