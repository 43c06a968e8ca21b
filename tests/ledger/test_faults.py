import hashlib
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from statewatch.core.errors import Unavailable
from statewatch.database.cluster import Cluster
from statewatch.ledger import outbox, reading
from statewatch.ledger.checkpoints import write_key_pair
from statewatch.ledger.verifying import verify_ledger
from statewatch.policy import parse_policies
from tests.ledger.recording import POLICY, Recorder, as_superuser, decide, end, new_call, new_run
from tests.support.application import Application
from tests.support.sidecar import eventually

QUICK = {"limits": {"lease_seconds": 0.9}}
EXPIRE = "update statewatch.sidecars set expires_at = now() - interval '1 second'"


def has_key(app, store):
    digest = hashlib.sha256(store.store.gate_secret).digest()
    return bool(app.sql("select 1 from statewatch.gate_keys where digest = %s", [digest]))


def kinds(app):
    with reading.connect(app.ledger_url) as connection:
        assert verify_ledger(connection).ok
    return [kind for (kind,) in app.sql("select kind from statewatch.entries order by seq")]


def flushes(store):
    with suppress(Unavailable):
        store.flush()
        return True


@contextmanager
def login_taken_away(app):
    as_superuser(
        app,
        f"revoke connect on database {app.name} from public, statewatch_ledger",
        "select pg_terminate_backend(pid, 5000) from pg_stat_activity "
        "where usename = 'statewatch_ledger' and datname = current_database()",
    )
    yield
    as_superuser(app, f"grant connect on database {app.name} to statewatch_ledger")


def lose_next_reply(store, of):
    """The statement takes effect, and its caller is told that the connection failed."""
    link = store.store._writer
    real = link.rows

    async def rows(query, params=None):
        answer = await real(query, params)
        if of not in query:
            return answer
        del link.rows
        raise Unavailable("The connection was lost.") from ConnectionError()

    link.rows = rows


def test_the_runs_of_a_dead_sidecar_go_to_exactly_one_other(app, start):
    dead, heirs = start(app), [start(app) for _ in range(3)]
    dead.note_policies(parse_policies([POLICY]))
    runs = [new_run(policies=["support"]) for _ in range(10)]
    for run in runs:
        dead.open_run(run)
    runs.append(new_run(origin="call", policies=["support"]))
    for run in runs:
        dead.commit(run, decide(run))
    done = new_run(per_run=True)
    dead.open_run(done)
    assert heirs[0].load_run(runs[-1].id)
    assert heirs[0].claim_orphans() == []
    dead.commit(end(done), decide(done), ended=True)
    dead.crash()
    app.sql(f"{EXPIRE} where id = %s", [dead.store._lease.id])

    with ThreadPoolExecutor() as pool:
        shares = list(pool.map(lambda heir: heir.claim_orphans(), heirs))
    claimed = [orphan for share in shares for orphan in share]
    assert sorted(run.id for run, _ in claimed) == sorted(run.id for run in runs)
    assert {(len(run.changes), *texts) for run, texts in claimed} == {(1, POLICY)}
    assert not has_key(app, dead)
    for heir, share in zip(heirs, shares, strict=True):
        for run, _ in share:
            heir.note_end(end(run, ending="abandoned"))
        heir.flush()
    assert kinds(app).count("end") == 12
    assert app.sql("table statewatch.open_runs") == []


def test_runs_left_at_close_can_be_claimed_at_once(app, start):
    leaving, staying = start(app), start(app)
    leaving.open_run(new_run("left"))
    leaving.close()
    assert not has_key(app, leaving)
    assert [run.id for run, _ in staying.claim_orphans()] == ["left"]
    assert staying.claim_orphans() == []


@pytest.mark.parametrize("heir_has_ended_it", [False, True])
def test_a_run_that_was_taken_over_is_not_ended_twice(app, start, heir_has_ended_it):
    slow, heir = start(app), start(app)
    run = new_run()
    slow.open_run(run)

    def claim():
        app.sql(f"{EXPIRE} where id = %s", [slow.store._lease.id])
        return heir.claim_orphans()

    [(orphan, _)] = eventually(claim)
    if heir_has_ended_it:
        heir.note_end(end(orphan, ending="abandoned"))
        heir.load_run(run.id)
    slow.note_end(end(run))
    slow.flush()
    if not heir_has_ended_it:
        heir.note_end(end(orphan, ending="abandoned"))
    assert heir.load_run(run.id).ending == "abandoned"
    assert kinds(app).count("end") == 1
    eventually(lambda: slow.leases_lost == 1 and has_key(app, slow))
    assert slow.load_run(slow.record(new_run()).id).ending == "completed"


