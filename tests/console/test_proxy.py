"""Signing in and answering through a reverse proxy that ends TLS and names its users."""

import base64
import ssl
import subprocess
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

VAL = "val-token-0123456789"
HOST, IDENTITY, PROXY = "console.test", "X-Forwarded-Email", "127.0.0.2"
YES = {"answer": "approve", "reason": "Seen."}


class Proxy(BaseHTTPRequestHandler):
    """Passes on the name of a Basic login in place of any that the client claims."""

    def forward(self):
        headers = {k: v for k, v in self.headers.items() if k not in (IDENTITY, "Authorization")}
        if login := self.headers["Authorization"]:
            headers[IDENTITY] = base64.b64decode(login.split()[1]).partition(b":")[0]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        upstream = HTTPConnection(self.server.console, source_address=(PROXY, 0))
        upstream.request(self.command, self.path, body, headers | {"X-Forwarded-Proto": "https"})
        answer = upstream.getresponse()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.read())
        upstream.close()

    def do_GET(self):
        self.forward()

    def do_POST(self):
        self.forward()


@pytest.fixture(scope="module")
def console(store, start_console):
    return start_console(
        *(store.app, "--trusted-proxy", PROXY, "--identity-header", IDENTITY),
        STATEWATCH_CONSOLE_PROXY_APPROVERS="*@ops.test, * Müller",
        STATEWATCH_CONSOLE_APPROVERS=f"val={VAL}",
    )


@pytest.fixture(scope="module")
def proxy(console, tmp_path_factory):
    """Its URL, and what a client needs to trust it."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=proxy"
    )
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "certificate", folder / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.console = console.removeprefix("http://")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        trust = ssl.create_default_context(cafile=folder / "certificate")
        yield f"https://127.0.0.1:{server.server_port}", trust
        server.shutdown()


@pytest.fixture
def browser(visit, proxy):
    return visit(proxy[0], verify=proxy[1], headers={"Host": HOST, "Origin": f"https://{HOST}"})


@pytest.mark.parametrize("name", ["bo@ops.test", "Zoë Müller"])
def test_an_approver_answers_under_the_name_that_the_proxy_gives(browser, pending, name):
    browser.auth = (name, "password")
    answer = browser.submit(pending, **YES)
    assert (answer.status_code, answer.headers["location"]) == (303, pending)
    assert f"Answered by {name}," in browser.read(pending)
    assert [cookie.secure for cookie in browser.cookies.jar] == [True]


def test_the_proxys_other_users_only_read(browser, pending):
    assert browser.get(pending).status_code == 303
    browser.auth = ("Cy Smith", "password")
    assert browser.submit(pending, {IDENTITY: "bo@ops.test"}, **YES).status_code == 403
    assert "pending" in browser.read(pending)


def test_a_token_signs_in_over_tls_and_not_without_it(browser, visit, console, pending):
    assert browser.sign_in(VAL).submit(pending, **YES).status_code == 303
    assert "Answered by val," in browser.read(pending)
    assert [cookie.secure for cookie in browser.cookies.jar] == [True, True]
    browser.submit("/sign-out")
    assert browser.get(pending).status_code == 303

    refused = visit(console, headers={"Host": HOST}).submit("/sign-in", token=VAL)
    assert (refused.status_code, "need HTTPS" in refused.text) == (403, True)
