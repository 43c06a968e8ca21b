"""One function for each part of the table. Each yields its lines as (work, figure)."""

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

from benchmarks.speed.clients import MANY_ROWS, ONE_ROW, Http, connect, write_one_row
from benchmarks.speed.rig import SCALE, Rig, wait_for_port
from statewatch.demo.stack import DemoSidecar

Lines = Iterator[tuple[str, str]]
Write = Callable[[psycopg.Connection[Any]], None]
CLIENTS = (1, 8)
_COMMITS = 100  # in each round, where CPU time is measured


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
    """As shares of the first."""
    for clients in CLIENTS:
        run = partial(rig.pgbench, script=script, clients=clients, seconds=effort.seconds)
        results = interleaved(effort.rounds, {name: partial(run, urls[name]) for name in urls})
        (base_name, base), *others = results.items()
        ratios = ", ".join(f"{name} {_ratio(own, base):.2f}" for name, own in others)
        if script == "select-only":
            share = _ratio(results["statewatch"], results["PgBouncer"])
            ratios += f", so {share:.2f} of PgBouncer's"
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
    run = Http(rig.sidecar.url).open_run()
    with connect(rig.plain.owner_url) as direct, connect(rig.sidecar.gate_url, run) as gated:
        writes = (partial(write_one_row, connection) for connection in (direct, gated))
        yield "one-row write, 1 client", _added(effort, *writes)


def _cpu_seconds(pids: Sequence[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def _cpu_ms_a_commit(sidecar: DemoSidecar, write: Write, **run_keys: Any) -> float:
    """Of the sidecar and of its backend, which a busy machine disturbs least."""
    api = Http(sidecar.url)
    run = api.open_run(**run_keys)
    with connect(sidecar.gate_url, run) as connection:
        [(backend,)] = connection.execute("select pg_backend_pid()")
        write_one_row(connection)  # whose rule reads a table, and is checked anew in a held run
        for _ in range(20):  # until PostgreSQL has settled on its plans
            write(connection)
        started = _cpu_seconds([sidecar.process.pid, backend])
        for _ in range(_COMMITS):
            write(connection)
        seconds = _cpu_seconds([sidecar.process.pid, backend]) - started
    api.finish_run(run)
    return seconds * 1000 / _COMMITS


def _growth(effort: Effort, few: Callable[[], float], many: Callable[[], float]) -> str:
    base, own = interleaved(effort.rounds, {"few": few, "many": many}).values()
    times = f"{statistics.median(own):.1f} ms of CPU against {statistics.median(base):.1f} ms"
    return f"{_ratio(own, base):.2f} times ({times})"


def rules(rig: Rig, effort: Effort) -> Lines:
    sides = (
        partial(_cpu_ms_a_commit, rig.with_rules_on_accounts(n), write_one_row) for n in (50, 500)
    )
    yield "a commit under 500 rules, against 50", _growth(effort, *sides)


def held(rig: Rig, effort: Effort) -> Lines:
    def write(connection: psycopg.Connection[Any]) -> None:
        connection.execute("update pgbench_tellers set tbalance = tbalance + 1 where tid = 1")

    sides = (
        partial(_cpu_ms_a_commit, sidecar, write, rehearse=True)
        for sidecar in (rig.sidecar, rig.many_tables)
    )
    yield "a held commit, 2,000 tables against 4", _growth(effort, *sides)


def mcp_call(rig: Rig, effort: Effort) -> Lines:
    rig.stack.spawn("idle", str(Path(__file__).with_name("idle_server.py")), str(rig.tool_port))
    wait_for_port(rig.tool_port)
    relayed = Http(rig.sidecar.url)
    params = {"name": "nothing", "arguments": {}, "_meta": {"statewatch/run": relayed.open_run()}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    direct = partial(Http(f"127.0.0.1:{rig.tool_port}").post, "/mcp", **call)
    yield (
        "MCP call that does nothing",
        _added(effort, direct, partial(relayed.post, "/mcp/idle", **call)),
    )


def bulk(rig: Rig, effort: Effort) -> Lines:
    def write(url: str, rows: int, ranges: Iterator[int], *, in_run: bool) -> float:
        run, start = Http(rig.sidecar.url).open_run() if in_run else None, next(ranges) * rows
        with connect(url, run) as connection:
            seconds = _timed(lambda: connection.execute(MANY_ROWS, [start + 1, start + rows]))
        if run:
            Http(rig.sidecar.url).finish_run(run)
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


def waits(rig: Rig, effort: Effort) -> Lines:
    """Another client reads and writes in turn, all through a large commit."""
    statements = {"read": "select %s", "write": ONE_ROW}
    longest: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(effort.rounds):
        run = Http(rig.sidecar.url).open_run()
        times: dict[str, list[float]] = {name: [] for name in statements}
        with (
            connect(rig.sidecar.gate_url, run) as connection,
            connect(rig.sidecar.gate_url) as other,
            ThreadPoolExecutor(1) as pool,
        ):
            commit = pool.submit(connection.execute, MANY_ROWS, [2, 100_001])
            while not commit.done():
                for name, sql in statements.items():
                    times[name].append(_timed(partial(other.execute, sql.encode(), [1])))
                    time.sleep(0.002)
            commit.result()
        Http(rig.sidecar.url).finish_run(run)
        for name in statements:
            longest[name].append(max(times[name]))
    for name, seconds in longest.items():
        figure = f"{statistics.median(seconds):.2f} s (worst round {max(seconds):.2f} s)"
        yield f"longest {name} beside 100,000 rows", figure


def long_run(rig: Rig, effort: Effort) -> Lines:
    api = Http(rig.sidecar.url)

    def call(run: str) -> None:
        started = api.post(f"/v1/runs/{run}/calls", tool="write", arguments={})
        write_one_row(connection)
        api.post(f"/v1/runs/{run}/calls/{started['id']}/finish", is_error=False)

    early: list[float] = []
    late: list[float] = []
    with connect(rig.sidecar.gate_url) as connection:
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
        api = Http(sidecar.url)
        with connect(sidecar.gate_url) as connection:
            for _ in range(runs):
                run = api.open_run()
                call = api.post(f"/v1/runs/{run}/calls", tool="write", arguments={})
                write_one_row(connection)
                api.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
                api.finish_run(run)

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
    held,
    mcp_call,
    bulk,
    waits,
    other_roles,
    scaling,
    long_run,
    memory,
    start_up,
]
