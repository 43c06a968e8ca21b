"""What the stream does not show, or shows in part, never becomes a pass."""

import pathlib

import pytest

from tests.support.sidecar import eventually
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

MORE = """
create table accounts (id int primary key, owner int, balance int, terms text);
alter table accounts alter terms set storage external;
insert into accounts select n, n, 100, repeat(md5(n::text), 400) from generate_series(1, 9) n;
create table moving (id int primary key, size int, name text);
insert into moving values (1, 1, 'a');
create table scratch (n int);
create table bulk (id int primary key, owner int, filler text);
"""
CUSTOMER = """
name: customer
workflows: [customer]
params: {customer: int}
scope:
  - {table: orders, where: new.customer_id = :customer}
  - {table: bulk, where: new.owner = :customer}
  - {table: visits, where: new.page = :customer::text}
"""
OWNER = """
name: owner
workflows: [owner]
params: {owner: int}
scope:
  - {table: accounts, op: update, where: new.owner = :owner}
  - {table: accounts, op: delete, where: new.owner = :owner}
"""
SOLVENT = """
name: solvent
workflows: [solvent]
require: [{table: accounts, op: update, check: new.balance >= 0}]
"""
RISING = """
name: rising
workflows: [rising]
require: [{table: accounts, op: update, check: new.balance > old.balance}]
"""
SECRETIVE = """
name: secretive
workflows: [secretive]
require: [{table: orders, check: not exists (select from refunds where order_id = new.id)}]
"""
FILL = "insert into bulk select n, {}, repeat('x', {}) from generate_series({}, {}) n"


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA + MORE, kept_identities=["accounts"], excluded=["scratch"])


@pytest.fixture(scope="module")
def sidecar(app, serve_module):
    policies = (CUSTOMER, OWNER, SOLVENT, RISING, SECRETIVE)
    return serve_module(app, *policies, limits={"commit_bytes": 1 << 20})


def judged(sidecar, sql, *workflow, **request):
    run = sidecar.open(*workflow, **request)
    write(sidecar.app, sql, run)
    return sidecar.finish(run)


def balance(account, amount):
    return f"update accounts set balance = {amount} where id = {account}"


@pytest.mark.by_version
def test_without_full_identity_rules_on_new_values_are_judged(sidecar):
    passed = judged(sidecar, balance(1, 5), "solvent")
    [change] = passed["changes"]
    assert (passed["verdict"], change["before"]["balance"]) == ("pass", "(not in the WAL)")
    assert kinds(judged(sidecar, balance(1, -5), "solvent")) == ("fail", ["wrong"])


def test_without_full_identity_a_rule_on_old_values_is_an_error(sidecar):
    assert "REPLICA IDENTITY FULL" in errors(judged(sidecar, balance(2, 500), "rising"))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (balance(3, 7), ("error", [])),  # it may have changed other columns too
        (f"{balance(3, 6)}; {balance(3, 8)}", ("fail", ["wrong"])),
        (balance(4, 7), ("fail", ["missing", "extra"])),
    ],
)
def test_without_full_identity_an_expect_can_fail_but_not_pass(sidecar, sql, expected):
    wanted = {"table": "accounts", "op": "update", "key": {"id": 3}, "values": {"balance": 7}}
    assert kinds(judged(sidecar, sql, expect=[wanted])) == expected


def test_without_full_identity_a_scope_cannot_place_a_delete(app, sidecar):
    run = sidecar.open("owner", params={"owner": 5})
    write(app, f"{balance(5, 1)}; {balance(6, 1)}")
    assert changed(sidecar.post(f"/v1/runs/{run}/check")) == [("accounts", "update", 5, "scope")]
    write(app, "delete from accounts where id = 5")
    assert "the WAL lacks a value" in errors(sidecar.finish(run))


def test_truncate_is_an_error_for_the_runs_that_it_may_concern(app, sidecar):
    assert "truncated visits" in errors(judged(sidecar, "truncate visits", expect=[]))
    scoped = sidecar.open("customer", params={"customer": 1})
    elsewhere = sidecar.open(expect=cancelled(20))
    write(app, f"truncate visits; {cancel(20)}")
    assert "was truncated" in errors(sidecar.finish(scoped))
    assert sidecar.finish(elsewhere)["verdict"] == "pass"


