"""A backend that owns its tables, and knows nothing of the sidecar but perhaps a run's id."""

from contextlib import contextmanager

import psycopg

SCHEMA = """
create table orders (id int primary key, customer_id int, status text, note text);
create table refunds (id serial primary key, order_id int, amount numeric(10,2));
create table visits (page text);
insert into orders select n, n / 10, 'open', null from generate_series(10, 999) n;
"""
TAG = "select pg_logical_emit_message(true, 'statewatch', %s)"


@contextmanager
def transaction(app, run=None):
    with psycopg.connect(app.owner_url) as connection:
        if run:
            connection.execute(TAG, [run])
        yield connection


def write(app, sql, run=None):
    with transaction(app, run) as connection:
        connection.execute(sql)


def cancel(order):
    return f"update orders set status = 'cancelled' where id = {order}"


def cancelled(order):
    """The `expect` of a run that is to cancel the order."""
    key, values = {"id": order}, {"status": "cancelled"}
    return [{"table": "orders", "op": "update", "key": key, "values": values}]


def changed(run):
    return [(c["table"], c["op"], *c["key"].values(), c["attributed"]) for c in run["changes"]]


def errors(run):
    """Of a run that must have the verdict `error`."""
    assert run["verdict"] == "error", run
    return " ".join(error["message"] for error in run["errors"])


def kinds(run):
    return run["verdict"], [finding["kind"] for finding in run["findings"]]
