"""`doctor --capture wal` names what is wrong, and what it advises puts that right."""

import json
import re
import shlex

import pytest

from statewatch.database.cluster import Cluster
from tests.database.support import EVENTS, TICKETS, run_sql
from tests.support.sidecar import eventually, statewatch
from tests.wal.support import WatchedApplication, init

pytestmark = pytest.mark.by_version


def doctor(app, *flags):
    """Its problems and its warnings, as two texts."""
    urls = ("--database", app.watcher_url, "--ledger", app.ledger_url)
    done = statewatch("doctor", "--capture", "wal", *urls, "--json", *flags)
    checks = json.loads(done.stdout)["checks"]
    problems, warnings = (
        "\n".join(text for check in checks for text in check.get(kind, ()))
        for kind in ("problems", "warnings")
    )
    assert done.returncode == bool(problems)
    return problems, warnings


def follow(app, advice):
    for flags in set(re.findall(r"statewatch init .*? --capture wal(.*)", advice)):
        init(app, *shlex.split(flags))
    for statement in re.findall(r"(?:ALTER|GRANT) .*?;", advice):
        run_sql(app.superuser_url, statement)


def test_each_kind_of_drift_is_named_with_a_fix_that_works(make_app):
    app = make_app(f"{TICKETS} {EVENTS} create table notes (n int); create table few (n int)")
    assert doctor(app) == ("", "")
    drifts = {
        "create table later (n int)": "public.later are not published",
        "create table events_cn partition of events for values in ('cn')": "public.events_cn come",
        "create unlogged table scratch (n int)": "public.scratch are not in the WAL",
        "alter table notes replica identity default": "deletes of public.notes fail",
        "alter publication statewatch drop table few;"
        "alter publication statewatch add table few where (n > 0)": "columns of public.few",
        "alter publication statewatch set (publish = 'insert, update')": "does not send every",
        f"revoke select on tickets from {app.role}": "may not read public.later",
    }
    app.sql(";".join(drifts))
    by_the_dba = {
        f"alter role {app.role} noreplication": "may not read the WAL",
        f"alter role {app.role} connection limit 4": "CONNECTION LIMIT of 4",
        "revoke all on function pg_current_wal_flush_lsn from public": "how far the WAL has got",
    }
    run_sql(app.superuser_url, ";".join(by_the_dba))
    problems, _ = doctor(app)
    assert [words for words in (drifts | by_the_dba).values() if words not in problems] == []
    follow(app, problems)
    assert doctor(app) == ("", "")


@pytest.mark.long
def test_what_may_be_meant_is_a_warning(make_app, tmp_path):
    schema = f"""{TICKETS}
        alter table tickets enable row level security;
        create table log (day int) partition by list (day)
    """
    app = make_app(schema, kept_identities=["tickets"])
    app.sql(f"grant insert on tickets to {app.role}")
    (tmp_path / "wide.yaml").write_text("{name: wide, expect: [{table: tickets, op: insert}]}")
    problems, warnings = doctor(app, "--policies", tmp_path)
    assert not problems
    assert "anybody's change can meet or break it" in warnings
    for words in ("BYPASSRLS", "can write to", "earlier values", "new partition of public.log"):
        assert words in warnings


@pytest.mark.long
def test_a_missing_ledger_and_a_policy_that_needs_the_gate(make_app, tmp_path):
    app = make_app(TICKETS, install=False)
    app.install()
    make_app().install_ledger()  # so that the ledger's role exists
    (tmp_path / "held.yaml").write_text("{name: held, mode: enforce, commit: per_run}")
    problems, _ = doctor(app, "--policies", tmp_path)
    assert "init --ledger-only" in problems and "per_run" in problems


@pytest.mark.long
def test_a_ledger_that_lacks_a_migration(make_app):
    app = make_app(TICKETS)
    app.ledger_database.sql("delete from statewatch.migrations where name like 'ledger/046%'")
    assert "An older statewatch set up the ledger" in doctor(app)[0]
    urls = ("--database", app.watcher_url, "--ledger", app.ledger_url)
    ports = ("--http-listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
    done = statewatch("serve", "--capture", "wal", *urls, *ports, timeout=60)
    assert (done.returncode, "init --ledger-only" in done.stderr) == (2, True)


@pytest.mark.long
def test_a_server_that_cannot_send_its_wal():
    with Cluster({"max_replication_slots": "0", "max_wal_senders": "0"}) as cluster:
        app = WatchedApplication(cluster, TICKETS)
        problems, _ = doctor(app)
        for words in ("wal_level is replica", "max_replication_slots", "max_wal_senders"):
            assert words in problems and words in init(app).stderr
        assert app.sql("update tickets set status = 'open' returning id") == []


@pytest.mark.long
def test_pg_hba_that_has_just_a_line_for_physical_replication():
    with Cluster({"wal_level": "logical"}) as cluster:
        app = WatchedApplication(cluster, TICKETS)
        lines = [
            f"host replication {app.role} 127.0.0.1/32 scram-sha-256",
            "host all postgres,owner,statewatch_ledger 127.0.0.1/32 scram-sha-256",
        ]
        cluster.write_file("data/pg_hba.conf", "\n".join(lines).encode())
        run_sql(app.superuser_url, "select pg_reload_conf()")
        assert "a line for the database itself" in eventually(lambda: doctor(app)[0])
