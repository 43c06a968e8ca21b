"""Both kinds of capture watch one database, and must find the same changes in every transaction."""

import json
from itertools import count

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statewatch.database.install import Installation, install
from tests.support.application import PASSWORD, Application
from tests.support.release import IS_RELEASE
from tests.wal.shop import TAG

pytestmark = pytest.mark.by_version

SCHEMA = """
create type mood as enum ('calm', 'cross');
create type pair as (one int, other text);
create domain positive as numeric(6,2) check (value > 0);
create table kinds (
    id int primary key, words text, fixed char(4), amount numeric, ratio float8, small real,
    cash money, truth bool, raw bytea, day date, moment timestamptz, naive timestamp, span interval,
    doc jsonb, loose json, list int[], texts text[], feeling mood, twins pair, size positive,
    stretch tstzrange, known uuid, address inet, spot point, named regclass
);
create table documents (id int primary key, gone int, body text, views int default 0);
alter table documents drop gone, alter body set storage external;
create table tickets (id int, region text, state text, primary key (id, region))
    partition by list (region);
create table tickets_east partition of tickets for values in ('east');
create table tickets_west (state text, region text not null, id int not null);
alter table tickets attach partition tickets_west for values in ('west');
create table keyless (n int, label text);
create table lines (
    id int primary key, document int references documents on delete cascade on update cascade,
    price numeric(8,3), subtotal numeric(8,2) generated always as (price * 3) stored,
    total numeric generated always as (price + 1) stored
);
"""
# PostgreSQL 18 takes no updates of such a table, once published, under REPLICA IDENTITY FULL.
VIRTUAL = "create table sums (id int primary key, twice int generated always as (id * 2) virtual)"
# Neither the writer's settings nor the database's may show in the values.
ODD_SETTINGS = {
    "timezone": "Asia/Kathmandu",
    "datestyle": "German, YMD",
    "intervalstyle": "sql_standard",
    "extra_float_digits": "-3",
    "bytea_output": "escape",
}
VALUES = {
    "words": ["", "NULL", 'a "b", (c)\\', "é😀\n"],
    "fixed": ["a", ""],
    "amount": ["1.0", "1.00", "NaN", "1e30"],
    "ratio": ["0.1", "0.30000000000000004", "-Infinity"],
    "small": ["1.2345678"],
    "cash": ["-1234.5"],
    "truth": ["yes", "no"],
    "raw": ["\\x00ff", ""],
    "day": ["2024-02-29", "infinity"],
    "moment": ["2024-03-01 00:00:00.5+09"],
    "naive": ["2024-03-01 12:00"],
    "span": ["1 year -2 days 03:00"],
    "doc": ["null", '{"b": [1.0], "a": "x"}'],
    "loose": ['{"a":  1}'],
    "list": ["{1,NULL}", "{{1},{2}}", "{}"],
    "texts": ['{"", "a,b"}'],
    "feeling": ["calm", "cross"],
    "twins": ['(1,"x y")', "(,)"],
    "size": ["3.456"],
    "stretch": ["[2024-01-01,2024-02-01)"],
    "known": ["A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"],
    "address": ["10.0.0.1/8"],
    "spot": ["(0.1,2)"],
    "named": ["public.kinds"],
}
ids = st.integers(1, 3)
regions = st.sampled_from(["east", "west"])


def statement(sql, *params):
    return st.tuples(st.just(sql), st.tuples(*params))


def setting(column):
    value = st.sampled_from([*VALUES[column], None])
    return statement(f"update kinds set {column} = %s where id = %s", value, ids)


