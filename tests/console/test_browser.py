import re
import shutil
from dataclasses import replace

import psycopg
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.ledger.recording import WRONG, Recorder, decide, end, need, new_call, new_run, update

pytestmark = pytest.mark.programs

TOKEN = "ann-token-0123456789"
SCHEMA = """
    create table tickets (id int primary key, status text);
    create table refunds (id serial primary key, amount numeric, note text);
    insert into tickets values (20, 'open');
"""
POLICY = """
version: 1
name: desk
mode: enforce
require:
  - {name: stay-open, table: tickets, check: new.status <> 'solved', message: Put it on hold.}
approve:
  - {name: large-refund, table: refunds, op: insert, where: new.amount > 500}
"""
NOTE = "<img src=x onerror=alert(1)>"
REFUND = f"insert into refunds (amount, note) values (840, '{NOTE}')"
TOO_WIDE = "(all) => all.filter(each => each.scrollWidth > each.clientWidth).length"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Chromium is not on PATH; run tools/install/chromium.sh"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser.new_page()
        browser.close()


def test_an_approver_reads_a_blocked_commit_and_lets_a_held_one_through(
    make_module_app, serve_module, start_console, page
):
    app = make_module_app(SCHEMA)
    sidecar = serve_module(app, POLICY)
    url = start_console(app, "--approver", f"ann={TOKEN}")
    with sidecar.connect(sidecar.open()) as agent:
        for statement in ("update tickets set status = 'solved'", REFUND):
            with pytest.raises(psycopg.Error, match="statewatch:"):
                agent.execute(statement)
    complaints, requested = [], []
    page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    page.on("request", lambda request: requested.append(request.url))

    page.goto(f"{url}/blocked")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("row").filter(has_text="stay-open").get_by_role("link", name="commit").click()
    expect(page.locator(".diff .before")).to_have_text("open")
    expect(page.locator(".diff .after")).to_have_text("solved")
    expect(page.locator(".finding")).to_contain_text("Put it on hold.")
    expect(page.locator(".rule-text")).to_contain_text("check: new.status <> 'solved'")

    page.get_by_role("link", name="Approvals").click()
    expect(page.locator(".diff .after")).to_have_text([re.compile(r"\d"), "840", NOTE])
    page.get_by_label("Reason").fill("The machine arrived broken.")
    page.get_by_label("Reason").press("Enter")  # must not approve by accident
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("approved")
    assert app.sql("select amount from refunds") == []

    with sidecar.connect(sidecar.open()) as agent:
        agent.execute(REFUND)
    assert app.sql("select amount from refunds") == [(840,)]
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_contain_text("used")
    expect(page.locator(".facts")).to_contain_text("The machine arrived broken.")
    assert complaints == []  # which is where a breach of the CSP would show
    assert all(address.startswith(url) for address in requested)


@pytest.mark.long
@pytest.mark.parametrize("width", [1280, 390])
def test_an_approver_works_through_the_queue(store, start_console, page, width):
    run = store.record(new_run(), [WRONG, replace(WRONG, rule="r" * 90, message=NOTE)])
    url = start_console(store.app, "--approver", f"ann={TOKEN}")
    page.set_viewport_size({"width": width, "height": 844})
    page.goto(url)
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()

    card = page.get_by_role("article").filter(has_text=run.id)
    expect(card).to_contain_text(NOTE)
    card.get_by_text("some alarms were false").click()
    card.get_by_label("support/stay-open").check()
    assert page.locator("html, .card").evaluate_all(TOO_WIDE) == 0
    card.get_by_label("Reason").fill("Reopened the ticket.")
    card.get_by_label("Reason").press("Enter")  # must choose nothing
    card.get_by_role("button", name="Accepted").click()
    expect(card).to_have_count(0)
    expect(page.get_by_role("row").filter(has_text="stay-open")).to_contain_text("100%")

    page.goto(f"{url}/runs/{run.id}")
    page.get_by_text("Correct it").click()
    page.get_by_label("Reason").fill("The parcel had arrived.")
    page.get_by_role("button", name="False alarm").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("false alarm")
    page.get_by_role("link", name="test case").click()
    expect(page.locator("pre")).to_contain_text("verdict: pass")
    assert page.locator("html, .card").evaluate_all(TOO_WIDE) == 0


@pytest.mark.long
@pytest.mark.parametrize("width", [1280, 390])
def test_a_record_is_looked_up_and_its_run_erased(make_module_app, start_console, page, width):
    store = Recorder(make_module_app())
    store.start()
    store.record(new_run("wrong", params={"order": "o-1"}), [WRONG], blocked=True)
    store.stop()
    store.app.sql("grant execute on function statewatch.erase to statewatch_ledger")
    url = start_console(store.app, "--approver", f"ann={TOKEN}")
    page.set_viewport_size({"width": width, "height": 844})

    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= width

    page.goto(f"{url}/history")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("Table").fill("tickets")
    page.get_by_label("Record", exact=True).fill("email=ann@example.com")
    page.get_by_role("button", name="Search").click()
    expect(page.locator(".event .after")).to_have_text(["solved", "solved"])
    assert fits()
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert "ann@example.com" in download.value.path().read_text()

    page.get_by_role("link", name="Runs").click()
    page.get_by_label("Param").fill("order=o-1")
    page.get_by_role("button", name="Filter").click()
    page.get_by_role("link", name="wrong").click()
    page.get_by_role("link", name="Erase its personal data").click()
    assert fits()
    page.get_by_label("Reason").fill("Request 17")
    page.get_by_role("button", name="Erase for good").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("erased")
    assert fits() and "ann@example.com" not in page.content()


# Where on the screen a text is, as one rectangle for each line that it takes.
PLACES = """(text) => {
    const nodes = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (nodes.nextNode() && !nodes.currentNode.data.includes(text));
    const range = new Range(), start = nodes.currentNode.data.indexOf(text);
    range.setStart(nodes.currentNode, start);
    range.setEnd(nodes.currentNode, start + text.length);
    return [...range.getClientRects()].map(place => place.toJSON());
}"""


@pytest.mark.long
def test_the_pages_can_be_read_on_a_phone(make_module_app, start_console, page):
    amount, hebrew = "12345678901234567890.25", "\u05e9\u05dc\u05d5\u05dd"
    store = Recorder(make_module_app())
    store.start()
    run = new_run("wrong", task="late")
    store.open_run(run)
    store.note_call(run, new_call(run, arguments={"lines": [hebrew, 4711]}))
    store.commit(run, decide(run, changes=[update("0.00", amount)]))
    held = decide(run, "held", findings=[WRONG])
    store.claim_approvals(run, held, [need()])
    store.note_decision(run, held)
    store.note_end(end(run, [WRONG]))
    store.stop()
    url = start_console(store.app)
    page.set_viewport_size({"width": 390, "height": 844})

    for path in (
        "/runs",
        "/blocked",
        "/approvals",
        "/reliability",
        "/chain",
        "/runs/wrong",
        "/",
        "/overview",
    ):
        page.goto(url + path)
        assert page.locator("html, .card:not(:has(.figures))").evaluate_all(TOO_WIDE) == 0, path
        for label in page.locator(".chart text:visible").all():
            assert label.bounding_box()["height"] >= 10, path
    expect(page.locator(".chart a")).to_have_count(1)  # the Tab key stops at bars alone

    page.goto(f"{url}/runs/wrong")
    assert len(page.evaluate(PLACES, amount)) == 1
    assert page.evaluate(PLACES, hebrew)[0]["right"] < page.evaluate(PLACES, "4711")[0]["left"]
