"""The two promises: what the release stored opens whole, and its names keep working.

Everything in the release's folder was written by, or passed with, the release itself. When a test
here fails, it is the product that has to change.
"""

import json
import re
import subprocess

import pytest

from tests.released import surface
from tests.released.shop import (
    RELEASE,
    ROLE,
    ask_ledger,
    change_address,
    console,
    dump,
    empty_database,
    open_return,
    output,
    refund,
    serving,
)
from tests.support.application import PASSWORD
from tests.support.sidecar import eventually

PUBLIC_KEY = ("--public-key", RELEASE / "signing.pub")
# What a role may use in the schema statewatch: each name, with a signature or a column's right.
RIGHTS = """
select proname::text, oid::regprocedure || ' ' || coalesce(pg_get_function_result(oid), '')
from pg_proc
where pronamespace = 'statewatch'::regnamespace and has_function_privilege(%s, oid, 'execute')
union
select relname::text, attname || ' ' || privilege
from pg_class c join pg_attribute on attrelid = c.oid and attnum > 0,
    unnest('{select, insert, update, delete}'::text[]) as privilege
where relnamespace = 'statewatch'::regnamespace and relkind in ('r', 'p', 'v') and case privilege
    when 'delete' then has_table_privilege(%s, c.oid, privilege)
    else has_column_privilege(%s, c.oid, attnum, privilege)
end
"""


def stored(name):
    return json.loads((RELEASE / name).read_text())


def entries(export):
    return [json.loads(line) for line in export.splitlines()]


def within(then, now):
    """`now` without the keys that `then` lacks: a document may gain keys, and nothing else."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: within(then[key], now[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(within, then, now))
    return now


@pytest.fixture(scope="module")
def fresh(cluster):
    """The shop as the present `init` sets it up. That also makes the roles that the dump names."""
    app = empty_database(cluster)
    app.sql((RELEASE / "schema.sql").read_text())
    app.install()
    yield app
    app.drop()


def restore(cluster):
    app = empty_database(cluster)
    psql = [cluster.programs / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", app.superuser_url]
    subprocess.run([*psql, "--quiet", "--file", RELEASE / "ledger.sql"], check=True)
    return app


def restore_and_upgrade(cluster):
    return upgrade(restore(cluster))


def upgrade(app):
    passwords = {"STATEWATCH_ROLE_PASSWORD": PASSWORD, "STATEWATCH_LEDGER_PASSWORD": PASSWORD}
    output("init", "--database", app.owner_url, "--role", ROLE, env=passwords)
    return app


@pytest.fixture(scope="module")
def upgraded(cluster, fresh):
    """The release's database after `init`. No sidecar has touched it."""
    app = restore_and_upgrade(cluster)
    yield app
    app.drop()


@pytest.fixture(scope="module")
def sidecar(cluster, fresh, tmp_path_factory):
    """The present sidecar, on another such database."""
    app = restore_and_upgrade(cluster)
    with serving(app, tmp_path_factory.mktemp("shop")) as started:
        yield started
    app.drop()


@pytest.mark.by_version
def test_an_upgrade_gives_the_same_schema_as_a_new_install(upgraded, fresh):
    """This fails when a released migration is edited."""

    def schema(app):
        # PostgreSQL 18 names these constraints, and a dump from 15 has no names for them.
        return re.sub(r"CONSTRAINT \w+ NOT NULL", "NOT NULL", dump(app, "--schema-only"))

    assert schema(upgraded).splitlines() == schema(fresh).splitlines()


def test_a_sidecar_of_the_release_can_restart_after_an_upgrade(cluster, fresh):
    """It calls what it did, and refuses a gated role that has any other right in the schema."""

    def rights(app):
        return [set(app.sql(RIGHTS, [role] * 3)) for role in (ROLE, "statewatch_ledger")]

    app = restore(cluster)
    agent_then, ledger_then = rights(app)
    app.sql("create table secured (); alter table secured enable row level security")
    agent_now, ledger_now = rights(upgrade(app))
    app.drop()
    assert {name for name, _ in agent_now} == {name for name, _ in agent_then}
    assert (agent_then - agent_now, ledger_then - ledger_now) == (set(), set())


@pytest.mark.by_version
def test_the_upgraded_ledger_verifies_and_holds_the_same_entries(upgraded):
    then = entries((RELEASE / "export.jsonl").read_text())
    now = entries(output("audit", "export", "--ledger", upgraded.ledger_url))
    assert within(then, now) == then
    checkpoint = f"{then[-1]['seq']}:{then[-1]['hash']}"
    report = ask_ledger(upgraded, "audit", "verify", *PUBLIC_KEY, "--checkpoint", checkpoint)
    assert (report["ok"], report["entries"]) == (True, len(then))


@pytest.mark.parametrize(
    ("name", "command"),
    [("runs.json", ("runs", "list")), ("approvals.json", ("approvals", "list", "--all"))],
)
def test_it_reads_as_it_did(upgraded, name, command):
    assert within(stored(name), ask_ledger(upgraded, *command)) == stored(name)


