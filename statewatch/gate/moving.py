"""Moving a client's transaction to the run that its next statement belongs to.

A handler asks `must_move`, awaits `move`, and then meets its message again. So `move` has to settle
whatever made `must_move` say yes, in one of five ways: it acquits the transaction, anchors it,
lets the statement read beside the run, relocates it, or refuses the statement.
"""

from collections.abc import Mapping, Sequence

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.gate.backend import Interrupted
from statewatch.gate.client import ClientEnd
from statewatch.gate.effects import SessionEffects
from statewatch.gate.held import NO_COMMIT, Guest, HeldBackend
from statewatch.gate.judged import COUNT_LARGE_OBJECTS
from statewatch.gate.obstacles import (
    STRANDED,
    avoids_tables_of,
    is_only_session_lock,
    obstacle_to_visit,
    session_lock_among,
)
from statewatch.gate.progress import Progress
from statewatch.gate.services import Services
from statewatch.gate.statements import ENDS, QUERY_VERBS, ClientStatement, Nature
from statewatch.gate.states import Block, Event
from statewatch.gate.steps import Step
from statewatch.gate.transactions import FAIL, Transactions, begin_like
from statewatch.gate.waits import HELD_MARK
from statewatch.runs.live import LiveRun

_OWN_LOCKS = "select from pg_catalog.pg_locks where pid = pg_catalog.pg_backend_pid() and "
_WRITE_LOCK = "locktype = 'transactionid' or mode = 'RowExclusiveLock'"
_WROTE = Step(f"{_OWN_LOCKS} ({_WRITE_LOCK}) limit 1")


