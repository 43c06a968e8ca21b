"""Carrying the drill out, and collecting what it leaves behind with plain SQL."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psycopg
from psycopg import sql

from benchmarks.drill import bank
from benchmarks.drill.deployment import Deployment, Pod, deploy
from benchmarks.drill.faults import Record, Stalled, schedule, strike
from benchmarks.drill.load import Job, running_load

Row = tuple[str | None, ...]  # in PostgreSQL's text form
Tables = dict[str, list[Row]]

_QUIET_SECONDS = 45
_UNENDED = """
select exists (select from statewatch.inbox) or exists (select from statewatch.open_runs)
"""
# Every transaction holds a lock on its own id. A sidecar's pulse is made of advisory locks.
_LOCKS = """
select format('%s (pid %s, %s) holds %s %s', usename, pid, virtualtransaction, mode, locktype)
from pg_locks join pg_stat_activity using (pid)
where backend_type = 'client backend' and pid <> pg_backend_pid()
    and (locktype <> 'advisory' or application_name not in ('statewatch', 'statewatch watchman'))
"""


@dataclass
class Aftermath:
    faults: Record
    jobs: list[Job]
    tables_before: Tables
    tables_after: Tables
    chain: list[tuple[int, bytes, str]]  # seq, hash and body
    audit_complaint: str | None  # of `statewatch audit verify`
    locks: list[str]
    troubles: list[str]  # of the sidecars

    def entries(self) -> list[dict[str, Any]]:
        return [json.loads(body) for _, _, body in self.chain]


def drill(
    count: int, seed: int, logs: Path | None = None, on_fault: Callable[[], None] = lambda: None
) -> Aftermath:
    faults = Record()
    troubles: list[str] = []
    with deploy(logs) as deployment:
        before = _tables(deployment)
        with running_load(deployment.pods, seed) as load:
            try:
                strike(deployment, load, schedule(count, seed), seed, faults, on_fault)
            except Stalled as error:
                troubles.append(str(error))
                for pod in deployment.pods:  # so that no agent stays stuck in a statement
                    pod.sidecar.kill()
        with deployment.connect() as admin:
            _await_quiet(admin, deployment)
            locks = lasting_locks(admin)
            chain = admin.execute("select seq, hash, body from statewatch.entries order by seq")
            return Aftermath(
                faults,
                load.jobs,
                before,
                _tables(deployment),
                chain.fetchall(),
                _audit_complaint(deployment),
                locks,
                [*troubles, *(text for pod in deployment.pods for text in _troubles(pod))],
            )


def _tables(deployment: Deployment) -> Tables:
    tables = {}
    with deployment.connect() as admin:
        for name in bank.TABLES:
            with admin.cursor().copy(
                sql.SQL("copy {} to stdout").format(sql.Identifier(name))
            ) as c:
                tables[name] = list(c.rows())
    return tables


def _await_quiet(admin: psycopg.Connection, deployment: Deployment) -> None:
    """Give leases and quiet runs their time. What is still amiss then, the checks will find."""
    deadline = time.monotonic() + _QUIET_SECONDS
    while time.monotonic() < deadline and (
        any(map(_unrest, deployment.pods)) or admin.execute(_UNENDED).fetchone() == (True,)
    ):
        time.sleep(0.5)


def lasting_locks(admin: psycopg.Connection) -> list[str]:
    """Looking twice leaves out heartbeats."""
    first = set(admin.execute(_LOCKS))
    time.sleep(1.5)
    return sorted(text for (text,) in first & set(admin.execute(_LOCKS)))


def _audit_complaint(deployment: Deployment) -> str | None:
    verify = ["audit", "verify", "--ledger", deployment.database.ledger_url]
    done = subprocess.run(
        [sys.executable, "-m", "statewatch", *verify], capture_output=True, text=True
    )
    return f"exit {done.returncode}: {done.stdout}{done.stderr}" if done.returncode else None


def _unrest(pod: Pod) -> str | None:
    with suppress(httpx.TransportError), httpx.Client(trust_env=False) as http:
        if (ready := http.get(f"{pod.metrics_url}/readyz")).status_code != 200:
            return f"is not ready: {ready.text.strip()}"
        for line in http.get(f"{pod.metrics_url}/metrics").text.splitlines():
            gauge = line.startswith(("statewatch_open_runs", "statewatch_held_transactions"))
            if gauge and float(line.split()[-1]):
                return f"still shows {line}"
        return None
    return "does not answer"


def _troubles(pod: Pod) -> list[str]:
    found = [unrest] if (unrest := _unrest(pod)) else []
    # One that is started while PostgreSQL is away says so and exits, which is no fault.
    found += [f"died: {log[-300:]}" for log in pod.sidecar.deaths if '"ready"' in log]
    lines = pod.sidecar.log.read_text(errors="replace").splitlines()
    found += [f"logged {line[-600:]}" for line in lines if "Traceback" in line]
    return [f"the {pod.attribution} sidecar {text}" for text in found]
