"""Accounts, and workflows of each kind that write them."""

import psycopg

SCHEMA = """
create table accounts (id int primary key, balance int not null);
insert into accounts select n, 100 from generate_series(1, 4) n;
"""
CAP = "require: [{name: cap, table: accounts, check: new.balance <= 150}]"
POLICIES = f"""
name: held
workflows: [held]
mode: enforce
commit: per_run
{CAP}
---
name: enforced
workflows: [enforced]
mode: enforce
{CAP}
---
name: observed
workflows: [observed]
{CAP}
"""


def add(sidecar, account, amount, run=None, tag=None):
    """None if it committed, or else the refusal."""
    comment = f" /*traceparent='{tag}'*/" if tag else ""
    statement = f"update accounts set balance = balance + {amount} where id = {account}{comment}"
    with sidecar.connect(run) as connection:
        try:
            connection.execute(statement)
        except psycopg.errors.CheckViolation as refusal:
            return str(refusal)
    return None


def balances(sidecar):
    return [balance for (balance,) in sidecar.app.sql("select balance from accounts order by id")]


def start_call(sidecar, run):
    return sidecar.post(f"/v1/runs/{run}/calls", tool="work")


def finish_call(sidecar, run, call):
    return sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