class Mover:
    def __init__(
        self, guest: Guest, client: ClientEnd, tx: Transactions, services: Services
    ) -> None:
        self._guest, self._client, self._tx = guest, client, tx
        self._services = services
        self._attribution = services.runs.attribution
        self._held_runs = services.runs.registry.held

    def must_move(self, statement: ClientStatement) -> bool:
        """Take note of the statement's tags, and tell whether `move` has to come before it."""
        tx, progress = self._tx, self._tx.progress
        if statement.tag or statement.trace_id or statement.run:
            self._note_tags(statement)
        may_visit = self._held_runs or tx.hold
        if not (may_visit or (progress.suspected and self._run_has_changed())):
            return False
        if progress.failed or statement.traits.kind in ENDS:
            return False
        if self._obstacle(statement):
            return True
        if progress.anchored or statement == progress.read_beside:
            return False
        if progress.suspected and self._run_has_changed():
            return True
        return self._held_run(statement) is not tx.visited

    async def move(self, statement: ClientStatement | None, *, alone: bool = True) -> None:
        """To the backend and the run of the statement, unless the transaction has written.

        Without a statement, to the client's own backend. Unless it is `alone`, others will follow
        it there unasked.
        """
        tx = self._tx
        if await self._is_free(tell=statement is not None):
            destination = self._held_run(statement) if statement else None
            if (
                statement
                and destination
                and alone
                and await self._reads_beside(statement, destination)
            ):
                tx.progress.read_beside = statement
            elif destination is not tx.visited:
                await self._relocate(statement)
        if statement:
            await self._refuse_obstacle(statement)

    async def move_for_all(self, statements: Sequence[ClientStatement]) -> None:
        """For statements that will be sent together."""
        if not [statement for statement in statements if self.must_move(statement)]:
            return
        visiting = (statement for statement in statements if self._held_run(statement))
        leading = session_lock_among(statements) or next(visiting, statements[0])
        await self.move(leading, alone=len(statements) == 1)
        named = None
        for statement in statements:
            named = statement.traits.isolation or named
            await self._refuse_obstacle(statement, named)

    def _run_has_changed(self) -> bool:
        claim = self._tx.progress.claim
        if claim.writers and claim.run_id != claim.writers[0]:  # neither need be open here
            return True
        return self._attribution.place_anew(claim) is not claim.live

    def _obstacle(self, statement: ClientStatement, isolation: str | None = None) -> str | None:
        """`isolation` is what a statement that is sent along with it will ask for."""
        tx = self._tx
        if tx.hold is None:
            return STRANDED if self._is_stranded(statement) else None
        others_inserted = tx.hold.last_to_insert not in (None, self._client)
        isolation = isolation or tx.progress.isolation or tx.visit_steps.default_isolation
        return obstacle_to_visit(statement.traits, isolation, others_inserted=others_inserted)

    def _is_stranded(self, statement: ClientStatement) -> bool:
        """Whether it is a held run's query, in a transaction that cannot see the run's writes."""
        progress = self._tx.progress
        if not progress.anchored or statement.traits.verb not in QUERY_VERBS:
            return False
        live = self._held_run(statement)
        if live is None or progress.claim.live not in (None, live):
            return False
        return isinstance(live.hold, HeldBackend) and live.hold.has_writes

    async def _refuse_obstacle(
        self, statement: ClientStatement, isolation: str | None = None
    ) -> None:
        if obstacle := self._obstacle(statement, isolation):
            await self._tx.refuse(sqlstates.FEATURE_NOT_SUPPORTED, obstacle)

    def _note_tags(self, statement: ClientStatement) -> None:
        claim, tag = self._tx.progress.claim, statement.tag
        if tag and (tag.has_key or self._attribution.tags_count):
            if statement.traits.kind not in ENDS:
                self._tx.progress.follow(tag)
            if tag.run_id:  # what the statement itself says may be a model's
                self._services.saw_tagged_run()
                return
        claim.trace_id = statement.trace_id or claim.trace_id
        is_literal = statement.run and not statement.run.startswith("$")
        if is_literal and self._attribution.tags_count and not claim.run_id:
            claim.run_id = statement.run

    def _held_run(self, statement: ClientStatement, *, in_block: bool = False) -> LiveRun | None:
        """The held run that the statement has to visit, if any."""
        in_block = in_block or self._tx.block.now is not Block.IDLE
        traits = statement.traits
        if (traits.kind is Nature.OUTSIDE and not in_block) or is_only_session_lock(traits):
            return None
        live = self._attribution.place_anew(self._tx.progress.claim)
        return live if live and live.hold and live.takes_writes else None

    async def _is_free(self, *, tell: bool) -> bool:
        """Whether it can move. If it may have written or locked something, the server is asked."""
        tx, progress = self._tx, self._tx.progress
        if progress.is_spent:
            return True
        if progress.anchored or not progress.suspected:
            return not progress.anchored
        try:
            effects = tx.hold.effects if tx.hold else await self._function_effects()
            [locks] = await tx.backend.run([_anchoring_locks(progress, effects, bool(tx.hold))])
        except QueryFailed as error:  # a cancel, or the client's own timeout
            if tell:
                await tx.refuse(error.sqlstate, str(error))
            raise Interrupted from None
        if locks or (tx.hold and progress.locks_rows):
            progress.anchored = True
        else:
            progress.acquit()
        return not progress.anchored

    async def _function_effects(self) -> SessionEffects:
        """They matter only to a transaction that could move into a held run."""
        return await self._services.routines.effects() if self._held_runs else SessionEffects()

    async def _reads_beside(self, statement: ClientStatement, live: LiveRun) -> bool:
        """Whether it need not wait for another client's visit, as it would not in a plain run.

        That is so if it gets the same answer outside the run's transaction.
        """
        tx, hold, traits = self._tx, live.hold, statement.traits
        assert isinstance(hold, HeldBackend)
        if tx.hold or not hold.is_visited:
            return False
        if traits.kind in (Nature.BEGIN, Nature.MODES) or traits.verb in (b"set", b"reset"):
            return True
        if traits.kind is not Nature.READ or traits.prepared is not None:
            return False
        if not hold.has_writes:
            return True
        if self._services.database.reads_may_write or not tx.backend.is_ready:
            return False
        return await avoids_tables_of(hold.pid, tx.backend, statement)

    async def _relocate(self, statement: ClientStatement | None) -> None:
        """Roll the transaction back where it is, and bring it to the same point elsewhere."""
        tx = self._tx
        if not tx.backend.is_ready:
            await tx.backend.run(())
        was_open, progress = tx.block.now is Block.OPEN, tx.progress
        was_in_block, effects = tx.block.now is not Block.IDLE, SessionEffects()
        if not was_in_block:
            progress.history.clear()  # its settings have just been committed
        else:
            left: Mapping[str, str] = {}
            if progress.must_judge and not progress.failed:  # it may have called a function
                effects = tx.hold.effects if tx.hold else await self._function_effects()
                left = await tx.visit_steps.settings_of(tx.backend, effects | progress.effects)
            await tx.rollback()
            await tx.visit_steps.carry(left, progress, effects, at_commit=False)
        tx.progress = progress
        read_only = statement.traits.read_only if statement and not was_open else progress.read_only

        failure = None
        if statement and (live := self._held_run(statement, in_block=was_in_block)):
            try:
                await self._visit(live, read_only)
            except QueryFailed as error:
                failure = error
        if not tx.hold and (was_open or progress.history):
            await tx.backend.run(begin_like(progress.begin, read_only=read_only))
            tx.block.on(Event.GATE_BEGAN)
        if was_open:
            tx.block.on(Event.CLIENT_BEGAN)

        if failure := failure or await self._repeat(progress):
            if not statement:  # the client has asked nothing that could fail
                self._client.hang_up(failure.sqlstate, str(failure))
            await tx.refuse(failure.sqlstate, str(failure))

    async def _visit(self, live: LiveRun, read_only: bool | None) -> None:
        hold = live.hold
        assert isinstance(hold, HeldBackend)
        visit_steps = self._tx.visit_steps
        hold.effects |= await self._services.routines.effects()
        steps = await visit_steps.begin(read_only, hold.effects)
        backend = await hold.enter(self._guest)
        self._tx.begin_visit(live, hold, backend)
        visit_steps.large_objects = (await backend.run([*steps, COUNT_LARGE_OBJECTS]))[-1]
        if live.premises and not read_only:
            reader = self._services.transaction(backend, NO_COMMIT)
            live.premises.transaction_began(await live.premises.recheck(reader))

    async def _repeat(self, progress: Progress) -> QueryFailed | None:
        """Its settings and savepoints; or its failure, if it had failed."""
        backend = self._tx.backend
        try:
            if progress.failed:
                await backend.run([FAIL])
            elif progress.history and self._tx.hold:
                await backend.run(progress.history)
            elif progress.history and (await backend.run([*progress.history, _WROTE]))[-1]:
                text = "a statement that set something wrote when it was repeated"
                return QueryFailed(sqlstates.READ_ONLY_TRANSACTION, text)
        except QueryFailed as failure:
            return None if progress.failed else failure
        return None


def _anchoring_locks(progress: Progress, effects: SessionEffects, in_visit: bool) -> Step:
    """Finds a row if the transaction has written, or a function may have locked something."""
    if not in_visit:
        # PostgreSQL does not show whether an advisory lock is the transaction's or the session's.
        may_have_locked = effects.locks_transaction and progress.may_have_run_code
        advisory = " or locktype = 'advisory'" if may_have_locked else ""
        return Step(f"{_OWN_LOCKS} ({_WRITE_LOCK}{advisory}) limit 1")
    # The run's earlier visits have left their locks, and taking one of them again leaves no trace.
    signs = ["locktype = 'transactionid'"]
    if effects.locks_rows and not progress.read_only:
        signs.append("mode = 'RowShareLock'")
    if effects.locks_transaction or effects.locks_session:
        signs.append(f"(locktype = 'advisory' and (classid, objid) <> {HELD_MARK})")
    return Step(f"{_OWN_LOCKS} ({' or '.join(signs)}) offset 1")  # past the run's own id
