"""Runs through a real sidecar, undone. The tests share one database."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from statewatch.core.errors import BadInput, Conflict, Unavailable
from statewatch.ledger import undos
from statewatch.repair import undoing
from tests.released.shop import ask_ledger, console, output
from tests.repair.support import psql
from tests.support.sidecar import statewatch

ODD = '"Odd $undo$"."it\'s %s ""x"""'
POLICY = """
version: 1
name: limit
workflows: [guarded]
mode: enforce
require:
  - {name: small, table: orders, check: new.total < 1000}
"""
RUNS = {
    "spelling": ["update orders set total = 25.00 where id = 101; update customers set note = ''"],
    "cascade and set null": ["delete from customers where id = 1"],
    "key change": ["update orders set id = 7 where id = 101"],
    "key and value": ["update orders set id = 7, total = 1 where id = 101"],
    "a family": ["insert into customers values (9); insert into orders values (9, 9, 9)"],
    "cycle gone": ["with t as (delete from teams) delete from staff"],
    "cycle made": [
        "with t as (insert into teams values (2, 3)) insert into staff values (3, 2, 3)"
    ],
    "unique reused": [
        "delete from customers where id = 3",
        "insert into customers values (4, 'D', 'c@x')",
    ],
    "swap under a cascade": [
        "update customers set email = null where id = 1",
        "update customers set email = 'a@x' where id = 2",
        "update customers set email = 'b@x' where id = 1",
    ],
    "swap without a spare": [
        f"update seats set place = {p} where id = {i}" for i, p in ("14", "21", "12")
    ],
    "chain and flag": [
        "update addresses set rank = rank + 10; update addresses set rank = rank - 9",
        "update addresses set is_default = false",
        "update addresses set is_default = true where id = 3",
    ],
    "identity": ["delete from tickets where id = 1; insert into tickets (n) values (1)"],
    "identity updated": ["update tickets set n = 5, serial_no = default"],
    "partitions": [
        "update events set region = 'us', body = 'z' where id = 1",
        "delete from events where id = 2",
    ],
    "inheritance": ["update only animals set name = 'x'", "delete from dogs"],
    "keyless": [
        "delete from marks_a where ctid in (select ctid from marks_a limit 2)",
        "update marks set who = 'a' where who is null; insert into marks values ('b', null)",
    ],
    "types deleted": [f"delete from {ODD}"],
    "types updated": [
        f"""update {ODD} set t = 'null', b = null, l = 'NaN', n = 0, known = 25,
        undo_row = '{{}}', undo_digest = '', "a:b" = 'infinity', i = '-22 hours', m = 'glad',
        p = 2, c = null, pad = '', flag = false,
        spot = null, net = null, bits = '000', span = 'empty', page = null"""
    ],
    "a trigger keeps a sum": ["insert into payments values (1, 1, 30)"],
    "row security": ["update private set n = 2"],
    "many rows": [
        "insert into bulk select g, g from generate_series(1, 2500) g",
        "update bulk set n = 0",
    ],
}
# A run, what someone else does then, the conflict, and what clears it.
CONFLICTS = {
    "same column": (
        "update customers set name = 'x' where id = 1",
        "update customers set name = 'y' where id = 1",
        "changed",
        "update customers set name = 'x' where id = 1",
    ),
    "inserted row": (
        "insert into customers values (8)",
        "update customers set note = 'y' where id = 8",
        "changed",
        "update customers set note = null where id = 8",
    ),
    "inserted like a deleted one": (
        "delete from parcels where id = 2; commit; insert into parcels values (8, 2)",
        "update parcels set address = 3 where id = 8",
        "changed",
        "update parcels set address = 2 where id = 8",
    ),
    "row gone": (
        "update seats set place = 4 where id = 3",
        "delete from seats where id = 3",
        "changed",
        "insert into seats values (3, 4)",
    ),
    "key taken": (
        "delete from customers where id = 3",
        "insert into customers values (3)",
        "changed",
        "delete from customers where id = 3",
    ),
    "value taken": (
        "update customers set email = 'z@x' where id = 1",
        "insert into customers values (8, 'H', 'a@x')",
        "refused",
        "delete from customers where id = 8",
    ),
    "cascade": (
        "insert into customers values (8)",
        "insert into orders values (8, 8)",
        "dependent",
        "delete from orders where id = 8",
    ),
    "set null": (
        "insert into customers values (8)",
        "insert into orders values (8, 1, 8)",
        "dependent",
        "delete from orders where id = 8",
    ),
    "no action": (
        "insert into staff values (8, 1)",
        "insert into staff values (9, 1, 8)",
        "dependent",
        "delete from staff where id = 9",
    ),
    "cascade to the run's row": (
        "insert into customers values (8); update orders set total = 1",
        "update orders set customer = 8 where id = 101",
        "trigger",
        "update orders set customer = 1 where id = 101",
    ),
    "keyless": (
        "insert into marks values ('z')",
        "update marks set who = 'y' where who = 'z'",
        "changed",
        "update marks set who = 'z' where who = 'y'",
    ),
}


