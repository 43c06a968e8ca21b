"""The demo's story, on one database with every feature that the other tests try one by one."""

import re
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo

from statewatch.database.cluster import Cluster
from statewatch.demo import story
from statewatch.demo.stack import DemoDatabase, Stack
from tests.database.support import QUEUE, SERVICES, run_sql
from tests.support.application import PASSWORD
from tests.support.pooler import pgbouncer
from tests.support.sidecar import eventually, statewatch

LOGINS = ("admin", "desk_agent", "statewatch_ledger")
# What the service and a DBA have done before the owner comes.
PREPARED = f"""
create role admin login createdb createrole password '{PASSWORD}';
{SERVICES["rds"].format(admin="admin", group="service", database="desk")}
grant service to admin;
create schema extensions; grant usage on schema extensions to public;
create extension citext schema extensions; create extension moddatetime schema extensions;
alter database desk set search_path = public, extensions;
alter database desk set standard_conforming_strings = off;
{QUEUE}
create publication debezium for all tables;
create role desk_agent login password '{PASSWORD}';
alter role desk_agent set app.tenant = 'shop';
"""
GRANTS = "grant select, insert, update on all tables in schema public to desk_agent"
PASSWORDS = {"STATEWATCH_LEDGER_PASSWORD": PASSWORD}


class CrowdedStack(Stack):
    """Gives the demo that database, and asks `doctor` about each sidecar."""

    def __init__(self, cluster, folder, cleanup, *, pooled):
        super().__init__(cluster, folder, cleanup)
        self.cluster, self.cleanup, self.pooled = cluster, cleanup, pooled

    def create_database(self, name, schema_sql, capture):
        run_sql(self.cluster.url(), f"create database {name}")
        urls = [self.cluster.url(name, login, PASSWORD) for login in LOGINS]
        self.database = database = DemoDatabase(name, self.cluster.url(name), *urls)
        run_sql(database.superuser_url, PREPARED)
        features = Path(__file__).with_name("everything.sql").read_text()
        owner = make_conninfo(database.owner_url, options="-c standard_conforming_strings=on")
        run_sql(owner, f"{schema_sql}; {features}; {GRANTS}")
        init = ["init", "--database", database.owner_url, "--role", "desk_agent"]
        flags = ["--schema=public", "--schema=audit", "--exclude=net.*"]
        done = statewatch(*init, *flags, env=PASSWORDS)
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
        if not self.pooled:
            return database
        line = f"{name} = host=127.0.0.1 port={self.cluster.port} pool_mode=session"
        port = self.cleanup.enter_context(pgbouncer(self.cluster, line, LOGINS))
        return replace(
            database,
            agent_url=make_conninfo(database.agent_url, port=port),
            ledger_url=make_conninfo(database.ledger_url, port=port),
        )

    def serve(self, database, **config):
        [folder] = config["policies"]
        for path in folder.glob("*.yaml"):  # the one change that its policies need
            text = path.read_text()
            text += "" if "ignore: [" in text else "ignore: []\n"
            path.write_text(text.replace("ignore: [", "ignore: [audit.log.*, "))
        urls = ["--database", database.agent_url, "--ledger", database.ledger_url]
        found = statewatch("doctor", *urls, "--policies", folder)
        assert found.returncode == 0, found.stdout
        return super().serve(database, **config)


def outcomes(screen):
    """The verdicts, refusals and metrics that the demo shows."""
    metrics = sorted(re.findall(r"^statewatch_.*", screen, re.MULTILINE))
    return [*re.findall(r"verdict +.*\S|REFUSED", screen), *metrics]


@pytest.mark.parametrize(
    "pooled",
    [
        pytest.param(False, id="direct"),
        pytest.param(True, marks=[pytest.mark.programs, pytest.mark.long], id="pgbouncer"),
    ],
)
def test_the_story_goes_as_on_a_plain_database(pooled, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(story, "own_the_process", lambda: None)
    story.run_demo(story.Demo, keep=False)
    plain = outcomes(capsys.readouterr().out)
    assert "REFUSED" in plain

    with Cluster({"wal_level": "logical"}) as cluster, ExitStack() as cleanup:
        stack = CrowdedStack(cluster, tmp_path, cleanup, pooled=pooled)
        monkeypatch.setattr(story, "private_stack", lambda capture: nullcontext(stack))
        story.run_demo(story.Demo, keep=False)
        screen = capsys.readouterr().out
        assert outcomes(screen) == plain, screen

        def count(rows):
            [(found,)] = run_sql(stack.database.superuser_url, f"select count(*) from {rows}")
            return found

        assert count("audit.log") > 0
        assert count("net.queue") > 0
        eventually(lambda: count("statewatch.inbox") == 0)
        assert count("statewatch.entries") > 0
        assert statewatch("audit", "verify", "--ledger", stack.database.ledger_url).returncode == 0
