"""Intents: what the customer wants, stated at any time of a run."""

import json

import pytest

import statewatch as package
from tests.runs.shop import decided, found, note, noted, refund, write
from tests.support.sidecar import eventually, statewatch

POLICIES = """
name: cancel
workflows: [cancel]
params: {order: integer}
expect:
  - {name: cancelled, table: orders, where: new.id = :order, values: {note: cancelled}}
  - {name: refunded, table: refunds, op: insert, where: new.order_id = :order}
---
name: goodwill
workflows: [goodwill]
mode: enforce
params: {amount: numeric}
expect: [{name: paid, table: refunds, op: insert, computed: {amount: ":amount"}}]
---
name: careful
workflows: [careful]
mode: enforce
params: {order: integer}
tools: ["*_lead"]
allow: [{table: orders, where: new.id = :order}, {table: refunds}]
require:
  - name: cancel-first
    table: refunds
    check: exists (select from orders o where o.id = new.order_id and o.note = 'cancelled')
approve: [{name: large, table: refunds, where: new.amount > 700}]
---
name: qualified
workflows: [qualified]
require:
  - {name: known, table: refunds, check: exists (select from public.orders where note is null)}
---
name: confirmed
workflows: [confirmed]
require:
  - {name: asked, table: refunds, check: exists (select from run.messages where text = 'Yes')}
---
name: whole
workflows: [whole]
mode: enforce
commit: per_run
params: {order: integer}
expect: [{name: done, table: orders, where: new.id = :order, values: {note: done}}]
---
name: secret
workflows: [secret]
params: {pin: text}
expect: [{name: set, table: orders, op: update, where: new.note = :pin}]
---
name: noting
workflows: [noting]
allow: [{table: orders, key: {id: 50}}]
---
name: fenced
workflows: [fenced]
mode: enforce
allow: [{table: orders, key: {id: 50}}]
"""
EXTRA = ("extra", "closed-world")


@pytest.fixture(scope="module")
def sidecar(app, serve_module, crm):
    return serve_module(
        app,
        POLICIES,
        workflows=["chat"],
        mcp={"crm": crm.settings},
        redact={"params": ["pin"]},
        env={"STATEWATCH_REDACT_KEY": "k" * 32},
    )


@pytest.fixture(autouse=True)
def _clean(app):
    app.sql("update orders set note = null; delete from refunds")


def want(workflow, **params):
    return {"workflow": workflow, "params": params}


def state(sidecar, run, *intents):
    answer = sidecar.http.patch(f"/v1/runs/{run}", json={"intents": intents})
    assert answer.status_code == 200, answer.text
    return answer.json()


def cancel(sidecar, run, order):
    assert (note(sidecar, run, order, "cancelled"), refund(sidecar, run, order, 5)) == (None, None)


def chat(sidecar, when, intents, work):
    run = sidecar.open("chat", intents=intents if when == "opening" else None)
    if when == "early":
        state(sidecar, run, *intents)
    work(run)
    return sidecar.finish(run, intents=intents if when == "finish" else None)


@pytest.mark.parametrize("when", ["opening", "early", "finish"])
@pytest.mark.parametrize(
    ("wanted", "done", "findings"),
    [
        ([1], [1], []),
        ([1], [], [("missing", "cancelled"), ("missing", "refunded")]),
        ([1, 2], [2, 1], []),
        ([1, 2], [1], [("missing", "cancelled"), ("missing", "refunded")]),
        ([1, 2], [1, 2, 3], [EXTRA, EXTRA]),
        ([1, 2], [1, 2, 2], [("extra", "refunded")]),
        ([1, 1], [1], []),
        ([], [], []),
        ([], [1], [EXTRA, EXTRA]),
    ],
)
def test_each_must_be_met_and_nothing_else_may_change(sidecar, when, wanted, done, findings):
    intents = [want("cancel", order=order) for order in wanted]
    run = chat(sidecar, when, intents, lambda run: [cancel(sidecar, run, n) for n in done])
    assert (found(run), run["errors"], run["intents"]) == (findings, [], intents)
    assert (run["verdict"], run["silent"]) == (("fail", True) if findings else ("pass", False))