@pytest.fixture(scope="module")
def scene(make_scene):
    schema = (Path(__file__).parent / "schema.sql").read_text()
    redact = {"key": "a key for these tests only", "columns": ["users.ssn"]}
    return make_scene(
        schema, POLICY, schemas=("public", "Odd $undo$"), redact=redact, workflows=["support"]
    )


def kinds(listed):
    return {each.kind for each in listed}


@pytest.mark.by_version
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_undone_exactly(scene, name):
    before = scene.state()
    run = scene.run(*RUNS[name])
    assert scene.state() != before
    assert scene.undo(run).conflicts == ()
    assert scene.state() == before


@pytest.mark.parametrize("name", CONFLICTS)
def test_a_conflict_changes_nothing_until_it_is_cleared(scene, name):
    commit, theirs, kind, clearing = CONFLICTS[name]
    before, run = scene.state(), scene.run(commit)
    scene.sql(theirs)
    assert kinds(scene.undo(run).conflicts) == {kind}
    scene.sql(clearing)
    assert scene.undo(run).state == "applied"
    assert scene.state() == before


def test_other_columns_stay_also_between_commits_and_across_a_key_change(scene):
    theirs = scene.outsider("update drafts set old = 'theirs'")
    scene.sql("insert into drafts values (1, 'a')")
    scene.undo(scene.run("update drafts set body = 'b'", theirs, "update drafts set body = 'c'"))
    run = scene.run("update drafts set id = 2")
    scene.sql("update drafts set body = body || '!'")
    [change] = scene.undo(run).plan.changes()
    assert (change.table.key, change.before, change.after) == ((), ("2",), ("1",))
    assert scene.sql("delete from drafts returning *") == [(1, "a!", "theirs")]


def test_the_same_column_between_two_commits_is_a_conflict(scene):
    step = "update accounts set balance = balance + 1"
    [conflict] = scene.undo(scene.run(step, scene.outsider(step), step)).conflicts
    assert (conflict.table, conflict.key, conflict.column) == ("accounts", {"id": 1}, "balance")


def test_only_what_committed_is_undone(scene):
    def blocked():
        with pytest.raises(psycopg.errors.CheckViolation), scene.sidecar.connect(run) as gate:
            gate.execute("update orders set total = 5000")

    before, run = scene.state(), scene.sidecar.open("guarded")
    blocked()
    with pytest.raises(Conflict, match="still open"):
        scene.undo(run)
    assert scene.undo(scene.finish(run)).state == "nothing"
    assert scene.undo(scene.run("delete from lines", rehearse=True)).state == "nothing"
    held = scene.run("delete from lines", commit="per_run", expect=[], ignore=["lines.*"])
    assert scene.state() != before
    assert scene.undo(held).state == "applied"
    assert scene.state() == before


