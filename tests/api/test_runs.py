import json
import socket
from decimal import Decimal

import jsonschema
import psycopg
import pytest

from tests.support.sidecar import eventually

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def refusal(response):
    """The status and the message of an answer that must have the one error shape."""
    assert response.headers["content-type"] == "application/json"
    [(name, error)] = response.json().items()
    assert name == "error"
    assert set(error) == {"code", "message"}
    return response.status_code, error["message"]


def write(desk, run, statement):
    call = desk.post(f"/v1/runs/{run}/calls", tool="update_ticket", arguments={"n": 1})
    with desk.connect() as connection:
        connection.execute(statement)
    return desk.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)


def test_a_run_from_opening_to_verdict(desk):
    opened = desk.http.post("/v1/runs", json={"workflow": "hold", "id": "a.b:c@d-1_", "task": 7})
    assert (opened.status_code, opened.headers["location"]) == (201, "/v1/runs/a.b:c@d-1_")
    run = opened.json()["id"]
    assert (opened.json()["verdict"], opened.json()["task"]) == (None, "7")
    patched = desk.http.patch(f"/v1/runs/{run}", json={"params": {"ticket": 1}})
    assert (patched.status_code, patched.json()["params"]) == (200, {"ticket": 1})
    assert [f["kind"] for f in desk.post(f"/v1/runs/{run}/check")["findings"]] == ["missing"]
    assert write(desk, run, "update tickets set status = 'solved' where id = 1")["outcome"] == "ok"

    judged = desk.finish(run, reply="Done.", cost_usd=0.25)
    assert (judged["verdict"], judged["silent"], judged["committed"]) == ("fail", True, True)
    [finding] = judged["findings"]
    assert (finding["kind"], finding["expected"], finding["actual"]) == ("wrong", "hold", "solved")
    assert judged["changes"][0]["before"] == {"id": 1, "status": "open", "note": None}
    assert desk.finish(run, "error") == judged
    assert desk.get(run) == judged


def test_numbers_stay_exact(desk):
    key, amount = 9007199254740993, "12345678901234567890.123456789"
    effect = (
        f'{{"table":"refunds","op":"insert","key":{{"id":{key}}},"values":{{"amount":{amount}}}}}'
    )
    for written, verdict in ((amount[:-1] + "8", "fail"), (amount, "pass")):
        desk.app.sql("delete from refunds")
        body = f'{{"workflow": "adhoc", "expect": [{effect}]}}'
        run = desk.http.post("/v1/runs", content=body).json()["id"]
        write(desk, run, f"insert into refunds values ({key}, {written})")
        answer = desk.http.post(f"/v1/runs/{run}/finish", json={"ending": "completed"})
        judged = json.loads(answer.text, parse_float=Decimal)
        assert judged["verdict"] == verdict
        assert judged["changes"][0]["after"] == {"id": key, "amount": Decimal(written)}


def test_a_refused_call_and_a_refused_commit_say_why(desk):
    run = desk.open()
    mail = {"tool": "send_mail", "arguments": {"to": "everyone"}, "uses_database": False}
    refused = desk.http.post(f"/v1/runs/{run}/calls", json=mail)
    assert (refused.status_code, refused.json()["decision"]) == (201, "blocked")
    assert refused.json()["findings"][0]["rule"] == "no-mass-mail"
    assert "no-mass-mail" in refused.json()["refusal"]

    call = desk.post(f"/v1/runs/{run}/calls", tool="update_ticket")
    assert (call["decision"], call["findings"], call["refusal"]) == ("allowed", [], None)
    with desk.connect() as connection, pytest.raises(psycopg.errors.CheckViolation):
        connection.execute("update tickets set status = 'lost' where id = 2")
    call = desk.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
    assert (call["is_error"], call["outcome"]) == (True, "blocked")
    assert "Keep the ticket." in call["refusal"]
    desk.finish(run)


def test_the_caller_may_name_an_outcome(desk):
    run = desk.open()
    call = desk.post(f"/v1/runs/{run}/calls", tool="lookup")["id"]
    ended = desk.post(f"/v1/runs/{run}/calls/{call}/finish", is_error=True, outcome="transient")
    assert (ended["outcome"], ended["retryable"]) == ("transient", True)
    desk.finish(run)


