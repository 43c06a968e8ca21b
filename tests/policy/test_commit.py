"""What is judged at each commit and call."""

import pytest

from statewatch.core.errors import BadInput, QueryFailed
from statewatch.core.records import Change, Column, Table
from tests.policy.harness import kinds

SOLVE = "update tickets set status = 'solved' where id = %d"
STUCK = """
define:
  stuck(o): exists (select 1 from shipments s where s.order_id = o and s.status = 'exception')
require:
  - name: stays-open
    table: tickets
    where: new.status = 'solved'
    check: not stuck(new.order_id)
    message: The parcel is stuck.
"""


def refund(amount, order=1):
    return f"insert into refunds (order_id, amount) values ({order}, {amount})"


def holds(desk, check, statement=SOLVE % 20, head="", **params):
    policy = f"{head}\nrequire:\n- table: tickets\n  check: |\n    {check}"
    return not kinds(desk.open(policy, **params).commit(statement))


def test_a_breach_is_wrong_and_leads_with_the_message(desk):
    (finding,) = desk.open(STUCK).commit(SOLVE % 20).findings
    assert (finding.kind, finding.rule, finding.key) == ("wrong", "stays-open", {"id": 20})
    assert finding.message.startswith("The parcel is stuck. The update of tickets (id=20)")


def test_a_good_commit_is_one_batch_that_returns_no_row(desk):
    closed = "name: q\nallow: [{table: tickets, where: new.id > 0}]"
    attempt = desk.open(STUCK, closed)
    assert kinds(attempt.commit(SOLVE % 21)) == []
    assert [len(batch) for batch in attempt.reader.batches] == [2]
    assert attempt.reader.rows == []


def test_rules_that_need_no_sql_send_none(desk):
    policy = """
    require: [{table: tickets, op: delete, check: false}, {table: orders, check: new.total > 0}]
    allow: [{table: tickets, key: {id: 20}}]
    """
    attempt = desk.open(policy)
    assert kinds(attempt.commit(SOLVE % 20)) == []
    assert kinds(attempt.commit("delete from tickets where id = 21")) == ["extra", "wrong"]
    assert attempt.reader.batches == []


@pytest.mark.parametrize(
    ("check", "due"),
    [
        ("old.status = 'open' and new.status = 'solved'", True),
        ("new.id + 1 = 21 and 'a' = any(new.tags) and new.meta->'l' @> '1'", True),
        ("new.updated_at > now()", False),  # NULL
        ("new.tags[1:new.id] = '{a,b}' and NEW.Status::text <> ':not_a_param'", True),
        ("to_jsonb(new) - 'status' = to_jsonb(old) - 'status' and new is distinct from old", True),
        ("(select status from tickets where id = new.id) = 'solved'", True),
        ("select count(*) = 2 from orders; ", True),
        ("$x$ ; :a ' $x$ <> E'\\'' /* ) /* :b */ */ -- )", True),
        ("new.meta->>'' is null", True),
        (":now between now() - interval '1 hour' and now() + interval '1 hour'", True),
    ],
)
def test_expressions_are_postgresql(desk, check, due):
    assert holds(desk, check) is due


def test_the_missing_image_is_null_even_for_a_not_null_domain(desk):
    policy = "require: [{table: invoices, check: to_jsonb(old) is null and old.fee is null}]"
    assert (
        kinds(desk.open(policy).commit("insert into billing.invoices values (2, 'due', 1)")) == []
    )


def test_old_is_the_record_before_this_transaction(desk):
    policy = "require: [{table: tickets, where: new.status = 'solved', check: old.status = 'hold'}]"
    attempt = desk.open(policy)
    attempt.commit("update tickets set status = 'hold' where id = 20")
    assert kinds(attempt.commit(SOLVE % 20)) == []


def test_a_check_is_not_evaluated_on_what_the_rule_does_not_select(desk):
    policy = (
        "require: [{table: refunds, where: abs(abs(new.amount)) <> 0, check: 1 / new.amount > 0}]"
    )
    assert kinds(desk.open(policy).commit(refund(0))) == []


