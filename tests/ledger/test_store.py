import asyncio
from dataclasses import replace
from decimal import Decimal

import psycopg
import pytest

from statewatch.core import jsontext
from statewatch.core.documents import run_document
from statewatch.core.errors import BadInput, Conflict
from statewatch.core.model import Unjudged
from statewatch.core.records import Change
from statewatch.core.redaction import Redaction
from statewatch.ledger import decoding, reading
from statewatch.ledger.verifying import verify_ledger
from tests.ledger.recording import TICKETS, WRONG, decide, end, new_call, new_run, update
from tests.support.sidecar import eventually


def document(run):
    return jsontext.dumps(run_document(run, Redaction()))


def test_a_run_comes_back_as_it_was(store):
    run = new_run(task="t-1", model="m", params={"n": Decimal("1.10"), "big": 10**30})
    run.request, run.reply, run.cost_usd = {"expect": []}, "Done.", Decimal("0.0120")
    run.errors = [Unjudged("No answer.", "support", "slow", "57014", "cancelled")]
    store.record(run, [WRONG], blocked=True)
    loaded = store.load_run(run.id)
    assert document(loaded) == document(run)
    assert (loaded.request, loaded.reply, loaded.silent) == ({"expect": []}, "Done.", True)
    assert loaded.decisions[0].call is loaded.calls[0]
    assert loaded.decisions[0].changes[0].table.columns == update().table.columns
    assert store.load_run("absent") is None


def test_an_open_run_has_its_late_params_and_its_call_in_flight(store):
    run = new_run(params={"a": 1})
    store.open_run(run)
    run.params["b"] = 2
    store.note_params(run)
    new_call(run, arguments={"status": "solved"})
    store.commit(run, decide(run))
    loaded = store.load_run(run.id)
    assert (loaded.params, loaded.ending) == ({"a": 1, "b": 2}, None)
    assert [(call.arguments, call.outcome) for call in loaded.calls] == [
        ({"status": "solved"}, None)
    ]


def test_those_who_ask_together_each_get_their_own_answer(store):
    def together(ask, given):
        async def ask_all():
            return await asyncio.gather(*map(ask, given), return_exceptions=True)

        return store.on_loop(ask_all)

    taken, shared = new_run("a"), store.store.shared
    store.open_run(taken)
    runs = [new_run("c"), new_run("a"), new_run("b")]
    answers = together(store.store.open_run, runs)
    assert [type(answer) for answer in answers] == [type(None), Conflict, type(None)]

    store.on_loop(shared.share_call, taken, "1", [])
    calls = [(runs[0], "3", []), (runs[2], "1", []), (runs[2], "2", [])]
    assert together(lambda call: shared.share_call(*call), calls) == [True, False, True]

    store.on_loop(shared.line_up_as_guest, "c", None)
    assert together(shared.line_up, ["c", "a", "b"]) == [1, 0, 0]


def test_an_id_is_taken_for_good(app, store, start):
    other = start(app)
    run = new_run("r-1")
    store.open_run(run)
    for stage in (store.flush, lambda: store.note_end(end(run)), lambda: store.load_run("r-1")):
        stage()
        for opener in (store, other):
            with pytest.raises(Conflict):
                opener.open_run(new_run("r-1"))


def test_an_unattributed_write_is_one_entry(app, store):
    run = new_run(workflow="unattributed", origin="transaction")
    decision = decide(run)
    store.commit(end(run), decision, ended=True)
    assert document(store.load_run(run.id)) == document(run)
    assert app.sql("select kind, decision, verdict from statewatch.entries") == [
        ("decision", "allowed", "pass")
    ]
    assert app.sql("select * from statewatch.open_runs") == []


