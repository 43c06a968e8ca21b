"""Keeping up with the WAL, and telling the engine how far it has got.

All order here is that of positions in the WAL. A slot begins at the present, so whatever ends a
stream leaves a gap, and every run that is open then ends as `error`.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress

import structlog

from statewatch.core.errors import BadInput, Unavailable
from statewatch.core.model import Unjudged
from statewatch.ledger.inferences import Inferences
from statewatch.policy.reader import Judgement
from statewatch.runs.live import LiveRun
from statewatch.runs.service import Runs
from statewatch.wal.checks import WOULD_BE_SYNCHRONOUS
from statewatch.wal.database import Moment, WatchedDatabase
from statewatch.wal.rivals import Rivals
from statewatch.wal.routing import Router
from statewatch.wal.stream import Stream
from statewatch.wal.transactions import Assembler
from statewatch.wal.watches import Watch

log = structlog.get_logger()

_BEAT_SECONDS = 0.5
# Waking for each commit would cost more than reading it. Nobody who waits is kept waiting.
_PAUSE_SECONDS = 0.05
_SLOT_SECONDS = 2  # after which the wait for a slot is reported
_BRIEF_SECONDS = 1
_DOWN = "the WAL is not being read"
_NO_SLOT_YET = "the replication slot waits for older transactions to end"
_BLOCKERS = "select pg_blocking_pids(%s)"
_INTERRUPTED = "the WAL was not being read for a part of it, so its changes may not all be known"
_MISTAGGED = "its tag was emitted outside its transaction: give pg_logical_emit_message `true`"


class _Reading:
    """One stream, from the making of its slot to its end."""

    def __init__(self, stream: Stream, assembler: Assembler) -> None:
        self.stream, self.assembler = stream, assembler
        self.judged = 0  # every commit before this position has been judged
        self.is_over = False
        self.heard_at = time.monotonic()
        # Positions that it has yet to reach, each with a time at which the WAL had reached it.
        self.ahead: deque[tuple[int, float]] = deque()
        self.waiters = 0
        self.wanted = asyncio.Event()  # set when somebody begins to wait
        self._moved = asyncio.Event()

    @property
    def lag_seconds(self) -> float:
        return time.monotonic() - self.ahead[0][1] if self.ahead else 0

    def advance(self, position: int) -> None:
        self.judged = position
        while self.ahead and self.ahead[0][0] <= position:
            self.ahead.popleft()
        self._moved.set()
        self._moved = asyncio.Event()

    def end(self) -> None:
        self.is_over = True
        self._moved.set()

    async def reach(self, position: int) -> None:
        """Returns also if the stream ends first."""
        if self.judged >= position:
            return
        self.waiters += 1
        self.wanted.set()
        self.stream.report(wants_answer=True)
        try:
            while self.judged < position and not self.is_over:
                await self._moved.wait()
        finally:
            self.waiters -= 1


class WalFeed:
    """Implements `runs.ports.Feed`, which says what each method promises."""

    def __init__(self, runs: Runs, database: WatchedDatabase, inferences: Inferences) -> None:
        self.trouble: str | None = _DOWN  # in words that quote nothing
        self._settings, self._database = runs.context.settings, database
        self._inferences = inferences
        self._watches: dict[str, Watch] = {}  # by run id
        self._router = Router(runs, database, self._watches)
        self._reading: _Reading | None = None
        self._down_since = time.monotonic()
        self._failure: str | None = None  # why the last stream ended
        self._tried = asyncio.Event()  # set when the first attempt has something to show
        self._task: asyncio.Task[None] | None = None

    @property
    def lag_seconds(self) -> float:
        """Without a stream, for how long there has been none."""
        return self._reading.lag_seconds if self._reading else time.monotonic() - self._down_since

    async def start(self) -> None:
        """Raises BadInput if the first attempt fails."""
        self._task = asyncio.create_task(self._keep_reading())
        await self._tried.wait()
        if self._failure:
            raise BadInput(f"{self._failure} `statewatch doctor` checks all that it needs.")

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def watch(self, live: LiveRun) -> None:
        tags_suffice = self._settings.attribution == "tagged"
        watch = Watch(live, self._router.traffic, tags_suffice=tags_suffice)
        reading = self._reading
        if reading and (moment := await self._moment(reading)):
            # A transaction that has begun to arrive was committed before the run could do anything.
            watch.opened = max(moment.written, reading.assembler.latest + 1)
            watch.publication = moment.publication
        else:
            watch.gap(_INTERRUPTED)
        self._watches[live.run.id] = watch

    def forget(self, live: LiveRun) -> None:
        if (watch := self._watches.get(live.run.id)) and watch.live is live:
            del self._watches[live.run.id]

    async def keep_order(self, live: LiveRun) -> None:
        if live.loaded.relates_changes_to_talk:
            await self.catch_up(live)
            return
        # Not cancelled: that would wait for a database that may be the cause of the delay.
        await asyncio.wait([asyncio.create_task(self._try_to_catch_up())], timeout=_BRIEF_SECONDS)
        if watch := self._watches.get(live.run.id):
            watch.scope(self._database.catalog)

    async def _try_to_catch_up(self) -> None:
        if (reading := self._reading) and (moment := await self._moment(reading)):
            await self._reach(reading, moment, _BRIEF_SECONDS)

    async def catch_up(self, live: LiveRun) -> None:
        if (watch := self._watches.get(live.run.id)) is None:
            return
        reading, seconds = self._reading, self._settings.limits.lag_seconds
        if not (reading and (moment := await self._moment(reading))):
            watch.gap(_INTERRUPTED)
            return
        if not live.takes_writes:
            watch.closed = min(watch.closed, moment.written)
        if not await self._reach(reading, moment, seconds) and not reading.is_over:
            watch.gap(f"the WAL's reader is more than {seconds:g} s behind (limits.lag_seconds)")
        if watch.publication not in (None, moment.publication):
            watch.gap("the publication was changed while it was open")
        watch.scope(self._database.catalog)

    async def add_doubts(self, live: LiveRun, judgement: Judgement) -> None:
        watch, database = self._watches.get(live.run.id), self._database
        if watch is None:  # it ended while it was being checked
            judgement.errors.append(Unjudged("it has ended meanwhile"))
            return
        try:
            await database.load(always=False)  # for a table that is new
        except Unavailable:
            watch.gap(_INTERRUPTED)
        await watch.add_doubts(judgement, database.catalog, database.unwatched, database.reader)

    async def _moment(self, reading: _Reading) -> Moment | None:
        """None unless the stream is alive, and that of the server that takes the writes."""
        with suppress(Unavailable):
            moment = await self._database.moment(reading.stream.slot)
            if moment.has_slot and moment.publication and not reading.is_over:
                return moment
        return None

    async def _reach(self, reading: _Reading, moment: Moment, seconds: float) -> bool:
        with suppress(TimeoutError):
            if moment.written > moment.flushed:
                await self._database.flush()
            async with asyncio.timeout(seconds):
                await reading.reach(moment.written)
        return reading.judged >= moment.written

    async def _keep_reading(self) -> None:
        while True:
            try:
                await self._read_one_stream()
            except* Unavailable as errors:
                if (failure := str(_first(errors))) != self._failure:
                    log.error("the WAL is not being read; open runs end as errors", reason=failure)
                self._failure = failure
            except* Exception:
                self._failure = "Reading the WAL failed."
                log.exception("reading the WAL failed, and begins anew")
            self.trouble = _DOWN
            self._tried.set()
            await asyncio.sleep(_BEAT_SECONDS)

    async def _read_one_stream(self) -> None:
        limits = self._settings.limits
        await self._refuse_to_be_waited_for()
        stream = await Stream.connect(self._database.own.url)
        reading = _Reading(stream, Assembler(limits, self._watches.__contains__))
        try:
            reporting = asyncio.create_task(self._report_wait(stream))
            try:
                await stream.start(limits.lease_seconds)
            finally:
                reporting.cancel()
            await self._check(reading)
            self._reading, self.trouble, self._failure = reading, None, None
            self._tried.set()
            log.info("reading the WAL", slot=stream.slot)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._read(reading))
                group.create_task(self._keep_confirming(reading))
                group.create_task(self._keep_measuring(reading))
        finally:
            if self._reading:
                self._reading, self._down_since = None, time.monotonic()
            for watch in self._watches.values():
                if watch.closed > reading.judged:
                    watch.gap(_INTERRUPTED)
            reading.end()
            await stream.close()

    async def _refuse_to_be_waited_for(self) -> None:
        if (await self._database.moment(slot="")).awaits_any_standby:
            raise Unavailable(str(WOULD_BE_SYNCHRONOUS))

    async def _report_wait(self, stream: Stream) -> None:
        await asyncio.sleep(_SLOT_SECONDS)
        self.trouble, blockers = _NO_SLOT_YET, []
        self._tried.set()
        with suppress(Unavailable):
            [(blockers,)] = await self._database.ask(_BLOCKERS, stream.pid)
        log.warning(_NO_SLOT_YET, pids=blockers)

    async def _read(self, reading: _Reading) -> None:
        stream, assembler = reading.stream, reading.assembler
        patience = self._settings.limits.lag_seconds / 3
        rivals = Rivals(stream, self._database, self._inferences, patience)
        while True:
            messages = await stream.read()
            reading.heard_at = time.monotonic()
            batch = assembler.add(messages, skip=not self._watches)
            if assembler.owes_answer:
                assembler.owes_answer = False
                stream.report(wants_answer=False)
            while assembler.mistagged:
                self._watches[assembler.mistagged.pop()].gap(_MISTAGGED)
            await self._router.route(batch, rivals, assembler.passed)
            del messages, batch
            stream.confirm(assembler.passed)
            reading.advance(assembler.passed)
            if stream.has_more or reading.waiters:
                await asyncio.sleep(0)
                continue
            reading.wanted.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PAUSE_SECONDS):
                    await reading.wanted.wait()

    async def _keep_confirming(self, reading: _Reading) -> None:
        """To give up the slot is also what frees the WAL that a slow reader holds back."""
        seconds = self._settings.limits.lag_seconds
        while max(reading.lag_seconds, time.monotonic() - reading.heard_at) <= seconds:
            reading.stream.report(wants_answer=True)
            await asyncio.sleep(min(_BEAT_SECONDS, seconds / 4))
        raise Unavailable(f"The WAL's reader is more than {seconds:g} s behind.")

    async def _keep_measuring(self, reading: _Reading) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            with suppress(_Unasked):
                moment = await self._check(reading)
                if reading.ahead and moment.written > moment.flushed == reading.ahead[-1][0]:
                    await self._database.flush()  # what is on disk may end within a record
                if moment.flushed > reading.judged:
                    reading.ahead.append((moment.flushed, time.monotonic()))

    async def _check(self, reading: _Reading) -> Moment:
        try:
            moment = await self._database.moment(reading.stream.slot)
        except Unavailable as error:
            raise _Unasked(str(error)) from None
        if moment.awaits_any_standby:
            raise Unavailable(str(WOULD_BE_SYNCHRONOUS))
        if not moment.publication:
            raise Unavailable("Cannot read the WAL: there is no publication statewatch.")
        if not moment.has_slot:
            raise Unavailable("Cannot read the WAL: the primary does not have this slot.")
        return moment


class _Unasked(Unavailable):
    """The database could not be asked about the stream, which may be well."""


def _first(errors: BaseException) -> BaseException:
    return _first(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors
