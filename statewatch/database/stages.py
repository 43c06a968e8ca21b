"""Running `init`'s transactions on a live database, so that the application hardly notices.

Whoever waits for a table's lock makes all later comers wait too. So a stage waits only briefly,
holds no other table meanwhile, and is tried again later.
"""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import psycopg
from psycopg import errors, sql

from statewatch.core.errors import BadInput
from statewatch.database.connections import SyncConnection

_PINNED = """\
set transaction isolation level read committed;
set local search_path = pg_catalog, pg_temp;
set local client_encoding = 'UTF8';
set local jit = off;
set local statement_timeout = 0;"""

# How long the first, second, ... try of a stage may keep the application waiting.
_PATIENCE_MS = (100, 150, 250, 400, 500, 500, 500, 700)
_SHARED_PATIENCE_MS = 200  # at most, for each lock of a stage that takes several
_SCRIPT_PATIENCE_MS = 500  # a printed script has one try
_PAUSE_SECONDS = (0.2, 0.6)  # at random, so as not to fall into step with a periodic job
_BUSY = (errors.LockNotAvailable, errors.DeadlockDetected, errors.QueryCanceled)
_WANTS_PLAIN_PASSWORD = re.compile(r"plain.?text|clear.?text|hashed|encrypted", re.IGNORECASE)
# The transactions in a stage's way. Vacuum is none: a stage that tries makes it give way.
_HOLDERS = """
select virtualtransaction, pid from pg_catalog.pg_locks
where granted and relation = any (%s::oid[]) and mode <> 'ShareUpdateExclusiveLock'
    and (%s or mode not in ('AccessShareLock', 'RowShareLock'))
    and database = (
        select oid from pg_catalog.pg_database where datname = pg_catalog.current_database()
    )
"""


class NewRole(NamedTuple):
    name: str
    password: str
    is_generated: bool
    verifier: str  # the password's hash, which keeps it out of the server's log


class TableLock(NamedTuple):
    target: str | None  # as LOCK TABLE spells it; None if the owner lacks the right to that
    oids: Sequence[int]  # the table and its partitions
    stops_reads: bool


@dataclass(frozen=True)
class Stage:
    """One transaction. It is sent whole, so an `init` that freezes holds no table."""

    label: str
    statements: Sequence[str]
    roles: Sequence[NewRole] = ()  # created first
    lock: TableLock | None = None
    may_need_dba: bool = False  # it is left out if this login lacks the right

    def script(self, patience_ms: int = _SCRIPT_PATIENCE_MS, *, plain_passwords: bool) -> str:
        lines = [_PINNED, *self._locking(patience_ms)]
        for role in self.roles:
            secret = role.password if plain_passwords else role.verifier
            lines.append(statement("create role {} login password {};", Name(role.name), secret))
        return "\n".join([*lines, *self.statements])

    def _locking(self, patience_ms: int) -> list[str]:
        if not (self.lock and self.lock.target):
            return [f"set local lock_timeout = {min(patience_ms, _SHARED_PATIENCE_MS)};"]
        mode = "access exclusive" if self.lock.stops_reads else "share row exclusive"
        return [
            # This lock stops no read or write, and autovacuum gives way to it after a second.
            "set local lock_timeout = 2000;",
            f"lock table {self.lock.target} in share update exclusive mode;",
            # Unlike lock_timeout, this limits the wait for all partitions together.
            f"set local statement_timeout = {patience_ms};",
            f"lock table {self.lock.target} in {mode} mode;",
            "set local statement_timeout = 0;",
            f"set local lock_timeout = {_PATIENCE_MS[0]};",
        ]


class Name(str):
    """In a `statement`, an identifier. Any other value is a literal."""


@contextmanager
def reading(connection: SyncConnection) -> Iterator[None]:
    """A transaction in which names mean what PostgreSQL's own do."""
    with connection.transaction():
        connection.execute(_PINNED)
        yield


def statement(template: str, *values: object) -> str:
    parts = [sql.Identifier(v) if isinstance(v, Name) else sql.Literal(v) for v in values]
    return template.format(*[part.as_string().strip() for part in parts])


class StageEvent(NamedTuple):
    stage: Stage
    done: bool  # or else it has been put off for the first time
    blockers: Sequence[int] = ()  # process ids


@dataclass
class _Pending:
    stage: Stage
    tries: int = 0
    blockers: set[int] = field(default_factory=set)
    announced: bool = False


