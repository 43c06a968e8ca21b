"""One request on its way to a tool server, until it is answered, cancelled or out of time."""

import asyncio
import contextlib

from statewatch.config.settings import Limits
from statewatch.mcp.messages import CANCELLED, ClientMessage, Reply
from statewatch.mcp.peers import Recipient, ServerFailed, ToolServer


class Unanswered(Exception):
    """The wait is over, but the server may still be at work."""


class Exchange:
    def __init__(
        self, upstream: ToolServer, request: ClientMessage, client: Recipient, limits: Limits
    ) -> None:
        self.upstream, self.request, self.client, self.limits = upstream, request, client, limits
        self.stream = client  # takes what the server sends before its answer
        self.cancelled = False  # by the client
        self.told_to_stop = False  # the server has been
        self.deadline: float | None = None  # by the loop's clock, once it has been sent
        self._notice: ClientMessage | None = None  # the client's own word of the cancellation
        self._asking: asyncio.Task[Reply] | None = None
        self._woken: asyncio.Future[None] | None = None

    @property
    def was_sent(self) -> bool:
        return self._asking is not None

    @property
    def is_awaited(self) -> bool:
        return self._woken is None or not self._woken.done()

    def cancel(self, notice: ClientMessage | None = None) -> None:
        self.cancelled, self._notice = True, notice
        self.stop_waiting()

    def stop_waiting(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    async def reply(self, *, timed: bool = True) -> Reply:
        """Raises ServerFailed, or Unanswered, after which `withdraw` must be awaited."""
        loop = asyncio.get_running_loop()
        self._woken = loop.create_future()
        self._asking = asking = loop.create_task(self.upstream.ask(self.request, self.stream))
        asking.add_done_callback(self._answered)
        seconds = self.limits.call_seconds
        self.deadline = loop.time() + seconds
        timer = loop.call_at(self.deadline, self.stop_waiting) if timed else None
        try:
            await self._woken
        except asyncio.CancelledError:
            asking.cancel()
            raise
        finally:
            if timer:
                timer.cancel()
        if asking.done():
            return asking.result()
        if self.cancelled:
            raise Unanswered("the client cancelled it")
        raise Unanswered(f"the tool server did not answer in {seconds:g} s (limits.call_seconds)")

    async def withdraw(self, delay: float = 0) -> Reply:
        """Tell the server to stop, unless it answers within `delay`, and wait for its answer all
        the same. Raises ServerFailed. The caller sets the time limit."""
        assert self._asking
        reason = "cancelled by the client" if self.cancelled else "out of time"
        own = {"requestId": self.request.id, "reason": reason}
        notice = self._notice or self.request.sibling(CANCELLED, own)
        try:
            await asyncio.wait([self._asking], timeout=delay)
            if not self._asking.done():
                self.told_to_stop = True
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.limits.grace_seconds):
                        if not await self.upstream.cancel(self.request, notice):
                            raise ServerFailed("its stream was closed to cancel it", working=True)
            return await self._asking
        finally:
            self._asking.cancel()

    async def late_reply(self) -> Reply | None:
        """While it is being withdrawn: the answer, if it comes within the grace period."""
        assert self._asking
        done, _ = await asyncio.wait([self._asking], timeout=self.limits.grace_seconds)
        if not done or self._asking.cancelled() or self._asking.exception():
            return None
        return self._asking.result()

    async def exited(self) -> None:
        await asyncio.shield(self.upstream.exit_of(self.request))

    def _answered(self, asking: "asyncio.Task[Reply]") -> None:
        if not asking.cancelled():
            asking.exception()  # a failure that comes too late may be of no interest
        self.stop_waiting()
