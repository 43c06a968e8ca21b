"""The two sides of the relay, whatever their transport."""

import asyncio
from typing import Protocol

from statewatch.core.model import Outcome
from statewatch.mcp.framing import StreamEvent
from statewatch.mcp.messages import ClientMessage, Headers, Reply


class ServerFailed(Exception):
    """No usable answer will come. The message is safe to show to the agent."""

    def __init__(
        self,
        cause: str,
        outcome: Outcome = "transient",
        *,
        reached: bool = True,
        working: bool = False,
    ) -> None:
        super().__init__(cause)
        self.outcome = outcome
        self.reached = reached  # the server may have acted on the request
        self.working = working  # and may still be doing so


class Recipient:
    """Where the messages for one request go. This one, for the relay's own, discards them."""

    async def begin(self, headers: Headers | None = None) -> None:
        """The answer will be a stream of events."""

    async def event(self, event: StreamEvent) -> None:
        """Something before the answer: progress, a log message, a question."""

    async def answer(self, reply: Reply | None) -> None:
        """The end. None if a cancelled request or a stream has no answer."""


NOBODY = Recipient()


class ToolServer(Protocol):
    """A tool server. Its methods raise ServerFailed."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def settled(self) -> None:
        """Wait while it is being decided whether the server hangs."""

    async def ask(self, request: ClientMessage, client: Recipient) -> Reply:
        """Send a request, once, and pass on all that comes before its answer."""

    async def tell(self, request: ClientMessage) -> Reply:
        """Send a notification, or the answer to a question of the server's."""

    async def cancel(self, request: ClientMessage, notice: ClientMessage) -> bool:
        """Ask the server to stop. False if dropping `ask` is the way to say so."""

    def exit_of(self, request: ClientMessage) -> asyncio.Future[int]:
        """Done once the process that was sent the request has ended, where that can be known."""

    async def other(self, verb: str, request: ClientMessage, client: Recipient) -> Reply | None:
        """An HTTP request with no message: the GET of a stream, the DELETE of a session."""
