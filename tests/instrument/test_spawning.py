"""A request's jobs have its run. A worker that it happened to start has none."""

import json
import sys

import pytest

from statewatch.instrument import acting_for, current_run
from tests.instrument.support import PROGRAMS, run


@pytest.mark.parametrize(
    ("kind", "count"), [("threads", 16), ("asyncio", 10), ("uvloop", 10), ("processes", 2)]
)
def test_jobs_inherit_the_run_and_workers_do_not(kind, count):
    done = run(sys.executable, PROGRAMS / "spawning.py", kind)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen == {name: ["r-1" if name.startswith("job") else None] for name in seen}
    assert len(seen) == count
    assert ("has no run" if kind == "processes" else "may serve others") in done.stderr


def test_blocks_nest():
    with acting_for("r-1"):
        with acting_for(None):
            assert current_run() is None
        assert current_run() == "r-1"
    assert current_run() is None


@pytest.mark.parametrize("run_id", ["", "r'", "r-1\n", 7])
def test_only_a_run_id_can_be_acted_for(run_id):
    with pytest.raises(ValueError, match="is no run id"):
        acting_for(run_id)
