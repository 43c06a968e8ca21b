"""A connection to PostgreSQL that a client and the gate share.

Replies come in the order of the requests, so a queue of what is outstanding tells whose each
reply is. The client's pass through untouched and unbuffered; the gate's never reach the client.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.gate import wire
from statewatch.gate.steps import CUT_OFF, RawStep, Rows, Step, StepWriter
from statewatch.gate.wire import length_at

# The replies that answer a Parse, Bind, Close, Describe or Execute.
_LAST_REPLIES = frozenset(b"123nTCIs")
# What the gate looks into even when it is the client's.
_NOTABLE = frozenset(b"EGSZ")
# What a step of the gate's gets when all is well.
_RESULTS = frozenset(b"123DC")
_READY_BYTES = 6
_ROW_OVERHEAD = 40  # bytes that Python spends on keeping a row
_STREAMED = frozenset(b"Dd")


class Interrupted(Exception):
    """One of the client's own requests failed, and the client has the error."""


class ClientsError(QueryFailed):
    """The application's own code failed in one of the gate's steps."""

    report = b""


@dataclass(slots=True)
class Request:
    """A message that is owed a reply."""

    until_ready: bool = False  # answered by ReadyForQuery: a Query or a Sync
    syncs: bool = False  # it ends the skipping that follows an error
    plain: bool = True  # the client gets its replies as they are
    undo: Callable[[], None] | None = None  # called if it fails or is skipped


@dataclass(slots=True)
class Watched(Request):
    """A client's Query or Execute, whose last CommandComplete waits for the commit that follows.

    A Query's ReadyForQuery is dropped too, since the gate has more to do.
    """

    plain: bool = False
    withholds: bool = True
    adopts: bool = False  # its BEGIN takes over a block that the gate began: no warning is due
    began: bool = False


@dataclass(slots=True)
class _Flight(Request):
    """The gate's own steps, sent together and ended by a Sync."""

    steps: Sequence[Step | RawStep] = ()
    results: list[Rows] = field(default_factory=lambda: [[]])
    failure: QueryFailed | None = None
    landed: asyncio.Future[None] | None = None
    size: int = 0

    def add_row(self, row: bytes) -> None:
        rows = self.results[-1]
        self.size += len(row) + _ROW_OVERHEAD
        if not rows or self.size <= self.steps[len(self.results) - 1].most_bytes:
            rows.append(row)
        elif rows[-1] != CUT_OFF:
            rows.append(CUT_OFF)

    def cuts_off(self, size: int) -> bool:
        """Whether a row that has begun to arrive is too large, so that it need not be read."""
        if not self.results[-1] or self.size + size <= self.steps[len(self.results) - 1].most_bytes:
            return False
        self.size += size
        self.add_row(b"")
        return True


EXTENDED, HIDDEN = Request(), Request(plain=False)
QUERY, SYNC = Request(until_ready=True), Request(until_ready=True, syncs=True)
_NOTHING = Request(until_ready=True, plain=False)


class Owner(Protocol):
    """Whoever is using the backend."""

    def relay(self, backend: "Backend", data: bytes) -> None: ...

    def interject(self, backend: "Backend", message: bytes) -> None:
        """Pass on a message that may overtake a withheld CommandComplete."""

    def withhold(self, message: bytes, *, of_query: bool) -> None: ...

    def may_proceed(self, backend: "Backend", *, ready: bool) -> None:
        """The client has its ReadyForQuery, COPY wants data, or there is room to write."""

    def saw_error(self, sqlstate: str) -> None: ...

    def lost(self, backend: "Backend") -> None: ...


