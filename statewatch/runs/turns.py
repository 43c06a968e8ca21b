"""Serial attribution: runs take turns at a worker, whose SQL is that of the run with the turn."""

import asyncio
import enum
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from statewatch.core.model import Call
from statewatch.runs.live import LiveRun


class Fitness(enum.IntEnum):
    """Of a worker for a run's call, the best first."""

    WELL = enum.auto()
    SLOW = enum.auto()  # it owes this run an answer
    IN_DOUBT = enum.auto()  # it owes another run one, so its writes may be that run's
    DOWN = enum.auto()


@dataclass(eq=False)
class Worker:
    """A process or a replica that the gate knows by its login; or else all the others together."""

    login: str | None = None
    current: LiveRun | None = None  # whose turn it is
    calls: set[Call] = field(default_factory=set)  # the turn lasts until all are released
    # Calls that lost their turn unanswered, and may still write.
    stragglers: dict[Call, LiveRun] = field(default_factory=dict)
    is_starting: bool = False  # it has been sent no request yet, so its SQL is no run's
    is_down: bool = False  # it could not be reached a moment ago

    @property
    def author(self) -> LiveRun | None:
        """The run that its SQL is taken for."""
        if self.current and not self.is_starting:
            return self.current
        return next(reversed(self.stragglers.values()), None)

    def fitness(self, live: LiveRun | None) -> Fitness:
        if self.is_down:
            return Fitness.DOWN
        owed = set(self.stragglers.values())
        if self.current and not self.current.unanswered.isdisjoint(self.calls):
            owed.add(self.current)
        if owed - {live}:
            return Fitness.IN_DOUBT
        return Fitness.SLOW if owed else Fitness.WELL


@dataclass(eq=False)
class Seat:
    """Where a call runs. If `worker` is known beforehand, no other will do."""

    turns: "Turns"
    worker: Worker | None = None


@dataclass(eq=False)
class _QueuedCall:
    live: LiveRun
    call: Call
    seat: Seat
    woken: asyncio.Future[None]
    is_choosy: bool = True  # it would rather wait than have its writes doubted


class Turns:
    """One queue for some workers: first come, first served.

    Calls of one run overlap while no other run waits. A run gets the worker that it had last if
    that is free, and if the queue is `sticky` it waits for that one.
    """

    def __init__(
        self,
        name: str,
        workers: Sequence[Worker],
        is_live: Callable[[str], bool],
        *,
        sticky: bool = False,
    ) -> None:
        self.name, self.workers, self._is_live, self._sticky = name, workers, is_live, sticky
        self.waiting: dict[Call, _QueuedCall] = {}  # in the order of their coming
        # Told how long each call waited, and whether it was then refused.
        self.on_wait: Callable[[float, bool], None] = lambda seconds, refused: None
        self._homes: dict[str, Worker] = {}  # by the run's id

    async def take(self, live: LiveRun, call: Call, seat: Seat, seconds: float) -> Worker | None:
        """None if the wait ran out, or the call was released meanwhile."""
        began = time.monotonic()
        waiter = _QueuedCall(live, call, seat, asyncio.get_running_loop().create_future())
        self.waiting[call] = waiter
        self._serve()
        try:
            for _ in range(2):
                if not waiter.woken.done():
                    await asyncio.wait([waiter.woken], timeout=seconds / 2)
                    waiter.is_choosy = False
                    self._serve()
        except asyncio.CancelledError:
            self.release(call, seat)
            raise
        self.on_wait(time.monotonic() - began, not waiter.woken.done())
        if seat.worker and call in seat.worker.calls:
            return seat.worker
        self.release(call, seat)
        return None

    def release(self, call: Call, seat: Seat) -> None:
        """The call needs the turn no more, whether it has it or waits for it."""
        if waiter := self.waiting.pop(call, None):
            waiter.woken.set_result(None)
        if worker := seat.worker:
            worker.calls.discard(call)
            if not worker.calls:
                worker.current = None
        self._serve()

    def share(self, run_id: str) -> Worker:
        """A worker for a call that needs no turn, and so may run beside those of other runs."""
        if self._sticky and run_id in self._homes:
            return self._homes[run_id]
        return self._choose(run_id, [w for w in self.workers if not w.is_down] or self.workers)

    def avoid(self, worker: Worker, seconds: float) -> None:
        """It would fail its calls at once, and so take all of them."""

        def try_again() -> None:
            worker.is_down = False
            self._serve()

        if not worker.is_down:
            worker.is_down = True
            asyncio.get_running_loop().call_later(seconds, try_again)

    def _serve(self) -> None:
        awaited: set[Worker] = set()  # by earlier calls, which nobody overtakes there
        for waiter in list(self.waiting.values()):
            live, wanted = waiter.live, self._wanted_by(waiter)
            if free := [w for w in wanted if w.current in (None, live) and w not in awaited]:
                worker = waiter.seat.worker = self._choose(live.run.id, free)
                worker.current = live
                worker.calls.add(waiter.call)
                self.waiting.pop(waiter.call).woken.set_result(None)
            else:
                awaited.update(wanted)
                if len(awaited) == len(self.workers):
                    return

    def _wanted_by(self, waiter: _QueuedCall) -> Sequence[Worker]:
        home = self._homes.get(waiter.live.run.id) if self._sticky else None
        if worker := waiter.seat.worker or home:
            return [worker]
        fitness = {worker: worker.fitness(waiter.live) for worker in self.workers}
        enough = max(min(fitness.values()), Fitness.WELL if waiter.is_choosy else Fitness.IN_DOUBT)
        return [worker for worker in self.workers if fitness[worker] <= enough]

    def _choose(self, run_id: str, workers: Sequence[Worker]) -> Worker:
        """The run's own, or else the first that fewest runs will come back to."""
        if len(self.workers) == 1:
            return workers[0]
        if self._homes.get(run_id) not in workers:
            self._homes = {id: home for id, home in self._homes.items() if self._is_live(id)}
            residents = Counter(self._homes.values())
            self._homes[run_id] = min(workers, key=lambda w: (bool(w.stragglers), residents[w]))
        return self._homes[run_id]
