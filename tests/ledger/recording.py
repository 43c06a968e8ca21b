"""A real LedgerStore driven from synchronous tests, and runs to record with it."""

import asyncio
import itertools
import threading

import psycopg
import uvloop

from statewatch.config.settings import Settings
from statewatch.core.model import ApprovalNeed, Call, Decision, Finding, Run, now
from statewatch.core.records import Change, Column, Table
from statewatch.core.redaction import Redaction
from statewatch.ledger.store import LedgerStore

TICKETS = Table(
    "public",
    "tickets",
    (
        Column("id", "integer", "int4", generated=True),
        Column("status", "text", "text"),
        Column("amount", "numeric(10,2)", "numeric"),
        Column("email", "text", "text"),
    ),
    ("id",),
)
WRONG = Finding(
    *("wrong", "support", "stay-open", "The ticket must stay open."),
    *("tickets", {"id": 20}, "status", "hold", "solved"),
)
POLICY = """\
version: 1
name: support
workflows: [support]
require:
  - {name: stay-open, table: tickets, check: new.status <> 'solved'}
"""
_numbers = itertools.count(1)


def update(old="open", new="solved", key=20):
    rest = ("25.50", "ann@example.com")
    return Change(TICKETS, (str(key), old, *rest), (str(key), new, *rest))


def new_run(run_id=None, workflow="support", **fields):
    return Run(run_id or f"r-{next(_numbers)}", "default", workflow, **fields)


def new_call(run, tool="update_ticket", arguments=None, **fields):
    seq = len(run.calls) + 1
    fields = {"outcome": "ok", "started_at": now(), "ended_at": now(), **fields}
    run.calls.append(Call(f"c-{seq}", seq, tool, arguments or {"id": 20}, **fields))
    return run.calls[-1]


def decide(run, ruling="allowed", changes=None, **fields):
    kept = ruling in ("allowed", "would_block")
    decision = Decision(
        *(f"d-{next(_numbers)}", "commit", ruling, run.calls[-1] if run.calls else None),
        changes=[update()] if changes is None else changes,
        statements=["UPDATE tickets SET status = ? WHERE id = ?"],
        **{"kept": kept, "committed": kept and not run.per_run, **fields},
    )
    run.decisions.append(decision)
    if kept:
        run.changes.add(decision.changes)
    return decision


def need(fingerprint="refund-600"):
    return ApprovalNeed("support", "large-refund", fingerprint, "A refund of 600.")


def end(run, findings=(), ending="completed"):
    run.ending, run.ended_at, run.findings = ending, now(), list(findings)
    run.verdict = "fail" if findings else "pass"
    return run


class Recorder:
    """Has the store's methods, and calls them on the store's own event loop."""

    def __init__(self, app, redaction=None, **settings):
        self.app, self.leases_lost = app, 0
        self.store = LedgerStore(
            Settings(**{"ledger": app.ledger_url, **settings}), redaction or Redaction()
        )
        self.store.on_lease_lost = self._count_loss
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        return lambda *args, **options: self.on_loop(getattr(self.store, name), *args, **options)

    def on_loop(self, function, *args, **options):
        async def call():
            result = function(*args, **options)
            return await result if asyncio.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def commit(self, run, *decisions, ended=False):
        """Write evidence as the gate does, in a transaction that is not the ledger's."""
        self.app.sql(
            "select statewatch.append_evidence(%s)", [self.evidence(run, decisions, ended=ended)]
        )

    def claim_orphans(self):
        return list(iter(self.claim_orphan, None))

    def record(self, run, findings=(), blocked=False):
        """A whole run: one call, perhaps a blocked commit, a kept one, and the ending."""
        self.open_run(run)
        call = new_call(run)
        if blocked:
            self.note_decision(run, decide(run, "blocked", findings=[WRONG]))
        self.commit(run, decide(run))
        self.note_call(run, call)
        self.note_end(end(run, findings))
        self.flush()
        return run

    def crash(self):
        """Stop as a killed process would, with nothing written or given up."""

        async def die():
            tasks, self.store._tasks = self.store._tasks, []
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.store._writer.close()
            await self.store._reader.close()

        self.on_loop(die)

    def stop(self):
        self.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _count_loss(self):
        self.leases_lost += 1


def as_superuser(app, *statements):
    with psycopg.connect(app.superuser_url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)
