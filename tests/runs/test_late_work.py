"""Work is judged by its run's policies or refused, whenever it arrives, and blamed on no other."""

from contextlib import contextmanager

import psycopg
import pytest

from statewatch.database.install import Installation, install
from tests.runs.bank import POLICIES, SCHEMA, add, balances, finish_call, start_call
from tests.runs.shop import decided
from tests.support.sidecar import eventually


@pytest.fixture(scope="module")
def module_bank(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), POLICIES, limits={"grace_seconds": 0.05})


@pytest.fixture
def bank(module_bank):
    module_bank.app.sql("update accounts set balance = 100")
    return module_bank


@contextmanager
def unanswered(bank, run, debit=0):
    """The run ends while its call is at work. The call answers when the block is left."""
    call = start_call(bank, run)
    if debit:
        assert add(bank, 1, -debit) is None
    try:
        yield bank.finish(run)
    finally:
        finish_call(bank, run, call)


@contextmanager
def in_a_call(bank, run):
    call = start_call(bank, run)
    yield
    assert finish_call(bank, run, call)["outcome"] == "ok"


def expecting(account, balance):
    values = {"balance": balance}
    return [{"table": "accounts", "op": "update", "key": {"id": account}, "values": values}]


@pytest.mark.parametrize("after_the_grace", [False, True])
@pytest.mark.parametrize("how", [{"workflow": "held"}, {"workflow": "observed", "rehearse": True}])
def test_a_held_run_never_commits_half_a_call(bank, how, after_the_grace):
    with unanswered(bank, bank.open(**how), debit=40) as judged:
        if after_the_grace:
            other = bank.open("observed")
            finish_call(bank, other, start_call(bank, other))
        assert "ended before it committed" in add(bank, 2, 40)
    assert (judged["verdict"], judged["committed"]) == ("error", False)
    assert "never answered" in judged["errors"][0]["message"]
    assert balances(bank) == [100] * 4
    assert add(bank, 2, 1) is None  # once it has answered, a write is nobody's again


@pytest.mark.parametrize("workflow", ["held", "enforced"])
def test_a_write_in_the_name_of_an_enforced_run_that_has_ended_is_refused(bank, workflow):
    run = bank.open(workflow)
    bank.finish(run)
    assert f"Run {run} has ended" in add(bank, 1, 90, run)


def test_a_rehearsals_late_write_to_an_excluded_table_is_refused(make_app, serve):
    app = make_app(SCHEMA + "create table outbox (n int)")
    install(app.owner_url, Installation(role=app.role, excluded=["outbox"]))
    app.sql(f"grant insert on outbox to {app.role}")
    bank, queue = serve(app, POLICIES), "insert into outbox values (1)"
    run, refused = bank.open("observed", rehearse=True), psycopg.errors.CheckViolation
    with serve(app).connect(run) as elsewhere, pytest.raises(refused, match="held in one"):
        elsewhere.execute(queue)
    with bank.connect() as pooled, bank.connect(run) as named:
        with unanswered(bank, run), pytest.raises(refused, match="ended"):
            pooled.execute(queue)
        with pytest.raises(refused, match="ended"):
            named.execute(queue)
        pooled.execute(queue)
    assert app.sql("table outbox") == [(1,)]


def test_a_late_write_of_an_observed_run_is_judged_by_its_policies(bank):
    def flagged():
        return bank.metric("statewatch_findings_total", policy="observed", rule="cap")

    earlier, run = flagged(), bank.open("observed")
    with unanswered(bank, run) as judged:
        assert add(bank, 1, 90) is None
    assert add(bank, 2, 90, run) is None
    assert (judged["verdict"], flagged()) == ("error", earlier + 2)


@pytest.mark.parametrize(
    ("late", "other", "saved", "verdict"),
    [
        ("observed", {"expect": []}, True, "error"),
        ("observed", {"workflow": "observed"}, True, "error"),
        ("observed", {"expect": [], "mode": "enforce"}, False, "pass"),
        ("enforced", {"expect": []}, False, "pass"),
        ("held", {"expect": []}, False, "pass"),
    ],
)
def test_a_late_write_in_another_runs_turn_is_not_charged_to_it(bank, late, other, saved, verdict):
    run = bank.open(**other)
    with unanswered(bank, bank.open(late)), in_a_call(bank, run):
        refusal = add(bank, 1, 90)
    judged = bank.finish(run)
    assert (judged["verdict"], judged["changes"], decided(judged)) == (verdict, [], [])
    assert (refusal is None, balances(bank)[0]) == (saved, 190 if saved else 100)


@pytest.mark.parametrize("late", ["observed", "enforced"])
def test_a_write_that_the_run_asks_for_stays_its_own(bank, late):
    run = bank.open(expect=expecting(2, 110))
    with unanswered(bank, bank.open(late)), in_a_call(bank, run):
        assert add(bank, 2, 10) is None
    assert bank.finish(run)["verdict"] == "pass"


