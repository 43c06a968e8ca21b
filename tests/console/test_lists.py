"""Long lists, filters, and figures that lead to lists."""

import html
import re
from dataclasses import replace

import pytest

from statewatch.core.model import now
from statewatch.ledger import approvals, reading
from statewatch.ledger.filters import ROLLED_BACK
from tests.console.conftest import words_of
from tests.ledger.recording import WRONG, Recorder, decide, end, need, new_call, new_run, update
from tests.support.sidecar import statewatch

NAMESAKE = replace(WRONG, policy="other/team")
HEBREW = "\u05e9\u05dc\u05d5\u05dd \u05e2\u05d5\u05dc\u05dd"


@pytest.fixture(scope="module")
def app(make_module_app):
    app = make_module_app()
    store = Recorder(app)
    store.start()
    store.record(new_run("ours"), [WRONG])
    store.record(new_run("theirs"), [NAMESAKE])
    store.record(new_run("stopped-once"), [NAMESAKE], blocked=True)
    store.record(new_run("practice", rehearse=True), [WRONG], blocked=True)
    store.note_end(end(new_run("crashed", origin="transaction"), ending="error"))
    for number in range(105):
        store.note_end(end(new_run(f"try-{number}", "trial", origin="transaction", task="often")))
    for number in range(35):
        store.note_end(end(new_run(f"one-{number}", "trial", origin="call", task=f"t{number}")))
    asked = []
    for number in range(55):
        run = new_run(f"open-{number}", "slow")
        store.open_run(run)
        asked += store.claim_approvals(run, decide(run, "held"), [need(str(number))])
    with reading.connect(app.ledger_url) as connection:
        for number, approval in reversed(list(enumerate(asked[:52]))):
            approvals.decide(connection, approval.id, approve=True, by="ann", reason=f"no.{number}")

    subtle = new_run("subtle", "texts")
    store.open_run(subtle)
    call = new_call(subtle, arguments={"to": HEBREW, "amounts": [HEBREW, 5]})
    long = "word " * 9000
    changes = [update("Ann", "Ann ", 1), update(long + "yes", long + "no", 2)]
    store.commit(subtle, decide(subtle, changes=changes))
    store.note_call(subtle, call)
    store.note_decision(subtle, decide(subtle, "would_block", [], findings=[NAMESAKE]))
    store.stop()
    return app


def runs_at(reader, address):
    pages = reader.pages(address)
    return [link.removeprefix("/runs/") for page in pages for link in reader.links(page, "/runs/")]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("/runs?rule=support/stay-open", ["practice", "stopped-once", "ours"]),
        ("/runs?rule=support/stay-open&broken=1", ["practice", "ours"]),
        ("/runs?rule=stay-open&broken=1", ["practice", "stopped-once", "theirs", "ours"]),
        ("/runs?rule=other/team/stay-open", ["subtle", "stopped-once", "theirs"]),
        ("/runs?rule=nobody/stay-open", []),
        ("/blocked?rule=support/stay-open", ["practice", "stopped-once"]),
        ("/blocked?rule=other/team/stay-open", ["subtle"]),
    ],
)
def test_a_rule_is_found_as_it_is_shown(reader, address, expected):
    assert runs_at(reader, address) == expected


@pytest.mark.parametrize(("rehearsals", "silent"), [("", 4), ("none", 3), ("only", 1)])
def test_each_figure_of_the_overview_leads_to_as_many_rows(reader, rehearsals, silent):
    page = reader.get(f"/overview?rehearsals={rehearsals}").text.partition('class="stats"')[2]
    figures = [
        *re.findall(r'href="([^"]+)"><span class="label">[^<]*</span> <strong[^>]*>(\d+)<', page),
        *re.findall(r'href="(/\w[^"]+)">(\d+) ', page),
        *re.findall(r'href="([^"]+)" aria-label="(\d+) silent', page),
        *re.findall(r'href="([^"]+broken=1[^"]+)".*?"number">(\d+)', page, re.DOTALL),
        *re.findall(r'href="(/runs\?passed[^"]+)".*?(\d+) passed;', page, re.DOTALL),
    ]
    assert len(figures) >= 11
    assert int(figures[0][1]) == silent
    for address, count in figures:
        if address != "/approvals":
            assert len(runs_at(reader, html.unescape(address))) == int(count), address


def test_long_lists_are_paged_newest_first(reader):
    assert runs_at(reader, "/runs?workflow=slow") == [f"open-{n}" for n in reversed(range(55))]
    answers = " ".join(map(reader.read, reader.pages("/approvals")))
    assert re.findall(r"no\.(\d+)", answers) == [str(number) for number in range(52)]

    shown = runs_at(reader, "/reliability?workflow=trial")
    assert len([run for run in shown if run.startswith("one-")]) == 35
    assert [run for run in shown if run.startswith("try-")] == [f"try-{n}" for n in range(5, 105)]
    pages = reader.pages("/reliability?workflow=trial")
    [everything] = [link for page in pages for link in reader.links(page, "/runs?")]
    assert len(runs_at(reader, everything)) == 105


def test_an_entry_that_does_not_say_what_is_covered_claims_nothing(reader):
    words = reader.read(reader.links("/approvals", "/approvals/")[0])
    assert "this entry does not say which the rule selected" in words
    assert "status open solved" in words


def test_a_small_difference_is_marked_and_hebrew_is_kept_in_its_place(app, reader):
    page = reader.get("/runs/subtle").text
    assert re.findall("<mark>(.*?)</mark>", page) == ["", "·", "yes", "no"]
    shown = statewatch("runs", "show", "subtle", "--ledger", app.ledger_url).stdout
    assert re.findall("«(.*?)»", shown) == ["yes", "no"] and len(shown) < 3000
    assert f"[ &#34;<bdi>{HEBREW}</bdi>&#34;, 5 ]" in page
    assert f'value="{HEBREW}"' in reader.get("/runs", params={"task": HEBREW}).text


@pytest.mark.parametrize("page", ["/runs", "/blocked", "/reliability"])
def test_a_bad_filter_keeps_the_form(reader, page):
    answer = reader.get(page, params={"until": "soon", "workflow": "kept"})
    assert answer.status_code == 400
    assert "Until: Cannot read the time 'soon'" in words_of(answer)
    assert 'value="soon"' in answer.text and 'value="kept"' in answer.text
    assert "<option selected>some</option>" in reader.get(f"{page}?rehearsals=some").text


def test_a_time_can_be_typed_as_it_is_printed(reader):
    began = re.search(r"Began \(UTC\) (\S+ \S+)", reader.read("/runs/ours"))[1]
    for since in (began, f"{began} UTC", began[11:16], "yesterday"):
        assert "ours" in runs_at(reader, f"/runs?workflow=support&since={since}"), since
    for since in ("now", f"{now():%Y-%m-%d %H:%M:%S.%f} utc"):
        assert runs_at(reader, f"/runs?workflow=support&since={since}") == []


def test_the_condition_for_rollbacks_is_that_of_their_index(app):
    with reading.connect(app.ledger_url) as connection:
        connection.execute("set enable_seqscan = off")
        query = f"explain select at from statewatch.entries where {ROLLED_BACK}"
        assert "rollbacks" in str(connection.execute(query).fetchall())
