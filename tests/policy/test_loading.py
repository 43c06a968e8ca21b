import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from statewatch.core.errors import BadInput
from statewatch.policy import PolicySet, PolicyWatcher, load_policies, parse_policies

CLEAN = """\
version: 1
name: café
workflows: [refund]
params: {id: integer}
require:
  - name: small   # keeps the till safe
    table: refunds
    check: |
      new.amount < 100

  - {table: orders, where: new.id = :id, check: false}
tools: [get_*]
"""


def load(tmp_path, content, **limits):
    path = tmp_path / "p.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_policies([path], **limits)


def names(policies):
    return [policy.name for policy in policies.policies]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.rstrip(),
        f"%YAML 1.2\n---\n{CLEAN}...\n",
        f"---\n---\n{CLEAN}\n\n---\n",
    ],
    ids=["bom", "crlf", "cr", "utf-16", "no-bom", "no-newline", "markers", "empty-documents"],
)
def test_a_file_as_people_save_it_is_the_same_policy(tmp_path, content):
    assert load(tmp_path, content).digest == load(tmp_path, CLEAN).digest


def test_each_document_is_a_policy_whose_text_loads_alone(tmp_path):
    policies = load(tmp_path, f"{CLEAN}--- # next\nname: b\n--- {{name: c}}\n")
    assert names(policies) == ["café", "b", "c"]
    assert parse_policies([policy.text for policy in policies.policies]).digest == policies.digest


def test_rules_have_names_and_their_own_text():
    (policy,) = parse_policies([CLEAN]).policies
    assert policy.rule_names == ("small", "require-orders", "tools")
    assert policy.rule_text("small").startswith(
        "name: small   # keeps the till safe\ntable: refunds"
    )
    assert policy.rule_text("small").endswith("new.amount < 100")
    assert (
        policy.rule_text("require-orders") == "{table: orders, where: new.id = :id, check: false}"
    )


def test_json_is_yaml_too():
    assert names(parse_policies([json.dumps({"name": "p \U0001f600"})])) == ["p \U0001f600"]


def test_anchors_and_merge_keys():
    text = "name: p\nallow:\n- &a {table: t, op: insert}\n- {<<: *a, table: u}"
    assert parse_policies([text]).policies[0].rule_names[:2] == ("allow-t-insert", "allow-u-insert")


def test_workflows_select_policies():
    policies = parse_policies([CLEAN, "name: all"])
    assert policies.workflows == {"refund"}
    assert names(policies.for_workflow("refund")) == ["café", "all"]
    assert names(policies.for_workflow("other")) == ["all"]
    assert policies.for_workflow("other") is policies.for_workflow("unattributed")
    assert [policy.name for policy in policies.refusing_tool("drop")] == ["café"]
    assert policies.refusing_tool("get_order") == []


def test_a_request_changes_the_digest():
    one, other = ({"expect": [{"table": name}]} for name in "ab")
    digests = {PolicySet().with_request(request).digest for request in (one, other, dict(one))}
    assert len(digests) == 2


def rule(text):
    return f"name: p\nrequire:\n  - table: t\n    {text}\n"