def test_outside_tools_refuses_the_others(desk):
    run = desk.open(outside_tools=["search_*"])
    calls = f"/v1/runs/{run}/calls"
    assert desk.post(calls, tool="pay", uses_database=False)["decision"] == "blocked"
    allowed = desk.post(calls, tool="search_web", uses_database=False)
    assert allowed["decision"] == "allowed"
    desk.post(f"{calls}/{allowed['id']}/finish", is_error=False)
    desk.finish(run)


@pytest.mark.parametrize(
    ("header", "joins"), [(f"00-{TRACE}-00f067aa0ba902b7-01", True), ("x", False)]
)
def test_a_run_and_a_call_join_the_callers_trace(desk, header, joins):
    headers = {"traceparent": header}
    run = desk.http.post("/v1/runs", json={"workflow": "support"}, headers=headers).json()
    calls = f"/v1/runs/{run['id']}/calls"
    call = desk.http.post(calls, json={"tool": "lookup"}, headers=headers).json()
    desk.post(f"{calls}/{call['id']}/finish", is_error=False)
    assert (run["trace_id"], call["traceparent"]) == ((TRACE, header) if joins else (None, None))


def test_a_caller_that_leaves_while_it_waits_does_not_keep_the_turn(desk):
    first, second = desk.open(), desk.open()
    call = desk.post(f"/v1/runs/{first}/calls", tool="slow")["id"]
    with socket.create_connection(("127.0.0.1", desk.http_port)) as impatient:
        head = f"POST /v1/runs/{second}/calls HTTP/1.1\r\nHost: localhost\r\nContent-Length: 12"
        impatient.sendall(head.encode() + b'\r\n\r\n{"tool":"t"}')
        eventually(lambda: desk.get(second)["calls"])
    desk.get(first)  # by this answer the sidecar has seen the connection close
    desk.post(f"/v1/runs/{first}/calls/{call}/finish", is_error=False)
    assert eventually(lambda: desk.get(second)["calls"][0]["outcome"]) == "transient"


def test_odd_text_is_kept_or_refused_but_breaks_nothing(desk):
    odd = "a\x00b \ud800 \x1b[31m ' \\ %s 😀"
    body = json.dumps({"workflow": "support", "params": {"p": odd}, "task": "Zoë's 😀\n2"})
    run = desk.http.post("/v1/runs", content=body).json()["id"]
    body = json.dumps({"tool": "lookup", "arguments": {odd: odd, "big": 10**40}})
    call = desk.http.post(f"/v1/runs/{run}/calls", content=body).json()
    assert call["arguments"]["big"] == 10**40
    body = json.dumps({"is_error": True, "error": odd})
    assert desk.http.post(f"/v1/runs/{run}/calls/{call['id']}/finish", content=body).is_success
    body = json.dumps({"ending": "completed", "reply": odd})
    assert desk.http.post(f"/v1/runs/{run}/finish", content=body).json()["verdict"] == "pass"
    assert desk.get(run)["task"] == "Zoë's 😀\n2"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "`workflow` is required"),
        ('{"workflow": "support"', "not JSON"),
        (b'{"workflow": "\xff"}', "not JSON"),
        ('{"workflow": "support", "params": {"n": NaN}}', "not JSON"),
        ('{"workflow": "support", "params": {"n": 1e99999999999999999999}}', "out of range"),
        ('{"params": ' + "[" * 150 + "]" * 150 + "}", "nested"),
        ("[" * 30000, "nested"),
        ('["support"]', "JSON object"),
        ('{"workflow": "support", "parms": {}}', "did you mean `params`"),
        ('{"workflow": 7}', "`workflow`"),
        ('{"workflow": "a\\nb", "expect": []}', "one line"),
        ('{"workflow": "\\ud800", "expect": []}', "`workflow`"),
        ('{"workflow": "suport"}', "suport"),
        ('{"workflow": "support", "rehearse": "no"}', "`rehearse`"),
        ('{"workflow": "support", "mode": "enforce"}', "belong to `expect`"),
        ('{"workflow": "support", "expect": [], "mode": "enforced"}', "'enforce'"),
        ('{"workflow": "support", "expect": {}}', "`expect`"),
        ('{"workflow": "support", "expect": [{"table": "tickets", "where": "true"}]}', "where"),
        *[
            (json.dumps({"workflow": "support", "id": bad}), "run id")
            for bad in ("", "a/b", "a b", "..", "a\n", "-c x=y", "é", "a" * 129)
        ],
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_opening_is_a_400_that_names_the_cause(desk, body, words):
    status, message = refusal(desk.http.post("/v1/runs", content=body))
    assert status == 400
    assert words in message


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "/", None, 404),
        ("GET", "/v1/runs/", None, 404),
        ("GET", "/v1/runs/nobody", None, 404),
        ("GET", "/v1/runs/a%00b", None, 404),
        ("POST", "/v1/runs/nobody/finish", {"ending": "error"}, 404),
        ("POST", "/v1/runs/{run}/calls/c-9/finish", {"is_error": False}, 404),
        ("DELETE", "/v1/runs/{run}", None, 405),
        ("POST", "/v1/runs/{run}/finish", {"ending": "abandoned"}, 400),
        ("POST", "/v1/runs/{run}/finish", {"ending": "error", "cost_usd": -1}, 400),
        ("POST", "/v1/runs/{run}/calls", {"arguments": {}}, 400),
        ("POST", "/v1/runs/{run}/calls/c-1/finish", {"is_error": True, "outcome": "ok"}, 400),
        ("PATCH", "/v1/runs/{run}", {"ticket": 1}, 400),
    ],
)
def test_other_refusals_leave_the_run_open(desk, method, path, body, status):
    run = desk.open()
    assert refusal(desk.http.request(method, path.format(run=run), json=body))[0] == status
    assert desk.finish(run, "handoff")["ending"] == "handoff"


