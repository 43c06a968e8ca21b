"""Rules mean what the application's SQL means, and the database's own doing is no finding."""

import json

import pytest

from statewatch.core.records import Change, Column, Table
from tests.policy.harness import SCHEMA, kinds
from tests.policy.test_check import statewatch

MORE = r"""
create schema extensions;
create extension citext schema extensions; create extension hstore schema extensions;
create extension ltree schema extensions;
create schema helpers;
create function helpers.is_staff(email text) returns boolean return email like '%@staff.test';
do $$ begin
    execute format('alter database %I set search_path = public, extensions, helpers',
        current_database());
end $$;
create collation loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
create collation natural_order (provider = icu, locale = 'und-u-kn');
create domain login as text collate loose;
create domain address as extensions.citext;
create domain positive as int;
create type pair as (amount numeric, who extensions.citext);
create table people (id int primary key, email extensions.citext, alias address,
    name text collate loose, login login, names text[] collate loose,
    version text collate natural_order, code char(4), pair pair, span int4range, cash money,
    attributes extensions.hstore, path extensions.ltree, rank positive, doc json, docs json[]);
insert into people values (1, 'A@x.test', 'B@x.test', 'Zoë', 'ZOE', '{Zoë}', 'v10', 'ab',
    '(1.50,Ann)', '[1,3]', 12.5, 'a=>1, b=>2', 'top.mid.leaf', -1,
    '{"a": "\u0000 \\u0000 \ud800 \ud83d\ude00", "b": 1}', array['"\u0000"'::json]);
alter domain positive add check (value > 0) not valid;
create table handles (handle text collate loose primary key, n int);
insert into handles values ('Zoë', 0);

create table payments (id int primary key, amount int);
create table card_payments (card text, primary key (id)) inherits (payments);
create table gift_payments (primary key (id)) inherits (card_payments);
insert into card_payments values (1, 5, 'visa');

create table lines (id int primary key, qty int, price int, note text, label text, state text,
    total int generated always as (qty * price) stored, seen timestamptz, version int, cost int);
create table line_log (line int);
insert into lines (id, qty, price, note, label, state, seen, version, cost)
values (1, 1, 10, 'a', 'A', 'open', '2020-01-01', 5, 3);
create function stamp() returns trigger language plpgsql as $$
begin
    NEW.seen = now();  -- new.qty := 0;
    new."version" := old.version + 1;
    return new;
end $$;
create function relabel() returns trigger language plpgsql as $$
begin new.label := upper(new.note); new.cost := coalesce(new.cost, 0); return new; end $$;
create function close_line() returns trigger language plpgsql as $$
begin
    if new.qty = 0 then new.state := 'closed'; insert into line_log values (new.id); end if;
    return new;
end $$;
create trigger stamp before update on lines for each row execute function stamp();
create trigger relabel before insert or update on lines for each row execute function relabel();
create trigger close_line before update on lines for each row execute function close_line();
"""


@pytest.fixture(scope="module")
def database(make_module_app):
    return make_module_app(SCHEMA + MORE, install=False)


def forbidding(table, **selector):
    return "require: " + json.dumps([{"table": table, **selector, "check": "false"}])


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("new.email = 'a@x.test'", True),
        ("new.email like 'a@%'", True),
        ("new.alias = 'b@x.test'", True),
        ("is_staff(new.email)", False),
        ("new.name = 'ZOE'", True),
        ("new.name = 'Joe'", False),
        ("new.login = 'zoë'", True),
        ("'zoe' = any (new.names)", True),
        ("new.version > 'v9'", True),
        ("new.code = 'ab'", True),
        ("new.pair = (1.5, 'ANN')::pair", True),
        ("new.span = '[1,4)'", True),
        ("new.cash > '12'", True),
        ("new.attributes -> 'b' = '2'", True),
        ("new.path <@ 'top.mid'", True),
        ("new.rank < 0", True),
    ],
)
def test_a_condition_means_what_it_does_in_the_applications_sql(desk, database, condition, holds):
    assert database.sql(f"select {condition.replace('%', '%%')} from people new", ()) == [(holds,)]
    judgement = desk.open(forbidding("people", where=condition)).commit(
        "update people set id = 1, doc = null"
    )
    assert kinds(judgement) == ["wrong"] * holds


