"""What statewatch runs inside a client's own transaction, when that is about to commit."""

import time
import zlib
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import orjson

from statewatch.config.settings import Limits
from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.core.model import Unjudged
from statewatch.core.pacing import aside
from statewatch.core.records import Change, Row
from statewatch.database.application import ApplicationDatabase
from statewatch.database.formulas import with_virtual_columns
from statewatch.database.images import Images, fewest_records, images_from, parsed_bytes
from statewatch.database.reader import PIN_SETTINGS, time_limit
from statewatch.gate.backend import Backend
from statewatch.gate.steps import BOOL, BYTEA, CUT_OFF, NAME, TEXT, Rows, Step, cells
from statewatch.policy.reader import Query
from statewatch.runs.commits import too_many_records
from statewatch.runs.ports import Captured
from statewatch.runs.sizes import run_too_large

_CELL = 11  # where the value begins in a DataRow of one column
_ANSWER_BYTES = 64 << 20  # of the rows that the rules' queries return
_PART_BYTES = 4 << 20
_LOCK_SLOTS = 1 << 20
_HIDES_COMMITS = "repeatable read"


class CommitLost(Exception):
    """The connection broke while a COMMIT was under way, so it may have taken place."""

    def __init__(self, xid: str) -> None:
        super().__init__(f"the answer to the commit of transaction {xid} was lost")
        self.xid = xid


class CommitSteps(NamedTuple):
    """How a transaction commits."""

    steps: Sequence[Step]
    real: bool = True  # false for a visit to a held run, which only releases a savepoint


_TAKE = "select statewatch.take($1, $2, $3, $4)"
_LARGE_OBJECTS = "pg_largeobject"
# How many pieces of large objects the transaction has written; no row if it counts none.
COUNT_LARGE_OBJECTS = Step("""
select written from (
    select pg_catalog.pg_stat_get_xact_tuples_inserted(oid)
        + pg_catalog.pg_stat_get_xact_tuples_updated(oid)
        + pg_catalog.pg_stat_get_xact_tuples_deleted(oid)
    from (select 'pg_catalog.pg_largeobject'::pg_catalog.regclass::pg_catalog.oid) as named (oid)
) as counted (written) where written > 0
""")
_FLUSH = Step("set constraints all immediate", clients=True)
_SAVE = Step("savepoint statewatch_check", kept=True)
_UNDO = Step("rollback to statewatch_check", kept=True)
_RELEASE = Step("release statewatch_check")
_RECOVER = [Step("rollback to statewatch_check"), _RELEASE]


@lru_cache(maxsize=1024)
def _stopping_at_rows(sql: str) -> str:
    return f"select statewatch.look_again() where exists (\n{sql}\n)"


def _excess(images: Sequence[Images], rows: int, limits: Limits) -> Unjudged | None:
    """The limit that a commit is past, as far as that shows before its rows are parsed."""
    if rows > limits.run_records and fewest_records(images) > limits.run_records:
        return too_many_records(limits.run_records)
    if parsed_bytes(images) > 2 * limits.run_bytes:  # an update's images share values
        return run_too_large(limits)
    return None


