"""How a commit travels: judged a second time, and in pieces when it is large."""

import pytest

from tests.gate.shop import SCHEMA, blocked

POLICY = """
version: 1
name: shop
mode: enforce
allow:
  - {table: frozen, op: insert, count: 1}
  - {table: accounts, op: insert}
require:
  - {name: no-overdraft, table: accounts, check: new.balance >= 0}
"""
NOTICING = "{version: 1, name: noticing, require: [{name: low, table: frozen, check: new.id < 5}]}"
ROWS = 6000


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), POLICY, NOTICING)


def test_a_lone_write_that_needs_a_closer_look_is_counted_once(sidecar):
    with sidecar.connect() as connection:
        connection.execute("insert into frozen values (7)")
    assert sidecar.app.sql("table frozen") == [(7,)]


def test_a_large_commit_is_judged_to_its_last_row(sidecar):
    insert = f"insert into accounts select n, %s - n from generate_series(1, {ROWS}) n"
    run = sidecar.open()
    with sidecar.connect(run) as connection:
        with blocked():
            connection.execute(insert, [ROWS - 1])
        connection.execute(insert, [ROWS])
    judged = sidecar.finish(run)
    assert (judged["verdict"], len(judged["changes"])) == ("pass", ROWS)
    assert len(sidecar.get(run)["changes"]) == ROWS