@pytest.mark.parametrize(
    ("column", "equal", "other"),
    [
        ("email", "a@X.test", "b@x.test"),
        ("alias", "b@X.test", "a@x.test"),
        ("name", "zoe", "joe"),
        ("login", "zoë", "joe"),
        ("names", ["ZOE"], ["joe"]),
        ("version", "v10", "V10"),
        ("pair", "(1.5,ann)", "(1.5,bob)"),
        ("span", "[1,4)", "[1,3)"),
        ("cash", "12.50", "12.51"),
        ("attributes", "b=>2,a=>1", "a=>1"),
        ("path", "top.mid.leaf", "top.mid"),
    ],
)
def test_literals_are_compared_as_the_column_is(desk, column, equal, other):
    write = "update people set doc = null"
    for value, matches in ((equal, True), (other, False)):
        attempt = desk.open(forbidding("people", key={column: value}))
        assert kinds(attempt.commit(write)) == ["wrong"] * matches
        rule = {"table": "people", "values": {column: value}, "columns": ["doc"]}
        assert kinds(desk.open(f"expect: [{json.dumps(rule)}]").end(write)) == ["wrong"] * (
            not matches
        )
        assert kinds(desk.open(f"expect: [{json.dumps(rule)}]").end()) == ["missing"] * (
            not matches
        )


def test_a_table_from_the_ledger_has_todays_collations(desk):
    columns = (Column("handle", "text", "text"), Column("n", "integer", "int4"))
    change = Change(Table("public", "handles", columns, ("handle",)), ("Zoë", "0"), ("Zoë", "1"))
    assert kinds(desk.open(forbidding("handles", key={"handle": "zoe"})).observe([change])) == [
        "wrong"
    ]


def test_equal_values_take_one_lock(desk):
    attempt = desk.open("mode: enforce\nrequire: [{table: people, lock: new.name, check: 'true'}]")
    attempt.commit("update people set rank = 1")
    attempt.commit("update people set name = 'ZOE'")
    first, second = attempt.reader.locks
    assert first == second


@pytest.mark.parametrize(
    "check",
    [
        "to_jsonb(old)->>'id' = '1' and to_jsonb(new)->>'code' like 'cd%'",
        "exists (select from run.changes c where c.after->>'code' like 'cd%')",
        "new.doc->>'b' = '1'",
        "new.doc->>'a' = '\ufffd \\u0000 \ufffd \U0001f600'",
    ],
)
def test_a_value_that_cannot_be_read_back_fails_no_rule(desk, check):
    attempt = desk.open(f"require:\n- table: people\n  check: |\n    {check}")
    assert kinds(attempt.commit("update people set code = 'cd'")) == []


def test_a_rule_reaches_the_tables_that_inherit_from_its_own(desk):
    attempt = desk.open(forbidding("payments", where="new.amount > 100"))
    assert kinds(attempt.commit("update payments set amount = 101")) == ["wrong"]
    assert kinds(attempt.commit("insert into gift_payments values (2, 101)")) == ["wrong"]
    attempt = desk.open(forbidding("card_payments"))
    assert kinds(attempt.commit("insert into payments values (2, 101)")) == []


def test_a_record_of_an_heir_counts_once(desk):
    policy = "expect: [{table: payments, values: {amount: %d}, count: %d}]"
    assert kinds(desk.open(policy % (5, 1)).end()) == []
    assert kinds(desk.open(policy % (6, 2)).end("update payments set amount = 6")) == ["missing"]


QTY = "expect: [{table: lines, key: {id: 1}, values: {qty: %d}, columns: [note]}]\n"
REPLACED = """delete from lines;
    insert into lines (id, qty, price, note, state, cost, seen, version)
    values (1, 2, 10, 'a', 'open', 3, {}, {})"""


@pytest.mark.parametrize(
    ("write", "extra"),
    [
        ("update lines set qty = 2", []),
        ("update lines set qty = 2, note = 'b', label = 'mine', seen = null, version = 0", []),
        ("update lines set qty = 2, price = 1", ["price"]),
        ("update lines set qty = 2, cost = 9", ["cost"]),
        ("update lines set qty = 2, state = 'closed'", ["state"]),
        (REPLACED.format("'1999-01-01'", 1), ["seen", "version"]),
    ],
)
def test_only_what_the_writer_had_a_say_in_is_extra(desk, write, extra):
    judgement = desk.open(QTY % 2).end(write)
    assert kinds(judgement) == ["extra"] * len(extra)
    assert [finding.column for finding in judgement.findings] == extra


