"""Rules see the rows that row security hides from the agent, and the agent still does not."""

import re

import psycopg
import pytest
from psycopg import errors

from tests.policy.test_check import statewatch

pytestmark = pytest.mark.by_version

TENANT = "using (tenant = current_setting('app.tenant'))"
# Each holds a freeze of another tenant's on ticket 2.
SECURED = {
    "open": "create policy p on {0} using (true)",
    "tenant": f"create policy p on {{0}} {TENANT}",
    "forced": f"create policy p on {{0}} {TENANT}; alter table {{0}} force row level security",
    "unreadable": "",
}
FREEZES = """
create table {0} (ticket int, tenant text); insert into {0} values (2, 'other'), (3, 'mine');
alter table {0} enable row level security;
"""


def function(name, table, options="", handler=""):
    return f"""create function {name}() returns setof {table} language plpgsql {options}
        as 'begin return query table {table}; {handler} end';"""


SCHEMA = f"""
create table tickets (id int primary key, tenant text, status text);
insert into tickets values (1, 'mine', 'open'), (2, 'mine', 'open'), (4, 'mine', 'solved');
alter table tickets enable row level security, force row level security;
create policy p on tickets {TENANT};
{"".join(f"{FREEZES}{sql};".format(name) for name, sql in SECURED.items())}
{FREEZES.format("restricted")}
create policy p on restricted using (true); create policy r on restricted as restrictive {TENANT};
create view invoker with (security_invoker) as table tenant;
create view owners as table forced;
create function as_owner() returns setof forced security definer language plpgsql
    as 'begin return query table forced; end';
{function("invoking", "tenant")}
{function("catching", "tenant", handler="exception when others then null;")}
{function("switching", "tenant", options="set row_security = on")}
{function("defining", "tenant", "security definer", "exception when others then null;")}
create function nesting() returns setof tenant begin atomic select * from catching(); end;
create view calling as select * from switching();
create table later (ticket int, tenant text); insert into later values (2, 'other');
"""
WORKING = [*SECURED, "invoker", "defining()"]
MASKING = ["catching()", "switching()", "nesting()", "calling"]  # they would not fail by themselves
STOPPED = ["restricted", "owners", "as_owner()", "invoking()", *MASKING]
SOURCES = [*WORKING, *STOPPED, "later"]


def freeze(source):
    return f"""
name: {source.strip("()")}
workflows: [{source.strip("()")}]
mode: enforce
require:
- table: tickets
  check: not exists (select from {source} f where f.ticket = new.id and new.status <> '$1')
"""


SOLVED = """
name: solved
workflows: [solve]
params: {ticket: int}
expect: [{table: tickets, where: new.id = :ticket, values: {status: solved}}]
"""


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA), SOLVED, *map(freeze, SOURCES))


def update(sidecar, run, ticket, status="solved"):
    with sidecar.connect(run) as connection:
        connection.execute("set app.tenant = 'mine'")
        connection.execute("update tickets set status = %s where id = %s", [status, ticket])


@pytest.mark.parametrize("source", WORKING)
def test_a_rule_sees_hidden_rows_and_refuses_no_valid_write(sidecar, source):
    run = sidecar.open(source.strip("()"))
    for _ in range(2):  # the second time, the sidecar knows which way the query goes
        with pytest.raises(errors.CheckViolation, match="fails the check"):
            update(sidecar, run, 2)
        update(sidecar, run, 1, source)
        update(sidecar, run, 1, "open")
    assert sidecar.finish(run)["verdict"] == "pass"


@pytest.mark.parametrize("source", STOPPED)
def test_a_rule_that_cannot_see_them_is_an_error(sidecar, source):
    with pytest.raises(errors.CheckViolation, match="cannot be judged"):
        update(sidecar, sidecar.open(source.strip("()")), 2)


@pytest.mark.parametrize("rehearse", [False, True])
def test_an_omitted_write_is_missing(sidecar, rehearse):
    omitted = sidecar.finish(sidecar.open("solve", params={"ticket": 2}, rehearse=rehearse))
    assert ([f["kind"] for f in omitted["findings"]], omitted["silent"]) == (["missing"], True)
    needless = sidecar.finish(sidecar.open("solve", params={"ticket": 4}, rehearse=rehearse))
    assert needless["verdict"] == "pass"


def test_nobody_else_sees_more_than_before(sidecar):
    [(reader,)] = sidecar.app.sql("select statewatch.reader()::text")
    with sidecar.connect() as agent, psycopg.connect(sidecar.app.owner_url) as owner:
        for connection in (agent, owner):
            connection.execute("set app.tenant = 'mine'")
            assert connection.execute("select ticket from forced").fetchall() == [(3,)]
        agent.execute("set default_transaction_read_only = on")
        for attempt in (
            f"set role {reader}",
            "select statewatch.look_again('00', 'select tenant from forced', '{}', 'public')",
            "select statewatch.look_again(null, 'select tenant from forced', '{}', 'public')",
            "select statewatch.read_as_reader('table forced', '{}', 'public', true, true)",
        ):
            with pytest.raises(psycopg.Error, match=r"permission denied|not called by a live"):
                agent.execute(attempt)


