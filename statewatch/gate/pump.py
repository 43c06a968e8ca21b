"""Feeding a client's messages to their handlers, in order.

Most handlers pass their message on at once. One that has to wait (to move to another backend, or
to judge a commit) returns a coroutine, and later messages queue behind it.
"""

import asyncio
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import structlog

from statewatch.core import sqlstates
from statewatch.gate import wire
from statewatch.gate.backend import Backend, Interrupted
from statewatch.gate.client import ClientEnd
from statewatch.gate.judged import CommitLost
from statewatch.gate.moving import Mover
from statewatch.gate.prepared import Prepared
from statewatch.gate.services import Services
from statewatch.gate.states import Batch, Block, Event, Flow, new_batch, new_flow
from statewatch.gate.transactions import Transactions
from statewatch.runs.turns import Worker

Work = Coroutine[Any, Any, None]


class Pump:
    def __init__(
        self, client: ClientEnd, services: Services, settings: dict[str, str], worker: Worker | None
    ) -> None:
        self.client = client
        self.tx = Transactions(client, services, settings, worker)
        self.mover = Mover(self, client, self.tx, services)
        self.flow, self.batch = new_flow(), new_batch()
        self.task: asyncio.Task[None] | None = None  # the work, while the flow is WORKING
        self.on_end: Callable[[], object] = lambda: None
        self._portals: dict[bytes, tuple[Prepared, bytes]] = {}  # with the Bind that made each
        self._aside: list[bytes] = []  # from the own backend, while another one is talking
        self._handlers: dict[int, Callable[[bytes], Work | None]] = {
            wire.TERMINATE: self._terminate,
            # What is left of a COPY that has failed.
            **dict.fromkeys([wire.COPY_DATA, wire.COPY_DONE, wire.COPY_FAIL], lambda _: None),
        }
        client.on_messages, client.own.owner = self._advance, self

    # What backends and held runs tell it.

    def relay(self, backend: Backend, data: bytes) -> None:
        if backend is self.tx.backend:
            self.client.write(data)
        else:
            self._aside.append(data)

    def interject(self, backend: Backend, message: bytes) -> None:
        if backend is self.tx.backend:
            self.client.interject(message)
        else:
            self._aside.append(message)

    def withhold(self, message: bytes, *, of_query: bool) -> None:
        self.client.withhold(message, of_query=of_query)

    def may_proceed(self, backend: Backend, *, ready: bool) -> None:
        if ready:
            self.flow.on(Event.SERVER_READY)
            self._follow()
        if self.client.inbox:
            self._advance()

    def saw_error(self, sqlstate: str) -> None:
        self.tx.saw_error(sqlstate)

    def lost(self, backend: Backend) -> None:
        if backend is self.client.own:
            self.client.hang_up()
        else:
            self.client.hang_up(
                sqlstates.ADMIN_SHUTDOWN, "the transaction of this connection's run was rolled back"
            )
        if backend is self.tx.backend:  # else the run's backend may still owe an answer
            self.flow.on(Event.SERVER_LOST)

    def make_way(self, *, insist: bool) -> None:
        if self.flow.now is not Flow.READING:
            return
        if self.tx.backend.is_ready and self.tx.progress.can_move:
            self._start(self._recovering(self.mover.move(None)))
        elif insist:
            self.client.hang_up(
                sqlstates.IDLE_IN_TRANSACTION_TIMEOUT,
                "the run ended while this transaction was open",
            )

    # The pump itself.

    def _advance(self) -> None:
        inbox, tx, task = self.client.inbox, self.tx, self.task
        while inbox and self.flow.now is not Flow.ENDED:
            backend = tx.backend
            if backend.congested and not self.client.closed:
                break
            if backend.copying:
                self._copy(backend)
                continue
            if self.flow.now is not Flow.READING:
                break
            message = inbox.popleft()
            kind = message[0]
            skipping = backend.skipping or self.batch.now is Batch.DISCARDING
            if skipping and kind not in (wire.SYNC, wire.TERMINATE):
                continue
            try:
                work = self._handlers[kind](message)
            except (LookupError, ValueError, struct.error):
                self.client.hang_up(sqlstates.PROTOCOL_VIOLATION, "invalid message from the client")
                break
            if work:
                self._start(work)
        if self.task is task:
            tx.backend.flush()
        else:  # new work goes first, so that its steps share a packet with the client's messages
            asyncio.get_running_loop().call_soon(tx.backend.flush)
        if not inbox:
            self.client.caught_up()

    def _start(self, work: Work) -> None:
        self.flow.on(Event.WORK_BEGAN)
        self.task = asyncio.create_task(self._working(work))

    async def _working(self, work: Work) -> None:
        try:
            await work
        except (ConnectionError, CommitLost):
            self._end()
        except Exception:
            structlog.get_logger().exception("the gate dropped a connection")
            self.client.hang_up(
                sqlstates.INTERNAL_ERROR, "internal error; the sidecar's log has more"
            )
            self._end()
        self.task = None
        self.flow.on(Event.WORK_DONE)
        self._advance()
        if self._aside and not self.tx.hold:
            self.client.write_soon(b"".join(self._aside))
            self._aside.clear()
        self.client.write(b"")

    async def _recovering(self, work: Work, *, in_batch: bool = False) -> None:
        try:
            await work
        except Interrupted:
            await self.tx.recover()
            if in_batch:
                self.batch.on(Event.GATE_FAILED_IT)

    async def _answering(self, work: Work) -> None:
        await self._recovering(work)
        self._say_ready()

    def _say_ready(self) -> None:
        self.client.write(wire.ready(self.tx.status))
        if self.tx.block.now is Block.IDLE:
            self._portals.clear()

    def _follow(self) -> None:
        self.tx.follow_backend()
        if self.tx.block.now is Block.IDLE:
            self._portals.clear()

    def _end(self) -> None:
        self.flow.on(Event.CLIENT_GONE)
        self.client.hang_up()
        self.tx.abandon()
        self.on_end()

    def _next_is(self, kind: int) -> bool:
        inbox = self.client.inbox
        return bool(inbox) and inbox[0][0] == kind

    def _copy(self, backend: Backend) -> None:
        inbox = self.client.inbox
        kind = inbox[0][0]
        if kind == wire.COPY_DATA:
            backend.send(inbox.popleft())
        elif kind in (wire.SYNC, wire.FLUSH):  # ignored during COPY
            inbox.popleft()
        else:
            orderly = kind in (wire.COPY_DONE, wire.COPY_FAIL)
            backend.send(inbox.popleft() if orderly else wire.message(b"f", b"it was broken off\0"))
            backend.send(wire.FLUSH_MESSAGE)
            backend.copying = False

    async def _terminate(self, _: bytes) -> None:
        if self.tx.hold:  # the run's transaction lives on
            with suppress(Interrupted):
                await self.tx.backend.run(())
            await self.tx.rollback()
        self._end()
