import itertools
from decimal import Decimal

import pytest

from statewatch.core.records import Catalog, Change, Column, Table
from tests.policy.harness import kinds

DESK = """
params: {order_id: integer}
ignore: ["*.updated_at", "notes.*"]
define:
  stuck: exists (select 1 from shipments s where s.order_id = :order_id and s.status = 'exception')
expect:
  - name: ticket-waits
    when: stuck
    table: tickets
    where: new.order_id = :order_id
    values: {status: hold}
  - name: refunded
    for_each: {table: orders, op: update, where: new.status = 'cancelled'}
    table: refunds
    op: insert
    where: new.order_id = each.id
    computed: {amount: each.total}
allow:
  - {table: orders, op: update, where: new.id = :order_id, columns: [status]}
"""
HOLD = "update tickets set status = 'hold' where id = 20"
SOLVE = "update tickets set status = 'solved' where id = 20"
CANCEL = "update orders set status = 'cancelled' where id = 1"


def refund(amount, order=1):
    return f"insert into refunds (order_id, amount) values ({order}, {amount})"


@pytest.mark.parametrize(
    ("statements", "due"),
    [
        ([HOLD], []),
        ([SOLVE, HOLD], []),
        ([], ["missing"]),
        ([SOLVE], ["wrong"]),
        ([HOLD, "update tickets set priority = 'high' where id = 20"], ["extra"]),
        ([SOLVE, "update tickets set priority = 'high' where id = 20"], ["extra", "wrong"]),
        ([HOLD, "update tickets set status = 'open' where id = 21"], ["extra"]),
        ([HOLD, "update tickets set updated_at = now()", "insert into notes values ('x')"], []),
        ([HOLD, CANCEL], ["missing"]),
        ([refund(100), HOLD, CANCEL], []),
        ([HOLD, CANCEL, refund(99)], ["wrong"]),
        ([HOLD, CANCEL, refund(100), refund(100)], ["extra"]),
        ([HOLD, refund(100)], ["extra"]),
        ([HOLD, refund(100), "delete from refunds"], []),
        (["delete from tickets where id = 20"], ["extra", "missing"]),
    ],
)
def test_a_run_is_judged_on_its_net_changes(desk, statements, due):
    assert kinds(desk.open(DESK, order_id=1).end(*statements)) == due


def test_a_finding_names_the_record_the_column_and_both_values(desk):
    (finding,) = desk.open(DESK, order_id=1).end(SOLVE).findings
    assert (finding.policy, finding.rule, finding.table) == ("p", "ticket-waits", "tickets")
    assert (finding.key, finding.column) == ({"id": 20}, "status")
    assert (finding.expected, finding.actual) == ("hold", "solved")
    assert finding.message == 'In tickets (id=20), status is "solved" but should be "hold".'


def test_a_computed_value_and_its_for_each_record_are_shown(desk):
    (wrong,) = desk.open(DESK, order_id=1).end(HOLD, CANCEL, refund(99)).findings
    assert (wrong.expected, wrong.actual) == (Decimal(100), Decimal(99))
    (missing,) = desk.open(DESK, order_id=1).end(HOLD, CANCEL).findings
    assert "refunds" in missing.message and "for orders (id=1)" in missing.message


def test_a_rule_that_is_switched_off_selects_nothing(desk):
    assert kinds(desk.open(DESK, order_id=2).end()) == []
    assert kinds(desk.open(DESK, order_id=2).end("update tickets set status = 'x' where id = 21"))


def test_an_unset_param_is_neither_a_pass_nor_a_false_extra(desk):
    judgement = desk.open(DESK).end(HOLD)
    assert not judgement.findings
    assert "order_id" in judgement.errors[0].message


@pytest.mark.parametrize(
    ("rule", "statements", "due"),
    [
        ("key: {id: 21}, values: {status: hold}", [], []),
        ("key: {id: 21}, values: {status: hold}, op: update", [], ["missing"]),
        ("key: {id: 20}, values: {status: hold}", [], ["missing"]),
        ("values: {status: hold}, count: 2", [HOLD], []),
        ("values: {status: hold}, count: 3", [HOLD], ["missing"]),
        ("values: {status: hold}", [HOLD], []),
        ("values: {priority: low}", [], []),
        ("key: {id: 20}, values: {tags: [b, a], meta: {l: [2, 1]}}", [], []),
        ("key: {id: 20}, values: {tags: [b, c]}", [], ["missing"]),
        ("where: old.id = 21, check: new.status = 'hold', computed: {order_id: 1 + 1}", [], []),
        ("where: new.id = 21, check: null is true", [], ["missing"]),
        ("key: {id: 21}, values: {status: hold}", ["delete from tickets where id = 21"], ["wrong"]),
    ],
)
def test_untouched_records_make_up_a_shortfall(desk, rule, statements, due):
    policy = f"unordered: [tickets.*]\nexpect: [{{table: tickets, {rule}}}]"
    assert kinds(desk.open(policy).end(*statements)) == due


