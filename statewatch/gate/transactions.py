"""The transaction that a client is in: where it runs, whose it is, and how it ends.

A write outside a transaction block is wrapped in one, so that there is a moment to judge it. In a
held run the client's transaction is a savepoint on the run's backend. Until it writes, a
transaction can move between the two, since a pool may begin one before the call that uses it.
"""

import enum
from contextlib import suppress

import structlog

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.database.transaction import Ending, Step
from statewatch.gate import wire
from statewatch.gate.backend import ClientsError, Interrupted
from statewatch.gate.client import Client
from statewatch.gate.held import Guest, HeldBackend
from statewatch.gate.progress import Progress
from statewatch.gate.services import Services
from statewatch.gate.statements import ENDS, QUERY_VERBS, Kind, Statement, Traits
from statewatch.gate.steps import RawStep
from statewatch.gate.turn import READ_ONLY, TurnSteps
from statewatch.runs.live import LiveRun
from statewatch.runs.outcomes import is_transient
from statewatch.runs.refusals import Refusal
from statewatch.runs.writes import Claim, Writes

_BEGIN, _ROLLBACK = Step("begin"), Step("rollback")
_FAIL = Step("release statewatch_refused_a_statement")
_OWN_LOCKS = "select from pg_catalog.pg_locks where pid = pg_catalog.pg_backend_pid() and "
_WROTE = Step(_OWN_LOCKS + "(locktype = 'transactionid' or mode = 'RowExclusiveLock') limit 1")
_WROTE_IN_TURN = Step(_OWN_LOCKS + "locktype = 'transactionid' offset 1")  # past the run's own
_COMMIT = Step("commit", clients=True)
_CHAINED = Step("commit and chain", clients=True)

# What the client is told instead of the error of one of the gate's own statements.
_CAUSES = {
    sqlstates.QUERY_CANCELED: "the commit was canceled, or timed out",
    sqlstates.CANNOT_CONNECT_NOW: "this sidecar has lost its lease on the ledger; try again",
    sqlstates.READ_ONLY_TRANSACTION: (
        "a transaction that has written cannot be judged once it is read-only"
    ),
}


class State(enum.Enum):
    IDLE = enum.auto()
    WRAPPED = enum.auto()  # in a block that the gate began, and that the client knows nothing of
    OPEN = enum.auto()


