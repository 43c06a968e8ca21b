"""`statewatch policy check` and `policy schema`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from statewatch.cli import build_app
from statewatch.core.errors import BadInput
from statewatch.policy import parse_policies
from statewatch.policy.checking import vet

ROOT = Path(__file__).parents[2]


def statewatch(*arguments):
    return CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def check(tmp_path):
    def run(text, *flags):
        (tmp_path / "p.yaml").write_text(text)
        return statewatch("policy", "check", tmp_path, *flags)

    return run


def rule(text, head=""):
    return f"name: p\nrequire:\n  - table: tickets\n    {text}\n{head}"


def scope(text):
    return f"name: p\nscope:\n  - {{table: tickets, {text}}}"


def assert_mistake(result, line, complaint):
    assert result.exit_code == 1
    (shown,) = result.stdout.splitlines()
    assert f"p.yaml:{line}: " in shown
    assert complaint in shown


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        (rule("check: new.id = = 1"), 4, "syntax error near `=`"),
        (rule("check: not stuk", "define: {stuck: true}"), 4, "did you mean `stuck`?"),
        (rule("check: status = 'x'"), 4, "new.status"),
        (rule("check: nwe.id > 0"), 4, "did you mean `new`?"),
        (rule("check: new.id = who", "params: {who: int}"), 4, ":who"),
        (rule("check: a", "define:\n  a: nextval('s') > 0"), 6, "read-only"),
        (scope("where: customer = 1"), 3, "new.customer"),
        (scope("where: new.id = :who"), 3, "is not under `params`"),
        (scope("where: exists (select from run.calls)"), 3, "a scope sees the change"),
        (scope("tool: refund"), 3, "tool"),
        (rule("chek: true"), 4, "did you mean `check`?"),
        (rule("check: true", "define:\n  unused: select 1 from where"), 6, "syntax error"),
    ],
)
def test_mistakes_that_need_no_database(check, text, line, complaint):
    assert_mistake(check(text), line, complaint)


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        ("name: p\nallow:\n- op: insert\n  table: tikets", 4, "did you mean `tickets`?"),
        ("name: p\nscope: [{table: tikets}]", 2, "did you mean `tickets`?"),
        (scope("where: new.statos = 'x'"), 3, "did you mean `status`?"),
        (scope("where: new.id = new.status"), 3, "integer = text"),
        (rule("check: new.statos = 'x'"), 4, "did you mean `status`?"),
        (rule("values:\n      id: 1\n      statos: x"), 6, "did you mean `status`?"),
        (rule("values: {id: many}"), 4, "invalid input syntax for type integer"),
        (rule("check: new.id = new.status"), 4, "integer = text"),
        (rule("check: true\n    where: new.id"), 5, "must be type boolean"),
        (rule("computed: {updated_at: new.id}"), 4, "cannot cast"),
        (rule("check: true\n    lock: nope(new.id)"), 5, "nope(integer)"),
        (rule("check: exists (select from shipment)"), 4, "did you mean `shipments`?"),
        (rule("check: a", "define:\n  a: exists (select o.totl from orders o)"), 6, "`total`?"),
        (rule("check: each.b > 0\n    for_each: {query: select 1 a}"), 4, "each.b"),
        (rule("check: true\n    for_each: {table: orders, where: new.id = 'x'}"), 5, "integer"),
        (rule("check: new.id = = 1"), 4, "syntax error"),
        (rule("check: :a > 0", "params: {a: integr}"), 5, "integr"),
        ("name: p\nignore: [tickets.update_at]", 2, "did you mean `updated_at`?"),
        ("name: p\nunordered: [tickets.status]", 2, "has no order"),
    ],
)
def test_mistakes_that_the_database_shows(check, database, text, line, complaint):
    assert_mistake(check(text, "--database", database.owner_url), line, complaint)


def test_other_schemas_and_virtual_tables(check, database, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "c.yaml"
    config.write_text(
        "mcp: {crm: {url: 'http://x/', tables: {leads: {key: id, columns: {id: int}}}}}"
    )
    policy = "name: p\nallow: [{table: leads, where: new.id > 0}, {table: billing.invoices}]"
    flags = ["--database", database.owner_url]
    assert len(check(policy, *flags).stdout.splitlines()) == 2
    assert check(policy, *flags, "--schema", "billing", "--config", config).exit_code == 0


def test_the_schemas_that_init_set_up_are_the_default(check, make_app):
    app = make_app("create schema s; create table s.t (id int)", schemas=("s",))
    result = check("name: p\nallow: [{table: t, where: new.id > 0}]", "--database", app.agent_url)
    assert (result.exit_code, result.stdout) == (0, "1 policy ok: p\n")


def test_a_sidecar_refuses_bad_syntax_and_is_warned_of_the_rest(desk):
    def vetted(text):
        return desk.wait(vet(parse_policies([rule(text)]), desk.catalog, desk.open().reader))

    assert vetted("check: new.id > 0") == []
    assert "`status`?" in vetted("check: new.statos = 'x'")[0]
    with pytest.raises(BadInput, match=":4: `check`: syntax error"):
        vetted("check: new.id = = 1")


def test_json_lists_each_mistake(check):
    result = check("name: p\nmode: on\nrequire: [{table: t, check: a = = 1}]", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, False)
    assert [(Path(m["file"]).name, m["line"]) for m in report["mistakes"]] == [
        ("p.yaml", 2),
        ("p.yaml", 3),
    ]


def test_nothing_to_check_is_bad_input(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(BadInput):
            statewatch("policy", "check", path)


def test_the_kept_schema_is_current_and_accepts_the_packs():
    schema = json.loads(statewatch("policy", "schema").stdout)
    assert schema == json.loads((ROOT / "policies/policy.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    packs = list(ROOT.glob("policies/*/policy.yaml"))
    assert packs
    for pack in packs:
        for document in YAML(typ="safe").load_all(pack):
            validator.validate(document)
    assert not validator.is_valid({"name": "p", "expects": []})


def test_the_examples_of_the_reference_are_valid(check):
    page = (ROOT / "docs/reference/policies.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        result = check(example if "\nname:" in example else f"name: p\n{example}")
        assert result.exit_code == 0, result.stdout


def test_judging_does_not_import_sqlglot():
    code = "import sys, statewatch.policy.checking; sys.exit('sqlglot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
