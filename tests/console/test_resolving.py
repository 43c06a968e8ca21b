import csv
import io
import json
import re

import pytest

from statewatch.core.model import Finding, Review, Suspicion
from statewatch.ledger import reading, reviews
from tests.console.conftest import words_of
from tests.ledger.recording import WRONG, Recorder, decide, end, new_run
from tests.support.sidecar import statewatch

ANN, BO, VIC = (f"{name}-token-0123456789" for name in ("ann", "bo", "vic"))
EXTRA = Finding("extra", "support", "closed-world", "Nobody asked for <b>this</b>.")
RULE, OTHER_RULE = "support/stay-open", "support/closed-world"


@pytest.fixture(scope="module")
def app(store):
    return store.app


@pytest.fixture(scope="module")
def url(app, start_console):
    people = ("--approver", f"ann={ANN},bo={BO}", "--viewer", f"vic={VIC}")
    return start_console(app, *people)


@pytest.fixture
def ann(visit, url):
    return visit(url).sign_in(ANN)


def command(app, *arguments, status=0):
    done = statewatch(*arguments, "--ledger", app.ledger_url)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def resolve(app, run_id, outcome, *more, status=0):
    arguments = ("--as", outcome, "--reason", "=Looked at it.", "--by", "cy", *more)
    return command(app, "runs", "resolve", run_id, *arguments, status=status)


def shown(app, run_id):
    return json.loads(command(app, "runs", "show", run_id, "--json"))


def review(app, run_id, verdict):
    found = [Suspicion("missing", "No refund was made.")]
    with reading.connect(app.ledger_url) as connection:
        reviews.record(connection, run_id, Review(verdict, "m", 1, 0.9, found))


def queued(browser):
    links = [link for page in browser.pages("/") for link in browser.links(page, "/runs/")]
    return [link.removeprefix("/runs/") for link in links]


def test_the_queue_has_silent_failures_and_suspect_runs_once_each(store, app, ann):
    for name, findings in [("q-good", []), ("q-suspect", []), ("q-cleared", [])]:
        store.record(new_run(name), findings)
    store.record(new_run("q-both"), [WRONG, EXTRA])
    store.record(new_run("q-rehearsed", rehearse=True), [WRONG])
    late = {ending: new_run(f"q-{ending}") for ending in ("error", "abandoned", "completed")}
    for run in late.values():
        store.open_run(run)
    for name in ("q-suspect", "q-cleared", "q-both", "q-completed"):
        review(app, name, "suspect")
    review(app, "q-cleared", "ok")
    assert "q-completed" not in queued(ann)  # it is still open
    for ending, run in late.items():
        store.note_end(end(run, [] if ending == "completed" else [WRONG], ending))
    store.flush()

    due = ["q-completed", "q-abandoned", "q-both", "q-suspect"]
    assert [name for name in queued(ann) if name.startswith("q-")] == due
    listed = json.loads(command(app, "runs", "list", "--unresolved", "--json"))
    assert [run["id"] for run in listed] == queued(ann)
    assert "Nobody asked for <b>this</b>." in ann.read("/")
    assert "reviewer No refund was made." in ann.read("/")


def test_an_approver_resolves_a_run_and_corrects_it(store, app, ann, visit, url):
    run = store.record(new_run(), [WRONG]).id
    form = {"outcome": "fixed", "reason": "Put <i>back</i>.", "seen": "0", "from_queue": "1"}
    for _ in range(2):  # a double click
        assert ann.submit(f"/runs/{run}", **form).headers["location"] == "/"
    assert run not in queued(ann)
    assert f"{run} support fail fixed completed" in ann.read("/runs")

    bo, correction = visit(url).sign_in(BO), {"outcome": "accepted", "reason": "Not worth it."}
    stale = bo.submit(f"/runs/{run}", seen="0", **correction)
    assert stale.status_code == 409 and "ann has resolved this run" in words_of(stale)
    assert 'value="Not worth it."' in stale.text
    assert bo.submit(f"/runs/{run}", seen="1", **correction).status_code == 303

    page = ann.read(f"/runs/{run}")
    assert re.search(r"accepted by bo .*: Not worth it. fixed by ann .*: Put <i>back</i>", page)
    document = shown(app, run)
    assert (document["verdict"], document["silent"]) == ("fail", True)
    assert (document["resolution"]["outcome"], document["resolution"]["by"]) == ("accepted", "bo")
    assert [each["by"] for each in document["earlier_resolutions"]] == ["ann"]
    assert "fail (resolved: accepted)" in command(app, "runs", "list")


def test_a_run_that_turns_suspect_after_its_resolution_is_open_again(store, app, ann):
    run = store.record(new_run(), [WRONG]).id
    resolve(app, run, "false-alarm")
    app.sql("update statewatch.alarms set announce_at = null")
    review(app, run, "ok")
    assert run not in queued(ann)
    review(app, run, "suspect")
    assert run in queued(ann) and "open again" in ann.read(f"/runs/{run}")
    assert f"{run} support fail silent" in ann.read("/runs")
    assert app.sql("select run from statewatch.alarms where announce_at <= now()") == [(run,)]
    form = {"outcome": "fixed", "reason": "So it was.", "seen": "0", "from_queue": "1"}
    assert ann.submit(f"/runs/{run}", **form).status_code == 303
    review(app, run, "suspect")
    assert run not in queued(ann)
    assert shown(app, run)["resolution"]["raised_by"] == [RULE, "reviewer"]


