import csv
import io

import pytest

from tests.console.conftest import words_of
from tests.ledger.recording import WRONG, decide, end, new_call, new_run, update

MARKUP = "<img src=x> 'a b'"


@pytest.fixture(scope="module")
def app(store):
    store.record(new_run("wrong", params={"order": "=o-1"}), [WRONG], blocked=True)
    run = new_run("other", task="=1+1")
    store.open_run(run)
    new_call(run)
    store.commit(run, decide(run, changes=[update(new=MARKUP, key=21)]))
    store.note_end(end(run))
    store.flush()
    return store.app


def test_a_run_leads_to_the_history_of_its_records(reader):
    [link] = reader.links("/runs/wrong", "/history?")
    words = reader.read(link)
    for expected in ("committed", "blocked", "Run wrong", "update_ticket", "support/stay-open"):
        assert expected in words
    assert "other" not in words

    found = reader.get("/history", params={"table": "tickets", "record": f'status="{MARKUP}"'})
    assert "Run other" in words_of(found) and "<img src=x" not in found.text
    assert "No agent has changed" in reader.read("/history?table=tickets&record=id%3D1")


@pytest.mark.parametrize(
    ("record", "cause"), [("state=1", "has no column"), ("id='", "quotes"), ("", "COLUMN=VALUE")]
)
def test_a_search_that_cannot_be_made_says_why(reader, record, cause):
    response = reader.get("/history", params={"table": "tickets", "record": record})
    assert response.status_code == 400 and cause in words_of(response)
    assert 'value="tickets"' in response.text


def test_an_approver_erases_a_run_if_the_login_may(app, store, start_console, visit):
    run = new_run("private", "secret", params={"who": "Zelda"})
    store.open_run(run)
    store.commit(run, decide(run, changes=[update(key=22)]))
    store.note_end(end(run))
    store.flush()
    url = start_console(app, "--approver", "ann=ann-token-0123456789")
    ann = visit(url).sign_in("ann-token-0123456789")
    [page] = ann.links("/runs/private", "/erase/")
    app.sql("revoke execute on function statewatch.erase from statewatch_ledger")
    assert "may not erase" in ann.read(page)
    assert ann.submit(page, reason="Asked").status_code == 400
    app.sql("grant execute on function statewatch.erase to statewatch_ledger")
    assert visit(url).submit(page, reason="Asked").status_code == 403
    assert ann.submit(page, reason=" ").status_code == 400
    assert "Zelda" in ann.read("/runs/private")

    assert ann.submit(page, reason="Asked").status_code == 303
    words = ann.read("/runs/private")
    assert "erased by ann" in words and "update tickets 1 record" in words
    assert "Zelda" not in words and "changed nothing" not in words


def test_searches_are_downloaded(reader):
    def download(page):
        as_csv, as_json = (reader.get(link) for link in reader.links(page, f"{page}&download="))
        assert as_csv.headers["content-disposition"].startswith("attachment")
        return list(csv.DictReader(io.StringIO(as_csv.content.decode("utf-8-sig")))), as_json.json()

    rows, document = download("/history?table=tickets&record=id%3D20")
    assert [row["outcome"] for row in rows] == ["blocked", "committed"]
    assert [change["call"]["tool"] for change in document["changes"]] == ["update_ticket"] * 2
    rows, documents = download("/runs?param=order%3D%3Do-1")
    assert [row["id"] for row in rows] == [run["id"] for run in documents] == ["wrong"]
    assert download("/runs?workflow=support")[0][0]["task"] == "'=1+1"
