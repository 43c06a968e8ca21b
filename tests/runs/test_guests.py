"""A run's write is judged by its policies and is in its verdict, whichever gate it passes."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.instrument.support import PROGRAMS, instrumented
from tests.mcp.support import Mcp
from tests.runs import bank
from tests.runs.bank import add, balances, finish_call, start_call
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
    check: exists (select from run.calls where tool = 'work' and not is_error)
---
name: approved
workflows: [approved]
mode: enforce
approve: [{{name: large, table: accounts, where: new.balance > 200}}]
---
name: by-view
workflows: [by_view]
mode: enforce
require: [{{name: solvent, table: accounts, check: (select total from totals) > 0}}]
"""
SCHEMA = f"""{bank.SCHEMA}
create view totals as select sum(balance) as total from accounts;
create function may_write() returns int language plpgsql as 'begin return 1; end';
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


@pytest.fixture(scope="module")
def serial_pair(make_module_app, serve_module):
    app = make_module_app(SCHEMA)
    return [serve_module(app, POLICIES) for _ in range(2)]


def send_tagged(connection, run, statement):
    """As `statewatch instrument` does."""
    key, name = connection.info.parameter_status("statewatch.gate"), f",run='{run}'" if run else ""
    connection.execute(f"{statement}\n/*statewatch='{key}'{name}*/")


def as_instrumented(sidecar, run, statement):
    with sidecar.connect() as connection:
        send_tagged(connection, run, statement)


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
    assert "Rule cap" in finish_call(owner, run, call)["refusal"]
    judged = owner.finish(run)
    assert judged["calls"][0]["outcome"] == "blocked"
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


@pytest.mark.parametrize(
    ("asked", "verdict"),
    [({}, "pass"), ({"expect": ending_at(101)}, "error"), ({"rehearse": True}, "error")],
)
def test_a_held_run_refuses_a_write_at_another_gate(owner, guest, asked, verdict):
    run = owner.open("held", **asked)
    call = start_call(owner, run)
    assert "held in one transaction" in add(guest, 1, 1, tag=call["traceparent"])
    assert "held in one transaction" in finish_call(owner, run, call)["refusal"]
    assert add(owner, 2, 0, run) is None
    judged = owner.finish(run)
    assert (judged["verdict"], rulings(judged)[0], balances(owner)[0]) == (verdict, "blocked", 100)


@pytest.mark.parametrize("attribution", ["serial", pytest.param("tagged", marks=pytest.mark.long)])
def test_a_call_that_names_no_run_keeps_its_policies_at_another_gate(
    owner, guest, serve, attribution
):
    tools = instrumented(sys.executable, PROGRAMS / "tools.py")
    command = ["env", f"DATABASE_URL={guest.gate_url}", *tools]
    servers = {"desk": {"command": command, "workflow": "enforced"}}
    relay = serve(owner.app, POLICIES, attribution=attribution, mcp=servers)
    client = Mcp(relay, "desk")
    for balance in (999, 101, 998):
        client.call("sql", text=f"update accounts set balance = {balance} where id = 1")
        assert balances(owner)[0] == (100 if balance == 999 else 101)
    run = relay.open("observed")
    client.call("sql", run, text="update accounts set balance = 1 where id = 2")
    judged = relay.finish(run)
    assert (len(judged["changes"]), judged["warnings"]) == (1, [])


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
    run, chat = doomed.open("observed", expect=ending_at(101)), doomed.open("observed")
    assert (add(guest, 1, 1, run), add(guest, 2, 1, chat)) == (None, None)
    doomed.http.patch(f"/v1/runs/{chat}", json={"intents": [{"workflow": "right_tool"}]})
    doomed.process.kill()
    assert eventually(lambda: guest.get(run).get("verdict")) == "pass"
    assert eventually(lambda: guest.get(chat).get("verdict")) == "fail"


def test_what_a_guest_judged_by_an_intent_is_not_doubted_afterwards(owner, guest):
    run = owner.open("observed")
    owner.http.patch(f"/v1/runs/{run}", json={"intents": [{"workflow": "by_view"}]})
    assert add(guest, 1, 1, run) is None
    assert owner.finish(run)["errors"] == []


def test_a_guest_knows_at_once_that_a_call_has_failed(owner, guest):
    run = owner.open("right_tool")
    with guest.connect(run) as connection:
        for _ in range(3):
            call = start_call(owner, run)
            owner.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=True)
            with pytest.raises(psycopg.errors.CheckViolation, match="during-work"):
                connection.execute("update accounts set balance = 1 where id = 1")


def test_the_agent_hears_that_a_write_at_another_gate_waits_for_approval(owner, guest):
    run = owner.open("approved")
    call = start_call(owner, run)
    assert "held for approval" in add(guest, 1, 500, tag=call["traceparent"])
    finished = finish_call(owner, run, call)
    assert (finished["outcome"], "held for approval" in finished["refusal"]) == ("held", True)


@pytest.mark.parametrize("writer", ["owner", "guest", "a person"])
def test_a_transaction_that_has_only_read_for_one_run_is_the_next_writers(owner, guest, writer):
    home = {"owner": owner, "guest": guest}.get(writer)
    reader, run = owner.open("observed", expect=[]), home and home.open("observed", expect=[])
    with guest.connect(autocommit=False) as connection:
        send_tagged(connection, reader, "select may_write()")
        send_tagged(connection, run, "update accounts set balance = 7 where id = 1")
    assert (owner.finish(reader)["verdict"], balances(owner)[0]) == ("pass", 7)
    assert home is None or home.finish(run)["verdict"] == "fail"


@pytest.mark.parametrize("homes", [(0, 0), (0, 1), (1, 0)])
def test_a_transaction_with_writes_of_two_runs_is_refused(pair, owner, homes):
    runs = [pair[home].open("observed") for home in homes]
    with pair[1].connect(autocommit=False) as connection:
        for account, run in enumerate(runs, 1):
            send_tagged(connection, run, f"update accounts set balance = 7 where id = {account}")
        with pytest.raises(psycopg.errors.CheckViolation, match="several runs"):
            connection.commit()
    assert balances(owner) == [100] * 4


def test_serial_sidecars_share_their_runs_once_one_is_asked(serial_pair):
    owner, guest = serial_pair
    shared = "select count(*) from statewatch.shared_runs"
    alone = owner.open("enforced")
    finish_call(owner, alone, call := start_call(owner, alone))
    assert (add(owner, 1, 1, alone), owner.finish(alone)["verdict"]) == (None, "pass")
    assert owner.app.sql(shared) == [(0,)]

    # Its call began before anyone asked, and the guest has a run of its own at work.
    run, bystander = owner.open("right_tool", expect=[]), guest.open("observed", expect=[])
    call, other_call = start_call(owner, run), start_call(guest, bystander)
    as_instrumented(guest, run, "update accounts set balance = 7 where id = 2")
    finish_call(owner, run, call)
    finish_call(guest, bystander, other_call)
    assert [finding["kind"] for finding in owner.finish(run)["findings"]] == ["extra"]
    assert guest.finish(bystander)["verdict"] == "pass"

    run = owner.open("enforced")
    call = start_call(owner, run)
    with pytest.raises(psycopg.errors.CheckViolation, match="cap"):
        as_instrumented(guest, run, "update accounts set balance = 999 where id = 2")
    assert "Rule cap" in finish_call(owner, run, call)["refusal"]
    assert owner.app.sql("select from statewatch.shared_traces") == []


@pytest.mark.long
@pytest.mark.parametrize("head_start", [0.05, 0.3, 0.45, 0.6])
def test_a_write_that_races_finish_while_its_owner_is_asked(owner, guest, serve, head_start):
    serial = serve(owner.app, POLICIES)
    run = serial.open("enforced")
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(add, guest, 1, 1, run)
        time.sleep(head_start)
        judged = serial.finish(run)
    assert len(judged["changes"]) == balances(owner)[0] - 100 == (writing.result() is None)


@pytest.mark.long
def test_a_run_that_writes_only_through_another_gate_is_not_idle(owner, guest, serve):
    hasty = serve(owner.app, POLICIES, attribution="tagged", limits={"idle_seconds": 1.5})
    run = hasty.open("enforced")
    for _ in range(10):
        assert add(guest, 1, 1, run) is None
        time.sleep(0.3)
    assert eventually(lambda: hasty.get(run).get("ending")) == "abandoned"
    assert len(hasty.get(run)["decisions"]) == 10


def test_a_guest_without_the_ledger_saves_nothing_that_a_run_would_miss(owner, serve):
    lenient = serve(owner.app, attribution="tagged")
    switched_off = serve(owner.app, attribution="tagged", mode="observe")
    run, rehearsal = owner.open("observed", expect=[]), owner.open("observed", rehearse=True)
    call = start_call(owner, run)
    with psycopg.connect(owner.app.superuser_url, autocommit=True) as admin:
        admin.execute(
            "revoke select on statewatch.shared_traces, statewatch.sidecars from statewatch_ledger"
        )
        try:
            for naming in [{"run": run}, {"run": rehearsal}, {"tag": call["traceparent"]}]:
                assert "another sidecar" in add(lenient, 1, 1, **naming)
            assert add(lenient, 2, 1) is None
            assert add(switched_off, 3, 1, tag=call["traceparent"]) is None
        finally:
            admin.execute(
                "grant select on statewatch.shared_traces, statewatch.sidecars to statewatch_ledger"
            )
    assert balances(owner) == [100, 101, 101, 100]
