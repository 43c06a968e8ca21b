"""Requests for approval, from a real sidecar to the console and the command line."""

import json
import queue
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

from statewatch.ledger import approvals, reading
from tests.console.conftest import words_of
from tests.support.sidecar import eventually, statewatch

ANN, BO = "ann-token-0123456789", "bo-token-01234567890"
SCHEMA = "create table refunds (id serial primary key, amount numeric not null, note text)"
POLICY = """
version: 1
name: desk
workflows: [support, held, retry]
mode: enforce
require:
  - {name: positive, table: refunds, check: new.amount > 0, message: Refund something.}
approve:
  - {name: large-refund, table: refunds, op: insert, where: new.amount > 500}
  - {name: wire, tool: wire_money}
"""
HELD = "{version: 1, name: whole, workflows: [held, retry], mode: enforce, commit: per_run}"
APPROVE = 'value="approve"'


@pytest.fixture(scope="module")
def webhook():
    """Its URL, and a queue of what it is sent."""
    received = queue.Queue()

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-path", received
        server.shutdown()


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module, webhook):
    return serve_module(make_module_app(SCHEMA), POLICY, HELD, approvals={"webhook": webhook[0]})


@pytest.fixture(scope="module")
def url(sidecar, start_console):
    return start_console(sidecar.app, STATEWATCH_CONSOLE_APPROVERS=f"Ann Lee={ANN} bo={BO}")


@pytest.fixture
def ann(visit, url):
    return visit(url).sign_in(ANN)


def refund(sidecar, run, *amounts):
    """The error that the SQL client gets, if any."""
    rows = ", ".join(f"({amount})" for amount in amounts)
    with sidecar.connect(run) as agent:
        try:
            agent.execute(f"insert into refunds (amount) values {rows}")
        except psycopg.errors.CheckViolation as error:
            return error.diag.message_primary
    return None


def ask(sidecar, *amounts):
    """The address of the request that these refunds lead to."""
    return "/approvals/" + re.search(r"ap-\w+", refund(sidecar, sidecar.open(), *amounts))[0]


def request_at(sidecar, address):
    with reading.connect(sidecar.app.ledger_url) as connection:
        return approvals.get_approval(connection, address.rpartition("/")[2])


def printed(sidecar, *arguments):
    result = statewatch(*arguments, "--ledger", sidecar.app.ledger_url)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_covered_rows_come_first_and_nothing_more_is_promised(sidecar, ann):
    address = ask(sidecar, 10, 900)
    covered, others = ann.read(address).split("Also in the commit")
    assert "amount 900" in covered and "amount 10 " not in covered
    assert "not covered" in others and "amount 10 " in others
    for words in (covered, ann.read("/approvals")):
        assert "the retry may have other arguments and other rows" in words
        assert "exactly" not in words.lower()
    assert re.search(
        r"Covered by the answer:.*amount +900.*not covered:.*amount +10\n",
        printed(sidecar, "approvals", "list"),
        re.DOTALL,
    )
    listed = json.loads(printed(sidecar, "approvals", "list", "--json"))[0]
    assert [change["after"]["amount"] for change in listed["covered"]] == [900]

    ann.submit(address, answer="approve", reason="Fair.")
    assert refund(sidecar, sidecar.open(), 900, 499, 499) is None


def test_every_covered_row_is_shown_before_approve(sidecar, ann):
    address = ask(sidecar, *range(1, 61), *range(600, 659), 99_999)
    page = ann.get(address).text
    assert page.index("99999") < page.index(APPROVE)
    assert f'action="{address}"' not in ann.get("/approvals").text
    assert "99999" in printed(sidecar, "approvals", "list", "--limit", 1)

    first, last = (ann.get(page).text for page in ann.pages(ask(sidecar, *[700] * 1000, 88_888)))
    assert APPROVE not in first and 'value="deny"' in first
    assert last.index("88888") < last.index(APPROVE)


def test_a_held_call_shows_its_arguments_whole(sidecar, ann):
    arguments = {"memo": "m" * 15_000 + "HIDDEN" + "m" * 15_000, "amount": 77_777}
    run = sidecar.open()
    call = sidecar.http.post(
        f"/v1/runs/{run}/calls", json={"tool": "wire_money", "arguments": arguments}
    )
    address = "/approvals/" + re.search(r"ap-\w+", call.text)[0]
    words = ann.read(address)
    assert "with these arguments once" in words
    assert words.index("HIDDEN") < words.index("77777") < words.rindex("Approve")
    assert f'action="{address}"' not in ann.get("/approvals").text
    words = eventually(lambda: "77777" in (words := ann.read(f"/runs/{run}")) and words)
    assert "more characters" in words
    [held] = ann.links(f"/runs/{run}", "/decisions/")
    assert "What the agent was told The call to wire_money failed" in ann.read(held)
    assert '"amount":77777' in printed(sidecar, "runs", "show", run)


def test_the_webhook_leads_to_a_request_that_can_be_answered(sidecar, ann, webhook):
    address = ask(sidecar, 801)
    assert ask(sidecar, 801) == address  # a retry is not announced again
    other = ask(sidecar, 802)
    told = []
    while not {address, other} <= {f"/approvals/{each['id']}" for each in told}:
        told.append(webhook[1].get(timeout=20))
    [message] = [each for each in told if f"/approvals/{each['id']}" == address]
    assert (message["event"], message["rule"]) == ("approval_requested", "large-refund")
    assert "amount=801" in message["summary"] and "amount" not in message["text"]
    assert message["run"] in ann.read(address)
    assert ann.submit(address, answer="approve", reason="Seen.").status_code == 303
    assert refund(sidecar, sidecar.open(), 801) is None
    assert "secret-path" not in sidecar.log()


