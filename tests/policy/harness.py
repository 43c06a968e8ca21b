"""Drives the engine as the gate does, in a transaction that is rolled back."""

import textwrap

from statewatch.database.catalog import read_catalog
from statewatch.database.reader import ConnectionReader
from statewatch.database.scratch import ScratchCapture
from statewatch.policy import parse_policies
from statewatch.policy.reader import Judgement
from statewatch.runs import endings
from statewatch.runs.attribution import Claim
from statewatch.runs.memory import FixedDatabase, PlayedCommit, engine_in_memory
from statewatch.runs.ports import Captured
from statewatch.runs.service import RunRequest

SCHEMA = """
create schema billing;
create type billing.state as enum ('due', 'paid');
create domain price as numeric(10,2) not null;
create domain billing.known_state as billing.state;
create table orders (id int primary key, customer text, status text, total numeric(10,2),
    updated_at timestamptz);
create table shipments (order_id int, status text);
create table tickets (id int primary key, order_id int, status text, priority text, tags text[],
    meta jsonb, updated_at timestamptz);
create table refunds (id int generated always as identity primary key, order_id int,
    amount numeric(10,2), created_at timestamptz default clock_timestamp());
create table leases (id int primary key, ends timestamptz default now(),
    holder text default current_user, etag uuid default gen_random_uuid());
insert into leases values (1);
create table notes (body text);
create table calls (id int primary key);
create table billing.invoices (id int primary key, state billing.state, fee price);
create table "Odd ""Name"" é" ("The Key" text primary key, "select" int);
create table kinds (id int primary key, t text, v varchar(3), c char(4), b boolean, i int,
    n numeric(10,2), f float4, d date, ts timestamp, tz timestamptz, iv interval, u uuid,
    j json, jb jsonb, ta text[], na numeric(4,1)[], e billing.state, de billing.known_state,
    bin bytea, p point, r numrange);
create table slots (day date, at time, note text, primary key (day, at));
insert into orders values (1, 'ann', 'open', 100, null), (2, 'bob', 'open', 900, null);
insert into shipments values (1, 'exception'), (2, 'delivered');
insert into tickets values (20, 1, 'open', 'low', '{a,b}', '{"l": [1, 2]}', null),
    (21, 2, 'hold', 'low', '{}', null, null);
insert into billing.invoices values (1, 'due', 5);
"""
SCHEMAS = ("public", "billing")


class RecordingReader:
    def __init__(self, reader):
        self._reader = reader
        self.batches, self.rows, self.locks = [], [], []

    async def read(self, queries):
        self.batches.append(queries)
        results = await self._reader.read(queries)
        self.rows += [row for rows in results for row in rows]
        assert all(cell is None or type(cell) is str for row in self.rows for cell in row)
        return results

    async def lock(self, keys):
        self.locks.append(list(keys))


class Desk:
    def __init__(self, runner, connection):
        self.wait, self.connection = runner.run, connection
        self.catalog = self.wait(read_catalog(connection, SCHEMAS))
        self.capture = ScratchCapture(connection, self.catalog)
        self.wait(self.capture.install())
        self.sql("savepoint start")

    def sql(self, statement):
        self.wait(self.connection.execute(statement))

    def reset(self):
        self.sql("rollback to start")

    def open(self, *policies, request=None, redaction=None, seconds=5, **params):
        """A policy without a `name` is called `p`."""
        self.reset()
        texts = [textwrap.dedent(text) for text in policies]
        found = parse_policies([t if "\nname:" in f"\n{t}" else f"name: p\n{t}" for t in texts])
        return Attempt(
            self, found, RunRequest("w", "r-1", params, request=request), redaction, seconds
        )


class Attempt:
    """One run. Each step gives what the judge said of it, and the run can go on after `end`."""

    def __init__(self, desk, policies, request, redaction, seconds):
        self.desk = desk
        self.reader = RecordingReader(ConnectionReader(desk.connection, SCHEMAS, seconds))
        database = FixedDatabase(desk.catalog, self.reader)
        self._runs = engine_in_memory(policies, database, workflow="w", redaction=redaction)
        self.run = desk.wait(self._runs.open(request))
        self._live = self._runs.registry.get(self.run.id)
        self.judge = self._live.judge

    def call(self, tool, is_error=False, **arguments):
        judgement = self._decided(self._runs.start_call(self.run, tool, arguments))
        self._runs.finish_call(self.run.calls[-1], is_error=is_error)
        return judgement

    def commit(self, statement, keep=True):
        self.desk.sql(f"savepoint tried; {statement}")
        pending = PlayedCommit(Captured(self.desk.wait(self.desk.capture.take())), self.reader)
        judgement = self._decided(self._runs.propose(self._claim(), pending, vetoed=not keep))
        self.desk.sql("release tried" if self.run.decisions[-1].kept else "rollback to tried")
        return judgement

    def observe(self, changes):
        return self._decided(self._runs.observe(self._claim(), Captured(changes), "probe"))

    def end(self, *statements):
        for statement in statements:
            self.commit(statement)
        return self.desk.wait(endings.judge_whole(self._runs.context, self._live))

    def _claim(self):
        return Claim(self._live, call=self.run.calls[-1] if self.run.calls else None)

    def _decided(self, step):
        earlier = len(self.run.decisions)
        self.desk.wait(step)
        if len(self.run.decisions) == earlier:
            return Judgement()
        decision = self.run.decisions[-1]
        return Judgement(list(decision.findings), list(decision.errors), list(decision.needs))


def kinds(judgement):
    assert not judgement.errors, judgement.errors
    return sorted(finding.kind for finding in judgement.findings)
