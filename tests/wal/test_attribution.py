"""Whose a change is, and what is made of it. Each test has customers and orders of its own."""

import psycopg
import pytest

from tests.support.sidecar import eventually, statewatch
from tests.wal.shop import (
    SCHEMA,
    TAG,
    cancel,
    cancelled,
    changed,
    errors,
    kinds,
    transaction,
    write,
)

CANCEL = """
name: cancel
workflows: [cancel]
params: {customer: int, order: int}
scope:
  - {table: orders, where: new.customer_id = :customer}
  - table: refunds
    where: new.order_id in (select id from orders where customer_id = :customer)
expect:
  - {table: orders, op: update, where: new.id = :order, values: {status: cancelled}}
allow:
  - {table: refunds, op: insert}
"""
CUSTOMER = """
name: customer
workflows: [customer]
params: {customer: int}
scope: [{table: orders, where: new.customer_id = :customer}]
"""
CANCELLING = """
name: cancelling
workflows: [cancelling]
params: {order: int}
expect: [{table: orders, op: update, where: new.id = :order and new.status = 'cancelled'}]
"""
ERRANDS = "{name: errands, workflows: [browse, refund]}"
RULES = """
name: rules
workflows: [support]
mode: enforce
require:
  - {name: no-wipe, tool: wipe, check: false}
  - {name: small, table: refunds, check: new.amount < 100}
  - name: cancelled-first
    table: refunds
    check: (select status from orders where id = new.order_id) = 'cancelled'
  - name: verified-first
    table: orders
    where: new.status = 'held'
    check: exists (select from run.calls where tool = 'verify')
"""


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, serve_module):
    return serve_module(app, CANCEL, CUSTOMER, CANCELLING, ERRANDS, RULES)


def call(sidecar, run, tool, work=lambda: None):
    started = sidecar.post(f"/v1/runs/{run}/calls", tool=tool, arguments={})
    work()
    sidecar.post(f"/v1/runs/{run}/calls/{started['id']}/finish", is_error=False)


@pytest.mark.by_version
def test_a_tag_is_exact_wherever_it_stands(app, sidecar):
    run, other = sidecar.open(expect=cancelled(10)), sidecar.open(expect=[])
    with transaction(app) as connection:
        connection.execute(cancel(10))
        connection.execute(TAG, [run])
    write(app, cancel(11), "a-run-of-another-sidecar")
    ended = sidecar.finish(run)
    assert (ended["verdict"], changed(ended)) == ("pass", [("orders", "update", 10, "tag")])
    assert sidecar.finish(other)["verdict"] == "pass"


def test_finish_and_check_wait_for_a_commit_that_is_not_on_disk(app, sidecar):
    with transaction(app) as idle:
        run = sidecar.open(expect=cancelled(12))
        write(app, f"set synchronous_commit = off; {cancel(12)}", run)
        idle.execute(cancel(13))  # the WAL now ends in a record that nothing flushes
        assert sidecar.post(f"/v1/runs/{run}/check")["verdict"] == "pass"
        write(app, f"set synchronous_commit = off; {cancel(14)}", run)
        assert kinds(sidecar.finish(run)) == ("fail", ["extra"])


def test_scope_picks_the_customers_changes_and_nobody_elses_are_kept(app, sidecar):
    run = sidecar.open("cancel", params={"customer": 2, "order": 20})
    write(app, f"{cancel(20)}; update orders set note = 'private-1' where id = 30")
    write(app, "insert into refunds values (1, 20, 5), (2, 30, 987.65)")
    write(app, cancel(21), "a-run-of-another-sidecar")
    ended = sidecar.finish(run)
    assert ended["verdict"] == "pass"
    assert changed(ended) == [("orders", "update", 20, "scope"), ("refunds", "insert", 1, "scope")]
    shown = statewatch("runs", "show", run, "--ledger", app.ledger_url, check=True).stdout
    assert "orders id=20 (inferred from its scope)" in shown
    stored = str(app.ledger_database.sql("select body from statewatch.entries")) + sidecar.log()
    assert "private-1" not in stored
    assert "987.65" not in stored


