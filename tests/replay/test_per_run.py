from dataclasses import replace

import pytest

from benchmarks.corpus import read_corpus
from benchmarks.player import Options, mismatches, replay


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("every", "count"),
    [pytest.param(10, 277, id="a tenth"), pytest.param(1, 2633, id="all", marks=pytest.mark.long)],
)
def test_only_right_runs_that_ended_well_reach_the_tables(corpus, every, count):
    domains = [replace(domain, tasks=domain.tasks[::every]) for domain in read_corpus(corpus)]
    options = Options(per_run=True)
    with replay(domains, options) as results:
        assert mismatches(results, options) == []
    assert sum(len(result.runs) for result in results) == count