def test_the_console_shows_all_of_it(upgraded):
    pages = [f"/approvals/{request['id']}" for request in stored("approvals.json")]
    for run in stored("runs.json"):
        pages.append(f"/runs/{run['id']}")
        pages += [f"/decisions/{each['id']}?run={run['id']}" for each in run["decisions"]]
    with console(upgraded) as browser:
        for page in ["/", "/runs", "/blocked", "/approvals", "/chain", *pages]:
            assert "damaged" not in browser.get(page).raise_for_status().text, page


def test_its_silent_failures_are_in_the_queue(upgraded):
    silent = {run["id"] for run in stored("runs.json") if run["silent"] and not run["rehearse"]}
    queued = {run["id"] for run in ask_ledger(upgraded, "runs", "list", "--unresolved")}
    assert silent and queued == silent


def test_all_that_has_ended_can_be_erased(cluster, fresh):
    app = restore_and_upgrade(cluster)
    ended = [run for run in stored("runs.json") if run["ending"]]
    assert ask_ledger(app, "history", "orders", "id=11", "--related")["changes"]
    runs = [f"--run={run['id']}" for run in ended]
    output("audit", "erase", *runs, "--reason=Asked", "--by=dana", "--ledger", app.owner_url)
    last = entries((RELEASE / "export.jsonl").read_text())[-1]
    checkpoint = f"--checkpoint={last['seq']}:{last['hash']}"
    assert ask_ledger(app, "audit", "verify", *PUBLIC_KEY, checkpoint)["ok"]
    left = [run for run in ask_ledger(app, "runs", "list") if run["erased"]]
    assert [(run["id"], run["verdict"]) for run in left] == [(r["id"], r["verdict"]) for r in ended]
    pages = ["/", "/overview", "/runs", "/blocked", "/approvals", "/reliability", "/chain"]
    pages += [f"/approvals/{request['id']}" for request in stored("approvals.json")]
    with console(app) as browser:
        for page in pages:
            assert "is damaged" not in browser.get(page).raise_for_status().text, page
        for run in left:
            decisions = [f"/decisions/{each['id']}?run={run['id']}" for each in run["decisions"]]
            for page in [f"/runs/{run['id']}", *decisions]:
                assert "was erased by" in browser.get(page).raise_for_status().text, page
    app.drop()


def test_the_export_verifies_without_a_database():
    export = RELEASE / "export.jsonl"
    report = json.loads(output("audit", "verify", export, *PUBLIC_KEY, "--json"))
    assert (report["ok"], report["entries"]) == (True, len(entries(export.read_text())))


def test_the_policy_checks_and_its_cases_pass(upgraded):
    output("policy", "check", RELEASE / "policy.yaml", "--database", upgraded.owner_url)
    assert "7 passed, 0 failed" in output("policy", "test", RELEASE)


def test_the_run_of_the_dead_sidecar_is_judged_with_its_last_commit(sidecar):
    eventually(lambda: sidecar.get("orphan").get("ending"))
    run = sidecar.get("orphan")
    assert (run["ending"], run["verdict"]) == ("abandoned", "pass")
    assert {change["table"] for change in run["changes"]} == {"orders", "stock", "refunds"}


def test_its_approvals_still_hold(sidecar):
    asked = {request["run"]: request["id"] for request in stored("approvals.json")}

    def retry(name, order):
        run = open_return(sidecar, f"{name}-again", order)
        refusal = refund(sidecar, run, order, 600)
        sidecar.finish(run)
        return refusal

    sidecar.app.sql("update orders set status = 'paid'; delete from refunds where amount = 600")
    assert asked["pending"] in retry("pending", 11)
    assert retry("approved", 12) is None
    assert "denied" in retry("denied", 13)
    for name, order in (("used", 14), ("expired", 15)):
        refusal = retry(name, order)
        assert "held for approval" in refusal and asked[name] not in refusal


def test_new_runs_join_its_chain_with_the_same_digest_and_redacted_values(sidecar):
    [then] = (run for run in stored("runs.json") if run["id"] == "redacted")
    now = change_address(sidecar, "redacted-again", 2)
    assert now["verdict"] == "pass"
    assert (now["params"], now["policy_digest"]) == (then["params"], then["policy_digest"])
    assert now["changes"][0]["after"]["email"] == then["changes"][0]["after"]["email"]
    eventually(lambda: ask_ledger(sidecar.app, "runs", "show", now["id"])["ending"])
    assert ask_ledger(sidecar.app, "audit", "verify", *PUBLIC_KEY)["ok"]


@pytest.fixture(scope="module")
def present_names(sidecar, tmp_path_factory):
    change_address(sidecar, "for-the-metrics", 3)
    with console(sidecar.app) as browser:
        return surface.find_all(sidecar, browser, tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("kind", stored("surface.json"))
def test_every_released_name_is_still_there(present_names, kind):
    released = stored("surface.json")[kind]
    assert released
    assert [name for name in released if name not in present_names[kind]] == []
