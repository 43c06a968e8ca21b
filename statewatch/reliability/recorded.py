"""Attempts from the ledger: the ended runs that have a `task`."""

from statewatch.ledger.filters import PASSED, Filter
from statewatch.ledger.format import label
from statewatch.ledger.reading import SyncConnection
from statewatch.reliability.attempts import Attempt, JudgedRun


def read_ledger(
    connection: SyncConnection, which: Filter, model: str | None = None, newest: int | None = None
) -> list[Attempt]:
    """In the order in which they ended."""
    condition, params = which.sql()
    if model is not None:
        condition, params = f"{condition} and model = %s", [*params, label(model)]
    query = f"""
        select task, model, workflow, cost_usd::float8, {PASSED}, run, verdict, ending, silent,
            last_call_failed, records > 0, kinds, broken
        from statewatch.entries where task is not null and ending is not null and {condition}
        order by at desc, seq desc limit %s
    """
    attempts = []
    for task, model, workflow, cost, passed, *facts, kinds, rules in connection.execute(
        query, [*params, newest], binary=True
    ):
        run = JudgedRun._make([*facts, kinds or (), rules or ()])
        result = None if run.verdict == "unchecked" else passed
        attempts.append(Attempt(task, result, model, workflow, cost, run))
    return attempts[::-1]