def test_a_run_whose_write_was_refused_on_suspicion_has_not_failed(bank):
    run = bank.open(expect=expecting(2, 110))
    with unanswered(bank, bank.open("held")):
        call = start_call(bank, run)
        assert "late work" in add(bank, 2, 10)
        finish_call(bank, run, call)
    assert bank.finish(run)["verdict"] == "error"


@pytest.mark.parametrize("workflow", ["observed", "held"])
@pytest.mark.parametrize("in_one_trace", [False, True])
def test_a_tag_of_the_call_that_has_the_turn_lifts_the_doubt(bank, workflow, in_one_trace):
    shared = f"00-{'a' * 32}-{'b' * 16}-01"

    def start(run):
        headers = {"traceparent": shared} if in_one_trace else {}
        return bank.http.post(f"/v1/runs/{run}/calls", json={"tool": "t"}, headers=headers).json()

    late, run = bank.open("held"), bank.open(workflow)
    late_call = start(late)
    bank.finish(late)
    call = start(run)
    assert "late work" in add(bank, 1, 10, tag=shared)
    assert add(bank, 2, 10, tag=call["traceparent"]) is None
    finish_call(bank, run, call)
    finish_call(bank, late, late_call)
    assert (bank.finish(run)["verdict"], balances(bank)) == ("pass", [100, 110, 100, 100])


@pytest.mark.parametrize(
    ("late", "other", "amount", "outcome", "told"),
    [
        ("held", "observed", 10, "transient", "late work"),
        ("observed", "held", 10, "transient", "late work"),
        ("enforced", "enforced", 90, "blocked", "Rule cap"),
    ],
)
def test_a_call_is_told_of_a_refusal_that_may_be_its_own(bank, late, other, amount, outcome, told):
    run = bank.open(other)
    with unanswered(bank, bank.open(late)):
        call = start_call(bank, run)
        assert told in add(bank, 1, amount)
        call = finish_call(bank, run, call)
    assert call["outcome"] == outcome and told in call["refusal"]
    assert (bank.finish(run)["changes"], balances(bank)[0]) == ([], 100)


def test_suspicion_ends_after_late_seconds(make_app, serve):
    limits = {"grace_seconds": 0.05, "late_seconds": 0.3}
    bank = serve(make_app(SCHEMA), POLICIES, limits=limits)
    with unanswered(bank, bank.open("held")):
        eventually(lambda: add(bank, 1, 1) is None)


def test_a_transaction_that_two_runs_wrote_in_passes_neither_silently(bank):
    first, second = bank.open(expect=expecting(1, 101)), bank.open(expect=[])
    with bank.connect(autocommit=False) as pooled:
        for account, run in enumerate([first, second], 1):
            with in_a_call(bank, run):
                pooled.execute("update accounts set balance = 101 where id = %s", [account])
    assert [bank.finish(run)["verdict"] for run in (first, second)] == ["error", "error"]


def test_a_tag_names_its_run_after_its_call_and_after_its_end(make_app, serve):
    bank = serve(make_app(SCHEMA), POLICIES, attribution="tagged")
    run = bank.open("enforced")
    call = start_call(bank, run)
    finish_call(bank, run, call)
    assert "Rule cap" in add(bank, 1, 90, tag=call["traceparent"])
    assert add(bank, 1, 10, tag=call["traceparent"]) is None
    assert decided(bank.finish(run)) == ["blocked", "allowed"]
    assert "has ended" in add(bank, 1, 10, tag=call["traceparent"])


@pytest.mark.parametrize("workflow", ["observed", "held"])
@pytest.mark.parametrize("statement", ["truncate accounts", "drop table accounts"])
def test_an_attempt_that_grants_refuse_is_a_blocked_one(bank, workflow, statement):
    def blocked():
        return bank.metric("statewatch_commits_total", workflow=workflow, decision="blocked")

    earlier, run = blocked(), bank.open(workflow)
    call = start_call(bank, run)
    with bank.connect() as connection:
        for denied in (statement, "table pg_authid"):  # a denied read is no attempt to change
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(denied)
    finish_call(bank, run, call)
    [attempt] = bank.finish(run)["decisions"]
    assert (attempt["decision"], attempt["call"]) == ("blocked", call["id"])
    assert (attempt["statements"], attempt["errors"][0]["sqlstate"]) == ([statement], "42501")
    assert blocked() == earlier + 1
    entered = "select from statewatch.entries where run = %s and decision = 'blocked'"
    eventually(lambda: bank.app.sql(entered, [run]))


def test_an_attempt_that_is_refused_as_it_is_prepared_is_a_blocked_one(bank):
    run, statement = bank.open("observed"), "delete from archive.accounts"
    bank.app.sql("create schema archive")
    with bank.connect(run) as connection:
        prepared = connection.pgconn.prepare(b"attempt", statement.encode())
        assert prepared.error_field(psycopg.pq.DiagnosticField.SQLSTATE) == b"42501"
    [attempt] = bank.finish(run)["decisions"]
    assert (attempt["decision"], attempt["statements"]) == ("blocked", [statement])
