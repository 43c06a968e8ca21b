"""Random runs, undone with and without outside writers, and compared with a model in Python."""

import random
from contextlib import suppress

import psycopg
import pytest

from tests.support.release import SEED, examples

SCHEMA = """
create table parents (id int primary key, code int unique, a int, note text,
    boss int references parents on delete set null on update cascade);
create table children (id int primary key, a int, note text,
    parent int not null references parents on delete cascade on update cascade, unique (parent, a));
create table parts (id int, zone int, a int, note text, primary key (id, zone))
    partition by hash (zone);
create table parts_0 partition of parts for values with (modulus 2, remainder 0);
create table parts_1 partition of parts for values with (modulus 2, remainder 1);
create table bag (a int, note text);
"""
RESET = """
delete from parents; delete from parts; delete from bag;
insert into parents select g, g, g, null, g % 4 + 1 from generate_series(1, 4) g;
insert into children select g, g, null, g % 3 + 1 from generate_series(1, 4) g;
insert into parts select g, g, g from generate_series(1, 4) g;
insert into bag select g / 2 from generate_series(1, 5) g;
"""
KEYS = {"parents": ["id"], "children": ["id"], "parts": ["id", "zone"]}
WRITES = (
    "insert into parents values ({}, {}, {}, null, {})",
    "insert into children values ({}, {}, null, {})",
    "insert into parts values ({}, {}, {})",
    "insert into bag values ({})",
    *(f"delete from {table} where a = {{}}" for table in (*KEYS, "bag")),
    *(f"update {table} set a = {{}} where a <= {{}}" for table in (*KEYS, "bag")),
    *(f"update {table} set id = {{}} where id = {{}}" for table in KEYS),
    "update parents set boss = {} where id = {}",
    "update children set parent = {} where id = {}",
    "update parts set zone = {} where id = {}",
    "update parents set code = -code; update parents set code = ({} - code) % 7",
)
NOTES = [f"update {table} set note = 'theirs' where id = {{}}" for table in KEYS]


@pytest.fixture(scope="module")
def scene(make_scene):
    return make_scene(SCHEMA)


def write(connection, chance, choices, count=1):
    texts = [chance.choice(choices).format(*chance.choices(range(1, 7), k=4)) for _ in range(count)]
    with suppress(psycopg.IntegrityError):
        connection.execute("; ".join(texts))


def records(connection):
    return {
        (table, *(row[name] for name in key)): row
        for table, key in KEYS.items()
        for (row,) in connection.execute(f"select to_jsonb(t) from {table} t")
    }


def play(scene, chance, between=lambda: None):
    run = scene.sidecar.open()
    with scene.sidecar.connect(run) as gate:
        for _ in range(chance.randint(2, 8)):
            write(gate, chance, WRITES, chance.randint(1, 2))
            between()
    return scene.finish(run)


def test_alone_a_run_undoes_to_the_identical_database(scene):
    chance, applied = random.Random(SEED), 0
    for _ in range(examples(15)):
        scene.sql(RESET)
        before, run = scene.state(), play(scene, chance)
        with scene.undoer(run) as undoer:
            report = undoer.apply("test", "random")
        assert (report.conflicts, scene.state()) == ((), before)
        applied += report.state == "applied"
    assert applied > examples(15) / 2


def test_what_others_write_afterwards_is_kept_or_nothing_changes(scene):
    chance, states = random.Random(SEED), set()
    with psycopg.connect(scene.app.owner_url, autocommit=True) as others:
        for _ in range(examples(15)):
            scene.sql(RESET)
            first, run = records(others), play(scene, chance)
            left = records(others)
            write(others, chance, [*WRITES, *NOTES * 3])
            found = records(others)
            states.add(state := scene.undo(run).state)
            if state == "applied":
                assert_merged(first, left, found, records(others))
    assert states >= {"applied", "conflict"}


def assert_merged(first, left, found, last):
    for record in first.keys() | left.keys() | found.keys() | last.keys():
        was, ours, theirs, now = (state.get(record) for state in (first, left, found, last))
        if was == ours:
            assert now == theirs
        elif was and ours:
            assert all(theirs[name] == ours[name] for name in was if was[name] != ours[name])
            assert now == {n: was[n] if was[n] != ours[n] else theirs[n] for n in was}
        elif was:  # if it was a change of key, the row brings along what others wrote in it
            assert theirs is None
            assert now == was or any(found.get(new) != left[new] for new in left.keys() - first)
        else:
            assert (theirs is not None, now) == (True, None)

    def notes(state):
        return sum(row["note"] == "theirs" for row in state.values())

    assert notes(last) == notes(found)


def test_what_others_write_meanwhile_in_another_column_is_kept(scene):
    def without_notes(state):
        return {record: row | {"note": None} for record, row in state.items()}

    chance, applied = random.Random(SEED), 0
    with psycopg.connect(scene.app.owner_url, autocommit=True) as others:
        for _ in range(examples(8)):
            scene.sql(RESET)
            first = records(others)
            run = play(scene, chance, lambda: write(others, chance, NOTES))
            found = records(others)
            if scene.undo(run).state == "applied":
                applied, last = applied + 1, records(others)
                assert without_notes(last) == first
                noted = [sum(bool(row["note"]) for row in s.values()) for s in (found, last)]
                assert noted[0] <= noted[1]
    assert applied