def test_a_double_click_is_one_answer_and_a_failed_one_keeps_its_text(sidecar, ann, visit, url):
    address = ask(sidecar, 810)
    blank = ann.submit(address, answer="approve", reason=" ")
    assert (blank.status_code, APPROVE in blank.text) == (400, True)
    assert "Give a reason" in words_of(blank) and "amount 810" in words_of(blank)
    stale = ann.post(address, data={"csrf": "old", "answer": "approve", "reason": "My words."})
    signed_out = visit(url).submit(address, answer="approve", reason="My words.")
    assert "810" not in words_of(signed_out)

    for _ in range(2):
        assert ann.submit(address, answer="approve", reason="Fine.").status_code == 303
    late = visit(url).sign_in(BO).submit(address, answer="deny", reason="My words.")
    assert "already approved by 'Ann Lee'" in words_of(late)
    for answer, status in ((stale, 403), (signed_out, 403), (late, 409)):
        assert (answer.status_code, 'value="My words."' in answer.text) == (status, True)


def test_a_tab_that_was_opened_as_another_person_is_refused(sidecar, ann):
    address = ask(sidecar, 820)
    [csrf] = set(re.findall(r'name="csrf" value="(\w+)"', ann.get(address).text))
    ann.sign_in(BO)
    answer = ann.post(address, data={"csrf": csrf, "answer": "approve", "reason": "As Ann."})
    assert answer.status_code == 403
    assert "opened under another name, and you are now bo" in words_of(answer)
    assert request_at(sidecar, address).state == "pending"


def test_a_yes_is_returned_when_its_held_run_is_rolled_back(sidecar, ann):
    address = ask(sidecar, 830)
    ann.submit(address, answer="approve", reason="Fair.")
    for ending, state in (("error", "approved"), ("completed", "used")):
        run = sidecar.open("retry")
        assert refund(sidecar, run, 830) is None
        assert request_at(sidecar, address).state == "used"
        sidecar.finish(run, ending)
        assert request_at(sidecar, address).state == state
    assert sidecar.app.sql("select count(*) from refunds where amount = 830") == [(1,)]
    assert "approved by Ann Lee" in ann.read(f"/runs/{run}")


def test_a_yes_is_returned_when_the_sidecar_of_its_held_run_dies(sidecar, serve_module, ann):
    doomed = serve_module(sidecar.app, POLICY, HELD)
    address = ask(doomed, 840)
    ann.submit(address, answer="approve", reason="Fair.")
    run = doomed.open("retry")
    assert refund(doomed, run, 840) is None
    eventually(lambda: ann.links(f"/runs/{run}", "/decisions/"))
    doomed.process.kill()
    doomed.process.wait()
    sidecar.app.sql(
        "update statewatch.sidecars set expires_at = now() "
        "where id = (select sidecar from statewatch.open_runs where id = %s)",
        [run],
    )
    eventually(lambda: request_at(sidecar, address).state == "approved")


def test_a_refusal_shows_what_the_agent_was_told_and_who_denied_it(sidecar, ann):
    ann.submit(ask(sidecar, 850), answer="deny", reason="Over the total.")
    run = sidecar.open()
    told = [refund(sidecar, run, 850)]
    call = sidecar.post(f"/v1/runs/{run}/calls", tool="refund", arguments={})
    refund(sidecar, run, -1)
    told.append(sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=True)["refusal"])
    sidecar.finish(run)

    denied, broken = map(ann.read, ann.links(f"/runs/{run}", "/decisions/"))
    assert f"What the agent was told {told[0]}" in denied
    assert re.search(r"denied by Ann Lee at [\d: -]+UTC: Over the total\.", denied)
    assert f"What the agent was told {told[1]}" in broken
    shown = printed(sidecar, "runs", "show", run)
    assert all(text in shown for text in [*told, "denied by Ann Lee: Over the total."])


def test_a_rolled_back_run_is_listed_and_a_rehearsal_is_marked(sidecar, ann):
    runs = {
        "undone": sidecar.open("held"),
        "saved": sidecar.open("held"),
        "rehearsed": sidecar.open("held", rehearse=True),
    }
    for name, run in runs.items():
        assert refund(sidecar, run, 5) is None
        assert name == "saved" or refund(sidecar, run, -1)
        if name != "rehearsed":
            sidecar.finish(run, "error" if name == "undone" else "completed")

    def listed(address):
        links = ann.links(f"{address}&workflow=held", "/runs/")
        return [name for link in links for name, run in runs.items() if link == f"/runs/{run}"]

    eventually(lambda: listed("/blocked?") == ["rehearsed", "undone", "undone"])
    for _ in ("open", "ended"):
        assert listed("/blocked?decision=rolled_back") == ["undone"]
        assert listed("/blocked?rehearsals=none") == ["undone", "undone"]
        assert listed("/runs?rehearsals=none") == ["saved", "undone"]
        assert listed("/blocked?rehearsals=only") == listed("/runs?rehearsals=only")
        assert listed("/runs?rehearsals=only") == ["rehearsed"]
        [decision] = ann.links("/blocked?rehearsals=only", "/decisions/")
        for address in ("/blocked", decision):
            assert 'class="badge rehearsal"' in ann.get(address).text
        sidecar.http.post(f"/v1/runs/{runs['rehearsed']}/finish", json={"ending": "completed"})
    assert "error (rolled back)" in printed(sidecar, "runs", "list", "--rolled-back")
    assert printed(sidecar, "runs", "list", "--rehearsals").count("(rehearsal)") == 1
