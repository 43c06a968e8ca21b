from pathlib import Path

import pytest

from statewatch.config.loading import load_settings
from statewatch.core.errors import BadInput

SECRET = "hunter2"
LEDGER = f"ledger: postgresql://l:{SECRET}@db/app\n"


@pytest.fixture
def load(tmp_path):
    def run(text, flags=None, **environ):
        path = tmp_path / "statewatch.yaml"
        path.write_bytes(text.encode())
        variables = {f"STATEWATCH_{name}": value for name, value in environ.items()}
        return load_settings(path, flags or {}, variables)

    return run


def test_flags_beat_variables_which_beat_the_file(load):
    text = LEDGER + "agent: file\nlimits: {judge_seconds: 1, run_records: 7}"
    assert load(text).agent == "file"
    assert load(text, {"agent": None, "policies": []}, AGENT="env").agent == "env"
    assert load(text, {"agent": "flag"}, AGENT="env").agent == "flag"
    assert load(text, AGENT="").agent == "file"
    limits = load(text, LIMITS_JUDGE_SECONDS="2m").limits
    assert (limits.judge_seconds, limits.run_records) == (120, 7)


def test_the_environment_alone_is_enough():
    environ = {
        "STATEWATCH_LEDGER": "postgresql://l@db/app",
        "STATEWATCH_POLICIES": "a.yaml, b",
        "STATEWATCH_MCP": "a=http://a/mcp?x=1,2, b=http://b/mcp",
        "STATEWATCH_REDACT_COLUMNS": "users.ssn,*.card",
        "STATEWATCH_REDACT_KEY": "k",
        "STATEWATCH_RUNS_BY_TRACE": "true",
        "STATEWATCH_RUN": "r-1",
    }
    settings = load_settings(None, {}, environ)
    assert settings.policies == [Path("a.yaml"), Path("b")]
    assert [server.url for server in settings.mcp.values()] == [
        "http://a/mcp?x=1,2",
        "http://b/mcp",
    ]
    assert settings.redact.columns == ["users.ssn", "*.card"]
    assert settings.runs_by_trace


def test_a_file_as_people_write_it(load, tmp_path):
    text = "\ufeff" + LEDGER + "pg-listen: 7000\npolicies: rules\npg_password: 01234\nredact:\n"
    text += "limits: {judge-seconds: 2s}\nmcp: {my-desk: 'http://d/mcp'}\nsigning-key: /k.pem\n"
    settings = load(text.replace("\n", "\r\n"))
    assert settings.pg_listen.port == 7000
    assert (settings.policies, settings.signing_key) == ([tmp_path / "rules"], Path("/k.pem"))
    assert settings.pg_password.get_secret_value() == "01234"
    assert (settings.limits.judge_seconds, settings.mcp["my-desk"].url) == (2, "http://d/mcp")


def test_a_flag_moves_a_server_and_keeps_the_rest(load):
    text = LEDGER + "mcp: {a: {command: [x], env: {A: b}, workflow: w}, b: 'http://b/'}"
    servers = load(text, {"mcp": ["a=http://a/"]}).mcp
    assert (servers["a"].url, servers["a"].command, servers["a"].workflow) == (
        "http://a/",
        None,
        "w",
    )
    assert servers["b"].url == "http://b/"
    assert load(text, {"mcp": {"a": {"command": ["y"]}}}).mcp["a"].env == {"A": "b"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (LEDGER + "polices: a", ":2: unknown key `polices`; did you mean `policies`?"),
        (LEDGER + "limits:\n  judge-second: 1", ":3: unknown key `judge_second`; did you mean"),
        (LEDGER + "mcp:\n  a:\n    urll: x", ":4: unknown key `urll`; did you mean `url`?"),
        (LEDGER + "\npg-listen: nowhere", ":3: `pg_listen`: 'nowhere' is no address"),
        (LEDGER + "pg-listen: 1\npg_listen: 2", ":3: `pg_listen` is given twice"),
        (LEDGER + "limits: 5", ":2: `limits` must be a mapping"),
        (LEDGER + "---\nagent: a", ":3: a config file holds one document"),
        (LEDGER + f"database: [postgresql://a:{SECRET}@db]", ":2: `database` must be"),
        (LEDGER + f"database postgresql://a:{SECRET}@db: x", ":2: unknown key"),
        (LEDGER + f"pg_password: *{SECRET}", ":2: an unknown alias"),
        (LEDGER + f"pg_password: !{SECRET}!x y", ":2: not YAML"),
        (LEDGER + f'pg_password: "{SECRET}', ":2: not YAML"),
        (LEDGER + f"mcp: {{a: 'ftp://u:{SECRET}@h'}}", ":2: `url`: write an http"),
        (f"ledger=postgresql://l:{SECRET}@db", ":1: the config must be a mapping"),
        (LEDGER + "redact: {key: '${KEY}'}", ":2: variables are not expanded; leave `key` out"),
        ("", "give --ledger URL"),
    ],
)
def test_a_mistake_has_its_line_and_no_secret(load, text, complaint):
    with pytest.raises(BadInput) as raised:
        load(text)
    assert complaint in str(raised.value)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "environ", "complaint"),
    [
        ({"mode": "observ"}, {}, "--mode: .* did you mean `observe`"),
        ({"mcp": ["http://a/?b=c"]}, {}, "--mcp: write NAME=URL"),
        ({"mcp": ["a=http://a/", "a=http://b/"]}, {}, "two servers are named `a`"),
        ({}, {"LIMITS_RUN_RECORDS": "0"}, "STATEWATCH_LIMITS_RUN_RECORDS: .* greater than 0"),
    ],
)
def test_a_mistake_names_its_flag_or_variable(load, flags, environ, complaint):
    with pytest.raises(BadInput, match=complaint):
        load(LEDGER, flags, **environ)
