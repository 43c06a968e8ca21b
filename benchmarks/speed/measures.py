"""One function for each part of the table. Each yields its lines as (work, figure)."""

import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.speed.rig import SCALE, Rig, wait_for_port
from statewatch.demo.stack import DemoSidecar

Lines = Iterator[tuple[str, str]]
CLIENTS = (1, 8)
_ONE_ROW = "update pgbench_accounts set abalance = abalance + 1 where aid = %s"
_accounts = random.Random(1)


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: int  # of each pgbench run
    samples: int  # of each latency, in each round
    runs: int  # before memory is read again


def interleaved(rounds: int, sides: Mapping[str, Callable[[], Any]]) -> dict[str, list[Any]]:
    """Each side once in each round, in turning order, so that drift hits all alike."""
    results: dict[str, list[Any]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(list(sides)) if number % 2 else sides:
            results[name].append(sides[name]())
    return results


def _ratio(own: Sequence[float], base: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(own, base, strict=True))


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _throughputs(rig: Rig, effort: Effort, work: str, script: str, urls: dict[str, str]) -> Lines:
    for clients in CLIENTS:
        run = partial(rig.pgbench, script=script, clients=clients, seconds=effort.seconds)
        results = interleaved(effort.rounds, {name: partial(run, urls[name]) for name in urls})
        (base_name, base), *others = results.items()
        ratios = ", ".join(f"{name} {_ratio(own, base):.2f}" for name, own in others)
        yield (
            f"{work}, clients: {clients}",
            f"{ratios} ({base_name} {statistics.median(base):,.0f}/s)",
        )


def select_only(rig: Rig, effort: Effort) -> Lines:
    urls = {"direct": rig.plain.owner_url, "statewatch": rig.sidecar.gate_url}
    urls["PgBouncer"] = rig.behind_pgbouncer(rig.plain)
    return _throughputs(rig, effort, "select-only", "select-only", urls)


def tpcb(rig: Rig, effort: Effort) -> Lines:
    urls = {"direct": rig.plain.owner_url, "statewatch": rig.sidecar.gate_url}
    urls["PgBouncer"] = rig.behind_pgbouncer(rig.plain)
    urls["audit trigger"] = rig.behind_pgbouncer(rig.audited)
    return _throughputs(rig, effort, "tpcb-like", "tpcb-like", urls)


def other_roles(rig: Rig, effort: Effort) -> Lines:
    urls = {"without capture": rig.plain.owner_url, "with capture": rig.gated.owner_url}
    return _throughputs(rig, effort, "another role, tpcb-like", "tpcb-like", urls)


def scaling(rig: Rig, effort: Effort) -> Lines:
    urls = {"plain": rig.sidecar.gate_url, "100 other rules": rig.many_rules.gate_url}
    urls["2,000 tables"] = rig.many_tables.gate_url
    return _throughputs(rig, effort, "tpcb-like through the gate", "tpcb-like", urls)


class _Http:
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

    def open_run(self) -> str:
        return str(self.post("/v1/runs", workflow="bench")["id"])


def _connect(url: str, run: str | None = None) -> psycopg.Connection[Any]:
    return psycopg.connect(url, autocommit=True, options=f"-c statewatch.run={run}" if run else "")


def _write_one_row(connection: psycopg.Connection[Any]) -> None:
    connection.execute(_ONE_ROW, [_accounts.randint(1, SCALE * 100_000)])


def _added(effort: Effort, direct: Callable[[], object], gated: Callable[[], object]) -> str:
    def sample(work: Callable[[], object]) -> list[float]:
        return [_timed(work) * 1000 for _ in range(effort.samples)]

    results = interleaved(
        effort.rounds, {"a": partial(sample, direct), "b": partial(sample, gated)}
    )
    base, own = (
        statistics.quantiles([ms for part in side for ms in part], n=100)
        for side in results.values()
    )
    median, tail = own[49] - base[49], own[98] - base[98]
    return f"+{median:.2f} ms median, {tail:+.2f} ms p99 (direct {base[49]:.2f} ms)"


def one_row(rig: Rig, effort: Effort) -> Lines:
    run = _Http(rig.sidecar.url).open_run()
    with _connect(rig.plain.owner_url) as direct, _connect(rig.sidecar.gate_url, run) as gated:
        writes = (partial(_write_one_row, connection) for connection in (direct, gated))
        yield "one-row write, 1 client", _added(effort, *writes)


def _cpu_seconds(pids: Sequence[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def rules(rig: Rig, effort: Effort) -> Lines:
    """CPU time of the sidecar and of its backend, which a busy machine disturbs least."""

    def commits(sidecar: DemoSidecar) -> float:
        with _connect(sidecar.gate_url, _Http(sidecar.url).open_run()) as connection:
            [(backend,)] = connection.execute("select pg_backend_pid()")
            for _ in range(20):  # until PostgreSQL has settled on its plans
                _write_one_row(connection)
            started = _cpu_seconds([sidecar.process.pid, backend])
            for _ in range(effort.samples):
                _write_one_row(connection)
            return (_cpu_seconds([sidecar.process.pid, backend]) - started) * 1000 / effort.samples

    sides = {str(n): partial(commits, rig.with_rules_on_accounts(n)) for n in (50, 500)}
    few, many = interleaved(effort.rounds, sides).values()
    times = f"{statistics.median(many):.1f} ms of CPU against {statistics.median(few):.1f} ms"
    yield "a commit under 500 rules on its table", f"{_ratio(many, few):.1f} times 50 ({times})"


def mcp_call(rig: Rig, effort: Effort) -> Lines:
    rig.stack.spawn("idle", str(Path(__file__).with_name("idle_server.py")), str(rig.tool_port))
    wait_for_port(rig.tool_port)
    relayed = _Http(rig.sidecar.url)
    params = {"name": "nothing", "arguments": {}, "_meta": {"statewatch/run": relayed.open_run()}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    direct = partial(_Http(f"127.0.0.1:{rig.tool_port}").post, "/mcp", **call)
    yield (
        "MCP call that does nothing",
        _added(effort, direct, partial(relayed.post, "/mcp/idle", **call)),
    )


def bulk(rig: Rig, effort: Effort) -> Lines:
    update = "update pgbench_accounts set abalance = abalance + 1 where aid between %s and %s"

    def write(url: str, rows: int, ranges: Iterator[int], *, in_run: bool) -> float:
        run, start = _Http(rig.sidecar.url).open_run() if in_run else None, next(ranges) * rows
        with _connect(url, run) as connection:
            seconds = _timed(lambda: connection.execute(update, [start + 1, start + rows]))
        if run:
            _Http(rig.sidecar.url).post(f"/v1/runs/{run}/finish", ending="completed")
        return seconds

    for rows in (10_000, 100_000):
        sides = {
            name: partial(write, url, rows, iter(list(range(SCALE)) * effort.rounds), in_run=in_run)
            for name, url, in_run in [
                ("a", rig.plain.owner_url, False),
                ("b", rig.sidecar.gate_url, True),
            ]
        }
        base, own = interleaved(effort.rounds, sides).values()
        times = f"{statistics.median(own):.2f} s against {statistics.median(base):.3f} s"
        yield f"update of {rows:,} rows", f"{_ratio(own, base):.1f} times direct ({times})"


def long_run(rig: Rig, effort: Effort) -> Lines:
    api = _Http(rig.sidecar.url)

    def call(run: str) -> None:
        started = api.post(f"/v1/runs/{run}/calls", tool="write", arguments={})
        _write_one_row(connection)
        api.post(f"/v1/runs/{run}/calls/{started['id']}/finish", is_error=False)

    early: list[float] = []
    late: list[float] = []
    with _connect(rig.sidecar.gate_url) as connection:
        for _ in range(effort.rounds):
            short, long = api.open_run(), api.open_run()
            for _ in range(190):
                call(long)
            for _ in range(20):
                early.append(_timed(partial(call, short)))
                late.append(_timed(partial(call, long)))
    yield "calls 191 to 210 of a run", f"{_ratio(late, early):.2f} times calls 1 to 20"


def _megabytes(sidecar: DemoSidecar) -> float:
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024 / 1e6


def memory(rig: Rig, effort: Effort) -> Lines:
    sidecar, workers = rig.serve(rig.gated), 4

    def work(runs: int) -> None:
        api = _Http(sidecar.url)
        with _connect(sidecar.gate_url) as connection:
            for _ in range(runs):
                run = api.open_run()
                call = api.post(f"/v1/runs/{run}/calls", tool="write", arguments={})
                _write_one_row(connection)
                api.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
                api.post(f"/v1/runs/{run}/finish", ending="completed")

    yield "memory, idle", f"{_megabytes(sidecar):.0f} MB"
    done = 0
    for runs in (effort.runs // 10, effort.runs):
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, [(runs - done) // workers] * workers))
        done = runs
        yield f"memory, after {runs:,} runs", f"{_megabytes(sidecar):.0f} MB"
    sidecar.process.stop()


def start_up(rig: Rig, effort: Effort) -> Lines:
    database, started = rig.gated, list[DemoSidecar]()
    command = [sys.executable, "-m", "statewatch", "--help"]
    sides = {
        "serve until ready": lambda: _timed(lambda: started.append(rig.serve(database))),
        "statewatch --help": lambda: _timed(lambda: subprocess.check_output(command)),
    }
    for work, seconds in interleaved(effort.rounds, sides).items():
        yield work, f"{statistics.median(seconds):.2f} s"
    for sidecar in started:
        sidecar.process.stop()


ALL = [
    select_only,
    tpcb,
    one_row,
    rules,
    mcp_call,
    bulk,
    other_roles,
    scaling,
    long_run,
    memory,
    start_up,
]
