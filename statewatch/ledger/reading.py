"""Reading the ledger of all sidecars, over a blocking connection in autocommit mode."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

import psycopg
from psycopg import errors

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, StatewatchError, Unavailable
from statewatch.core.model import Decision, Ending, Origin, ResolvedAs, Run, Verdict
from statewatch.database import connections
from statewatch.database.connections import SyncConnection as SyncConnection
from statewatch.ledger import decoding
from statewatch.ledger.filters import IN_REHEARSAL, ROLLED_BACK
from statewatch.ledger.filters import Filter as Filter
from statewatch.ledger.format import ERASED, INTACT, ROWS, label

Place = tuple[datetime, int]  # the `at` and `seq` of the last row of the page before

INSTALLED = "select current_setting('server_encoding'), count(*) from statewatch.chain"
# What decoding raises for a text that is no entry.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
_PAGE = 200
_SESSION = """
    set default_transaction_isolation = 'read committed'; set jit = off;
    set client_encoding = 'UTF8'; set datestyle = 'ISO'; set timezone = 'UTC'
"""
EVERYTHING = Filter()


class RunSummary(NamedTuple):
    """A run without its rows. All from `ended_at` on is unset while it is open."""

    seq: int
    id: str
    agent: str
    workflow: str
    origin: Origin
    task: str | None
    model: str | None
    rehearse: bool
    started_at: datetime
    ended_at: datetime | None = None
    ending: Ending | None = None
    verdict: Verdict | None = None
    silent: bool = False
    kinds: list[str] | None = None  # of its findings
    broken: list[str] | None = None  # their rules, as `policy/rule`
    rules: list[str] | None = None  # what `Filter.rule` matches
    cost_usd: Decimal | None = None
    calls: int | None = None
    last_call_failed: bool | None = None
    records: int | None = None  # net changes
    rolled_back: bool = False
    resolved_as: ResolvedAs | None = None
    erased: bool = False


class DecisionSummary(NamedTuple):
    seq: int
    at: datetime
    run: str
    agent: str
    workflow: str
    rehearse: bool
    decision: Decision | None  # without its changes; None if the entry is damaged


SUMMARY = f"""
    seq, run, agent, workflow, origin, task, model, rehearse, started_at, at, ending, verdict,
    silent, coalesce(kinds, '{{}}'), coalesce(broken, '{{}}'), coalesce(rules, '{{}}'), cost_usd,
    calls, last_call_failed, records, {ROLLED_BACK},
    (select resolution from statewatch.alarms as own where own.run = entries.run), {ERASED}
"""


@contextmanager
def connect(url: str, *, seal: bool = True) -> Iterator[SyncConnection]:
    """A connection that sees all that has been recorded. Its failures become one clear message."""
    try:
        with connections.connect(url, "the ledger") as connection:
            connection.execute(_SESSION)
            connection.execute(INSTALLED)
            if seal:
                catch_up(connection)
            yield connection
    except psycopg.Error as error:
        reason = error.diag.message_primary or str(error).partition("\n")[0]
        raise explain(error) or Unavailable(f"The ledger is not available: {reason}") from None


def explain(error: BaseException | None) -> StatewatchError | None:
    """The fix for an error that comes of a wrong ledger URL."""
    if isinstance(
        error, errors.UndefinedTable | errors.InvalidSchemaName | errors.UndefinedFunction
    ):
        return BadInput(
            "The database that --ledger or STATEWATCH_LEDGER names has no ledger, or an older one. "
            "Run `statewatch init` on it first, or name the one of `init --ledger-only`."
        )
    if isinstance(error, errors.InsufficientPrivilege):
        return BadInput(
            f"The ledger refused this login ({error.diag.message_primary}). Give --ledger the URL "
            "of statewatch_ledger, or of the role that ran `statewatch init`."
        )
    return None


def catch_up(connection: SyncConnection) -> None:
    """Seal what is waiting, so that it can be read.

    A standby or a read-only login cannot, nor can anyone if the chain's end was tampered with
    or the ledger is full.
    """
    may_not = (errors.ReadOnlySqlTransaction, errors.InsufficientPrivilege)
    with suppress(errors.DiskFull, *may_not, errors.UniqueViolation, errors.NoDataFound):
        while connection.execute("select statewatch.seal()").fetchall()[0][0]:
            pass


@contextmanager
def snapshot(connection: SyncConnection) -> Iterator[None]:
    """One unchanging view for a long read, however much is written meanwhile."""
    with connection.transaction():
        connection.execute(
            "set transaction isolation level repeatable read, read only; "
            "set local statement_timeout = 0; set local timezone = 'UTC'"
        )
        yield


def stream(
    connection: SyncConnection, query: str, params: Sequence[Any]
) -> Generator[Any, None, None]:
    """Rows one at a time, since any one may be large. The connection is busy until it is closed."""
    yield from connection.cursor().stream(query, params, binary=True)


def list_runs(
    connection: SyncConnection,
    which: Filter = EVERYTHING,
    limit: int = 50,
    before: Place | None = None,
) -> list[RunSummary]:
    """Runs that have ended, newest first."""
    rows = _page(connection, SUMMARY, "ending is not null", which, limit, before)
    return [RunSummary(*row) for row in rows]


def open_runs(
    connection: SyncConnection, which: Filter = EVERYTHING, limit: int = 50, skip: int = 0
) -> list[RunSummary]:
    """Runs that have not ended, newest first. One is selected if any of its entries is."""
    condition, params = which.sql()
    query = f"""
        select first.seq, first.body, first.run, first.agent, first.workflow, first.at
        from statewatch.open_runs, lateral (
            select min(seq) filter (where kind = 'open') as opening,
                min(seq) filter (where kind <> 'approval') as earliest,
                bool_or({condition}) as selected
            from statewatch.entries where run = open_runs.id
        ) as its
        join statewatch.entries as first on first.seq = coalesce(opening, earliest)
        where selected order by open_runs.started_at desc, open_runs.id limit %s offset %s
    """
    summaries = []
    for seq, body, *head in connection.execute(query, [*params, limit, skip], prepare=False):
        try:
            run = decoding.assemble([body, bare_opening(*head)])
        except UNREADABLE:
            run = decoding.assemble([bare_opening(*head)])
        assert run, "an opening alone is a run"
        described = (run.id, run.agent, run.workflow, run.origin, run.task, run.model)
        summaries.append(RunSummary(seq, *described, run.rehearse, run.started_at))
    return summaries


def bare_opening(run_id: str, agent: str, workflow: str, at: datetime) -> str:
    """An entry made of another's columns, to stand in for an opening that is damaged."""
    run = {"id": run_id, "agent": agent, "workflow": workflow, "started_at": at}
    return jsontext.dumps({"kind": "open", "data": {"run": run}}).decode()