@pytest.mark.parametrize("queue_first", [True, False])
def test_a_held_run_has_one_committed_entry_for_each_change(app, store, queue_first):
    run = new_run(per_run=True)
    store.open_run(run)
    held = [decide(run, changes=[update("open", "hold")]), decide(run, changes=[update("hold")])]
    run.decisions = [replace(decision, committed=True) for decision in held]

    def note():
        for decision in held:
            store.note_decision(run, decision)
        store.flush()

    if queue_first:
        note()
        assert not store.load_run(run.id).committed
    store.commit(end(run), *run.decisions, ended=True)
    if not queue_first:
        note()
    assert document(store.load_run(run.id)) == document(run)
    committed = "select count(*) from statewatch.entries where body::json ->> 'committed' = 'true'"
    assert app.sql(committed) == [(2,)]


def test_evidence_of_a_rolled_back_transaction_leaves_nothing(app, store):
    run = new_run(origin="transaction")
    evidence = store.evidence(run, [decide(run)], ended=False)
    with psycopg.connect(app.owner_url) as connection:
        connection.execute("select statewatch.append_evidence(%s)", [evidence])
        connection.rollback()
    assert store.load_run(run.id) is None


def test_evidence_depends_on_no_setting_and_leaves_lastval_alone(app, store):
    run = new_run(origin="transaction")
    decision = decide(run, changes=[update(new="gelöst ✓")])
    evidence = store.evidence(end(run), [decision], ended=True)
    with psycopg.connect(app.owner_url, client_encoding="latin1") as connection:
        connection.execute("create sequence own start 77; select nextval('own')")
        connection.execute("set search_path = ''; set datestyle = 'SQL, DMY'; set timezone = 9")
        connection.execute("select statewatch.append_evidence(%s)", [evidence])
        assert connection.execute("select lastval()").fetchone() == (77,)
    assert document(store.load_run(run.id)) == document(run)


@pytest.mark.parametrize(
    "text",
    ["a\0b", "\ud800", 'x,"data":{"', '", "tables":[', "a\nb\r\u2028", "é😀" * 3000, "%s\\"],
    ids=["nul", "surrogate", "data", "tables", "newline", "long", "percent"],
)
def test_any_text_can_be_stored(app, store, text):
    run = new_run(text, text, task=text, model=text, params={text: text})
    store.open_run(run)
    call = new_call(run, text, {text: [text], "data": 1, "tables": 2}, error=text)
    store.note_decision(run, decide(run, "blocked", findings=[replace(WRONG, rule=text)]))
    store.note_call(run, call)
    store.note_end(end(run, run.decisions[0].findings))
    assert document(store.load_run(text)) == document(run)
    with reading.connect(app.ledger_url) as connection:
        which = reading.Filter(workflow=text, rule=text)
        assert len(reading.list_runs(connection, which)) == 1
        [refusal] = reading.list_refusals(connection, which)
        assert refusal.decision.call.arguments["tables"] == 2


@pytest.mark.parametrize("encoding", ["latin1", "sql_ascii"])
def test_a_database_that_is_not_utf8_stores_any_text(cluster, make_app, start, encoding):
    app = make_app(install=False)
    app.drop()
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute(
            f"create database {app.name} owner owner encoding {encoding} template template0"
        )
    app.install()
    store = start(app)
    run = store.record(new_run(task="Ω", params={"name": "Ωmega 😀 é"}), blocked=True)
    assert document(store.load_run(run.id)) == document(run)
    with reading.connect(app.ledger_url) as connection:
        assert verify_ledger(connection).ok


def test_what_is_no_entry_is_sealed_as_such_and_stops_nothing(app, store):
    for junk in (b"\xff", b"{", b'{"at":"never","kind":"x","data":{}}', b'{"data":1}'):
        app.sql("select statewatch.append_evidence(%s)", [junk])
    store.note_params(new_run(params={"no JSON": {1, 2}}))
    run = store.record(new_run())
    assert store.load_run(run.id).verdict == "pass"
    odd = "select kind, count(*) from statewatch.entries where run is null group by 1 order by 1"
    assert app.sql(odd) == [("gap", 1), ("unreadable", 4)]


