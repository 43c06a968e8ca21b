"""The owner migrates while a sidecar serves."""

import itertools

import psycopg
import pytest

from tests.database.support import EVENTS
from tests.support.sidecar import eventually

GUARD = """
version: 1
name: guard
workflows: [guarded]
mode: enforce
require:
  - {name: stays-open, table: "t_*", op: [insert, update], check: new.status <> 'solved'}
"""
WATCH = "{version: 1, name: watch, workflows: [support], allow: [{table: '*'}]}"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(EVENTS), GUARD, WATCH)


class Scene:
    """A new table with one row, which the sidecar has seen a write to, and an open run."""

    def __init__(self, sidecar, key="primary key"):
        self.sidecar, self.table = sidecar, f"t_{next(_numbers)}"
        self.migrate(f"create table {{}} (id int {key}, status text, note text)")
        sidecar.app.install()
        self.run = sidecar.open()
        self.write("insert into {} values (1, 'open', 'first')")
        assert self.finish()["verdict"] == "pass"
        self.run = sidecar.open()

    def migrate(self, sql):
        self.sidecar.app.sql(sql.format(self.table))

    def write(self, sql):
        with self.sidecar.connect(self.run) as connection:
            connection.execute(sql.format(self.table))

    def finish(self):
        return self.sidecar.finish(self.run)

    def only_change(self):
        run = self.finish()
        assert run["verdict"] == "pass", run
        [change] = run["changes"]
        return change


COLUMN_MIGRATIONS = {
    "add column due int default 7": {"id": 1, "status": "hold", "note": "first", "due": 7},
    "drop column note": {"id": 1, "status": "hold"},
    "rename note to memo": {"id": 1, "status": "hold", "memo": "first"},
    "drop column note, add column due int default 7": {"id": 1, "status": "hold", "due": 7},
    "alter id type text": {"id": "1", "status": "hold", "note": "first"},
}


@pytest.mark.parametrize("migration", COLUMN_MIGRATIONS)
@pytest.mark.long
def test_a_column_migration_takes_effect_at_once(sidecar, migration):
    scene = Scene(sidecar)
    scene.migrate("alter table {} " + migration)
    scene.write("update {} set status = 'hold'")
    assert scene.only_change()["after"] == COLUMN_MIGRATIONS[migration]
    scene.run = sidecar.open("guarded")
    with pytest.raises(psycopg.errors.CheckViolation, match="stays-open"):
        scene.write("update {} set status = 'solved'")


@pytest.mark.parametrize("migration", COLUMN_MIGRATIONS)
def test_in_the_middle_of_a_run(sidecar, migration):
    scene = Scene(sidecar)
    scene.write("update {} set status = 'new'")
    scene.migrate("alter table {} " + migration)
    scene.write("update {} set status = 'hold'")
    change, after = scene.only_change(), COLUMN_MIGRATIONS[migration]
    assert (change["before"], change["after"]) == (after | {"status": "open"}, after)


@pytest.mark.parametrize("migration", list(COLUMN_MIGRATIONS)[:4])  # a rewrite hides the row
def test_after_a_transactions_snapshot(sidecar, migration):
    scene = Scene(sidecar)
    with sidecar.connect(scene.run) as connection:
        connection.execute("begin isolation level repeatable read; select from events")
        scene.migrate("alter table {} " + migration)
        connection.execute(f"update {scene.table} set status = 'hold'; commit")
    assert scene.only_change()["after"] == COLUMN_MIGRATIONS[migration]


def test_a_change_outlives_the_renaming_of_its_column(sidecar):
    scene = Scene(sidecar)
    scene.write("update {} set note = 'second'")
    scene.migrate("alter table {} rename note to memo")
    scene.write("update {} set status = 'hold'")
    change = scene.only_change()
    assert (change["before"]["memo"], change["after"]["memo"]) == ("first", "second")


def test_a_run_is_judged_on_what_it_wrote_before_a_migration(sidecar):
    scene = Scene(sidecar)
    rule = {"table": scene.table, "op": "update", "key": {"id": 1}, "values": {"status": "hold"}}
    scene.run = sidecar.open(expect=[rule])
    scene.write("update {} set status = 'new'")
    scene.migrate("alter table {} drop note, add due int")
    sidecar.app.install()
    Scene(sidecar)  # by which the sidecar has read the catalog again
    findings = scene.finish()["findings"]
    assert [(f["kind"], f["actual"]) for f in findings] == [("wrong", "new")]


def test_a_renamed_table(sidecar):
    scene = Scene(sidecar)
    scene.migrate("alter table {0} rename to {0}_new")
    scene.write("delete from {}_new")
    assert scene.only_change()["table"] == f"{scene.table}_new"


def test_a_primary_key_that_comes_and_goes(sidecar):
    scene = Scene(sidecar, key="not null")
    scene.migrate("alter table {} add primary key (id)")
    scene.write("update {} set status = 'hold'")
    assert scene.only_change()["key"] == {"id": 1}
    scene.run = sidecar.open()
    scene.migrate("alter table {0} drop constraint {0}_pkey")
    scene.write("insert into {} values (2, 'a'), (2, 'b')")
    assert [change["after"]["status"] for change in scene.finish()["changes"]] == ["a", "b"]


def test_a_new_partition_needs_no_init(sidecar):
    sidecar.app.sql("create table events_asia partition of events for values in ('asia')")
    run = sidecar.open()
    with sidecar.connect(run) as connection:
        connection.execute("insert into events values (1, 'asia')")
    assert [(c["table"], c["op"]) for c in sidecar.finish(run)["changes"]] == [("events", "insert")]


def test_a_new_table_before_and_after_init(sidecar):
    app, write = sidecar.app, "insert into later values (1)"
    app.sql(f"create table later (id int); grant insert on later to {app.role}")
    errors = sidecar.metric("statewatch_commits_total", decision="error")
    observed, enforced = sidecar.open(), sidecar.open("guarded")
    with sidecar.connect(observed) as connection:
        connection.execute(write)
    assert sidecar.metric("statewatch_commits_total", decision="error") == errors + 1
    assert sidecar.finish(observed)["verdict"] == "error"
    with sidecar.connect(enforced) as connection:
        with pytest.raises(psycopg.Error, match="later, which has no capture"):
            connection.execute(write)
        assert app.sql("select count(*) from later") == [(1,)]
        eventually(lambda: sidecar.metric("statewatch_unwatched_tables") == 1)
        app.install()
        connection.execute(write)
    assert [change["table"] for change in sidecar.finish(enforced)["changes"]] == ["later"]
    eventually(lambda: sidecar.metric("statewatch_unwatched_tables") == 0)
