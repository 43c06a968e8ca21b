import re
from dataclasses import replace
from decimal import Decimal
from html.parser import HTMLParser
from urllib.parse import urlencode

import pytest

from statewatch.core.model import IntentList, RunWarning, Unjudged
from statewatch.core.records import Change, Column, Table
from statewatch.core.redaction import Redaction
from statewatch.policy import parse_policies
from tests.ledger.recording import (
    POLICY,
    WRONG,
    Recorder,
    as_superuser,
    decide,
    end,
    need,
    new_call,
    new_run,
    update,
)
from tests.support.sidecar import statewatch

NASTY = "\"'></pre></title><script>alert(1)</script><img src=x onerror=x>{{ 7*7 }}/?#%\u202e"
MISSING = replace(WRONG, kind="missing", rule="refunded", message="No refund was made.")


def judged_run(policies, run_id=None, **fields):
    return new_run(run_id, policies=["support"], policy_digest=policies.digest, **fields)


def record_nasty_run(store):
    run = new_run(NASTY, NASTY, task=NASTY, model=NASTY, params={NASTY: NASTY}, reply=NASTY)
    run.metadata = {"chat": NASTY}
    intents = [{"workflow": NASTY, "params": {NASTY: NASTY}}, {"expect": [{"table": NASTY}]}]
    run.intent_lists = [IntentList([]), IntentList(intents)]
    store.open_run(run)
    call = new_call(run, NASTY, {NASTY: NASTY + "\ud800\0"}, error=NASTY)
    table = Table("public", NASTY, (Column(NASTY, "text", "text"),), (NASTY,))
    texts = dict.fromkeys(("policy", "rule", "message", "table", "column", "actual"), NASTY)
    finding, changes = replace(WRONG, **texts), [Change(table, None, (NASTY,))]
    held = decide(run, "held", changes, findings=[finding], errors=[Unjudged(*[NASTY] * 5)])
    held = replace(held, statements=[NASTY], told=NASTY)
    asked = store.claim_approvals(run, held, [replace(need(), summary=NASTY, rule=NASTY)])
    held = replace(held, approvals=asked)
    store.note_decision(run, held)
    store.commit(run, decide(run, changes=changes))
    store.note_call(run, call)
    run.warnings.append(RunWarning("unprobed_tool", NASTY, NASTY, NASTY))
    store.note_end(end(run, [finding]))


@pytest.fixture(scope="module")
def app(make_module_app):
    app = make_module_app()
    store = Recorder(app, Redaction(b"key", columns=["tickets.email"]))
    store.start()
    policies = parse_policies([POLICY])
    store.note_policies(policies)
    for number in range(60):
        store.note_end(end(new_run(f"old-{number}", "bulk", origin="transaction")))
    store.record(judged_run(policies, "good", task="late", cost_usd=Decimal("0.5")))
    store.record(judged_run(policies, "wrong", task="late", cost_usd=Decimal("0.5")), [WRONG])
    store.record(judged_run(policies, "both"), [WRONG, MISSING])
    store.record(judged_run(policies, "stopped"), blocked=True)
    large = new_run("large", "import")
    store.open_run(large)
    store.commit(large, decide(large, changes=[update(key=key) for key in range(120)]))
    record_nasty_run(store)
    store.note_policies(parse_policies([POLICY.replace("solved", "closed")]))
    store.stop()
    return app


def runs_at(reader, address):
    return [link.removeprefix("/runs/") for link in reader.links(address, "/runs/")]


def test_overview_counts_silent_failures_by_kind_and_rule(reader):
    for window in ("1h", "24h", "7d", "30d"):
        words = reader.read(f"/?window={window}")
        assert "Silent failures 3 of 65 runs" in words
        assert "Blocked 1 " in words
        assert "Waiting for approval 1 " in words
        assert "not as required 3 missing a change was never made 1 extra" in words
        assert "support/stay-open 2 " in words
    [by_rule] = reader.links("/overview", "/runs?silent=1&rule=support%2Frefunded")
    assert runs_at(reader, by_rule) == ["both"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("workflow=support", ["stopped", "both", "wrong", "good"]),
        ("workflow=support&silent=1", ["both", "wrong"]),
        ("rule=stay-open", ["stopped", "both", "wrong"]),
        ("task=late&verdict=pass&agent=default&since=1h", ["good"]),
        ("workflow=import", ["large"]),  # still open
        ("until=2020-01-01", []),
        ("workflow=%27%20or%20true--%00", []),
    ],
)
def test_run_filters(reader, filters, expected):
    assert runs_at(reader, f"/runs?{filters}") == expected


def test_paging_keeps_the_filter_and_loses_no_run(reader):
    [older] = reader.links("/runs?workflow=bulk", "/runs?workflow=bulk&before=")
    seen = runs_at(reader, "/runs?workflow=bulk") + runs_at(reader, older)
    assert seen == [f"old-{number}" for number in reversed(range(60))]


