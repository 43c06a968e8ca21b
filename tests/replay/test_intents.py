from dataclasses import replace

import pytest

from benchmarks.intents import AIRLINE, RETAIL, play_intents, read_domain


@pytest.mark.parametrize(
    ("folder", "pack"), [("airline", AIRLINE), ("../corpus-retail", RETAIL)], ids=["air", "retail"]
)
@pytest.mark.long
def test_intents_flag_each_run_that_does_nothing_and_no_right_one(corpus, folder, pack):
    if not (corpus / folder).is_dir():
        pytest.skip("needs the retail corpus, as corpus-retail beside STATEWATCH_CORPUS")
    domain = read_domain(corpus / folder, pack)
    runs = play_intents(replace(domain, tasks=domain.tasks[::3]), pack)
    right = [run for run in runs if run.recorded["label"]["state_ok"]]
    idle = [run for run in runs if run not in right and not run.judged["changes"]]
    assert any(run.judged["changes"] for run in right)
    assert {run.judged["verdict"] for run in right} == {"pass"}
    assert {finding["kind"] for run in idle for finding in run.judged["findings"]} == {"missing"}
    assert all(run.caught for run in idle)