def mistakes(app, folder, source, url=None):
    (folder / "p.yaml").write_text(freeze(source))
    result = statewatch("policy", "check", folder / "p.yaml", "--database", url or app.agent_url)
    return result.stdout if result.exit_code else ""


@pytest.mark.parametrize("role", ["agent_url", "owner_url"])
@pytest.mark.long
def test_check_says_which_rules_cannot_see_and_why(sidecar, tmp_path, role):
    app, url = sidecar.app, getattr(sidecar.app, role)
    assert [mistakes(app, tmp_path, source, url) for source in WORKING] == [""] * len(WORKING)
    assert "its restrictive policy" in mistakes(app, tmp_path, "restricted", url)
    assert "read public.forced itself" in mistakes(app, tmp_path, "owners", url)
    assert "which reads it as owner" in mistakes(app, tmp_path, "as_owner()", url)
    assert "it catches errors" in mistakes(app, tmp_path, "nesting()", url)


def test_doctor_names_just_those_rules(sidecar):
    result = statewatch("doctor", "--config", sidecar.config_file)
    named = re.findall(r"(\d+)\.yaml:\d+: row security hides rows of", result.stdout)
    assert (result.exit_code, sorted(SOURCES[int(n) - 1] for n in named)) == (1, sorted(STOPPED))


def test_a_test_case_sees_the_rows_of_a_forced_table(sidecar, tmp_path):
    (tmp_path / "policy.yaml").write_text(freeze("forced"))
    (tmp_path / "policy_test.yaml").write_text("""
cases:
- name: frozen by another tenant
  calls: [{tool: solve, sql: update tickets set status = 'solved' where id = 2}]
  findings: [require-tickets]
""")
    result = statewatch("policy", "test", tmp_path, "--database", sidecar.app.owner_url)
    assert result.exit_code == 0, result.stdout


def test_row_security_that_came_after_init_is_an_error_until_init(sidecar, tmp_path):
    app, run = sidecar.app, sidecar.open("later")
    app.sql("alter table later enable row level security")
    with pytest.raises(errors.CheckViolation, match="cannot be judged"):
        update(sidecar, run, 2)
    assert "run statewatch init again" in mistakes(app, tmp_path, "later")
    app.install()
    with pytest.raises(errors.CheckViolation, match="fails the check"):
        update(sidecar, run, 2)


def test_a_reader_with_bypassrls_sees_past_a_restrictive_policy(sidecar, tmp_path):
    app = sidecar.app
    [(reader,)] = app.sql("select statewatch.reader()::text")
    with psycopg.connect(app.superuser_url, autocommit=True) as admin:
        admin.execute(f"alter role {reader} bypassrls")
        try:
            app.install()
            assert mistakes(app, tmp_path, "restricted") == ""
            with pytest.raises(errors.CheckViolation, match="fails the check"):
                update(sidecar, sidecar.open("restricted"), 2)
            assert mistakes(app, tmp_path, "invoking()") == ""
            with pytest.raises(errors.CheckViolation, match="fails the check"):
                update(sidecar, sidecar.open("invoking"), 2)
        finally:
            admin.execute(f"alter role {reader} nobypassrls")
            app.install()


@pytest.mark.long
def test_a_login_that_has_its_rights_only_after_set_role(make_app, serve):
    app = make_app(install=False)
    user = f"{app.name}_authenticated"
    app.sql(f"""
        create role {user};
        create role {app.role} login noinherit password 'test-password' in role {user};
        create table tickets (id int primary key, tenant text, status text);
        insert into tickets values (1, 'mine', 'open'), (2, 'mine', 'open');
        {FREEZES.format("tenant")} create policy p on tenant to {user} {TENANT};
        grant select, update on tickets, tenant to {user}""")
    app.install()
    sidecar = serve(app, freeze("tenant"), SOLVED)
    with sidecar.connect(sidecar.open("tenant")) as connection:
        connection.execute(f"set role {user}; set app.tenant = 'mine'")
        connection.execute("update tickets set status = 'solved' where id = 1")
        with pytest.raises(errors.CheckViolation, match="fails the check"):
            connection.execute("update tickets set status = 'solved' where id = 2")
    omitted = sidecar.finish(sidecar.open("solve", params={"ticket": 2}))
    assert [finding["kind"] for finding in omitted["findings"]] == ["missing"]
    assert "does not fit" not in sidecar.log()


@pytest.mark.parametrize(("installer", "policies"), [("owner_url", 1), ("superuser_url", 0)])
def test_init_adds_a_policy_only_without_bypassrls_and_removes_it(make_app, installer, policies):
    app = make_app(
        f"create table tickets (id int, status text); {FREEZES.format('t')}", install=False
    )
    command = ["init", "--database", getattr(app, installer), "--role", app.role]
    for flags, expected in (([], policies), ([], policies), (["--remove"], 0)):
        assert statewatch(*command, *flags).exit_code == 0
        assert app.sql("select count(*) from pg_policy") == [(expected,)]
        assert app.sql("select unhidden from statewatch.look_again('t'::regclass)") == [
            (not (flags and policies),)
        ]
