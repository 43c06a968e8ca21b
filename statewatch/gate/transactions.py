"""The transaction that a client is in: how it begins, what it has done, and how it ends."""

from contextlib import suppress
from dataclasses import replace

import structlog

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.gate import wire
from statewatch.gate.backend import Backend, ClientsError, Interrupted
from statewatch.gate.client import ClientEnd
from statewatch.gate.held import HeldBackend
from statewatch.gate.judged import CommitSteps
from statewatch.gate.pending import Proposal
from statewatch.gate.progress import Progress
from statewatch.gate.services import Services
from statewatch.gate.statements import QUERY_VERBS, ClientStatement, Nature, Traits
from statewatch.gate.states import Block, Event, new_block
from statewatch.gate.steps import RawStep, Step
from statewatch.gate.visit import READ_ONLY, Unsupported, VisitSteps
from statewatch.runs.attribution import Claim
from statewatch.runs.live import LiveRun
from statewatch.runs.outcomes import is_transient
from statewatch.runs.refusals import Refusal
from statewatch.runs.turns import Worker

FAIL = Step("release statewatch_refused_a_statement")  # there is no such savepoint
_BEGIN, _ROLLBACK = Step("begin"), Step("rollback")
_COMMIT = Step("commit", clients=True)
_CHAINED = Step("commit and chain", clients=True)

_MOST_ATTEMPTS = 20

# What the client is told instead of the error of one of the gate's own statements.
_CAUSES = {
    sqlstates.QUERY_CANCELED: "the commit was canceled, or timed out",
    sqlstates.CANNOT_CONNECT_NOW: "this sidecar has lost its lease on the ledger; try again",
    sqlstates.READ_ONLY_TRANSACTION: (
        "a transaction that has written cannot be judged once it is read-only"
    ),
}


