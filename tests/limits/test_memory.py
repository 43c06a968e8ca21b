"""Wide rows, long runs and many runs, within the stated limits of memory."""

import json
import signal
from pathlib import Path

import pytest

from statewatch.config.settings import Limits
from statewatch.core.model import Call, Decision, Run, now
from statewatch.ledger import reading
from statewatch.runs.sizes import Sizes
from tests.limits.notes import ended, refused
from tests.support.sidecar import eventually, statewatch

SCHEMA = """
create table pages (id int primary key, hits int not null default 0, body text, doc jsonb);
insert into pages (id, body) values (1, repeat('x', 999999) || '!'), (3, ''), (4, '');
"""
WIDE = """
insert into pages (id, doc)
select 2, jsonb_agg(jsonb_build_object('n', n, 'x', 0.5)) from generate_series(1, %s) n
"""
READING = """
version: 1
name: reading
workflows: [support, held]
mode: enforce
require:
  - {name: whole, table: pages, key: {id: 1}, check: "right(new.body, 1) = '!'"}
  - name: whole-in-the-log
    at: end
    check: >
      coalesce((select right(after ->> 'body', 1) = '!' from run.changes
                where key ->> 'id' = '1' offset 1 limit 1), true)
expect:
  - {name: hit, table: pages, op: update, columns: [hits], check: "new.hits > old.hits"}
"""
HELD = "{version: 1, name: held, workflows: [held], mode: enforce, commit: per_run}"
STRICT = """
version: 1
name: strict
workflows: [strict]
mode: enforce
require: [{name: polite, table: pages, check: "new.body not like 'rude%'"}]
"""
WATCHING = "{version: 1, name: watching, workflows: [watching], allow: [{table: pages}]}"
TAKING = """
version: 1
name: taking
workflows: [taking]
expect: [{table: pages, op: update, computed: {hits: old.hits + 2}}]
"""
MB = 10**6


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


def peak(sidecar):
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def hit(sidecar, run, page, times=1):
    with sidecar.connect(run) as connection:
        for _ in range(times):
            connection.execute("update pages set hits = hits + 1 where id = %s", [page])


def stored_bytes(app, run):
    app.sql("select statewatch.seal()")
    query = "select sum(octet_length(body)) from statewatch.entries where run = %s"
    return app.sql(query, [run])[0][0]


@pytest.mark.parametrize(
    ("times", "objects"), [(12, 20_000), pytest.param(250, 420_000, marks=pytest.mark.long)]
)
def test_what_did_not_change_is_kept_once(make_app, serve, tmp_path, times, objects):
    app = make_app(SCHEMA)
    app.sql(WIDE, [objects])
    limits = {"judge_seconds": 60, "held_seconds": 600, "run_bytes": "16MB"}
    unforked = {"PYTHONHASHSEED": "0"}  # a forked sidecar has every module of the package loaded
    first, heir = (serve(app, READING, HELD, limits=limits, env=unforked) for _ in range(2))
    for workflow in ("support", "held"):
        run = first.open(workflow)
        hit(first, run, 1, times)
        judged = first.finish(run)
        assert (judged["verdict"], judged["committed"]) == ("pass", True)
        assert stored_bytes(app, run) < 3 * MB
        for shown in (judged, heir.get(run)):
            assert len(shown["changes"][0]["before"]["body"]) == MB
            early, late = (shown["decisions"][at]["changes"][0] for at in (1, -1))
            assert len(early["after"]["body"]) == MB
            assert late["omitted"] == ["body"] and "body" not in late["after"]
        with reading.connect(app.ledger_url) as ledger:
            decisions = reading.load_run(ledger, run).decisions
        assert {len(decision.changes[0].before[2]) for decision in decisions} == {MB}

    wide, long = first.open(), first.open()
    hit(first, wide, 2)
    hit(first, long, 1, times)
    assert len(first.post(f"/v1/runs/{wide}/check")["changes"][0]["after"]["doc"]) == objects
    assert peak(first) < 200 * MB
    first.process.send_signal(signal.SIGKILL)
    first.process.wait()
    app.sql(
        "update statewatch.sidecars set expires_at = now() "
        "where id in (select sidecar from statewatch.open_runs)"
    )
    eventually(lambda: heir.metric("statewatch_runs_total", ending="abandoned") == 2)
    assert heir.metric("statewatch_runs_total", verdict="pass") == 2
    assert heir.http.get(f"/v1/runs/{wide}").is_success
    assert peak(heir) < 200 * MB

    export = tmp_path / "all.jsonl"
    statewatch("audit", "export", "--ledger", app.ledger_url, "--output", export, check=True)
    statewatch("audit", "verify", export, check=True)
    formats = {json.loads(line)["format"] for line in export.read_bytes().splitlines()}
    assert formats == {1, 2}