def test_a_run_shows_its_calls_its_diff_and_the_rule_as_it_stood(reader):
    words = reader.read("/runs/wrong")
    assert "fail silent" in words
    assert "update_ticket ok" in words
    assert "Column Before After status open solved 3 unchanged columns" in words
    assert (
        "Actual \"solved\" {name: stay-open, table: tickets, check: new.status <> 'solved'}"
        in words
    )
    assert "redacted:" in words
    assert "ann@example.com" not in words


def test_every_record_of_a_large_run_can_be_reached(reader):
    keys = []
    for skip in (0, 50, 100):
        keys += re.findall(r"tickets id = (\d+)", reader.read(f"/runs/large?changes={skip}"))
    assert keys == [str(key) for key in range(120)]
    assert reader.links("/runs/large", "/runs/large?") == ["/runs/large?changes=50#changes"]


def test_a_blocked_commit_shows_what_was_tried_and_why(reader):
    [blocked] = reader.links("/blocked?decision=blocked", "/decisions/")
    words = reader.read(blocked)
    assert "These rows were not saved." in words
    assert "The ticket must stay open." in words
    assert "status open solved" in words
    assert "UPDATE tickets SET status = ? WHERE id = ?" in words


def test_reliability_is_the_report_with_links_to_the_runs(reader):
    words = reader.read("/reliability?workflow=support")
    assert "1 task, 2 attempts pass@1 50%" in words
    assert "$1.00 per success" in words
    assert runs_at(reader, "/reliability?workflow=support") == ["good", "wrong"]


class Markup(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes


def test_the_agents_text_stays_text_on_every_page(reader):
    [run] = [link for link in reader.links("/runs", "/runs/") if "script" in link]
    [decision] = reader.links("/blocked?decision=held", "/decisions/")
    [approval] = reader.links("/approvals", "/approvals/")
    assert "Warning: " in reader.get(run).text
    for address in (
        "/",
        "/overview",
        "/runs",
        run,
        "/blocked",
        decision,
        "/approvals",
        approval,
        "/reliability",
    ):
        answer = reader.get(address)
        markup = Markup(answer.text)
        assert "alert(1)" in reader.read(address), address
        assert "\u202e" not in answer.text
        assert "script" not in markup.tags
        assert not [name for name, _ in markup.attributes if name.startswith(("on", "style"))]
        assert all(
            re.match("/(?!/)", to) for name, to in markup.attributes if name in ("href", "src")
        )
        assert answer.headers["content-security-policy"].startswith("default-src 'none';")
    assert "script" not in Markup(reader.get("/runs", params={"rule": NASTY}).text).tags


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("/runs/nobody", 404, "no run"),
        ("/runs/%00", 404, "no run"),
        ("/decisions/d?run=good", 404, "no decision"),
        ("/approvals/none", 404, "no approval"),
        ("/nowhere", 404, "no such page"),
        ("/?window=1y", 400, "must be one of"),
        ("/runs?since=soon", 400, "Cannot read the time"),
        ("/runs?before=-1", 400, "no place in the list"),
        ("/runs/large?changes=x", 400, "must be a number"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(reader, address, status, message):
    answer = reader.get(address)
    assert answer.status_code == status
    assert message in answer.text


def test_the_chain_page_notices_an_edit(app, reader):
    assert "Intact" in reader.read("/chain")
    as_superuser(app, "update statewatch.entries set body = body || ' ' where seq = 7")
    assert "Broken at entry 7" in reader.read("/chain")


def test_a_ledger_that_is_empty_grows_is_pruned_and_is_lost(make_module_app, start_console, visit):
    empty = make_module_app()
    reader = visit(start_console(empty))
    assert "No silent failure" in reader.read("/overview")
    for address in ("/runs", "/blocked", "/approvals", "/reliability", "/chain"):
        assert reader.get(address).status_code == 200
    store = Recorder(empty)
    store.start()
    for count in (1, 2):
        store.record(new_run(), [WRONG])
        for _ in range(2):
            assert f"Silent failures {count} of {count} run" in reader.read("/overview")
    store.stop()
    pruned = statewatch("audit", "prune", "--ledger", empty.ledger_url, "--before", "0s")
    assert pruned.returncode == 0, pruned.stderr
    assert "Silent failures 0 of 0 runs" in reader.read("/overview")
    empty.sql(f"revoke connect on database {empty.name} from public, statewatch_ledger")
    answer = reader.get("/overview")
    assert answer.status_code == 503
    assert "Cannot connect to the ledger" in answer.text


def test_a_run_shows_its_intents_and_is_found_by_its_metadata(reader):
    [address] = reader.links("/runs?" + urlencode({"metadata": f"chat={NASTY}"}), "/runs/")
    assert "Nothing should change (replaced)." in reader.read(address)
    [by_metadata] = reader.links(address, "/runs?metadata=")
    assert reader.links(by_metadata, "/runs/") == [address]
    assert reader.links("/runs?metadata=chat%3Dother", "/runs/") == []
    assert reader.get("/runs?metadata=chat").status_code == 400
