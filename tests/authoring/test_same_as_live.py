"""`policy test` and a live sidecar give each case the same decisions and verdict."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

from statewatch.authoring.cases import find_suites
from statewatch.authoring.testing import run_cases
from statewatch.core import jsontext
from statewatch.core.yamlfile import as_json
from statewatch.ledger import approvals

PACKS = Path(__file__).parents[2] / "policies"
IN_CI = ["guardrails/policy_test.yaml", "retail/policy_test.yaml", "store/intents_test.yaml"]


class LiveCases:
    """Plays a suite's cases through the run API and the gate."""

    def __init__(self, suite, app, sidecar):
        self.suite, self.app, self.sidecar = suite, app, sidecar
        self.owner = psycopg.connect(app.owner_url, autocommit=True)
        self.owner.execute(
            "set timezone = 'UTC'; set search_path = setup, public"
        )  # for its helpers
        listed = "select oid::regclass::text from pg_class where relkind = 'r' and relnamespace = "
        self.tables = [name for (name,) in self.owner.execute(f"{listed} 'public'::regnamespace")]

    def play(self, case):
        self.owner.execute(f"truncate {', '.join(self.tables)} restart identity")
        self.owner.execute("drop schema if exists setup cascade; create schema setup")
        self.owner.execute("grant usage on schema setup to public")
        for start in (self.suite.spec, case):
            self._prepare(start)
        params = as_json(self.suite.spec.params | case.params)
        run = self._post("/v1/runs", workflow=self.suite.workflow_of(case), params=params)["id"]
        retried = set()
        for call in case.calls:
            if call.intents is not None:
                self.sidecar.http.patch(f"/v1/runs/{run}", json={"intents": as_json(call.intents)})
            self._call(run, call)
            while call.approved and (last := self._awaiting_approval(run)):
                retried.add(last["id"])
                self._call(run, call)
        judged = self.sidecar.finish(run, reply=case.reply, intents=as_json(case.intents))
        decisions = [each["decision"] for each in judged["decisions"] if each["id"] not in retried]
        return decisions, judged["verdict"]

    def _prepare(self, start):
        for table, rows in start.given.items():
            for row in rows:
                columns = sql.SQL(", ").join(map(sql.Identifier, row))
                insert = sql.SQL(
                    "insert into {0} ({1}) overriding system value "
                    "select {1} from json_populate_record(null::{0}, %s)"
                ).format(sql.Identifier(table), columns)
                self.owner.execute(insert, [jsontext.dumps(as_json(row)).decode()])
        self.owner.execute(start.setup)
        serials = (
            "select pg_get_serial_sequence(table_name, column_name), table_name, column_name "
            "from information_schema.columns where table_schema = 'public' "
            "and (is_identity = 'YES' or column_default like 'nextval%')"
        )
        for sequence, table, column in self.owner.execute(serials).fetchall():
            self.owner.execute(f"select setval('{sequence}', max({column})) from {table}")

    def _call(self, run, written):
        calls = f"/v1/runs/{run}/calls"
        call = self._post(calls, tool=written.tool, arguments=as_json(written.arguments))
        if call["refusal"]:
            return
        failed = True
        with suppress(psycopg.Error), self.sidecar.connect() as connection:
            connection.execute("set search_path = public, setup")
            for transaction in written.sql:
                connection.execute(transaction)
            failed = False
        self._post(f"{calls}/{call['id']}/finish", is_error=failed or written.is_error)

    def _awaiting_approval(self, run):
        """Say yes to the run's last decision, if it waits for that."""
        last = self.sidecar.get(run)["decisions"][-1]
        if last["decision"] != "held":
            return None
        with psycopg.connect(self.app.ledger_url, autocommit=True) as ledger:
            for approval in last["approvals"]:
                approvals.decide(ledger, approval, approve=True, by="test", reason=None)
        return last

    def _post(self, path, **body):
        response = self.sidecar.http.post(path, content=jsontext.dumps(body))
        assert response.is_success, response.text
        return response.json()