@pytest.mark.parametrize(
    ("customer", "sql", "found"),
    [
        (4, "select", ["missing"]),
        (5, cancel(51), ["missing", "extra"]),
        (6, f"{cancel(60)}; delete from orders where id = 61", ["extra"]),
        (7, "update orders set status = 'lost' where id = 70", ["wrong"]),
    ],
)
def test_a_wrong_run_is_a_silent_failure(app, sidecar, customer, sql, found):
    run = sidecar.open("cancel", params={"customer": customer, "order": customer * 10})
    write(app, sql)
    ended = sidecar.finish(run)
    assert (kinds(ended), ended["silent"]) == (("fail", found), True)


def test_a_row_comes_whole_into_scope_though_its_transaction_wrote_it_in_steps(app, sidecar):
    run = sidecar.open("customer", params={"customer": 500})
    write(
        app,
        "insert into orders (id) values (5000); "
        "update orders set customer_id = 500 where id = 5000",
    )
    assert changed(sidecar.finish(run)) == [("orders", "insert", 5000, "scope")]


def test_a_commit_from_just_before_a_run_is_not_in_its_scope(app, sidecar):
    keeps_it_reading = sidecar.open(expect=[])
    with psycopg.connect(app.owner_url, autocommit=True) as connection:
        connection.execute("set synchronous_commit = off")
        for order in range(80, 85):
            connection.execute(cancel(order))
            run = sidecar.open("customer", params={"customer": 8})
            assert sidecar.finish(run)["changes"] == []
    sidecar.finish(keeps_it_reading)


def test_a_change_that_two_runs_could_claim_is_blamed_on_neither(app, sidecar):
    runs = [
        sidecar.open("cancel", params={"customer": 9, "order": 90}),
        sidecar.open(expect=cancelled(90)),
    ]
    write(app, cancel(90))
    for ended in map(sidecar.finish, runs):
        assert "blamed on neither" in errors(ended)
        assert ended["changes"] == []


def test_a_transaction_with_two_tags_is_blamed_on_neither(app, sidecar):
    runs = [sidecar.open(expect=[]), sidecar.open(expect=[])]
    with transaction(app, runs[0]) as connection:
        connection.execute(cancel(91))
        connection.execute(TAG, [runs[1]])
    for ended in map(sidecar.finish, runs):
        assert "another run's" in errors(ended)


def test_a_tag_outside_its_transaction_is_an_error(app, sidecar):
    run = sidecar.open(expect=[])
    app.sql(TAG.replace("true", "false"), [run])
    assert "outside its transaction" in errors(sidecar.finish(run))


def test_a_run_that_could_see_nothing_passes_only_if_its_workflow_is_known_to_tag(app, sidecar):
    blind, unconcerned = sidecar.open("browse", expect=[]), sidecar.open("browse")
    write(app, "insert into visits values ('/')")
    assert "no scope and no transaction had its tag" in errors(sidecar.finish(blind))
    assert sidecar.finish(unconcerned)["verdict"] == "pass"
    idle, writing = sidecar.open("browse", expect=[]), sidecar.open("browse")
    write(app, "insert into visits values ('/')")
    write(app, "insert into visits values ('/')", writing)
    assert [sidecar.finish(run)["verdict"] for run in (writing, idle)] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("order", "its_own", "a_persons", "expected"),
    [
        (200, "({0}, {0}, 5)", "(1{0}, 999, 7)", ("pass", [])),
        (201, None, "(1{0}, 999, 7)", ("fail", ["missing"])),
        (202, None, "({0}, {0}, 5)", ("error", [])),  # perhaps a job of its own, without the tag
    ],
)
def test_beside_tags_an_expect_without_a_key_takes_nobodys_change(
    app, sidecar, order, its_own, a_persons, expected
):
    earlier = sidecar.open("refund")
    write(app, "insert into visits values ('/')", earlier)
    sidecar.finish(earlier)
    wanted = {"table": "refunds", "op": "insert", "values": {"order_id": order, "amount": 5}}
    run = sidecar.open("refund", expect=[wanted])
    write(app, f"insert into refunds values {a_persons.format(order)}")
    if its_own:
        write(app, f"insert into refunds values {its_own.format(order)}", run)
    ended = sidecar.finish(run)
    assert (kinds(ended), len(ended["changes"])) == (expected, bool(its_own))