class Backend(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(
        self, pid: int, parameters: dict[str, str], cancel: Callable[[], Awaitable[None]]
    ) -> None:
        self.pid = pid
        self.parameters = parameters
        self.cancel = cancel  # starts a cancel request
        self.owner: Owner | None = None
        self.reports_parameters = True  # also those that the gate's own steps change
        self.steps = StepWriter()
        self.prepared: dict[bytes, object] = {}  # the clients' statements that it has, by name
        self.status = wire.IDLE  # as of the last ReadyForQuery
        self.is_ready = True  # nothing has been sent since then
        self.skipping = False  # it ignores everything up to a Sync that is yet to be sent
        self.client_failed = False  # a request of the client's has failed, unknown to the gate
        self.copying = False  # the server is waiting for COPY data
        self.congested = False  # the server is not reading what it is sent
        self.closed = False
        self.instead_of_cancel: bytes | None = None  # the error for a cancel that the gate sent
        self.pending: deque[Request] = deque()  # sent, and not yet answered
        self.flushes = 0  # how often it has been written to: if that stands still, so does it
        self._ends_with_flush = False  # what it was last sent does, so every reply is due
        self._out: list[bytes] = []  # to be sent with the next flush
        self._partial: list[bytes] = []  # of a reply that is not whole yet
        self._missing = 0  # bytes still due for `_partial`, or for a row that is streaming through
        self._unwanted = 0  # bytes still due for a row that is thrown away
        self._drained: asyncio.Future[None] | None = None

    @property
    def owes_an_answer(self) -> bool:
        """Whether the next move is the server's: to reply, or to read what it is being sent."""
        if not (self.pending and self.transport.is_reading()):
            return False
        is_due = self._ends_with_flush or any(request.until_ready for request in self.pending)
        return self.congested or (is_due and not self.copying)

    def send(self, message: bytes, request: Request | None = None) -> None:
        self._out.append(message)
        self.is_ready = False
        if request is None:
            return
        if request.syncs:
            self.skipping = False
        if not self.skipping:
            self.pending.append(request)
        elif request.undo:
            request.undo()

    def flush(self) -> None:
        if self._out and not self.closed:
            self.transport.write(b"".join(self._out))
            self.flushes += 1
            self._ends_with_flush = self._out[-1] == wire.FLUSH_MESSAGE
        self._out.clear()

    def precede(self, step: Step | RawStep, undo: Callable[[], None] | None = None) -> None:
        """Slip a step in among the client's messages, which then share its fate."""
        for message in self.steps.among_clients(step):
            self.send(message, Request(plain=False, undo=undo) if undo else HIDDEN)

    async def run(self, steps: Sequence[Step | RawStep]) -> list[Rows]:
        """Send steps and a Sync. Raises Interrupted, QueryFailed or ConnectionError."""
        if self.closed:
            raise ConnectionError("the connection to PostgreSQL was lost")
        landed = asyncio.get_running_loop().create_future()
        flight = _Flight(until_ready=True, syncs=True, plain=False, steps=steps, landed=landed)
        messages, flight.undo = self.steps.flight(steps)
        self.send(messages, flight)
        self.flush()
        del messages  # it can be large
        await landed
        if self.client_failed:
            self.client_failed = False
            flight.undo()
            raise Interrupted
        if flight.failure:
            flight.undo()
            raise flight.failure
        return flight.results[:-1]

    async def drain(self) -> None:
        """Wait for every outstanding reply, without ending the client's batch."""
        if self.pending:
            self._drained = asyncio.get_running_loop().create_future()
            self.send(wire.FLUSH_MESSAGE)
            self.flush()
            await self._drained
        if self.closed:
            raise ConnectionError("the connection to PostgreSQL was lost")

    def close(self) -> None:
        if not self.closed:
            self.send(wire.TERMINATE_MESSAGE)
            self.flush()
            if self.congested:
                self.transport.abort()
            else:
                self.transport.close()
            self.closed = True

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self.copying = True, False
        for request in self.pending:
            if isinstance(request, _Flight) and request.landed and not request.landed.done():
                request.landed.set_exception(
                    ConnectionError("the connection to PostgreSQL was lost")
                )
        self.pending.clear()
        self._wake_drainer()
        if self.owner:
            self.owner.lost(self)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.owner:
            self.owner.may_proceed(self, ready=False)

    def data_received(self, data: bytes) -> None:
        if ready := self._is_plain_answer(data):
            self._become_ready(data[-1])
            self.client_failed = False
            self._relay(data)
        else:
            ready = self._sort_replies(data)
        if self._drained and not self.pending:
            self._wake_drainer()
        if (ready or self.copying) and self.owner:
            self.owner.may_proceed(self, ready=ready)

    def _is_plain_answer(self, data: bytes) -> bool:
        """Whether it just ends the answer to a client's Query or Sync, as most packets do."""
        last = len(data) - _READY_BYTES
        if self._missing or len(self.pending) != 1 or last < 0 or data[last] != wire.READY:
            return False
        if self.pending[0] is not SYNC and self.pending[0] is not QUERY:
            return False
        position = 0
        while position < last and data[position] not in _NOTABLE:
            position += 1 + length_at(data, position + 1)[0]
        return position == last

    def _sort_replies(self, data: bytes) -> bool:
        """Give each to whom it belongs. Says whether the client has had its ReadyForQuery."""
        start = position = 0  # data[start:position] is the client's, and not yet passed on
        if self._unwanted:
            data, self._unwanted = data[self._unwanted :], max(self._unwanted - len(data), 0)
        elif self._partial:
            self._partial.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return False
            data, self._partial = b"".join(self._partial), []
        elif self._missing > 0:
            position = self._missing
        size, pending, ready = len(data), self.pending, False
        head = pending[0] if pending else _NOTHING
        while position < size:
            kind = data[position]
            end = position + 5
            if end <= size:
                end = position + 1 + length_at(data, position + 1)[0]
                if kind in _STREAMED and (head.plain or type(head) is Watched):
                    position = end
                    continue
            if end > size:
                is_row = kind == wire.DATA_ROW and position + 5 <= size
                if is_row and type(head) is _Flight and head.cuts_off(end - position):
                    self._unwanted, self._missing = end - size, 0
                else:
                    self._partial, self._missing = [data[position:]], end - size
                size = position
                break
            if type(head) is _Flight and kind in _RESULTS and start == position:
                if kind == wire.DATA_ROW:
                    head.add_row(data[position:end])
                elif kind == wire.COMPLETE:
                    head.results.append([])
                start = end
            elif head.plain and kind not in _NOTABLE:
                if kind in _LAST_REPLIES and not head.until_ready:
                    pending.popleft()
                    head = pending[0] if pending else _NOTHING
            elif head.plain and kind == wire.READY:
                self._become_ready(data[end - 1])
                self.client_failed, ready, head = False, True, _NOTHING
            else:
                if start < position:
                    self._relay(data[start:position])
                self._examine(kind, data[position:end], head)
                start, head = end, pending[0] if pending else _NOTHING
            position = end
        else:
            self._missing = position - size
        if start < size:
            self._relay(data[start:size])
        return ready

    def _relay(self, data: bytes) -> None:
        if self.owner:
            self.owner.relay(self, data)

    def _pass(self, message: bytes) -> None:
        if self.owner:
            self.owner.interject(self, message)

    def _become_ready(self, status: int) -> None:
        self.pending.popleft()
        self.status, self.is_ready, self.instead_of_cancel = status, not self.pending, None

    def _wake_drainer(self) -> None:
        drained, self._drained = self._drained, None
        if drained and not drained.done():
            drained.set_result(None)

    def _examine(self, kind: int, message: bytes, head: Request) -> None:
        if kind == wire.PARAMETER:
            name, value, _ = message[5:].decode(errors="replace").split("\0")
            self.parameters[name] = value
            if self.reports_parameters or type(head) is not _Flight:
                self._pass(message)
        elif kind == wire.ERROR:
            self._failed(message, head)
        elif kind == wire.NOTIFICATION or head is _NOTHING:
            self._pass(message)
        elif type(head) is _Flight:
            self._collect(kind, message, head)
        elif kind == wire.READY:
            self._become_ready(message[5])
        else:
            self.copying |= kind == wire.COPY_IN
            if kind in _LAST_REPLIES and not head.until_ready:
                self.pending.popleft()
            if type(head) is Watched:
                self._watch(kind, message, head)
            elif head.plain:
                self._relay(message)

    def _watch(self, kind: int, message: bytes, request: Watched) -> None:
        if kind == wire.COMPLETE and request.withholds and self.owner:
            self.owner.withhold(message, of_query=request.until_ready)
            request.began |= message[5:-1] in (b"BEGIN", b"START TRANSACTION")
        elif not (
            kind == wire.NOTICE
            and request.adopts
            and not request.began
            and wire.fields(message)["C"] == sqlstates.ACTIVE_TRANSACTION
        ):
            self._relay(message)

    def _collect(self, kind: int, message: bytes, flight: _Flight) -> None:
        if kind == wire.COMPLETE:
            flight.results.append([])
        elif kind == wire.DATA_ROW:
            flight.add_row(message)
        elif kind == wire.READY:
            self._become_ready(message[5])
            if flight.landed and not flight.landed.done():
                flight.landed.set_result(None)
        elif kind == wire.NOTICE and _is_clients(flight):
            self._pass(message)

    def _failed(self, message: bytes, head: Request) -> None:
        found = wire.fields(message)
        sqlstate = found.get("C", sqlstates.INTERNAL_ERROR)
        if sqlstate == sqlstates.QUERY_CANCELED and self.instead_of_cancel:
            message = self.instead_of_cancel
            found, sqlstate = wire.fields(message), sqlstates.LOCK_NOT_AVAILABLE
        self.copying = False
        if found.get("V") != "ERROR":  # the server is hanging up
            hidden = type(head) is _Flight
            self._pass(wire.report("FATAL", sqlstate, found.get("M", "")) if hidden else message)
        elif type(head) is _Flight:
            kind = ClientsError if _is_clients(head) else QueryFailed
            head.failure = kind(sqlstate, found.get("M", ""), len(head.results) - 1)
            head.failure.routine = found.get("R")
            if isinstance(head.failure, ClientsError):
                head.failure.report = message
            return
        else:
            self._relay(message)
            self.client_failed = True
            self._skip_after(head)
        if self.owner:
            self.owner.saw_error(sqlstate)

    def _skip_after(self, failed: Request) -> None:
        skipped = [failed] if failed.until_ready else []
        while not failed.until_ready and self.pending and not self.pending[0].syncs:
            skipped.append(self.pending.popleft())
        self.skipping = not self.pending
        for request in reversed(skipped):
            if request.undo:
                request.undo()


def _is_clients(flight: _Flight) -> bool:
    index = len(flight.results) - 1
    return index < len(flight.steps) and flight.steps[index].clients
