"""The sidecar as a stdio MCP server: `statewatch wrap`."""

import asyncio
import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from statewatch.mcp.channel import McpSession
from statewatch.mcp.framing import Lines, Overlong, StreamEvent
from statewatch.mcp.local import LocalServer
from statewatch.mcp.messages import (
    INVALID_REQUEST,
    ClientMessage,
    Malformed,
    Message,
    Reply,
    find_id,
    read_from_client,
    starts_as_answer,
    too_large,
)
from statewatch.mcp.peers import Recipient
from statewatch.mcp.relay import Relay

# The standard streams may be files or terminals, which an event loop cannot wait on; threads can.


class _Stdout(Recipient):
    def __init__(self) -> None:
        self._descriptor = os.dup(1)
        os.dup2(2, 1)  # whatever else prints now prints to stderr
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_lines, daemon=True)
        self._writer.start()

    def put(self, raw: bytes) -> None:
        self._lines.put(raw + b"\n")

    async def event(self, event: StreamEvent) -> None:
        self.put(event.data)

    async def answer(self, reply: Reply | None) -> None:
        if reply:
            self.put(reply.body)

    async def close(self, seconds: float) -> None:
        self._lines.put(b"")
        await asyncio.to_thread(self._writer.join, seconds)

    def _write_lines(self) -> None:
        with contextlib.suppress(OSError):  # the client has gone
            while rest := memoryview(self._lines.get()):
                while rest:
                    select.select([], [self._descriptor], [])
                    with contextlib.suppress(BlockingIOError):
                        rest = rest[os.write(self._descriptor, rest) :]


def _read_stdin(
    loop: asyncio.AbstractEventLoop,
    limit: int,
    on_line: Callable[[bytes | Overlong], None],
    on_end: Callable[[], None],
) -> None:
    lines = Lines(limit)
    with contextlib.suppress(RuntimeError):  # the loop has closed
        with contextlib.suppress(OSError):
            while select.select([0], [], []) and (data := os.read(0, 1 << 16)):
                for line in lines.feed(data):
                    loop.call_soon_threadsafe(on_line, line)
        for line in lines.feed(b"\n"):
            loop.call_soon_threadsafe(on_line, line)
        loop.call_soon_threadsafe(on_end)


async def serve_stdio(relay: Relay, name: str) -> int:
    """Serve until stdin closes, or the server exits without ever answering. The exit status."""
    loop, limits, route = asyncio.get_running_loop(), relay.settings.limits, relay.routes[name]
    server = route.workers.first
    assert isinstance(server, LocalServer)
    stdout = _Stdout()
    route.naming.stand_for_a_run()
    working: set[asyncio.Task[Any]] = set()
    subscriptions: set[asyncio.Task[Any]] = set()
    stdin_closed = loop.create_future()

    def begin(work: Coroutine[Any, Any, Any], among: set[asyncio.Task[Any]]) -> None:
        among.add(task := loop.create_task(work))
        task.add_done_callback(among.discard)

    async def pass_notice_on(notice: Message) -> None:
        stdout.put(await route.tasks.shown_notice(None, notice))

    def on_server_line(raw: bytes) -> None:
        if notice := route.tasks.notice_in(raw):
            begin(pass_notice_on(notice), working)
        else:
            stdout.put(raw)

    def on_line(line: bytes | Overlong) -> None:
        try:
            if isinstance(line, Overlong):
                cause = too_large("the message", limits.mcp_message_bytes)
                raise Malformed(INVALID_REQUEST, cause, find_id(*line))
            request = ClientMessage(read_from_client(line))
        except Malformed as error:
            head = line.head if isinstance(line, Overlong) else line
            if not (error.reply.message and starts_as_answer(head)):
                stdout.put(error.reply.body)
                return
            request = ClientMessage(error.reply.message)  # it is the server that waits for this id
        if not request.expects_answer:
            begin(route.tell(request), working)
        else:
            among = subscriptions if request.method == "subscriptions/listen" else working
            begin(route.relay(route.exchange(request, stdout)), among)

    server.dedicate(McpSession(outlet=on_server_line))
    reading = (loop, limits.mcp_message_bytes, on_line, lambda: stdin_closed.set_result(None))
    threading.Thread(target=_read_stdin, args=reading, daemon=True).start()
    try:
        ends: list[asyncio.Future[Any]] = [stdin_closed, server.never_came_up]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:  # also on SIGTERM, which is how many clients say goodbye
        if working:
            await asyncio.wait(working, timeout=limits.drain_seconds)
        for task in working | subscriptions:
            task.cancel()
        await asyncio.gather(*working, *subscriptions, return_exceptions=True)
        await route.naming.end_process_run()
        await stdout.close(limits.grace_seconds)
    return server.never_came_up.result() if server.never_came_up.done() else 0
