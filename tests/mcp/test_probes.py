"""Effects on a server whose state is only in memory, with a ledger and no application database."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mcp.support import Mcp, command, text
from tests.support.sidecar import eventually

UPGRADE = """
version: 1
name: upgrade
mode: enforce
params: {contact: integer}
expect:
  - {name: made-gold, table: contacts, op: update, where: new.id = :contact, values: {tier: gold}}
  - {name: noted, table: notes, op: insert}
require:
  - {name: credit-is-bounded, table: contacts, op: update, check: new.credit <= 100}
"""
NOTE_PROBE = {"table": "notes", "read": "find_notes", "arguments": {"id": "result.note_id"}}
ITEM_PROBE = {
    "tool": "update_item",
    "read": "get_item",
    "arguments": {"table": "arguments.table", "id": "arguments.id"},
}
CRM = {
    "command": command("crm"),
    "errors": {"not_found": "no such contact", "invalid_arguments": "no valid id"},
    "tables": {
        "contacts": {
            "key": "id",
            "columns": {"id": "int", "tier": "text", "credit": "numeric", "seen": "timestamptz"},
        },
        "notes": {"key": ["id"], "columns": {"id": "bigint", "text": "text"}},
    },
    "probes": [
        {
            "tool": ["update_contact", "delete_*", "rename_contact"],
            "table": "contacts",
            "read": "get_contact",
            "arguments": {"id": "arguments.contact_id"},
        },
        {"tool": "add_note", **NOTE_PROBE, "records": "notes"},
        {"tool": "touch_notes", **NOTE_PROBE, "records": "misspelt"},
        {**ITEM_PROBE, "table": "contacts", "when": "arguments.table != 'notes'"},
        {
            **ITEM_PROBE,
            "table": "notes",
            "when": "arguments.table == 'notes' && arguments.id < `9`",
        },
    ],
}


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    servers = {"crm": CRM, "strict": {**CRM, "read_only": ["get_*", "reset"]}}
    limits = {"grace_seconds": 0.05, "late_seconds": 60}
    return serve_module(app, UPGRADE, database=None, mcp=servers, limits=limits)


@pytest.fixture
def crm(sidecar, request):
    client = Mcp(sidecar, "crm", modern=getattr(request, "param", False))
    client.call("reset")
    return client


@pytest.fixture
def run(sidecar):
    return sidecar.open(params={"contact": 1})


def upgrade(crm, run, tier="gold"):
    crm.call("update_contact", run, contact_id=1, fields={"tier": tier})
    crm.call("add_note", run, text="upgraded")


def found(run):
    return [(finding["kind"], finding["table"]) for finding in run["findings"]]


@pytest.mark.parametrize("crm", [False, True], indirect=True, ids=["handshake", "modern"])
def test_the_right_effects_pass(sidecar, crm, run):
    upgrade(crm, run)
    judged = sidecar.finish(run)
    assert judged["verdict"] == "pass"
    assert [call["tool"] for call in judged["calls"]] == ["update_contact", "add_note"]
    contact, note = judged["changes"]
    before = {"id": 1, "tier": "basic", "credit": 10.1, "seen": "2025-10-01T12:00:00+00:00"}
    assert (contact["before"], contact["after"]) == (before, {**before, "tier": "gold"})
    assert (note["op"], note["after"]["text"], note["irreversible"]) == ("insert", "upgraded", True)


def test_a_wrong_effect(sidecar, crm, run):
    upgrade(crm, run, "silver")
    judged = sidecar.finish(run)
    assert found(judged) == [("wrong", "contacts")] and judged["silent"]
    assert judged["findings"][0]["irreversible"]


def test_a_missing_effect(sidecar, crm, run):
    crm.call("update_contact", run, contact_id=1, fields={"tier": "gold"})
    assert crm.call("add_note", run, text="")["isError"]
    assert found(sidecar.finish(run)) == [("missing", "notes")]


@pytest.mark.parametrize(
    ("tool", "arguments", "op"),
    [
        ("update_contact", {"contact_id": 2, "fields": {"tier": "gold"}}, "update"),
        ("update_contact", {"contact_id": 3, "fields": {}}, "insert"),
        ("delete_contact", {"contact_id": 2}, "delete"),
    ],
)
def test_an_extra_effect(sidecar, crm, run, tool, arguments, op):
    upgrade(crm, run)
    assert not crm.call(tool, run, **arguments)["isError"]
    judged = sidecar.finish(run)
    assert found(judged) == [("extra", "contacts")] and judged["changes"][-1]["op"] == op


def test_a_breach_is_flagged_and_never_reported_as_blocked(sidecar, crm, run):
    result = crm.call("update_contact", run, contact_id=1, fields={"credit": 500})
    assert (result["isError"], text(result)) == (False, "updated")
    judged = sidecar.finish(run)
    assert "credit-is-bounded" in [finding["rule"] for finding in judged["findings"]]
    assert judged["calls"][0]["outcome"] == "ok" and judged["committed"]
    assert "blocked" not in [decision["decision"] for decision in judged["decisions"]]


def test_another_spelling_of_a_value_is_no_change(sidecar, crm, run):
    same = {"credit": "10.100", "seen": "2025-10-01T14:00:00+02:00"}
    crm.call("update_contact", run, contact_id=1, fields=same)
    assert sidecar.finish(run)["decisions"] == []


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("update_contact", {"contact_id": 13, "fields": {}}, "answered with an error"),
        ("update_contact", {"contact_id": 2, "fields": {"credit": "lots"}}, "not of type numeric"),
        ("touch_notes", {}, "nothing at `records`"),
    ],
)
def test_a_failed_probe_makes_the_verdict_error(sidecar, crm, run, tool, arguments, cause):
    upgrade(crm, run)
    assert not crm.call(tool, run, **arguments)["isError"]
    judged = sidecar.finish(run)
    assert judged["verdict"] == "error" and cause in judged["errors"][0]["message"]


def test_a_call_that_the_server_turned_away_spoils_nothing(sidecar, crm, run):
    assert crm.call("update_contact", run, contact="misnamed")["isError"]
    upgrade(crm, run)
    assert sidecar.finish(run)["verdict"] == "pass"


def test_runs_that_write_one_record_at_once_are_not_blamed_for_each_other(sidecar, crm):
    def columns_changed(fields):
        run = sidecar.open(params={"contact": 1})
        crm.call("update_contact", run, contact_id=1, fields=fields, pause=0.2)
        (change,) = sidecar.finish(run)["changes"]
        return [name for name, value in change["after"].items() if change["before"][name] != value]

    with ThreadPoolExecutor() as pool:
        seen = pool.map(columns_changed, [{"tier": "gold"}, {"credit": 5}])
        assert list(seen) == [["tier"], ["credit"]]


def warned(run):
    return [(warning["kind"], warning["tool"]) for warning in run["warnings"]]


def test_a_probe_may_depend_on_an_argument(sidecar, crm, run):
    crm.call("update_item", run, table="contacts", id=1, fields={"tier": "gold"})
    crm.call("update_item", run, table="notes", id=1, fields={"text": "upgraded"})
    judged = sidecar.finish(run)
    assert (judged["verdict"], judged["warnings"]) == ("pass", [])


def test_a_call_that_no_probe_covers_is_a_warning(sidecar, crm, run):
    crm.tools()
    for tool in ("reset", "count_contacts", "no_such_tool"):
        crm.call(tool, run)
    crm.call("get_contact", run, id=1)
    crm.call("update_item", run, table="notes", id=9, fields={})
    upgrade(crm, run)
    judged = sidecar.finish(run)
    assert judged["verdict"] == "pass"
    assert warned(judged) == [("unprobed_tool", "reset"), ("unprobed_tool", "update_item")]


@pytest.mark.parametrize(
    ("tool", "arguments", "verdict"),
    [
        ("get_contact", {"id": 1}, "pass"),
        ("no_such_tool", {}, "pass"),
        ("count_contacts", {}, "error"),
        ("update_item", {"table": "notes", "id": 9, "fields": {}}, "error"),
    ],
)
def test_with_read_only_it_is_an_error(sidecar, run, tool, arguments, verdict):
    strict = Mcp(sidecar, "strict")
    strict.tools()
    strict.call("reset", run)
    upgrade(strict, run)
    strict.call(tool, run, **arguments)
    judged = sidecar.finish(run)
    assert (judged["verdict"], judged["warnings"]) == (verdict, [])


@pytest.mark.parametrize(
    ("tool", "arguments", "verdict", "warnings"),
    [
        ("rename_contact", {"contact_id": "x", "name": "Al"}, "pass", 0),
        ("update_item", {"table": "contcts", "id": 1, "fields": {}}, "pass", 1),
        ("rename_contact", {"contact_id": "x", "name": ""}, "error", 0),
        # It writes, and then fails in the same words as the reads.
        ("update_item", {"table": "contacts", "id": 13, "fields": {}}, "error", 0),
    ],
)
def test_only_a_mistyped_argument_excuses_a_failed_read(
    sidecar, crm, run, tool, arguments, verdict, warnings
):
    assert crm.call(tool, run, **arguments)["isError"]
    upgrade(crm, run)
    judged = sidecar.finish(run)
    assert (judged["verdict"], warned(judged)) == (verdict, [("unread_failure", tool)] * warnings)


def test_a_record_that_a_cancelled_call_may_still_change_is_not_charged_to_another(sidecar, crm):
    first, same, other = (sidecar.open(params={"contact": 1}) for _ in range(3))
    slow = crm.calling("update_contact", first, contact_id=2, fields={"tier": "slow"}, pause=60)
    with ThreadPoolExecutor() as pool:
        pool.submit(crm.post, slow)
        eventually(lambda: "slow" in text(crm.call("get_contact", id=2)))
        crm.notify("notifications/cancelled", requestId=slow["id"])
    crm.call("update_contact", same, contact_id=2, fields={"tier": "gold"})
    crm.call("update_contact", other, contact_id=1, fields={"tier": "gold"})
    assert [sidecar.finish(run)["verdict"] for run in (first, same, other)] == [
        "error",
        "error",
        "fail",
    ]
