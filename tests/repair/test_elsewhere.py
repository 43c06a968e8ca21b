"""Undo where the ledger is in another database, and from a ledger that the release wrote."""

import json

import pytest

from tests.released.shop import ask_ledger, empty_database, output
from tests.released.test_promises import RELEASE, restore_and_upgrade
from tests.repair.support import Scene, psql
from tests.support.sidecar import Sidecar
from tests.wal.support import WatchedApplication

SCHEMA = """
create table orders (id int primary key, customer int, n int,
    twice int generated always as (n * 2) stored);
create table marks (text text);
create table thin (id int primary key, n int);
insert into orders values (1, 42, 1), (2, 7, 1);
insert into marks values ('a'), ('a');
insert into thin values (1, 1), (2, 2);
"""
POLICY = """
version: 1
name: scoped
workflows: [support]
scope: [{table: orders, where: new.customer = 42}]
require: [{name: positive, table: orders, check: new.n > 0}]
"""


@pytest.fixture(scope="module")
def watched(cluster, tmp_path_factory):
    app = WatchedApplication(cluster, SCHEMA)
    app.sql("alter table thin replica identity default")
    sidecar = Sidecar(app, tmp_path_factory.mktemp("watched"), POLICY).start()
    yield Scene(app, sidecar)
    sidecar.stop()
    app.drop()


def tagged(scene, statement):
    run = scene.sidecar.open()
    scene.sql(f"select pg_logical_emit_message(true, 'statewatch', '{run}'); {statement}")
    return scene.finish(run)


def test_a_change_that_was_inferred_is_undone_and_said_to_be(watched):
    before, run = watched.state(), watched.sidecar.open()
    watched.sql("update orders set n = 5 where id = 1")
    done = watched.command(watched.finish(run), "--apply", "--reason", "wrong")
    assert (done.returncode, "inferred for 1 row" in done.stdout) == (0, True)
    assert watched.state() == before
    assert ask_ledger(watched.app, "runs", "show", run)["undo"]["state"] == "done"


def test_values_that_the_wal_lacked_are_listed_and_never_written(watched):
    run = tagged(
        watched, "update thin set n = 9; delete from thin where id = 2; delete from orders"
    )
    report = watched.undo(run)
    assert (report.state, report.plan.is_partial, report.plan.inferred) == ("applied", True, 0)
    assert watched.sql("table thin") == [(1, 9)]
    assert watched.sql("select sum(twice) from orders") == [(4,)]


def test_a_script_that_cannot_be_recorded_says_so_and_runs_once(watched):
    before, run = watched.state(), tagged(watched, "delete from marks")
    script = watched.command(run, "--sql").stdout
    assert "NOT RECORDED" in script
    assert [psql(watched, script).returncode for _ in range(2)] == [0, 3]
    assert watched.state() == before


def test_runs_of_the_release_are_undone_and_the_ledger_still_prunes(cluster):
    roles = empty_database(cluster)
    roles.sql((RELEASE / "schema.sql").read_text())
    roles.install()
    scene = Scene(app := restore_and_upgrade(cluster), None)
    assert scene.undo("own-expect").state == "applied"
    assert app.sql("select status from orders where id = 8") == [("paid",)]
    assert [each.table for each in scene.undo("plain").conflicts] == ["stock"]
    assert scene.undo("plain", "stock").state == "applied"
    assert app.sql("select from refunds where order_id = 1") == []
    assert scene.undo("rolled-back").state == "nothing"
    probed = json.loads(scene.command("probed", "--json").stdout)
    assert {each["kind"] for each in probed["not_undone"]} == {"probe", "call"}
    app.sql("select statewatch.prune(now(), false)")
    output("audit", "verify", "--ledger", app.ledger_url)
    app.drop()
    roles.drop()
