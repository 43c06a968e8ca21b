"""Keeping other clients served while the one event loop works through many rows.

With few rows, which is nearly always, none of these waits for anything.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

_MANY_ROWS = 5000
# One turn of the loop would pass on another client's query, but not its answer. The longer pause
# is enough for a whole small commit, which then waits for one pass and not for several.
_SLICE_PAUSE_SECONDS, _PASS_PAUSE_SECONDS = 0.002, 0.01

T = TypeVar("T")


async def pause(rows: int) -> None:
    """Between two passes over this many rows."""
    if rows >= _MANY_ROWS:
        await asyncio.sleep(_PASS_PAUSE_SECONDS)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For a pass that is long by itself."""
    for number, item in enumerate(items, 1):
        yield item
        if number % _MANY_ROWS == 0:
            await asyncio.sleep(_SLICE_PAUSE_SECONDS)


async def aside(rows: int, work: Callable[[], T]) -> T:
    """In a thread, if the rows are many. So `work` must need nothing that the loop may change."""
    return await asyncio.to_thread(work) if rows >= _MANY_ROWS else work()
