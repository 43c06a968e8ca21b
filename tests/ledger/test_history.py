import csv
import io
from dataclasses import replace

import psycopg
import pytest

from statewatch.core.model import IntentList, now
from statewatch.core.records import Change
from statewatch.core.redaction import Redaction
from tests.ledger.recording import TICKETS, as_superuser, decide, end, new_run, update

SCHEMA = """
    create table customers (id int primary key, name text, since date, vip boolean);
    create table orders (
        id int primary key, customer_id int references customers on update cascade,
        total numeric(10,2), note text
    ) partition by range (id);
    create table all_orders partition of orders default;
    create table items (
        order_id int references orders on update cascade, line int, sku text,
        primary key (order_id, line)
    );
    create table visits (customer_id int references customers on update cascade, what text);
    insert into customers select n, 'name ' || n, '2020-01-02', n = 1 from generate_series(1, 5) n;
    insert into orders select n * 10, n, 25.5, repeat('long', 2000) from generate_series(1, 5) n;
    insert into items select n * 10, 1, 'a' from generate_series(1, 5) n;
    insert into visits values (3, 'call'), (5, 'call');
"""
HELD = """
version: 1
name: held
workflows: [held]
mode: enforce
commit: per_run
allow: [{table: orders}]
"""
POLICY = """
version: 1
name: shop
mode: enforce
require:
  - {name: no-gifts, table: orders, check: new.total > 0}
allow:
  - {table: "*"}
"""


@pytest.fixture(scope="module")
def shop(make_module_app, serve_module):
    app = make_module_app(SCHEMA)
    sidecar = serve_module(app, POLICY, HELD, workflows=["support"])

    def play(name, *statements, ending="completed", **request):
        run = sidecar.open(id=name, **request)
        with sidecar.connect(run) as agent:
            for statement in statements:
                try:
                    agent.execute(statement)
                except psycopg.errors.CheckViolation:
                    assert name == "gift"
        sidecar.finish(run, ending=ending)

    play("rename", "update customers set name = '=1+1' where id = 1", params={"customer": 1})
    discounts = [f"update orders set total = {total} where id = 10" for total in (21, 20)]
    play("discount", *discounts, metadata={"chat": "c-1"})
    play("gift", "update orders set total = 0 where id = 10")
    play("trial", "update orders set total = 1 where id = 10", rehearse=True)
    play("crash", "update orders set total = 2 where id = 10", workflow="held", ending="error")
    play("swap", "update items set sku = 'b' where order_id = 10")
    play("untouched-order", "update items set sku = 'b' where order_id = 20")
    play("before-move", "update customers set vip = true where id = 3")
    play("move", "update customers set id = 33 where id = 3")
    play("after-move", "update customers set name = 'moved' where id = 33")
    play("newcomer", "insert into customers values (3, 'another')")
    play("visit", "update visits set what = 'mail' where customer_id = 5")
    return app


@pytest.fixture
def history(command):
    def find(app, *arguments, url=None):
        result = command("history", *arguments, "--ledger", url or app.ledger_url, "--json")
        assert result.status == 0, result.err
        return result.json()

    return find


def runs_of(found):
    return list(dict.fromkeys(change["run"] for change in found["changes"]))


def test_it_shows_what_was_made_and_what_was_attempted(shop, history, command):
    found = history(shop, "orders", "id=10")
    assert [
        (c["run"], c["outcome"], c["after"]["total"], c["rules"]) for c in found["changes"]
    ] == [
        ("discount", "committed", 21, []),
        ("discount", "committed", 20, []),
        ("gift", "blocked", 0, ["shop/no-gifts"]),
        ("trial", "rehearsed", 1, []),
        ("crash", "rolled_back", 2, []),
    ]
    assert {change["after"]["note"] for change in found["changes"]} == {"long" * 2000}
    assert (found["complete"], found["notes"]) == (True, [])
    text = command("history", "orders", "id=10", "--ledger", shop.ledger_url).out
    assert "blocked in run gift" in text and "rule shop/no-gifts" in text and "20.00 -> 0" in text