def test_a_new_list_replaces_the_old_and_check_follows(sidecar):
    run = sidecar.open("chat", params={"order": 2})
    assert sidecar.post(f"/v1/runs/{run}/check")["verdict"] == "unchecked"
    state(sidecar, run, want("cancel", order=1))
    cancel(sidecar, run, 2)
    owed = sidecar.post(f"/v1/runs/{run}/check")["findings"][0]
    assert "for the intent cancel (order=1)" in owed["message"]
    state(sidecar, run, want("cancel"))  # it takes the run's param
    assert sidecar.finish(run)["verdict"] == "pass"


@pytest.mark.parametrize("when", ["early", "finish"])
@pytest.mark.parametrize(
    ("paid", "findings"),
    [([20, 10], []), ([10], [("missing", "paid")]), ([10, 10], [("wrong", "paid")])],
)
def test_an_insert_counts_for_one_intent(sidecar, when, paid, findings):
    def work(run):
        assert not any(refund(sidecar, run, 1, amount) for amount in paid)

    run = chat(sidecar, when, [want("goodwill", amount=10), want("goodwill", amount=20)], work)
    assert found(run) == findings


def test_an_insert_past_the_counts_of_all_is_refused_also_after_earlier_commits(sidecar):
    run = sidecar.open("chat")
    refund(sidecar, run, 1, 10)
    state(sidecar, run, want("goodwill", amount=10), want("goodwill", amount=20))
    assert refund(sidecar, run, 1, 20) is None
    assert "at most 1" in refund(sidecar, run, 1, 20)
    assert sidecar.finish(run)["verdict"] == "pass"


def test_two_intents_may_change_the_columns_of_one_record(sidecar):
    refund(sidecar, None, 1, 5)
    order, amount = (
        {"expect": [{"table": "refunds", "op": "update", "values": values}]}
        for values in ({"order_id": 2}, {"amount": 6})
    )
    run = sidecar.open("chat", intents=[order])
    write(sidecar, run, "update refunds set order_id = 2, amount = 6")
    assert [f["column"] for f in sidecar.post(f"/v1/runs/{run}/check")["findings"]] == ["amount"]
    assert sidecar.finish(run, intents=[order, amount])["verdict"] == "pass"


def test_the_runs_own_policy_accounts_for_changes_too(sidecar):
    run = sidecar.open("noting")
    note(sidecar, run, 50, "called")
    cancel(sidecar, run, 1)
    assert sidecar.finish(run, intents=[want("cancel", order=1)])["verdict"] == "pass"


@pytest.mark.parametrize(
    "opening",
    [{"workflow": "fenced"}, {"workflow": "chat", "intents": [want("careful", order=50)]}],
)
def test_what_was_enforced_at_opening_stays(sidecar, opening):
    run = sidecar.open(**opening)
    state(sidecar, run, {"expect": [{"table": "orders", "key": {"id": 1}}]})
    assert "neither expected nor allowed" in note(sidecar, run, 1, "cancelled")


def test_an_intent_of_the_opening_may_get_its_params_late_but_not_others(sidecar):
    run = sidecar.open("chat", intents=[want("careful")])
    state(sidecar, run, want("careful", order=1))
    assert note(sidecar, run, 1, "cancelled") is None
    state(sidecar, run, want("careful", order=2))
    assert "neither expected nor allowed" in note(sidecar, run, 2, "cancelled")


def test_a_late_write_meets_the_guards_of_the_runs_intents(sidecar):
    run = sidecar.open("chat")
    sidecar.finish(run, intents=[want("careful", order=1)])
    assert "has ended" in note(sidecar, run, 1, "late")


