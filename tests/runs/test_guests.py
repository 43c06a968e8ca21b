"""A run's write is judged by its policies and is in its verdict, whichever gate it passes."""

import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.runs import bank
from tests.runs.bank import SCHEMA, add, balances, finish_call, start_call
from tests.support.sidecar import eventually

POLICIES = f"""{bank.POLICIES}---
name: budget
workflows: [budget]
mode: enforce
params: {{most: integer}}
require:
  - name: within-budget
    table: accounts
    check: (select count(*) from run.changes) <= :most
---
name: one-account
workflows: [one_account]
mode: enforce
allow: [{{name: opened, table: accounts, op: insert, count: 1}}]
---
name: by-the-right-tool
workflows: [right_tool]
mode: enforce
require:
  - name: during-work
    table: accounts
    check: exists (select from run.calls where tool = 'work')
"""


@pytest.fixture(scope="module")
def pair(make_module_app, serve_module):
    app = make_module_app(SCHEMA)
    return [serve_module(app, POLICIES, attribution="tagged") for _ in range(2)]


@pytest.fixture
def owner(pair):
    pair[0].app.sql("delete from accounts where id > 4; update accounts set balance = 100")
    return pair[0]


@pytest.fixture
def guest(pair):
    return pair[1]


def ending_at(balance):
    return [{"table": "accounts", "op": "update", "key": {"id": 1}, "values": {"balance": balance}}]


def rulings(judged):
    return [decision["decision"] for decision in judged["decisions"]]


@pytest.mark.parametrize("when", ["in the call", "after the call", "named by the connection"])
def test_a_stray_write_through_another_gate_fails_its_run(owner, guest, when):
    run = owner.open("observed", expect=[])
    call = start_call(owner, run)
    if when != "in the call":
        finish_call(owner, run, call)
    naming = {"run": run} if "named" in when else {"tag": call["traceparent"]}
    assert add(guest, 1, 5, **naming) is None
    finish_call(owner, run, call)
    judged = owner.finish(run)
    assert (judged["verdict"], judged["silent"]) == ("fail", True)
    assert [finding["kind"] for finding in judged["findings"]] == ["extra"]
    assert guest.get(run)["changes"] == judged["changes"]


def test_the_runs_own_policies_refuse_and_the_owner_hears_of_it(owner, guest):
    run = owner.open("enforced")
    call = start_call(owner, run)
    assert "cap" in add(guest, 1, 60, tag=call["traceparent"])
    finish_call(owner, run, call)
    judged = owner.finish(run)
    assert (rulings(judged), judged["decisions"][0]["call"]) == (["blocked"], call["id"])
    assert "has ended" in add(guest, 1, 1, tag=call["traceparent"])
    assert balances(owner) == [100] * 4


def test_commits_through_both_gates_add_up_in_their_order(owner, guest):
    run = owner.open("observed", expect=ending_at(110))
    for sidecar, amount in [(guest, 1), (owner, 2), (guest, 3), (guest, 4)]:
        assert add(sidecar, 1, amount, run) is None
    assert owner.post(f"/v1/runs/{run}/check")["verdict"] == "pass"
    judged = owner.finish(run)
    assert (judged["verdict"], rulings(judged)) == ("pass", ["allowed"] * 4)


def test_a_guest_knows_the_call_in_flight(owner, guest):
    run = owner.open("right_tool")
    assert "during-work" in add(guest, 1, 1, run)
    call = start_call(owner, run)
    assert add(guest, 1, 1, tag=call["traceparent"]) is None


@pytest.mark.parametrize("order", [1, -1])
def test_a_count_holds_across_gates(owner, guest, order):
    run, (first, second) = owner.open("one_account"), [owner, guest][::order]
    with first.connect(run) as one, second.connect(run) as other:
        one.execute("insert into accounts values (5, 0)")
        with pytest.raises(psycopg.errors.CheckViolation, match="opened"):
            other.execute("insert into accounts values (6, 0)")


def test_commits_that_race_at_two_gates_stay_within_a_budget(owner, guest):
    for _ in range(3):
        run = owner.open("budget")
        owner.http.patch(f"/v1/runs/{run}", json={"params": {"most": 2}})
        with ThreadPoolExecutor(4) as pool:
            refusals = list(pool.map(add, [owner, guest] * 2, range(1, 5), [1] * 4, [run] * 4))
        assert refusals.count(None) == 2
        assert sorted(rulings(owner.finish(run))) == ["allowed"] * 2 + ["blocked"] * 2


def test_a_write_that_races_finish_is_in_the_verdict_or_refused(owner, guest):
    chance = random.Random(1)
    for _ in range(6):
        run, before = owner.open("enforced", settle_seconds=chance.random() / 20), balances(owner)
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(add, guest, 1, 1, run)
            judged = owner.finish(run)
        saved = writing.result() is None
        assert len(judged["changes"]) == balances(owner)[0] - before[0] == saved


def test_a_late_intent_judges_what_a_guest_let_through_before(owner, guest):
    run = owner.open("observed")
    assert add(guest, 1, 1, run) is None
    judged = owner.finish(run, intents=[{"workflow": "right_tool"}])
    assert "during-work" in [finding["rule"] for finding in judged["findings"]]


def test_two_open_runs_never_share_a_trace(owner, guest):
    trace = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    traces = set()
    for sidecar in (owner, guest, owner):
        run = sidecar.open("observed")
        call = sidecar.http.post(f"/v1/runs/{run}/calls", json={"tool": "work"}, headers=trace)
        finish_call(sidecar, run, call.json())
        traces.add(call.json()["traceparent"][3:35])
    assert len(traces) == 3


def test_a_held_run_refuses_a_write_at_another_gate(owner, guest):
    run = owner.open("held")
    call = start_call(owner, run)
    assert "held in one transaction" in add(guest, 1, 1, tag=call["traceparent"])
    finish_call(owner, run, call)
    owner.finish(run)


def test_a_trace_of_no_run_is_nobodys(guest, owner):
    assert add(guest, 1, 60, tag=f"00-{'12' * 16}-{'34' * 8}-01") is None


def test_what_is_redacted_is_never_taken_for_right(owner, guest, serve):
    hiding = {"redact": {"columns": ["accounts.balance"], "key": "k" * 40}}
    careful = serve(owner.app, POLICIES, attribution="tagged", **hiding)
    run = owner.open("observed", expect=ending_at(101))
    assert add(careful, 1, 1, run) is None
    judged = owner.finish(run)
    assert (judged["verdict"], "redacted" in judged["errors"][0]["message"]) == ("error", True)


def test_a_guests_write_is_in_the_verdict_of_a_run_whose_owner_died(owner, guest, serve):
    doomed = serve(owner.app, POLICIES, attribution="tagged", limits={"lease_seconds": 2})
    run = doomed.open("observed", expect=ending_at(101))
    assert add(guest, 1, 1, run) is None
    doomed.process.kill()
    assert eventually(lambda: guest.get(run).get("verdict")) == "pass"
