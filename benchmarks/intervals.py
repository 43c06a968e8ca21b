"""How often the report's 95% interval across tasks holds the true figure, and how wide it is.

python -m benchmarks.intervals [--samples 2000]
"""

import argparse
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from statewatch.reliability.estimators import estimate


def _beta(a: float, b: float) -> list[float]:
    pick = random.Random(1)
    return [pick.betavariate(a, b) for _ in range(1000)]


# Each is a population of tasks, by their chances to pass one attempt.
POPULATIONS = {
    "very reliable": _beta(50, 0.5),
    "perfect, but 1 in 20 broken": [1.0] * 19 + [0.0],
    "all alike": [0.7],
    "mixed": _beta(1, 1),
    "U-shaped": _beta(0.3, 0.2),
    "mostly failing": _beta(0.5, 8),
}
TASKS = (2, 5, 10, 25, 100, 500)
ATTEMPTS = (4, 20)


@dataclass(frozen=True)
class IntervalScore:
    """Of the intervals of one figure, such as pass^4, over many samples of tasks."""

    figure: str
    k: int
    coverage: float
    width: float  # on average
    scatter: float  # the width of the range in which the middle 95% of the estimates fell


def simulate(chances: list[float], tasks: int, n: int, samples: int) -> Iterator[IntervalScore]:
    pick, ks = random.Random(f"{tasks} {n}"), (1, n // 2, n)
    counts = [(n, c) for c in range(n + 1)]
    weights = [
        fmean(math.comb(n, c) * p**c * (1 - p) ** (n - c) for p in chances) for _, c in counts
    ]
    reports = [estimate(pick.choices(counts, weights, k=tasks), ks) for _ in range(samples)]
    for k, estimates in zip(ks, zip(*reports, strict=True), strict=True):
        truths = {
            "pass_hat_k": fmean(p**k for p in chances),
            "pass_at_k": fmean(1 - (1 - p) ** k for p in chances),
        }
        for figure, truth in truths.items():
            intervals = [getattr(one, f"{figure}_interval") for one in estimates]
            values, tail = sorted(getattr(one, figure) for one in estimates), samples // 40
            yield IntervalScore(
                figure,
                k,
                coverage=fmean(low <= truth <= high for low, high in intervals),
                width=fmean(high - low for low, high in intervals),
                scatter=values[-1 - tail] - values[tail],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    samples = parser.parse_args().samples
    print("Lowest coverage of any figure / mean width for pass^4 of 4 (scatter of its estimates)")
    for name, chances in POPULATIONS.items():
        for tasks in TASKS:
            scores = {n: list(simulate(chances, tasks, n, samples)) for n in ATTEMPTS}
            lowest = min(score.coverage for each in scores.values() for score in each)
            [shown] = [one for one in scores[4] if (one.figure, one.k) == ("pass_hat_k", 4)]
            widths = f"{shown.width:.2f} ({shown.scatter:.2f})"
            print(f"{name:28} {tasks:4} tasks: {lowest:6.1%} / {widths}", flush=True)


if __name__ == "__main__":
    main()
