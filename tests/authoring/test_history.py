"""`policy draft` and `policy backtest`, on runs that a real sidecar recorded."""

import json

import psycopg
import pytest
from ruamel.yaml import YAML

from statewatch.authoring.backtest import backtest, recorded_runs
from statewatch.authoring.draft import draft, good_runs
from statewatch.core.errors import StatewatchError
from statewatch.ledger import reading
from statewatch.policy import parse_policies
from tests.support.sidecar import statewatch

SCHEMA = """
create table orders (
    id integer primary key, status text, email text, vip boolean,
    touched timestamptz, due timestamptz
);
create table refunds (id serial primary key, order_id integer, amount numeric(8, 2), reason text);
create table "Odd [log]: #1" ("Order Id" integer primary key, "a: b" text, doc jsonb, tags text[]);
insert into orders select n, 'open', 'a@example.com', n = 4 from generate_series(1, 9) n;
"""
THEN = """
name: then
mode: enforce
require: [{name: no-deletes, table: orders, op: delete, check: false}]
"""
ODD = "no\n# \x1b[2J \u2028 'é\" \U0001f600"


def cancel(order, amount, status="cancelled"):
    return [
        f"update orders set status = '{status}', touched = now(), due = '2031-01-0{order}'"
        f" where id = {order}",
        f"insert into refunds (order_id, amount, reason) values ({order}, {amount}, 'no')",
    ]


def log(order):
    values = psycopg.sql.SQL("({}, {}, '{{\"n\": 1.50}}', '{{x,\"y z\"}}')").format(order, ODD)
    return f'insert into "Odd [log]: #1" values {values.as_string()}'


@pytest.fixture(scope="module")
def app(make_module_app, serve_module):
    app = make_module_app(SCHEMA)
    redact = {"key": "k" * 32, "columns": ["orders.email"], "arguments": ["card"]}
    sidecar = serve_module(app, THEN, redact=redact)
    for run, workflow, order, statements in [
        ("good-1", "cancel", 1, [*cancel(1, 10), log(1)]),
        ("good-2", "cancel", 2, [*cancel(2, 20), *cancel(2, 5)[1:], log(2)]),
        ("good-3", "cancel", 3, ["delete from orders where id = 3", *cancel(3, 600)]),
        ("wrong", "cancel", 4, cancel(4, 40, "closed")),
        ("missing", "cancel", 5, cancel(5, 50)[:1]),
        ("extra", "cancel", 6, [*cancel(6, 60), "update orders set email = 'b' where id = 7"]),
        ("idle", "look", 8, []),
    ]:
        sidecar.open(workflow, id=run, params={"order_id": order, "unused": "x"})
        with sidecar.connect() as connection:
            for statement in statements:
                calls, tool = f"/v1/runs/{run}/calls", statement.split()[0]
                call = sidecar.post(calls, tool=tool, arguments={"card": "4111"})
                try:
                    connection.execute(statement)
                except psycopg.errors.CheckViolation:
                    assert tool == "delete"
                sidecar.post(f"{calls}/{call['id']}/finish", is_error=False)
        sidecar.finish(run)
    sidecar.stop()
    return app


def drafted(app, workflow, *runs):
    with reading.connect(app.ledger_url) as connection:
        return draft(workflow, good_runs(connection, workflow, runs))


def replayed(app, policy, database=None):
    policies = parse_policies([policy])
    with reading.connect(app.ledger_url) as connection:
        runs = recorded_runs(connection, policies, reading.Filter(), 0)
        report = backtest(policies, runs, database or app.ledger_url, ())
    rules = {rule["rule"]: rule for rule in report["rules"]}
    return {run["id"]: run for run in report["runs"]}, rules


def candidate(*rules):
    return f"name: candidate\nworkflows: [cancel]\nrequire: [{', '.join(rules)}]"


def test_a_draft_says_what_the_good_runs_had_in_common(app):
    text = drafted(app, "cancel", "good-1", "good-2", "good-3")
    policy = YAML(typ="safe").load(text)
    assert (policy["mode"], policy["params"]) == ("observe", {"order_id": "integer"})
    assert policy["ignore"] == ["orders.touched"]
    assert policy["expect"] == [
        {
            "name": "update-orders",
            "table": "orders",
            "op": "update",
            "count": 1,
            "where": "new.id = :order_id",
            "values": {"status": "cancelled"},
            "columns": ["due"],
        },
        {
            "name": "insert-refunds",
            "table": "refunds",
            "op": "insert",
            "where": "new.order_id = :order_id",
            "count": {"min": 1, "max": 2},
            "values": {"reason": "no"},
        },
    ]
    [sometimes] = policy["allow"]
    assert sometimes["values"] == {"a: b": ODD, "doc": {"n": 1.5}, "tags": ["x", "y z"]}
    assert "# inserted in 2 of 3 runs" in text and "# in all 4 records" in text
    assert text.replace("\n", "").isprintable()


