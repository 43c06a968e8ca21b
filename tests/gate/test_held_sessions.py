"""A tool that is right on a direct connection stays right in a held run, or gets a clear error."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import pytest
from psycopg import IsolationLevel, errors

from statewatch.gate.effects import effects_of
from tests.gate.shop import SCHEMA, Shop
from tests.gate.test_held_runs import balance, call

FUNCTIONS = """
create table documents (id serial primary key, tenant text, body text);
insert into documents (tenant) values ('a'), ('b');
alter table documents enable row level security;
create policy own on documents using (tenant = current_setting('app.tenant', true));
create function log_in(tenant text) returns text return set_config('app.tenant', tenant, false);
create function act_as(name text) returns void language plpgsql
    as $$ begin perform set_config('app.actor', name, true); end $$;
create function set_mood(briefly boolean) returns text return set_config('app.mood', 'x', briefly);
create function locked_balance(account int) returns numeric language sql
    as 'select balance from accounts where id = account for update';
create function claim(job int) returns boolean return pg_try_advisory_lock(job);
create function queue_for(job int) returns void language sql as 'select pg_advisory_xact_lock(job)';
create function file_one() returns void language sql
    as $$ insert into documents (tenant) values ('a') $$;
create function conflicts() returns text language plpgsql
    as $$ begin return current_setting('plpgsql.variable_conflict'); end $$;
create function tally() returns bigint language plpgsql as $$ begin
    create temp table if not exists marks (n int) on commit drop;
    insert into marks values (1);
    return (select count(*) from marks);
