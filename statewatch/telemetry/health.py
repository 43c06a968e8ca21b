"""The metrics that say whether a sidecar can do its job."""

from collections.abc import Iterator, Mapping
from typing import Literal, Protocol, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

Reason = Literal[
    "lifecycle",
    "database",
    "read_only",
    "watchman",
    "lease",
    "ledger",
    "unsealed",
    "commits",
    "wal",
]


class Vitals(Protocol):
    @property
    def unsealed_seconds(self) -> float: ...

    @property
    def leases_lost(self) -> int: ...

    @property
    def failed_commits(self) -> int: ...

    def troubles(self) -> Mapping[Reason, str]: ...


class HealthMetrics(Collector):
    def __init__(self, agent: str, health: Vitals) -> None:
        self._agent, self._health = agent, health

    def collect(self) -> Iterator[Metric]:
        health, troubles = self._health, self._health.troubles()
        unready = GaugeMetricFamily(
            "statewatch_unready",
            "1 for each reason for which /readyz answers 503.",
            labels=["agent", "reason"],
        )
        for reason in get_args(Reason):
            unready.add_metric([self._agent, reason], reason in troubles)
        yield unready
        yield self._gauge("statewatch_ready", "1 while /readyz answers 200.", not troubles)
        yield self._gauge(
            "statewatch_unsealed_seconds",
            "How long the oldest unsealed entry has been waiting.",
            health.unsealed_seconds,
        )
        yield self._counter(
            "statewatch_failed_commits_total",
            "Commits that failed for a fault of the database, the ledger or the connection.",
            health.failed_commits,
        )
        yield self._counter(
            "statewatch_lost_leases_total",
            "Times that this sidecar lost its lease, and with it its open runs.",
            health.leases_lost,
        )

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["agent"])
        family.add_metric([self._agent], value)
        return family

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        family = CounterMetricFamily(name, meaning, labels=["agent"])
        family.add_metric([self._agent], value)
        return family