@pytest.mark.by_version
def test_a_migration_between_transactions_is_followed(app, sidecar):
    run = sidecar.open("solvent")
    for sql in (
        "update moving set size = 2",
        "alter table moving add extra int default 3, drop name",
        "update moving set extra = 4",
        "alter table moving alter size type text",
        "update moving set size = 'large'",
        "alter table moving rename extra to more",
    ):
        write(app, sql, run)
    ended = sidecar.finish(run)
    assert ended["verdict"] == "pass"
    assert [made["changes"][0]["after"] for made in ended["decisions"]] == [
        {"id": 1, "size": 2, "name": "a"},
        {"id": 1, "size": 2, "extra": 4},
        {"id": 1, "size": "large", "extra": 4},
    ]


def test_a_migration_between_two_writes_of_a_transaction_is_an_error(sidecar):
    sql = "insert into refunds values (1); alter table refunds add why text; delete from refunds"
    assert "altered refunds" in errors(judged(sidecar, sql, "solvent"))


def test_a_new_table_keeps_a_closed_policy_from_passing_until_it_is_published(app, sidecar):
    closed, other = sidecar.open(expect=[]), sidecar.open("solvent")
    write(app, "create table fresh (id int primary key); insert into fresh values (1)", closed)
    assert "fresh are not published" in errors(sidecar.finish(closed))
    assert sidecar.finish(other)["verdict"] == "pass"
    wanted = [{"table": "fresh", "op": "insert"}]
    assert "not published" in errors(judged(sidecar, "insert into fresh values (2)", expect=wanted))
    assert sidecar.metric("statewatch_unwatched_tables") == 1
    app.install()
    assert judged(sidecar, "insert into fresh values (3)", expect=wanted)["verdict"] == "pass"


def test_a_table_that_is_excluded_on_purpose_is_no_gap(sidecar):
    assert judged(sidecar, "insert into scratch values (1)", expect=[])["verdict"] == "pass"


def test_a_table_that_leaves_the_publication_for_a_moment_is_a_gap(app, sidecar):
    run = sidecar.open(expect=[])
    write(app, "alter publication statewatch drop table orders")
    write(app, cancel(30), run)
    write(app, "alter publication statewatch add table orders")
    assert "publication was changed" in errors(sidecar.finish(run))


def test_row_security_hides_no_change_and_gives_no_pass(app, sidecar):
    app.sql("insert into refunds values (2, 40); alter table refunds enable row level security")
    assert "may not read all" in errors(judged(sidecar, cancel(40), "secretive"))
    assert kinds(judged(sidecar, "delete from refunds", expect=[])) == ("fail", ["extra"])


def test_a_tagged_transaction_past_the_limit_is_an_error(sidecar):
    assert "too large" in errors(judged(sidecar, FILL.format(0, 1000, 1, 2000), "solvent"))


def test_a_large_transaction_of_others_concerns_only_the_scopes_that_it_reaches(app, sidecar):
    reached, spared = (sidecar.open("customer", params={"customer": n}) for n in (70001, 5))
    write(app, FILL.format("n + 60000", 1, 10001, 16000))
    assert "more than 5,000 rows" in errors(sidecar.finish(reached))
    assert sidecar.finish(spared)["verdict"] == "pass"


def peak_bytes(sidecar):
    with pathlib.Path(f"/proc/{sidecar.process.pid}/status").open() as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.long
def test_a_huge_transaction_takes_little_memory_and_its_late_tag_is_an_error(app, sidecar):
    late, spared = sidecar.open("solvent"), sidecar.open("customer", params={"customer": 5})
    before = peak_bytes(sidecar)
    with transaction(app) as connection:
        connection.execute(FILL.format(0, 500, 100_000, 500_000))
        connection.execute(TAG, [late])
    assert "before the tag" in errors(sidecar.finish(late))
    assert sidecar.finish(spared)["verdict"] == "pass"
    assert peak_bytes(sidecar) - before < 50 << 20
    eventually(lambda: sidecar.metric("statewatch_wal_lag_seconds") < 1)
