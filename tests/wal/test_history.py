"""History and erasure where the ledger is in a database of its own."""

import json

from tests.released.shop import dump
from tests.support.sidecar import eventually, statewatch

SCHEMA = """
    create table customers (id int primary key);
    create table orders (id int primary key, customer_id int references customers);
    create table items (id int primary key, order_id int references orders, note text, secret text);
    insert into customers values (1), (2);
    insert into orders values (20, 2);
"""


def test_the_ledger_knows_the_foreign_keys(make_app, serve):
    app = make_app(SCHEMA)
    ledger, sidecar = app.ledger_database, serve(app)
    run = sidecar.open()
    app.sql(f"""
        select pg_logical_emit_message(true, 'statewatch', '{run}');
        insert into orders values (10, 1);
        insert into items values (1, 10, 'Zelda', 'hunter2'), (2, 20, 'other', null)
    """)
    sidecar.finish(run)
    eventually(lambda: ledger.sql("select 1 from statewatch.entry_terms"))  # with nobody asking

    def related(customer, *more):
        asked = ("customers", f"id={customer}", "--related", "--json", *more)
        found = json.loads(statewatch("history", *asked, "--ledger", app.ledger_url).stdout)
        return {(each["table"], each["key"]["id"]) for each in found["changes"]}, found["complete"]

    assert related(1) == ({("orders", 10), ("items", 1)}, False)
    assert related(2) == (set(), False)
    assert related(2, "--database", app.owner_url) == ({("items", 2)}, True)

    assert "Zelda" in (stored := dump(ledger)) and "hunter2" not in stored
    record = ("--record", "customers", "id=1", "--related", "--database", app.owner_url)
    statewatch(
        "audit", "erase", *record, "--reason=Asked", "--ledger", ledger.owner_url, check=True
    )
    assert "Zelda" not in dump(ledger)
    statewatch("audit", "verify", "--ledger", app.ledger_url, check=True)
