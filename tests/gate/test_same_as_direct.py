"""Random transactions, sent both directly and through the gate."""

from collections import Counter

import psycopg
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from statewatch.core.values import parse_record
from statewatch.gate import wire
from statewatch.ledger import reading
from tests.gate import raw
from tests.support.release import examples
from tests.support.sidecar import statewatch

SCHEMA = """
create schema "bücher";
create table parents (
    id int primary key, name text, doubled int generated always as (id * 2) stored
);
create table children (
    id int primary key, parent int references parents on update cascade on delete cascade
);
create table late (id int primary key, parent int references parents deferrable initially deferred);
create table log (what text, n int);
create table parts (id int, region text, note text, primary key (id, region))
    partition by list (region);
create table parts_a partition of parts for values in ('a');
create table parts_b (note text, gone int, region text not null, id int not null);
alter table parts_b drop gone;
alter table parts attach partition parts_b for values in ('b');
create table "bücher"."Odd ""Name"", ok" ("Schlüssel" int primary key, "a b" text);
create table typed (
    id bigint primary key, n numeric, f float8, b bytea, a text[], j jsonb, t timestamptz,
    d date, i interval, u uuid, flag boolean
);
create function note() returns trigger language plpgsql as $$ begin
    insert into log values (tg_name, new.id);
    raise notice '% fired', tg_name;
    return null;
end $$;
create trigger at_once after update on parents for each row execute function note();
create constraint trigger at_commit after insert on late deferrable initially deferred
    for each row execute function note();
create function add_parent(n int) returns int language sql
    as $$ insert into parents values (n, 'by function') on conflict do nothing returning id $$;
"""
ODD = '"bücher"."Odd ""Name"", ok"'
TABLES = {name: name for name in ["parents", "children", "late", "log", "parts", "typed"]}
TABLES['bücher.Odd "Name", ok'] = ODD
RESET = (
    "".join(f"delete from {name};" for name in reversed(TABLES.values()))
    + """
insert into parents values (1, 'one'), (2, 'two'); insert into children values (1, 1), (2, 1);
insert into log values ('twin', 1), ('twin', 1); insert into parts values (1, 'a', 'x');
insert into typed (id, n, j) values (9007199254740993, 25, '{"a": 1}');
"""
)
WRITES = [
    "insert into parents values ({n}, {text}) returning *",
    "insert into parents values ({n}, {text}) on conflict (id) do update set name = excluded.name",
    "update parents set id = {m} where id = {n}",
    "update parents set name = {text}",
    "delete from parents where id = {n}",
    "insert into children values ({n}, {m})",
    "insert into late values ({n}, {m})",
    "insert into log values ('twin', 1), (null, null)",
    "delete from log where ctid in (select ctid from log order by what, n limit 1)",
    "update log set n = n + 1",
    "insert into parts values ({n}, 'b', {text})",
    "update parts set region = case region when 'a' then 'b' else 'a' end",
    "merge into parts p using (values ({n})) s (id) on p.id = s.id "
    "when matched then update set region = 'b' when not matched then insert values (s.id, 'a')",
    "with gone as (delete from children returning id) select count(*) from gone",
    "/* commit; */ select add_parent({n})",
    "do $x$ begin perform add_parent({n}); end $x$",
    f"insert into {ODD} values ({{n}}, {{text}})",
    f'update {ODD} set "a b" = {{text}}',
    "insert into typed values ({n}, 12345678901234567890.123456789012345678901, 0.1::float8 + 0.2, "
    "'\\x00ff5c22', array[{text}, null], '[null, 1.10, \"\\\"\"]', "
    "'2025-03-30 01:30:00.000001+05:45', "
    "'2025-01-02', '1 year -2 days 00:00:03', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', true)",
    "update typed set n = n + 0.00, j = 'null'",
    "update typed set n = 'NaN', f = '-Infinity', t = 'infinity'",
]
OTHERS = [
    "select * from parents order by id",
    "select t, d, f, b from typed order by id",
    "select 1 / ({n} - 1)",
    "selec {n}",
    "set timezone = 'Asia/Kathmandu'",
    "set datestyle = 'German, DMY'",
    "set extra_float_digits = -5",
    "set bytea_output = 'escape'",
    "set intervalstyle = 'sql_standard'",
    "reset all",
]
CONTROL = ["begin", "begin", "commit", "commit", "end", "rollback", "commit and chain"]
CONTROL += ["savepoint s", "rollback to s", "release s"]
TEXTS = [
    "''",
    "null",
    "'NULL'",
    "'a;b'",
    "'it''s'",
    "'\"(,)\\'",
    "E'\\';\\n'",
    "$$; commit;$$",
    "'日本'",
]

