"""PgBouncer between the sidecar and PostgreSQL."""

import threading

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from tests.gate.shop import POLICY, SCHEMA, blocked
from tests.support.application import PASSWORD
from tests.support.pooler import pgbouncer
from tests.support.sidecar import statewatch

pytestmark = pytest.mark.programs

# The alias `mapped` takes any login for the gated role, as Supabase's pooler does `role.project`.
DATABASES = """
session = {server} pool_mode=session
transaction = {server} pool_mode=transaction
mapped = {server} pool_mode=session user={role} password={password}
owners = {server} user=owner password={password}
"""


@pytest.fixture(scope="module")
def app(make_module_app):
    """`app.pooled(alias, user)` is a URL through PgBouncer."""
    app = make_module_app(SCHEMA)
    logins = [app.role, f"{app.role}.project", "statewatch_ledger", "owner", "owner.project"]
    server = f"host=127.0.0.1 port={app.cluster.port} dbname={app.name}"
    databases = DATABASES.format(server=server, role=app.role, password=PASSWORD)

    def pooled(alias, user=app.role):
        return make_conninfo(app.agent_url, port=port, dbname=alias, user=user)

    app.pooled = pooled
    with pgbouncer(app.cluster, databases, logins) as port:
        yield app


def test_session_mode_works(app, serve):
    login = app.pooled("mapped", f"{app.role}.project")
    sidecar = serve(app, POLICY, database=login, ledger=app.pooled("session", "statewatch_ledger"))
    run = sidecar.open()
    options = f"-c statewatch.run={run} -c app.tenant=it's\\ ä --work-mem=5MB"
    with sidecar.connect(dbname="mapped", options=options, application_name="desk") as connection:
        mine = (
            "select pg_backend_pid(), current_setting('app.tenant'), current_setting('work_mem'), "
            "current_setting('application_name')"
        )
        expected = (connection.info.backend_pid, "it's ä", "5MB", "desk")
        assert connection.execute(mine).fetchone() == expected
        for number in range(20):
            connection.execute("insert into accounts values (%s, 1)", [number])
        with blocked():
            connection.execute("update accounts set balance = -1")
        threading.Timer(0.5, connection.cancel_safe).start()
        with pytest.raises(psycopg.errors.QueryCanceled):
            connection.execute("select pg_sleep(60)")
    assert len(sidecar.finish(run)["changes"]) == 20
    held = sidecar.open(rehearse=True)
    with sidecar.connect(held, dbname="mapped") as connection:
        connection.execute("delete from accounts")
    assert len(sidecar.finish(held)["changes"]) == 20
    assert app.sql("select count(*) from accounts") == [(20,)]


@pytest.mark.parametrize("flag", ["--database", "--ledger"])
def test_transaction_mode_is_refused(app, flag):
    urls = {"--database": app.agent_url, "--ledger": app.ledger_url}
    urls[flag] = app.pooled(
        "transaction", app.role if flag == "--database" else "statewatch_ledger"
    )
    flags = [f"{name}={url}" for name, url in urls.items()]
    doors = [f"--{door}-listen=127.0.0.1:0" for door in ("pg", "http", "metrics")]
    for done in statewatch("doctor", *flags), statewatch("serve", *flags, *doors, timeout=90):
        assert done.returncode != 0
        assert "a pooler in transaction mode" in done.stdout + done.stderr


def test_the_role_behind_a_login_is_what_is_checked(app):
    app.sql(f"grant truncate on accounts to {app.role}")
    login = app.pooled("mapped", f"{app.role}.project")
    done = statewatch("doctor", "--database", login, "--ledger", app.ledger_url)
    app.sql(f"revoke truncate on accounts from {app.role}")
    assert f"REVOKE TRUNCATE ON public.accounts FROM {app.role};" in done.stdout


def test_init_works_in_transaction_mode(app):
    app.sql("create table later (id int)")
    done = statewatch("init", "--database", app.pooled("transaction", "owner"), "--role", app.role)
    assert (done.returncode, done.stderr) == (0, "[1/1] public.later\n")


def test_init_takes_a_role_and_not_a_poolers_login(app):
    login = app.pooled("owners", "owner.project")
    for role, message in ("agent.project", "takes .project off"), ("owner", "Cannot gate owner"):
        assert message in statewatch("init", "--database", login, "--role", role).stderr
