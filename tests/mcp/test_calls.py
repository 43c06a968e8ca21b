"""Calls and their runs: naming, rules, refusals and outcomes."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mcp.support import NEVER_SOLVED, Mcp, messages, text
from tests.support.sidecar import eventually, statewatch

pytestmark = pytest.mark.usefixtures("fresh_tickets")

MAIL = """
version: 1
name: mail
workflows: [mail]
mode: enforce
params: {customer: text}
tools: [send_email, "set_*"]
expect:
  - {name: confirmed-once, tool: send_email}
require:
  - name: only-to-the-customer
    tool: send_email
    check: arguments->>'to' = :customer
    message: Write to the customer alone.
"""
WATCHED = """
version: 1
name: watched
workflows: [watched]
tools: [count]
"""
OPTIONAL = """
version: 1
name: optional
workflows: [optional]
allow: [{tool: send_email, where: "arguments->>'to' like '%@example.com'"}]
"""
CONSENT = """
version: 1
name: consent
workflows: [consent]
mode: enforce
expect: [{name: sent-once, tool: send_if_agreed}]
approve: [{name: needs-a-yes, tool: send_if_agreed}]
"""


@pytest.fixture(scope="module")
def sidecar(serve_desk):
    policies = (NEVER_SOLVED, MAIL, WATCHED, OPTIONAL, CONSENT)
    limits = {"grace_seconds": 0.2, "late_seconds": 0.01}
    return serve_desk(
        *policies, workflows=["support"], check_tool=True, runs_by_trace=True, limits=limits
    )


@pytest.fixture
def desk(sidecar):
    return Mcp(sidecar, "json")


@pytest.fixture
def mail_run(sidecar):
    return sidecar.open("mail", params={"customer": "al@example.com"})


def kinds(run):
    return [finding["kind"] for finding in run["findings"]]


@pytest.mark.parametrize("modern", [False, True])
@pytest.mark.parametrize("server", ["json", "sse"])
def test_a_blocked_commit_overrules_the_servers_success(sidecar, app, server, modern):
    run = sidecar.open()
    result = Mcp(sidecar, server, modern=modern).call("set_status", run, id=1, status="solved")
    assert result.keys() == {"content", "isError", "resultType"}
    assert result["isError"] is True and result["resultType"] == "complete"
    for words in ("failed", "not saved", "never-solved", "will not help"):
        assert words in text(result)
    assert app.sql("select status from tickets where id = 1") == [("open",)]
    (call,) = sidecar.finish(run)["calls"]
    assert (call["is_error"], call["outcome"], call["retryable"]) == (True, "blocked", False)


def test_a_resumed_stream_does_not_bring_the_servers_success_back(sidecar):
    desk = Mcp(sidecar, "resumable")
    calling = desk.calling("set_status", meta={"progressToken": 1}, id=1, status="solved")
    calling["params"]["arguments"]["detach"] = True  # the server, too, closes the stream early
    response = desk.post(calling)
    progress, answer = messages(response)
    assert progress["method"] == "notifications/progress" and answer["result"]["isError"]

    first_id = next(line[3:].strip() for line in response.iter_lines() if line.startswith("id:"))
    resumed = sidecar.http.get(desk.path, headers={**desk.headers, "last-event-id": first_id})
    assert list(messages(resumed)) == [progress, answer]


def test_a_disconnect_does_not_cancel_a_call_of_the_handshake_era(sidecar):
    desk, run = Mcp(sidecar, "resumable"), sidecar.open()
    write = ["update tickets set status = 'hold' where id = 2"]
    with desk.stream(desk.calling("run_sql", run, statements=write, pause=0.3)) as response:
        first_id = next(line[3:].strip() for line in response.iter_lines() if line[:3] == "id:")
    headers = {**desk.headers, "last-event-id": first_id}
    with sidecar.http.stream("GET", desk.path, headers=headers) as resumed:
        assert text(next(messages(resumed))["result"]) == "done"
    judged = sidecar.finish(run)
    assert judged["calls"][0]["outcome"] == "ok" and len(judged["changes"]) == 1


def test_runs_take_turns_and_keep_their_own_writes(sidecar, desk):
    def work(id):
        run = sidecar.open()
        write = [f"update tickets set status = 'hold' where id = {id}"]
        desk.call("run_sql", run, statements=write, pause=0.02)
        return [change["key"]["id"] for change in sidecar.finish(run)["changes"]]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(1, 7))) == [[id] for id in range(1, 7)]


def test_a_call_cancelled_while_it_waits_for_its_turn_is_never_forwarded(sidecar, app):
    desk, first, second = Mcp(sidecar, "sse"), sidecar.open(), sidecar.open()
    waiting = desk.calling("wait", first, label="first")
    queued = desk.calling("set_status", second, id=3, status="hold")
    with desk.stream(waiting), ThreadPoolExecutor() as pool:
        response = pool.submit(desk.post, queued)
        eventually(lambda: sidecar.get(second)["calls"])
        desk.notify("notifications/cancelled", requestId=queued["id"])
        desk.notify("notifications/cancelled", requestId=waiting["id"])
        sidecar.finish(first)
        assert list(messages(response.result())) == []
    assert sidecar.finish(second)["calls"][0]["is_error"]
    assert app.sql("select status from tickets where id = 3") == [("open",)]


def test_a_pools_health_check_leaves_no_trace(sidecar, desk):
    run, before = sidecar.open(), sidecar.metric("statewatch_runs_total")
    statements = ["BEGIN; SELECT 1; COMMIT", "update tickets set status = 'hold' where id = 1"]
    desk.call("run_sql", run, statements=statements)
    judged = sidecar.finish(run)
    assert (len(judged["decisions"]), len(judged["changes"])) == (1, 1)
    assert sidecar.metric("statewatch_runs_total") == before + 1


@pytest.mark.parametrize("way", ["meta", "headers", "trace"])
def test_a_request_opens_an_implicit_run(sidecar, way):
    id, params = uuid.uuid4().hex, {"customer": "al@example.com"}
    meta = {"statewatch/run": id, "statewatch/workflow": "mail", "statewatch/params": params}
    headers = {"Statewatch-Workflow": "mail", "Statewatch-Params": json.dumps(params)}
    if way == "trace":
        headers["traceparent"] = f"00-{id}-00f067aa0ba902b7-01"
    else:
        headers["Statewatch-Run"] = id if way == "headers" else "overruled"
    desk = Mcp(sidecar, "json", headers=headers)
    for _ in range(2):
        desk.call("send_email", meta=meta if way == "meta" else None, to="al@example.com")
    run = sidecar.get(id)
    assert (run["workflow"], run["params"], len(run["calls"])) == ("mail", params, 2)


def test_a_misspelt_workflow_is_refused(desk):
    meta = {"statewatch/workflow": "mial"}
    response = desk.post(desk.calling("send_email", "typo", meta, to="x"))
    assert response.status_code == 400 and "mial" in response.json()["error"]["message"]


def test_a_run_of_another_sidecar_gets_409(app, serve, desk):
    run = serve(app).open()
    assert desk.post(desk.calling("send_email", run, to="x")).status_code == 409


@pytest.mark.parametrize(("times", "found"), [(0, ["missing"]), (1, []), (2, ["extra"])])
def test_the_mail_is_sent_exactly_once(sidecar, desk, mail_run, times, found):
    for _ in range(times):
        desk.call("send_email", mail_run, to="al@example.com")
    assert kinds(sidecar.finish(mail_run)) == found


def test_a_required_rule_stops_a_call_before_it_is_forwarded(sidecar, desk, mail_run):
    result = desk.call("send_email", mail_run, to="eve@example.com")
    assert result["isError"] and "Write to the customer alone." in text(result)
    assert text(desk.call("send_email", mail_run, to="al@example.com")) == "sent to al@example.com"
    assert sidecar.finish(mail_run)["verdict"] == "pass"


@pytest.mark.parametrize(("to", "found"), [("al@example.com", []), ("eve@example.org", ["extra"])])
def test_a_call_that_no_rule_allows_is_extra(sidecar, desk, to, found):
    run = sidecar.open("optional")
    desk.call("send_email", run, to=to)
    assert kinds(sidecar.finish(run)) == found


@pytest.mark.parametrize(
    "value",
    ['"a\\u0000b"', '"\\ud800"', "1e400", "9" * 400, "[" * 600 + "]" * 600],
    ids=["nul", "surrogate", "exponent", "digits", "depth"],
)
def test_odd_names_and_arguments_are_refused_or_recorded_and_break_nothing(
    sidecar, desk, mail_run, value
):
    call = json.dumps(desk.calling("send_email", mail_run, to="ODD")).replace('"ODD"', value)
    assert desk.post(call.encode()).json()["result"]["isError"]
    renamed = call.replace('"send_email"', '"odd\\u0000\\ud800"')
    assert desk.post(renamed.encode()).json()["result"]["isError"]
    assert [call["is_error"] for call in sidecar.finish(mail_run)["calls"]] == [True, True]
    assert sidecar.http.get(f"{sidecar.metrics_url}/readyz").status_code == 200


@pytest.mark.parametrize("modern", [False, True])
@pytest.mark.parametrize("server", ["json", "sse"])
def test_tools_narrows_what_is_seen_and_called(sidecar, app, mail_run, server, modern):
    desk = Mcp(sidecar, server, modern=modern)
    for meta in ({"statewatch/run": mail_run}, {"statewatch/workflow": "mail"}):
        assert desk.tools(meta) == ["set_status", "send_email", "statewatch_check"]
    assert "run_sql" in desk.tools()
    assert desk.call("run_sql", mail_run, statements=["delete from tickets"])["isError"]
    assert app.sql("select count(*) from tickets") == [(9,)]


def test_an_observing_policy_hides_and_refuses_nothing(sidecar, desk):
    run = sidecar.open("watched")
    assert "send_email" in desk.tools({"statewatch/run": run})
    assert not desk.call("send_email", run, to="x")["isError"]
    assert sidecar.finish(run)["calls"][0]["decision"] == "would_block"


def test_the_agent_can_ask_what_it_still_owes(sidecar, desk, mail_run):
    owed = desk.call("statewatch_check", mail_run)
    assert not owed["isError"] and "missing (confirmed-once)" in text(owed)
    desk.call("send_email", mail_run, to="al@example.com")
    assert "owes nothing" in text(desk.call("statewatch_check", mail_run))
    assert [call["tool"] for call in sidecar.finish(mail_run)["calls"]] == ["send_email"]
    assert desk.call("statewatch_check")["isError"]


def test_a_call_that_asks_for_input_is_one_call_and_frees_the_turn(sidecar, app):
    desk, run = Mcp(sidecar, "json", modern=True), sidecar.open("consent")
    assert "held for approval" in text(desk.call("send_if_agreed", run))
    (approval,) = sidecar.get(run)["decisions"][0]["approvals"]
    assert statewatch("approvals", "approve", approval, "--ledger", app.ledger_url).returncode == 0

    asked = desk.call("send_if_agreed", run)
    assert asked["resultType"] == "input_required"
    assert not desk.call("set_status", sidecar.open(), id=1, status="hold")["isError"]
    retry = desk.calling("send_if_agreed", run)
    yes = {"action": "accept", "content": {"agreed": True}}
    retry["params"]["inputResponses"] = dict.fromkeys(asked["inputRequests"], yes)
    retry["params"]["requestState"] = asked.get("requestState")
    assert text(desk.ask(retry)["result"]) == "agreed: True"
    judged = sidecar.finish(run)
    assert [call["outcome"] for call in judged["calls"]] == ["held", "ok"]
    assert judged["verdict"] == "pass"


@pytest.mark.parametrize(
    ("tool", "arguments", "outcome"),
    [
        ("run_sql", ["insert into tickets values (1, 'open')"], "precondition"),
        ("run_sql", ["select 'x'::int"], "invalid_arguments"),
        ("run_sql", ["set statement_timeout = 1", "select pg_sleep(5)"], "transient"),
        ("run_sql", 7, "invalid_arguments"),
        ("no_such_tool", [], "not_found"),
    ],
)
def test_a_failed_call_gets_its_class(sidecar, desk, tool, arguments, outcome):
    run = sidecar.open()
    desk.post(desk.calling(tool, run, statements=arguments))
    (call,) = sidecar.finish(run)["calls"]
    assert (call["outcome"], call["retryable"]) == (outcome, outcome == "transient")