end $$;
"""
POLICY = "{name: all, workflows: [held], mode: enforce, commit: per_run, allow: [{table: '*'}]}"


@pytest.fixture(scope="module")
def module_shop(make_module_app, serve_module):
    app = make_module_app(SCHEMA + FUNCTIONS)
    return Shop(app, serve_module(app, POLICY, limits={"held_wait_seconds": 3}))


@pytest.fixture
def run(shop):
    run = shop.sidecar.open("held")
    yield run
    shop.sidecar.finish(run)


def commits(shop, run):
    judged = shop.sidecar.finish(run)
    return (judged["verdict"], judged["committed"], judged["errors"]) == ("pass", True, [])


def one(connection, query):
    return connection.execute(query).fetchone()[0]


def refused(why):
    return pytest.raises(errors.FeatureNotSupported, match=why)


@pytest.mark.parametrize(
    "statements",
    [
        ["begin isolation level serializable"],
        ["start transaction read only, isolation level repeatable read"],
        ["begin", "set transaction isolation level serializable"],
        ["begin isolation level serializable; select 1; commit"],
        ["set default_transaction_isolation = 'repeatable read'", "select set_balance(1, 1)"],
        ["set session characteristics as transaction isolation level serializable", "table frozen"],
    ],
)
def test_a_stricter_isolation_level_is_refused_and_the_run_goes_on(shop, run, statements):
    with shop.connect(run) as connection:
        with refused("READ COMMITTED transaction, and cannot give"):
            for statement in statements:
                connection.execute(statement)
        connection.execute("rollback")
        connection.execute("begin isolation level read committed; select set_balance(1, 5); commit")
    assert commits(shop, run) and shop.balance() == 5


def test_a_serializable_transaction_begun_before_the_call_is_refused_in_it(shop, run):
    with shop.connect(autocommit=False) as connection:
        connection.isolation_level = IsolationLevel.SERIALIZABLE
        assert balance(connection) == 100
        with refused("SERIALIZABLE"):
            call(shop.sidecar, run, lambda: connection.execute("select set_balance(1, 90)"))
    assert commits(shop, run) and shop.balance() == 100


@pytest.mark.parametrize(
    "read", ["select balance from accounts where id = 1 for update", "select locked_balance(1)"]
)
def test_a_row_lock_excludes_although_the_run_has_it_already(shop, run, read):
    def withdraw(_):
        with shop.connect(run, autocommit=False) as connection:
            found = one(connection, read)
            time.sleep(0.8)  # longer than a reader may keep the others waiting
            connection.execute("select set_balance(1, %s)", [found - 10])

    with shop.connect(run) as earlier:
        earlier.execute(read)
    with ThreadPoolExecutor() as pool:
        list(pool.map(withdraw, range(2)))
    assert commits(shop, run) and shop.balance() == 80


def test_what_a_function_sets_lasts_as_long_as_it_would(shop, run):
    with shop.connect(run) as first, shop.connect(run) as second:
        first.execute("select log_in('a')")
        assert second.execute("update documents set body = 'x'").rowcount == 0
        assert first.execute("update documents set body = 'x'").rowcount == 1
        with second.transaction():
            second.execute("select act_as('ann')")
            first.execute("select set_balance(2, 2)")  # the second gives way, and comes back
            assert one(second, "select current_setting('app.actor')") == "ann"
        assert not one(second, "select current_setting('app.actor', true)")
        with refused("a function has set app.mood"):
            second.execute("select set_mood(true), set_balance(3, 3)")
        assert commits(shop, run) and shop.balance(3) == 100
        assert one(first, "select current_setting('app.tenant')") == "a"


@pytest.mark.parametrize("autocommit", [True, False])
def test_what_a_function_set_before_the_call_follows_it_into_the_run(shop, run, autocommit):
    with shop.connect(autocommit=autocommit) as connection:
        connection.execute("select log_in('b')")
        seen = call(shop.sidecar, run, lambda: one(connection, "select tenant from documents"))
        assert seen == "b"


@pytest.mark.parametrize("autocommit", [True, False])
def test_an_advisory_lock_excludes_the_runs_other_clients(shop, run, autocommit):
    take = "select pg_try_advisory_lock(7)"
    with shop.connect(run, autocommit) as first, shop.connect(run, autocommit) as second:
        assert (one(first, take), one(second, take)) == (True, False)
        first.execute("select set_balance(1, 1)")
        first.commit()
        assert one(first, "select pg_advisory_unlock(7)") and one(second, take)
        assert balance(second) == 1
    assert commits(shop, run)


def test_a_sessions_advisory_lock_does_not_keep_its_transaction_out_of_the_run(shop, run):
    with shop.connect(run) as connection:
        connection.execute("select set_balance(1, 1)")
        with connection.transaction():
            connection.execute("select pg_advisory_lock(7)")
            assert balance(connection) == 1
            connection.execute("select set_balance(1, 2)")
    assert commits(shop, run) and shop.balance() == 2


def test_asyncpgs_pool_resets_its_connections(shop, run):
    async def withdraw(pool):
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute("select pg_advisory_xact_lock(1)")
            await connection.execute("update accounts set balance = balance - 1 where id = $1", 1)

    async def work():
        settings = {"server_settings": {"statewatch.run": run}, "min_size": 2, "max_size": 2}
        async with asyncpg.create_pool(shop.sidecar.gate_url, **settings) as pool:
            await asyncio.gather(*[withdraw(pool) for _ in range(4)])
            await pool.execute("select pg_advisory_lock(7)")
            assert shop.app.sql("select pg_try_advisory_lock(7)") == [(True,)]

    asyncio.run(work())
    assert commits(shop, run) and shop.balance() == 96


def test_a_transaction_that_cannot_join_the_run_reads_no_old_rows(shop, run):
    with shop.connect(run) as earlier, shop.connect(autocommit=False) as pooled:
        earlier.execute("select set_balance(1, 1)")
        pooled.execute("select pg_advisory_xact_lock(3)")
        with refused("cannot see what the run has written"):
            call(shop.sidecar, run, lambda: balance(pooled))
        pooled.rollback()
        assert call(shop.sidecar, run, lambda: balance(pooled)) == 1


def test_a_cursor_is_not_opened_beside_the_run(shop, run):
    async def work(writer):
        settings = {"statewatch.run": run}
        reader = await asyncpg.connect(shop.sidecar.gate_url, server_settings=settings)
        asyncio.get_running_loop().call_later(0.2, writer.commit)
        async with reader.transaction():
            assert len([row async for row in reader.cursor("table frozen")]) == 1
            await reader.execute("select set_balance(2, 2)")
        await reader.close()

    with shop.connect(run, autocommit=False) as writer:
        writer.execute("select set_balance(1, 1)")
        asyncio.run(work(writer))
    assert commits(shop, run) and (shop.balance(1), shop.balance(2)) == (1, 2)


@pytest.mark.parametrize(
    ("setting", "arguments"),
    [
        ("select set_config('app.tenant', format('%s', 'a'), LOCAL)", None),
        ("select set_config('app.tenant', note, LOCAL) from accounts where id = 1", None),
        ("select set_config(key, value, LOCAL) from json_each_text(%s)", ['{"app.tenant": "a"}']),
    ],
)
def test_what_a_query_sets_lasts_as_long_as_it_would(shop, run, setting, arguments):
    with shop.connect(run) as first, shop.connect(run) as second:
        first.execute("update accounts set note = 'a'")
        with first.transaction():
            first.execute(setting.replace("LOCAL", "true"), arguments)
            second.execute("select set_balance(2, 2)")  # the first gives way, and comes back
            assert one(first, "select count(*) from documents") > 0
        assert one(first, "select count(*) from documents") == 0
        first.execute(setting.replace("LOCAL", "false"), arguments)
        assert one(first, "select count(*) from documents") > 0


def test_a_function_may_read_a_setting_that_no_session_can_change(shop, run):
    with shop.connect() as connection:
        assert one(connection, "select conflicts()") == "error"
        call(shop.sidecar, run, lambda: connection.execute("select set_balance(1, 1)"))
    assert commits(shop, run) and shop.balance() == 1


def test_the_run_outlives_a_client_whose_own_connection_times_out(shop, run):
    with shop.connect(run) as other:
        other.execute("select set_balance(1, 1)")
        with pytest.raises(psycopg.OperationalError), shop.connect(run) as connection:
            connection.execute("set idle_session_timeout = 200")
            connection.execute("begin")
            connection.execute("select pg_sleep(0.5)")
        assert balance(other) == 1
    assert commits(shop, run)


def test_a_pipeline_that_ends_in_vacuum_is_answered(shop, run):
    in_a_block = pytest.raises(errors.ActiveSqlTransaction)
    with shop.connect(run) as connection, in_a_block, connection.pipeline():
        for statement in ("set work_mem = '5MB'", "select pg_advisory_lock(1)", "vacuum frozen"):
            connection.execute(statement)
    assert commits(shop, run)


def test_an_advisory_lock_that_cannot_exclude_is_refused(shop, run):
    with shop.connect(run) as connection, shop.connect() as outsider:
        with refused("a function has taken an advisory lock"):
            connection.execute("select claim(8), set_balance(1, 1)")
        with refused("would exclude none"), connection.transaction():
            connection.execute("select set_balance(1, 2)")
            connection.execute("select pg_advisory_lock(8)")
        assert one(outsider, "select pg_try_advisory_lock(8)")
        connection.execute("select pg_advisory_xact_lock(9), set_balance(2, 2)")
    assert commits(shop, run) and (shop.balance(1), shop.balance(2)) == (100, 2)


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_read_does_not_wait_for_an_open_write_if_it_can_be_answered(shop, run, autocommit):
    with shop.connect(run, autocommit=False) as writer, shop.connect(run, autocommit) as reader:
        writer.execute("update accounts set balance = 1 where id = 1")
        assert balance(reader) == 100
        writer.commit()
        assert balance(reader) == 1
        reader.commit()
        writer.execute("update accounts set balance = 2 where id = 1")
        assert one(reader, "select count(*) from frozen") == 1
        writer.commit()
        assert balance(reader) == 2
    assert commits(shop, run)


def test_a_refused_large_object_undoes_only_itself(shop, run):
    with shop.connect(run) as connection:
        connection.execute("select set_balance(1, 1)")
        for _ in range(2):
            with pytest.raises(errors.CheckViolation, match="pg_largeobject"):
                connection.execute("select lo_from_bytea(0, 'data')")
            connection.execute("update accounts set balance = balance + 1 where id = 1")
    assert commits(shop, run) and shop.balance() == 3


def test_temporary_tables_end_with_their_transaction(shop, run):
    with shop.connect(run) as connection:
        assert [one(connection, "select tally()") for _ in range(2)] == [1, 1]
        connection.execute("create temp table staged (n int) on commit delete rows")
        connection.execute("insert into staged values (1)")
        assert one(connection, "select count(*) from staged") == 0
    assert commits(shop, run)


@pytest.mark.parametrize(
    "theirs", ["insert into documents values (default, 'a')", "select file_one()"]
)
def test_lastval_is_never_another_clients(shop, run, theirs):
    insert = "select log_in('a'); insert into documents (tenant) values ('a')"
    with shop.connect(run) as first, shop.connect(run) as second:
        first.execute(insert)
        mine = one(first, "select lastval()")
        second.execute(f"select log_in('a'); {theirs}")
        with refused("Use RETURNING"):
            first.execute("select lastval()")
        second.execute(insert)
        assert one(second, "select lastval()") == mine + 2
    shop.sidecar.finish(run, "error")


@pytest.mark.parametrize(
    ("source", "lasts"),
    [
        ("perform set_config('a.b', coalesce(x, f(1, 2)), false)", True),
        ("begin SET a.b = 1; end", True),
        ("execute format('set local a.b = %L', x)", False),
        ("SELECT set_config('a.b'::text, x, true) AS set_config", False),
        ("perform set_config('a.' || name, x, true)", False),
        ("perform set_config('a.b', x, briefly)", None),
    ],
)
def test_how_long_a_functions_setting_lasts(source, lasts):
    effects = effects_of(source)
    assert "a.b" in effects.changeable(["a.b"]) and effects.lasts("a.b") is lasts


def test_an_update_sets_no_setting():
    assert not effects_of("begin update t\n set role = 1; end").changeable([])