def test_untouched_copies_in_a_keyless_table_are_counted_once(desk):
    policy = "expect: [{table: shipments, values: {status: exception}, count: %d}]"
    again = "insert into shipments values (1, 'exception')"
    assert kinds(desk.open(policy % 2).end(again)) == []
    assert kinds(desk.open(policy % 3).end(again)) == ["missing"]


@pytest.mark.parametrize(("copies", "due"), [(1, ["missing"]), (2, []), (3, []), (4, ["extra"])])
def test_count_has_a_range(desk, copies, due):
    attempt = desk.open("expect: [{table: notes, op: insert, count: {min: 2, max: 3}}]")
    assert kinds(attempt.end(*["insert into notes values ('same')"] * copies)) == due


def test_for_each_row_of_a_query(desk):
    policy = """
    expect:
      - for_each: {query: "select id, total from orders where total > 50 -- all of them"}
        when: each.id > 0
        table: refunds
        op: insert
        where: new.order_id = each.id
        computed: {amount: each.total}
      - {for_each: {query: select 2 as id}, table: tickets, where: new.order_id = each.id}
    """
    assert kinds(desk.open(policy).end(refund(100), refund(900, 2))) == []
    (finding,) = desk.open(policy).end(refund(100)).findings
    assert finding.kind == "missing" and '"id": 2' in finding.message


def test_each_is_the_latest_image_and_each_old_the_first(desk):
    policy = """
    expect:
      - for_each: {table: orders, op: [update, delete]}
        table: notes
        op: insert
        where: new.body = each_old.status || '>' || each.status
    allow: [{table: orders}]
    """
    writes = [
        "update orders set status = 'held' where id = 1",
        CANCEL,
        "delete from orders where id = 2",
        "insert into notes values ('open>cancelled'), ('open>open')",
    ]
    assert kinds(desk.open(policy).end(*writes)) == []
    assert kinds(desk.open(policy).end(*writes[:3])) == ["missing", "missing"]


def test_reordering_an_unordered_column_is_no_change(desk):
    shuffle = """update tickets set tags = '{b,a}', meta = '{"l": [2, 1]}' where id = 20"""
    policy = "unordered: [tickets.tags, tickets.meta]\nexpect: []"
    assert kinds(desk.open(policy).end(shuffle)) == []
    assert kinds(desk.open("expect: []").end(shuffle)) == ["extra"]
    doubled = "update tickets set tags = '{a,b,b}' where id = 20"
    assert kinds(desk.open(policy).end(doubled)) == ["extra"]


def test_rules_that_select_one_change_pool_their_columns(desk):
    policy = """
    expect: [{table: tickets, key: {id: 20}, values: {status: hold}}]
    allow: [{table: "tick*", op: update, columns: [priority]}]
    """
    both = "update tickets set status = 'hold', priority = 'high' where id = 20"
    assert kinds(desk.open(policy).end(both)) == []
    (finding,) = (
        desk.open(policy).end(both, "update tickets set order_id = 9 where id = 20").findings
    )
    assert (finding.kind, finding.column, finding.expected) == ("extra", "order_id", 1)


def test_policies_are_judged_alone(desk):
    attempt = desk.open("name: a\nallow: [{table: tickets}]", "name: b\nallow: [{table: notes}]")
    assert [finding.policy for finding in attempt.end(HOLD).findings] == ["b"]


def test_a_policy_without_expect_or_allow_leaves_the_world_open(desk):
    assert kinds(desk.open("require: []").end(HOLD)) == []
    assert kinds(desk.open("allow:").end(HOLD)) == ["extra"]


@pytest.mark.parametrize(
    ("amounts", "due"),
    [
        ([5, 10], []),
        ([5, 7], ["wrong"]),
        ([7, 8], ["wrong", "wrong"]),
        ([10], ["missing"]),
        ([5, 10, 5], ["extra"]),
    ],
)
def test_inserts_without_keys_are_matched_by_value_in_any_order(desk, amounts, due):
    effects = [{"table": "refunds", "op": "insert", "values": {"amount": n}} for n in (5, 10)]
    for rules, writes in itertools.product(
        itertools.permutations(effects), itertools.permutations(amounts)
    ):
        attempt = desk.open(request={"expect": list(rules)})
        assert kinds(attempt.end(*map(refund, writes))) == due


@pytest.mark.parametrize(("copies", "due"), [(1, ["missing"]), (2, []), (3, ["extra"])])
def test_a_request_may_list_an_insert_twice(desk, copies, due):
    request = {"expect": [{"table": "notes", "op": "insert", "values": {"body": "x"}}] * 2}
    assert (
        kinds(desk.open(request=request).end(*["insert into notes values ('x')"] * copies)) == due
    )


def test_a_selection_by_the_reply_waits_for_the_end(desk):
    attempt = desk.open("expect: [{table: notes, op: insert, where: new.body = :reply}]")
    assert kinds(attempt.commit("insert into notes values ('Done.')")) == []
    attempt.run.reply = "Done."
    assert kinds(attempt.end()) == []


