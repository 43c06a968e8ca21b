"""SQL through a sidecar, and the changes and verdict of its run."""

from contextlib import suppress
from decimal import Decimal
from itertools import permutations

import psycopg
import pytest

from statewatch.core import jsontext
from statewatch.ledger import reading
from tests.database.support import EVENTS

pytestmark = pytest.mark.by_version

SCHEMA = f"""{EVENTS}
create table visits (region text, page text) partition by list (lower(region));
create table visits_eu partition of visits for values in ('eu');
create table visits_us partition of visits default;
create table seats (id int primary key, guest text) partition by range (id);
create table seats_low partition of seats for values from (0) to (100);
create table seats_high partition of seats default;
create table jobs (id int, state text, note text) partition by list (state);
create table jobs_new partition of jobs (primary key (id)) for values in ('new');
create table jobs_done partition of jobs (primary key (id)) default;
create table tags (name text);
create table items (
    id int primary key, price numeric, data jsonb, note text,
    parent int references items deferrable initially deferred);
create table special_items (rank int) inherits (items);
create domain amount as numeric;
create table kinds (
    id bigint primary key, exact amount, ratio float8, raw bytea, words text[], grid numeric[],
    data jsonb, at timestamptz, day date, span interval, yes boolean);
"""
RESET = """
truncate events, visits, seats, jobs, tags, items, kinds;
insert into events values (1, 'eu', 'a'), (2, 'eu', 'a');
insert into visits values ('eu', 'home');
insert into seats values (1, 'Ada');
insert into jobs values (1, 'new', 'a');
insert into tags values ('x'), ('x'), ('x'), ('y');
insert into items values (1, 25, '{"on": true, "n": 1}', 'a'), (2, 30, null, 'a');
"""
KEEP = """
version: 1
name: keep
mode: enforce
workflows: [kept]
allow:
  - {table: events, op: update, columns: [region]}
require:
  - {name: no-deletes, table: events, op: delete, check: "false"}
"""
ANY = "{version: 1, name: any, workflows: [support]}"


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), KEEP, ANY)


@pytest.fixture
def play(sidecar):
    """Runs statements, those that start with `other:` as another writer. Gives the judged run."""

    def run(*statements, **options):
        sidecar.app.sql(RESET)
        run = sidecar.open(**options)
        with sidecar.connect(run) as connection:
            for statement in statements:
                if statement.startswith("other:"):
                    sidecar.app.sql(statement.removeprefix("other:"))
                else:
                    with suppress(psycopg.errors.ForeignKeyViolation):
                        connection.execute(statement)
        answer = sidecar.http.post(f"/v1/runs/{run}/finish", json={"ending": "completed"})
        judged = jsontext.loads(answer.content)
        assert jsontext.loads(sidecar.http.get(f"/v1/runs/{run}").content) == judged
        return judged

    return run


def brief(run):
    rows = ((c["table"], c["op"], c["before"], c["after"]) for c in run["changes"])
    return [(t, op, *(row and tuple(row.values()) for row in images)) for t, op, *images in rows]


MOVE = "update events set region = 'us' where id = 1"


@pytest.mark.parametrize(
    ("statements", "table", "before", "after"),
    [
        ([MOVE], "events", (1, "eu", "a"), (1, "us", "a")),
        (
            [MOVE, "update events set note = 'b' where id = 1"],
            "events",
            (1, "eu", "a"),
            (1, "us", "b"),
        ),
        (
            ["insert into events values (1, 'us', 'b')", "delete from events_eu where id = 1"],
            "events",
            (1, "eu", "a"),
            (1, "us", "b"),
        ),
        (["update visits set region = 'us'"], "visits", ("eu", "home"), ("us", "home")),
        (["update seats set id = 101"], "seats", (1, "Ada"), (101, "Ada")),
        (["update jobs set state = 'done', note = 'b'"], "jobs", (1, "new", "a"), (1, "done", "b")),
    ],
)
def test_a_move_between_partitions_is_one_update(play, sidecar, statements, table, before, after):
    run = play(*statements)
    assert brief(run) == [(table, "update", before, after)]
    with reading.connect(sidecar.app.ledger_url) as ledger:
        assert [change.op for change in reading.load_run(ledger, run["id"]).changes] == ["update"]


def test_rules_see_a_move_as_an_update(play):
    rule = {"table": "events", "op": "update", "key": {"id": 1}, "values": {"region": "us"}}
    assert play(MOVE, workflow="kept", expect=[rule])["verdict"] == "pass"
    assert play(MOVE, "update events set region = 'eu'", workflow="kept")["changes"] == []
    rule = {"table": "visits", "op": "update", "values": {"region": "us"}}
    assert play("update visits set region = 'us'", expect=[rule])["verdict"] == "pass"


