"""Many rules on one table share a query, and are judged just as they would be alone."""

import pytest

from statewatch.policy import rulebook

MANY = "".join(f"- {{table: orders, check: new.total < {1000 + n}}}\n" for n in range(120))
POLICY = f"""
params: {{who: text}}
approve:
- {{table: orders, where: new.status = 'large'}}
require:
- {{table: orders, where: new.total <> 0, check: 100 / new.total > 0.01}}
- {{table: orders, where: new.status = 'forbidden', check: 'false'}}
- {{table: orders, where: new.status = 'broken', check: 1 / (new.id - 1) > 0}}
- {{table: orders, computed: {{customer: old.customer}}}}
- {{table: orders, when: tool = 'close', check: to_jsonb(new)->>'status' = 'closed'}}
- {{table: orders, check: (select count(*) from run.changes) < 2}}
{"".join(f"- {{table: tickets, check: new.status <> :who || '{n}'}}{chr(10)}" for n in range(10))}
{MANY}"""


def test_a_commit_that_is_in_order_takes_few_queries(desk):
    attempt = desk.open(POLICY)
    judgement = attempt.commit("update orders set total = 0 where id = 1")
    assert (judgement.findings, judgement.errors, judgement.approvals) == ([], [], [])
    assert [len(batch) for batch in attempt.reader.batches] == [3]


@pytest.mark.parametrize(
    ("policy", "tool", "write"),
    [
        (POLICY, "set", "update orders set total = 1060 where id = 1"),
        (POLICY, "set", "update orders set total = null where id = 1"),
        (POLICY, "set", "update orders set status = 'large' where id = 1"),
        (POLICY, "set", "update orders set status = 'forbidden' where id = 1"),
        (POLICY, "set", "update orders set status = 'broken' where id = 1"),
        (POLICY, "set", "update orders set customer = 'eve' where id = 1"),
        (POLICY, "set", "update orders set total = 1"),
        (POLICY, "set", "update tickets set status = 'no param' where id = 20"),
        (POLICY, "close", "update orders set total = 1 where id = 1"),
        (
            f"require:\n{MANY}- {{table: orders, check: total > 0}}",
            "set",
            "update orders set total = 1",
        ),
        (
            "require:\n" + "- {table: orders, computed: {id: old.id}}\n" * 9,
            "set",
            "delete from orders",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_the_judgement_is_the_same_as_without_screens(desk, monkeypatch, policy, tool, write):
    def judged():
        attempt = desk.open(policy)
        attempt.call(tool)
        judgement = attempt.commit(write)
        return judgement.findings, set(judgement.errors), judgement.approvals

    screened = judged()
    monkeypatch.setattr(rulebook, "_screens", lambda rules: [])
    assert screened == judged()
    assert any(screened)