def test_a_prune_counts_what_leaves_the_queue(make_app):
    store = Recorder(app := make_app())
    store.start()
    for name in ("closed", "waits"):
        store.record(new_run(name), [WRONG])
    store.open_run(new_run("in the way"))
    resolve(app, "closed", "fixed")
    prune = ("audit", "prune", "--before", "0s")
    assert "nobody has resolved: 1." in command(app, *prune, "--dry-run")
    assert json.loads(command(app, *prune, "--json"))["unresolved"] == 1
    store.stop()


def test_only_an_approver_with_our_own_form_can_resolve(store, app, ann, visit, url):
    run = store.record(new_run(), [WRONG]).id
    address, form = f"/runs/{run}", {"outcome": "fixed", "reason": "Done."}
    vic = visit(url).sign_in(VIC)
    assert 'name="outcome"' not in vic.get("/").text + vic.get(address).text
    refused = [
        vic.submit(address, **form),
        visit(url).submit(address, **form),
        ann.post(address, data=form),
        ann.submit(address, {"Sec-Fetch-Site": "cross-site"}, **form),
        ann.submit(address, outcome="fixed", reason=" "),
        ann.submit(address, outcome="gone", reason="Done."),
        ann.submit("/runs/nowhere", **form),
    ]
    assert [each.status_code for each in refused] == [403, 403, 403, 403, 400, 400, 404]
    assert run in queued(ann)


def test_an_erased_run_can_be_resolved_and_keeps_its_outcome(store, app, ann):
    before, after = (store.record(new_run(), [WRONG]).id for _ in range(2))
    resolve(app, before, "false-alarm")
    chosen = ("--run", before, "--run", after, "--reason", "Asked for.")
    statewatch("audit", "erase", *chosen, "--ledger", app.owner_url, check=True)
    assert after in queued(ann) and before not in queued(ann)
    resolve(app, after, "accepted")
    resolved = [shown(app, run)["resolution"] for run in (before, after)]
    assert [(each["outcome"], each["raised_by"]) for each in resolved] == [
        ("false-alarm", [RULE]),
        ("accepted", [RULE]),
    ]
    assert "false alarm by" in ann.read(f"/runs/{before}")
    assert "was erased" in words_of(ann.get(f"/cases/{after}"))
    command(app, "audit", "verify")


def test_what_cannot_be_resolved_says_why(store, app):
    store.open_run(still_open := new_run())
    passed, failed = store.record(new_run()).id, store.record(new_run(), [WRONG, EXTRA]).id
    for arguments, cause in [
        ((still_open.id, "fixed"), "still open"),
        ((passed, "fixed"), "nothing to resolve"),
        ((failed, "fixed", "--mistaken", "reviewer"), "raised no alarm"),
        ((failed, "false-alarm", "--mistaken", RULE), "every alarm was mistaken"),
    ]:
        done = statewatch(
            *("runs", "resolve", arguments[0], "--as", *arguments[1:]),
            *("--reason", "x", "--ledger", app.ledger_url),
        )
        assert done.returncode and cause in done.stderr
    assert shown(app, failed)["resolution"] is None


def test_shares_count_each_rule_and_the_reviewer_and_go_with_a_prune(
    make_app, start_console, visit
):
    store = Recorder(app := make_app())
    store.start()
    for name in ("right", "half", "wrong"):
        store.record(new_run(name), [WRONG, WRONG, EXTRA])
    for number in range(22):
        store.record(new_run(f"waits-{number}"), [WRONG])
    store.open_run(undone := new_run("undone"))
    store.commit(undone, decide(undone, "would_block", findings=[EXTRA]))
    store.note_end(end(undone))
    store.stop()
    review(app, "right", "suspect")
    resolve(app, "right", "fixed")
    resolve(app, "right", "false-alarm")
    resolve(app, "half", "accepted", "--mistaken", OTHER_RULE)
    resolve(app, "wrong", "fixed")
    resolve(app, "undone", "false-alarm")

    shares = json.loads(command(app, "runs", "false-alarms", "--json"))
    counts = ("name", "false_alarms", "fixed", "accepted", "unresolved")
    assert [tuple(each[name] for name in counts) for each in shares] == [
        (OTHER_RULE, 3, 1, 0, 0),
        (RULE, 1, 1, 1, 22),
        ("reviewer", 1, 0, 0, 0),
    ]
    assert (shares[2]["share"], shares[2]["interval"]) == (1, [0.025, 1])
    assert re.search(rf"{OTHER_RULE} +3 of 4 +75%", command(app, "runs", "false-alarms"))
    reader = visit(start_console(app))
    assert f"{OTHER_RULE} 3 of 4 75%" in reader.read("/")
    assert queued(reader) == [f"waits-{number}" for number in reversed(range(22))]

    rows = csv.DictReader(io.StringIO(command(app, "audit", "export", "--format", "csv")))
    exported = [(r["state"], r["by"], r["reason"]) for r in rows if r["kind"] == "resolution"]
    assert exported[1] == ("false-alarm", "cy", "'=Looked at it.") and len(exported) == 5
    command(app, "audit", "verify")
    app.sql("select statewatch.prune(now(), false)")
    command(app, "audit", "verify")
    assert "Nothing is waiting" in reader.read("/")
    assert json.loads(command(app, "runs", "false-alarms", "--json")) == []
