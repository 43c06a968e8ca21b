"""Fill a ledger, then measure its size, sealing, searching, `audit verify` and `audit export`.

python -m benchmarks.ledger [--entries 1000000] [--searches]
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sized
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

from rich.console import Console
from rich.progress import track

from statewatch.core import jsontext
from statewatch.core.model import UNATTRIBUTED, Call, Decision, Finding, Kind, Ruling, Run, now
from statewatch.core.records import Change, Column, Row, Table
from statewatch.core.redaction import Redaction
from statewatch.database.cluster import Cluster
from statewatch.database.install import Installation, install
from statewatch.ledger import index, reading
from statewatch.ledger.encoding import Encoder
from statewatch.ledger.history.search import find_history
from statewatch.policy import parse_policies

POLICY = """\
version: 1
name: support
require:
  - {name: stuck-orders-stay-open, table: tickets, check: new.status <> 'solved'}
"""
TICKETS = Table(
    "public",
    "tickets",
    (
        Column("id", "bigint", "int8", generated=True),
        Column("order_id", "text", "text"),
        Column("subject", "text", "text"),
        Column("status", "text", "text"),
        Column("refund", "numeric(10,2)", "numeric"),
        Column("updated_at", "timestamp with time zone", "timestamptz"),
    ),
    ("id",),
)
TABLES = """
    create table orders (id text primary key);
    create table tickets (id bigint primary key, order_id text references orders)