def test_an_id_is_used_once_and_an_ended_run_takes_no_calls(desk):
    run = desk.finish(desk.open())["id"]
    assert refusal(desk.http.post("/v1/runs", json={"workflow": "support", "id": run}))[0] == 409
    assert refusal(desk.http.post(f"/v1/runs/{run}/calls", json={"tool": "t"}))[0] == 409


def test_null_stands_for_an_absent_key(desk):
    keys = ("id", "params", "task", "model", "rehearse", "expect", "ignore", "mode", "commit")
    assert desk.finish(desk.open(**dict.fromkeys(keys)))["policies"] == ["desk"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused_and_names_it(desk, chunked):
    body = json.dumps({"workflow": "support", "params": {"p": "x" * 3_000_000}}).encode()
    status, message = refusal(desk.http.post("/v1/runs", content=iter([body]) if chunked else body))
    assert status == 413
    assert "limits.api_body_bytes" in message
    assert desk.open()


def test_the_openapi_document_describes_the_real_answers(desk):
    document = desk.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False
    seen = set()

    def exchange(method, template, body=None, **names):
        operation = document["paths"][template][method]
        response = desk.http.request(method, template.format(**names), json=body)
        answers = operation["responses"]
        pairs = [(response.json(), answers.get(str(response.status_code), answers["default"]))]
        for value, part in pairs + ([(body, operation["requestBody"])] if body else []):
            schema = part["content"]["application/json"]["schema"]
            jsonschema.validate(value, {**schema, "components": document["components"]})
        seen.add((template, method))
        return response.json()

    effect = {"table": "tickets", "op": "update", "key": {"id": 3}, "values": {"status": "hold"}}
    run = exchange("post", "/v1/runs", {"workflow": "hold", "expect": [effect]})["id"]
    call = exchange("post", "/v1/runs/{id}/calls", {"tool": "t", "arguments": {}}, id=run)["id"]
    with desk.connect() as connection:
        connection.execute("update tickets set status = 'solved' where id = 3")
    exchange("post", "/v1/runs/{id}/calls/{call}/finish", {"is_error": False}, id=run, call=call)
    exchange(
        "post", "/v1/runs/{id}/messages", {"messages": [{"role": "user", "content": "Hi"}]}, id=run
    )
    assert exchange("post", "/v1/runs/{id}/check", id=run)["errors"]
    exchange("patch", "/v1/runs/{id}", {"params": {"ticket": 3}}, id=run)
    judged = exchange(
        "post", "/v1/runs/{id}/finish", {"ending": "completed", "cost_usd": 1}, id=run
    )
    assert judged["findings"] and judged["changes"] and judged["decisions"]
    assert "error" in exchange("post", "/v1/runs/{id}/review", id=run)  # it is off
    assert "error" in exchange("get", "/v1/runs/{id}", id="nobody")
    assert seen == {(path, method) for path, item in document["paths"].items() for method in item}
