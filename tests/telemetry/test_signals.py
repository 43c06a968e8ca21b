"""What a real sidecar tells an OTLP receiver, a scraper and its log."""

import gzip
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from statewatch.config.settings import Settings
from statewatch.core.model import Call, Decision, Finding, Run
from statewatch.core.redaction import Redaction
from statewatch.demo.agent import Desk
from statewatch.telemetry.traces import trace_listener
from tests.support.sidecar import eventually

SCHEMA = """
create table tickets (id int primary key, status text);
insert into tickets values (1, 'open');
"""
POLICIES = (
    """
version: 1
name: waiting
workflows: [support]
expect:
  - {name: ticket-waits, table: tickets, values: {status: hold}}
""",
    """
version: 1
name: guard
mode: enforce
require:
  - {name: never-purged, table: tickets, check: new.status not like 'purged%'}
approve:
  - {name: outgoing-mail, tool: mail}
""",
)
AGENT_SPAN = "b7ad6b7169203331"


class Receiver(ThreadingHTTPServer):
    """OTLP over HTTP, decoded with the protocol's own message definitions."""

    def __init__(self):
        self.requests = []
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Content-Encoding"] == "gzip":
                body = gzip.decompress(body)
            assert self.path == "/v1/traces"
            self.server.requests.append(ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    def spans(self, run):
        return {
            span.name: span
            for request in list(self.requests)
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if attributes(span)["statewatch.run.id"] == run
        }

    def whole(self, run):
        eventually(lambda: "invoke_agent desk" in self.spans(run))
        return self.spans(run)


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def events(span, name):
    return [attributes(event) for event in span.events if event.name == name]


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module, receiver):
    return serve_module(
        make_module_app(SCHEMA),
        *POLICIES,
        agent="desk",
        mcp={
            "desk": {"command": [sys.executable, str(Path(__file__).with_name("tool_server.py"))]}
        },
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "20"},
    )


def play(sidecar, status, flags="01", **context):
    """A run of one call, within the agent's trace."""
    trace = uuid4().hex
    context["traceparent"] = f"00-{trace}-{AGENT_SPAN}-{flags}"
    run = sidecar.http.post("/v1/runs", json={"workflow": "support"}, headers=context).json()["id"]
    answer = Desk(sidecar.url, {"Statewatch-Run": run}).call("update_ticket", status=status)
    sidecar.finish(run)
    return run, trace, answer


def lines(sidecar, run):
    entries = [json.loads(line) for line in sidecar.log().splitlines()]
    return {entry["event"]: entry for entry in entries if entry.get("run") == run}


def test_a_silent_failure_can_be_followed_through_every_signal(sidecar, receiver):
    run, trace, answer = play(sidecar, "private-words")

    spans = receiver.whole(run)
    whole, call = spans["invoke_agent desk"], spans["tools/call update_ticket"]
    commit = spans["statewatch.commit"]
    assert {span.trace_id.hex() for span in spans.values()} == {trace}
    assert whole.parent_span_id.hex() == AGENT_SPAN
    assert (call.parent_span_id, commit.parent_span_id) == (whole.span_id, call.span_id)
    assert answer.text == f"00-{trace}-{call.span_id.hex()}-01"
    assert events(whole, "gen_ai.evaluation.result") == [
        {
            "gen_ai.evaluation.name": "state_correctness",
            "gen_ai.evaluation.score.label": "fail",
            "gen_ai.evaluation.score.value": 0.0,
            "gen_ai.evaluation.explanation": "wrong: waiting/ticket-waits",
        }
    ]

    scraped = sidecar.http.get(
        f"{sidecar.metrics_url}/metrics", headers={"Accept": "application/openmetrics-text"}
    ).text
    assert f'# {{run_id="{run}",trace_id="{trace}"}} 1.0' in scraped
    assert sidecar.metric("statewatch_tool_calls_total", tool="update_ticket", outcome="ok") >= 1

    ended = lines(sidecar, run)["run ended"]
    assert (ended["level"], ended["silent"], ended["trace_id"]) == ("warning", True, trace)
    assert ended["findings"][0]["rule"] == "ticket-waits"
    assert "private-words" not in str(receiver.requests) + scraped + sidecar.log()


