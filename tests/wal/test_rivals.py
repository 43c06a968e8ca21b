"""Two sidecars with one ledger: a change that runs on both could claim is blamed on neither."""

import signal
from contextlib import contextmanager

import pytest

from tests.support.sidecar import eventually
from tests.wal.shop import SCHEMA, cancel, cancelled, changed, errors, write

CUSTOMER = """
name: customer
workflows: [customer]
params: {customer: int}
scope:
  - {table: orders, where: new.customer_id = :customer}
  - {table: refunds, where: new.order_id = :customer}
"""
REFUND = """
name: refund
workflows: [refund]
params: {refund: int}
scope: [{table: refunds, where: new.id = :refund}]
"""


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def pair(app, serve_module):
    return [serve_module(app, CUSTOMER, REFUND, limits={"lag_seconds": 15}) for _ in range(2)]


@contextmanager
def frozen(sidecar):
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        sidecar.process.send_signal(signal.SIGCONT)


def of_customer(sidecar, customer):
    return sidecar.open("customer", params={"customer": customer})


def test_each_gets_its_own_part_of_a_commit_and_neither_what_both_pick(app, pair):
    first, second = pair
    apart = [of_customer(first, 1), of_customer(second, 2)]
    rivals = [of_customer(first, 3), second.open("customer", expect=cancelled(30))]
    write(app, "update orders set status = 'cancelled' where id in (10, 20, 30)")
    for sidecar, run, order in zip(pair, apart, (10, 20), strict=True):
        ended = sidecar.finish(run)
        assert (ended["verdict"], changed(ended)) == (
            "pass",
            [("orders", "update", order, "scope")],
        )
    for sidecar, run in zip(pair, rivals, strict=True):
        ended = sidecar.finish(run)
        assert ("blamed on neither" in errors(ended), ended["changes"]) == (True, [])


def test_a_sidecar_that_is_a_little_behind_is_waited_for(app, pair):
    runs = [of_customer(sidecar, 4) for sidecar in pair]
    entered = "select count(*) from statewatch.inferences"
    before = app.ledger_database.sql(entered)
    with frozen(pair[1]):
        write(app, cancel(40))
        eventually(lambda: app.ledger_database.sql(entered) > before)
    for sidecar, run in zip(pair, runs, strict=True):
        assert "blamed on neither" in errors(sidecar.finish(run))


def test_old_claims_are_tidied_away(app, pair):
    ledger = app.ledger_database
    ledger.sql("insert into statewatch.inferences values (1, 't', 1, 's', now() - '2h'::interval)")
    run = of_customer(pair[0], 5)
    write(app, cancel(50))
    assert pair[0].finish(run)["verdict"] == "pass"
    assert ledger.sql("select slot from statewatch.inferences where position = 1") == []


@pytest.mark.long
def test_a_commit_too_large_for_one_sidecar_is_not_left_to_the_other(app, pair):
    large, small = pair[0].open("refund", params={"refund": 1}), of_customer(pair[1], 6)
    fill = "insert into refunds select n, 0 from generate_series(2, 5000) n"
    write(app, f"insert into refunds values (1, 6); {fill}; {cancel(60)}")
    assert "more than 5,000 rows" in errors(pair[1].finish(small))
    assert "blamed on neither" in errors(pair[0].finish(large))


@pytest.mark.long
def test_a_stuck_sidecar_spoils_only_inferences_and_a_dead_one_nothing(app, pair, serve_module):
    sidecar, stuck = pair[0], serve_module(app, CUSTOMER)
    of_customer(stuck, 9)
    with frozen(stuck):
        inferred, tagged = of_customer(sidecar, 7), of_customer(sidecar, 8)
        write(app, cancel(70))
        write(app, cancel(80), tagged)
        assert "too far behind" in errors(sidecar.finish(inferred))
        assert sidecar.finish(tagged)["verdict"] == "pass"
    stuck.process.kill()
    run = of_customer(sidecar, 9)
    write(app, cancel(90))
    assert sidecar.finish(run)["verdict"] == "pass"
