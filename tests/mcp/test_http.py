"""What passes between an HTTP client and an HTTP server, seen from both ends."""

import json
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from statewatch.database.cluster import free_port
from tests.mcp.support import Mcp, messages, text, verdict_now
from tests.support.sidecar import eventually

LIMIT = 3_000_000
POLICY = """
version: 1
name: narrow
mode: enforce
tools: [work]
require: [{name: exact, tool: work, check: "coalesce(arguments->>'amount', '') <> '0.1'"}]
"""
EVENTS = {"Content-Type": "text/event-stream"}


def result_for(request, words="done"):
    result = {"content": [{"type": "text", "text": words}]}
    return json.dumps({"jsonrpc": "2.0", "id": request.message["id"], "result": result}, indent=1)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.message = json.loads(self.body or "{}")
        self.server.heard.append({"verb": self.command, **vars(self)})
        self.server.script(self)

    do_GET = do_POST = do_DELETE = handle_any

    def reply(self, status, body="", headers=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def hang_up(self):
        self.close_connection = True

    def log_message(self, *_):
        pass


def answer_plainly(request):
    request.reply(200, result_for(request))


def listen(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.script = [], answer_plainly
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def listener():
    yield from listen()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For localhost, with its key."""
    key, name = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=localhost"),
    )
    life = datetime.now(UTC) - timedelta(days=1), datetime.now(UTC) + timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *life)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(builder.sign(key, SHA256()).public_bytes(Encoding.PEM) + private)
    return path


@pytest.fixture(scope="module")
def secure(certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    yield from listen(tls)


@pytest.fixture
def server(listener):
    listener.heard, listener.script = [], answer_plainly
    return listener


@pytest.fixture(scope="module")
def sidecar(serve_module, app, listener, secure, certificate):
    servers = {
        "tools": {"url": f"http://127.0.0.1:{listener.server_port}/mcp?key=1"},
        "down": {"url": f"http://127.0.0.1:{free_port()}/mcp?key=hush"},
    }
    servers["secure"] = {"url": f"https://al:p%40ss@localhost:{secure.server_port}/mcp"}
    servers["misnamed"] = {"url": f"https://127.0.0.1:{secure.server_port}/mcp"}
    limits = {"mcp_message_bytes": LIMIT, "call_seconds": 2, "grace_seconds": 0.1}
    started = serve_module(
        app,
        POLICY,
        mcp=servers,
        limits=limits,
        http_token="door-token",
        env={"SSL_CERT_FILE": str(certificate)},
    )
    started.http.headers["Statewatch-Token"] = "door-token"
    return started


@pytest.fixture
def client(sidecar, server):
    return Mcp(sidecar, "tools", handshake=False, headers={"Mcp-Session-Id": "s-1"})


def only_call(sidecar, run):
    (call,) = sidecar.finish(run)["calls"]
    return call


def test_headers_and_bytes_pass_both_ways_but_the_doors_token_does_not(client, server):
    answer = '{ "jsonrpc":"2.0", "id":1, "result":{"n":1.10} }'
    server.script = lambda request: request.reply(200, answer, {"X-Server": "yes"})
    body = b'{ "jsonrpc":"2.0", "id":1, "method":"vendor/thing", "params":{"n":2.50} }'
    response = client.post(body, authorization="Bearer callers-own", cookie="a=b")
    assert (response.text, response.headers["x-server"]) == (answer, "yes")
    (heard,) = server.heard
    assert (heard["body"], heard["path"]) == (body, "/mcp?key=1")
    assert heard["headers"]["authorization"] == "Bearer callers-own"
    assert (heard["headers"]["cookie"], heard["headers"]["mcp-session-id"]) == ("a=b", "s-1")
    assert "door-token" not in str(heard["headers"])


def test_the_trace_goes_on_in_meta_and_in_the_header(client, server):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    client.call("work", meta={"traceparent": f"00-{trace}-00f067aa0ba902b7-01", "mine": 1})
    meta = server.heard[0]["message"]["params"]["_meta"]
    assert trace in meta["traceparent"] and meta["mine"] == 1
    assert server.heard[0]["headers"]["traceparent"] == meta["traceparent"]


@pytest.mark.parametrize(("amount", "refused"), [("0.1", True), ("0.1000000000000000001", False)])
def test_rules_and_the_server_get_numbers_exactly(client, server, amount, refused):
    body = json.dumps(client.calling("work", amount="N")).replace('"N"', amount).encode()
    assert client.post(body).json()["result"].get("isError", False) is refused
    assert refused or amount.encode() in server.heard[0]["body"]


@pytest.mark.parametrize(
    ("origin", "status"),
    [("https://evil.example", 403), ("null", 403), ("http://localhost:3000", 200)],
)
def test_the_origin_is_checked(client, server, origin, status):
    assert client.post(client.calling("work"), origin=origin).status_code == status
    assert bool(server.heard) == (status == 200)


CALL = '"jsonrpc":"2.0","id":1,"method":"tools/call"'


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (f'[{{{CALL},"params":{{"name":"drop"}}}}]', {}),
        (f'{{{CALL},"params":{{"name":"drop","name":"work"}}}}', {}),
        (f'{{{CALL},"params":{{"name":"work","Name":"drop"}}}}', {}),
        (f'{{{CALL},"params":{{"name":"work","arguments":{{"amount":0.1,"amount":2}}}}}}', {}),
        (f'{{{CALL},"method":"ping","params":{{"name":"drop"}}}}', {}),
        ('{"jsonrpc":"2.0","id":1,"method":"ping","METHOD":"tools/call"}', {}),
        ('{"jsonrpc":"2.0","method":"tools/call","params":{"name":"drop"}}', {}),
        (f'{{{CALL},"params":{{"name":"work"}}}}', {"Mcp-Name": "drop"}),
        ('{"jsonrpc":"2.0","id":1,"method":"ping"}', {"Mcp-Method": "tools/call"}),
    ],
)
def test_a_message_that_can_be_read_two_ways_is_not_forwarded(client, server, body, headers):
    response = client.post(body.encode(), **headers)
    assert response.status_code == 400 and "statewatch" in response.json()["error"]["message"]
    assert server.heard == []


def test_the_client_gets_the_404_of_a_forgotten_session_and_the_run_goes_on(
    sidecar, client, server
):
    run, working = sidecar.open(), server.script
    server.script = lambda request: request.reply(404, "no session")
    response = client.post(client.calling("work", run))
    assert (response.status_code, response.text) == (404, "no session")
    server.script = working
    assert text(client.call("work", run)) == "done"
    assert [call["outcome"] for call in sidecar.finish(run)["calls"]] == ["transient", "ok"]


def test_a_demand_for_credentials_passes(client, server):
    server.script = lambda request: request.reply(401, "", {"WWW-Authenticate": "Bearer x=1"})
    response = client.post(client.calling("work"))
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer x=1")


def test_get_and_delete_pass(sidecar, client, server):
    event = 'id: 9\ndata: {"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n\n'
    server.script = lambda request: request.reply(200, event, EVENTS)
    assert sidecar.http.get(client.path, headers={"last-event-id": "8"}).text == event
    server.script = lambda request: request.reply(405)
    assert sidecar.http.delete(client.path, headers=client.headers).status_code == 405
    assert [heard["verb"] for heard in server.heard] == ["GET", "DELETE"]
    assert server.heard[0]["headers"]["last-event-id"] == "8"


def test_a_redirect_is_followed_only_within_the_server(client, server):
    server.script = lambda request: (
        request.reply(200, result_for(request))
        if request.path == "/mcp/"
        else request.reply(307, "", {"Location": "/mcp/"})
    )
    assert text(client.call("work")) == "done"
    elsewhere = {"Location": f"http://localhost:{server.server_port}/mcp/"}
    server.heard, server.script = [], lambda request: request.reply(307, "", elsewhere)
    assert "correct its `url`" in text(client.call("work"))
    assert len(server.heard) == 1


@pytest.mark.parametrize(
    "script", [Handler.hang_up, lambda request: request.reply(200, ": nothing\n\n", EVENTS)]
)
def test_a_call_whose_answer_is_lost_is_never_sent_again(sidecar, client, server, script):
    client.call("work")  # leaves a kept-alive connection, on which libraries like to retry
    run, server.heard, server.script = sidecar.open(), [], script
    result = client.call("work", run)
    assert result["isError"] and "may have taken effect" in text(result)
    assert len(server.heard) == 1
    assert only_call(sidecar, run)["retryable"]


def test_a_connection_that_the_server_closed_when_idle_costs_nothing(client, server):
    server.script = lambda request: (request.reply(200, result_for(request)), request.hang_up())
    for _ in range(3):
        assert text(client.call("work")) == "done"
        time.sleep(0.2)


def test_a_server_that_is_down(sidecar):
    down, run = Mcp(sidecar, "down", handshake=False), sidecar.open()
    result = down.call("work", run)
    assert result["isError"] and "A retry can help. Nothing was done." in text(result)
    assert only_call(sidecar, run)["outcome"] == "transient"
    assert "cannot be reached" in down.ask(down.message("tools/list"))["error"]["message"]
    assert sidecar.http.get(down.path).status_code == 502
    assert "hush" not in sidecar.log()


def test_a_slow_call_fails_at_its_limit_and_is_cancelled(sidecar, client, server):
    cancelled, run = threading.Event(), sidecar.open()

    def script(request):
        if request.message["method"] == "tools/call":
            cancelled.wait(30)
        else:
            cancelled.set()
        request.hang_up()

    server.script = script
    assert "limits.call_seconds" in text(client.call("work", run))
    assert cancelled.wait(30)
    assert server.heard[1]["message"]["params"]["requestId"] == server.heard[0]["message"]["id"]
    assert only_call(sidecar, run)["outcome"] == "transient"


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        (Handler.hang_up, "error"),
        (lambda request: request.reply(200, ": nothing\n\n", EVENTS), "error"),
        (lambda request: request.reply(504, "<h1>Gateway Timeout</h1>"), "error"),
        (lambda request: request.reply(429), "pass"),
    ],
)
def test_a_call_without_the_servers_own_answer_may_still_write(
    sidecar, client, server, script, verdict
):
    run, server.script = sidecar.open(), script
    client.post(client.calling("work", run))
    assert sidecar.finish(run)["verdict"] == verdict


def test_an_answer_after_the_grace_period_is_still_heard(sidecar, client, server):
    may_answer, run = threading.Event(), sidecar.open()
    calling = client.calling("work", run)

    def script(request):
        if request.message["method"] != "tools/call":
            return request.reply(202)
        client.notify("notifications/cancelled", requestId=calling["id"])
        may_answer.wait(30)
        return answer_plainly(request)

    server.script = script
    client.post(calling)  # it ends with the grace period
    assert verdict_now(sidecar, run) == "error"
    may_answer.set()
    eventually(lambda: verdict_now(sidecar, run) == "pass")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_message_past_the_limit_fails_alone(client, server, streamed):
    response = client.post(client.calling("work", padding="x" * LIMIT))
    assert response.status_code == 413 and "limits.mcp_message_bytes" in response.text

    def script(request):
        body = result_for(request, "x" * request.message["params"]["arguments"]["size"])
        event = "".join(f"data: {line}\r\n" for line in body.splitlines()) + "\r\n"
        request.reply(200, *((event, EVENTS) if streamed else (body,)))

    server.script = script
    *_, answer = messages(client.post(client.calling("work", size=LIMIT)))
    assert "limits.mcp_message_bytes" in text(answer["result"])
    assert "x" * (LIMIT - 200) in client.post(client.calling("work", size=LIMIT - 200)).text


def test_an_unknown_server_is_a_404_that_names_the_known_ones(sidecar):
    response = sidecar.http.post("/mcp/nope", json={})
    assert response.status_code == 404 and "tools, down" in response.text


def test_tls_is_verified_and_a_login_in_the_url_is_used(sidecar, secure):
    assert text(Mcp(sidecar, "secure", handshake=False).call("work")) == "done"
    assert secure.heard[0]["headers"]["authorization"] == "Basic YWw6cEBzcw=="
    assert "cannot be reached" in text(Mcp(sidecar, "misnamed", handshake=False).call("work"))


def chunked(body):
    return f"{len(body):x}\r\n{body}\r\n0\r\nX-Trailer: 1\r\n\r\n"


OK = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
SIZED = OK + "Content-Length: {size}\r\n\r\n{body}"


@pytest.mark.parametrize(
    ("form", "readable"),
    [
        (OK + "Transfer-Encoding: chunked\r\n\r\n{chunks}", True),
        ("HTTP/1.0 200 OK\r\n\r\n{body}", True),
        ("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + SIZED, True),
        (SIZED + "HTTP/1.1 500 Unasked\r\nContent-Length: 0\r\n\r\n", True),
        (OK + "Content-Length: 9999\r\n\r\n{body}", False),
        (OK + "Content-Encoding: gzip\r\nContent-Length: 0\r\n\r\n", False),
        ("SSH-2.0-something\r\n", False),
    ],
)
def test_each_way_of_framing_a_response(client, server, form, readable):
    def script(request):
        body = result_for(request)
        response = form.format(body=body, size=len(body), chunks=chunked(body))
        response = response.replace("json\r\n", "json\r\nConnection: close\r\n")
        request.wfile.write(response.encode())
        request.hang_up()

    server.script = script
    assert text(client.call("work")).startswith("done" if readable else "statewatch: the call fail")
    server.script = answer_plainly
    assert text(client.call("work")) == "done"
