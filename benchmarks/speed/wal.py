"""What capture from the WAL costs the application, and how well the sidecar keeps up."""

import re
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import psycopg

from benchmarks.speed.measures import CLIENTS, Effort, Lines, _cpu_seconds, _ratio, interleaved
from benchmarks.speed.rig import Rig, private_rig
from statewatch.client import Client
from statewatch.core.errors import Unavailable
from statewatch.demo.stack import WAL_SETTINGS, DemoSidecar

# Each of pgbench's transactions changes both tables, so each has to be held against the scope.
POLICY = """
name: bench
params: {aid: integer}
scope:
  - {table: pgbench_accounts, where: new.aid = :aid}
  - {table: pgbench_history, where: new.aid = :aid}
allow:
  - {table: pgbench_accounts, op: update, columns: [abalance]}
  - {table: pgbench_history, op: insert}
"""
_LAG = re.compile(r"^statewatch_wal_lag_seconds\S* (\S+)$", re.MULTILINE)


def wal(rig: Rig, effort: Effort) -> Lines:
    """Direct is a cluster with the default wal_level, so the share has all that a DBA pays."""
    with private_rig(WAL_SETTINGS) as logical:
        database = logical.watched
        sidecar = logical.serve(database, POLICY)
        lags: list[float] = []
        finishes: list[float] = []
        with psycopg.connect(database.superuser_url) as admin:
            [(sender,)] = admin.execute("select pid from pg_stat_replication")
        rates: list[float] = []
        readers = {"sidecar": sidecar.process.pid, "WAL sender": sender}

        def watched(clients: int) -> float:
            with Client(sidecar.url) as client, client.run("bench", params={"aid": 1}) as run:
                with _sampling(sidecar, lags):
                    rate = logical.pgbench(database.owner_url, "tpcb-like", clients, effort.seconds)
                started = time.perf_counter()
                judged = run.finish()
                finishes.append(time.perf_counter() - started)
            if judged["verdict"] != "pass":
                raise Unavailable(f"The scoped run did not pass: {judged['errors']}")
            rates.append(rate)
            return rate

        for clients in CLIENTS:
            rates.clear()
            used = {name: _cpu_seconds([pid]) for name, pid in readers.items()}
            direct = partial(rig.pgbench, rig.plain.owner_url, "tpcb-like", clients, effort.seconds)
            sides = {"direct": direct, "watched": partial(watched, clients)}
            base, own = interleaved(effort.rounds, sides).values()
            yield (
                f"tpcb-like, WAL read, clients: {clients}",
                f"{_ratio(own, base):.2f} (direct {statistics.median(base):,.0f}/s)",
            )
            scale = 1000 / (sum(rates) * effort.seconds)
            costs = [f"{n} {(_cpu_seconds([readers[n]]) - used[n]) * scale:.3f} ms" for n in used]
            yield "  CPU for each transaction", ", ".join(costs)
        yield "largest lag, by its metric", f"{max(lags):.2f} s"
        yield "longest finish, as the load ends", f"{max(finishes):.2f} s"
        status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
        kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
        yield "memory at its peak, WAL read", f"{kibibytes * 1024 / 1e6:.0f} MB"


@contextmanager
def _sampling(sidecar: DemoSidecar, lags: list[float]) -> Iterator[None]:
    stop = threading.Event()

    def sample() -> None:
        while not stop.wait(0.5):  # as often as the sidecar measures it
            lags.append(float(_LAG.findall(http.get(sidecar.metrics_url).text)[0]))

    with httpx.Client(trust_env=False, timeout=30) as http, ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield
        finally:
            stop.set()
            sampler.result()
