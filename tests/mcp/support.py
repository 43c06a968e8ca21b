"""A plain MCP client that hides nothing, and the things that these tests share."""

import itertools
import json
import sys
from pathlib import Path

import httpx

PEERS = Path(__file__).parent / "peers"
INSTALLED = Path(__file__).parents[2] / ".tools" / "mcp-peers"
MODERN = "2026-07-28"

TICKETS = """
create table tickets (id int primary key, status text not null);
insert into tickets select n, 'open' from generate_series(1, 9) n;
"""
NEVER_SOLVED = """
version: 1
name: desk
mode: enforce
require:
  - name: never-solved
    table: tickets
    check: new.status <> 'solved'
    message: Put the ticket on hold.
"""
HANDSHAKE = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def command(peer):
    return [sys.executable, str(PEERS / f"{peer}.py")]


def installed(path):
    assert (INSTALLED / path).exists(), "run tools/install/mcp-peers.sh"
    return str(INSTALLED / path)


def wrap_command(app, folder, policy, *program, flags=()):
    (folder / "policy.yaml").write_text(policy)
    urls = ["--database", app.agent_url, "--ledger", app.ledger_url]
    wrap = [sys.executable, "-m", "statewatch", "wrap", *urls]
    return [*wrap, "--policies", str(folder / "policy.yaml"), *map(str, flags), "--", *program]


def messages(response):
    """Those of a JSON or an SSE response, as they arrive."""
    if "event-stream" not in response.headers.get("content-type", ""):
        yield json.loads(response.read())
        return
    for line in response.iter_lines():
        if line.startswith("data:") and line[5:].strip():
            yield json.loads(line[5:])


def text(result):
    return result["content"][0]["text"]


def verdict_now(sidecar, run):
    return sidecar.http.post(f"/v1/runs/{run}/check").json()["verdict"]


class Mcp:
    def __init__(self, sidecar, server, *, modern=False, handshake=True, headers=(), **offered):
        self.http, self.path, self.modern = sidecar.http, f"/mcp/{server}", modern
        self.ids = itertools.count(1)
        self.headers = httpx.Headers(headers)
        self.headers["accept"] = "application/json, text/event-stream"
        self.headers["content-type"] = "application/json"
        if handshake and not modern:
            response = self.post(self.message("initialize", {**HANDSHAKE, "capabilities": offered}))
            assert "result" in next(messages(response)), response.text
            self.headers["mcp-protocol-version"] = HANDSHAKE["protocolVersion"]
            if "mcp-session-id" in response.headers:
                self.headers["mcp-session-id"] = response.headers["mcp-session-id"]
            self.notify("notifications/initialized")

    def message(self, method, params=None, meta=None):
        meta = dict(meta or {})
        if self.modern:
            meta["io.modelcontextprotocol/protocolVersion"] = MODERN
            meta["io.modelcontextprotocol/clientCapabilities"] = {"elicitation": {"form": {}}}
        params = {**(params or {}), **({"_meta": meta} if meta else {})}
        return {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params}

    def calling(self, tool, run=None, meta=None, **arguments):
        meta = {**(meta or {}), **({"statewatch/run": run} if run else {})}
        return self.message("tools/call", {"name": tool, "arguments": arguments}, meta)

    def stream(self, message, **more):
        headers = self.headers.copy()
        if self.modern:
            headers.update({"mcp-protocol-version": MODERN, "mcp-method": message["method"]})
            if name := message["params"].get("name") or message["params"].get("uri"):
                headers["mcp-name"] = name
        headers.update(more)
        body = message if isinstance(message, bytes) else json.dumps(message)
        return self.http.stream("POST", self.path, content=body, headers=headers)

    def post(self, message, **headers):
        with self.stream(message, **headers) as response:
            response.read()
        return response

    def notify(self, method, **params):
        response = self.post({"jsonrpc": "2.0", "method": method, "params": params})
        assert response.status_code == 202, response.text

    def ask(self, message):
        *_, answer = messages(self.post(message))
        assert answer["id"] == message["id"], answer
        return answer

    def call(self, tool, run=None, meta=None, **arguments):
        answer = self.ask(self.calling(tool, run, meta, **arguments))
        assert "result" in answer, answer
        return answer["result"]

    def tools(self, meta=None):
        listed = self.ask(self.message("tools/list", meta=meta))["result"]["tools"]
        return [tool["name"] for tool in listed]