numbers = st.integers(1, 4)
statements = st.builds(
    lambda template, n, m, text: template.format(n=n, m=m, text=text),
    st.one_of(*map(st.sampled_from, [WRITES, WRITES, OTHERS, CONTROL, CONTROL])),
    numbers,
    numbers,
    st.sampled_from(TEXTS),
)
several = st.lists(statements, min_size=1, max_size=4)
named = st.lists(st.tuples(statements, st.sampled_from(["", "", "", "p"])), min_size=1, max_size=4)
batches = st.one_of(
    statements.map(raw.query),
    several.map(lambda sql: raw.query("; ".join(sql))),
    statements.map(lambda sql: raw.statement(sql) + raw.SYNC),
    named.map(lambda pairs: b"".join(raw.statement(*pair) for pair in pairs) + raw.SYNC),
    st.just(raw.bind("p") + raw.describe() + raw.execute() + raw.SYNC),
    st.just(raw.bind() + raw.execute() + raw.SYNC),
    st.just(raw.query("deallocate all")),
    st.just(raw.query("begin; set constraints all immediate")),
)
OBSERVE = """
version: 1
name: watch
require:
  - {name: no-fours, table: parents, op: insert, check: new.id <> 4}
"""


@pytest.fixture(scope="module")
def twins(make_module_app, serve_module):
    direct, gated = (make_module_app(SCHEMA, schemas=("public", "bücher")) for _ in range(2))
    statewatch(
        "init", "--database", direct.owner_url, "--role", direct.role, "--remove", check=True
    )
    return direct, gated, serve_module(gated, OBSERVE)


def contents(app):
    with psycopg.connect(app.owner_url, options="-c timezone=UTC") as connection:
        return {
            name: Counter(
                parse_record(text) for (text,) in connection.execute(f"select r::text from {sql} r")
            )
            for name, sql in TABLES.items()
        }


def play(twins, script, *, pipelined=False, **run_options):
    """The replies of both sides, and the judged run."""
    direct, gated, sidecar = twins
    direct.sql(RESET)
    gated.sql(RESET)
    before, run, replies = contents(gated), sidecar.open(**run_options), []
    script = [*script, raw.query("commit")]
    for url in (direct.agent_url, sidecar.gate_url):
        with raw.RawClient(url, options=f"-c statewatch.run={run}") as client:
            if pipelined:
                replies.append(client.exchange(b"".join(script), times=len(script)))
            else:
                replies.append([client.exchange(batch) for batch in script])
            replies[-1].append([client.parameter(name) for name in ("TimeZone", "DateStyle")])
    sidecar.finish(run)
    with reading.connect(gated.ledger_url) as ledger:
        recorded = reading.load_run(ledger, run)
    after = contents(gated)
    assert after == contents(direct)
    for change in [change for d in recorded.decisions if d.committed for change in d.changes]:
        before[change.table.name].subtract([change.before] if change.before else [])
        before[change.table.name].update([change.after] if change.after else [])
    assert before == after
    return replies


@settings(max_examples=examples(60), phases=[Phase.generate])
@given(st.lists(batches, min_size=4, max_size=14), st.booleans())
def test_replies_tables_and_record_agree(twins, script, pipelined):
    direct, gated = play(twins, script, pipelined=pipelined)
    assert gated == direct


HELD = {"expect": [], "ignore": ["*.*"], "mode": "enforce", "commit": "per_run"}


@settings(max_examples=examples(30), phases=[Phase.generate])
@given(st.lists(batches, min_size=4, max_size=14))
@pytest.mark.long
def test_a_held_run_agrees_too(twins, script):
    direct, gated = play(twins, script, **HELD)
    assert gated == direct


