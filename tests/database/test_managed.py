"""Owners with just the rights that managed services give, by those services' documentation."""

import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from psycopg.conninfo import make_conninfo

from statewatch.gate import wire
from tests.database.support import EVENTS, SERVICES, TICKETS, direct_write, run_sql
from tests.support.application import PASSWORD
from tests.support.sidecar import eventually

pytestmark = pytest.mark.by_version

WRITE = "insert into tickets (status) values ('open')"
ROW_SECURITY = """
alter table tickets enable row level security;
create policy unsolved on tickets using (status <> 'solved');
"""


@pytest.mark.parametrize(
    "service", [pytest.param(name, marks=[pytest.mark.long] * (name != "rds")) for name in SERVICES]
)
def test_a_run_is_judged_and_sealed(make_app, init, doctor, serve, service):
    make_app()  # another owner has made the ledger's login, so this one has no say over it
    app = make_app(install=False)
    names = {"admin": f"{app.name}_admin", "group": f"{app.name}_group", "database": app.name}
    admin = f"create role {{admin}} login createdb createrole password '{PASSWORD}';"
    run_sql(
        app.superuser_url,
        f"{admin} {SERVICES[service]} grant {{group}} to {{admin}}".format(**names),
    )
    app.owner_url = app.cluster.url(app.name, names["admin"], PASSWORD)
    app.sql(TICKETS + EVENTS + ROW_SECURITY)
    done = init(app)
    assert "[3/3]" in done.err
    assert (done.code, "Warning" in done.err) == (0, False), done.err
    assert doctor(app).code == 0
    sidecar = serve(app)
    run = sidecar.open(expect=[])
    with sidecar.connect(run) as connection:
        connection.execute(WRITE)
    assert sidecar.finish(run)["verdict"] == "fail"
    eventually(lambda: app.sql("select statewatch.has_ended(%s)", [run]) == [(True,)])
    assert init(app, "--remove").code == 0
    assert direct_write(app.agent_url, WRITE) == "committed"


def test_a_member_of_a_services_admin_role_is_refused(make_app, doctor):
    app = make_app(TICKETS)
    run_sql(app.superuser_url, f"create role rds_superuser role {app.role}")
    found = doctor(app)
    run_sql(app.superuser_url, "drop role rds_superuser")
    assert f"REVOKE rds_superuser FROM {app.role}" in found.out


@contextmanager
def refusing_hashes(port):
    """A relay to PostgreSQL that answers a hashed password as Neon does. Yields its port."""
    refusal = "do $$ begin raise 'Neon only supports being given plaintext passwords'; end $$"

    def carry(source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                if data[:1] == b"Q" and b"password 'SCRAM-SHA-256$" in data:
                    while len(data) <= int.from_bytes(data[1:5]):
                        data += source.recv(1 << 20)
                    data = wire.query(refusal.encode())
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in (client, server), (server, client):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_a_server_that_takes_no_hashed_password(make_app, init):
    app = make_app(TICKETS, install=False)
    with refusing_hashes(app.cluster.port) as port:
        url = make_conninfo(app.owner_url, port=port)
        with pytest.raises(Exception, match="plaintext"):
            run_sql(url, "create role refused password 'SCRAM-SHA-256$4096:'")
        done = init(app, url=url)
    assert (done.code, PASSWORD in done.out + done.err) == (0, False)
    assert direct_write(app.agent_url, WRITE) == "guarded"


def test_a_script_for_neon_holds_the_password_and_says_so(make_app, init):
    app = make_app(TICKETS, install=False)
    run_sql(app.superuser_url, "create role neon_superuser")
    printed = init(app, "--print-sql")
    run_sql(app.superuser_url, "drop role neon_superuser")
    assert f"password '{PASSWORD}'" in printed.out
    assert "the script holds passwords" in printed.err
