"""Listening for proof that a server has stopped work on a request that nobody waits for any more.

Until then its SQL may arrive in another run's turn. A result is proof, and so is the end of the
server's process. An error that follows a cancellation is not: the Python SDK 1.x sends one at once,
and 2.x when the handler has unwound, while a thread that the handler started goes on in both.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from statewatch.config.settings import Limits
from statewatch.mcp.exchange import Exchange
from statewatch.mcp.outcomes import leaves_open
from statewatch.mcp.peers import ServerFailed
from statewatch.mcp.tasks import ServerTask, handle_in

log = structlog.get_logger()

# It returns only once the server has certainly stopped.
Proof = Coroutine[Any, Any, None]


async def exchange_stopped(exchange: Exchange, delay: float) -> None:
    """Withdraw a request after `delay`, unless it is answered by then."""
    try:
        reply = await exchange.withdraw(delay)
    except ServerFailed as failure:
        if not failure.working:
            return
    else:
        if state := handle_in(exchange.request, reply):
            await task_stopped(ServerTask(exchange, reply, state), delay)
            return
        if "result" in (reply.message or {}) or not (exchange.told_to_stop or leaves_open(reply)):
            return
    await exchange.exited()


async def task_stopped(task: ServerTask, delay: float) -> None:
    try:
        await task.withdraw(delay)
    except ServerFailed as failure:
        if failure.working:
            await task.exited()


class LateWork:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._listening: set[asyncio.Task[bool]] = set()

    def close(self) -> None:
        for listening in self._listening:
            listening.cancel()

    def listen(self, proof: Proof, *, harmless: bool = False) -> asyncio.Task[bool]:
        """Its result is whether the work is over. What is `harmless` is, after the grace period."""
        listening = asyncio.create_task(self._hear(proof, harmless))
        self._listening.add(listening)
        listening.add_done_callback(self._listening.discard)
        return listening

    async def _hear(self, proof: Proof, harmless: bool) -> bool:
        seconds = self._limits.grace_seconds + (0 if harmless else self._limits.late_seconds)
        try:
            await asyncio.wait_for(proof, seconds)
        except TimeoutError:
            return harmless
        except Exception:
            log.exception("cannot listen for a tool server's late answer")
            return False
        return True


def when_over(listening: asyncio.Task[bool], then: Callable[[], None]) -> None:
    def heard(_: object) -> None:
        if not listening.cancelled() and listening.result():
            then()

    listening.add_done_callback(heard)
