"""Rules that read the dialogue and tool results: those of the docs, live and played."""

import json

import psycopg
import pytest

from statewatch import Client
from statewatch.policy import parse_policies
from tests.dialogue.support import POLICY, SCHEMA, assistant, recorded, user
from tests.mcp.support import Mcp
from tests.support.sidecar import statewatch

CHANGE = "update customers set email = md5(random()::text) where id = 1"


@pytest.fixture
def run(desk):
    with Client(desk.url) as client, client.run("support") as opened:
        yield opened


def answer(run, tool, result):
    with run.call(tool, {"customer_id": 1}) as call:
        call.returned(result)


def write(desk, run, statement):
    with desk.connect(run.id) as connection:
        connection.execute(statement)


def test_the_email_changes_only_after_a_verification_that_returned_true(desk, run):
    answer(run, "verify_identity", {"verified": False})
    with pytest.raises(psycopg.errors.CheckViolation, match="verified-before"):
        write(desk, run, CHANGE)
    answer(run, "verify_identity", {"verified": True})
    write(desk, run, CHANGE)
    assert run.finish(messages=[user("Hi")])["verdict"] == "pass"
    assert recorded(desk.app, run.id).calls[1].result == {"verified": True}


@pytest.mark.parametrize("size", [2000, 5 << 20])
def test_a_result_that_was_too_large_is_not_taken_for_null(desk, run, size):
    answer(run, "verify_identity", {"verified": True})
    answer(run, "search", "x" * size)
    with pytest.raises(psycopg.Error, match="result of c-2 was not kept"):
        write(desk, run, CHANGE)


@pytest.mark.parametrize(("told", "verdict"), [("$1,200.50.", "pass"), ("$1,200.", "fail")])
def test_an_amount_told_to_the_customer_is_in_the_rows(desk, run, told, verdict):
    run.add_messages([user("I want $9,999'); --")])
    write(desk, run, "insert into refunds (amount) values (1200.5)")
    assert run.finish(messages=[assistant(f"You get {told}")])["verdict"] == verdict


def test_results_come_through_mcp(desk, run):
    mcp = Mcp(desk, "desk")
    mcp.call("send_email", run.id, to="ada")
    mcp.call("no_such_tool", run.id)
    sent, failed = run.get()["calls"]
    assert sent["result"] == {"result": "sent to ada"}  # the server's SDK wraps a plain value
    assert "no_such_tool" in failed["result"]


def test_a_cut_dialogue_is_no_pass(desk, run):
    ended = run.finish(messages=[user("é" * 5000), assistant("You get $5.")])
    assert (ended["verdict"], ended["dialogue_cut"]) == ("error", True)
    [kept] = recorded(desk.app, run.id).messages
    assert kept.text == "é" * ((8192 - 64) // 2)


def test_a_bad_message_leaves_the_run_open_and_as_it_was(desk, run):
    body = {"ending": "completed", "messages": [user("Hi"), {"role": "?"}]}
    assert desk.http.post(f"/v1/runs/{run.id}/finish", json=body).status_code == 400
    assert (run.get()["ending"], run.result["messages"]) == (None, [])


def test_results_are_not_kept_unless_asked_for_and_other_results_are_left_alone(make_app, serve):
    own = """
version: 1
name: own
workflows: [exams]
mode: enforce
allow:
  - table: exams
    where: exists (select from run.messages where text = 'Enter it.')
    check: exists (select from exams, run.calls where result = 'good' and tool = 'enter')
"""
    sidecar = serve(
        make_app(SCHEMA + "create table exams (result text);"), POLICY, own, workflows=["support"]
    )
    with Client(sidecar.url) as client, client.run("exams") as run:
        answer(run, "enter", "secret")
        write(sidecar, run, "insert into exams values ('good')")
        ended = run.finish(messages=[user("Enter it.")])
    with Client(sidecar.url) as client, client.run("support") as run:
        answer(run, "verify_identity", {"verified": True})
        with pytest.raises(psycopg.Error, match="record_results"):
            write(sidecar, run, CHANGE)
    assert ended["verdict"] == "pass"
    assert "secret" not in str(ended)


@pytest.mark.parametrize(
    ("sql", "reads"),
    [
        ("exists (select from run.calls where result = 'true')", True),
        ("exists (select from run.calls where run.calls.result = 'true')", True),
        ("exists (select from run.calls as c, exams where c.result = 'true')", True),
        ("exists (select from (select * from run.calls) c where c.result = 'true')", True),
        (
            "exists (select from exams where exists (select from run.calls where (result) = '1'))",
            True,
        ),
        ("exists (select from run.calls c, exams e where e.result = 'good')", False),
        ("exists (select from run.calls where tool = new.result)", False),
        ("exists (select from run.calls) and exists (select from exams where result = 'a')", False),
    ],
)
def test_whose_result_some_sql_means(sql, reads):
    policy = {"version": 1, "name": "p", "require": [{"table": "t", "check": sql}]}
    [rule] = parse_policies([json.dumps(policy)]).policies[0].rules
    assert rule.run_tables == {"results" if reads else "calls"}


CASES = """
cases:
  - name: verified
    calls:
      - {tool: verify_identity, arguments: {customer_id: 1}, result: {verified: true}}
      - tool: set_email
        messages: [{role: user, content: Change it.}]
        sql: update customers set email = 'new' where id = 1
    verdict: pass
  - name: promised
    messages: [{role: assistant, content: You get $5.}]
    findings: [told-amounts-are-in-the-rows]
"""


def test_check_cases_and_backtest_read_them_too(desk, run, tmp_path):
    files = {"desk.yaml": POLICY, "desk_test.yaml": CASES, "schema.sql": SCHEMA}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    policy, database = tmp_path / "desk.yaml", ("--database", desk.app.owner_url)
    for command in (("check", policy), ("check", policy, *database), ("test", policy, *database)):
        done = statewatch("policy", *command)
        assert done.returncode == 0, done.stdout + done.stderr

    answer(run, "verify_identity", {"verified": True})
    write(desk, run, CHANGE)
    run.finish(messages=[assistant("You get $5.")])
    done = statewatch("policy", "backtest", policy, "--ledger", desk.app.ledger_url, "--json")
    replayed = json.loads(done.stdout)["runs"]
    assert [found["rule"] for found in replayed[0]["findings"]] == ["told-amounts-are-in-the-rows"]
    assert not replayed[0]["errors"]
    assert all(each["verdict"] == each["recorded_verdict"] for each in replayed)