@pytest.mark.by_version
def test_triggers_are_conflicts_with_two_ways_forward(scene):
    before, run = scene.state(), scene.run("update notes set body = 'b'")
    drawn = scene.sql("select last_value from audit_log_id_seq")
    found = {(each.kind, each.table, each.column) for each in scene.undo(run).conflicts}
    assert found == {("trigger", "notes", "updated_at"), ("trigger", "audit_log", None)}
    assert scene.sql("select last_value from audit_log_id_seq") == drawn
    assert scene.undo(run, triggers=False).state == "applied"
    assert scene.state() == before
    report = scene.undo(scene.run("update notes set body = 'c'"), "*.updated_at", "audit_log")
    assert report.plan.is_partial
    assert scene.sql("select what from audit_log order by id") == [("c",), ("a",)]


@pytest.mark.parametrize("wipe", ["truncate spare", "truncate spare_a", "drop table spare_a"])
@pytest.mark.by_version
def test_a_trigger_that_empties_a_table_is_found(scene, wipe):
    run = scene.run("insert into bulk values (-5)")
    scene.sql(f"""
        create table spare (n int) partition by list (n);
        create table spare_a partition of spare default;
        insert into spare values (1);
        create function wipe() returns trigger language plpgsql
            as $$ begin {wipe}; return null; end $$;
        create trigger wipe after delete on bulk execute function wipe()
    """)
    assert {(each.kind, each.table) for each in scene.undo(run).conflicts} == {("trigger", "spare")}
    assert scene.undo(run, "spare").state == "applied"
    scene.sql("drop table spare; drop function wipe cascade")


def test_the_advice_at_conflicts_leads_a_plain_role_to_the_end(scene):
    scene.sql("""
        create role mender login password 'm';
        grant select, insert, update, delete on notes, customers, audit_log to mender;
        grant usage on audit_log_id_seq to mender
    """)
    mender = scene.app.cluster.url(scene.app.name, "mender", "m")
    run = scene.run("update notes set body = 'run'; insert into customers values (77)")
    scene.sql("update notes set id = id; update customers set note = 'theirs' where id = 77")
    refused = scene.command(run, "--no-triggers", database=mender)
    assert "--no-triggers needs their owner" in refused.stderr
    scene.sql("grant select on orders to mender")
    flags, said = ["--apply", "--reason", "x", "--json", "--ignore", "Odd $undo$.*"], []
    for state in ("conflict", "conflict", "applied"):
        report = json.loads(scene.command(run, *flags, database=mender).stdout)
        assert report["state"] == state
        said += report["next_steps"]
        flags += [
            w for step in report["next_steps"] for w in shlex.split(step.partition("add:")[2])
        ]
    assert any("statewatch history" in step for step in said)
    assert any("inserted in customers are then deleted" in step for step in said)
    assert any(
        "customers.note is ignored, so a row is del" in n["message"] for n in report["not_undone"]
    )
    assert scene.sql("select from notes where body = 'run'") == []


def test_a_misspelt_name_or_a_copy_of_the_database_is_refused(scene, make_app):
    run = scene.run("update customers set note = 'run' where id = 2")
    for name in ("customers.nte", "customer", "events_eu"):
        with pytest.raises(BadInput, match=f"no table or column `{name}`"):
            scene.undo(run, name)
    copy = make_app(
        "create table customers (id int primary key, note text);"
        "insert into customers values (2, 'run')"
    )
    done = scene.command(run, "--apply", "--reason", "x", database=copy.owner_url)
    assert (done.returncode, "--database is another one" in done.stderr) == (2, True)
    assert scene.undo(run, "public.customers.name", "public.events").state == "applied"


@pytest.mark.parametrize(
    "commit",
    [
        "insert into marks values ('a', '{}')",
        "delete from marks_a where ctid = (select min(ctid) from marks_a)",
        "update marks set who = 'a', doc = '{}' where who is null",
    ],
)
def test_a_script_that_is_not_recorded_changes_keyless_rows_once(scene, monkeypatch, commit):
    monkeypatch.setattr(undoing, "_MAY_RECORD", "select where false")
    before, run = scene.state(), scene.run(commit)
    with scene.undoer(run) as undoer:
        script = undoer.printed("dana", "a mistake").script
    assert "NOT RECORDED" in script
    assert psql(scene, script).stderr == ""
    assert "conflicts" in psql(scene, script).stderr
    assert scene.state() == before