def test_a_draft_passes_its_runs_and_fails_the_bad_ones(app):
    runs, rules = replayed(app, drafted(app, "cancel", "good-1", "good-2", "good-3"))
    kinds = {name: {finding["kind"] for finding in run["findings"]} for name, run in runs.items()}
    assert kinds == {
        **{name: set() for name in ("good-1", "good-2", "good-3")},
        **{name: {name} for name in ("wrong", "missing", "extra")},
    }
    assert {run["recorded_verdict"] for run in runs.values()} == {"pass"}
    assert not any(rule["inexact"] or rule["unjudged_runs"] for rule in rules.values())


@pytest.mark.parametrize(
    ("workflow", "run"), [("cancel", "good-2"), ("cancel", "extra"), ("look", "idle")]
)
def test_a_draft_from_one_run_passes_it(app, workflow, run):
    runs, _ = replayed(app, drafted(app, workflow, run))
    assert runs[run]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cancel"], "Name the runs .* 'extra'"),
        (["cancle"], "no finished run of workflow 'cancle'"),
        (["cancel", "nothing"], "no run 'nothing'"),
        (["cancel", "idle"], "of workflow 'look'"),
    ],
)
def test_a_draft_needs_good_runs_of_its_workflow(app, arguments, message):
    with pytest.raises(StatewatchError, match=message):
        drafted(app, *arguments)


def test_an_attempt_that_was_refused_is_shown_and_fails_nothing(app):
    runs, _ = replayed(app, candidate("{name: kept, table: orders, op: delete, check: false}"))
    assert runs["good-3"]["verdict"] == "pass"
    assert [finding["rule"] for finding in runs["good-3"]["refused"]] == ["kept"]


def test_each_commit_sees_only_the_calls_before_it(app):
    check = "(select count(*) from run.calls where not is_error) = 1"
    runs, _ = replayed(
        app, candidate(f"{{name: first, table: orders, op: update, check: {check}}}")
    )
    assert [name for name, run in runs.items() if run["verdict"] != "pass"] == ["extra"]


def test_live_tables_are_marked_and_need_a_login_that_reads_them(app):
    check = "not (select o.vip from orders o where o.id = new.order_id)"
    policy = candidate(f"{{name: no-vips, table: refunds, check: {check}}}")
    runs, rules = replayed(app, policy)
    assert (runs["wrong"]["verdict"], rules["no-vips"]["unjudged_runs"]) == ("error", 5)
    runs, rules = replayed(app, policy, app.agent_url)
    assert [finding["exact"] for finding in runs["wrong"]["findings"]] == [False]
    assert (rules["no-vips"]["runs"], rules["no-vips"]["inexact"]) == (1, ["reads live tables"])


def test_only_rules_that_read_redacted_values_are_marked(app):
    _, rules = replayed(
        app,
        candidate(
            "{name: column, table: orders, op: update, check: new.email like '%@%'}",
            "{name: argument, tool: update, check: arguments->>'card' = '4111'}",
            "{name: beside, table: orders, op: update, check: new.status <> 'closed'}",
        ),
    )
    marked = ["reads redacted values"]
    assert {name: rule["inexact"] for name, rule in rules.items()} == {
        "column": marked,
        "argument": marked,
        "beside": [],
    }


def test_tables_of_other_schemas_and_dropped_ones_are_known_from_the_ledger(make_app, serve):
    schema = "create schema shop; create table shop.notes (id int primary key)"
    app = make_app(schema, schemas=("shop",))
    sidecar = serve(app, workflows=["cancel"])
    with sidecar.connect(sidecar.open("cancel", id="wrote")) as connection:
        connection.execute("insert into shop.notes values (1)")
    sidecar.finish("wrote")
    sidecar.finish(sidecar.open("cancel", id="quiet"))
    sidecar.stop()
    app.sql("drop table shop.notes")
    runs, _ = replayed(app, candidate("{table: shop.notes, check: new.id > 1}"))
    assert (runs["wrote"]["verdict"], runs["quiet"]["verdict"]) == ("fail", "pass")


def test_the_backtest_command(app, tmp_path):
    policy = tmp_path / "candidate.yaml"
    policy.write_text(
        candidate("{name: live, table: refunds, check: exists (select from orders)}")
        + "\napprove: [{name: large, table: refunds, where: new.amount > 500}]"
    )
    command = ["policy", "backtest", policy, "--ledger", app.ledger_url]
    shown = statewatch(*command).stdout
    assert "flags 1 of 6 recorded runs" in shown and "large: It would need an approval" in shown
    assert "not exact: reads live tables" in shown and "give --database" in shown
    latest = json.loads(statewatch(*command, "--limit", "2", "--json").stdout)
    assert [run["id"] for run in latest["runs"]] == ["extra", "missing"]
    assert statewatch(*command, "--workflow", "look").returncode == 2