FILL = f"insert into kinds (id, {', '.join(VALUES)}) values (%s{', %s' * len(VALUES)})"
LONG = "repeat(md5(%s::text), 400)"
STATEMENTS = st.one_of(
    statement(FILL, ids, *map(st.sampled_from, VALUES.values())),
    st.sampled_from(list(VALUES)).flatmap(setting),
    statement("delete from kinds where id = %s", ids),
    statement(f"insert into documents values (%s, {LONG})", ids, ids),
    statement(f"update documents set body = {LONG} where id = %s", ids, ids),
    statement("update documents set views = views + 1 where id <= %s", ids),
    statement("update documents set id = %s where id = %s", ids, ids),
    statement("delete from documents where id = %s", ids),
    statement("insert into tickets values (%s, %s, 'new')", ids, regions),
    statement("update tickets set region = %s where id = %s", regions, ids),
    statement("update tickets set state = state || '!' where region = %s", regions),
    statement("delete from tickets where id = %s", ids),
    statement("insert into keyless select %s from generate_series(1, 2)", ids),
    statement("update keyless set n = %s, label = 'moved' where n = %s", ids, ids),
    statement("delete from keyless where ctid = (select min(ctid) from keyless where n = %s)", ids),
    statement("insert into lines (id, document, price) values (%s, %s, 1.005)", ids, ids),
    statement("update lines set price = price + 0.333 where id <= %s", ids),
)
ROWS = """
delete from kinds; delete from documents; delete from lines; delete from tickets;
delete from keyless;
insert into kinds (id) values (1);
insert into documents select n, repeat(md5(n::text), 400) from generate_series(1, 2) n;
insert into lines (id, document, price) values (1, 1, 2.5);
insert into tickets values (1, 'east', 'new'), (2, 'west', 'new');
insert into keyless values (1, null), (1, null);
"""
numbers = count()


@pytest.fixture(scope="module")
def sidecars(cluster, make_module_app, serve_module):
    watched = make_module_app(SCHEMA, install=False)
    is_18 = int(watched.sql("show server_version_num")[0][0]) >= 180000
    watched.sql(VIRTUAL if is_18 else VIRTUAL.replace("virtual", "stored"))
    for name, value in ODD_SETTINGS.items():
        watched.sql(f"alter database {watched.name} set {name} = '{value}'")
    watched.install()
    watched.install_ledger()
    gated = Application.__new__(Application)
    gated.name, gated.role, gated.agent_url = (
        watched.name,
        f"{watched.name}_agent",
        watched.agent_url,
    )
    gated.ledger_url = cluster.url(watched.name, "statewatch_ledger", PASSWORD)
    wanted = Installation(gated.role, ("public",), role_password=PASSWORD, ledger_password=PASSWORD)
    install(watched.owner_url, wanted)
    return serve_module(gated), serve_module(watched)


def in_order(changes):
    return sorted(json.dumps({**change, "attributed": None}, sort_keys=True) for change in changes)


def seen(run):
    commits = [in_order(made["changes"]) for made in run["decisions"] if made["changes"]]
    return run["errors"], commits, in_order(run["changes"])


def play(sidecars, transactions):
    gate, wal = sidecars
    wal.app.sql(ROWS)
    run = f"same-{next(numbers)}"
    gate.open(id=run), wal.open(id=run)
    with gate.connect(run) as connection:
        for statements in transactions:
            with connection.transaction():
                connection.execute(TAG, [run])
                for sql, params in statements:
                    try:
                        with connection.transaction():
                            connection.execute(sql, params)
                    except psycopg.IntegrityError:
                        pass
    from_gate, from_wal = gate.finish(run), wal.finish(run)
    assert seen(from_wal) == seen(from_gate)
    return from_wal


@settings(max_examples=400 if IS_RELEASE else 20)
@given(st.lists(st.lists(STATEMENTS, min_size=1, max_size=6), min_size=1, max_size=3))
def test_random_transactions_give_the_same_changes(sidecars, transactions):
    play(sidecars, transactions)


def test_every_kind_of_change_at_once(sidecars):
    fills = [
        (FILL, [10 + n, *(options[n % len(options)] for options in VALUES.values())])
        for n in range(4)
    ]
    others = [
        "update documents set views = 1",
        "insert into sums values (4)",
        "update documents set id = 7 where id = 1",
        "update tickets set region = 'west' where id = 1",
        "delete from keyless where ctid = (select min(ctid) from keyless)",
    ]
    run = play(sidecars, [fills, [(sql, None) for sql in others]])
    [line] = [change["after"] for change in run["changes"] if change["table"] == "lines"]
    assert (len(run["changes"]), line["document"], line["subtotal"]) == (11, 7, 7.5)
