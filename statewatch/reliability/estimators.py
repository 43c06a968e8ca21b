"""The arithmetic of repeated attempts. A task is `n` attempts, of which `c` passed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from statewatch.reliability.intervals import Interval, Tally, mean_interval, tidy


@dataclass(frozen=True)
class Estimate:
    """Means over the tasks that have at least k attempts."""

    k: int
    tasks: int
    pass_at_1: float  # of those same tasks
    pass_at_k: float
    pass_hat_k: float
    pass_hat_k_plugin: float
    pass_at_k_interval: Interval | None  # None for a single task, which has its own interval
    pass_hat_k_interval: Interval | None


class _AlikeTasks(NamedTuple):
    """Tasks with the same n and c, and their chances at one k."""

    tasks: int
    rate: float
    all_pass: float
    all_fail: float


def estimate(tasks: Iterable[tuple[int, int]], ks: Sequence[int]) -> list[Estimate]:
    """One estimate for each k, from each task's (n, c). Some task must have k attempts."""
    # Tasks with the same counts are interchangeable, so the work grows with the distinct ones.
    by_k: defaultdict[int, list[_AlikeTasks]] = defaultdict(list)
    for (n, c), alike in sorted(Counter(tasks).items()):
        reached = sorted({k for k in ks if k <= n})
        chances = zip(
            reached, _all_among(n, c, reached), _all_among(n, n - c, reached), strict=True
        )
        for k, all_pass, all_fail in chances:
            by_k[k].append(_AlikeTasks(alike, c / n, all_pass, all_fail))
    return [_estimate_at(k, by_k[k]) for k in ks]


def _all_among(n: int, chosen: int, rising_ks: Sequence[int]) -> Iterator[float]:
    """C(chosen, k) / C(n, k) for each k, as a product that cannot overflow."""
    chance, drawn = 1.0, 0
    for k in rising_ks:
        while drawn < k and chance:
            chance *= (chosen - drawn) / (n - drawn)
            drawn += 1
        yield chance


def _estimate_at(k: int, kinds: Sequence[_AlikeTasks]) -> Estimate:
    tasks = sum(kind.tasks for kind in kinds)
    any_pass = [(1 - kind.all_fail, kind.tasks) for kind in kinds]
    all_pass = [(kind.all_pass, kind.tasks) for kind in kinds]

    def mean(tally: Tally) -> float:
        return tidy(math.fsum(value * alike for value, alike in tally) / tasks)

    return Estimate(
        k=k,
        tasks=tasks,
        pass_at_1=mean([(kind.rate, kind.tasks) for kind in kinds]),
        pass_at_k=mean(any_pass),
        pass_hat_k=mean(all_pass),
        pass_hat_k_plugin=mean([(kind.rate**k, kind.tasks) for kind in kinds]),
        pass_at_k_interval=mean_interval(any_pass) if tasks > 1 else None,
        pass_hat_k_interval=mean_interval(all_pass) if tasks > 1 else None,
    )
