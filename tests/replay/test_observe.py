from dataclasses import replace

import pytest

from benchmarks.corpus import read_corpus
from benchmarks.player import Options, mismatches, replay, totals


@pytest.mark.timeout(900)
@pytest.mark.long
@pytest.mark.parametrize("capture", ["gate", "wal"])
def test_every_run_gets_its_labels_verdict_and_kinds(corpus, capture):
    with replay(read_corpus(corpus), Options(capture=capture)) as results:
        assert mismatches(results, Options()) == []
    assert totals(results) == {
        "thinkingbox": {
            "pass": 1098,
            "fail": 1435,
            "silent": 1284,
            "wrong": 601,
            "missing": 203,
            "extra": 557,
        },
        "airline": {"pass": 53, "fail": 47, "silent": 41, "wrong": 22, "missing": 20, "extra": 16},
    }


def test_a_sample_of_the_runs(corpus):
    domains = [replace(domain, tasks=domain.tasks[5::100]) for domain in read_corpus(corpus)]
    with replay(domains) as results:
        assert mismatches(results, Options()) == []
    assert all(result.runs for result in results)


def test_a_sample_of_the_runs_from_the_wal(corpus):
    domains = [replace(domain, tasks=domain.tasks[7::50]) for domain in read_corpus(corpus)[-1:]]
    with replay(domains, Options(capture="wal")) as results:
        assert mismatches(results, Options()) == []
    changes = [change for each in results for run in each.runs for change in run.judged["changes"]]
    assert {change["attributed"] for change in changes} == {"tag"}
