"""`settle_seconds`: a background job's write counts although it lands after `finish`."""

import pytest

import statewatch
from tests.runs.bank import SCHEMA, add, balances, finish_call, start_call
from tests.support.sidecar import eventually

POLICIES = """
name: refund
workflows: [refund]
settle_seconds: 1.5
expect: [{name: credited, table: accounts, where: new.id = 1, values: {balance: 110}}]
---
name: guarded
workflows: [guarded]
mode: enforce
allow: [{table: accounts, where: new.id = 1, columns: [balance]}]
"""
CREDITED = [{"table": "accounts", "key": {"id": 1}, "values": {"balance": 110}}]


@pytest.fixture(scope="module")
def module_bank(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), POLICIES, attribution="tagged")


@pytest.fixture
def bank(module_bank):
    module_bank.app.sql("update accounts set balance = 100")
    return module_bank


def a_call(bank, run):
    """It has finished, and this is its trace."""
    call = start_call(bank, run)
    finish_call(bank, run, call)
    return call["traceparent"]


def test_a_job_that_lands_after_finish_counts(bank):
    run = bank.open("refund")
    trace = a_call(bank, run)
    settling = bank.finish(run, wait=False)
    assert add(bank, 1, 10, tag=trace) is None
    assert (settling["ending"], settling["verdict"]) == ("completed", None)
    assert bank.http.post(f"/v1/runs/{run}/calls", json={"tool": "more"}).status_code == 409
    judged = bank.finish(run, "error")  # it waits, and the earlier ending wins
    assert (judged["ending"], judged["verdict"]) == ("completed", "pass")
    assert judged["settle_seconds"] == 1.5


def test_a_held_run_settles_inside_its_transaction(bank):
    run = bank.open("any", expect=CREDITED, mode="enforce", commit="per_run", settle_seconds=1.5)
    trace = a_call(bank, run)
    bank.finish(run, wait=False)
    assert add(bank, 1, 10, tag=trace) is None
    assert balances(bank)[0] == 100
    eventually(lambda: bank.get(run)["verdict"])
    assert (bank.get(run)["committed"], balances(bank)[0]) == (True, 110)


def test_an_intent_brings_its_policys_time_and_the_client_outwaits_it(bank):
    with statewatch.Client(bank.url, timeout=1).run("guarded", settle_seconds=0.1) as run:
        assert run.set_intents([{"workflow": "refund"}])["settle_seconds"] == 1.5
    assert (run.verdict, run.result["silent"]) == ("fail", True)


@pytest.mark.parametrize("seconds", [-1, 3601, True, "soon"])
def test_a_time_that_is_none_is_refused(bank, seconds):
    answer = bank.http.post("/v1/runs", json={"workflow": "refund", "settle_seconds": seconds})
    assert (answer.status_code, "settle_seconds" in answer.text) == (400, True)


def test_a_run_that_a_stop_keeps_from_settling_cannot_pass(bank, serve):
    leaving = serve(bank.app, POLICIES, limits={"drain_seconds": 1})
    brief, slow = (leaving.open("guarded", settle_seconds=seconds) for seconds in (0.3, 600))
    for run in (brief, slow):
        leaving.finish(run, wait=False)
    leaving.stop()
    assert bank.get(brief)["verdict"] == "pass"
    assert "settle_seconds" in bank.get(slow)["errors"][0]["message"]
    assert (bank.get(slow)["ending"], bank.get(slow)["verdict"]) == ("completed", "error")
