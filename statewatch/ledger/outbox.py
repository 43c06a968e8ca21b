"""The entries that no application transaction carries, on their way to the ledger."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import structlog

from statewatch.core.errors import Unavailable
from statewatch.core.model import now
from statewatch.ledger.encoding import Encoder
from statewatch.ledger.lease import Lease
from statewatch.ledger.link import LedgerLink

log = structlog.get_logger()

MOST_BYTES = 64 << 20  # past this, calls and refusals are dropped; past twice this, everything
_BATCH_ENTRIES, _BATCH_BYTES = 500, 1 << 20
_GATHER_SECONDS, _RETRY_SECONDS = 0.05, 0.5
_FLUSH_SECONDS, _FAILING_FLUSH_SECONDS = 5, 2
_WRITE = "select statewatch.write_batch(%s, %s, %b, %s::text[], %s::text[])"


class _Queued(NamedTuple):
    line: bytes
    ends: str | None  # the run that it ends
    sidecar: str  # the lease under which it was noted


class _Batch(NamedTuple):
    sidecar: str
    number: int
    entries: list[_Queued]


class Outbox:
    def __init__(self, link: LedgerLink, encoder: Encoder, lease: Lease) -> None:
        self.noted = self.written = 0  # counts of entries
        self.failing = False
        self._link, self._encoder, self._lease = link, encoder, lease
        self._queue: deque[_Queued] = deque()
        self._bytes = 0
        self._batch: _Batch | None = None  # sent unchanged until it is known to be written
        self._batches = 0
        self._dropped, self._dropped_since = 0, now()
        self._wake, self._writing = asyncio.Event(), asyncio.Lock()
        self._flushing: set[asyncio.Task[Unavailable | None]] = set()

    def add(
        self, encode: Callable[[], bytes], *, vital: bool = False, ends: str | None = None
    ) -> None:
        if self._bytes >= (2 * MOST_BYTES if vital else MOST_BYTES):
            self._drop("the queue is full", ends)
            return
        try:
            line = encode()
        except (TypeError, ValueError, RecursionError) as error:
            self._drop(f"it has no JSON form ({type(error).__name__})", ends)
            return
        self._queue.append(_Queued(line, ends, self._lease.id))
        self._bytes += len(line)
        self.noted += 1
        self._wake.set()

    async def flush(self) -> None:
        if self.written == self.noted and not self._dropped:
            return
        # A task of its own, which neither a timeout nor the caller's cancellation interrupts.
        writing = asyncio.create_task(self._write_through(self.noted))
        self._flushing.add(writing)
        writing.add_done_callback(self._flushing.discard)
        patience = _FAILING_FLUSH_SECONDS if self.failing else _FLUSH_SECONDS
        await asyncio.wait([writing], timeout=patience)
        if not writing.done():
            raise Unavailable(f"The ledger did not answer within {patience} s.")
        if failure := writing.result():
            raise failure

    async def keep_writing(self) -> None:
        while True:
            await self._wake.wait()
            await asyncio.sleep(_RETRY_SECONDS if self.failing else _GATHER_SECONDS)
            self._wake.clear()
            await self._write_through(self.noted)
            if self.written < self.noted:
                self._wake.set()

    def _drop(self, why: str, ends: str | None) -> None:
        if not self._dropped:
            self._dropped_since = now()
            log.error("ledger entries are being dropped", reason=why)
        self._dropped += 1
        self._wake.set()
        if ends is not None:  # else the run would stay open for as long as this sidecar lives
            self._lease.forfeit()

    async def _write_through(self, count: int) -> Unavailable | None:
        async with self._writing:
            try:
                while self.written < count:
                    await self._write_batch()
            except Unavailable as failure:
                if not self.failing:
                    log.warning("ledger entries are waiting", reason=str(failure))
                self.failing = True
                return failure
            if self._dropped and self._bytes < MOST_BYTES:
                gap = {"entries": self._dropped, "since": self._dropped_since}
                self._dropped = 0
                self.add(lambda: self._encoder.event("gap", gap), vital=True)
        return None

    async def _write_batch(self) -> None:
        batch = self._batch = self._batch or self._next_batch()
        columns = [list(column) for column in zip(*batch.entries, strict=True)]
        if self.failing:  # a commit whose answer was lost may have ended one of these runs
            with suppress(Unavailable):
                await self._link.rows("select statewatch.seal()")
        taken_over = await self._link.value(_WRITE, [batch.sidecar, batch.number, *columns])
        self._batch, self.failing = None, False
        self.written += len(batch.entries)
        self._bytes -= sum(len(entry.line) for entry in batch.entries)
        for run_id in taken_over:
            log.warning("the run was already ended or taken over", run=run_id)
        if taken_over:
            self._lease.check_soon()

    def _next_batch(self) -> _Batch:
        entries: list[_Queued] = []
        size = 0
        while self._queue and len(entries) < _BATCH_ENTRIES and size < _BATCH_BYTES:
            entries.append(self._queue.popleft())
            size += len(entries[-1].line)
        self._batches += 1
        return _Batch(self._lease.id, self._batches, entries)
