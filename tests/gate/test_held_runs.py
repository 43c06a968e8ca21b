"""`commit: per_run` and rehearsals."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from tests.gate.shop import SCHEMA, blocked
from tests.gate.test_escapes import BAD, LATE_TRIGGER
from tests.support.sidecar import eventually

HALVED = [{"table": "accounts", "op": "update", "key": {"id": 1}, "values": {"balance": 50}}]


def held(shop, expect=HALVED, **more):
    return shop.sidecar.open(expect=expect, mode="enforce", commit="per_run", **more)


def call(sidecar, run, work):
    started = sidecar.post(f"/v1/runs/{run}/calls", tool="work", arguments={})
    try:
        return work()
    finally:
        sidecar.post(f"/v1/runs/{run}/calls/{started['id']}/finish", is_error=False)


def balance(connection, account=1):
    return connection.execute("select balance from accounts where id = %s", [account]).fetchone()[0]


@pytest.mark.parametrize(
    ("last", "ending", "rehearse", "verdict", "committed"),
    [
        (50, "completed", False, "pass", True),
        (50, "handoff", False, "pass", True),
        (50, "truncated", False, "pass", False),
        (50, "completed", True, "pass", False),
        (51, "completed", False, "fail", False),
    ],
)
def test_the_whole_run_commits_or_none_of_it(shop, last, ending, rehearse, verdict, committed):
    run = held(shop, rehearse=rehearse)
    with shop.connect(run) as one, shop.connect(run) as other:
        one.execute("select set_balance(2, 7)")  # a detour, undone below
        with blocked():
            other.execute("select set_balance(3, 7), set_balance(1, -1)")
        assert (balance(other, 2), balance(other, 3), shop.balance(2)) == (7, 100, 100)
        other.execute("select set_balance(2, 100), set_balance(1, %s)", [last])
        assert shop.sidecar.post(f"/v1/runs/{run}/check")["verdict"] == verdict
        judged = shop.sidecar.finish(run, ending)
        assert (judged["verdict"], judged["committed"]) == (verdict, committed)
        assert balance(one) == shop.balance() == (last if committed else 100)
    stored = [decision["committed"] for decision in shop.sidecar.get(run)["decisions"]]
    assert stored == [committed, False, committed]


def test_a_late_write_of_a_rehearsal_is_refused(shop):
    run = held(shop, rehearse=True)
    shop.sidecar.finish(run)
    with shop.connect(run) as connection, blocked("rehearsal .* has ended"):
        connection.execute("select set_balance(1, 50)")


def test_each_client_keeps_its_own_settings_and_statements(shop):
    run = held(shop, [])
    asked = "select current_setting('timezone'), current_setting('app.tenant', true), %s::int"
    with (
        shop.connect(run, prepare_threshold=0) as one,
        shop.connect(run, prepare_threshold=0) as two,
    ):
        one.execute("set timezone = 'Asia/Tokyo'")
        one.execute("select set_config('app.tenant', %s, false)", ["one"])
        two.execute("set timezone = 'UTC'; prepare mine as select 2", prepare=False)
        one.execute("prepare mine as select 1")
        with two.transaction():
            two.execute("set local app.tenant = 'briefly'")
            two.execute("set constraints all immediate")
        for _ in range(2):
            assert one.execute(asked, [1]).fetchone() == ("Asia/Tokyo", "one", 1)
            assert two.execute(asked, [2]).fetchone() == ("UTC", "", 2)
            assert [c.execute("execute mine").fetchone() for c in (one, two)] == [(1,), (2,)]
        with one.transaction():  # the key is deferred again
            one.execute("insert into transfers values (1, 77)")
            one.execute("delete from transfers")
        with pytest.raises(psycopg.errors.ForeignKeyViolation):
            one.execute("insert into transfers values (1, 77)")
        assert shop.sidecar.finish(run)["verdict"] == "pass"
        assert one.execute(asked, [1]).fetchone() == ("Asia/Tokyo", "one", 1)
        assert two.execute("execute mine").fetchone() == (2,)


def test_a_read_only_transaction_stays_read_only(shop):
    run = held(shop)
    with shop.connect(run, autocommit=False) as connection:
        connection.read_only = True
        assert balance(connection) == 100
        connection.commit()
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            connection.execute("select set_balance(1, 1)")
        connection.rollback()
        connection.read_only = None
        connection.execute("select set_balance(1, 50)")
        connection.commit()
        connection.read_only = True
        assert balance(connection) == 50
    assert shop.sidecar.finish(run)["committed"] is True


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("beginning", ["begin read only", "begin; set transaction read only"])
def test_a_chained_transaction_stays_read_only(shop, beginning, ending):
    run = held(shop, [])
    with shop.connect(run) as connection:
        connection.execute(beginning)
        for _ in range(2):
            assert balance(connection) == 100
            connection.execute(f"{ending} and chain")
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            connection.execute("update accounts set balance = 1 where id = 1")
        connection.execute("rollback")
    assert shop.sidecar.finish(run)["committed"] is True


def test_a_transaction_left_open_after_a_read_follows_the_calls(shop):
    sidecar, first, second = shop.sidecar, held(shop), held(shop, [])
    with shop.connect(autocommit=False) as connection:
        assert balance(connection) == 100
        call(sidecar, first, lambda: connection.execute("select set_balance(1, 50); commit"))
        assert call(sidecar, first, lambda: balance(connection)) == 50
        assert call(sidecar, second, lambda: balance(connection)) == 100
        assert [sidecar.finish(run)["errors"] for run in (second, first)] == [[], []]
        assert balance(connection) == 50


def test_what_is_uncommitted_when_a_client_leaves_or_the_run_ends_is_dropped(shop):
    run = held(shop)
    leaving, staying = shop.connect(run, autocommit=False), shop.connect(run, autocommit=False)
    leaving.execute("select set_balance(2, 1)")
    leaving.close()
    staying.execute("select set_balance(1, 50); commit")
    staying.execute("select set_balance(3, 1)")
    assert shop.sidecar.finish(run)["committed"] is True
    with pytest.raises(psycopg.Error, match="the run ended"):
        staying.commit()
    assert [shop.balance(account) for account in (1, 2, 3)] == [50, 100, 100]


def test_waiting_on_a_held_run_ends_with_55p03(make_app, serve):
    app = make_app(SCHEMA + "insert into accounts values (1, 100), (2, 100)")
    sidecar, other = (serve(app, limits={"held_wait_seconds": 0.5}) for _ in range(2))
    run = sidecar.open(rehearse=True)
    with sidecar.connect(run) as holder, sidecar.connect(run) as sibling:
        holder.execute("select set_balance(1, 1)")
        for gate in (sidecar, other):
            with gate.connect() as outsider:
                with pytest.raises(psycopg.errors.LockNotAvailable, match="held_wait_seconds"):
                    outsider.execute("select set_balance(1, 2)")
                outsider.execute("select set_balance(2, 2)")
        with holder.transaction():
            holder.execute("select set_balance(1, 3)")
            with pytest.raises(psycopg.errors.LockNotAvailable, match="held_wait_seconds"):
                balance(sibling)
        assert balance(sibling) == 3

    # An ordinary lock is waited for as ever.
    with psycopg.connect(app.owner_url) as owner, sidecar.connect() as patient:
        owner.execute("select set_balance(2, 9)")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(patient.execute, "select set_balance(2, 4)")
            long = "select from pg_locks where waitstart < clock_timestamp() - interval '1.5 s'"
            eventually(lambda: app.sql(long))
            owner.commit()
            assert waiting.result().fetchone() == (2,)


def test_a_client_cannot_undo_what_the_run_has_kept(shop):
    run = held(shop)
    shop.sidecar.post(f"/v1/runs/{run}/check")
    with shop.connect(run) as connection:
        connection.execute("select set_balance(1, 50)")
        for sql in ("rollback to statewatch_check", 'savepoint U&"st\\0061tewatch_x"'):
            with pytest.raises(psycopg.errors.ReservedName), connection.transaction():
                connection.execute(sql)
    assert (shop.sidecar.finish(run)["committed"], shop.balance()) == (True, 50)


@pytest.mark.parametrize("more", ["", "; insert into frozen select generate_series(100, 200)"])
def test_code_that_waits_for_the_runs_own_commit_saves_nothing(make_app, serve, more):
    app = make_app(SCHEMA + "insert into accounts values (1, 100)")
    sidecar = serve(app, limits={"run_records": 50})
    run = sidecar.open(expect=[], mode="enforce", commit="per_run")
    with sidecar.connect(run) as connection:
        connection.execute(LATE_TRIGGER.format(BAD + more))
        connection.execute("insert into bait values (2)")
    judged = sidecar.finish(run)
    assert (judged["verdict"], judged["committed"]) == ("error", False)
    assert app.sql("select balance from accounts") == [(100,)]


def test_a_transaction_that_has_only_read_gives_way(shop):
    run = held(shop)
    with (
        shop.connect(run, autocommit=False) as reader,
        shop.connect(run, autocommit=False) as writer,
    ):
        reader.execute("set transaction read only")
        reader.execute("select md5(note) from accounts")
        writer.execute("select set_balance(1, 50)")
        assert reader.info.transaction_status.name == "INTRANS"
        writer.commit()
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            reader.execute("select set_balance(2, 50)")
        writer.execute("select set_balance(1, 50)")
        reader.rollback()  # without waiting for the other
        writer.commit()
        assert shop.sidecar.finish(run)["committed"] is True
        assert balance(reader) == 50


def test_a_local_setting_ends_with_its_visit(shop):
    run = held(shop)
    with shop.connect(run) as connection:
        zone = connection.info.parameter_status("TimeZone")
        with connection.transaction():
            connection.execute("set local timezone = 'Asia/Tokyo'")
            assert connection.info.parameter_status("TimeZone") == "Asia/Tokyo"
            connection.execute("set local idle_in_transaction_session_timeout = '1s'")
            connection.execute("select set_balance(1, 50)")
        assert connection.info.parameter_status("TimeZone") == zone
        time.sleep(1.2)
    assert shop.sidecar.finish(run)["committed"] is True


TENANTS = """
create function tenant() returns text stable return current_setting('app.tenant', true);
create table documents (tenant text); insert into documents values ('a'), ('b');
alter table documents enable row level security;
create policy own on documents using (tenant = tenant());
"""


def test_row_security_follows_the_client_into_a_run(make_app, serve):
    sidecar = serve(make_app(TENANTS))
    run = sidecar.open(rehearse=True)
    with sidecar.connect() as connection:

        def visible():
            return connection.execute("select * from documents").fetchall()

        connection.execute("select set_config('app.tenant', 'a', false)")
        assert call(sidecar, run, visible) == [("a",)]
        call(
            sidecar, run, lambda: connection.execute("select set_config('app.tenant', 'b', false)")
        )
        assert call(sidecar, run, visible) == visible() == [("b",)]


def test_a_savepoint_that_the_lexer_misses_cannot_undo_a_kept_visit(shop):
    run = held(shop)
    with shop.connect(run) as connection, shop.connect() as spy, suppress(psycopg.Error):
        connection.execute("select 1")
        seen = "select query from pg_stat_activity where query like 'release statewatch_%'"
        name = spy.execute(seen).fetchone()[0].split()[1]
        for first, then in [
            ("savepoint mine", "select set_balance(1, 50)"),
            ("rollback to mine", ""),
        ]:
            hidden = f"select '\\''; {first}; savepoint {name}; --'"
            connection.execute(f"set local standard_conforming_strings = off; begin; {hidden}")
            connection.execute(f"{then}; commit")
    assert (shop.sidecar.finish(run)["committed"], shop.balance()) == (True, 50)


def test_a_setting_that_is_repeated_outside_a_rehearsal_writes_nothing(make_app, serve):
    empty = "create function empty(a int) returns int return set_balance(a, 0)"
    app = make_app(f"{SCHEMA} insert into accounts values (1, 100); {empty}")
    sidecar = serve(app)
    run = sidecar.open(rehearse=True)

    def work():
        [(pid,)] = connection.execute("select pg_backend_pid()")
        connection.execute("begin; select md5('')")
        elsewhere = f"from unnest(array[1]) a where pg_backend_pid() <> {pid}"
        connection.execute(f"select set_config('a.b', 'c', true), a.empty {elsewhere}")
        sibling.execute("select md5('')")
        with pytest.raises(psycopg.Error, match="wrote when it was repeated"):
            connection.execute("commit")

    with sidecar.connect() as connection, sidecar.connect() as sibling:
        call(sidecar, run, work)
    assert app.sql("select balance from accounts") == [(100,)]


@pytest.mark.by_version
@pytest.mark.parametrize("others", [0, 25])
@pytest.mark.parametrize("kind", ["", "temp"])
def test_each_visit_finds_constraints_as_they_were_declared(shop, kind, others):
    """With many that are initially immediate, the gate names the deferred ones instead."""
    eager = "unique deferrable initially immediate"
    more = "".join(f", n{number} int {eager}" for number in range(others))
    create = (
        f"create {kind} table modes (soon int {eager}, late int unique initially deferred{more})"
    )
    if not kind:
        shop.app.sql(create)
        shop.app.install()
        with shop.connect() as connection:  # which makes the sidecar read the catalog
            connection.execute("insert into modes values (0, 0)")
    run = held(shop, rehearse=True)
    with shop.connect(run) as connection:
        if kind:
            connection.execute(create)
        for _ in range(2):
            with connection.transaction():
                connection.execute("insert into modes values (1, 1), (2, 1)")
                connection.execute("delete from modes")
            connection.execute("begin")
            with pytest.raises(psycopg.errors.UniqueViolation):
                connection.execute("insert into modes values (1, 1), (1, 2)")
            connection.execute("rollback")
    shop.sidecar.finish(run)
    shop.app.sql("drop table if exists modes")
