"""A writer that has nothing to do with statewatch, and wants the rows that a pod has locked."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import psycopg

from benchmarks.drill import bank
from benchmarks.drill.deployment import LEASE_SECONDS, Deployment, Pod

GIVES_UP_AFTER_SECONDS = 5 * LEASE_SECONDS
_NAP_SECONDS = 0.1
_LOCKED = """
select id from accounts where id = any (%(ids)s)
except select id from (select id from accounts where id = any (%(ids)s) for share skip locked) free
"""


class Blocked(NamedTuple):
    """How long the writer waited for one row, from when the fault struck."""

    fault: str
    seconds: float
    lag_seconds: float  # the most by which a short sleep in PostgreSQL overran meanwhile

    @property
    def allowed_seconds(self) -> float:
        """The watchman and the writer can each be late. The cap keeps this below giving up."""
        return LEASE_SECONDS + min(3 * self.lag_seconds, 2 * LEASE_SECONDS)


def locked_accounts(admin: psycopg.Connection, pod: Pod) -> list[int]:
    ids = list(bank.accounts_of(pod.attribution))
    return [account for (account,) in admin.execute(_LOCKED, {"ids": ids})]


def write_locked_rows(deployment: Deployment, pod: Pod, fault: str) -> list[Blocked]:
    """Call it as the fault strikes. It has nothing to say if PostgreSQL goes down meanwhile."""
    began, lag = time.monotonic(), 0.0

    def write(account: int) -> float:
        with deployment.connect() as writer:
            writer.execute(f"set statement_timeout = '{GIVES_UP_AFTER_SECONDS}s'")
            try:
                writer.execute("update accounts set paid = paid where id = %s", [account])
            except psycopg.errors.QueryCanceled:
                return float("inf")
            return time.monotonic() - began

    try:
        with deployment.connect() as admin, ThreadPoolExecutor(32) as threads:
            writes: list[Future[float]] = [
                threads.submit(write, account) for account in locked_accounts(admin, pod)
            ]
            while not all(each.done() for each in writes):
                asked_at = time.monotonic()
                admin.execute("select pg_sleep(%s)", [_NAP_SECONDS])
                lag = max(lag, time.monotonic() - asked_at - _NAP_SECONDS)
            return [Blocked(fault, each.result(), lag) for each in writes]
    except psycopg.OperationalError:
        return []