@pytest.mark.parametrize(
    ("asked", "runs"),
    [
        (("orders", "customer_id=1"), ["discount", "gift", "trial", "crash"]),
        (("public.orders", "total=25.5", "id=010"), ["discount", "gift", "trial", "crash"]),
        (("customers", "name=name 1", "vip=true", "since=Jan 2 2020"), ["rename"]),
        (("customers", "name=NAME 1"), []),
        (("customers", "id=4"), []),
        (("items", "order_id=10", "line=1"), ["swap"]),
        (("customers", "id=33"), ["before-move", "move", "after-move"]),
        (("customers", "id=3"), ["before-move", "move", "after-move", "newcomer"]),
    ],
)
def test_any_column_finds_a_record_and_its_key_is_followed(shop, history, asked, runs):
    assert runs_of(history(shop, *asked)) == runs


def test_a_keyless_row_shows_with_what_became_of_it(shop, history):
    changes = history(shop, "visits", "what=mail")["changes"]
    assert [(c["op"], c["key"]["what"]) for c in changes] == [
        ("delete", "call"),
        ("insert", "mail"),
    ]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (("order", "id=1"), "Did you mean orders?"),
        (("orders", "customer=1"), "Did you mean customer_id?"),
        (("orders", "id=ten"), "no value of id"),
        (("orders", "10"), "COLUMN=VALUE"),
        (("orders", "id=1", "id=2"), "each column once"),
        (("orders", "note=" + "long" * 2000), "cannot be searched"),
    ],
)
def test_what_cannot_be_searched_is_an_error(shop, command, asked, cause):
    result = command("history", *asked, "--ledger", shop.ledger_url)
    assert result.status == 2 and cause in result.err


@pytest.mark.by_version
def test_related_records_are_followed_as_far_as_they_can_be_read(shop, history):
    found = history(shop, "customers", "id=1", "--related")
    assert runs_of(found) == ["rename", "discount", "gift", "trial", "crash", "swap"]
    assert {c["table"] for c in found["changes"] if c["related"]} == {"orders", "items"}

    unread = history(shop, "customers", "id=2", "--related")
    assert (runs_of(unread), unread["complete"]) == ([], False)
    assert "orders cannot be read (permission denied" in unread["notes"][0]
    for found in (
        history(shop, "customers", "id=2", "--related", "--database", shop.agent_url),
        history(shop, "customers", "name=name 2", "--related", url=shop.owner_url),
    ):
        assert (runs_of(found), found["complete"]) == (["untouched-order"], True)


def test_csv_stays_text_and_a_limit_is_told(shop, command, history):
    ledger = ("--ledger", shop.ledger_url, "--format", "csv")
    out = command("history", "customers", "id=1", "--related", *ledger).out
    first, *_, last = csv.DictReader(io.StringIO(out.removeprefix("\ufeff")))
    assert (first["run"], first["key"]) == ("rename", '{"id":1}')
    assert "cannot be read" in last["not_searched"]
    limited = history(shop, "orders", "id=10", "--limit", "1")
    assert (runs_of(limited), limited["complete"]) == (["crash"], False)
    out = command("runs", "list", "--param", "customer=1", *ledger).out
    assert [row["id"] for row in csv.DictReader(io.StringIO(out[1:]))] == ["rename"]


def test_a_lagging_index_is_caught_up_or_owned_up_to(app, store, history, command):
    old = store.record(new_run(params={"order": "o-1"}))
    cutoff = now()
    recent = store.record(new_run())
    store.close()
    assert runs_of(history(app, "tickets", "id=20")) == [old.id, recent.id]

    app.sql("update statewatch.index_cursor set seq = 4; delete from statewatch.entry_terms")
    read_only = f"{app.ledger_url}?options=-cdefault_transaction_read_only%3Don"
    assert "not indexed yet" in history(app, "tickets", "id=20", url=read_only)["notes"][0]
    app.sql("update statewatch.index_cursor set seq = 0")
    assert old.id in command("runs", "list", "--param", "order=o-1", "--ledger", read_only).out
    assert command("audit", "index", "--ledger", read_only).status == 1

    app.sql("update statewatch.index_cursor set seq = 99")
    assert command("audit", "index", "--rebuild", "--ledger", app.ledger_url).status == 0
    command("audit", "prune", "--before", cutoff.isoformat(), "--ledger", app.ledger_url)
    assert app.sql("select distinct run from statewatch.entry_terms") == [(recent.id,)]
    found = history(app, "tickets", "id=20")
    assert runs_of(found) == [recent.id] and "were pruned" in found["notes"][0]

    as_superuser(
        app, "update statewatch.entries set body = replace(body, '\"rows\":[', '\"rows\":')"
    )
    command("audit", "index", "--rebuild", "--ledger", app.ledger_url)
    assert "is damaged" in history(app, "tickets", "id=20")["notes"][0]


