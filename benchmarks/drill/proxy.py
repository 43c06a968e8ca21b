"""A loopback TCP proxy in front of PostgreSQL, which breaks a connection at a chosen moment."""

import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Self

# before: the request never arrives. after: it is carried out, and its reply never arrives.
# late: the client is cut off at once, and the request arrives a little later all the same.
# silent: neither it nor anything after it arrives, and nobody is told.
Moment = Literal["before", "after", "late", "silent"]

# The gate sends a transaction's evidence in one flight with its COMMIT.
COMMIT = b'"committed":true'
LEDGER_WRITE = b'{"format":'
_READY, _ERROR = b"Z\0\0\0\x05", b"SERROR\0"
_LATE_SECONDS, _LONGEST_SILENCE_SECONDS = 0.3, 100


@dataclass
class _Trap:
    action: Moment | Callable[[], object]
    sprung: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """It acts on requests that hold `marker`, so the connections must not be encrypted."""

    def __init__(self, server_port: int, marker: bytes = COMMIT) -> None:
        self._server_port, self._marker = server_port, marker
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._traps: deque[_Trap] = deque()
        self._port = self._listener.getsockname()[1]
        self._relayed: set[socket.socket] = set()  # the clients' ends of the open connections
        self._silenced: set[socket.socket] = set()
        self._is_dark = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def instead_of(self, url: str) -> str:
        return url.replace(f":{self._server_port}/", f":{self._port}/")

    def at_next(self, action: Moment | Callable[[], object]) -> threading.Event:
        """Cut the next marked request, or pass it on and call `action`. The event says when."""
        trap = _Trap(action)
        self._traps.append(trap)
        return trap.sprung

    def silence(self, *, new_ones_too: bool = False) -> None:
        """The open connections carry nothing more, and neither end hears if the other hangs up."""
        self._is_dark = new_ones_too
        self._silenced.update(self._relayed.copy())

    def let_new_ones_through(self) -> None:
        self._is_dark = False

    def hang_up(self) -> None:
        """End every connection, silent or not."""
        for client in list(self._relayed):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        self._silenced.clear()

    def lead_to(self, server_port: int) -> None:
        """For new connections."""
        self._server_port = server_port

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        self._relayed.add(client)
        if self._is_dark:
            self._silenced.add(client)
        with suppress(OSError), client, socket.socket() as server:
            try:
                server.connect(("127.0.0.1", self._server_port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._carry(client, server)
                if client in self._silenced:
                    self._swallow(client, server)
            finally:
                self._relayed.discard(client)
                self._silenced.discard(client)

    def _carry(self, client: socket.socket, server: socket.socket) -> None:
        while True:
            source = _readable([client, server])[0]
            if client in self._silenced or not (data := source.recv(1 << 16)):
                return
            if source is server:
                client.sendall(data)
            elif not (self._marker in data and (trap := self._take_trap())):
                server.sendall(data)
            else:
                try:
                    self._spring(trap, data, client, server)
                finally:
                    if not trap.sprung.is_set():
                        self._traps.append(trap)

    def _swallow(self, client: socket.socket, server: socket.socket) -> None:
        """Until both ends have hung up by themselves, or for a long time."""
        ends, deadline = [client, server], time.monotonic() + _LONGEST_SILENCE_SECONDS
        while ends and client in self._silenced and time.monotonic() < deadline:
            for end in _readable(ends, 0.5):
                with suppress(OSError):
                    if end.recv(1 << 16):
                        continue
                ends.remove(end)

    def _take_trap(self) -> _Trap | None:
        with suppress(IndexError):
            return self._traps.popleft()
        return None

    def _spring(
        self, trap: _Trap, data: bytes, client: socket.socket, server: socket.socket
    ) -> None:
        if callable(trap.action):
            server.sendall(data)
            trap.action()
        elif trap.action == "silent":
            self._silenced.add(client)
        elif trap.action == "before":
            client.shutdown(socket.SHUT_RDWR)
        elif trap.action == "late":
            client.shutdown(socket.SHUT_RDWR)
            time.sleep(_LATE_SECONDS)
            _ask(server, data)
        elif _ERROR in (reply := _ask(server, data)):  # it did not commit: wait for one that does
            client.sendall(reply)
            return
        else:
            client.shutdown(socket.SHUT_RDWR)
        trap.sprung.set()


def _readable(ends: list[socket.socket], seconds: float | None = None) -> list[socket.socket]:
    poller = select.poll()  # `select` fails past a thousand open files
    for end in ends:
        poller.register(end, select.POLLIN)
    ready = dict(poller.poll(seconds and seconds * 1000))
    return [end for end in ends if end.fileno() in ready]


def _ask(server: socket.socket, request: bytes) -> bytes:
    server.sendall(request)
    reply = b""
    while reply[-6:-1] != _READY and _ERROR not in reply:
        if not (data := server.recv(1 << 16)):
            raise ConnectionResetError
        reply += data
    return reply
