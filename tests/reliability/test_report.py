import json
import re
from decimal import Decimal

import pytest

from benchmarks.corpus import read_corpus
from benchmarks.player import Options, replay
from statewatch.core.errors import BadInput
from statewatch.reliability.bars import missed_bars, parse_bars
from statewatch.reliability.figures import percent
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
