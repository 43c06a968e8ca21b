"""`init` and `init --remove` on a database that is in use."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from statewatch.database import install, schema
from tests.database.support import EVENTS, TICKETS, direct_write
from tests.support.application import PASSWORD
from tests.support.sidecar import eventually

TABLES = "".join(
    f"create table t{n} (id int primary key, n int); insert into t{n} select generate_series(0, 3);"
    for n in range(92)
)
TRIGGERS = "select count(*) from pg_trigger where tgname ~ '^statewatch_' and tgparentid = 0"


@contextmanager
def traffic(url, transaction):
    """Four clients at work. PostgreSQL fails any that waits a second for a lock."""
    stop = threading.Event()

    def client(number):
        chance, commits = random.Random(number), 0
        with psycopg.connect(url, options="-c lock_timeout=1s") as connection:
            while not stop.wait(0.002):
                transaction(connection, number, chance)
                connection.commit()
                commits += 1
        return commits

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, number) for number in range(4)]
        try:
            yield
        finally:
            stop.set()
    assert all(client.result() for client in clients)


def two_updates(connection, number, chance):
    for table in chance.sample([0, 1, 45, 90, 91], 2):
        connection.execute(f"update t{table} set n = 1 where id = {number}; select pg_sleep(0.005)")


def test_the_application_neither_fails_nor_waits(make_app, init):
    app = make_app(TABLES, install=False)
    with traffic(app.owner_url, two_updates):
        done = init(app)
        assert app.sql(TRIGGERS) == [(92,)]
        assert "[92/92] public.t" in done.err
        with psycopg.connect(app.owner_url) as report, ThreadPoolExecutor() as pool:
            report.execute("select from t1, t45")
            removal = pool.submit(init, app, "--remove")
            eventually(lambda: app.sql(TRIGGERS) == [(2,)])
            report.commit()
        assert "Capture is off" in removal.result().out
    assert app.sql(TRIGGERS) == [(0,)]


def test_it_gives_up_on_a_busy_table_and_goes_on_later(make_app, init, doctor):
    app = make_app(TICKETS + EVENTS, install=False)
    with psycopg.connect(app.owner_url) as batch:
        batch.execute("insert into events_us values ('', 'us', 1)")
        done = init(app, "--wait", 0, STATEWATCH_ROLE_PASSWORD=None)
        assert done.code == 2
        assert f"(process {batch.info.backend_pid}) has kept public.events busy" in done.err
    agent = app.cluster.url(app.name, app.role, re.search(r"once\): (\S+)", done.out)[1])
    assert app.sql(TRIGGERS) == [(1,)]
    assert direct_write(agent, "insert into events values (2, 'us')") == "denied"
    assert "public.events_us has no capture" in doctor(app, url=agent).out
    assert "[1/1] public.events" in init(app).err
    assert direct_write(agent, "insert into events values (2, 'us')") == "guarded"


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.long
def test_it_can_be_stopped_after_any_stage(make_app, init, doctor, stages):
    app, done = make_app(TICKETS + EVENTS, install=False), []

    def interrupt(event):
        done.append(event)
        if len(done) == stages:
            raise KeyboardInterrupt

    wanted = install.Installation(app.role, (), PASSWORD, PASSWORD)
    with pytest.raises(KeyboardInterrupt), install.session(app.owner_url) as connection:
        install.apply(connection, install.plan_install(connection, wanted), listener=interrupt)
    assert direct_write(app.agent_url, "insert into tickets values (1)") == "denied"
    assert doctor(app).code == 1
    assert init(app).code == doctor(app).code == 0


@pytest.mark.long
def test_an_upgrade_holds_up_no_commit(make_app, init, doctor):
    app = make_app(TICKETS, install=False)
    released = [name for name in schema.migrations() if int(name.partition("/")[2][:3]) < 5]
    make_app()  # so that the ledger's login exists
    setup = [part for name in released for part in schema.migration(name, "owner")]
    with psycopg.connect(app.owner_url) as connection:
        connection.execute("\n".join([*schema.creation("owner"), *setup]).encode())

    def commit_an_entry(connection, *_):
        connection.execute("select statewatch.append_evidence('entry')")

    with (
        traffic(app.owner_url, commit_an_entry),
        psycopg.connect(app.owner_url) as backup,
        ThreadPoolExecutor() as pool,
    ):
        backup.execute("lock table statewatch.inbox in access share mode")
        assert "has kept ledger/005_ordering.sql busy" in init(app, "--wait", 1.2).err
        upgrade = pool.submit(init, app)
        backup.commit()
        assert upgrade.result().code == 0
    assert doctor(app).code == 0


def test_an_owner_that_gave_up_its_own_right_to_change_a_table(make_app):
    app = make_app(TICKETS + "revoke update, delete, truncate on tickets from owner")
    assert app.sql(TRIGGERS) == [(1,)]