def test_params_are_bound_and_typed(desk):
    head = "params: {who: text, ids: 'int[]', doc: jsonb, now: timestamp}"
    check = ":who like '%drop%' and new.id = any(:ids) and :doc->>'a' = '1' and :now < '2001-01-02'"
    who = "'); drop table tickets; --"
    assert holds(desk, check, head=head, who=who, ids=[20], doc={"a": 1}, now="2001-01-01 10:00")


def test_a_list_for_a_scalar_param_is_refused_early(desk):
    judge = desk.open("params: {id: int, ids: 'int[]'}").judge
    judge.check_params({"id": 1, "ids": [1], "undeclared": [1]})
    with pytest.raises(BadInput, match="id must be one value"):
        judge.check_params({"id": [1]})


@pytest.mark.parametrize(
    ("defines", "check"),
    [
        ("{a: 1 + 1, b: a * 2}", "b = 4 and b() = 4"),
        ("{twice(x): x * 2}", "twice(1 + twice(1)) = 6"),
        ("{x: '100', 'plus(x, y)': 'x + :y'}", "plus(1, x) = 101"),
        ("{inner_(x): x + 1, outer_(x): inner_(x * 10) + x}", "outer_(2) = 23"),
        ("{solved(t): t.status = 'solved'}", "solved(new) and not solved(old)"),
        (
            "{each_tag(tags): select unnest(tags) t}",
            "(select count(t) from each_tag(new.tags)) = 2",
        ),
        ("{items(j): jsonb_array_elements(j)}", "exists (select from items(new.meta->'l') i)"),
        (
            "{of(orders): select o.total from orders o where o.id = orders}",
            "(select sum(x.total) from tickets t, of(t.order_id) x) = 1000",
        ),
        (
            "{total(id): (select o.total from orders o where o.id = id)}",
            "(select sum(total(o.id)) from orders o) = 1000",
        ),
        ("{year(d): extract(year from d)}", "year(date '2020-01-01') = 2020"),
        ("{ids: select id from orders}", "new.order_id in (ids) and exists (ids)"),
        ("{status: '1'}", "new.status = 'solved' and (select 2 as status) = status + 1"),
    ],
)
def test_defines(desk, defines, check):
    assert holds(desk, check, head=f"define: {defines}")
    assert not holds(desk, f"not ({check})", head=f"define: {defines}")


def test_require_takes_values_and_sees_ignored_columns(desk):
    policy = """
    ignore: [refunds.*]
    require:
      - table: refunds
        where: new.order_id = 1
        values: {amount: 5}
        computed: {order_id: (select min(id) from orders)}
    """
    attempt = desk.open(policy)
    assert kinds(attempt.commit(f"{refund(5)}; {refund(6, order=2)}")) == []
    assert [(f.column, f.actual) for f in attempt.commit(refund(6)).findings] == [("amount", 6)]


def test_run_calls_has_the_current_call_and_failed_ones(desk):
    policy = """
    require:
      - tool: "issue_*"
        where: (arguments->>'amount')::numeric > 10
        check: >
          exists (select from run.calls where calls.tool = 'get_order' and not is_error)
          and (select max(run.calls.seq) from run.calls) = seq and not exists (select from calls)
    """
    attempt = desk.open(policy)
    assert kinds(attempt.call("issue_refund", amount=5)) == []
    attempt.call("get_order", is_error=True)
    (finding,) = attempt.call("issue_refund", amount=50).findings
    assert (finding.kind, finding.tool) == ("wrong", "issue_refund")
    attempt.call("get_order")
    assert kinds(attempt.call("issue_refund", amount=50)) == []


def test_run_changes_has_kept_transactions_and_the_current_one(desk):
    policy = """
    require:
      - check: >
          (select sum((c.after->>'amount')::numeric) from run.changes c join run.calls k
           on k.seq = c.call where table_name = 'refunds' and op = 'insert' and key ? 'id'
           and before is null) <= 100
    """
    attempt = desk.open(policy)
    attempt.call("refund")
    assert attempt.judge.orders_commits
    assert kinds(attempt.commit(refund(60))) == []
    assert kinds(attempt.commit(refund(50), keep=False)) == ["wrong"]
    assert kinds(attempt.commit(refund(40))) == []