def test_a_removed_key_or_lease_comes_back(app, start):
    store = start(app, **QUICK)
    store.open_run(new_run("held"))
    app.sql("delete from statewatch.gate_keys")
    app.sql(EXPIRE)
    assert store.claim_orphans() == []
    eventually(lambda: has_key(app, store))
    assert store.leases_lost == 0
    app.sql("delete from statewatch.sidecars")
    store.open_run(new_run())
    assert store.leases_lost == 1
    assert [run.id for run, _ in store.claim_orphans()] == ["held"]


def test_entries_wait_while_the_login_is_gone(app, start):
    store, run = start(app, **QUICK), new_run()
    store.open_run(run)
    with login_taken_away(app):
        store.note_call(run, new_call(run))
        store.note_end(end(run))
        for refused in (store.flush, lambda: store.open_run(new_run())):
            with pytest.raises(Unavailable):
                refused()
        assert not store.store.healthy
    eventually(lambda: store.store.healthy)
    assert (kinds(app), store.leases_lost) == (["open", "call", "end"], 0)


def test_past_the_bound_entries_are_dropped_and_counted(app, store, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BYTES", 10_000)
    run = new_run()
    store.open_run(run)
    with login_taken_away(app):
        for _ in range(10):
            store.note_call(run, new_call(run, arguments={"text": "x" * 4000}))
        store.note_end(end(run))
    eventually(lambda: flushes(store) and "gap" in kinds(app))
    assert kinds(app) == ["open", "call", "call", "call", "end", "gap"]
    with reading.connect(app.ledger_url) as connection:
        assert "7 entries that they dropped" in verify_ledger(connection).notes[0]


def test_lost_replies_neither_double_nor_strand_anything(app, start):
    store = start(app, **QUICK)
    lose_next_reply(store, of="open_run(")
    with pytest.raises(Unavailable):
        store.open_run(new_run("doubtful"))
    eventually(lambda: app.sql("select 1 from statewatch.open_runs where sidecar is null"))
    lose_next_reply(store, of="with claimed as")
    with pytest.raises(Unavailable):
        store.claim_orphans()
    [(run, _)] = store.claim_orphans()
    lose_next_reply(store, of="write_batch")
    store.note_call(run, new_call(run))
    store.note_end(end(run, ending="abandoned"))
    eventually(lambda: flushes(store))
    assert kinds(app) == ["open", "call", "end"]


@pytest.mark.long
def test_a_ledger_that_hangs_is_given_up_on_and_written_to_once(app, start, monkeypatch):
    monkeypatch.setattr(outbox, "_FLUSH_SECONDS", 0.2)
    store = start(app)
    store.store._writer._seconds = 0.5
    with psycopg.connect(app.owner_url) as blocker:
        blocker.execute("lock table statewatch.inbox in share mode")
        store.note_mode("observe")
        with pytest.raises(Unavailable):
            store.flush()
        eventually(lambda: not store.store.healthy)
        store.store._writer._seconds = 10
    eventually(lambda: flushes(store))
    assert kinds(app) == ["mode"]


def test_it_outlives_a_crash_of_postgresql():
    with Cluster() as cluster:
        app = Application(cluster)
        store = Recorder(app)
        store.start()
        store.record(new_run())
        cluster.stop(signal.SIGQUIT)
        store.note_mode("observe")
        assert not flushes(store)
        cluster.start()
        eventually(lambda: flushes(store))
        store.record(new_run())
        store.stop()
        assert (len(kinds(app)), store.leases_lost) == (9, 0)


def test_many_sidecars_seal_one_chain_by_themselves(app, start):
    stores = [start(app) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda store: store.record(new_run()), stores * 10))
    eventually(lambda: app.sql("select seq from statewatch.chain") == [(120,)])
    assert len(kinds(app)) == 120


@pytest.mark.parametrize(
    "rewrite",
    [
        "update statewatch.entries set hash = sha256(hash)",
        "update statewatch.chain set lineage = sha256(lineage)",  # as behind a feigned erasure
    ],
)
def test_checkpoints_are_logged_and_stop_after_a_rewrite(app, start, tmp_path, logged, rewrite):
    write_key_pair(tmp_path / "key")
    store = start(app, signing_key=tmp_path / "key")
    store.note_mode("observe")
    [line] = eventually(lambda: [line for line in logged if line["event"] == "checkpoint"])
    assert line["signed"]
    eventually(lambda: kinds(app) == ["mode", "checkpoint"])
    as_superuser(app, rewrite)
    store.note_mode("enforce")
    store.close()
    assert any("was altered" in line["event"] for line in logged)
    assert app.sql("select count(*) from statewatch.entries where kind = 'checkpoint'") == [(1,)]