def test_history_says_which_changes_were_undone(scene):
    run = scene.run("insert into bulk values (-9); insert into parcels values (-9)")
    scene.undo(run, "parcels")
    for table, outcome in (("bulk", "undone"), ("parcels", "committed")):
        [change] = ask_ledger(scene.app, "history", table, "id=-9")["changes"]
        assert change["outcome"] == outcome
    scene.app.sql("select statewatch.extend_index(100000, true)")
    assert scene.app.sql("select run from statewatch.entry_terms where terms && '{0}'") == []


def test_a_trigger_that_writes_another_row_of_the_same_table_is_found(scene):
    [conflict] = scene.undo(scene.run("update counters set n = 1 where id = 1")).conflicts
    assert (conflict.kind, conflict.table) == ("trigger", "counters")


def test_redacted_values_are_listed_and_never_written_or_lost(scene):
    run = scene.run(
        "update users set name = 'x', ssn = '9' where id = 1; delete from users where id = 2"
    )
    assert [each.kind for each in scene.undo(run).plan.leftovers] == ["hidden", "hidden"]
    assert scene.undo(scene.run("update users set id = 4 where id = 3")).state == "applied"
    moved = scene.run("update users set id = 4, name = 'y' where id = 3")
    assert kinds(scene.undo(moved).conflicts) == {"hidden"}
    assert scene.sql("table users order by id") == [(1, "Ann", "9"), (4, "y", "333")]
    deleted = scene.run("delete from users where id = 1")
    assert scene.command(deleted, "--apply", "--reason", "x").returncode == 1
    scene.undo(deleted, "users.ssn")
    assert scene.sql("table users order by id")[0] == (1, "Ann", None)


def test_columns_added_and_dropped_since(scene):
    scene.sql("insert into drafts values (1, 'a', 'o'), (2, 'b', 'o')")
    run = scene.run(
        "update drafts set body = 'x', old = 'x' where id = 1; delete from drafts where id = 2",
        "insert into drafts values (3, 'c')",
    )
    scene.sql("alter table drafts drop old, add tags int[] not null default '{1}', add more text")
    scene.sql("update drafts set more = 'theirs'")
    assert [(c.key, c.column) for c in scene.undo(run).conflicts] == [({"id": 3}, "more")]
    scene.sql("update drafts set more = null where id = 3")
    assert kinds(scene.undo(run).plan.leftovers) == {"dropped"}
    assert scene.sql("table drafts order by id") == [(1, "a", [1], "theirs"), (2, "b", [1], None)]


def test_a_keyless_row_that_was_filled_in_a_new_column_is_not_replaced(scene):
    run = scene.run("update marks set who = 'c' where who = 'b'")
    scene.sql("alter table marks add more int; update marks set more = 1")
    assert kinds(scene.undo(run).conflicts) == {"changed"}
    scene.sql("alter table marks drop more")
    assert scene.undo(run).state == "applied"


def test_a_long_value_that_the_ledger_names_comes_back(scene):
    scene.sql("insert into bulk values (0, 0, repeat('long', 50000))")
    before = scene.state()
    scene.undo(
        scene.run("update bulk set n = 1", "update bulk set n = 2", "update bulk set wide = ''")
    )
    assert scene.state() == before


def test_forced_row_security_is_refused(scene):
    run = scene.run("update private set n = 3")
    scene.sql("alter table private force row level security")
    with pytest.raises(BadInput, match="row security"):
        scene.undo(run)


def test_logins_that_a_sidecar_holds_are_refused(scene):
    run = scene.run("update orders set referrer = referrer")
    for url in (scene.app.agent_url, scene.sidecar.gate_url, scene.app.ledger_url):
        done = scene.command(run, database=url)
        assert (done.returncode, "a sidecar holds" in done.stderr) == (2, True)


