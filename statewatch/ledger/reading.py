"""Reading the ledger of all sidecars, over a blocking connection in autocommit mode."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

import psycopg
from psycopg import errors

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, StatewatchError, Unavailable
from statewatch.core.model import Decision, Ending, Origin, Run, Verdict
from statewatch.database import connections
from statewatch.database.connections import SyncConnection as SyncConnection
from statewatch.ledger import decoding
from statewatch.ledger.format import INTACT, ROWS, ascii_json, label

Place = tuple[datetime, int]  # the `at` and `seq` of the last row of the page before

INSTALLED = "select current_setting('server_encoding'), count(*) from statewatch.chain"
# What decoding raises for a text that is no entry.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
# The end of a held run whose changes were undone. No column says so, but the text does; with the
# entry's own time (its sixth quoted field) in it, no value of the agent's can pass for that text.
# The index `rollbacks` has the same condition.
ROLLED_BACK = """
    ending is not null and not rehearse and records > 0 and strpos(
        body, '"end":{"at":"' || split_part(body, '"', 6) || '","committed":false'
    ) > 0
"""
# Of an ended run. An agent that crashes or hangs at once breaks no rule, and must not pass by that.
# Outside a rehearsal, `truncated` is a dialogue that was cut short, and its state decides.
PASSED = """(
    verdict = 'pass' and ending not in ('error', 'abandoned')
    and not (ending = 'truncated' and rehearse is true)
)"""
_IN_REHEARSAL = """
    exists (select from statewatch.entries as own where own.run = entries.run and own.rehearse)
"""
_PAGE = 200
_MOST_SLASHES = 8
_SESSION = """
    set default_transaction_isolation = 'read committed'; set jit = off;
    set client_encoding = 'UTF8'; set datestyle = 'ISO'; set timezone = 'UTC'
"""


@dataclass(frozen=True)
class Filter:
    """What is left unset selects everything. A run's time is when it ended."""

    since: datetime | None = None
    until: datetime | None = None  # exclusive
    agent: str | None = None
    workflow: str | None = None
    # `rule` or `policy/rule`, that found or held something; in a run, also at one of its commits.
    rule: str | None = None
    decision: str | None = None  # of entries
    silent: bool = False  # this and the next five are of runs
    verdict: str | None = None
    task: str | None = None
    broken: bool = False  # `rule` is among the run's own findings
    passed: bool = False
    rolled_back: bool = False
    rehearse: bool | None = None  # only rehearsals, or none

    def sql(self) -> tuple[str, list[Any]]:
        """A condition on `statewatch.entries`, and its parameters."""
        tests = {
            "at >= %s": self.since,
            "at < %s": self.until,
            "agent = %s": self.agent,
            "workflow = %s": self.workflow,
            "decision = %s": self.decision,
            "verdict = %s": self.verdict,
            "task = %s": self.task,
        }
        flags = {
            "silent": self.silent,
            PASSED: self.passed,
            ROLLED_BACK: self.rolled_back,
            _IN_REHEARSAL: self.rehearse is True,
            f"not {_IN_REHEARSAL}": self.rehearse is False,
        }
        used = {test: value for test, value in tests.items() if value is not None}
        params = [label(value) if isinstance(value, str) else value for value in used.values()]
        conditions = [*used, *(test for test, wanted in flags.items() if wanted)]
        if self.rule is not None:
            condition, names = _broke(self.rule) if self.broken else _names_rule(self.rule)
            conditions.append(condition)
            params += names
        return " and ".join(conditions) or "true", params


def _broke(rule: str) -> tuple[str, list[Any]]:
    names = [label(rule), *(label(name) for _, name in _qualified(rule))]
    condition = """
        rules && %s::text[] and exists (
            select from unnest(broken) as name where name = %s or right(name, %s) = %s
        )
    """
    return condition, [names, names[0], len(rule) + 1, f"/{names[0]}"]


