"""The drill's application: its tables, its policies and its one kind of write.

No row ever returns to an earlier state, so every committed change leaves a trace in the tables.
"""

from typing import Any

ACCOUNTS, VOUCHERS = 300, 5000
FROZEN_ACCOUNT, LARGEST_AMOUNT = 0, 100
PER_TRANSACTION, PER_RUN = "pay", "pay_all_or_nothing"
TABLES = ("accounts", "payments", "vouchers", "grants")

SCHEMA = f"""
create table accounts (id int primary key, paid int not null default 0, frozen bool not null);
create table payments (receipt text primary key, job text, account int, amount int, closing bool);
create table vouchers (id int primary key);
create table grants (receipt text primary key);
insert into accounts select n, 0, n = {FROZEN_ACCOUNT} from generate_series(0, {ACCOUNTS}) n;
insert into vouchers select generate_series(1, {VOUCHERS});
"""

_EVERY_RUN = {
    "name": "every-run",
    "require": [{"name": "small", "table": "payments", "check": f"new.amount <= {LARGEST_AMOUNT}"}],
}
# These rules belong to a workflow, so a write that slipped out of its run would get past them.
_JOB = {
    "params": {"job": "text"},
    "require": [
        {
            "name": "not-frozen",
            "table": "payments",
            "check": "not (select frozen from accounts a where a.id = new.account)",
        }
    ],
    "expect": [
        {
            "name": "closed",
            "table": "payments",
            "op": "insert",
            "where": "new.closing and new.job = :job",
        }
    ],
    "allow": [
        {"table": "payments", "op": "insert", "where": "not new.closing"},
        {"table": "accounts", "op": "update", "columns": ["paid"]},
        {"table": "vouchers", "op": "delete"},
    ],
}
POLICIES: list[dict[str, Any]] = [
    {"version": 1, "mode": "enforce", **policy}
    for policy in (
        _EVERY_RUN,
        {"name": "pay", "workflows": [PER_TRANSACTION], **_JOB},
        {"name": "all-or-nothing", "workflows": [PER_RUN], "commit": "per_run", **_JOB},
    )
]


def accounts_of(pod: str) -> range:
    """Each pod has its own, so that it is plain whose lock is in an outside writer's way."""
    return range(1 if pod == "serial" else 2, ACCOUNTS + 1, 2)


PAY = """
with paid as (update accounts set paid = paid + %(amount)s::int where id = %(account)s),
    spent as (delete from vouchers where id = %(voucher)s),
    strayed as (insert into grants select %(receipt)s::text where %(stray)s)
insert into payments values (%(receipt)s, %(job)s, %(account)s, %(amount)s, %(closing)s)
"""