def test_arguments_are_those_of_the_call_that_wrote_the_record(desk):
    policy = """
    require:
      - {table: refunds, check: new.amount = (arguments->>'amount')::numeric}
      - table: refunds
        at: end
        check: tool = 'refund' and arguments->'amount' = to_jsonb(new.amount)
    """
    attempt = desk.open(policy)
    for amount in (5, 6):
        attempt.call("refund", amount=amount)
        assert kinds(attempt.commit(refund(amount))) == []
    assert kinds(attempt.end()) == []
    assert kinds(attempt.commit(refund(7))) == ["wrong"]


def test_at_end_sees_net_changes_and_the_reply(desk):
    policy = """
    require:
      - {name: net, table: tickets, at: end, check: new.status <> 'solved'}
      - {name: told, at: end, check: ":reply ilike '%hold%'"}
    """
    attempt = desk.open(policy)
    assert kinds(attempt.commit(SOLVE % 20)) == []
    assert [finding.rule for finding in attempt.end().findings] == ["net", "told"]
    attempt.run.reply = "It is on hold."
    assert kinds(attempt.end("update tickets set status = 'hold' where id = 20")) == []


def test_require_for_each(desk):
    policy = """
    require:
      - for_each: {table: orders, where: new.status = 'cancelled'}
        check: exists (select from refunds r where r.order_id = each.id)
    """
    cancel = "update orders set status = 'cancelled' where id = 1"
    assert kinds(desk.open(policy).commit(f"{cancel}; {refund(1)}")) == []
    (finding,) = desk.open(policy).commit(cancel).findings
    assert (finding.table, finding.key) == ("orders", {"id": 1})


def test_the_tools_list(desk):
    attempt = desk.open("tools: ['get_*', update_ticket]")
    assert kinds(attempt.call("get_order")) == []
    assert [(f.rule, f.tool) for f in attempt.call("drop_all").findings] == [("tools", "drop_all")]
    assert kinds(desk.open("tools: []").call("get_order")) == ["extra"]


def test_at_a_commit_only_stray_records_are_extra(desk):
    attempt = desk.open("expect: [{table: tickets, where: new.id = 20, values: {status: hold}}]")
    assert (
        kinds(attempt.commit("update tickets set status = 'x', priority = 'y' where id = 20")) == []
    )
    assert kinds(attempt.commit(SOLVE % 21)) == ["extra"]
    assert kinds(attempt.commit("update tickets set status = 'hold' where id = 21")) == []


def test_a_rule_that_may_yet_apply_selects_all_of_its_table_and_op(desk):
    attempt = desk.open("allow: [{when: false, table: refunds, op: insert, where: false}]")
    assert kinds(attempt.commit(refund(1))) == []
    assert kinds(attempt.commit(SOLVE % 20)) == ["extra"]
    assert kinds(attempt.end()) == ["extra", "extra"]


def test_an_enforcing_per_run_policy_accepts_any_path(desk):
    assert kinds(desk.open("mode: enforce\ncommit: per_run\nexpect: []").commit(refund(1))) == []


@pytest.mark.parametrize("where", ["", ", where: new.order_id = 1"])
def test_an_insert_past_count_is_extra_at_once(desk, where):
    attempt = desk.open(f"expect: [{{table: refunds, op: insert, count: 2{where}}}]")
    assert attempt.judge.orders_commits
    assert kinds(attempt.commit(refund(1))) == kinds(attempt.commit(refund(2))) == []
    assert kinds(attempt.commit(refund(3), keep=False)) == ["extra"]
    assert kinds(attempt.commit("update refunds set amount = amount + 10")) == []
    assert kinds(attempt.commit(f"delete from refunds where amount = 11; {refund(4)}")) == []
    assert kinds(attempt.commit(refund(5))) == ["extra"]


def test_inserts_that_a_counted_rule_does_not_select_do_not_count(desk):
    policy = """
    expect: [{table: refunds, op: insert, where: new.order_id = 1}]
    allow: [{table: refunds}]
    """
    attempt = desk.open(policy)
    for statement in (refund(1, order=2), refund(1, order=2), refund(1), refund(1, order=2)):
        assert kinds(attempt.commit(statement)) == []
    assert kinds(attempt.commit(refund(1))) == ["extra"]