class StageRunner:
    def __init__(
        self,
        connection: SyncConnection,
        wait_seconds: float,
        listener: Callable[[StageEvent], None],
        *,
        plain_passwords: bool,
    ) -> None:
        self._connection, self._listener = connection, listener
        self._wait_seconds = wait_seconds  # without any stage getting through
        self._plain_passwords = plain_passwords
        # Transactions that outlasted a try. No stage queues behind one of them again.
        self._long_transactions: set[str] = set()
        self._has_changed = False

    def run(self, stages: Sequence[Stage]) -> None:
        """In any order: a busy table holds up no other."""
        waiting = [_Pending(stage) for stage in stages]
        last_success = time.monotonic()
        while waiting:
            put_off = []
            for pending in waiting:
                if self._try(pending):
                    last_success = time.monotonic()
                    self._listener(StageEvent(pending.stage, done=True))
                    continue
                put_off.append(pending)
                if not pending.announced:
                    pending.announced = True
                    self._listener(StageEvent(pending.stage, False, sorted(pending.blockers)))
            waiting = put_off
            if waiting and time.monotonic() - last_success >= self._wait_seconds:
                raise self._giving_up(waiting)
            if waiting:
                _pause()

    def _try(self, pending: _Pending) -> bool:
        stage = pending.stage
        if self._long_transactions:
            holders = self._holders(stage)
            if known := self._long_transactions & holders.keys():
                pending.blockers = {holders[transaction] for transaction in known}
                return False
        patience = _PATIENCE_MS[min(pending.tries, len(_PATIENCE_MS) - 1)]
        try:
            self._send(stage, patience)
        except _BUSY:
            holders = self._holders(stage)
            self._long_transactions |= holders.keys()
            pending.tries, pending.blockers = pending.tries + 1, set(holders.values())
            _pause()  # lets those who queued catch up, before they meet the next stage
            return False
        except psycopg.Error as error:
            is_dropped = stage.lock and isinstance(error, errors.UndefinedTable)
            is_left = stage.may_need_dba and isinstance(error, errors.InsufficientPrivilege)
            if not (is_dropped or is_left):
                raise failure(error, stage, has_changed=self._has_changed) from None
        self._has_changed = True
        return True

    def _send(self, stage: Stage, patience_ms: int) -> None:
        script = stage.script(patience_ms, plain_passwords=self._plain_passwords)
        try:
            self._connection.execute(script.encode(errors="surrogateescape"))
        except psycopg.Error as error:
            refuses_hash = _WANTS_PLAIN_PASSWORD.search(error.diag.message_primary or "")
            if self._plain_passwords or not (stage.roles and refuses_hash):
                raise
            self._plain_passwords = True
            self._send(stage, patience_ms)

    def _holders(self, stage: Stage) -> dict[str, int]:
        if not stage.lock:
            return {}
        rows = self._connection.execute(_HOLDERS, [list(stage.lock.oids), stage.lock.stops_reads])
        return {transaction: pid or 0 for transaction, pid in rows}  # a prepared one has no pid

    def _giving_up(self, waiting: Sequence[_Pending]) -> BadInput:
        first = ", ".join(pending.stage.label for pending in waiting[:5])
        more = f" and {len(waiting) - 5} more" if len(waiting) > 5 else ""
        pids = sorted({pid for pending in waiting for pid in pending.blockers if pid})
        whose = f" (process {', '.join(map(str, pids))})" if pids else ""
        return BadInput(
            f"A long transaction{whose} has kept {first}{more} busy for {self._wait_seconds:g} s. "
            "What is done stays. Run this again when it has ended, or give a longer --wait."
        )


def _pause() -> None:
    time.sleep(random.uniform(*_PAUSE_SECONDS))


def failure(error: psycopg.Error, stage: Stage | None, *, has_changed: bool) -> BadInput:
    cause, fix = error.diag.message_primary, error.diag.message_hint or ""
    if cause is None:
        return BadInput("The connection was lost. Run this again: it goes on where it stopped.")
    roles = stage.roles if stage else ()
    for role in roles:
        cause = cause.replace(role.password, "...")
    if isinstance(error, errors.ReadOnlySqlTransaction):
        fix = "Give --database the primary."
    elif isinstance(error, errors.InsufficientPrivilege):
        names = " and ".join(role.name for role in roles)
        fix = (
            "Run this as the tables' owner, with CREATE on the database"
            + (f" and CREATEROLE (or create {names} beforehand)" if names else "")
            + ", or give the output of --print-sql to a DBA."
        )
    state = f"Stopped at {stage.label}" if stage and has_changed else "Nothing was changed"
    return BadInput(f"{state}: {cause}. {fix}".strip())