def test_a_slow_transaction_is_sealed_after_quicker_ones(app, store):
    slow = new_run(origin="transaction")
    with psycopg.connect(app.owner_url) as connection:
        evidence = store.evidence(end(slow), [decide(slow)], ended=True)
        connection.execute("select statewatch.append_evidence(%s)", [evidence])
        for _ in range(2):
            assert store.load_run(store.record(new_run()).id)
    eventually(lambda: app.sql("select 1 from statewatch.entries where run = %s", [slow.id]), 20)


def test_a_backlog_and_a_large_commit_are_sealed_whole(app, store):
    run = new_run(origin="call")
    small = store.evidence(run, [decide(run)], ended=False)
    large = decide(run, changes=[update(key=key) for key in range(20_000)])
    app.sql("select statewatch.append_evidence(%s) from generate_series(1, 4500)", [small])
    store.commit(run, large)
    assert len(store.load_run(run.id).changes) == 20_000
    assert app.sql("select count(*), max(seq) from statewatch.entries") == [(4501, 4501)]


def test_redacted_values_are_in_no_row(app, start):
    redaction = Redaction(b"key", ["tickets.email"], ["card"], ["customer"])
    store = start(app, redaction)
    secret = "ann@example.com"
    run = new_run(params={"customer": secret, "order": "o-1"})
    run.request = {"expect": [{"table": "tickets", "values": {"email": secret, "status": "hold"}}]}
    store.open_run(run)
    call = new_call(run, arguments={"pay": [{"card": secret}]}, error=f"bad {secret}")
    store.commit(run, decide(run, errors=[Unjudged("Failed.", detail=secret)]))
    store.note_call(run, call)
    store.note_params(run)
    run.reply = f"I wrote to {secret}."
    store.note_end(end(run))
    loaded = store.load_run(run.id)
    assert secret not in str(app.sql("select entries::text from statewatch.entries"))
    assert document(loaded) == jsontext.dumps(run_document(run, redaction))
    hidden = redaction.digest(secret)
    assert loaded.request["expect"][0]["values"] == {"email": hidden, "status": "hold"}


def test_the_ledger_login_cannot_change_what_is_recorded(app, store):
    store.load_run(store.record(new_run()).id)
    with psycopg.connect(app.ledger_url, autocommit=True) as connection:
        for statement in (
            "update statewatch.entries set body = ''",
            "delete from statewatch.entries",
            "insert into statewatch.entries (seq) values (99)",
            "delete from statewatch.inbox",
            "update statewatch.chain set seq = 0",
            "update statewatch.approvals set state = 'approved'",
            "select statewatch.extend_chain('{}')",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)


def test_start_names_the_fix(app, make_app, start):
    bare = make_app(install=False)
    with pytest.raises(BadInput, match="statewatch init"):
        start(bare, ledger=bare.owner_url)
    with pytest.raises(BadInput, match="URL of statewatch_ledger"):
        start(app, ledger=app.agent_url)
    owner = start(app, ledger=app.owner_url)
    assert owner.load_run(owner.record(new_run()).id).verdict == "pass"


def test_long_values_and_arguments_are_stored_once_and_missed_if_lost(store):
    run, email = new_run(), "x" * 5000
    store.open_run(run)
    new_call(run, arguments={"text": "y" * 70_000})
    for old, new in ("ab", "bc", "cd"):
        change = Change(TICKETS, ("20", old, None, email), ("20", new, None, email))
        store.commit(run, decide(run, changes=[change]))
    store.note_call(run, run.calls[0])
    store.note_end(end(run))
    assert document(store.load_run(run.id)) == document(run)
    bodies = [body for (body,) in store.app.sql(decoding.RUN_ENTRIES, [run.id])]
    assert [email in body for body in bodies] == [False, True, False, False, False, False]
    assert ["y" * 70_000 in body for body in bodies] == [False, True, False, False, True, False]
    assert "missing" in decoding.assemble([bodies[0], *bodies[2:]]).errors[0].message