class GatedTransaction:
    """Also the judge's `Reader`, so that rules see the transaction's new rows."""

    def __init__(
        self,
        backend: Backend,
        database: ApplicationDatabase,
        secret: bytes,
        limits: Limits,
        end: CommitSteps,
    ) -> None:
        self._backend, self._database, self._secret = backend, database, secret
        self._limits, self._end = limits, end
        # What `statewatch.take` said of the transaction, besides its rows.
        self._taken: dict[str, Any] = {}
        self._deadline = time.monotonic() + limits.judge_seconds
        self.flushed = False  # whether it had deferred triggers

    @property
    def run_setting(self) -> str | None:
        return self._taken.get("run") or None

    @property
    def xid(self) -> str | None:
        return self._taken.get("xid")

    @property
    def is_visit(self) -> bool:
        return not self._end.real

    async def take(self, *, flush: bool) -> Rows:
        """Take the row images, which lets the transaction commit. Pass the answer to `captured`."""
        flags = [b"\1" if flag else b"\0" for flag in (flush, not self._end.real)]
        params = [self._secret, *flags, self._database.trigger_name]
        take = Step(_TAKE, (BYTEA, BOOL, BOOL, NAME), params, most_bytes=self._limits.commit_bytes)
        answer = (await self._backend.run([_FLUSH, take] if flush else [take]))[-1]
        self.flushed = flush
        return await self.take(flush=True) if answer and answer[0][_CELL:] == b"flush" else answer

    async def captured(self, answer: Rows, large_objects: Rows | None = None) -> Captured:
        """Empties `answer`, which can be large.

        In a held run, `large_objects` is what COUNT_LARGE_OBJECTS gave before the work in question.
        """
        if not answer:
            return Captured()
        started = time.perf_counter()
        head = self._taken = orjson.loads(answer[0][_CELL:])
        self._backend.steps.check_kept(head["prepared"])
        unwatched = head["unwatched"] or []
        if large_objects and _LARGE_OBJECTS in unwatched:
            # Their lock outlasts the savepoint of a visit that was rolled back.
            [counted] = await self._backend.run([COUNT_LARGE_OBJECTS])
            if counted == large_objects:
                unwatched.remove(_LARGE_OBJECTS)
        blind_spots = [
            Unjudged(
                f"it wrote to {table}, which has no capture. {await self._database.remedy(table)}",
                sqlstate=sqlstates.FEATURE_NOT_SUPPORTED,
            )
            for table in unwatched
        ]
        changes: list[Change] = []
        limits = self._limits
        if answer[-1] == CUT_OFF:
            text = f"its rows take more than {limits.commit_bytes:,} bytes (limits.commit_bytes)"
            if len(answer) > limits.run_records:
                text += f", and more than {limits.run_records:,} changes (limits.run_records)"
            blind_spots.append(Unjudged(text))
        else:
            rows = len(answer) - 1
            images = await aside(rows, lambda: images_from(answer[1:], _CELL, *head["shapes"]))
            answer.clear()
            if excess := await aside(rows, partial(_excess, images, rows, limits)):
                blind_spots.append(excess)
            else:
                try:
                    changes = await self._database.changes(images, rows)
                    self._deadline = time.monotonic() + limits.judge_seconds
                    changes = await with_virtual_columns(changes, self)
                except QueryFailed as failure:
                    blind_spots.append(Unjudged(str(failure), sqlstate=failure.sqlstate))
        self._deadline = time.monotonic() + limits.judge_seconds
        return Captured(changes, blind_spots, started=started - head["seconds"])

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        return await self._database.unhiding.read(queries, self._read)

    async def _read(self, queries: Sequence[Query]) -> list[list[Row]]:
        steps = self._checking(queries, [query.sql for query in queries])
        results = (await self._run_checks([*steps, _RELEASE], len(queries)))[2:-2]
        if any(CUT_OFF in rows for rows in results):
            raise QueryFailed(
                sqlstates.PROGRAM_LIMIT_EXCEEDED, "a rule's query returned too many rows"
            )
        return [
            [
                tuple([None if cell is None else cell.decode() for cell in cells(row)])
                for row in rows
            ]
            for rows in results
        ]

    async def lock(self, keys: Sequence[str]) -> None:
        if self._taken.get("isolation") == _HIDES_COMMITS:
            raise QueryFailed(
                sqlstates.FEATURE_NOT_SUPPORTED, "`lock` needs READ COMMITTED or SERIALIZABLE"
            )
        slots = ",".join(str(zlib.crc32(key.encode()) % _LOCK_SLOTS) for key in keys)
        lock = Step(
            "select statewatch.take_locks($1, $2::integer[])",
            (BYTEA, TEXT),
            [self._secret, b"{%s}" % slots.encode()],
        )
        limit = "select pg_catalog.set_config('statement_timeout', $1, true)"
        current = Step("select pg_catalog.current_setting('statement_timeout')")
        timed = Step(limit, (TEXT,), [self._time_left()])
        results = await self._run_checks([_SAVE, current, timed, lock], 1)
        await self._backend.run([Step(limit, (TEXT,), cells(results[1][0]))])

    async def commit(self, evidence: bytes, provided: Sequence[Query] = ()) -> bool:
        """Write the evidence and commit, in one round trip.

        If one of `provided` fails or returns a row, nothing is written, the transaction stays
        open, and the answer is False. Raises QueryFailed if the commit is known to have failed,
        and CommitLost if nobody knows.
        """
        steps: list[Step] = []
        if provided:
            try:
                provided = self._database.unhiding.routed(provided)
                steps = self._checking(provided, [_stopping_at_rows(q.sql) for q in provided])
            except QueryFailed:
                return False
        else:
            evidence = await self._record_most_of(evidence)
        checks = len(steps)
        if evidence:
            steps.append(self._recording(evidence))
        try:
            await self._backend.run([*steps, *self._end.steps])
        except QueryFailed as failure:
            if not 0 < failure.index < checks:
                raise
            await self._backend.run(_RECOVER)
            return False
        except ConnectionError:
            if self._end.real and self.xid:
                raise CommitLost(self.xid) from None
            raise
        return True

    async def _record_most_of(self, evidence: bytes) -> bytes:
        """Many entries go ahead in parts, since sending copies them. Gives the rest."""
        start = 0
        while (end := evidence.find(b"\n", start + _PART_BYTES)) > 0:
            await self._backend.run([self._recording(evidence[start:end])])
            start = end + 1
        return evidence[start:]

    def _recording(self, entries: bytes) -> Step:
        record = "select statewatch.record($1, $2)"
        return Step(record, (BYTEA, BYTEA), [self._secret, entries], kept=True)

    def _time_left(self) -> bytes:
        if (left := self._deadline - time.monotonic()) <= 0:
            limit = self._limits.judge_seconds
            raise QueryFailed(
                sqlstates.QUERY_CANCELED,
                f"judging took more than {limit:g} s (limits.judge_seconds)",
            )
        return time_limit(left)

    def _checking(self, queries: Sequence[Query], texts: Sequence[str]) -> list[Step]:
        """Rolling back to the savepoint puts the client's settings back."""
        pins = [self._time_left(), *self._database.dialect]
        steps = [_SAVE, Step(PIN_SETTINGS, (BYTEA,) * len(pins), pins, kept=True)]
        for query, sql in zip(queries, texts, strict=True):
            params = [None if p is None else p.encode(errors="surrogatepass") for p in query.params]
            steps.append(
                Step(sql, (TEXT,) * len(params), params, kept=True, most_bytes=_ANSWER_BYTES)
            )
        return [*steps, _UNDO]

    async def _run_checks(self, steps: Sequence[Step], queries: int) -> list[Rows]:
        try:
            return await self._backend.run(steps)
        except QueryFailed as failure:
            await self._backend.run(_RECOVER)
            failure.index = min(max(failure.index - 2, 0), queries - 1)
            raise