@pytest.mark.parametrize(
    ("customer", "done", "expected"), [(21, 210, ("pass", [])), (22, 0, ("fail", ["missing"]))]
)
def test_an_expect_without_a_key_keeps_to_the_scope(app, sidecar, customer, done, expected):
    wanted = {"table": "orders", "op": "update", "values": {"status": "cancelled"}}
    run = sidecar.open("customer", params={"customer": customer}, expect=[wanted])
    write(app, f"{cancel(done)}; {cancel(900 + customer)}")
    assert kinds(sidecar.finish(run)) == expected


@pytest.mark.parametrize(
    ("order", "steps", "verdict"),
    [
        (230, ["update {} status = 'cancelled'", "delete from orders"], "fail"),
        (231, ["update {} status = 'cancelled'", "update {} status = 'open'"], "fail"),
        (232, ["update {} status = 'cancelled'", "update {} id = 2320"], "fail"),
        (233, ["update {} status = 'cancelled'"], "pass"),
    ],
)
def test_work_that_an_expect_picked_is_not_undone_unseen(app, sidecar, order, steps, verdict):
    run = sidecar.open("cancelling", params={"order": order})
    for step in steps:
        write(app, f"{step.format('orders set')} where id = {order}")
        write(app, f"update orders set note = '{len(step)}' where id = 998")
    assert sidecar.finish(run)["verdict"] == verdict


@pytest.mark.parametrize(
    ("refund", "first", "then", "verdict"), [(240, 0, 5, "pass"), (241, 5, 500, "fail")]
)
def test_an_inserted_record_is_judged_as_it_ends_up(app, sidecar, refund, first, then, verdict):
    wanted = {"table": "refunds", "op": "insert", "key": {"id": refund}, "values": {"amount": 5}}
    run = sidecar.open("refund", expect=[wanted])
    write(app, f"insert into refunds (id, amount) values ({refund}, {first})")
    write(app, f"update refunds set amount = {then} where id = {refund}")
    assert sidecar.finish(run)["verdict"] == verdict


def test_a_record_that_leaves_the_scope_is_seen_to_go(app, sidecar):
    run = sidecar.open("cancel", params={"customer": 25, "order": 250})
    write(app, f"{cancel(250)}; update orders set customer_id = 777 where id = 251")
    assert kinds(sidecar.finish(run)) == ("fail", ["extra"])


@pytest.mark.long
def test_a_backend_that_is_known_to_tag_has_nothing_inferred_from_expect(app, serve_module):
    trusting = serve_module(app, attribution="tagged")
    idle, refunding = trusting.open(expect=[]), trusting.open()
    write(app, "insert into refunds values (10)")
    write(app, "insert into refunds values (11)", refunding)
    intents = [{"expect": [{"table": "refunds", "op": "insert"}]}]
    ended = trusting.finish(refunding, intents=intents)
    assert (ended["verdict"], changed(ended)) == ("pass", [("refunds", "insert", 11, "tag")])
    assert trusting.finish(idle)["verdict"] == "pass"


@pytest.mark.long
def test_policies_can_be_checked_as_the_role_that_only_reads(app, sidecar):
    done = statewatch("policy", "check", sidecar.policy_folder, "--database", app.watcher_url)
    assert done.stdout.startswith("5 policies ok"), done.stdout + done.stderr


