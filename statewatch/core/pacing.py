"""Keeping other clients served while the one event loop works through many rows.

With few rows, which is nearly always, none of these waits for anything.
"""

import asyncio
import ctypes
import platform
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

MANY_ROWS = 5000
# One turn of the loop would pass on another client's query, but not its answer. The longer pause
# is enough for a whole small commit, which then waits for one pass and not for several.
_SLICE_PAUSE_SECONDS, _PASS_PAUSE_SECONDS = 0.002, 0.01
_M_ARENA_MAX = -8  # of malloc.h

T = TypeVar("T")


async def pause(rows: int) -> None:
    """Between two passes over this many rows."""
    if rows >= MANY_ROWS:
        await asyncio.sleep(_PASS_PAUSE_SECONDS)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For a pass that is long by itself."""
    for number, item in enumerate(items, 1):
        yield item
        if number % MANY_ROWS == 0:
            await asyncio.sleep(_SLICE_PAUSE_SECONDS)


async def aside(rows: int, work: Callable[[], T]) -> T:
    """In a thread, if the rows are many. So `work` must need nothing that the loop may change."""
    return await asyncio.to_thread(work) if rows >= MANY_ROWS else work()


def prepare_for_threads() -> None:
    """Once for the process, before it has any."""
    # While a thread is at work, the loop waits this long after each of its system calls.
    sys.setswitchinterval(0.001)
    # glibc would give each thread a heap of its own, and keep what a large commit has freed there.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
