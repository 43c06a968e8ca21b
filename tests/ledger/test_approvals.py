import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from statewatch.core.errors import BadInput
from statewatch.ledger import reading
from statewatch.ledger.verifying import verify_ledger
from tests.ledger.recording import decide, need, new_call, new_run
from tests.support.sidecar import eventually


def claim(store, *needs, agent="default"):
    run = new_run()
    run.agent = agent
    new_call(run, "refund", {"amount": 600})
    return store.claim_approvals(run, decide(run, "held"), needs or [need()])


def states(store, *needs, **options):
    return [approval.state for approval in claim(store, *needs, **options)]


@pytest.fixture
def answer(app, command):
    yield lambda *arguments: command("approvals", *arguments, "--ledger", app.ledger_url)
    with reading.connect(app.ledger_url) as connection:
        assert verify_ledger(connection).ok


def test_a_yes_permits_one_retry_of_the_same_thing(app, store, answer):
    [asked] = claim(store)
    assert claim(store) == [asked]
    eventually(lambda: store.store.pending_approvals == 1)
    [listed] = answer("list", "--json").json()
    assert (listed["id"], listed["arguments"]) == (asked.id, {"amount": 600})
    assert listed["changes"][0]["after"]["status"] == "solved"
    assert 'status  "open" -> "solved"' in answer("list").out

    assert answer("approve", asked.id, "--by", "dana", "--reason", "Checked.").status == 0
    eventually(lambda: store.store.pending_approvals == 0)
    assert states(store, need("refund-700")) == states(store, agent="other") == ["pending"]
    [used] = claim(store)
    assert (used.id, used.state) == (asked.id, "used")
    assert states(store) == ["pending"]
    history = app.sql(
        "select a ->> 'state', a ->> 'decided_by', a ->> 'reason' from statewatch.entries, "
        "json_extract_path(body::json, 'data', 'approval') a where ref = %s order by seq",
        [asked.id],
    )
    assert history == [
        ("pending", None, None),
        ("approved", "dana", "Checked."),
        ("used", "dana", "Checked."),
    ]


def test_one_yes_is_used_once_under_a_race(app, start, answer):
    stores = [start(app) for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        [asked] = {found[0] for found in pool.map(claim, stores * 2)}
        for _ in range(5):
            answer("approve", asked.id)
            found = [approval for [approval] in pool.map(claim, stores * 2)]
            assert sorted(approval.state for approval in found) == ["pending"] * 7 + ["used"]
            [asked] = {approval for approval in found if approval.state == "pending"}


def test_yeses_are_spent_together_or_not_at_all(store, answer):
    needs = need("a"), need("b"), need("a")
    first, second, again = claim(store, *needs)
    assert first == again
    answer("approve", first.id)
    assert states(store, *needs) == ["approved", "pending", "approved"]
    answer("approve", second.id)
    spent = claim(store, *needs)
    assert {approval.state for approval in spent} == {"used"}
    store.return_approvals(spent, new_run("another"))
    assert store.app.sql("select distinct state from statewatch.approvals") == [("used",)]
    store.return_approvals(spent)
    assert claim(store, *needs) == spent


def test_a_denial_is_told_to_a_retry_and_cannot_be_changed(store, answer):
    [asked] = claim(store)
    assert answer("deny", asked.id, "--by", "dana", "--reason", "Too much.").status == 0
    [retry] = claim(store)
    assert (retry.id, retry.state, retry.reason) == (asked.id, "denied", "Too much.")
    assert "already denied by 'dana'" in answer("approve", asked.id).err
    assert "no approval" in answer("approve", "ap-0").err
    assert answer("list", "--json").json() == []
    assert answer("list", "--all", "--json").json()[0]["state"] == "denied"


def test_requests_and_answers_expire(app, start, answer):
    store = start(app, approvals={"expire_seconds": 2})
    needs = need("unanswered"), need("yes"), need("no")
    asked = claim(store, *needs)
    assert answer("approve", asked[1].id).status == answer("deny", asked[2].id).status == 0
    eventually(lambda: app.sql("select max(expires_at) < now() from statewatch.approvals")[0][0])
    assert "expired" in answer("approve", asked[0].id).err
    fresh = claim(store, *needs)
    assert {approval.state for approval in fresh} == {"pending"}
    assert not {approval.id for approval in fresh} & {approval.id for approval in asked}


def test_the_webhook_is_told_of_each_new_request_until_it_listens(app, start):
    received, statuses = queue.Queue(), iter([503, 200, 200])

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(next(statuses))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        store = start(app, approvals={"webhook": f"http://127.0.0.1:{server.server_port}/hook"})
        [asked] = claim(store)
        claim(store)
        told = [received.get(timeout=20) for _ in range(2)]
        [other] = claim(store, need("other"))
        told.append(received.get(timeout=20))
        server.shutdown()
    assert [message["id"] for message in told] == [asked.id, asked.id, other.id]
    assert (told[0]["rule"], told[0]["summary"]) == ("large-refund", "A refund of 600.")


def test_a_bad_webhook_is_refused_without_being_quoted(app, start):
    with pytest.raises(BadInput, match=r"approvals\.webhook") as refused:
        start(app, approvals={"webhook": "hooks/s3cret"})
    assert "s3cret" not in str(refused.value)