def test_the_command_and_where_an_undo_shows(scene):
    app, run = scene.app, scene.run("insert into orders (total) values (5)")
    preview = scene.command(run)
    assert preview.returncode == 0, preview.stderr
    assert "delete orders id=" in preview.stdout and "orders_id_seq" in preview.stdout
    assert "--reason" in scene.command(run, "--apply").stderr
    with console(app) as pages:
        assert "statewatch runs undo" in pages.get(f"/runs/{run}").text
        done = scene.command(run, "--apply", "--by", "dana", "--reason", "<b>wrong", "--json")
        assert json.loads(done.stdout)["state"] == "applied"
        page = pages.get(f"/runs/{run}").text
    assert "Its changes were undone" in page and "&lt;b&gt;wrong" in page
    again = scene.command(run, "--apply", "--reason", "again")
    assert (again.returncode, "already undone by dana" in again.stdout) == (1, True)
    undo = scene.sidecar.get(run)["undo"]
    assert (undo["state"], undo["by"], undo["login"]) == ("done", "dana", "owner")
    assert ask_ledger(app, "runs", "show", run)["undo"] == undo
    assert "undone by dana" in output("runs", "show", run, "--ledger", app.ledger_url)
    assert "<b>wrong" in output("audit", "export", "--format", "csv", "--ledger", app.ledger_url)
    assert statewatch("audit", "verify", "--ledger", app.ledger_url).returncode == 0


@pytest.mark.by_version
def test_the_script_checks_for_itself_keeps_text_and_is_recorded(scene):
    before, run = scene.state(), scene.run(f"delete from {ODD}; insert into customers values (8)")
    script = scene.command(run, "--sql", "--reason", "it's $undo$\n\\q").stdout
    assert "\x1b" not in script
    scene.sql("insert into orders values (8, 8)")
    assert "depends on it" in psql(scene, script).stderr
    scene.sql("delete from orders where id = 8")
    assert psql(scene, script).stderr == ""
    assert scene.state() == before
    assert "already undone" in psql(scene, script).stderr
    assert "$undo$\n\\q" in scene.undo(run).conflicts[0].message


def test_of_people_who_undo_at_once_one_succeeds(scene):
    def apply(name):
        with scene.undoer(run) as undoer:
            return undoer.apply(name, "at once").state

    before, run = scene.state(), scene.run("delete from marks where who = 'b'")
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(apply, "abcd")) == ["applied", *["conflict"] * 3]
    assert scene.state() == before


@pytest.mark.parametrize("committed", [False, True])
def test_a_death_between_the_two_commits_is_settled_by_the_next_try(scene, monkeypatch, committed):
    begin = undos.begin

    def lose_the_ledger(ledger, *claim):
        assert begin(ledger, *claim)
        ledger.close()
        if not committed:
            raise Unavailable("died")
        return True

    before, run = scene.state(), scene.run("delete from marks where who = 'b'")
    with monkeypatch.context() as patch, pytest.raises(Unavailable), scene.undoer(run) as undoer:
        patch.setattr(undos, "begin", lose_the_ledger)
        undoer.apply("first", "a mistake")
    assert ask_ledger(scene.app, "runs", "show", run)["undo"]["state"] == "begun"
    with scene.undoer(run) as undoer:
        assert undoer.apply("second", "again").state == ("conflict" if committed else "applied")
    undo = ask_ledger(scene.app, "runs", "show", run)["undo"]
    assert (undo["state"], undo["by"]) == ("done", "first" if committed else "second")
    assert scene.state() == before


def test_an_erased_run_is_listed_as_such_and_keeps_the_fact_of_its_undo(scene):
    undone, kept = (scene.run(f"insert into bulk values ({key})") for key in (-1, -2))
    scene.undo(undone)
    erase = ("audit", "erase", "--run", undone, "--run", kept, "--reason", "asked")
    output(*erase, "--ledger", scene.app.owner_url)
    assert "already undone by dana" in scene.undo(undone).conflicts[0].message
    report = scene.undo(kept)
    assert (report.state, kinds(report.plan.leftovers)) == ("nothing", {"hidden"})


def test_a_run_with_an_altered_entry_is_refused(scene):
    run = scene.run("update customers set note = 'genuine' where id = 3")
    edit = "update statewatch.entries set body = replace(body, %s, %s) where run = %s"
    scene.sql(edit, ["genuine", "altered", run])
    with pytest.raises(Conflict, match="damaged"):
        scene.undo(run)
    scene.sql(edit, ["altered", "genuine", run])
