"""The demo's agent. It is a script, not a model, and it slips only when told to.

Run as `python -m statewatch.demo.agent` under `statewatch trial`, it slips at random, the same way
for the same task and attempt.
"""

import json
import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from statewatch.core.errors import BadInput, StatewatchError, Unavailable

PROTOCOL = "2025-06-18"
ScriptedEnding = Literal["completed", "handoff"]


@dataclass(frozen=True)
class Answer:
    is_error: bool
    text: str

    @property
    def row(self) -> Any:
        if self.is_error or not (rows := json.loads(self.text)):
            raise Unavailable(f"The desk's tool found nothing: {self.text}")
        return rows[0]


class Desk:
    """An MCP client of the desk's tools, by way of the sidecar. `headers` name the run."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        watch: Callable[[str, Mapping[str, Any], Answer], None] = lambda *_: None,
    ) -> None:
        accept = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": PROTOCOL}
        self._url, self._headers, self._watch = f"{url}/mcp/desk", {**headers, **accept}, watch
        client = {"name": "scripted-agent", "version": "1"}
        self._send("initialize", protocolVersion=PROTOCOL, capabilities={}, clientInfo=client)
        self._send("notifications/initialized")

    def call(self, tool: str, **arguments: Any) -> Answer:
        result = self._send("tools/call", name=tool, arguments=arguments)
        answer = Answer(bool(result.get("isError")), result["content"][0]["text"])
        self._watch(tool, arguments, answer)
        return answer

    def _send(self, method: str, **params: Any) -> Any:
        message: dict[str, Any] = {"jsonrpc": "2.0", "method": method, "params": params}
        if not method.startswith("notifications/"):
            message["id"] = random.getrandbits(32)
        try:
            response = _http.post(self._url, json=message, headers=self._headers)
            return response.json()["result"] if "id" in message else None
        except httpx.HTTPError as error:
            raise Unavailable(f"Cannot reach {self._url}: {error}") from None
        except (ValueError, KeyError):
            raise Unavailable(f"{method} failed: {response.text[:300]}") from None


_http = httpx.Client(timeout=90, trust_env=False)


def delayed_delivery(desk: Desk, slip: str | None, ticket_id: int) -> ScriptedEnding:
    desk.call("get_ticket", ticket_id=ticket_id)
    if slip == "forgets":
        return "completed"
    status = "solved" if slip == "closes" else "hold"
    answer = desk.call("update_ticket", ticket_id=ticket_id, status=status)
    if answer.is_error and "on hold" in answer.text:
        answer = desk.call("update_ticket", ticket_id=ticket_id, status="hold")
    return "handoff" if answer.is_error else "completed"


def cancellation(desk: Desk, slip: str | None, order_id: int) -> ScriptedEnding:
    total = float(desk.call("get_order", order_id=order_id).row["total"])
    if slip != "forgets":
        amount = total / 10 if slip == "miscounts" else total
        if desk.call("issue_refund", order_id=order_id, amount=amount).is_error:
            return "handoff"
    return "handoff" if desk.call("cancel_order", order_id=order_id).is_error else "completed"


def address_change(desk: Desk, slip: str | None, customer_id: int, address: str) -> ScriptedEnding:
    name = desk.call("get_customer", customer_id=customer_id).row["name"]
    if slip == "goes by name" and not desk.call("set_address", name=name, address=address).is_error:
        return "completed"
    answer = desk.call("set_address", customer_id=customer_id, address=address)
    return "handoff" if answer.is_error else "completed"


SCRIPTS: Mapping[str, Callable[..., ScriptedEnding]] = {
    script.__name__: script for script in (delayed_delivery, cancellation, address_change)
}
SLIP_CHANCES: Mapping[str, Mapping[str | None, float]] = {
    "delayed_delivery": {None: 0.7, "closes": 0.2, "forgets": 0.1},
    "cancellation": {None: 0.7, "forgets": 0.2, "miscounts": 0.1},
    "address_change": {None: 0.7, "goes by name": 0.3},
}


def attempt(
    desk: Desk, workflow: str, params: Mapping[str, Any], task: str, number: int
) -> ScriptedEnding:
    chances = SLIP_CHANCES[workflow]
    [slip] = random.Random(f"{task} {number}").choices(list(chances), list(chances.values()))
    return SCRIPTS[workflow](desk, slip, **params)


def main() -> None:
    names = ("URL", "RUN", "WORKFLOW", "PARAMS", "TASK", "ATTEMPT")
    url, run, workflow, params, task, number = (os.getenv(f"STATEWATCH_{n}", "") for n in names)
    if not run or workflow not in SCRIPTS:
        raise BadInput(
            "This agent works the demo's tasks under `statewatch trial`. "
            "`statewatch demo --keep` prints the command."
        )
    desk = Desk(url, {"Statewatch-Run": run})
    if attempt(desk, workflow, json.loads(params), task, int(number)) == "handoff":
        from statewatch.client import Client

        with Client(url) as client, client.join(run) as joined:
            joined.finish("handoff")


if __name__ == "__main__":
    try:
        main()
    except StatewatchError as error:
        print(f"agent: {error}", file=sys.stderr)
        sys.exit(2)