def test_other_rows_of_a_partitioned_table_are_no_move(play):
    run = play("delete from events where id = 1; insert into events values (3, 'us', 'a')")
    assert sorted(change["op"] for change in run["changes"]) == ["delete", "insert"]


def test_duplicates_without_a_key_are_counted(play):
    run = play(
        "delete from tags where name = 'x'",
        "insert into tags values ('x'), ('z'), ('z')",
        "update tags set name = name",
    )
    gone, come = ("tags", "delete", ("x",), None), ("tags", "insert", None, ("z",))
    assert sorted(brief(run)) == [gone, gone, come, come]


def test_a_child_table_goes_by_its_own_name(play):
    run = play("insert into special_items (id, rank) values (9, 1)")
    assert [change["table"] for change in run["changes"]] == ["special_items"]


@pytest.mark.parametrize(
    ("assignment", "changed"),
    [
        ("price = 25.0", False),
        ("price = 25.00", False),
        ("price = 25.000000000000000000000000000000001", True),
        ("""data = '{"n": 1.0, "on": true}'""", False),
        ("""data = '{"n": 1, "on": 1}'""", True),
        ("""data = '{"n": true, "on": true}'""", True),
    ],
)
def test_values_are_compared_not_spellings(play, assignment, changed):
    run = play(f"update items set {assignment} where id = 1", expect=[])
    assert (len(run["changes"]), run["verdict"]) == ((1, "fail") if changed else (0, "pass"))


def test_json_null_is_not_null(play):
    assert play("update items set data = 'null' where id = 2", expect=[])["verdict"] == "fail"


def test_the_order_of_independent_writes_does_not_matter(play):
    writes = ["update items set note = 'b' where id = 1", MOVE, "delete from tags where name = 'y'"]
    expect = [
        {"table": "items", "key": {"id": 1}, "values": {"note": "c"}},
        {"table": "seats", "op": "insert"},
    ]
    runs = [play(*order, expect=expect) for order in permutations(writes)]
    outcomes = {(str(sorted(brief(r))), str(sorted(map(str, r["findings"])))) for r in runs}
    assert len(outcomes) == 1
    assert {finding["kind"] for finding in runs[0]["findings"]} == {"wrong", "missing", "extra"}


@pytest.mark.parametrize(
    "statements",
    [
        ["begin", "delete from tags", "rollback"],
        ["begin", "savepoint s", "delete from tags", "rollback to s", "commit"],
        ["begin", "delete from tags", "update items set parent = 99", "commit"],
        ["update items set parent = 99"],
        ["do $$ begin delete from tags; raise 'no'; exception when others then null; end $$"],
    ],
)
def test_what_did_not_commit_is_not_recorded(play, sidecar, statements):
    run = play(*statements, "delete from seats")
    assert brief(run) == [("seats", "delete", (1, "Ada"), None)]
    assert [c["table"] for d in run["decisions"] for c in d["changes"]] == ["seats"]
    assert sidecar.app.sql("select count(*) from tags") == [(4,)]


def test_what_another_writer_did_is_not_the_runs(play):
    run = play(
        "update items set price = 26 where id = 1",
        "other: update items set note = 'theirs'",
        "update items set parent = 2 where id = 1",
        "other: update items set data = null",
    )
    [change] = run["changes"]
    before, after = change["before"], change["after"]
    assert {name: after[name] for name in after if after[name] != before[name]} == {
        "price": 26,
        "parent": 2,
    }


def test_values_are_exact_whatever_the_client_has_set(play):
    run = play(
        "set timezone = 'Asia/Kathmandu'; set datestyle = 'SQL, DMY'; set extra_float_digits = -5;"
        "set bytea_output = escape; set intervalstyle = iso_8601",
        r"""insert into kinds values (
            9223372036854775807, 12345678901234567890.000000000000000000010, 0.1::float8 + 0.2,
            '\x00ff5c22', array['a,b', null, 'NULL', 'é"\', ''], '{{1.50,NaN},{null,-2}}',
            '{"big": 123456789012345678901234567890, "s": "\"\\"}', '2025-03-04 05:45:00.5',
            '2025-03-04', '1 day 2 hours', false)""",
    )
    assert run["changes"][0]["after"] == {
        "id": 9223372036854775807,
        "exact": Decimal("12345678901234567890.000000000000000000010"),
        "ratio": Decimal("0.30000000000000004"),
        "raw": r"\x00ff5c22",
        "words": ["a,b", None, "NULL", 'é"\\', ""],
        "grid": [[Decimal("1.50"), "NaN"], [None, -2]],
        "data": {"big": 123456789012345678901234567890, "s": '"\\'},
        "at": "2025-03-04T00:00:00.5+00:00",
        "day": "2025-03-04",
        "span": "1 day 02:00:00",
        "yes": False,
    }