class Transactions:
    def __init__(
        self,
        guest: Guest,
        client: Client,
        services: Services,
        writes: Writes,
        settings: dict[str, str],
    ) -> None:
        self._guest, self._client, self._services, self._writes = guest, client, services, writes
        self._run_id = settings.get("statewatch.run") or None
        self._workflow = settings.get("statewatch.workflow") or None
        self._turn_steps = TurnSteps(client.own, settings)
        self._flush_first = False  # its transactions tend to have deferred triggers
        self._turn_of: LiveRun | None = None
        self.backend = client.own
        self.hold: HeldBackend | None = None  # while it has the turn there
        self.state = State.IDLE
        self.progress = Progress(Claim(self._run_id, self._workflow))

    @property
    def status(self) -> int:
        """For ReadyForQuery."""
        return self.backend.status if self.state is State.OPEN else wire.IDLE

    def writes(self, traits: Traits) -> bool:
        if traits.kind is Kind.WRITE:
            return True
        # A query can reach a function without naming it. The guard would refuse what that
        # writes, but tables without capture have no guard.
        database = self._services.database
        if database.reads_may_write or database.unwatched or not self._client.own.steps.trusted:
            return traits.verb in QUERY_VERBS
        return False

    def must_move(self, statement: Statement) -> bool:
        """Take note of the statement's tags, and tell whether `move` has to come before it."""
        progress, writes = self.progress, self._writes
        claim = progress.claim
        if statement.trace_id:
            claim.trace_id = statement.trace_id
        if statement.run and statement.run[0] != "$" and writes.tagged and not claim.run_id:
            claim.run_id = statement.run
        if progress.anchored or progress.failed or statement.traits.kind in ENDS:
            return False
        if progress.suspected:
            return writes.run_now(claim) is not claim.live
        return bool(writes.any_held or self.hold) and self._held_run(statement) is not self._turn_of

    def note(self, statement: Statement, replay: tuple[bytes, bytes] | None = None) -> None:
        """Before a statement runs. `replay` is its definition and arguments, if it has any."""
        traits, progress = statement.traits, self.progress
        if traits.taints:
            self._client.own.steps.trusted = False
        if self.writes(traits):
            claim = progress.claim
            claim.live = claim.live or self._turn_of or self._writes.run_now(claim)
            progress.note_write(statement)
        if (traits.anchors or not traits.is_ordinary) and (
            step := progress.note(statement, replay)
        ):
            self._turn_steps.note(step)

    def wrap(self) -> None:
        self.backend.precede(_BEGIN)
        self.state = State.WRAPPED

    def follow_backend(self) -> None:
        """After a ReadyForQuery, outside a wrapped block: the server knows best."""
        status = self.backend.status
        if status == wire.IDLE:
            self._finished()
        else:
            self.state, self.progress.failed = State.OPEN, status == wire.FAILED

    def saw_error(self, sqlstate: str) -> None:
        claim = self.progress.claim
        if live := self._turn_of or claim.live or self._writes.run_now(claim):
            live.saw_error(sqlstate)

    async def recover(self) -> None:
        """After an error that the client has been told of."""
        if not self.backend.is_ready:
            with suppress(Interrupted):
                await self.backend.run(())
        if self.state is State.WRAPPED:
            await self.rollback()
        else:
            self.follow_backend()

    async def move(self, statement: Statement | None) -> None:
        """To the backend and the run of the statement, unless the transaction has written.

        Without a statement, to the client's own backend.
        """
        progress = self.progress
        if progress.suspected and not progress.is_spent:
            try:
                [found] = await self.backend.run([_WROTE_IN_TURN if self.hold else _WROTE])
            except QueryFailed as error:  # a cancel, or the client's own timeout
                if statement:
                    await self.refuse(error.sqlstate, str(error))
                raise Interrupted from None
            progress.anchored = bool(found)
            if found:
                return
            progress.acquit()
        if (statement and self._held_run(statement)) is not self._turn_of:
            await self._relocate(statement)

    async def _relocate(self, statement: Statement | None) -> None:
        if not self.backend.is_ready:
            await self.backend.run(())
        was_open, progress = self.state is State.OPEN, self.progress
        if self.state is State.IDLE:
            progress.history.clear()
        else:
            await self.rollback()
        self.progress = progress
        read_only = progress.read_only
        if statement and not was_open:
            read_only = statement.traits.read_only
        failure = None
        try:
            if statement and (live := self._held_run(statement, was_open)):
                await self._enter(live, read_only)
        except QueryFailed as error:
            failure = error
        if not self.hold and (was_open or progress.history):
            begin = RawStep(wire.definition(progress.begin.text)) if progress.begin else _BEGIN
            await self.backend.run([begin, READ_ONLY] if read_only else [begin])
            self.state = State.WRAPPED
        if was_open:
            self.state = State.OPEN
        try:
            if not failure and (progress.failed or progress.history):
                await self._repeat(progress)
        except QueryFailed as error:
            failure = None if progress.failed else error
        if failure and not statement:  # the client has asked nothing that could fail
            self._client.hang_up(failure.sqlstate, str(failure))
        if failure:
            await self.refuse(failure.sqlstate, str(failure))

    async def _repeat(self, progress: Progress) -> None:
        if progress.failed:
            await self.backend.run([_FAIL])
        elif self.hold:
            await self.backend.run(progress.history)
        elif (await self.backend.run([*progress.history, _WROTE]))[-1]:
            raise QueryFailed(
                sqlstates.READ_ONLY_TRANSACTION,
                "a statement that set something wrote when it was repeated",
            )

    async def refuse(self, sqlstate: str, text: str) -> None:
        """Fail the statement that was about to run, and with it the transaction."""
        with suppress(QueryFailed):
            await self.backend.run([_FAIL] if self.state is State.OPEN else ())
        self._tell(sqlstate, text)
        raise Interrupted

    async def control(self, statement: Statement) -> bytes:
        """Carry out a statement of transaction control in the client's stead; return its tag."""
        traits, was = statement.traits, self.state
        if traits.kind is Kind.TWO_PHASE:
            await self.backend.run(())
            await self.rollback()
            await self.refuse(
                sqlstates.CHECK_VIOLATION, "a gated transaction cannot be prepared; use COMMIT"
            )
        if traits.kind is Kind.RESERVED:
            await self.refuse(
                sqlstates.RESERVED_NAME,
                "savepoint names that begin with statewatch_ are the gate's",
            )
        if traits.kind is Kind.SAVEPOINT:
            await self.refuse(
                sqlstates.NO_ACTIVE_TRANSACTION, "savepoints can only be used in transaction blocks"
            )
        if traits.kind in (Kind.BEGIN, Kind.MODES):
            return await self._begin(statement)
        if was is not State.OPEN:
            if was is State.IDLE:  # it ends the implicit transaction of what came before it
                self.wrap()
            await self.backend.run(())
            if traits.chain:
                await self.refuse(
                    sqlstates.NO_ACTIVE_TRANSACTION,
                    "AND CHAIN can only be used in transaction blocks",
                )
            self._client.report(
                "WARNING", sqlstates.NO_ACTIVE_TRANSACTION, "there is no transaction in progress"
            )
        begin, held = self.progress.begin, self.hold is not None
        committing = traits.kind is Kind.COMMIT and not self.progress.failed
        chain = traits.chain and not held
        await (self.commit(chain=chain) if committing else self.rollback(chain=chain))
        if traits.chain:
            if held:
                await self.backend.run([RawStep(wire.definition(begin.text)) if begin else _BEGIN])
            self.state, self.progress.begin = State.OPEN, begin
        return b"COMMIT" if committing else b"ROLLBACK"

    async def rollback(self, *, chain: bool = False) -> None:
        steps = [Step("rollback and chain") if chain else _ROLLBACK]
        while True:
            try:
                await self.backend.run(self._turn_steps.rollback if self.hold else steps)
                break
            except QueryFailed as failure:
                if (
                    failure.sqlstate != sqlstates.QUERY_CANCELED
                ):  # a stray cancel is no reason to give up
                    raise ConnectionError("cannot roll back") from failure
        self._finished()

    async def commit(self, *, chain: bool = False) -> None:
        """Judge, then commit. If that is refused or fails: roll back, and raise Interrupted."""
        progress, held = self.progress, self.hold is not None
        try:
            refusal = await self._judge_and_commit(chain)
        except Interrupted:
            # Normally the client's error has kept the rows from being taken. If it has not,
            # the guard is off, and the client must not get the transaction back.
            if self.backend.status != wire.IN_TRANSACTION:
                raise
        except ClientsError as failure:
            self._client.retract(refused=False)
            self._client.write_soon(failure.report)
            self.saw_error(failure.sqlstate)
        except QueryFailed as failure:
            state = failure.sqlstate
            structlog.get_logger().warning("commit failed in the gate", sqlstate=state)
            cause = _CAUSES.get(state, f"SQLSTATE {state} stopped the commit before it was judged")
            self._client.retract(refused=True)
            self._tell(
                state if is_transient(state) else sqlstates.CHECK_VIOLATION,
                f"nothing was saved: {cause}",
            )
        else:
            if refusal is None:
                self._finished()
                if held and progress.has_settings:
                    await self._turn_steps.keep_settings(progress.history)
                return
            self._client.retract(refused=True)
            more = {"n": refusal.rule} if refusal.rule else {}
            self._tell(refusal.sqlstate, f"nothing was saved. {refusal.reason}", **more)
        finally:
            self._client.set_judging(False)
        if self.backend.status == wire.IDLE:
            self._finished()
        else:
            await self.rollback()
        raise Interrupted

    def abandon(self) -> None:
        """The session is over."""
        if self.hold:  # with a turn that was neither judged nor rolled back
            self.hold.lose("one of its connections broke off")
        self._finished()
        self._client.own.close()

    async def _judge_and_commit(self, chain: bool) -> Refusal | None:
        progress, trusted = self.progress, self._client.own.steps.trusted
        ending = self._turn_steps.commit if self.hold else _ending(chain, sealed=not trusted)
        transaction = self._services.transaction(self.backend, ending)
        answer: list[bytes] = []
        if progress.must_judge or self.hold:
            # In a turn that is read-only, the flush would fail on the run's own guard.
            flush = not self.hold and (self._flush_first or not trusted)
            answer = await transaction.take(flush=flush)
            self._flush_first = transaction.flushed
        self._client.set_judging(True)
        captured = await transaction.captured(answer)
        if not (captured.changes or captured.blind_spots):
            await transaction.commit(b"")
            return None
        claim = progress.claim
        claim.live = claim.live or self._turn_of
        if self._writes.tagged and not (claim.live or claim.run_id):
            claim.run_id = transaction.run_setting
        captured.statements = list(progress.fingerprints)
        return await self._writes.commit(claim, captured, transaction, held=self.hold is not None)

    async def _begin(self, statement: Statement) -> bytes:
        traits = statement.traits
        if self.progress.failed:
            await self.refuse(
                sqlstates.IN_FAILED_TRANSACTION, "the transaction is aborted; roll it back"
            )
        steps: list[Step | RawStep] = [RawStep(wire.definition(statement.text))]
        if self.hold:  # whose isolation level is set
            steps = [READ_ONLY] if traits.read_only else []
        try:
            await self.backend.run(steps)
        except QueryFailed as failure:
            await self.refuse(failure.sqlstate, str(failure))
        self.progress.note(statement, None)
        if traits.kind is Kind.MODES:
            return b"SET"
        if self.state is State.OPEN:
            self._client.report(
                "WARNING",
                sqlstates.ACTIVE_TRANSACTION,
                "there is already a transaction in progress",
            )
        self.state = State.OPEN
        return b"BEGIN" if traits.verb == b"begin" else b"START TRANSACTION"

    def _held_run(self, statement: Statement, in_block: bool = False) -> LiveRun | None:
        if statement.traits.kind is Kind.OUTSIDE and self.state is State.IDLE and not in_block:
            return None
        live = self._writes.run_now(self.progress.claim)
        return live if live and live.hold else None

    async def _enter(self, live: LiveRun, read_only: bool | None) -> None:
        assert isinstance(live.hold, HeldBackend)
        steps = await self._turn_steps.begin(read_only)
        self.backend = await live.hold.enter(self._guest)
        self.hold, self._turn_of, self.state = live.hold, live, State.WRAPPED
        self._client.listen_to(self.backend)
        await self.backend.run(steps)

    def _finished(self) -> None:
        self.state, self.progress = State.IDLE, Progress(Claim(self._run_id, self._workflow))
        if self.hold:
            self.backend = self._client.own
            self._client.listen_to(self.backend)
            self._client.announce_own_settings()
            self.hold.leave()
            self.hold = self._turn_of = None

    def _tell(self, sqlstate: str, text: str, **more: str) -> None:
        self._client.report("ERROR", sqlstate, f"statewatch: {text}", **more)
        self.saw_error(sqlstate)


def _ending(chain: bool, *, sealed: bool) -> Ending:
    """`sealed` keeps code that the client left to run at commit from writing to any table."""
    if not sealed:
        return Ending([_CHAINED if chain else _COMMIT])
    if not chain:
        return Ending([READ_ONLY, _COMMIT])
    return Ending([READ_ONLY, _CHAINED, Step("set transaction read write")])