@pytest.mark.parametrize(
    ("content", "line", "complaint"),
    [
        ("name: p\nmode: enforce\nmode: observe", 3, "`mode`: it is given twice, first on line 2"),
        ("name: p\nexpects: []", 2, "did you mean `expect`?"),
        (rule("chek: true"), 4, "did you mean `check`?"),
        ("name: p\nmode: enforced", 2, "did you mean `enforce`?"),
        ("name: p\nversion: 2", 2, "reads version 1"),
        ("mode: enforce", 1, "`name` is missing"),
        ("name: request", 1, "choose another name"),
        ("name: p\n---\nname: p", 3, "duplicate policy name"),
        ("- name: p", 1, "must be a mapping"),
        ("# nothing yet\n", 1, "is empty"),
        ("name: p\nworkflows: []", 2, "must not be empty"),
        ("name: p\ntools:", 2, "has no value"),
        ("name: p\nignore: [*.updated_at]", 2, 'starts with "*"'),
        ("name: p\nignore: [updated_at]", 2, "`*.updated_at`"),
        ("name: p\nparams: {a: string}", 2, "try `text`"),
        ("name: p\nparams: {a: 'int); drop table t; --'}", 2, "no PostgreSQL type"),
        ("name: p\nallow:\n\t- table: t", 3, "tab"),
        ("name: p\nallow:\n\u00a0\u00a0- table: t", 3, "non-breaking space"),
        ("name: p\ndescription: 'open\nallow: []\n", 2, "not finished"),
        ("name: p\nmode:\u00a0enforce", 2, "non-breaking space"),
        ("```yaml\nname: p\n```", 1, "Markdown fence"),
        ("name: p\ntools: [\u201cget\u201d]", 2, "curly quotes"),
        ("name: p\napprove:\n- tool: pay, send", 3, "in brackets"),
        ("name: p\nmode: !!python/object:os.system x", 2, "tags are not read"),
        ("name: p\n\x00", 2, "control character"),
        ("name: p\ndescription: café".encode("cp1252"), 2, "save the file as UTF-8"),
        ("name: p\nallow: [{table: t, where: new.a in (1, 2)}]", 2, "quote a value with a comma"),
        ("name: p\nallow: [{op: insert}]", 2, "either a `table` or a `tool`"),
        ("name: p\nallow: [{name: a, table: t}, {name: a, table: u}]", 2, "duplicate rule name"),
        ("name: p\nexpect: [{table: t, count: {min: 2, max: 1}}]", 2, "more than `max`"),
        ("name: p\nexpect: [{table: t, count: -1}]", 2, "greater than or equal to 0"),
        ("name: p\nexpect: [{table: t, when: new.a}]", 2, "use `where`"),
        ("name: p\nrequire: [{tool: t, check: new.a}]", 2, "`new` needs a `table`"),
        ("name: p\nparams: {a: int}\nallow: [{table: t, key: {id: :a}}]", 3, "holds literals"),
        (rule("where: true"), 3, "needs a `check`"),
        (rule("check:"), 4, "has no value"),
        (rule("check: each.id > 0"), 4, "`for_each`"),
        (rule("check: new.a = :reply"), 4, "`at: end`"),
        ("params: {order_id: int}\n" + rule("check: new.a = :orderid"), 5, "mean `order_id`?"),
        ("define:\n  a: new.a = :b\n" + rule("check: a"), 2, "the param :b"),
        (rule("check: true) or (true"), 4, "closes nothing"),
        (rule("check: true; drop table t"), 4, "`;`"),
        (rule("check: new.a = 'x"), 4, "not closed"),
        (rule("check: new.a = \u2018x\u2019"), 4, "curly quote"),
        (rule("check: new.a = $1"), 4, ":name"),
        (rule("check: new.a >"), 4, "incomplete"),
        (rule("check: exists (select from run.call)"), 4, "did you mean `run.calls`?"),
        (rule("check: delete from t"), 4, "read-only"),
        (
            rule("check: exists (with x as (update t set a = 1 returning 1) select from x)"),
            4,
            "read",
        ),
        (rule("check: exists (with x as (select 1) update t set a = 1 returning 1)"), 4, "read"),
        (rule("check: exists (select from t for update)"), 4, "read-only"),
        ("define: {a: b, b: a}\n" + rule("check: a"), 5, "recursive (a -> b -> a)"),
        ("define: {f(x): x}\n" + rule("check: f(1, 2)"), 5, "write f(x)"),
    ],
)
def test_a_mistake_has_a_file_a_line_and_a_cause(tmp_path, content, line, complaint):
    with pytest.raises(BadInput) as raised:
        load(tmp_path, content)
    assert f"p.yaml:{line}: " in str(raised.value)
    assert complaint in str(raised.value)


def test_columns_may_be_named_like_statements():
    check = "check: new.update and exists (select call from run.changes where (call is null))"
    assert names(parse_policies([rule(check)])) == ["p"]


