"""Columns that look like secrets are not stored, also where nothing is configured."""

import psycopg
import pytest

from statewatch.core.credentials import looks_secret
from statewatch.core.records import Column
from statewatch.core.redaction import is_redacted
from tests.released.shop import dump
from tests.support.sidecar import eventually

SCHEMA = """
    create table users (
        id int primary key, name text, password_hash text, api_key bytea, token text
    );
    insert into users values (1, 'ann', 'hunter-old', 'hunter-key', 'ETH');
"""
POLICY = """
version: 1
name: names
workflows: [rename]
mode: enforce
allow: [{table: users, op: update}]
require: [{name: named, table: users, check: new.name <> ''}]
"""
STRONG = """
version: 1
name: passwords
workflows: [reset]
mode: enforce
expect:
  - {table: users, op: update, key: {id: 1}, computed: {password_hash: "'hun' || 'ter-new'"}}
require: [{name: strong, table: users, check: length(new.password_hash) = 10}]
"""


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "passwordHash",
        "hashed_password",
        "password_digest",
        "pwhash",
        "client_secret",
        "APIKey",
        "token",
        "stripe_api_key",
        "secret_access_key",
        "reset_password_token",
        "refresh_token_hash",
    ],
)
def test_these_look_like_secrets(name):
    assert looks_secret(Column(name, "text", "text"))
    assert not looks_secret(Column(name, "boolean", "bool"))


@pytest.mark.parametrize(
    "name",
    ["password_hint", "token_type", "secretary", "page_token", "boarding_pass", "sort_key", "hash"],
)
def test_these_do_not(name):
    assert not looks_secret(Column(name, "text", "text"))


def test_a_secret_is_judged_and_seen_to_change_but_is_not_stored(make_app, serve, command):
    app = make_app(SCHEMA)
    config = {"redact": {"keep_columns": ["users.token"]}, "limits": {"lease_seconds": 2}}
    sidecar = serve(app, POLICY, STRONG, **config)
    run = sidecar.open("reset")
    with sidecar.connect(run) as agent:
        with pytest.raises(psycopg.errors.CheckViolation) as refused:
            agent.execute("update users set password_hash = 'hunter2' where id = 1")
        agent.execute("update users set password_hash = 'hunter-new' where id = 1")
    assert "hunter" not in str(refused.value)
    assert sidecar.finish(run, reply="It is reset.")["verdict"] == "pass"
    wanted = {
        "table": "users",
        "op": "update",
        "key": {"id": 2},
        "values": {"password_hash": "hunter3"},
    }
    unmet = sidecar.finish(sidecar.open("rename", expect=[wanted]))
    assert unmet["verdict"] == "fail"

    [change] = command("runs", "show", run, "--ledger", app.ledger_url, "--json").json()["changes"]
    before, after = change["before"], change["after"]
    assert is_redacted(after["password_hash"]) and after["password_hash"] != before["password_hash"]
    assert (after["api_key"], after["token"]) == (before["api_key"], "ETH")
    assert "It is reset." in command("runs", "show", run, "--ledger", app.ledger_url).out
    found = command("history", "users", "password_hash=hunter-new", "--ledger", app.ledger_url)
    assert "cannot be searched" in found.err

    app.sql("update users set password_hash = 'hunter-old'")
    orphans = [sidecar.open(workflow) for workflow in ("rename", "reset")]
    for orphan, setting in zip(
        orphans, ("name = 'bo'", "password_hash = 'hunter-new'"), strict=True
    ):
        with sidecar.connect(orphan) as agent:
            agent.execute(f"update users set {setting} where id = 1")
    sidecar.process.kill()
    heir = serve(app, POLICY, STRONG, **config)
    verdicts = [eventually(lambda run=run: heir.get(run).get("verdict")) for run in orphans]
    assert verdicts == ["pass", "error"]
    stored = dump(app, "--schema=statewatch")
    assert "hunter" not in stored and b"hunter".hex() not in stored