@pytest.mark.parametrize("flags", ["00", "02"])
def test_an_exemplar_names_no_trace_that_was_not_sampled(sidecar, receiver, flags):
    run, trace, _ = play(sidecar, f"unsampled-{flags}", flags)
    scraped = sidecar.http.get(
        f"{sidecar.metrics_url}/metrics", headers={"Accept": "application/openmetrics-text"}
    ).text
    assert f'# {{run_id="{run}"}} 1.0' in scraped and trace not in scraped
    receiver.whole(play(sidecar, f"sampled-after-{flags}")[0])
    assert receiver.spans(run) == {}


def test_spans_keep_the_tracestate_and_have_the_conventions_attributes(sidecar, receiver):
    run, _, _ = play(sidecar, "with-state", tracestate="ot=th:0,vendor=a")
    spans = receiver.whole(run)
    assert [span.trace_state for span in spans.values()] == ["ot=th:0,vendor=a"] * 3
    whole, call = (attributes(spans[n]) for n in ("invoke_agent desk", "tools/call update_ticket"))
    assert (whole["gen_ai.provider.name"], whole["error.type"]) == ("unknown", "fail")
    assert call["jsonrpc.request.id"] and "error.type" not in call


@pytest.mark.parametrize(
    ("own", "given"),
    [
        ({}, "of=run"),
        ({"traceparent": f"00-{'1' * 32}-{AGENT_SPAN}-01", "tracestate": "of=call"}, "of=call"),
        ({"traceparent": f"00-{'2' * 32}-{AGENT_SPAN}-01"}, "none"),
    ],
)
def test_the_tool_server_gets_the_tracestate_of_its_trace(sidecar, receiver, own, given):
    context = {"traceparent": f"00-{uuid4().hex}-{AGENT_SPAN}-01", "tracestate": "of=run"}
    body = {"workflow": "support", "model": "openai/gpt-4o"}
    run = sidecar.http.post("/v1/runs", json=body, headers=context).json()["id"]
    assert Desk(sidecar.url, {"Statewatch-Run": run, **own}).call("tracestate").text == given
    sidecar.finish(run)
    assert attributes(receiver.whole(run)["invoke_agent desk"])["gen_ai.provider.name"] == "openai"


def test_a_json_rpc_error_is_named_by_its_code(sidecar, receiver):
    run = sidecar.open()
    params = {"name": "refuse", "arguments": {}}
    request = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
    sidecar.http.post("/mcp/desk", json=request, headers={"Statewatch-Run": run})
    sidecar.finish(run)
    call = attributes(receiver.whole(run)["tools/call refuse"])
    assert call["error.type"] == call["rpc.response.status_code"] == "-32602"
    assert call["jsonrpc.request.id"] == "7"


def test_a_blocked_commit_shows_in_every_signal(sidecar, receiver):
    labels = {"policy": "guard", "rule": "never-purged", "decision": "blocked"}
    before = sidecar.metric("statewatch_blocks_total", **labels)
    run, _, answer = play(sidecar, "purged-privately")
    assert answer.is_error

    spans = receiver.whole(run)
    assert attributes(spans["statewatch.commit"])["statewatch.decision"] == "blocked"
    assert attributes(spans["tools/call update_ticket"])["statewatch.outcome"] == "blocked"
    assert sidecar.metric("statewatch_blocks_total", **labels) == before + 1
    assert lines(sidecar, run)["commit decided"]["decision"] == "blocked"
    assert "privately" not in str(receiver.requests) + sidecar.log()


def test_a_call_with_its_own_context_hangs_under_the_agents_span(sidecar, receiver):
    run, trace = sidecar.open(), uuid4().hex
    headers = {"Statewatch-Run": run, "traceparent": f"00-{trace}-{AGENT_SPAN}-01"}
    Desk(sidecar.url, headers).call("update_ticket", status="hold")
    sidecar.finish(run)
    spans = receiver.whole(run)
    call = spans["tools/call update_ticket"]
    assert (call.trace_id.hex(), call.parent_span_id.hex()) == (trace, AGENT_SPAN)
    assert [link.span_id for link in call.links] == [spans["invoke_agent desk"].span_id]


