"""One child process that speaks JSON-RPC on its standard streams."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import structlog

from statewatch.mcp.framing import Lines, Overlong
from statewatch.mcp.messages import Message, encode, read_from_server

log = structlog.get_logger()

_LOGGED_BYTES = 4096
_STOP_SECONDS = 2.0  # after closing its stdin, and again after SIGTERM
_LAST_WORDS_SECONDS = 0.2  # between its exit and the end of its output


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    limit: int
    loggable: Callable[[str], str | None]  # takes the secrets out of a line of its output


class ServerProcess(asyncio.SubprocessProtocol):
    def __init__(
        self,
        program: Program,
        on_message: Callable[[Message, bytes], None],
        on_overlong: Callable[[Overlong], None],
    ) -> None:
        self._program, self._on_message, self._on_overlong = program, on_message, on_overlong
        self._lines = {1: Lines(program.limit), 2: Lines(_LOGGED_BYTES)}
        self._transport: asyncio.SubprocessTransport
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()  # its status, as a shell's

    async def spawn(self) -> None:
        """Raises OSError. It gets a process group, since `npx` and shells start more processes."""
        await self._loop.subprocess_exec(
            lambda: self,
            *self._program.command,
            env=self._program.environment,
            start_new_session=True,
        )

    def write(self, message: Message) -> None:
        # Always encoded afresh: a client's own white space could break the line in two.
        stdin = cast(asyncio.WriteTransport | None, self._transport.get_pipe_transport(0))
        if stdin and not stdin.is_closing():
            stdin.write(encode(message) + b"\n")

    async def stop(self) -> None:
        if stdin := self._transport.get_pipe_transport(0):
            stdin.close()
        for number in (signal.SIGTERM, signal.SIGKILL):
            await asyncio.wait([self.ended], timeout=_STOP_SECONDS)
            self.kill(number)
        await asyncio.wait([self.ended], timeout=_STOP_SECONDS)

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._transport.get_pid(), number)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        for line in self._lines[fd].feed(data):
            if fd == 2:
                self._log("stderr", line.head if isinstance(line, Overlong) else line)
            elif isinstance(line, Overlong):
                self._on_overlong(line)
            else:
                self._read(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd:
            self.pipe_data_received(fd, b"\n")
        if fd == 1:  # without its output it is of no use
            self._loop.call_later(_STOP_SECONDS, self.kill)

    def process_exited(self) -> None:
        # Its own children may hold the pipes open, so `connection_lost` may never come.
        self._loop.call_later(_LAST_WORDS_SECONDS, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.kill()
            status = self._transport.get_returncode() or 0
            self._transport.close()
            self.ended.set_result(status if status >= 0 else 128 - status)

    def _read(self, line: bytes) -> None:
        message = read_from_server(line)
        if message is None and (start := line.find(b'{"jsonrpc"')) > 0:
            # Noise with no line end of its own, such as a progress bar, came before it.
            self._log("stdout", line[:start])
            line = line[start:]
            message = read_from_server(line)
        if message is None:
            self._log("stdout", line)
        else:
            self._on_message(message, line)

    def _log(self, stream: str, line: bytes) -> None:
        text = self._program.loggable(line[:_LOGGED_BYTES].decode(errors="replace"))
        write = log.info if stream == "stderr" else log.warning
        write("tool server output", server=self._program.name, stream=stream, line=text)