def _names_rule(rule: str) -> tuple[str, list[Any]]:
    """The column `rules` holds bare names, so the policy is looked for in the entries' text."""
    condition = "rules @> array[%s]"
    params: list[Any] = [label(rule)]
    for policy, name in _qualified(rule):
        pair = jsontext.dumps({"policy": policy, "rule": name})[1:-1]
        for spelling in dict.fromkeys([pair.decode(), ascii_json(pair).decode()]):
            condition += """
                or rules @> array[%s] and (strpos(body, %s) > 0 or ending is not null and (
                    select bool_or(own.rules is not null and strpos(own.body, %s) > 0)
                    from statewatch.entries as own where own.run = entries.run
                ))
            """
            params += [label(name), spelling, spelling]
    return f"({condition})", params


def _qualified(rule: str) -> list[tuple[str, str]]:
    """The ways to read it as `policy/rule`: either name may hold a slash itself."""
    slashes = [at for at, character in enumerate(rule) if character == "/"]
    return [(rule[:at], rule[at + 1 :]) for at in slashes[:_MOST_SLASHES]]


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


class DecisionSummary(NamedTuple):
    seq: int
    at: datetime
    run: str
    agent: str
    workflow: str
    rehearse: bool
    decision: Decision | None  # without its changes; None if the entry is damaged


class ChainStatus(NamedTuple):
    seq: int  # of the last entry
    hash: bytes
    at: datetime | None
    pruned_seq: int
    unsealed: int  # transactions whose entries are still in the inbox
    signed_seq: int | None  # the entry that the latest signed checkpoint names
    signed_at: datetime | None
    sidecars: int  # with a live lease


_SUMMARY = f"""
    seq, run, agent, workflow, origin, task, model, rehearse, started_at, at, ending, verdict,
    silent, coalesce(kinds, '{{}}'), coalesce(broken, '{{}}'), coalesce(rules, '{{}}'), cost_usd,
    calls, last_call_failed, records, {ROLLED_BACK}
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
    if isinstance(error, errors.UndefinedTable | errors.InvalidSchemaName):
        return BadInput(
            "The database that --ledger names has no ledger. Run `statewatch init` on it first."
        )
    if isinstance(error, errors.InsufficientPrivilege):
        return BadInput(
            f"The ledger refused this login ({error.diag.message_primary}). Give --ledger the URL "
            "of statewatch_ledger, or of the role that ran `statewatch init`."
        )
    return None


def catch_up(connection: SyncConnection) -> None:
    """Seal what is waiting, so that it can be read.

    A standby or a read-only login cannot, nor can anyone if the chain's end was tampered with.
    """
    may_not = (errors.ReadOnlySqlTransaction, errors.InsufficientPrivilege)
    with suppress(*may_not, errors.UniqueViolation, errors.NoDataFound):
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
    rows = _page(connection, _SUMMARY, "ending is not null", which, limit, before)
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
    """Whole runs that have ended, newest first, leaving out those that are partly pruned."""
    before: Place | None = None
    while rows := _page(connection, "at, seq, run", "ending is not null", which, _PAGE, before):
        before = rows[-1][:2]
        for *_, run_id in rows:
            run = load_run(connection, run_id)
            if run and decoding.PRUNED not in run.errors:
                yield run


def policy_texts(connection: SyncConnection, run: Run) -> dict[str, str]:
    """The YAML of the policy files that a run began with, by name; empty if it is lost."""
    with suppress(*UNREADABLE):
        digest = decoding.policy_set_of(_bodies(connection, run.id))
        for (body,) in connection.execute(decoding.POLICY_ENTRY, [digest]):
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
        seq, at, run, agent, workflow, {_IN_REHEARSAL}, {INTACT},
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


def chain_status(connection: SyncConnection) -> ChainStatus:
    query = """
        select chain.seq, chain.hash, (select at from statewatch.entries where seq = chain.seq),
            pruned_seq, (select count(*) from statewatch.inbox),
            substring(signed.body from '"seq": ?([0-9]{1,18})')::bigint, signed.at,
            (select count(*) from statewatch.sidecars where not revoked and expires_at > now())
        from statewatch.chain left join (
            select at, body from statewatch.entries where run is null and kind = 'checkpoint'
            order by seq desc limit 1
        ) as signed on true
    """
    row = connection.execute(query).fetchone()
    if row is None:
        raise Unavailable("The ledger's table statewatch.chain has been emptied.")
    return ChainStatus(*row)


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
