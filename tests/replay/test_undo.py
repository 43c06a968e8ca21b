from dataclasses import replace

import pytest

from benchmarks.corpus import read_corpus
from benchmarks.player import Options, mismatches, replay


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("domains", "tasks"),
    [
        pytest.param(slice(None, None, 3), slice(2), id="a sample"),
        pytest.param(slice(None), slice(None), id="all", marks=pytest.mark.long),
    ],
)
def test_recorded_runs_undo_to_the_identical_database(corpus, domains, tasks):
    chosen = [replace(each, tasks=each.tasks[tasks]) for each in read_corpus(corpus)[domains]]
    options = Options(undo=True)
    with replay(chosen, options) as results:
        assert mismatches(results, options) == []
    assert any(run.judged["changes"] for result in results for run in result.runs)
