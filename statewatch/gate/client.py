"""The client's end of a session: whole messages in, bytes out, and backpressure both ways."""

import asyncio
from collections import deque
from collections.abc import Callable

from statewatch.core import sqlstates
from statewatch.gate import wire
from statewatch.gate.backend import Backend

_MOST_WAITING_BYTES = 1 << 20


class ClientEnd(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, backend: Backend, limit: int) -> None:
        self.transport = transport
        self.own = backend  # the connection to PostgreSQL that was opened for this client
        self.inbox: deque[bytes] = deque()  # whole messages that have yet to be handled
        self.on_messages: Callable[[], None] = lambda: None
        self.shortcut: Callable[[bytes], bool] = lambda _: False  # may take a packet whole
        self.source = backend  # whose replies it is being sent
        self.closed = False
        self.judging = False  # its rows are taken, so its commit is seen through to the end
        self._splitter = wire.Splitter(limit)
        self._waiting_bytes = 0  # received since the inbox was last empty
        self._set_elsewhere: set[str] = set()  # settings that it was told of during a visit
        self._reading = True  # false while too much is waiting in the inbox
        self._congested = False  # it is not reading what it is sent
        self._corked: list[bytes] = []  # to go out with the next write
        # The CommandComplete of a write whose commit is undecided. Anything written releases it.
        self._withheld = b""
        self._withheld_of_query = False

    def data_received(self, data: bytes) -> None:
        if not (self.inbox or self._splitter.parts) and self.shortcut(data):
            return
        self._waiting_bytes = len(data) + (self._waiting_bytes if self.inbox else 0)
        try:
            self.inbox.extend(self._splitter.feed(data))
        except wire.ProtocolError as error:
            self.hang_up(sqlstates.PROTOCOL_VIOLATION, str(error))
            return
        self.on_messages()
        if self.inbox and self._waiting_bytes > _MOST_WAITING_BYTES and not self.closed:
            self._reading = False
            self.transport.pause_reading()

    def caught_up(self) -> None:
        if not self._reading and not self.closed:
            self._reading = True
            self.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        """What it had sent is still carried out, as PostgreSQL would."""
        self.closed = True
        self.resume_writing()
        self.inbox.append(wire.TERMINATE_MESSAGE)
        self.on_messages()

    def pause_writing(self) -> None:
        self._congested = True
        self._throttle(self.source)

    def resume_writing(self) -> None:
        self._congested = False
        self._throttle(self.source)
        self._throttle(self.own)

    def listen_to(self, backend: Backend) -> None:
        earlier, self.source = self.source, backend
        if earlier is not self.own and not earlier.closed:
            earlier.transport.resume_reading()
        self._throttle(backend)

    def set_judging(self, judging: bool) -> None:
        """A commit that is being judged, and its run, must not wait for a slow reader."""
        self.judging = judging
        if self._congested:
            self._throttle(self.source)

    def write(self, data: bytes) -> None:
        if data and self._withheld:
            self.release()
        if self._corked:
            data = b"".join([*self._corked, data])
            self._corked.clear()
        if data and not self.closed:
            self.transport.write(data)

    def write_soon(self, data: bytes) -> None:
        """With the next `write`, to spare the client a wake-up."""
        self.release()
        self._corked.append(data)

    def withhold(self, message: bytes, *, of_query: bool) -> None:
        self.release()
        self._withheld, self._withheld_of_query = message, of_query

    def release(self) -> None:
        self._corked.append(self._withheld)
        self._withheld = b""

    def retract(self, *, refused: bool) -> None:
        """The commit has failed, and its error takes the place of the CommandComplete.

        PostgreSQL does so for a Query alone. A refusal does it for an Execute too, since psycopg
        cannot leave pipeline mode after an error that belongs to no statement.
        """
        if refused or self._withheld_of_query:
            self._withheld = b""

    def interject(self, message: bytes) -> None:
        """Pass on a notice of the commit, which comes before the end of a Query."""
        if message[0] == wire.PARAMETER and self.source is not self.own:
            self._set_elsewhere.add(message[5:].partition(b"\0")[0].decode(errors="replace"))
        if self._withheld_of_query or message[0] != wire.NOTICE:
            overtaken, self._withheld = self._withheld, b""
            self.write(message)
            self._withheld = overtaken
        else:
            self.write(message)

    def announce_own_settings(self) -> None:
        """After a visit, take back what the client was told there of its settings."""
        while self._set_elsewhere:
            name = self._set_elsewhere.pop()
            text = f"{name}\0{self.own.parameters.get(name, '')}\0"
            self.interject(wire.message(b"S", text.encode()))

    def report(self, severity: str, sqlstate: str, text: str, **more: str) -> None:
        encoding = self.own.parameters.get("client_encoding")
        codec = "utf-8" if encoding == "UTF8" else "ascii"  # which every other encoding contains
        self.write_soon(wire.report(severity, sqlstate, text, codec, **more))

    def hang_up(self, sqlstate: str | None = None, text: str = "") -> None:
        self._withheld = b""
        if sqlstate:
            self.report("FATAL", sqlstate, f"statewatch: {text}")
        self.write(b"")
        self.closed = True
        self.inbox.clear()
        if self._congested:
            self.transport.abort()
        else:
            self.transport.close()

    def _throttle(self, backend: Backend) -> None:
        if not backend.closed:
            if self._congested and not self.judging:
                backend.transport.pause_reading()
            else:
                backend.transport.resume_reading()