def test_inserts_that_are_told_apart_by_value_share_one_limit(desk):
    effects = [{"table": "refunds", "op": "insert", "values": {"amount": n}} for n in (5, 10)]
    attempt = desk.open(request={"expect": effects})
    assert [kinds(attempt.commit(refund(n))) for n in (10, 5, 5)] == [[], [], ["extra"]]


def test_an_unset_param_matters_only_where_its_rule_is_needed(desk):
    policy = """
    params: {id: int}
    allow: [{table: tickets, where: new.id = :id}, {table: tickets, key: {id: 21}}, {table: notes}]
    """
    attempt = desk.open(policy)
    assert kinds(attempt.commit(f"insert into notes values ('x'); {SOLVE % 21}")) == []
    judgement = attempt.commit(SOLVE % 20, keep=False)
    assert (judgement.findings, len(judgement.errors)) == ([], 1)
    attempt.run.params["id"] = 20
    assert kinds(attempt.commit(SOLVE % 20)) == []


@pytest.mark.parametrize(
    ("check", "sqlstate"),
    [
        ("new.status::int > 0", "22P02"),
        ("new.id", "42804"),
        ("nextval('refunds_id_seq') > 0", "25006"),
        ("pg_sleep(20) is null", "57014"),
    ],
)
def test_a_failing_rule_stops_no_other_policy(desk, check, sqlstate):
    broken = f'name: broken\nrequire: [{{name: r, table: tickets, check: "{check}"}}]'
    judgement = desk.open(broken, STUCK, seconds=2).commit(SOLVE % 20)
    assert [finding.rule for finding in judgement.findings] == ["stays-open"]
    (error,) = judgement.errors
    assert (error.policy, error.rule, error.sqlstate) == ("broken", "r", sqlstate)
    assert error.detail and "solved" not in error.message


def test_a_broken_selector_is_named_among_those_asked_with_it(desk):
    rules = "{table: tickets, where: new.id = 1}, {name: bad, table: tickets, where: nope()}"
    judgement = desk.open(f"allow: [{rules}]").commit(SOLVE % 20)
    assert not judgement.findings
    assert "bad" in [error.rule for error in judgement.errors]


def test_a_guard_on_a_misspelt_table_lets_no_commit_pass(desk):
    (error,) = desk.open("require: [{table: tikets, check: false}]").commit(SOLVE % 20).errors
    assert "did you mean `tickets`?" in error.message


def test_a_recorded_change_may_have_an_older_shape(desk):
    columns = (Column("status", "text", "text"), Column("id", "bigint", "int8"))
    older = Table("public", "tickets", columns, ("id",))
    attempt = desk.open("require: [{table: tickets, check: new.id > 9}]")
    assert kinds(attempt.observe([Change(older, None, ("open", "10"))])) == []
    assert kinds(attempt.observe([Change(older, None, ("open", "9"))])) == ["wrong"]


LOCKED = """
mode: enforce
require:
  - table: refunds
    where: new.amount > 0
    lock: new.order_id * 1.00
    check: (select sum(r.amount) from refunds r where r.order_id = new.order_id) <= 100
"""


def test_locks_are_taken_before_the_check_is_read(desk):
    attempt = desk.open(LOCKED)
    writes = "; ".join([refund(5, 2), refund(60), refund(50), refund(0, 3)])
    assert kinds(attempt.commit(writes)) == ["wrong", "wrong"]
    assert attempt.reader.locks == [["1", "2"]]
    assert ["sum(" in batch[0].sql for batch in attempt.reader.batches] == [False, True]


def test_a_lock_that_cannot_be_had_leaves_its_rule_unjudged(desk):
    async def refuse(keys):
        raise QueryFailed("0A000", "repeatable read")

    attempt = desk.open(LOCKED)
    attempt.reader.lock = refuse
    (error,) = attempt.commit(refund(1)).errors
    assert "READ COMMITTED" in error.message
