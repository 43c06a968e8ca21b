"""In a held run, rules that read live tables hold at the real COMMIT."""

import pytest

from statewatch.policy import parse_policies
from tests.runs.shop import found, write

SCHEMA = """
create table shipments (id int primary key, stuck boolean default false);
create table tickets (id int primary key, status text);
create table refunds (id serial primary key, ticket int, amount int);
create table disputes (id serial primary key, ticket int);
create function is_stuck(int) returns boolean return (select stuck from shipments where id = $1);
"""
POLICY = """
name: desk
mode: enforce
commit: per_run
require:
  - name: unstuck
    table: tickets
    where: new.status = 'solved'
    check: not exists (select from shipments s where s.id = new.id and s.stuck)
  - {name: by-function, table: tickets, where: "new.status = 'closed'", check: not is_stuck(new.id)}
  - name: calm
    table: tickets
    where: new.status = 'paid'
    check: not exists (select from disputes d where d.ticket = new.id)
  - name: capped
    table: refunds
    lock: new.ticket
    check: (select sum(r.amount) from refunds r where r.ticket = new.ticket) <= 100
approve:
  - {name: stuck-refund, table: refunds, where: is_stuck(new.ticket)}
"""
SOLVE = "update tickets set status = 'solved' where id = 1"
STICK = "update shipments set stuck = true where id = 1"
DISPUTE = "insert into disputes (ticket) values (1)"
REFUND = "insert into refunds (ticket, amount) values (%d, 60)"


@pytest.fixture(scope="module")
def module_desk(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), POLICY)


@pytest.fixture
def desk(module_desk):
    module_desk.app.sql(
        "truncate shipments, tickets, refunds, disputes; "
        "insert into shipments values (1), (2); insert into tickets values (1), (2)"
    )
    return module_desk


def play(desk, steps):
    """A step in a tuple is an outsider's."""
    run = desk.open()
    for step in steps:
        if isinstance(step, tuple):
            desk.app.sql(*step)
        else:
            assert write(desk, run, step) is None
    checked = desk.post(f"/v1/runs/{run}/check")
    judged = desk.finish(run)
    assert checked["verdict"] == judged["verdict"]
    return judged


@pytest.mark.parametrize(
    ("steps", "rule"),
    [
        ([SOLVE, (STICK,)], "unstuck"),
        ([SOLVE.replace("solved", "closed"), (STICK,)], "by-function"),
        ([SOLVE, (STICK,), "update shipments set stuck = true where id = 2"], "unstuck"),
        ([SOLVE.replace("solved", "paid"), DISPUTE, "delete from disputes", (DISPUTE,)], "calm"),
        ([REFUND % 1, (REFUND % 1,)], "capped"),
        ([REFUND % 1, (REFUND % 1,), REFUND % 2], "capped"),
    ],
)
def test_what_an_outsider_has_made_untrue_rolls_the_run_back(desk, steps, rule):
    judged = play(desk, steps)
    assert (found(judged), judged["verdict"]) == ([("wrong", rule)], "fail")
    assert not judged["committed"]
    assert desk.app.sql("select from tickets where status is not null") == []
    assert len(desk.app.sql("table refunds")) <= 1


def test_also_if_the_outsider_writes_during_a_later_transaction(desk):
    run = desk.open()
    write(desk, run, SOLVE)
    with desk.connect(run, autocommit=False) as connection:
        connection.execute(REFUND % 2)
        desk.app.sql(STICK)
    assert found(desk.finish(run)) == [("wrong", "unstuck")]


def test_a_change_that_has_come_to_need_an_approval_is_rolled_back(desk):
    judged = play(desk, [REFUND % 1, (STICK,)])
    assert (judged["verdict"], judged["committed"]) == ("error", False)
    assert judged["errors"][0]["rule"] == "stuck-refund"


@pytest.mark.parametrize(
    "steps",
    [
        [SOLVE, STICK],
        [SOLVE.replace("solved", "closed"), STICK, REFUND % 2],
        [SOLVE, (STICK,), (STICK.replace("true", "false"),)],
        [SOLVE, (STICK.replace("1", "2"),)],
    ],
)
def test_the_runs_own_later_changes_and_harmless_ones_do_not_count(desk, steps):
    judged = play(desk, steps)
    assert (judged["verdict"], judged["committed"]) == ("pass", True)


@pytest.mark.parametrize(
    ("check", "stale"),
    [
        ("right(new.status, 1) in ('x') and abs(new.id) > 0", False),
        ("is_stuck(new.id)", True),
        ("mine.abs(new.id) > 0", True),
        ("exists (select from shipments)", True),
    ],
)
def test_which_rules_are_judged_again(check, stale):
    [policy] = parse_policies([f'{{name: p, require: [{{table: t, check: "{check}"}}]}}']).policies
    assert policy.rules[0].can_go_stale == stale


def test_what_is_kept_for_that_counts_toward_the_runs_bytes(make_app, serve):
    rule = "{table: tickets, check: not is_stuck(length(new.status)) is true}"
    policy = f"{{name: p, mode: enforce, commit: per_run, require: [{rule}]}}"
    desk = serve(
        make_app(SCHEMA + "alter table tickets add hits int"), policy, limits={"run_bytes": "1MB"}
    )
    desk.app.sql("insert into tickets values (1, repeat('x', 200000), 0)")
    run = desk.open()
    for _ in range(6):
        write(desk, run, "update tickets set hits = hits + 1")
    judged = desk.finish(run)
    assert (judged["verdict"], judged["committed"]) == ("error", False)
    assert "limits.run_bytes" in judged["errors"][0]["message"]
