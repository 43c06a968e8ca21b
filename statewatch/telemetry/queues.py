"""The metrics of calls that wait for their turn."""

from collections.abc import Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from statewatch.runs.turns import Turns

_BUCKETS = (0.01, 0.1, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120)


class QueueMetrics(CollectorRegistry):
    def __init__(self, agent: str, queues: Sequence[Turns]) -> None:
        super().__init__()
        self._agent, labels = agent, ["agent", "queue"]
        gauge = partial(Gauge, labelnames=labels, registry=self)
        self._queued = gauge("statewatch_queued_calls", "Calls that wait for their turn.")
        self._workers = gauge("statewatch_workers", "Runs that can have a turn at once.")
        self._busy = gauge("statewatch_busy_workers", "Workers at which a run has the turn.")
        self._doubted = gauge(
            "statewatch_doubted_workers", "Workers that may still write for an unanswered call."
        )
        self._waits = Histogram(
            "statewatch_queue_wait_seconds",
            "Time that a call waited for its turn.",
            labels,
            buckets=_BUCKETS,
            registry=self,
        )
        self._refusals = Counter(
            "statewatch_queue_refusals_total",
            "Calls that were refused after limits.turn_seconds.",
            labels,
            registry=self,
        )
        for turns in queues:
            self._watch(turns)

    def _watch(self, turns: Turns) -> None:
        own, workers = (self._agent, turns.name), turns.workers
        self._queued.labels(*own).set_function(lambda: len(turns.waiting))
        self._workers.labels(*own).set(len(workers))
        self._busy.labels(*own).set_function(lambda: sum(bool(w.calls) for w in workers))
        self._doubted.labels(*own).set_function(lambda: sum(bool(w.stragglers) for w in workers))
        waits, refusals = self._waits.labels(*own), self._refusals.labels(*own)

        def waited(seconds: float, refused: bool) -> None:
            waits.observe(seconds)
            refusals.inc(refused)

        turns.on_wait = waited