@pytest.mark.long
def test_a_large_held_run_is_entered_whole_and_a_larger_row_is_not_read(app, serve):
    sidecar = serve(app, HELD, STRICT, limits={"commit_bytes": "4MB"})
    run = sidecar.open("held")
    insert = "insert into pages (id, body) values (%s, repeat('x', %s))"
    with sidecar.connect(run) as connection:
        for page in range(10, 15):
            connection.execute(insert, [page, 2_500_000])
    assert sidecar.finish(run)["committed"]
    with reading.connect(app.ledger_url) as ledger:
        stored = reading.load_run(ledger, run)
    assert [decision.committed for decision in stored.decisions] == [True] * 5
    before = peak(sidecar)
    with sidecar.connect(sidecar.open("strict")) as connection:
        assert "limits.commit_bytes" in refused(connection.execute, insert, [20, 60 * MB])
        connection.execute(insert, [20, 1])
    assert peak(sidecar) - before < 30 * MB


@pytest.fixture(scope="module")
def small(app, serve_capped):
    return serve_capped(app, STRICT, WATCHING, limits={"run_bytes": "1MB", "open_bytes": "2MB"})


def fill(sidecar, run, letters, page=3):
    """Takes 0.3 MB."""
    with sidecar.connect(run) as connection:
        change = "update pages set body = rpad(%s, 150000, 'x') where id = %s"
        connection.execute(change, [letters, page])


def call(sidecar, run, size):
    started = sidecar.post(f"/v1/runs/{run}/calls", tool="t", arguments={"text": "x" * size})
    if not started["refusal"]:
        sidecar.post(f"/v1/runs/{run}/calls/{started['id']}/finish", is_error=False)
    return started


def test_refused_attempts_and_arguments_count(small):
    run = small.open("strict")
    fill(small, run, "a")
    for _ in range(2):
        assert "polite" in refused(fill, small, run, "rude")
    assert not call(small, run, 100_000)["refusal"]
    assert "limits.run_bytes" in refused(fill, small, run, "b")
    assert "limits.run_bytes" in call(small, run, 200_000)["refusal"]
    response = small.http.patch(f"/v1/runs/{run}", json={"params": {"p": "x" * 200_000}})
    assert response.status_code == 429 and "limits.run_bytes" in response.text
    assert small.finish(run)["verdict"] == "pass"


def test_an_observed_run_goes_on_and_is_an_error(app, small):
    writing, calling = small.open("watching"), small.open("watching")
    for letter in "cdefg":
        fill(small, writing, letter)
    assert not call(small, calling, MB)["refusal"]
    for judged in map(small.finish, (writing, calling)):
        assert judged["verdict"] == "error" and "limits.run_bytes" in judged["errors"][0]["message"]
    with reading.connect(app.ledger_url) as ledger:
        [change] = reading.load_run(ledger, writing).changes
    assert change.after[2][0] == "g"


def test_open_runs_share_a_limit(small):
    runs = [small.open("strict") for _ in range(3)]
    for run in runs[:2]:
        assert not call(small, run, 950_000)["refusal"]
    late = call(small, runs[2], 200_000)
    assert "limits.open_bytes" in late["refusal"] and late["retryable"]
    assert "limits.open_bytes" in refused(fill, small, runs[2], "h", 4)
    opening = {"workflow": "strict", "params": {"p": "x" * 200_000}}
    assert small.http.post("/v1/runs", json=opening).status_code == 429
    small.finish(runs[0])
    fill(small, runs[2], "h", 4)
    assert [small.finish(run)["verdict"] for run in runs] == ["pass"] * 3


def test_a_full_run_does_not_grow_however_long_it_is_refused():
    sizes, run = Sizes(Limits(run_bytes=1)), Run("r", "agent", "support", "implicit")
    sizes.open(run)
    for seq in range(1, 3001):
        run.calls.append(Call(f"c-{seq}", seq, "t", {"text": "x"}, ended_at=now()))
        assert sizes.add_call(run, run.calls[-1])
        run.decisions.append(Decision(f"d-{seq}", "call", "error", run.calls[-1]))
        sizes.add_decision(run, run.decisions[-1])
    assert len(run.calls) + len(run.decisions) == 1000
    assert (run.calls[0].seq, run.calls[-1].seq) == (1, 3000)


def test_orphans_that_cannot_be_taken_over_harm_no_other(app, small, serve):
    dying = serve(app, WATCHING, TAKING)
    taking = [dying.open("taking") for _ in range(2)]
    for run in [*taking, *taking, taking[1]]:  # each is the other's outsider
        hit(dying, run, 4)
    large, damaged, deadly, sound = (dying.open("watching") for _ in range(4))
    for letter in "ijklmnopq":
        fill(dying, large, letter)
    for run, letter in zip((damaged, deadly, sound), "rst", strict=True):
        fill(dying, run, letter)
    dying.process.kill()
    dying.process.wait()
    app.sql("select statewatch.seal()")
    app.sql("update statewatch.entries set body = left(body, 300) where run = %s", [damaged])
    app.sql(
        "update statewatch.sidecars set expires_at = now(), taking_over = %s "
        "where id in (select sidecar from statewatch.open_runs where id = %s)",
        [deadly, deadly],
    )
    assert ended(small, sound)["verdict"] == "pass"
    assert [ended(small, run)["verdict"] for run in taking] == ["pass", "fail"]
    assert "limits.run_bytes" in ended(small, large)["errors"][0]["message"]
    assert "so did the next one" in ended(small, deadly)["errors"][0]["message"]
    verdicts = "select verdict from statewatch.entries where run = any (%s) and kind = 'end'"
    eventually(lambda: app.sql(verdicts, [[large, damaged, deadly]]) == [("error",)] * 3)
