import json
import threading
from contextlib import closing

import pytest

from statewatch import Client
from statewatch.api.openapi import ReviewAnswer
from statewatch.demo.stack import DemoProcess
from tests.console.conftest import Visitor
from tests.dialogue.support import export, open_in_trace, span, user
from tests.review.model import OK, SCHEMA, SUSPECT, Model, dialogue
from tests.support.sidecar import eventually

KEY = "sk-never-to-be-shown"


@pytest.fixture(scope="module")
def model():
    with Model() as started:
        yield started
        started.shutdown()


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def reviewing(app, serve_module, model):
    """reviewing(agent, **settings) starts a sidecar. Each agent has a queue of its own."""

    def start(agent, config=None, **settings):
        review = {"url": model.url, "model": "judge", **settings}
        env = {"STATEWATCH_REVIEW_API_KEY": KEY}
        config = {"log_level": "debug", **(config or {})}
        return serve_module(app, agent=agent, review=review, env=env, **config)

    return start


@pytest.fixture(scope="module")
def sidecar(reviewing):
    return reviewing("desk", concurrency=2)


def played(sidecar, marker, workflow="support", ending="completed"):
    return sidecar.finish(sidecar.open(workflow), ending, messages=dialogue(marker))["id"]


def review_of(sidecar, run):
    return eventually(lambda: sidecar.get(run)["review"])


def test_an_omission_is_flagged_and_the_verdict_stays(sidecar, model, tmp_path):
    model.script["omission"] = [SUSPECT]
    run, handed_off = (played(sidecar, "omission", "flags", e) for e in ("completed", "handoff"))
    review = review_of(sidecar, run)
    assert (review["verdict"], review["p_wrong"], review["model"]) == ("suspect", 0.9, "judge")
    assert review["findings"] == [SUSPECT["findings"][0] | {"unverified": []}]
    assert (sidecar.get(run)["verdict"], sidecar.get(run)["silent"]) == ("unchecked", False)
    assert set(ReviewAnswer(**review).model_dump()) == set(review)
    request = model.asked("omission")[0]
    assert (request["path"], request["key"]) == ("/v1/chat/completions", f"Bearer {KEY}")

    review_of(sidecar, handed_off)
    sidecar.post(f"/v1/runs/{run}/review")  # a second opinion, of a run that has been counted
    counts = [
        sidecar.metric("statewatch_reviews_total", workflow="flags", verdict="suspect"),
        sidecar.metric("statewatch_suspected_effects_total", workflow="flags", kind="missing"),
        sidecar.metric("statewatch_review_tokens_total", workflow="flags", type="input"),
        sidecar.metric("statewatch_review_tokens_total", workflow="flags", type="output"),
    ]
    assert counts == [3, 1, 300, 21]

    flags = ["console", "--ledger", sidecar.app.ledger_url, "--listen", "127.0.0.1:0"]
    console = DemoProcess(tmp_path / "console.log", ["-m", "statewatch", *flags], {}, ())
    try:
        with Visitor(console.wait_for("ready")["url"]) as visitor:
            assert visitor.links("/reviews", "/runs/") == [f"/runs/{handed_off}", f"/runs/{run}"]
            assert visitor.links("/reviews?review=error&workflow=flags", "/runs/") == []
            for path in ("/reviews", f"/runs/{run}"):
                assert "The order <b>was not</b> cancelled." in visitor.read(path)
    finally:
        console.stop()


def test_finish_does_not_wait_and_requests_are_limited(sidecar, model):
    model.script["slow"] = [answering := threading.Event()]
    runs = [played(sidecar, "slow") for _ in range(5)]
    eventually(lambda: len(sidecar.app.sql("select from statewatch.review_queue")) == 5)
    eventually(lambda: len(model.asked("slow")) >= 2)
    assert [sidecar.get(run)["review"] for run in runs] == [None] * 5
    assert len(model.asked("slow")) == 2
    answering.set()
    assert {review_of(sidecar, run)["verdict"] for run in runs} == {"ok"}
    assert len(model.asked("slow")) == 5


def test_an_open_run_is_reviewed_on_request_and_again_when_it_ends(sidecar, model):
    model.script["draft"] = [SUSPECT, OK]
    with closing(Client(sidecar.url)) as client, client.run("support") as run:
        assert sidecar.http.post(f"/v1/runs/{run.id}/review").status_code == 409  # no dialogue
        sidecar.post(f"/v1/runs/{run.id}/messages", messages=dialogue("draft"))
        reviewed = run.review()
        assert (reviewed["ending"], reviewed["review"]["verdict"]) == (None, "suspect")
        with sidecar.connect(run.id) as tool:
            tool.execute("update orders set status = 'cancelled' where id = 1")
    eventually(lambda: sidecar.get(run.id)["review"]["verdict"] == "ok")
    assert [
        "->" in json.loads(r["text"])["messages"][1]["content"] for r in model.asked("draft")
    ] == [False, True]


