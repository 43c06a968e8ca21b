"""What the measurements send to a sidecar and to PostgreSQL."""

import http.client
import json
import random
from typing import Any

import psycopg

from benchmarks.speed.rig import SCALE

ONE_ROW = "update pgbench_accounts set abalance = abalance + 1 where aid = %s"
MANY_ROWS = "update pgbench_accounts set abalance = abalance + 1 where aid between %s and %s"
_accounts = random.Random(1)


class Http:
    def __init__(self, url: str) -> None:
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def post(self, path: str, **body: Any) -> Any:
        headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        self._connection.request("POST", path, json.dumps(body).encode(), headers)
        response = self._connection.getresponse()
        answer = json.loads(response.read())
        if response.status >= 400 or answer.get("result", {}).get("isError"):
            raise RuntimeError(f"{path} answered {answer}")
        return answer

    def open_run(self, **keys: Any) -> str:
        return str(self.post("/v1/runs", workflow="bench", **keys)["id"])

    def finish_run(self, run: str) -> None:
        self.post(f"/v1/runs/{run}/finish", ending="completed")


def connect(url: str, run: str | None = None) -> psycopg.Connection[Any]:
    return psycopg.connect(url, autocommit=True, options=f"-c statewatch.run={run}" if run else "")


def write_one_row(connection: psycopg.Connection[Any]) -> None:
    connection.execute(ONE_ROW, [_accounts.randint(1, SCALE * 100_000)])
