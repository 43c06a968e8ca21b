"""Serial attribution: runs take turns, so that SQL belongs to the run whose calls are in flight."""

import asyncio
from collections import deque

from statewatch.core.model import Call
from statewatch.runs.live import LiveRun


class Turns:
    """First come, first served. Calls of one run overlap while no other run waits."""

    def __init__(self) -> None:
        self.holder: LiveRun | None = None
        self._calls: set[Call] = set()  # those that keep the holder's turn
        self._waiting: deque[tuple[LiveRun, Call, asyncio.Future[None]]] = deque()

    async def take(self, live: LiveRun, call: Call, seconds: float) -> bool:
        """False if the wait ran out, or the call was released meanwhile."""
        if self.holder in (None, live) and not self._waiting:
            self._grant(live, call)
            return True
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((live, call, granted))
        try:
            await asyncio.wait([granted], timeout=seconds)
        except asyncio.CancelledError:
            self.release(call)
            raise
        if not self.is_kept_by(call):
            self.release(call)
        return self.is_kept_by(call)

    def is_kept_by(self, call: Call) -> bool:
        return call in self._calls

    def release(self, call: Call) -> None:
        self._calls.discard(call)
        if not self._calls:
            self.holder = None
        for entry in [entry for entry in self._waiting if entry[1] is call]:
            self._waiting = deque(other for other in self._waiting if other is not entry)
            entry[2].set_result(None)
        while self._waiting and self.holder in (None, self._waiting[0][0]):
            live, waiting, granted = self._waiting.popleft()
            self._grant(live, waiting)
            granted.set_result(None)

    def _grant(self, live: LiveRun, call: Call) -> None:
        self.holder = live
        self._calls.add(call)
