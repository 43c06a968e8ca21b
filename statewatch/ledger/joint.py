"""One statement for all the callers that want it at about the same time.

The ledger's connection does one thing at a time, so with many runs at once its round trips, and
not its work, would bound what a sidecar can serve.
"""

import asyncio
from typing import Any

from statewatch.ledger.link import LedgerLink


class JointStatement:
    """`query` takes an array for each param, and gives one row for each caller, in their order."""

    def __init__(self, link: LedgerLink, query: str) -> None:
        self._link, self._query = link, query
        self._waiting: dict[asyncio.Future[Any], tuple[Any, ...]] = {}
        self._sending: asyncio.Task[None] | None = None

    async def row(self, *params: Any) -> Any:
        """Raises Unavailable."""
        answer = asyncio.get_running_loop().create_future()
        self._waiting[answer] = params
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)  # if it was cancelled before it was sent

    async def _send(self) -> None:
        while self._waiting:
            callers, self._waiting = self._waiting, {}
            arrays = [list(column) for column in zip(*callers.values(), strict=True)]
            try:
                rows = await self._link.rows(self._query, arrays)
                for answer, row in zip(callers, rows, strict=True):
                    if not answer.done():  # else its caller was cancelled
                        answer.set_result(row)
            except Exception as error:
                for answer in callers:
                    if not answer.done():
                        answer.set_exception(error)