def test_it_says_where_else_a_change_may_be(app, store, history, command):
    app.sql("create table tickets (id int primary key, state text, customer int, notes text)")
    store.record(new_run())
    run, archive = new_run(), replace(TICKETS, schema="archive")
    store.open_run(run)
    before, after = update().before, update(key=21).after
    halves = [Change(archive, before, None), Change(archive, None, after)]
    store.commit(run, replace(decide(run, changes=halves), statements=["select renumber(?)"]))
    store.close()

    namesake, renamed = history(app, "tickets", "id=99")["notes"]
    assert "also has rows of archive.tickets" in namesake and "status" in renamed
    erase = ("audit", "erase", "--record", "tickets", "id=99", "--reason", "Asked")
    assert namesake in command(*erase, "--ledger", app.ledger_url).out
    assert "may have changed keys" in history(app, "archive.tickets", "id=20")["notes"][0]

    app.sql("insert into statewatch.inbox (evidence, written_at) values ('x', 'yesterday')")
    app.sql("update statewatch.chain set seq = 0")  # so that sealing fails
    stuck = history(app, "tickets", "id=99")
    assert not stuck["complete"] and "not sealed yet" in stuck["notes"][0]


def test_a_redacted_value_is_found_by_its_hash_or_with_the_key(
    app, start, history, command, monkeypatch
):
    redaction = Redaction(b"key", ["tickets.id"], params=["email"])
    run = start(app, redaction).record(new_run(params={"email": "ann@example.com"}))
    searches = [("history", "tickets", "id=20"), ("runs", "list", "--param=email=ann@example.com")]
    for search in searches:
        result = command(*search, "--ledger", app.ledger_url)
        assert result.status == 2 and "STATEWATCH_REDACT_KEY" in result.err
    by_hash = history(app, "tickets", f"id={redaction.digest('20')}")
    assert runs_of(by_hash) == [run.id] and "under another key" in by_hash["notes"][0]
    monkeypatch.setenv("STATEWATCH_REDACT_KEY", "key")
    for search in searches:
        assert run.id in command(*search, "--ledger", app.ledger_url).out


@pytest.mark.parametrize("ascii_only", [False, pytest.param(True, marks=pytest.mark.long)])
def test_odd_texts_are_found(cluster, make_app, start, history, command, ascii_only):
    app = make_app(install=not ascii_only)
    if ascii_only:
        app.drop()
        with psycopg.connect(cluster.url(), autocommit=True) as admin:
            options = "owner owner encoding latin1 locale 'C' template template0"
            admin.execute(f"create database {app.name} {options}")
        app.install()
    store, table = start(app), replace(TICKETS, relation="t\u20ac")
    texts = ["\u20ac \U0001f600", "a\\u0041", "a\\", "nul\0", '", "tables":}', "", "%s"]
    for number, text in enumerate(texts):
        run = new_run(f"odd-{number}", metadata={"m": text})
        run.intent_lists = [IntentList([{"workflow": "w", "params": {"p": [text, 1]}}])]
        store.open_run(run)
        store.commit(
            run, decide(run, changes=[Change(table, None, update(new=text, key=number).after)])
        )
        store.note_end(end(run))
    store.flush()
    for number, text in enumerate(texts):
        assert runs_of(history(app, "t\u20ac", f"status={text}")) == [f"odd-{number}"]
        for pair in (f"--param=p={text}", f"--metadata=m={text}"):
            found = command("runs", "list", pair, "--ledger", app.ledger_url, "--json").json()
            assert [run["id"] for run in found] == [f"odd-{number}"]
    assert app.sql("select from statewatch.entry_terms where terms && '{0}'") == []
