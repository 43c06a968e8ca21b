"""Two-sided 95% intervals: of one task's pass rate, and of a mean over tasks."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import count

Interval = tuple[float, float]
Tally = Sequence[tuple[float, int]]  # values from 0 to 1, each with how many tasks have it

_TAIL = 0.025  # the chance of a miss on each side
_NEWTON_STEPS = 20  # about four are needed


def tidy(value: float) -> float:
    """Without the noise of binary fractions, so that 9 of 25 is not below a bar of 0.36."""
    return round(value, 12)


def clopper_pearson(n: int, c: int) -> Interval:
    """The exact interval of a task that passed c of n independent attempts."""
    low = _beta_lower_end(c, n - c + 1) if c else 0.0
    high = 1 - _beta_lower_end(n - c, c + 1) if c < n else 1.0
    return tidy(low), tidy(high)


def mean_interval(tally: Tally) -> Interval:
    """Of the mean over all tasks like these, whatever the shape of their distribution.

    Resampling alone cannot foresee a kind of task that the sample lacks, so it gives ten perfect
    tasks no width. Each end here allows for one more task, as bad or as good as a task can be.
    """
    mirrored = [(1 - value, tasks) for value, tasks in tally]
    return tidy(_mean_lower_end(tally)), tidy(1 - _mean_lower_end(mirrored))


def _mean_lower_end(tally: Tally) -> float:
    """A low quantile of the mean of the values and one 0, under uniformly random weights.

    That mean lies between 0 and the best value. It is taken to follow the beta distribution on
    that range with the same expectation and variance. For values of 0 and 1 alone it does so
    exactly, and the result is Clopper-Pearson's.
    """
    best = max(value for value, tasks in tally if tasks)
    if not best:
        return 0.0
    padded = [(value / best, tasks) for value, tasks in tally] + [(0.0, 1)]
    size = sum(tasks for _, tasks in padded)
    mean = sum(value * tasks for value, tasks in padded) / size
    spread = sum((value - mean) ** 2 * tasks for value, tasks in padded) / size
    variance = spread / (size + 1)
    concentration = mean * (1 - mean) / variance - 1
    return best * _beta_lower_end(mean * concentration, (1 - mean) * concentration)


@lru_cache(maxsize=1 << 16)
def _beta_lower_end(a: float, b: float) -> float:
    """The x with _TAIL of Beta(a, b) below it, for a and b of 1 or more.

    By Newton's method on log P(X < x) against log x. That curve is concave, so no step ends above
    the answer, and x stays in the tail, where the continued fraction converges quickly.
    """
    log_scale = math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b)
    relative_deviation = math.sqrt(b / (a * (a + b + 1)))
    x = a / (a + b) * math.exp(-2 * relative_deviation)
    for _ in range(_NEWTON_STEPS):
        fraction = _beta_fraction(a, b, x)
        log_chance = log_scale + a * math.log(x) + b * math.log1p(-x) - math.log(fraction)
        excess = log_chance - math.log(_TAIL)
        slope = a * fraction / (1 - x)
        x *= math.exp(-excess / slope)
        if abs(excess) < 1e-6:  # the step just taken squared this error
            break
    return x


def _beta_fraction(a: float, b: float, x: float) -> float:
    """1 + d1/(1 + d2/(1 + ...)) of the incomplete beta function, by Lentz's method."""
    value, numerator_ratio, denominator_ratio = 1.0, 1.0, 0.0
    for m in count():
        odd_term = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even_term = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        before = value
        for term in (odd_term, even_term):
            numerator_ratio = 1 + term / numerator_ratio
            denominator_ratio = 1 / (1 + term * denominator_ratio)
            value *= numerator_ratio * denominator_ratio
        if abs(value / before - 1) < 1e-12:
            break
    return value