def load_run(connection: SyncConnection, run_id: str) -> Run | None:
    """A run whole, with typed rows and its net changes. Redacted values stay hashes."""
    with _readable(run_id):
        return decoding.assemble(_bodies(connection, run_id))


def load_runs(connection: SyncConnection, which: Filter = EVERYTHING) -> Iterator[Run]:
    """Whole runs that have ended, newest first, leaving out the erased and the partly pruned."""
    before: Place | None = None
    while rows := _page(connection, "at, seq, run", "ending is not null", which, _PAGE, before):
        before = rows[-1][:2]
        for *_, run_id in rows:
            run = load_run(connection, run_id)
            if run and not run.erased and decoding.PRUNED not in run.errors:
                yield run


def count_erased(connection: SyncConnection, which: Filter) -> int:
    """Of the ended runs that the filter selects."""
    condition, params = which.sql()
    query = f"""
        select count(*) from statewatch.entries
        where ending is not null and {condition} and {ERASED} and exists (
            select from statewatch.entries where run is null and kind = 'erasure'
        )
    """
    return int(connection.execute(query, params).fetchall()[0][0])


def policy_texts(connection: SyncConnection, run: Run) -> dict[str, str]:
    """The YAML of the policy files that a run began with, by name; empty if it is lost."""
    with suppress(*UNREADABLE):
        digest = decoding.policy_set_of(_bodies(connection, run.id))
        query = f"select body from statewatch.entries where ref = %s and {INTACT} order by seq desc"
        for (body,) in connection.execute(f"{query} limit 1", [digest]):
            return decoding.policy_texts(body, run)
    return {}


def list_refusals(
    connection: SyncConnection,
    which: Filter = EVERYTHING,
    limit: int = 50,
    before: Place | None = None,
) -> list[DecisionSummary]:
    """Decisions other than `allowed`, newest first."""
    rows = f"'{ROWS.decode()}'"
    columns = f"""
        seq, at, run, agent, workflow, {IN_REHEARSAL}, {INTACT},
        split_part(body, {rows}, 1) || case when strpos(body, {rows}) > 0 then '}}}}' else '' end
    """
    kind = "decision <> 'allowed' and kind = 'decision'"
    summaries = []
    for *head, intact, without_rows in _page(connection, columns, kind, which, limit, before):
        decision = None
        with suppress(*UNREADABLE):
            decision = decoding.decode_decision(jsontext.loads(without_rows)["data"])
        summaries.append(DecisionSummary._make([*head, decision if intact else None]))
    return summaries


def _page(
    connection: SyncConnection,
    columns: str,
    kind: str,
    which: Filter,
    limit: int,
    before: Place | None,
) -> list[Any]:
    condition, params = which.sql()
    if before:
        condition, params = f"{condition} and (at, seq) < (%s, %s)", [*params, *before]
    query = f"""
        select {columns} from statewatch.entries where {kind} and {condition}
        order by at desc, seq desc limit %s
    """
    # Not prepared: which partial index fits depends on the values.
    return connection.execute(query, [*params, limit], prepare=False).fetchall()


def _bodies(connection: SyncConnection, run_id: str) -> list[str]:
    return [row[0] for row in connection.execute(decoding.RUN_ENTRIES, [label(run_id)])]


@contextmanager
def _readable(run_id: str) -> Iterator[None]:
    try:
        yield
    except UNREADABLE:
        raise Unavailable(
            f"An entry of run {run_id!r} cannot be read. Run `statewatch audit verify`."
        ) from None
