"""Who gets in, and what a slow or odd HTTP client can cost."""

import asyncio
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from starlette.responses import PlainTextResponse

from statewatch import Client, StatewatchError
from statewatch.listening import server as listening
from statewatch.listening.connection import ClientBounds

TOKEN = "a-token-for-the-listener"
OURS = {"Statewatch-Token": TOKEN}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
PAGE = "https://desk.example"


class HeaderEcho(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": headers}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def locked(make_module_app, serve_module):
    with ThreadingHTTPServer(("127.0.0.1", 0), HeaderEcho) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield serve_module(
                make_module_app(),
                http_token=TOKEN,
                allowed_origins=[PAGE + "/"],
                mcp={"echo": {"url": f"http://127.0.0.1:{server.server_port}/mcp"}},
                limits={"login_seconds": 1},
            )
        finally:
            server.shutdown()


def connect(sidecar):
    return socket.create_connection(("127.0.0.1", sidecar.http_port), timeout=30)


def last_words(connection):
    """The status and error code of the answer that the sidecar hangs up with."""
    head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["code"]


@pytest.mark.parametrize("path", ["/v1/runs", "/mcp/echo", "/openapi.json", "/nothing"])
@pytest.mark.parametrize(
    "headers",
    [{}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}, {"Statewatch-Token": ""}],
)
def test_nothing_answers_without_the_token(locked, path, headers):
    response = locked.http.post(path, json=PING, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
    assert response.headers["www-authenticate"].startswith("Bearer")


@pytest.mark.parametrize(
    ("headers", "passed_on"),
    [
        ({"Authorization": f"bearer {TOKEN}"}, None),
        ({**OURS, "Authorization": f"Bearer {TOKEN}"}, None),
        ({**OURS, "Authorization": "Bearer for-the-tools"}, "Bearer for-the-tools"),
    ],
)
def test_the_token_never_reaches_a_tool_server(locked, headers, passed_on):
    response = locked.http.post("/mcp/echo", json=PING, headers=headers)
    assert response.json()["result"].get("authorization") == passed_on
    assert TOKEN not in response.text + locked.log()


def test_the_client_sends_the_token_and_hands_it_to_mcp(locked, monkeypatch):
    with pytest.raises(StatewatchError, match="http_token"), Client(locked.url).run("any"):
        pass
    monkeypatch.setenv("STATEWATCH_HTTP_TOKEN", TOKEN)
    monkeypatch.setenv("STATEWATCH_URL", locked.url)
    with Client() as client, client.run("any") as run:
        assert locked.http.post("/mcp/echo", json=PING, headers=run.headers).status_code == 200


@pytest.mark.parametrize("path", ["/v1/runs", "/mcp/echo"])
@pytest.mark.parametrize(
    ("origin", "admitted"),
    [
        ("http://localhost:3000", True),
        ("http://[::1]", True),
        (PAGE, True),
        ("null", False),
        ("https://other.example", False),
        ("http://localhost.other.example", False),
        ("http://127.0.0.1.other.example", False),
    ],
)
def test_origins(locked, path, origin, admitted):
    body = PING if "mcp" in path else {"workflow": "any"}
    response = locked.http.post(path, json=body, headers={**OURS, "Origin": origin})
    assert response.is_success if admitted else response.status_code == 403
    assert response.headers.get("access-control-allow-origin") == (PAGE if origin == PAGE else None)


def test_a_listed_page_gets_its_preflight_but_still_needs_the_token(locked):
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    assert locked.http.options("/mcp/echo", headers=asking).status_code == 200
    assert locked.http.post("/mcp/echo", json=PING, headers=asking).status_code == 401


@pytest.mark.parametrize("path", ["/openapi.json", "/mcp/echo"])
def test_another_host_name_needs_a_token(desk, locked, path):
    assert desk.http.get(path, headers={"Host": "rebound.example:8400"}).status_code == 403
    assert desk.http.get(path, headers={"Host": "LOCALHOST:8400"}).status_code != 403
    named = {**OURS, "Host": "sidecar.example"}
    assert locked.http.get("/openapi.json", headers=named).status_code == 200


def test_silent_and_slow_clients_are_cut_off(locked):
    head = f"POST /v1/runs HTTP/1.1\r\nStatewatch-Token: {TOKEN}\r\nContent-Length: 99\r\n".encode()
    with connect(locked) as silent, connect(locked) as no_end, connect(locked) as no_body:
        no_end.sendall(head)
        no_body.sendall(head + b"\r\n{")
        with connect(locked) as dripping, pytest.raises(ConnectionError):
            dripping.sendall(head + b"Filler: ")
            for _ in range(300):
                dripping.sendall(b"x")
                time.sleep(0.1)
        for connection in (silent, no_end, no_body):
            assert last_words(connection) == (408, "limit_exceeded")


def test_an_idle_connection_outlives_that_limit(locked):
    request = f"GET /nothing HTTP/1.1\r\nStatewatch-Token: {TOKEN}\r\n".encode()
    with connect(locked) as connection:
        connection.sendall(request + b"\r\n")
        time.sleep(1.3)
        connection.sendall(request + b"Connection: close\r\n\r\n")
        assert connection.makefile("rb").read().count(b"HTTP/1.1 404") == 2


def test_a_huge_body_is_refused_before_it_is_sent(desk):
    with connect(desk) as connection:
        connection.sendall(b"POST /v1/runs HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_what_is_not_http_gets_the_error_shape(desk):
    with connect(desk) as connection:
        connection.sendall(b"\x16\x03\x01 hello")
        assert last_words(connection) == (400, "bad_request")


def test_endless_headers_are_refused(desk):
    with connect(desk) as connection:
        with suppress(ConnectionError):
            connection.sendall(b"GET / HTTP/1.1\r\nFiller: " + b"x" * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_an_offer_to_upgrade_is_declined_and_the_body_kept(desk):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    response = desk.http.post("/v1/runs", json={"workflow": "support"}, headers=offer)
    assert response.status_code == 201


def test_the_idle_limit_spares_a_request_under_way_and_then_applies(monkeypatch):
    monkeypatch.setattr(listening, "KEEP_ALIVE_SECONDS", 0.1)

    async def application(scope, receive, send):
        await asyncio.sleep(float(scope["query_string"]))
        await PlainTextResponse("done")(scope, receive, send)

    async def converse():
        sock = socket.create_server(("127.0.0.1", 0))
        server = listening.HttpServer(application, sock, ClientBounds())
        await server.start()
        reader, writer = await asyncio.open_connection(*sock.getsockname())
        writer.write(b"GET /?0 HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"done")
        writer.write(b"GET /?0.3 HTTP/1.1\r\n\r\n")
        until_closed = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        await server.close()
        return until_closed

    assert asyncio.run(converse()).endswith(b"done")
