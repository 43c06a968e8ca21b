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
        self.cancelled = False
        self._notice: ClientMessage | None = None  # the client's own word of the cancellation
        self._asking: asyncio.Task[Reply] | None = None
        self._woken: asyncio.Future[None] | None = None

    def cancel(self, notice: ClientMessage | None = None) -> None:
        self.cancelled, self._notice = True, notice
        self._wake()

    async def reply(self, *, timed: bool = True) -> Reply:
        """Raises ServerFailed, or Unanswered, after which `withdraw` must be awaited."""
        loop = asyncio.get_running_loop()
        self._woken = loop.create_future()
        self._asking = asking = loop.create_task(self.upstream.ask(self.request, self.client))
        asking.add_done_callback(self._wake)
        seconds = self.limits.call_seconds
        timer = loop.call_later(seconds, self._wake) if timed else None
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

    async def withdraw(self) -> Reply | None:
        """Tell the server to stop, and give it the grace period to answer all the same."""
        assert self._asking
        reason = "cancelled by the client" if self.cancelled else "out of time"
        own = {"requestId": self.request.id, "reason": reason}
        notice = self._notice or self.request.sibling(CANCELLED, own)
        try:
            with contextlib.suppress(TimeoutError, ServerFailed):
                async with asyncio.timeout(self.limits.grace_seconds):
                    if await self.upstream.cancel(self.request, notice) or self._asking.done():
                        return await self._asking
            return None
        finally:
            self._asking.cancel()

    def _wake(self, asking: "asyncio.Task[Reply] | None" = None) -> None:
        if asking and not asking.cancelled():
            asking.exception()  # a failure that comes too late is of no interest
        if self._woken and not self._woken.done():
            self._woken.set_result(None)