def test_a_late_intent_enforces_and_its_guards_outlive_it(sidecar):
    run = sidecar.open("chat")
    state(sidecar, run, want("careful", order=1), want("careful", order=2))
    assert note(sidecar, run, 2, "cancelled") is None
    assert "neither expected nor allowed" in note(sidecar, run, 3, "cancelled")
    state(sidecar, run, want("cancel", order=3))
    assert "cancel-first" in refund(sidecar, run, 3, 5)
    assert note(sidecar, run, 3, "cancelled") is None
    assert "held for approval" in refund(sidecar, run, 3, 800)
    assert "not among the tools" in sidecar.post(f"/v1/runs/{run}/calls", tool="wipe")["refusal"]
    assert len(sidecar.finish(run)["decisions"][-2]["approvals"]) == 1


@pytest.mark.parametrize(
    ("steps", "verdict", "findings"),
    [
        (["cancelled", 5], "pass", []),
        (["cancelled", 5, "reopened"], "pass", []),
        ([5, "cancelled"], "fail", [("wrong", "cancel-first")]),
        (["cancelled", 800], "error", []),
    ],
)
def test_earlier_commits_are_judged_as_the_tables_were(sidecar, steps, verdict, findings):
    def work(run):
        for step in steps:
            (note if isinstance(step, str) else refund)(sidecar, run, 1, step)

    run = chat(sidecar, "finish", [want("careful", order=1)], work)
    assert (run["verdict"], found(run)) == (verdict, findings), run["errors"]


def test_a_rule_whose_tables_cannot_be_put_back_is_no_pass(sidecar):
    run = sidecar.open("chat")
    refund(sidecar, run, 1, 5)
    state(sidecar, run, want("qualified"))
    assert sidecar.post(f"/v1/runs/{run}/check")["verdict"] == "pass"
    note(sidecar, run, 1, "later")
    assert sidecar.finish(run)["verdict"] == "error"


@pytest.mark.parametrize(("first", "verdict"), [("Yes", "pass"), ("Hello", "fail")])
def test_an_earlier_commit_is_judged_by_what_had_been_said(sidecar, first, verdict):
    run = sidecar.open("chat")
    sidecar.post(f"/v1/runs/{run}/messages", messages=[{"role": "user", "content": first}])
    refund(sidecar, run, 1, 5)
    later = [{"role": "user", "content": "Yes"}]
    assert sidecar.finish(run, intents=[want("confirmed")], messages=later)["verdict"] == verdict


def test_earlier_calls_are_judged_too(sidecar):
    run = sidecar.open("chat")
    call = sidecar.post(f"/v1/runs/{run}/calls", tool="wipe")
    sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
    assert found(sidecar.finish(run, intents=[want("careful", order=1)])) == [("extra", "tools")]


