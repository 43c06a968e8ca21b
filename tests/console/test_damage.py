"""A ledger with gaps and damaged entries."""

import pytest

from statewatch.core import jsontext
from statewatch.core.model import now
from statewatch.ledger import reading
from tests.ledger.recording import Recorder, as_superuser, decide, end, need, new_run
from tests.support.sidecar import statewatch

ANN = "ann-token-0123456789"
KINDS = ("open", "decision", "call", "end")


@pytest.fixture(scope="module")
def app(make_module_app):
    app = make_module_app()
    store = Recorder(app)
    store.start()
    for name in ("before", *KINDS, "edited"):
        store.record(new_run(name), blocked=True)
    during = new_run("during")
    store.open_run(during)
    gap = {"format": 1, "at": now(), "kind": "gap", "agent": "default"}
    gap["data"] = {"entries": 7, "since": now()}
    for evidence in (jsontext.dumps(gap), b'{"run":"garbled", and no more'):
        app.sql("select statewatch.append_evidence(%s)", [evidence])
    store.note_end(end(during))
    asker = new_run("asker")
    store.open_run(asker)
    store.claim_approvals(asker, decide(asker, "held"), [need()])
    store.record(new_run("after"))
    store.stop()
    return app


@pytest.fixture(scope="module")
def url(app, start_console):
    return start_console(app, "--approver", f"ann={ANN}")


@pytest.fixture
def reader(visit, url):
    return visit(url).sign_in(ANN)


def damage(app, where, body):
    with reading.connect(app.ledger_url):  # which seals
        as_superuser(app, f"update statewatch.entries set body = {body} where {where}")


def test_a_gap_is_told_on_the_chain_and_on_the_runs_that_it_may_touch(app, reader):
    chain = reader.read("/chain")
    assert "Intact" not in chain
    assert "dropped 7 entries" in chain and "holds something unreadable" in chain
    assert "dropped 7 entries" in reader.read("/runs/during")
    shown = statewatch("runs", "show", "during", "--ledger", app.ledger_url).stdout
    assert "dropped 7 entries" in shown
    for untouched in ("before", "after"):
        assert "incomplete" not in reader.read(f"/runs/{untouched}")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_shown_without_its_damaged_entry(app, reader, kind):
    damage(app, f"run = '{kind}' and kind = '{kind}'", "left(body, 40)")
    words = reader.read(f"/runs/{kind}")
    assert f"Run {kind} pass" in words and "is damaged, and is left out" in words
    assert "update_ticket" in words
    assert "Broken" in reader.read("/chain")
    assert ("is damaged" in reader.read("/blocked")) == (kind != "open")


def test_an_edit_that_still_reads_well_is_not_shown_as_true(app, reader):
    damage(app, "run = 'edited' and kind = 'decision'", "replace(body, 'solved', 'forged')")
    words = reader.read("/runs/edited")
    assert "is damaged" in words and "forged" not in words
    listed = statewatch("runs", "list", "--json", "--ledger", app.ledger_url).stdout
    [edited] = [run for run in jsontext.loads(listed) if run["id"] == "edited"]
    assert "is damaged" in edited["doubts"][0]


def test_a_request_whose_rows_cannot_be_shown_can_only_be_denied(app, reader):
    damage(app, "run = 'asker'", "'[]'")
    assert "/runs/asker" in reader.links("/runs", "/runs/")
    page = reader.get(reader.links("/approvals", "/approvals/")[0]).text
    assert "cannot be shown" in page
    assert 'value="deny"' in page and 'value="approve"' not in page
