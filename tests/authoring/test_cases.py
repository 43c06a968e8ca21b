import json
import subprocess

import pytest

from statewatch.authoring.testing import run_cases
from statewatch.core.errors import BadInput
from tests.support.sidecar import statewatch

SCHEMA = """
create table tickets (
    id serial primary key, status text, code text, tags text[], meta jsonb,
    parent integer references tickets deferrable initially deferred
);
"""
POLICY = """
name: support
workflows: [support]
mode: enforce
params: {ticket: integer}
require:
  - {name: stays-open, table: tickets, op: update, check: new.status <> 'solved'}
  - {name: own-ticket, table: tickets, op: update, check: new.id = :ticket}
  - {name: polite, at: end, check: "coalesce(:reply, '') not ilike '%whatever%'"}
"""
START = "params: {ticket: 1}\ngiven: {tickets: [{id: 1, status: open}]}\n"
SOLVE = "{tool: solve, sql: update tickets set status = 'solved'}"


@pytest.fixture(scope="module")
def database(make_module_app):
    return make_module_app(install=False).owner_url


@pytest.fixture
def write(tmp_path):
    def write_files(*cases, policy=POLICY, schema=SCHEMA, start=START):
        (tmp_path / "support.yaml").write_text(policy)
        (tmp_path / "schema.sql").write_text(schema)
        listed = "".join(f"  - {{name: case {n}, {case}}}\n" for n, case in enumerate(cases))
        (tmp_path / "support_test.yaml").write_text(f"{start}cases:\n{listed}")
        return tmp_path

    return write_files


@pytest.fixture
def problems(write, database):
    return lambda *cases, **files: [
        case["problems"] for case in run_cases([write(*cases, **files)], database)["cases"]
    ]


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        (f"calls: [{SOLVE}]", "found, but not due: stays-open (wrong)"),
        ("findings: [stays-open]", 'due, but not found: {"rule":"stays-open"}'),
        (f"calls: [{SOLVE}], findings: [stays-open, {{key: {{id: 2}}}}]", "due, but not found"),
        (f"calls: [{SOLVE}], findings: [stays-open, {{kind: extra}}]", "due, but not found"),
        ("approvals: [polite]", "due, but not asked for: an approval by polite"),
        ("verdict: fail", "the verdict is pass, not fail"),
        ("reply: Whatever.", "found, but not due: polite"),
        ("calls: [{tool: look, decision: blocked}]", "call 1 (look) is allowed, not blocked"),
        ("calls: [{tool: t, sql: select 1/0}]", "call 1 (t) failed: division by zero"),
        ("calls: [{tool: t, sql: insert into tickets (parent) values (9)}]", "foreign key"),
        (
            "params: {ticket: x}, calls: [{tool: t, sql: update tickets set code = 'a'}]",
            "own-ticket of policy support cannot be judged",
        ),
    ],
)
def test_a_case_fails_for(problems, case, problem):
    [[found]] = problems(case)
    assert problem in found


def test_a_refused_commit_is_undone_and_each_case_starts_afresh(problems):
    untouched = "{tool: t, sql: select 1 / count(*) from tickets where status = 'open'}"
    hold = "{tool: t, sql: update tickets set status = 'hold'}"
    is_second = "select 1 / (max(id) = 2)::int from tickets"
    add = f"{{tool: t, sql: [insert into tickets default values, {is_second}]}}"
    refused = f"calls: [{SOLVE}, {untouched}, {hold}, {add}], findings: [stays-open], verdict: pass"
    assert problems(refused, f"calls: [{untouched}, {add}]") == [[], []]


def test_an_observing_policy_lets_the_write_through(problems):
    case = f"calls: [{SOLVE[:-1]}, decision: would_block}}], findings: [stays-open], verdict: fail"
    assert problems(case, policy=POLICY.replace("enforce", "observe")) == [[]]


def test_given_values_take_the_columns_type(problems):
    row = "{id: 2, status: no, code: 01234, tags: [a b, 'c,d'], meta: {n: 1.10, ok: true, s: '1'}}"
    query = """select 1 / count(*) from tickets where (status, code) = ('no', '01234')
        and tags = array['a b', 'c,d'] and meta = '{"n": 1.1, "ok": true, "s": "1"}'"""
    case = f"given: {{tickets: [{row}]}}, calls: [{{tool: t, sql: {json.dumps(query)}}}]"
    assert problems(case) == [[]]


@pytest.mark.parametrize(
    ("case", "files", "message"),
    [
        ("findings: [stay-open]", {}, r"_test.yaml:4: .*did you mean `stays-open`"),
        ("finding: []", {}, r"_test.yaml:4: .*did you mean `findings`"),
        ("workflow: suport", {}, r"_test.yaml:4: .*did you mean `support`"),
        ("given: {ticket: [{}]}", {}, r"_test.yaml:4: .*did you mean `tickets`"),
        ("given: {tickets: [{staus: a}]}", {}, r"_test.yaml:4: .*did you mean `status`"),
        ("given: {tickets: [{id: 1}]}", {}, r"_test.yaml:4: .*duplicate key"),
        ("setup: delete from nothing", {}, r"_test.yaml:4: the setup failed"),
        ('setup: "select 1\\0"', {}, r"_test.yaml:4: the setup failed"),
        ("calls: []", {"schema": "\n\ncreate tabel t ()"}, r"schema.sql:3: syntax error"),
        ("calls: []", {"schema": ""}, "there are no tables in public"),
    ],
)
def test_a_mistake_is_named_with_its_place(problems, case, files, message):
    with pytest.raises(BadInput, match=message):
        problems(case, **files)


@pytest.mark.long
def test_a_dump_of_a_watched_database_serves_as_the_schema(make_app, cluster, write):
    command = [cluster.programs / "pg_dump", "--schema-only", "--no-owner", "--no-privileges"]
    dump = subprocess.check_output([*command, make_app(SCHEMA).owner_url], text=True)
    folder = write(f"calls: [{SOLVE}], findings: [stays-open]", schema="\ufeff" + dump)
    assert run_cases([folder])["passed"] == 1


@pytest.mark.parametrize("sql", ["commit", "delete from tickets; end", "begin; select 1; commit"])
@pytest.mark.long
def test_a_real_database_is_left_as_it_was(make_app, write, sql):
    app = make_app(SCHEMA + "insert into tickets (id, status) values (50, 'real')")
    add = "{tool: t, sql: insert into tickets default values}"
    folder = write(f"calls: [{add}]", f"calls: [{{tool: t, sql: '{sql}'}}]")
    first, second = run_cases([folder], app.owner_url)["cases"]
    assert first["problems"] == []
    assert "leave out BEGIN, COMMIT" in second["problems"][0]
    assert app.sql("select id, nextval('tickets_id_seq') from tickets") == [(50, 1)]


@pytest.mark.long
def test_the_command_names_untriggered_rules_and_untested_policies(write):
    folder = write(f"calls: [{SOLVE}], findings: [stays-open]")
    (folder / "other.yaml").write_text("name: other\ntools: [look]")
    done = statewatch("policy", "test", folder)
    assert (done.returncode, done.stdout.splitlines()[1:]) == (
        0,
        ["  support: own-ticket", "  support: polite", "  other: tools", "1 passed, 0 failed"],
    )


def test_exit_status(write, database, tmp_path):
    def status(*arguments):
        return statewatch("policy", "test", "--database", database, *arguments).returncode

    assert status(tmp_path) == 2
    assert status(write("calls: []") / "support.yaml", "--strict") == 1
    assert status(write(f"calls: [{SOLVE}]") / "support_test.yaml", "--json") == 1