def test_an_intent_that_comes_after_its_change_is_neither_a_pass_nor_missing(app, sidecar):
    run = sidecar.open()
    write(app, cancel(100))
    assert "came too late" in errors(sidecar.finish(run, intents=[{"expect": cancelled(100)}]))


def test_an_intent_that_comes_before_the_first_call_is_in_time(app, sidecar):
    run = sidecar.open()
    write(app, cancel(111))
    sidecar.http.patch(f"/v1/runs/{run}", json={"intents": [{"expect": cancelled(110)}]})
    call(sidecar, run, "cancel", lambda: write(app, cancel(110)))
    assert sidecar.finish(run)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("customer", "done", "wanted", "expected"),
    [
        (12, 120, 120, ("pass", [])),
        (13, 0, 130, ("fail", ["missing"])),
        (14, 150, 150, ("error", [])),  # outside its scope, so nobody knows who did it
    ],
)
def test_a_late_intent_is_judged_within_a_scope(app, sidecar, customer, done, wanted, expected):
    run = sidecar.open("customer", params={"customer": customer})
    write(app, f"{cancel(done)}; update orders set note = 'by {customer}' where id = 999")
    assert kinds(sidecar.finish(run, intents=[{"expect": cancelled(wanted)}])) == expected


def test_a_scope_without_its_param_cannot_pass_over_changes(app, sidecar):
    never, late = sidecar.open("customer"), sidecar.open("customer")
    write(app, cancel(160))
    sidecar.http.patch(f"/v1/runs/{late}", json={"params": {"customer": 16}})
    assert "lacks a param" in errors(sidecar.finish(never))
    assert "came too late" in errors(sidecar.finish(late))


def test_a_job_lands_while_the_run_settles(app, sidecar):
    run = sidecar.open(expect=cancelled(170), settle_seconds=1)
    assert sidecar.finish(run, wait=False)["verdict"] is None
    write(app, cancel(170))
    assert eventually(lambda: sidecar.get(run)["verdict"]) == "pass"


def test_rules_on_calls_refuse_and_rules_on_rows_flag_at_once(app, sidecar):
    run = sidecar.open()
    assert sidecar.post(f"/v1/runs/{run}/calls", tool="wipe", arguments={})["decision"] == "blocked"
    write(app, f"{cancel(180)}; insert into refunds values (3, 180, 500)", run)
    [commit] = eventually(lambda: sidecar.get(run)["decisions"][1:])
    assert (commit["decision"], commit["committed"]) == ("would_block", True)
    assert [finding["rule"] for finding in commit["findings"]] == ["small"]
    ended = sidecar.finish(run)
    assert (ended["verdict"], ended["inexact_rules"]) == ("fail", ["rules/cancelled-first"])
    assert sidecar.metric("statewatch_blocks_total", rule="small", decision="would_block") == 1


@pytest.mark.parametrize(
    ("order", "tools", "verdict"),
    [(190, ["verify", "hold"], "pass"), (191, ["hold", "verify"], "fail")],
)
def test_a_commit_is_judged_by_the_calls_that_came_before_it(app, sidecar, order, tools, verdict):
    run = sidecar.open()
    for tool in tools:
        sql = f"update orders set status = 'held' where id = {order} and '{tool}' = 'hold'"
        call(sidecar, run, tool, lambda sql=sql: write(app, sql, run))
    ended = sidecar.finish(run)
    assert ended["verdict"] == verdict
    assert ended["decisions"][0]["call"] == f"c-{tools.index('hold') + 1}"


@pytest.mark.parametrize("asked", [{"rehearse": True}, {"expect": [], "commit": "per_run"}])
def test_a_run_that_needs_the_gate_is_refused(sidecar, asked):
    answer = sidecar.http.post("/v1/runs", json={"workflow": "support", **asked})
    assert answer.is_client_error
    assert "needs the gate" in answer.text