def test_background_writes_are_counted_but_only_trouble_is_logged_or_traced(sidecar, receiver):
    with sidecar.connect() as connection:
        connection.execute("update tickets set status = 'fine'")
        with pytest.raises(psycopg.errors.CheckViolation):
            connection.execute("update tickets set status = 'purged'")
    assert sidecar.metric("statewatch_commits_total", workflow="unattributed") == 2
    [entry] = [json.loads(line) for line in sidecar.log().splitlines() if "unattributed" in line]
    assert entry["decision"] == "blocked"
    assert set(receiver.whole(entry["run"])) == {"invoke_agent desk", "statewatch.commit"}
    assert str(receiver.requests).count('"unattributed"') == 1


def test_each_gauge_follows_what_it_measures(sidecar):
    def rises(name, cause):
        scraped = sidecar.http.get(f"{sidecar.metrics_url}/metrics").text
        assert f'statewatch_{name}{{agent="desk"}} 0.0' in scraped
        cause()
        eventually(lambda: sidecar.metric(f"statewatch_{name}") == 1)

    rises("open_runs", lambda: sidecar.open(id="r-gauge"))
    rises("held_transactions", lambda: sidecar.open(rehearse=True))
    rises(
        "pending_approvals",
        lambda: sidecar.post("/v1/runs/r-gauge/calls", tool="mail", arguments={}),
    )
    rises("policies_stale", lambda: (sidecar.policy_folder / "broken.yaml").write_text("name: ["))
    table = f"create table late (id int); grant insert on late to {sidecar.app.role}"
    rises("unwatched_tables", lambda: sidecar.app.sql(table))


def test_content_is_traced_when_asked_for_and_still_redacted(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/v1/traces")
    redaction = Redaction(b"key", arguments=["card"])
    listener = trace_listener(Settings(ledger="unused", trace_content=True), redaction)
    run, call = (
        Run("r-content", "desk", "odd\ud800"),
        Call("c-1", 1, "pay", {"card": "4111", "n": 2}),
    )
    findings = [Finding("wrong", "p", "r", "the total is 2")]
    listener.run_opened(run)
    listener.call_started(run, call)
    listener.decided(run, Decision("d", "commit", "blocked", call, findings=findings))
    listener.call_finished(run, call)
    listener.run_ended(run)
    listener.close()

    spans = receiver.whole(run.id)
    arguments = json.loads(attributes(spans["tools/call pay"])["gen_ai.tool.call.arguments"])
    assert arguments == {"card": redaction.digest("4111"), "n": 2}
    [finding] = events(spans["statewatch.commit"], "statewatch.finding")
    assert finding["statewatch.message"] == "the total is 2"


def test_a_collector_that_never_answers_holds_up_neither_runs_nor_shutdown(make_app, serve):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",  # anything that waits for it fails the test
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        }
        sidecar = serve(make_app(SCHEMA), *POLICIES, env=env)
        for _ in range(10):
            run = sidecar.open()
            with sidecar.connect(run) as connection:
                connection.execute("update tickets set status = 'hold'")
            assert sidecar.finish(run)["verdict"] == "pass"
        deaf.settimeout(30)
        with deaf.accept()[0] as stuck:
            assert stuck.recv(4) == b"POST"
            sidecar.process.terminate()
            assert sidecar.process.wait(25) == 0


@pytest.mark.parametrize(
    "env",
    [
        {"OTEL_SERVICE_NAME": "desk"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_without_export_the_sdk_is_not_even_imported(env):
    program = (
        "import sys; from statewatch.telemetry.traces import trace_listener;"
        "print(trace_listener(None, None), 'opentelemetry.sdk' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout == "None False\n", done.stderr


@pytest.mark.parametrize(
    "mistake", [("OTEL_TRACES_EXPORTER", "pigeon"), ("OTEL_BSP_MAX_QUEUE_SIZE", "-1")]
)
def test_a_mistake_in_the_variables_costs_only_the_traces(mistake, monkeypatch, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv(*mistake)
    assert trace_listener(Settings(ledger="unused"), Redaction()) is None
