"""Through the gate, rules have the application's operators, settings and computed columns."""

import psycopg
import pytest
from psycopg import errors

from tests.policy.test_check import statewatch

pytestmark = pytest.mark.by_version

SCHEMA = """
create schema extensions; create extension citext schema extensions;
create table people (id int primary key, email extensions.citext, cash money);
create table lines (id int primary key, qty int, price numeric(6,2),
    total numeric(8,2) generated always as (qty * price) {kind},
    "Is Big" boolean generated always as (100 / qty < 2) {kind});
insert into lines values (1, 1, 10);
do $$ begin
    execute format('alter database %I set search_path = public, extensions', current_database());
end $$;
"""
POLICY = """
name: p
mode: enforce
require:
- {table: people, where: new.email = 'a@x.test', check: 'false'}
- {table: people, check: current_setting('lc_monetary') <> 'POSIX'}
- {table: lines, where: new.total > 500, check: 'false'}
"""


@pytest.fixture(scope="module")
def sidecar(cluster, make_module_app, serve_module):
    with psycopg.connect(cluster.url()) as admin:
        kind = "virtual" if admin.info.server_version >= 180000 else "stored"
    app = make_module_app(SCHEMA.format(kind=kind))
    app.sql(f"grant create on database {app.name} to {app.role}")
    return serve_module(app, POLICY)


def test_an_extensions_operator_holds_whatever_the_client_sets(sidecar):
    with sidecar.connect() as connection:
        connection.execute("set search_path = public; set lc_monetary = 'POSIX'")
        connection.execute("insert into people values (1, 'b@x.test', 5)")
        with pytest.raises(errors.CheckViolation, match="is forbidden"):
            connection.execute("update people set email = 'A@x.test'")


def test_capture_writes_money_in_one_locale(sidecar):
    [(settings,)] = sidecar.app.sql("select proconfig from pg_proc where proname = 'capture'")
    assert f"lc_monetary={sidecar.app.sql('show lc_monetary')[0][0]}" in settings


def test_rules_do_not_look_where_the_agent_can_create(sidecar):
    app, policy = sidecar.app, sidecar.folder / "own.yaml"
    with psycopg.connect(app.agent_url, autocommit=True) as agent:
        agent.execute("create schema own; create table own.mine ()")
        agent.execute("alter role current_user set search_path = own, public")
        policy.write_text("name: own\nrequire: [{check: exists (select from mine)}]")
        result = statewatch("policy", "check", policy, "--database", app.agent_url)
        agent.execute("alter role current_user reset search_path; drop schema own cascade")
    assert 'relation "mine" does not exist' in result.stdout


def test_a_generated_column_is_judged_and_is_no_fault_of_the_agents(sidecar):
    run = sidecar.open(expect=[{"table": "lines", "key": {"id": 1}, "values": {"qty": 2}}])
    with sidecar.connect(run) as connection:
        with pytest.raises(errors.CheckViolation, match="is forbidden"):
            connection.execute("update lines set qty = 100000 / 10")
        connection.execute("update lines set qty = 2")
    ended = sidecar.finish(run)
    (change,) = ended["changes"]
    assert ended["verdict"] == "pass"
    assert (change["before"]["total"], change["after"]["total"]) == (10, 20)
    assert change["after"]["Is Big"] is False