def test_an_insert_goes_to_the_rule_that_no_other_can_satisfy(desk):
    values = [{"amount": 5}, {"amount": 5, "order_id": 2}, {"amount": 9}]
    request = {"expect": [{"table": "refunds", "op": "insert", "values": v} for v in values]}
    for writes in itertools.permutations([refund(5, 2), refund(5, 3), refund(9)]):
        assert kinds(desk.open(request=request).end(*writes)) == []


MAIL = "expect: [{tool: 'send_*', where: \"arguments->>'to' = 'ann'\", check: arguments ? 'body'}]"


@pytest.mark.parametrize(
    ("calls", "due"),
    [
        ([{"to": "ann", "body": "x"}], []),
        ([], ["missing"]),
        ([{"to": "ann", "body": "x", "is_error": True}], ["missing"]),
        ([{"to": "ann", "body": "x"}] * 2, ["extra"]),
        ([{"to": "ann"}], ["wrong"]),
        ([{"to": "bob", "body": "\0"}], ["missing"]),
    ],
)
def test_a_mail_is_sent_exactly_once(desk, calls, due):
    attempt = desk.open(MAIL)
    attempt.call("get_order")
    for arguments in calls:
        attempt.call("send_email", **arguments)
    assert kinds(attempt.end()) == due


@pytest.mark.parametrize(
    "source", ["{tool: cancel}", "{query: select * from run.calls where tool = 'cancel'}"]
)
def test_for_each_call(desk, source):
    rule = "tool: send_email, where: arguments->'id' = each.arguments->'id'"
    attempt = desk.open(f"expect: [{{for_each: {source}, {rule}}}]")
    for tool, order in [("cancel", 1), ("cancel", 2), ("send_email", 2)]:
        attempt.call(tool, id=order)
    assert kinds(attempt.end()) == ["missing"]
    attempt.call("send_email", id=1)
    assert kinds(attempt.end()) == []


def test_for_each_change_with_records_that_were_already_right(desk):
    policy = """
    expect:
      - for_each: {table: orders}
        table: tickets
        where: new.order_id = each.id
        values: {status: hold}
    allow: [{table: orders}]
    """
    (finding,) = desk.open(policy).end("update orders set status = 'late'").findings
    assert "for orders (id=1)" in finding.message


def test_allow_limits_only_the_tools_that_it_names(desk):
    attempt = desk.open("allow: [{tool: send_email, where: \"arguments->>'to' = 'ann'\"}]")
    attempt.call("get_order")
    attempt.call("send_email", to="ann")
    assert kinds(attempt.end()) == []
    attempt.call("send_email", to="bob")
    assert [(f.kind, f.tool) for f in attempt.end().findings] == [("extra", "send_email")]


def test_a_virtual_table_is_judged_like_any_other(desk, monkeypatch):
    columns = (Column("id", "text", "text"), Column("seats", "integer", "int4"))
    plans = Table("", "plans", columns, ("id",), virtual=True)
    monkeypatch.setattr(desk, "catalog", Catalog({"plans": plans}))
    policy = "expect: [{table: plans, where: new.seats > old.seats, values: {seats: 5}}]"
    attempt = desk.open(policy)
    assert kinds(attempt.end()) == ["missing"]
    attempt.observe([Change(plans, ("a", "1"), ("a", "10"))])
    (finding,) = attempt.end().findings
    assert (finding.kind, finding.actual, finding.irreversible) == ("wrong", 10, True)


@pytest.mark.parametrize("name", ["invoices", "billing.invoices", "billing.*", "inv*"])
def test_a_table_is_found_along_the_search_path(desk, name):
    attempt = desk.open(f"expect: [{{table: '{name}', values: {{state: paid}}}}]")
    (finding,) = attempt.end("update billing.invoices set state = 'paid', fee = 6").findings
    assert (finding.table, finding.column) == ("billing.invoices", "fee")


def test_quoted_names(desk):
    policy = """
    expect:
      - {table: 'public.Odd "Name" é', key: {The Key: k}, check: new."select" = 1}
    """
    assert kinds(desk.open(policy).end()) == ["missing"]
    insert = """insert into "Odd ""Name"" é" values ('k', 1)"""
    assert kinds(desk.open(policy).end(insert)) == []


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        ("allow: [{table: tikets}]", "did you mean `tickets`"),
        ("allow: [{table: tickets, columns: [statos]}]", "did you mean `status`"),
        ("expect: [{table: tickets, key: {idd: 1}}]", "did you mean `id`"),
        ("require: [{table: tickets, check: new.statos = 'x'}]", "did you mean `status`"),
        ("expect: [{for_each: {table: order}, table: notes}]", "did you mean `orders`"),
        ("expect: [{for_each: {table: orders}, table: notes, check: each.idd > 0}]", "`id`"),
    ],
)
def test_a_misspelt_name_is_never_a_pass(desk, rule, hint):
    (error,) = desk.open(rule).end().errors
    assert hint in error.message


def test_findings_are_capped_with_a_count_of_the_rest(desk):
    judgement = desk.open("expect: []").end("insert into calls select generate_series(1, 250)")
    assert [finding.key for finding in judgement.findings[:2]] == [{"id": 1}, {"id": 2}]
    assert len(judgement.findings) == 101
    assert judgement.findings[-1].message.startswith("150 more")
