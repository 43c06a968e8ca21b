"""Redacted values are judged, but stand in no finding."""

import pytest

from statewatch.core.redaction import Redaction

SECRET = "s3cret-9"
HIDING = Redaction(b"k", ["orders.customer", "notes.body"], ["card"], ["email"])
RENAME = f"update orders set customer = '{SECRET}' where id = 1"
COPY = f"update tickets set status = 'to {SECRET}' where id = 20"
TOUCH = "update tickets set status = 'x' where id = 20"


@pytest.mark.parametrize(
    ("rules", "statements"),
    [
        ("expect: [{table: orders, values: {customer: other}}]", [RENAME]),
        (f"expect: [{{table: orders, op: update, key: {{customer: {SECRET}}}}}]", []),
        (f"expect: [{{table: orders, op: update, values: {{customer: {SECRET}}}}}]", []),
        ("allow: [{table: orders, columns: [status]}]", [RENAME]),
        ("expect: []", [f"insert into notes values ('{SECRET}')"]),
        ("expect: [{table: orders, computed: {status: upper(new.customer)}}]", [RENAME]),
        (
            "expect: [{table: tickets, for_each: {table: orders},"
            " computed: {status: upper(each.customer)}}]",
            [RENAME, TOUCH],
        ),
        (
            "expect: [{table: tickets,"
            " computed: {status: select upper(max(customer)) from orders}}]",
            [RENAME, TOUCH],
        ),
        ("expect: [{table: notes, for_each: {query: select customer from orders}}]", [RENAME]),
    ],
)
def test_a_redacted_column(desk, rules, statements):
    judgement = desk.open(rules, redaction=HIDING).end(*statements)
    assert judgement.findings and not judgement.errors
    assert SECRET not in repr(judgement).lower()


@pytest.mark.parametrize("source", [":email", "arguments->'pay'->>'card'"])
@pytest.mark.parametrize(
    ("demand", "statement"),
    [("computed: {status: upper(%s)}", TOUCH), ("check: %s > '', values: {status: y}", COPY)],
)
def test_a_redacted_param_or_argument(desk, source, demand, statement):
    policy = f"params: {{email: text}}\nrequire: [{{table: tickets, {demand % source}}}]"
    email, card = (SECRET, "other") if source == ":email" else ("other", SECRET)
    attempt = desk.open(policy, redaction=HIDING, email=email)
    attempt.call("pay", pay={"card": card})
    (finding,) = attempt.commit(statement).findings
    assert SECRET not in repr(finding).lower()


def test_what_is_not_redacted_is_still_shown(desk):
    policy = "expect: [{table: orders, values: {customer: bo}, computed: {total: old.total + 1}}]"
    hidden, shown = desk.open(policy, redaction=HIDING).end(RENAME).findings
    assert (hidden.key, hidden.actual) == ({"id": 1}, HIDING.digest(SECRET))
    assert (shown.expected, shown.actual) == (101, 100)


def test_an_approval_hides_the_value_but_tells_values_apart(desk):
    attempt = desk.open("approve: [{table: orders}, {tool: pay}]", redaction=HIDING)
    writes = [RENAME, RENAME.replace(SECRET, SECRET + "0")]
    judgements = [attempt.commit(write, keep=False) for write in writes]
    judgements.append(attempt.call("pay", card=SECRET))
    assert len({judgement.approvals[0].fingerprint for judgement in judgements}) == 3
    assert SECRET not in repr(judgements)