class Transactions:
    def __init__(
        self, client: ClientEnd, services: Services, settings: dict[str, str], worker: Worker | None
    ) -> None:
        self._client, self._services = client, services
        self._attribution = services.runs.attribution
        # What the connection's options say of every transaction on it.
        self._run_id = settings.get("statewatch.run") or None
        self._workflow = settings.get("statewatch.workflow") or None
        self._worker = worker  # as which it has logged in
        self._flush_first = False  # its transactions tend to have deferred triggers
        self.visit_steps = VisitSteps(client.own, settings)
        # The writing statements since the last ReadyForQuery, should the grants refuse one.
        self._attempted: dict[str, None] = {}
        self.block = new_block()
        self.progress = Progress(self._new_claim())
        # Where its statements go: to its own backend, or to that of the run which it is visiting.
        self.backend = client.own
        self.visited: LiveRun | None = None
        self.hold: HeldBackend | None = None

    @property
    def status(self) -> int:
        """For ReadyForQuery."""
        return self.backend.status if self.block.now is Block.OPEN else wire.IDLE

    def writes(self, traits: Traits) -> bool:
        if traits.kind is Nature.WRITE:
            return True
        # A query can reach a function without naming it. The guard would refuse what that
        # writes, but tables without capture have no guard.
        database = self._services.database
        if database.reads_may_write or database.unwatched or not self._client.own.steps.trusted:
            return traits.verb in QUERY_VERBS
        return False

    def note(self, statement: ClientStatement, replay: tuple[bytes, bytes] | None = None) -> None:
        """Before a statement runs. `replay` is its definition and arguments, if it has any."""
        traits, progress = statement.traits, self.progress
        if (gate_use := self._services.runs.gate_use).watched:
            gate_use.saw_sql(self._run())
        if traits.taints:
            self._client.own.steps.trusted = False
        if self.writes(traits):
            self._attribution.pin(progress.claim, self.visited)
            progress.note_write(statement)
        self.note_attempt(traits)
        if self.hold:
            self.hold.note(self._client, statement)
        if traits.is_ordinary and not traits.anchors:
            return
        if setting := progress.note(statement, replay):
            self.visit_steps.note(setting)

    def note_attempt(self, traits: Traits) -> None:
        if traits.kind in (Nature.WRITE, Nature.OUTSIDE) and len(self._attempted) < _MOST_ATTEMPTS:
            self._attempted[traits.fingerprint] = None

    def wrap(self) -> None:
        self.backend.precede(_BEGIN)
        self.block.on(Event.GATE_BEGAN)

    def begin_visit(self, live: LiveRun, hold: HeldBackend, backend: Backend) -> None:
        self.visited, self.hold, self.backend = live, hold, backend
        self.block.on(Event.GATE_BEGAN)
        self._client.listen_to(backend)

    def follow_backend(self) -> None:
        """After a ReadyForQuery, outside a wrapped block: the server knows best."""
        status = self.backend.status
        self._attempted.clear()
        self.progress.read_beside = None
        if status == wire.IDLE:
            self._finished()
        else:
            self.block.on(Event.CLIENT_BEGAN)
            self.progress.failed = status == wire.FAILED

    def saw_error(self, sqlstate: str) -> None:
        if live := self._run():
            live.saw_error(sqlstate)
        if sqlstate == sqlstates.INSUFFICIENT_PRIVILEGE and self._attempted:
            claim = replace(self.progress.claim, live=live)
            self._services.soon(self._services.runs.note_denial(claim, list(self._attempted)))
            self._attempted.clear()

    async def recover(self) -> None:
        """After an error that the client has been told of."""
        if not self.backend.is_ready:
            with suppress(Interrupted):
                await self.backend.run(())
        if self.block.now is Block.WRAPPED:
            await self.rollback()
        else:
            self.follow_backend()

    async def refuse(self, sqlstate: str, text: str) -> None:
        """Fail the statement that was about to run, and with it the transaction."""
        with suppress(QueryFailed):
            await self.backend.run([FAIL] if self.block.now is Block.OPEN else ())
        self._tell(sqlstate, text)
        raise Interrupted

    async def control(self, statement: ClientStatement) -> bytes:
        """Carry out a statement of transaction control in the client's stead; return its tag."""
        traits, was = statement.traits, self.block.now
        if traits.kind is Nature.TWO_PHASE:
            await self.backend.run(())
            await self.rollback()
            await self.refuse(
                sqlstates.CHECK_VIOLATION, "a gated transaction cannot be prepared; use COMMIT"
            )
        if traits.kind is Nature.RESERVED:
            await self.refuse(
                sqlstates.RESERVED_NAME,
                "savepoint names that begin with statewatch_ are the gate's",
            )
        if traits.kind is Nature.SAVEPOINT:
            await self.refuse(
                sqlstates.NO_ACTIVE_TRANSACTION, "savepoints can only be used in transaction blocks"
            )
        if traits.kind in (Nature.BEGIN, Nature.MODES):
            return await self._begin(statement)
        if was is not Block.OPEN:
            if was is Block.IDLE:  # it ends the implicit transaction of what came before it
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
        ended, held = self.progress, self.hold is not None
        committing = traits.kind is Nature.COMMIT and not self.progress.failed
        chain = traits.chain and not held
        await (self.commit(chain=chain) if committing else self.rollback(chain=chain))
        if traits.chain:
            if held:
                await self.backend.run(begin_like(ended.begin, read_only=ended.read_only))
            self.block.on(Event.CLIENT_BEGAN)
            self.progress.inherit_modes(ended)
        return b"COMMIT" if committing else b"ROLLBACK"

    async def rollback(self, *, chain: bool = False) -> None:
        steps = [Step("rollback and chain") if chain else _ROLLBACK]
        while True:
            try:
                await self.backend.run(self.visit_steps.rollback if self.hold else steps)
                break
            except QueryFailed as failure:
                # A stray cancel is no reason to give up.
                if failure.sqlstate != sqlstates.QUERY_CANCELED:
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
        except Unsupported as failure:
            self._client.retract(refused=True)
            self._tell(failure.sqlstate, f"nothing was saved: {failure}")
        except QueryFailed as failure:
            state = failure.sqlstate
            self._services.failures.failed(state)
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
                    await self.visit_steps.keep_settings(progress.history)
                return
            self._client.retract(refused=True)
            more = {"n": refusal.rule} if refusal.rule else {}
            self._tell(refusal.sqlstate, refusal.of_sql(), **more)
        finally:
            self._client.set_judging(False)
        if self.backend.status == wire.IDLE:
            self._finished()
        else:
            await self.rollback()
        raise Interrupted

    def abandon(self) -> None:
        """The session is over."""
        if self.hold:  # with a visit that was neither judged nor rolled back
            self.hold.lose("one of its connections broke off")
        self._finished()
        self._client.own.close()

    async def _judge_and_commit(self, chain: bool) -> Refusal | None:
        progress, trusted = self.progress, self._client.own.steps.trusted
        if self.hold:
            effects, deferrable = self.hold.effects, self._services.database.deferrable
            ending = await self.visit_steps.end(self.backend, progress, effects, deferrable)
        else:
            ending = _ending(chain, sealed=not trusted)
        transaction = self._services.transaction(self.backend, ending)
        answer: list[bytes] = []
        if progress.must_judge or self.hold:
            # In a visit that is read-only, the flush would fail on the run's own guard.
            flush = not self.hold and (self._flush_first or not trusted)
            answer = await transaction.take(flush=flush)
            self._flush_first = transaction.flushed
        self._client.set_judging(True)
        captured = await transaction.captured(
            answer, self.visit_steps.large_objects if self.hold else None
        )
        if self.hold and (captured.changes or progress.has_changed_rows):
            self.hold.has_writes = True
        if not (captured.changes or captured.blind_spots or await self._misses_its_hold()):
            await transaction.commit(b"")
            return None
        claim = progress.claim
        claim.live = claim.live or self.visited
        if self._attribution.tags_count and not (claim.live or claim.run_id):
            claim.run_id = transaction.run_setting
        captured.statements = list(progress.fingerprints)
        return await Proposal(self._services, transaction, captured).submit(claim)

    async def _misses_its_hold(self) -> bool:
        """Whether it may have written an excluded table for a held run, but outside of that run."""
        progress, services = self.progress, self._services
        if self.hold or not (services.database.has_excluded_tables and progress.has_changed_rows):
            return False
        return await services.runs.may_be_of_held_run(progress.claim)

    async def _begin(self, statement: ClientStatement) -> bytes:
        traits = statement.traits
        if self.progress.failed:
            await self.refuse(
                sqlstates.IN_FAILED_TRANSACTION, "the transaction is aborted; roll it back"
            )
        steps: list[Step | RawStep] = [RawStep(wire.definition(statement.text))]
        if self.hold:  # a stricter isolation level than its own has been refused
            steps = [READ_ONLY] if traits.read_only else []
        try:
            await self.backend.run(steps)
        except QueryFailed as failure:
            await self.refuse(failure.sqlstate, str(failure))
        self.progress.note(statement, None)
        if traits.kind is Nature.MODES:
            return b"SET"
        if self.block.now is Block.OPEN:
            self._client.report(
                "WARNING",
                sqlstates.ACTIVE_TRANSACTION,
                "there is already a transaction in progress",
            )
        self.block.on(Event.CLIENT_BEGAN)
        return b"BEGIN" if traits.verb == b"begin" else b"START TRANSACTION"

    def _run(self) -> LiveRun | None:
        claim = self.progress.claim
        return claim.live or self.visited or self._attribution.place(claim)

    def _new_claim(self) -> Claim:
        return Claim(run_id=self._run_id, workflow=self._workflow, worker=self._worker)

    def _finished(self) -> None:
        self.block.on(Event.FINISHED)
        self.progress = Progress(self._new_claim())
        self._attempted.clear()
        if self.hold:
            self.backend = self._client.own
            self._client.listen_to(self.backend)
            self._client.announce_own_settings()
            self.hold.leave()
            self.hold = self.visited = None

    def _tell(self, sqlstate: str, text: str, **more: str) -> None:
        self._client.report("ERROR", sqlstate, f"statewatch: {text}", **more)
        self.saw_error(sqlstate)


def begin_like(begin: ClientStatement | None, *, read_only: bool | None) -> list[Step | RawStep]:
    """The steps that begin a block as the client began its own."""
    step = RawStep(wire.definition(begin.text)) if begin else _BEGIN
    return [step, READ_ONLY] if read_only else [step]


def _ending(chain: bool, *, sealed: bool) -> CommitSteps:
    """`sealed` keeps code that the client left to run at commit from writing to any table."""
    if not sealed:
        return CommitSteps([_CHAINED if chain else _COMMIT])
    if not chain:
        return CommitSteps([READ_ONLY, _COMMIT])
    return CommitSteps([READ_ONLY, _CHAINED, Step("set transaction read write")])