def test_dialogue_that_arrives_after_the_end_is_waited_for(reviewing, model, app):
    sidecar = reviewing("traced", span_wait_seconds="1h")
    rehearsal = sidecar.finish(sidecar.open(rehearse=True), messages=dialogue("rehearsed"))["id"]
    run, trace = open_in_trace(sidecar)
    sidecar.finish(run)
    queue = "select run from statewatch.review_queue where agent = 'traced'"
    for seq in (1, 2):
        export(sidecar, span(trace, seq, [user(f"traced-{seq}")], []))
        eventually(lambda: app.sql(f"{queue} and due_at > now() + '59 min'") == [(run,)])
        assert model.asked(f"traced-{seq}") == []
        app.sql("update statewatch.review_queue set due_at = now() where agent = 'traced'")
        eventually(lambda: app.sql(queue) == [])
        assert len(model.asked(f"traced-{seq}")) == 1
    assert (model.asked("rehearsed"), sidecar.get(rehearsal)["review"]) == ([], None)


def test_a_429_is_waited_out_and_a_500_is_tried_again(sidecar, model):
    model.script["limited"] = [(429, {"Retry-After": "1.2"}), (503, {"Retry-After": "0"}), OK]
    assert review_of(sidecar, played(sidecar, "limited"))["verdict"] == "ok"
    first, second, _ = model.asked("limited")
    assert second["at"] - first["at"] >= 1.2


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (500, 3), (429, 10)])
def test_a_failure_is_an_error_that_does_not_show_the_key(sidecar, model, status, tries):
    model.script[f"fails-{status}"] = [(status, {"Retry-After": "0"})]
    review = review_of(sidecar, played(sidecar, f"fails-{status}"))
    assert review["verdict"] == "error" and str(status) in review["error"]
    assert len(model.asked(f"fails-{status}")) == tries
    assert KEY not in sidecar.log() + json.dumps(review)


def test_a_failure_takes_no_suspect_run_out_of_the_queue(sidecar, model):
    model.script["then-down"] = [SUSPECT, (401, {})]
    run = sidecar.open()
    sidecar.post(f"/v1/runs/{run}/messages", messages=dialogue("then-down"))
    asked = [sidecar.post(f"/v1/runs/{run}/review")["review"]["verdict"] for _ in range(2)]
    assert asked == ["suspect", "error"]
    sidecar.finish(run)
    eventually(lambda: len(model.asked("then-down")) == 3)
    eventually(lambda: not sidecar.app.sql("select from statewatch.review_queue"))
    assert sidecar.get(run)["review"]["verdict"] == "suspect"
    queued = sidecar.app.sql("select cause from statewatch.alarms where run = %s", [run])
    assert queued == [("suspect_run",)]


def test_a_timeout_a_sample_and_what_is_redacted(reviewing, model):
    redact = {"key": "k" * 32, "columns": ["orders.card"], "params": ["email"]}
    sidecar = reviewing("careful", {"redact": redact}, sample=0.5, timeout_seconds=0.5)
    for run in ("skipped-1", "sampled-2"):  # by the SHA-256 of these ids
        sidecar.open(id=run, params={"email": "ann@example.com", "run": run})
        with sidecar.connect(run) as tool:
            tool.execute("update orders set card = '5500-' || %s where id = 2", [run])
        sidecar.finish(run, messages=dialogue(f"My card is 5500-{run}, ann@example.com."))
    review_of(sidecar, "sampled-2")
    assert model.asked("skipped-1") == []
    [request] = model.asked("sampled-2")
    assert 'card: \\"redacted:' in request["text"]
    assert [s for s in ("4111-1111", "5500-", "ann@example.com") if s in request["text"]] == []

    model.script["skipped-1"] = [answering := threading.Event()]
    review = sidecar.post("/v1/runs/skipped-1/review")["review"]
    answering.set()
    assert review["verdict"] == "error" and "review.timeout_seconds" in review["error"]


def test_sidecars_share_the_work_and_take_over_from_one_that_dies(reviewing, model, app):
    model.script["orphan"] = [answering := threading.Event(), OK]
    doomed = reviewing("fleet", {"limits": {"lease_seconds": 2}})
    orphan = played(doomed, "orphan")
    eventually(lambda: model.asked("orphan"))
    first, second = reviewing("fleet"), reviewing("fleet")
    runs = [played(sidecar, "shared") for sidecar in (first, second) * 5]
    for run in runs:
        review_of(first, run)
    assert (len(model.asked("shared")), len(model.asked("orphan"))) == (10, 1)

    doomed.process.kill()
    assert review_of(second, orphan)["verdict"] == "ok"
    answering.set()
    query = "select run from statewatch.entries where kind = 'review' and agent = 'fleet'"
    assert sorted(run for (run,) in app.sql(query)) == sorted([*runs, orphan])
    assert app.sql("select from statewatch.review_queue where agent = 'fleet'") == []


def test_a_review_survives_a_restart(reviewing, model):
    model.script["restart"] = [answering := threading.Event(), SUSPECT]
    sidecar = reviewing("restarted")
    run = played(sidecar, "restart")
    eventually(lambda: model.asked("restart"))
    sidecar.stop()
    assert review_of(sidecar.start(), run)["verdict"] == "suspect"
    answering.set()
