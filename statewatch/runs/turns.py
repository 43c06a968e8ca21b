"""Serial attribution: runs take turns, so that SQL belongs to the run whose calls are in flight."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from statewatch.core.model import Call
from statewatch.runs.live import LiveRun

_REMEMBERED_TURNS = 1024


class _Waiter(NamedTuple):
    live: LiveRun
    call: Call
    woken: asyncio.Future[None]


class _Handover(NamedTuple):
    at: float  # by `time.monotonic`
    run_id: str | None  # None while nobody has the turn


class Turns:
    """First come, first served. Calls of one run overlap while no other run waits."""

    def __init__(self) -> None:
        self.current: LiveRun | None = None  # whose turn it is
        self._calls: set[Call] = set()  # the turn lasts until all of these are released
        self._waiting: deque[_Waiter] = deque()
        self._handovers: deque[_Handover] = deque(maxlen=_REMEMBERED_TURNS)

    async def take(self, live: LiveRun, call: Call, seconds: float) -> bool:
        """False if the wait ran out, or the call was released meanwhile."""
        if self.current in (None, live) and not self._waiting:
            self._grant(live, call)
            return True
        woken = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiter(live, call, woken))
        try:
            await asyncio.wait([woken], timeout=seconds)
        except asyncio.CancelledError:
            self.release(call)
            raise
        if call in self._calls:
            return True
        self.release(call)
        return False

    def release(self, call: Call) -> None:
        """The call needs the turn no more, whether it has it or waits for it."""
        self._calls.discard(call)
        if not self._calls:
            self._hand_to(None)
        for waiter in [waiter for waiter in self._waiting if waiter.call is call]:
            self._waiting.remove(waiter)
            waiter.woken.set_result(None)
        while self._waiting and self.current in (None, self._waiting[0].live):
            waiter = self._waiting.popleft()
            self._grant(waiter.live, waiter.call)
            waiter.woken.set_result(None)

    def run_id_at(self, moment: float) -> str | None:
        """Whose turn it was then."""
        for handover in reversed(self._handovers):
            if handover.at <= moment:
                return handover.run_id
        return None

    def _grant(self, live: LiveRun, call: Call) -> None:
        self._hand_to(live)
        self._calls.add(call)

    def _hand_to(self, live: LiveRun | None) -> None:
        if live is not self.current:
            self.current = live
            self._handovers.append(_Handover(time.monotonic(), live.run.id if live else None))
