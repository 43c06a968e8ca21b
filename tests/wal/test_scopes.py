"""A scope picks what PostgreSQL would, also where it is settled without asking PostgreSQL."""

import json

import pytest

from tests.wal.shop import errors, write

pytestmark = pytest.mark.by_version

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
SCHEMA = """
create collation caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
create table things (
    id int primary key, n bigint, name varchar(9), nick text collate caseless, known uuid,
    price numeric, twice bigint generated always as (n * 2) stored
);
"""
ROWS = f"""
insert into things values (1, 7, 'é', 'Ann', '{UUID}', 7.0), (2, 70, 'É', 'ann', null, 7),
    (7, -7, '', null, null, 0), (8, null, '7', 'Bob', null, null)
"""
# A selector, its param's type and value, and the ids that it picks.
CASES = [
    ({"where": "new.n = :p"}, "int", 7, [1]),
    ({"where": ":p = NEW.n"}, "bigint", "-7", [7]),
    ({"where": "new.n = :p"}, "int", " 007", [1]),
    ({"where": "new.n = :p"}, "numeric", 7.0, [1]),
    ({"where": "new.n = :p and new.name = 'other'"}, "int", 7, []),
    ({"where": "new.id = 2 or new.id = 1 and new.n = :p"}, "int", 7, [1, 2]),
    ({"where": "not new.n = :p"}, "int", 7, [2, 7]),
    ({"where": "new.id > 0 and (new.n = :p or new.n is null)"}, "int", 7, [1, 8]),
    ({"where": "old.n = :p"}, "int", 7, []),
    ({"where": "new.name = :p"}, "text", "é", [1]),
    ({"where": "new.name = :p"}, "text", "", [7]),
    ({"where": "new.nick = :p"}, "text", "ANN", [1, 2]),
    ({"where": "new.known = :p"}, "uuid", UUID, [1]),
    ({"where": "new.known = :p"}, "uuid", UUID.upper(), [1]),
    ({"where": "new.price = :p"}, "int", 7, [1, 2]),
    ({"where": "new.twice = :p"}, "int", 14, [1]),
    ({"key": {"n": 70}}, "int", 0, [2]),
    ({"key": {"price": "7.00"}}, "int", 0, [1, 2]),
    ({"key": {"n": None}}, "int", 0, [8]),
    ({"op": "delete", "where": "new.n = :p"}, "int", 7, []),
]


def policy(name, selector, kind):
    scope = [{"table": "things", **selector}]
    return json.dumps({"name": name, "workflows": [name], "params": {"p": kind}, "scope": scope})


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    policies = [policy(f"p{n}", selector, kind) for n, (selector, kind, *_) in enumerate(CASES)]
    policies.append(policy("misspelt", {"table": "thing"}, "int"))
    return serve_module(make_module_app(SCHEMA), *policies)


def ended_after_the_inserts(sidecar, workflow, value):
    write(sidecar.app, "delete from things")
    run = sidecar.open(workflow, params={"p": value})
    write(sidecar.app, ROWS)
    return sidecar.finish(run)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_what_a_selector_picks(sidecar, number):
    *_, value, picked = CASES[number]
    ended = ended_after_the_inserts(sidecar, f"p{number}", value)
    assert (ended["verdict"], [c["key"]["id"] for c in ended["changes"]]) == ("pass", picked)


def test_a_scope_that_cannot_be_applied_is_an_error(sidecar):
    assert "not valid for its type" in errors(ended_after_the_inserts(sidecar, "p0", "seven"))
    assert "did you mean `things`" in errors(ended_after_the_inserts(sidecar, "misspelt", 7))
