"""Many agents at once, whose calls take 0.2 to 2 s and each write a row.

The figure is the calls at a time: the seconds that the tool spent on calls within a window,
divided by the window's length. Each agent opens a run, makes three calls, finishes it, and so on.
"""

import asyncio
import json
import random
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg
import uvloop

from benchmarks.speed.rig import Rig, wait_for_port
from statewatch.core.errors import Unavailable
from statewatch.database.cluster import free_port
from statewatch.demo.stack import DemoDatabase, DemoSidecar
from statewatch.ledger import reading
from statewatch.mcp.pool import Pool

_SERVER = str(Path(__file__).with_name("slow_server.py"))
_SCHEMA = "create table jobs (id bigint generated always as identity primary key, author text)"
_POLICY = """
name: jobs
mode: enforce
allow: [{table: jobs, op: insert}]
require: [{name: signed, table: jobs, check: new.author is not null}]
"""
_VERSION = "2026-07-28"
_META = {
    "io.modelcontextprotocol/protocolVersion": _VERSION,
    "io.modelcontextprotocol/clientCapabilities": {},
}
_HEADERS = {
    "accept": "application/json, text/event-stream",
    "content-type": "application/json",
    "mcp-protocol-version": _VERSION,
    "mcp-method": "tools/call",
    "mcp-name": "work",
}
_CALLS_IN_A_RUN = 3
_SHORTEST, _LONGEST = 0.2, 2.0
_RAMP_SECONDS = 2 * _LONGEST  # before the window


@dataclass(frozen=True)
class Crowd:
    agents: int
    workers: int
    seconds: float  # of the window


class _Load:
    """`url` is the MCP endpoint. Runs are opened only if it is a sidecar's."""

    def __init__(self, url: str, crowd: Crowd, *, has_runs: bool) -> None:
        self._url, self._crowd, self._has_runs = urlsplit(url), crowd, has_runs
        self._http = Pool(self._url)
        self._spans: list[tuple[float, float]] = []  # in which the tool worked
        self.failed = 0

    async def calls_at_a_time(self) -> float:
        # Every worker has started before the clock does.
        await asyncio.gather(*(self._run([_LONGEST]) for _ in range(self._crowd.workers)))
        begin = time.monotonic() + _RAMP_SECONDS
        end = begin + self._crowd.seconds
        await asyncio.gather(*(self._agent(seed, end) for seed in range(self._crowd.agents)))
        self._http.close()
        worked = sum(max(0, min(last, end) - max(first, begin)) for first, last in self._spans)
        return worked / self._crowd.seconds

    async def _agent(self, seed: int, end: float) -> None:
        dice = random.Random(seed)
        await asyncio.sleep(dice.uniform(0, _LONGEST))
        while time.monotonic() < end:
            await self._run(
                [dice.uniform(_SHORTEST, _LONGEST) for _ in range(_CALLS_IN_A_RUN)], end
            )

    async def _run(self, lengths: list[float], end: float = float("inf")) -> None:
        run = uuid.uuid4().hex
        if self._has_runs:
            await self._post("/v1/runs", {"id": run, "workflow": "jobs"})
        for seconds in lengths:
            if time.monotonic() < end:
                await self._call(run, seconds)
        if self._has_runs:
            await self._post(f"/v1/runs/{run}/finish", {"ending": "completed"})

    async def _call(self, run: str, seconds: float) -> None:
        params = {
            "name": "work",
            "arguments": {"author": run, "seconds": seconds},
            "_meta": {**_META, "statewatch/run": run} if self._has_runs else _META,
        }
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        answer = await self._post(self._url.path, message)
        if "error" in answer or answer["result"].get("isError"):
            self.failed += 1
        else:
            self._spans.append((time.monotonic() - seconds, time.monotonic()))

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        response = await self._http.request("POST", path, _HEADERS, json.dumps(body).encode())
        status, raw = response.status, b""
        while chunk := await response.read():
            raw += chunk
        response.release()
        if status >= 300:
            raise Unavailable(f"{path} answered {status}: {raw[:300].decode()}")
        return json.loads(raw)


def agents(rig: Rig, crowd: Crowd) -> Iterator[tuple[str, str]]:
    work = f"{crowd.agents} agents"
    port = free_port()
    load = _Load(f"http://127.0.0.1:{port}/mcp", crowd, has_runs=False)
    url = rig.stack.create_database("jobs_direct", _SCHEMA).owner_url
    direct = _with_http_server(rig, load, port, url)
    yield f"{work}, direct", f"{direct:.1f} calls at a time, {load.failed} failed"

    database = rig.stack.create_database("jobs_workers", _SCHEMA)
    server = {"command": [sys.executable, _SERVER], "workers": crowd.workers}
    sidecar = _serve(rig, database, server, "serial")
    load = _Load(f"{sidecar.url}/mcp/slow", crowd, has_runs=True)
    pooled = uvloop.run(load.calls_at_a_time())
    sidecar.process.stop()
    figure = f"{pooled:.1f} calls at a time ({pooled / crowd.workers:.2f} N)"
    yield f"{work}, {crowd.workers} workers", f"{figure}, {_faults(load, database)}"

    database, port = rig.stack.create_database("jobs_tagged", _SCHEMA), free_port()
    sidecar = _serve(rig, database, {"url": f"http://127.0.0.1:{port}/mcp"}, "tagged")
    load = _Load(f"{sidecar.url}/mcp/slow", crowd, has_runs=True)
    instrument = ["-m", "statewatch", "instrument", "--", sys.executable]
    tagged = _with_http_server(rig, load, port, sidecar.gate_url, *instrument)
    sidecar.process.stop()
    figure = f"{tagged:.1f} calls at a time ({tagged / direct:.2f} of direct)"
    yield f"{work}, instrumented", f"{figure}, {_faults(load, database)}"


def _serve(
    rig: Rig, database: DemoDatabase, server: dict[str, Any], attribution: str
) -> DemoSidecar:
    policy = rig.stack.folder / "jobs.yaml"
    policy.write_text(_POLICY)
    return rig.stack.serve(
        database, policies=[policy], mcp={"slow": server}, attribution=attribution
    )


def _with_http_server(rig: Rig, load: _Load, port: int, url: str, *runner: str) -> float:
    server = rig.stack.spawn("slow", *runner, _SERVER, str(port), env={"DATABASE_URL": url})
    wait_for_port(port)
    calls_at_a_time = uvloop.run(load.calls_at_a_time())
    server.stop()
    return calls_at_a_time


def _faults(load: _Load, database: DemoDatabase) -> str:
    """Each row says whose it is, and must be in that run's record, once."""
    with psycopg.connect(database.owner_url) as connection:
        rows = Counter((str(id), author) for id, author in connection.execute("table jobs"))
    with reading.connect(database.ledger_url) as ledger:
        runs = list(reading.load_runs(ledger))
    recorded = Counter(
        (change.row[0], run.id)
        for run in runs
        for decision in run.decisions
        if decision.kept
        for change in decision.changes
    )
    wrong = {id for id, _ in (rows - recorded) + (recorded - rows)}
    unpassed = sum(run.verdict != "pass" for run in runs)
    return (
        f"{load.failed} failed, {len(wrong)} of {len(rows):,} writes misattributed, "
        f"{unpassed} of {len(runs):,} runs did not pass"
    )