def both_ways(path, make_app, serve):
    [suite] = find_suites([path])
    tested = run_cases([path], make_app(install=False).owner_url)["cases"]
    app = make_app(suite.schema_sql())
    texts = [policy.text for policy in suite.policies.policies]
    live = LiveCases(suite, app, serve(app, *texts, workflows=["chat"]))
    with live.owner:
        played = {case.name: live.play(case) for case in suite.spec.cases}
    assert {case["name"]: (case["decisions"], case["verdict"]) for case in tested} == played
    return played


def pack_files():
    for path in sorted(PACKS.glob("*/*_test.yaml")):
        name = str(path.relative_to(PACKS))
        yield pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.long])


@pytest.mark.parametrize("cases", list(pack_files()))
def test_every_case_of_a_pack(cases, make_app, serve):
    played = both_ways(PACKS / cases, make_app, serve)
    assert len({str(result) for result in played.values()}) > 1


def write(folder, **files):
    folder.mkdir()
    for name, text in files.items():
        (folder / (f"{name}.sql" if name == "schema" else f"{name}.yaml")).write_text(text)
    return folder


def test_a_held_run_with_one_commit_that_cannot_be_judged(tmp_path, make_app, serve):
    folder = write(
        tmp_path / "pack",
        schema="create table notes (id int primary key, body text)",
        policy="""{version: 1, name: p, mode: enforce, commit: per_run,
            require: [{table: notes, check: "new.body::int > 0"}]}""",
        policy_test="""
        cases:
          - name: then a good one
            calls:
              - {tool: note, sql: "insert into notes values (1, 'x')"}
              - {tool: note, sql: "insert into notes values (1, '7')"}
        """,
    )
    assert both_ways(folder, make_app, serve) == {
        "then a good one": (["error", "allowed"], "error")
    }


PLANS_SERVER = """
import json, sys
seats = 1
for line in sys.stdin:
    asked = json.loads(line)
    params = asked.get("params", {})
    seats = params.get("arguments", {}).get("seats", seats)
    result = {"content": [], "structuredContent": {"id": "a", "seats": seats}}
    if asked["method"] == "initialize":
        result = {**params, "serverInfo": params["clientInfo"]}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.mark.parametrize(
    ("check", "due"),
    [
        ("new.seats <= 5", (["would_block"], "fail")),
        ("(select count(*) from plans) > 0", (["error"], "error")),  # it is not in PostgreSQL
    ],
)
def test_a_rule_on_a_probed_table(tmp_path, make_app, serve, check, due):
    rule = {"table": "plans", "check": check}
    policy = json.dumps({"version": 1, "name": "p", "mode": "enforce", "require": [rule]})
    folder = write(
        tmp_path / "pack",
        schema="create table plans (id text primary key, seats int)",
        policy=policy,
        policy_test="""
        probed: plans
        given: {plans: [{id: a, seats: 1}]}
        cases: [{name: too many, calls: [{tool: set_plan, sql: update plans set seats = 9}]}]
        """,
    )
    [tested] = run_cases([folder], make_app(install=False).owner_url)["cases"]

    server = {
        "command": [sys.executable, "-c", PLANS_SERVER],
        "uses_database": False,
        "tables": {"plans": {"key": "id", "columns": {"id": "text", "seats": "integer"}}},
        "probes": [{"tool": "set_plan", "table": "plans", "read": "get_plan"}],
    }
    sidecar = serve(make_app(), policy, mcp={"crm": server})
    run = sidecar.open()
    headers = {"statewatch-run": run, "accept": "application/json, text/event-stream"}
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    setting = {"name": "set_plan", "arguments": {"seats": 9}}
    for method, params in [("initialize", hello), ("tools/call", setting)]:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        answer = sidecar.http.post("/mcp/crm", json=message, headers=headers).raise_for_status()
        headers |= {k: v for k, v in answer.headers.items() if k == "mcp-session-id"}
    judged = sidecar.finish(run)
    live = [decision["decision"] for decision in judged["decisions"]], judged["verdict"]
    assert (tested["decisions"], tested["verdict"]) == live == due