def test_per_run_holds_from_the_opening_and_else_enforces_at_each_commit(sidecar):
    held = sidecar.open("chat", intents=[want("whole", order=1)])
    note(sidecar, held, 1, "half")
    run = sidecar.finish(held, intents=[{"expect": [{"table": "orders", "key": {"id": 1}}]}])
    assert (run["committed"], noted(sidecar, 1)) == (False, None)
    late = sidecar.open("chat")
    state(sidecar, late, want("whole", order=1))
    note(sidecar, late, 2, "done"), note(sidecar, late, 1, "done")
    run = sidecar.finish(late)
    assert (decided(run), run["verdict"]) == (["blocked", "allowed"], "pass")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"intents": [want("cancle")]}, "did you mean `cancel`"),
        ({"intents": ["cancel"]}, "`intents.0`: write an object"),
        ({"intents": [{"workflow": "cancel", "expect": []}]}, "either"),
        ({"intents": [{"expect": [], "mode": "enforce"}]}, "not with `mode`"),
        ({"intents": [{"expect": [{"op": "insert"}]}]}, "table"),
        ({"intents": [want("cancel", order=[1])]}, "one value"),
        ({"intents": [], "metadata": {"a b": "c"}}, "a key has"),
        ({"intents": [], "metadata": {"a": {}}}, "must be a text"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(sidecar, body, words):
    run = sidecar.open("chat", intents=[want("cancel", order=1)])
    for answer in (
        sidecar.http.patch(f"/v1/runs/{run}", json=body),
        sidecar.http.post("/v1/runs", json={"workflow": "chat", **body}),
    ):
        assert answer.status_code == 400
        assert words in answer.json()["error"]["message"]
    assert sidecar.finish(run)["intents"] == [want("cancel", order=1)]


def test_mcp_states_them_in_meta(sidecar):
    meta = {"statewatch/run": "by-mcp", "statewatch/workflow": "chat"}
    meta |= {"statewatch/intents": [want("cancel", order=1)], "statewatch/metadata": {"c": "7"}}
    params = {"name": "get_lead", "arguments": {"id": 1}, "_meta": meta}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    assert "result" in sidecar.http.post("/mcp/crm", json=message).json()
    run = sidecar.finish("by-mcp")
    assert (run["verdict"], run["metadata"]) == ("fail", {"c": "7"})
    del meta["statewatch/run"]
    assert "give statewatch/run" in sidecar.http.post("/mcp/crm", json=message).text


def test_the_client_the_ledger_and_the_metrics(sidecar):
    silent = {"name": "statewatch_silent_effects_total", "workflow": "chat", "kind": "missing"}
    before = sidecar.metric(**silent)
    metadata = {"data": 'é "1"', "gone": "x"}
    with (
        package.Client(sidecar.url) as client,
        client.run("chat", metadata=metadata, intents=[]) as run,
    ):
        run.set_metadata({"gone": None, "pin": "4711-secret"})
        run.set_intents([want("cancel", order=1)])
        run.finish(intents=[want("secret", pin="4711-secret")])
    assert sidecar.metric(**silent) == before + 1
    ledger = ("--ledger", sidecar.app.ledger_url)
    listed = statewatch("runs", "list", "--metadata", 'data=é "1"', "--json", *ledger)
    [stored] = json.loads(listed.stdout)
    for key in ("id", "intents", "metadata", "policies", "policy_digest", "findings"):
        assert stored[key] == run.result[key]
    assert list(stored["metadata"]) == ["data", "pin"]
    assert not sidecar.app.sql("select seq from statewatch.entries where body ~ '4711-secret'")
    shown = statewatch("runs", "show", run.id, *ledger).stdout
    assert 'cancel {"order":1} (replaced)' in shown


def test_backtest_replays_them(sidecar, tmp_path):
    run = chat(sidecar, "finish", [want("cancel", order=1)], lambda run: cancel(sidecar, run, 1))
    candidate = tmp_path / "cancel.yaml"
    candidate.write_text(POLICIES.split("---")[0].replace("note: cancelled", "note: void"))
    urls = ("--ledger", sidecar.app.ledger_url, "--database", sidecar.app.owner_url)
    done = statewatch("policy", "backtest", candidate, *urls, "--limit", "1", "--json")
    [replayed] = json.loads(done.stdout)["runs"]
    assert (replayed["id"], found(replayed)) == (run["id"], [("wrong", "cancelled")])


def test_a_run_that_is_taken_over_keeps_them(app, sidecar, serve):
    dying = serve(app, POLICIES, workflows=["chat"], limits={"lease_seconds": 1})
    run = dying.open("chat")
    refund(dying, run, 1, 5)
    state(dying, run, want("careful", order=1))
    state(dying, run, want("cancel", order=1), want("cancel", order=2))
    note(dying, run, 1, "cancelled")
    dying.process.kill()
    serve(app, limits={"lease_seconds": 1})
    eventually(lambda: sidecar.get(run).get("ending"))
    owed = [("missing", "cancelled"), ("missing", "refunded")]
    assert sorted(found(sidecar.get(run))) == [*owed, ("wrong", "cancel-first")]
