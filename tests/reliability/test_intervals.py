"""SciPy is the reference for the arithmetic that statewatch does without it."""

import random

import pytest
from scipy.stats import beta, binomtest, dirichlet

from benchmarks.intervals import POPULATIONS, simulate
from statewatch.reliability.intervals import clopper_pearson, mean_interval


@pytest.mark.parametrize(("n", "low"), [(20, 0.83157), (100, 0.96378), (1000, 0.99632)])
def test_lower_bound_of_a_perfect_record(n, low):
    assert clopper_pearson(n, n) == (pytest.approx(low, abs=5e-6), 1)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 20, 57, 500, 10_000, 1_000_000])
def test_a_tasks_interval_is_scipys(n):
    pick = random.Random(n)
    for c in {0, 1, n // 2, n - 1, n, *(pick.randint(0, n) for _ in range(30))}:
        low = beta.ppf(0.025, c, n - c + 1) if c else 0
        high = beta.ppf(0.975, c + 1, n - c) if c < n else 1
        assert clopper_pearson(n, c) == pytest.approx((low, high), abs=1e-11)


@pytest.mark.parametrize(("n", "c"), [(2, 0), (5, 5), (25, 9), (500, 499)])
def test_tasks_that_always_or_never_pass_get_the_exact_binomial_interval(n, c):
    exact = tuple(binomtest(c, n).proportion_ci())
    assert mean_interval([(1.0, c), (0.0, n - c)]) == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("values", [[0.5] * 8, [1, 1, 1, 0.8, 0.75], [0, 0.1, 0.3, 0.9, 1] * 6])
def test_the_beta_distribution_is_close_to_drawing_the_weights(values):
    weights = dirichlet.rvs([1] * (len(values) + 1), 40_000, random_state=1)
    low, high = sorted(weights @ [*values, 0])[1000], sorted(weights @ [*values, 1])[-1000]
    assert mean_interval([(value, 1) for value in values]) == pytest.approx((low, high), abs=0.03)


@pytest.mark.parametrize("tasks", [2, 30, 500_000])
@pytest.mark.parametrize("value", [0, 1e-300, 1e-12, 2e-9, 1e-5, 0.5, 1 - 1e-8, 1 - 1e-15, 1])
def test_tasks_that_are_all_alike_still_get_a_width(value, tasks):
    low, high = mean_interval([(value, tasks)])
    assert 0 <= low <= value <= high <= 1
    assert high - low == pytest.approx(1 - 0.025 ** (1 / tasks), abs=1e-9)


def test_a_million_tasks_that_are_nearly_alike_lose_no_precision():
    low, high = mean_interval([(0.0, 1), (0.5, 1_000_000), (1.0, 1)])
    assert 0.499997 < low < 0.499999 and 0.500001 < high < 0.500003


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize(("tasks", "attempts"), [(5, 20), (25, 4), (200, 4)])
def test_the_interval_covers_95_percent_and_is_little_wider_than_it_must_be(
    population, tasks, attempts
):
    for score in simulate(POPULATIONS[population], tasks, attempts, samples=400):
        assert score.coverage >= 0.93, score  # 95%, less the noise of 400 samples
        # Unseen tasks may be this share of all, so no honest interval is narrower.
        unseen = 1 - 0.025 ** (1 / tasks)
        assert score.width <= 1.1 * (score.scatter + unseen), score