"""
WORKFLOWS = ("delayed_delivery", "refund", "cancellation", "address_change")
KINDS: tuple[Kind, ...] = ("wrong", "missing", "extra")


class History:
    """Seeded runs of one call and one commit. A tenth fail silently; one in twenty is refused."""

    def __init__(self) -> None:
        self.encoder = Encoder("support-agent", Redaction())
        self.encoder.sidecar = "0123456789abcdef"
        self.policies = parse_policies([POLICY])
        self.first_entry = self.encoder.policies(self.policies)
        self._random = random.Random(6)

    def run(self, at: datetime) -> Run:
        pick = self._random
        order = f"o-{pick.randrange(10**6)}"
        run = Run(f"r-{self._id()}", "support-agent", pick.choice(WORKFLOWS), started_at=at)
        run.params, run.task = {"order_id": order}, f"task-{pick.randrange(500)}"
        run.model, run.cost_usd = (
            pick.choice(("small", "large")),
            Decimal(pick.randrange(90)) / 1000,
        )
        run.policies, run.policy_digest = ["support"], self.policies.digest
        arguments = {"order_id": order, "status": "hold"}
        run.calls = [Call("c-1", 1, "update_ticket", arguments, at, at, outcome="ok")]
        if pick.random() < 0.05:
            run.decisions.append(self.decision(run, "blocked"))
        run.decisions.append(self.decision(run, "allowed"))
        run.changes.add(run.decisions[-1].changes)
        if pick.random() < 0.1:
            run.findings = [self._finding(pick.choice(KINDS), f"rule-{pick.randrange(8)}")]
        run.ending, run.ended_at = "completed", at + timedelta(seconds=2)
        run.verdict = "fail" if run.findings else "pass"
        return run

    def decision(self, run: Run, ruling: Ruling, records: int = 1) -> Decision:
        kept = ruling == "allowed"
        return Decision(
            self._id(),
            "commit",
            ruling,
            run.calls[0] if run.calls else None,
            at=run.started_at,
            policy_digest=run.policy_digest,
            findings=[] if kept else [self._finding("wrong", "stuck-orders-stay-open")],
            changes=[self._change(run) for _ in range(records)],
            statements=["UPDATE tickets SET status = ?, updated_at = NOW() WHERE id = ?"],
            kept=kept,
            committed=kept,
        )

    def entries(self, run: Run) -> list[bytes]:
        encoder = self.encoder
        decisions = [encoder.decision(run, decision) for decision in run.decisions]
        return [encoder.opening(run), *decisions, encoder.call(run, run.calls[0]), encoder.end(run)]

    def _change(self, run: Run) -> Change:
        start = (str(self._random.randrange(10**9)), run.params["order_id"], "Where is my parcel?")
        rest = ("0.00", f"{run.started_at:%Y-%m-%d %H:%M:%S.%f}+00")
        return Change(TICKETS, (*start, "open", *rest), (*start, "hold", *rest))

    def _finding(self, kind: Kind, rule: str) -> Finding:
        message = "The carrier exception is still open. Put the ticket on hold."
        return Finding(kind, "support", rule, message, "tickets", {"id": 20}, "status", "hold", "x")

    def _id(self) -> str:
        return uuid.UUID(int=self._random.getrandbits(128)).hex


def fill(url: str, entries: int) -> float:
    """Add about `entries` entries, spread over the last 30 days. Returns the seconds of sealing."""
    history, began, sealing = History(), now(), 0.0
    errors = Console(stderr=True)
    with reading.connect(url) as connection:
        done, lines = 0, [history.first_entry]
        steps = [*range(2000, entries, 2000), entries]
        for goal in track(steps, "Filling", console=errors, transient=True):
            while done + len(lines) < goal:
                age = timedelta(days=30) * (1 - (done + len(lines)) / entries)
                lines += history.entries(history.run(began - age))
            with connection.cursor().copy("copy statewatch.inbox (evidence) from stdin") as copy:
                for line in lines:
                    copy.write_row([line])
            done, lines, start = done + len(lines), [], time.perf_counter()
            reading.catch_up(connection)
            sealing += time.perf_counter() - start
        for run in reading.list_runs(connection, limit=20):
            whole = reading.load_run(connection, run.id)
            assert whole is not None
            need = {"id": f"ap-{run.seq:016x}", "fingerprint": run.id, "policy": "support"}
            need |= {"rule": "large-refund", "summary": "A refund of more than 500."}
            attempt = history.encoder.attempt(whole, whole.decisions[0]).decode()
            connection.execute(
                "select statewatch.claim_approvals(%s, %s, %s, %s::json, 3600, %s)",
                [run.agent, run.id, run.workflow, jsontext.dumps([need]).decode(), attempt],
            )
        tables = "statewatch.entries, statewatch.inbox, statewatch.alarms"
        connection.execute(f"vacuum analyze {tables}")  # if the owner
    return sealing


def commit_path() -> Iterator[str]:
    history = History()
    for records, rounds in ((1, 20_000), (100_000, 3)):
        run = history.run(now())
        run.origin, run.workflow, run.calls = "transaction", UNATTRIBUTED, []
        run.decisions = [history.decision(run, "allowed", records)]
        start = time.process_time()
        for _ in range(rounds):
            size = len(history.encoder.evidence(run, run.decisions, ended=True))
        each = (time.process_time() - start) / rounds
        yield f"evidence for {records:,} changed rows: {each * 1e6:,.0f} us of CPU, {size:,} bytes"


def searches(url: str, count: int) -> Iterator[str]:
    """Each from connecting to having its answer, for 20 runs from all over the ledger."""
    with reading.connect(url) as connection:
        start = time.perf_counter()
        index.catch_up(connection)
        took = time.perf_counter() - start
        connection.execute("vacuum analyze statewatch.entry_terms")
        [(size,)] = connection.execute("select pg_total_relation_size('statewatch.entry_terms')")
        yield f"  indexing: {took / count * 1e6:.0f} us and {size / count:,.0f} bytes each"
        connection.execute(TABLES)
        query = "select run from statewatch.entries where seq = any (%s)"
        ids = connection.execute(query, [list(range(2, count, count // 20))]).fetchall()
        runs = [run for (run_id,) in ids if (run := reading.load_run(connection, run_id))]
    rows = [run.decisions[-1].changes[0].row for run in runs]
    ways: dict[str, Callable[[reading.SyncConnection, Row], Sized]] = {
        "history by key": lambda ledger, row: (
            find_history(ledger, "tickets", [f"id={row[0]}"]).events
        ),
        "history with --related": lambda ledger, row: (
            find_history(ledger, "orders", [f"id={row[1]}"], related=True).events
        ),
        "runs by param": lambda ledger, row: reading.list_runs(
            ledger, reading.Filter(params=[f"order_id={row[1]}"])
        ),
    }
    for name, search in ways.items():
        times = []
        for row in rows:
            start = time.perf_counter()
            with reading.connect(url) as connection:
                if not search(connection, row):
                    raise SystemExit(f"The search for {name} found nothing.")
            times.append((time.perf_counter() - start) * 1000)
        yield f"  {name}: median {statistics.median(times):.0f} ms, at most {max(times):.0f} ms"


def measure(*arguments: str) -> str:
    """The time and peak memory of a command, by Linux's own count."""
    start, cpu, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    command = [sys.executable, "-m", "statewatch", "audit", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"`statewatch audit {arguments[0]}` failed.")
    took, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - cpu
    return f"{took:.1f} s ({cpu:.1f} s of its own CPU), {peak / 1024:.0f} MiB"


def measure_ledger(entries: int, only_searches: bool) -> Iterator[str]:
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        url, export = cluster.url(), f"{folder}/export.jsonl"
        install(url, Installation("agent"))
        sealing = fill(url, entries)
        with reading.connect(url) as connection:
            [(count, size)] = connection.execute(
                "select seq, pg_total_relation_size('statewatch.entries') from statewatch.chain"
            )
        yield f"{count:,} entries"
        yield f"  on disk, with indexes: {size / count:,.0f} bytes each"
        yield f"  sealing: {sealing / count * 1e6:.0f} us each"
        yield from searches(url, count)
        if only_searches:
            return
        yield f"  verify: {measure('verify', '--ledger', url)}"
        yield f"  export: {measure('export', '--ledger', url, '--output', export)}"
        yield f"  verify the export: {measure('verify', export)}"
        yield f"  export as CSV: {measure('export', '--ledger', url, '--format', 'csv')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--searches", action="store_true", help="leave out verify and export")
    options = parser.parse_args()
    # A tenth of the size first, to show that memory does not grow with the ledger.
    sizes = (options.entries // 10, options.entries)
    for results in (commit_path(), *(measure_ledger(size, options.searches) for size in sizes)):
        for line in results:
            print(line, flush=True)


if __name__ == "__main__":
    main()