def test_a_maintained_column_can_still_be_expected(desk):
    policy = "ignore: [lines.qty]\nexpect: [{table: lines, op: update, values: {total: 20}}]"
    assert kinds(desk.open(policy).end("update lines set qty = 2")) == []
    assert kinds(desk.open(policy).end("update lines set qty = 3")) == ["wrong"]


def test_what_follows_an_ignored_column_is_no_change(desk):
    policy = "ignore: [lines.qty]\nexpect: []"
    assert kinds(desk.open(policy).end("update lines set qty = 2")) == []
    assert kinds(desk.open(policy).end("update lines set qty = qty")) == ["extra"]


def test_a_finding_says_what_to_ignore_and_that_works(desk):
    findings = desk.open(QTY % 0).end("update lines set qty = 0").findings
    advice = sorted(finding.message.partition(" If ")[2] for finding in findings)
    assert advice == [
        "the trigger close_line did that, add `line_log.*` to `ignore`.",
        "the trigger close_line did that, add `lines.state` to `ignore`.",
    ]
    advised = desk.open(QTY % 0 + "ignore: [line_log.*, lines.state]")
    assert kinds(advised.end("update lines set qty = 0")) == []


def test_a_retry_is_the_same_whatever_a_trigger_stamps(desk):
    attempt = desk.open("approve: [{table: lines}]")
    tries = ["update lines set qty = 2", "update lines set qty = 3; update lines set qty = 2"]
    first, second = (attempt.commit(sql, keep=False).approvals for sql in tries)
    assert first[0].fingerprint == second[0].fingerprint


def test_check_warns_of_columns_that_a_trigger_may_set(database, tmp_path):
    (tmp_path / "p.yaml").write_text("name: p\nignore: [lines.cost]\n" + QTY % 2)
    result = statewatch("policy", "check", tmp_path, "--database", database.owner_url, "--json")
    (warning,) = json.loads(result.stdout)["warnings"]
    assert (result.exit_code, warning["line"]) == (0, 3)
    assert "add `lines.state` to `ignore`" in warning["message"]


LOOKED = "exists (select from run.calls c where c.tool = 'get' and {})"


def test_call_names_the_current_call(desk):
    check = LOOKED.format("c.arguments->>'order' = call.arguments->>'order' and c.seq < call.seq")
    for selector in ("tool: refund", "table: refunds"):
        attempt = desk.open(f"require:\n- {selector}\n  check: {check}")
        attempt.call("get", order=1)
        for order, found in ((1, []), (2, ["wrong"])):
            called = attempt.call("refund", order=order)
            written = attempt.commit("insert into refunds (amount) values (1)")
            assert kinds(called) + kinds(written) == found


@pytest.mark.parametrize(
    ("check", "advice"),
    [
        (LOOKED.format("c.arguments->>'order' = arguments->>'order'"), "`call.arguments`"),
        (
            LOOKED.format("(arguments->>'id')::int in ((c.arguments->>'order')::int)"),
            "`call.arguments`",
        ),
        (LOOKED.format("c.arguments @> arguments"), "`call.arguments`"),
        ("exists (select from run.calls where tool = tool)", "`call.tool`"),
        ("exists (select from shipments s where s.order_id = order_id)", "`new.order_id`"),
        ("exists (select from shipments where order_id = order_id)", "`new.order_id`"),
        (LOOKED.format("c.arguments->>'order' = call.arguments->>'order'"), None),
        (LOOKED.format("c.arguments->>'from' = c.arguments->>'to'"), None),
        ("exists (select from shipments where order_id = new.order_id)", None),
        ("call.tool = 'refund'", None),
    ],
)
def test_check_warns_of_a_row_that_is_compared_with_itself(tmp_path, check, advice):
    (tmp_path / "p.yaml").write_text(f"name: p\nrequire:\n- table: refunds\n  check: {check}")
    result = statewatch("policy", "check", tmp_path)
    *warnings, last = result.stdout.splitlines()
    assert (result.exit_code, last) == (0, "1 policy ok: p")
    assert len(warnings) == bool(advice)
    assert all("p.yaml:4: warning: " in line and advice in line for line in warnings)
