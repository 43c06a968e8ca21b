from collections import Counter
from pathlib import Path

import pytest

from benchmarks.corpus import read_corpus
from benchmarks.intents import AIRLINE
from benchmarks.player import Options, replay
from statewatch.authoring.testing import run_cases
from statewatch.policy import load_policies
from tests.support.sidecar import statewatch

PACKS = Path(__file__).parents[2] / "policies"


@pytest.mark.parametrize("pack", sorted(p.name for p in PACKS.iterdir() if p.is_dir()))
def test_its_cases_pass_and_trigger_every_rule(pack, make_module_app):
    report = run_cases([PACKS / pack], make_module_app(install=False).owner_url)
    assert [case for case in report["cases"] if case["problems"]] == []
    assert report["untriggered"] == []
    assert any(case["verdict"] == "pass" and not case["findings"] for case in report["cases"])


def test_the_packs_load_together():
    assert len(load_policies([PACKS]).policies) == 21


@pytest.mark.long
def test_the_airline_pack_fits_its_schema(make_app):
    app = make_app((PACKS / "airline/schema.sql").read_text(), install=False)
    checked = statewatch("policy", "check", PACKS / "airline", "--database", app.owner_url)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.long
def test_the_airline_pack_on_recorded_runs(corpus):
    domains = read_corpus(corpus / "airline", AIRLINE.skipped)
    options = Options(policies=[PACKS / "airline"], params={"now": "2024-05-15 15:00:00"})
    with replay(domains, options) as [result]:
        runs = result.runs
    counts = Counter()
    for run in runs:
        rulings = {decision["decision"] for decision in run.judged["decisions"]}
        assert "error" not in rulings and not run.judged["errors"]
        caught = "blocked" if "blocked" in rulings else run.judged["verdict"]
        counts["right" if run.recorded["label"]["state_ok"] else "wrong", caught] += 1
    assert counts == {
        ("wrong", "blocked"): 12,
        ("wrong", "fail"): 3,
        ("wrong", "pass"): 21,
        ("right", "pass"): 44,
    }