@pytest.mark.parametrize("run", [{}, HELD], ids=["plain", "held"])
@pytest.mark.parametrize("last", ["selec 4", "select 4"])
def test_a_syntax_error_keeps_a_failed_transaction_from_ending(twins, run, last):
    texts = ["begin; select 1 / 0", f"commit; begin; {last}", "commit"]
    script = [wire.query(text.encode()) for text in texts]
    direct, gated = play(twins, script, **run)
    assert gated == direct


def test_a_syntax_error_keeps_a_block_from_beginning_in_a_held_run(twins):
    direct, gated = play(twins, [wire.query(b"begin; selec 4"), wire.query(b"commit")], **HELD)
    assert gated == direct


def both(twins, *exchanges):
    direct, gated, sidecar = twins
    direct.sql(RESET)
    gated.sql(RESET)
    replies = []
    for url in (direct.agent_url, sidecar.gate_url):
        with raw.RawClient(url) as client:
            replies.append([client.exchange(*exchange) for exchange in exchanges])
    assert replies[1] == replies[0]
    assert contents(gated) == contents(direct)
    return ["".join(kind for kind, _ in replies) for replies in replies[1]]


INSERT = "insert into parents values (7)"


def test_parse_describe_flush_without_sync(twins):
    messages = raw.parse(INSERT, "p") + raw.describe("S", "p") + raw.FLUSH
    assert both(twins, (messages, "n")) == ["1tn"]


def test_two_executes_and_a_trailing_describe(twins):
    messages = raw.statement(INSERT) + raw.statement("select 1") + raw.describe() + raw.SYNC
    assert both(twins, (messages,)) == ["12C12DCTZ"]


@pytest.mark.by_version
def test_a_failing_execute_answers_without_flush_or_sync(twins):
    failing = raw.statement("insert into parents values (1)")
    assert both(twins, (failing, "E"), (raw.SYNC,)) == ["12E", "Z"]


@pytest.mark.parametrize(("rows", "answer"), [(b"7\tseven\n", "CZ"), (b"1\tagain\n", "EZ")])
@pytest.mark.by_version
def test_extended_copy_with_a_sync_before_the_data(twins, rows, answer):
    start = raw.statement("copy parents (id, name) from stdin") + raw.SYNC
    data = raw.wire.message(b"d", rows) + raw.wire.message(b"c") + raw.SYNC
    assert both(twins, (start, "G"), (data,), (raw.query("select 1"),)) == ["12G", answer, "TDCZ"]


def test_a_suspended_portal_survives_until_the_commit(twins):
    begin = raw.query("begin; " + INSERT)
    some = raw.parse("select id from parents order by 1") + raw.bind(portal="rows")
    more = raw.execute("rows", 2) + raw.SYNC
    replies = both(twins, (begin,), (some + more,), (more,), (raw.query("commit"),))
    assert replies == ["CCZ", "12DDsZ", "DCZ", "CZ"]


@pytest.mark.parametrize(
    "sql",
    [
        "",
        " ; -- nothing",
        "vacuum log",
        "lock table parents",
        "declare c cursor for select 1",
        "set local work_mem = '5MB'",
        "discard all",
        "prepare p as " + INSERT + "; execute p; deallocate p",
        "explain (costs off) select 1",
        "begin read only; " + INSERT,
        "begin read only; select add_parent(1) where false; commit",
        INSERT + "; commit; " + INSERT,
        "select 'é'; commit; select nothing",
        "create function pg_temp.f() returns int begin atomic select case 1 when 1 then 1 end; end",
        "copy parents to stdout; " + INSERT,
        "create temp table t (n int); begin read only; insert into t values (1); commit",
    ],
)
@pytest.mark.by_version
def test_unusual_statements(twins, sql):
    assert both(twins, (raw.query(sql),), (raw.query("rollback"),))[0].endswith("Z")


def test_a_function_call_message(twins):
    for app in twins[:2]:
        app.sql(RESET)
    oid = twins[1].sql("select 'add_parent'::regproc::oid")[0][0]
    call = raw.wire.message(b"F", oid.to_bytes(4) + b"\0\0\0\1\0\0\0\0017\0\0")
    with raw.RawClient(twins[2].gate_url) as client:
        assert client.exchange(call) == [("V", b"\0\0\0\0017"), ("Z", b"I")]
    assert twins[1].sql("select name from parents where id = 7") == [("by function",)]