def test_every_mistake_is_reported_at_once(tmp_path):
    text = "name: p\nmode: on\nrequire:\n- {table: t, chek: x}\n- {table: t, check: new.a = :b}"
    with pytest.raises(BadInput) as raised:
        load(tmp_path, text)
    assert [line.split(":")[1] for line in str(raised.value).splitlines()] == ["2", "4", "5"]


def bomb(first, each):
    return first + "".join(each.format(n=n, m=n - 1) for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("name: p\n" + "#" * (1 << 20), "size limit is 1 MiB"),
        (bomb("a0: &a0 [x]\n", "a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n"), "aliases make the file"),
        ("name: &a [*a]", "unknown alias"),
        ("name: " + "[" * 100_000, "nested"),
    ],
    ids=["oversized", "aliases", "cycle", "deep"],
)
def test_a_bomb_is_refused(tmp_path, content, complaint):
    with pytest.raises(BadInput, match=complaint):
        load(tmp_path, content)


def test_a_bomb_of_defines_is_refused(tmp_path):
    content = bomb(rule("check: d39") + "define:\n  d0: true\n", "  d{n}: d{m} and d{m}\n")
    with pytest.raises(BadInput, match="too large"):
        load(tmp_path, content, max_bytes=50_000)


PIECES = ["new", ".", "a", " ", "(", ")", "[", "]", "'", '"', ":", "::", "$$", "f", "g", ",", "--"]
PIECES += ["/*", "select ", " from ", "run.calls", "\n", "1", "e", "\\", " as "]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_sql_crashes_the_loader(sql):
    indented = sql.replace("\n", "\n      ")
    head = "define: {f(a): select a from g, g: new.a}\nparams: {a: int}\n"
    try:
        assert names(parse_policies([head + rule(f"check: |\n      {indented}")])) == ["p"]
    except BadInput as error:
        assert str(error).startswith("policy 1:")


def test_a_folder_holds_policies_among_other_files(tmp_path):
    (tmp_path / "deep").mkdir()
    files = {"a.yaml": "name: a", "deep/b.YML": "name: b"}
    skipped = ["a_test.yaml", "a.test.yml", ".a.yaml", "README.md", "a.yaml~", "statewatch.yaml"]
    for name, text in (files | dict.fromkeys(skipped, "[")).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert names(load_policies([tmp_path, tmp_path / "a.yaml"])) == ["a", "b"]
    with pytest.raises(BadInput, match=r"absent\.yaml: cannot be read"):
        load_policies([tmp_path / "absent.yaml"])


def test_a_config_map_is_loaded_once_and_again_when_swapped(tmp_path):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "p.yaml").write_text(text)
        (tmp_path / "..next").symlink_to(version)
        (tmp_path / "..next").replace(tmp_path / "..data")

    publish("..v1", "name: one")
    (tmp_path / "p.yaml").symlink_to("..data/p.yaml")
    watcher = PolicyWatcher([tmp_path])
    assert names(watcher.poll()) == ["one"]
    assert watcher.poll() is None
    publish("..v2", "name: two")
    assert names(watcher.poll()) == ["two"]


def test_a_file_that_is_away_while_it_is_replaced_keeps_its_policy(tmp_path, monkeypatch):
    path = tmp_path / "p.yaml"
    path.write_text("name: old")
    watcher = PolicyWatcher([tmp_path])
    watcher.poll()
    path.unlink()
    monkeypatch.setattr("time.sleep", lambda _: path.write_text("name: new"))
    assert names(watcher.poll()) == ["new"]


@pytest.mark.parametrize("spoil", [lambda p: p.write_text("nme: p"), lambda p: p.unlink()])
def test_a_bad_change_is_reported_once_and_its_repair_is_noticed(tmp_path, spoil):
    path = tmp_path / "p.yaml"
    path.write_text("name: p")
    watcher = PolicyWatcher([path])
    watcher.poll()
    spoil(path)
    with pytest.raises(BadInput):
        watcher.poll()
    assert watcher.poll() is None
    path.write_text("name: p")
    assert names(watcher.poll()) == ["p"]
