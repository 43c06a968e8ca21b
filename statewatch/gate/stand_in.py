"""Keeping up the watchman's pulse while the event loop is at work on something large.

Such a sidecar is slow but not frozen, and its clients should keep their sessions. A thread can
tell the two apart: it is frozen with the process, and it sees whether the loop uses the processor.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from statewatch.core.errors import Unavailable
from statewatch.database.connections import Connection
from statewatch.database.lines import Patience
from statewatch.database.own import OwnConnection

_LONGEST_WORK_SECONDS = 60  # without a break; then the loop is taken to be stuck
_LEAST_PROCESSOR_SHARE = 0.005  # below which it is waiting, as for a full pipe, and not working


class StandIn:
    def __init__(
        self,
        url: str,
        patience: Patience,
        beat_seconds: float,
        pulse: Callable[[Connection], Awaitable[bool]],
    ) -> None:
        """`pulse` runs in the thread, and says whether the watchman is on duty."""
        self.heard_at = 0.0  # when the watchman last got a pulse from here
        self._url, self._patience = url, patience
        self._beat_seconds, self._pulse = beat_seconds, pulse
        self._closed = threading.Event()

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, args=[loop], name="stand-in", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._closed.wait(self._beat_seconds):
            answered = threading.Event()
            try:
                loop.call_soon_threadsafe(answered.set)
            except RuntimeError:  # the loop is closed
                return
            if not answered.wait(self._beat_seconds):
                asyncio.run(self._stand_in(answered))
                answered.wait()

    async def _stand_in(self, answered: threading.Event) -> None:
        own = OwnConnection(self._url, self._patience)
        deadline = time.monotonic() + _LONGEST_WORK_SECONDS
        least_work = _LEAST_PROCESSOR_SHARE * self._beat_seconds
        try:
            while not answered.is_set() and time.monotonic() < deadline:
                worked = _work_of_other_threads()
                await asyncio.sleep(self._beat_seconds)
                if _work_of_other_threads() - worked < least_work:
                    continue
                with suppress(Unavailable):
                    async with own.use() as connection:
                        if await self._pulse(connection):
                            self.heard_at = time.monotonic()
            if own.line:  # the watchman may not have looked yet
                await asyncio.sleep(self._beat_seconds)
        finally:
            await own.close()


def _work_of_other_threads() -> float:
    return time.process_time() - time.thread_time()
