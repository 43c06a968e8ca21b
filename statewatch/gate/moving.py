"""Moving a client's transaction to the run that its next statement belongs to."""

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.gate.backend import Interrupted
from statewatch.gate.client import ClientEnd
from statewatch.gate.held import Guest, HeldBackend
from statewatch.gate.progress import Progress
from statewatch.gate.services import Services
from statewatch.gate.statements import ENDS, ClientStatement, Nature
from statewatch.gate.states import Block, Event
from statewatch.gate.steps import Step
from statewatch.gate.transactions import FAIL, Transactions, begin_like
from statewatch.gate.visit import READ_ONLY
from statewatch.runs.live import LiveRun

_OWN_LOCKS = "select from pg_catalog.pg_locks where pid = pg_catalog.pg_backend_pid() and "
_WROTE = Step(_OWN_LOCKS + "(locktype = 'transactionid' or mode = 'RowExclusiveLock') limit 1")
_WROTE_IN_VISIT = Step(_OWN_LOCKS + "locktype = 'transactionid' offset 1")  # past the run's own


class Mover:
    def __init__(
        self, guest: Guest, client: ClientEnd, tx: Transactions, services: Services
    ) -> None:
        self._guest, self._client, self._tx = guest, client, tx
        self._attribution = services.runs.attribution
        self._held_runs = services.runs.registry.held

    def must_move(self, statement: ClientStatement) -> bool:
        """Take note of the statement's tags, and tell whether `move` has to come before it."""
        tx, progress = self._tx, self._tx.progress
        if statement.trace_id or statement.run:
            self._note_tags(statement)
        if progress.anchored or progress.failed or statement.traits.kind in ENDS:
            return False
        if progress.suspected:
            return self._attribution.place_anew(progress.claim) is not progress.claim.live
        if not (self._held_runs or tx.hold):
            return False
        return self._held_run(statement) is not tx.visited

    async def move(self, statement: ClientStatement | None) -> None:
        """To the backend and the run of the statement, unless the transaction has written.

        Without a statement, to the client's own backend.
        """
        progress = self._tx.progress
        if progress.suspected and not progress.is_spent:
            if await self._has_written(tell=statement is not None):
                progress.anchored = True
                return
            progress.acquit()
        destination = self._held_run(statement) if statement else None
        if destination is not self._tx.visited:
            await self._relocate(statement)

    def _note_tags(self, statement: ClientStatement) -> None:
        claim = self._tx.progress.claim
        claim.trace_id = statement.trace_id or claim.trace_id
        is_literal = statement.run and not statement.run.startswith("$")
        if is_literal and self._attribution.tags_count and not claim.run_id:
            claim.run_id = statement.run

    def _held_run(self, statement: ClientStatement, *, in_block: bool = False) -> LiveRun | None:
        """The held run that the statement has to visit, if any."""
        in_block = in_block or self._tx.block.now is not Block.IDLE
        if statement.traits.kind is Nature.OUTSIDE and not in_block:
            return None
        live = self._attribution.place_anew(self._tx.progress.claim)
        return live if live and live.hold else None

    async def _has_written(self, *, tell: bool) -> bool:
        tx = self._tx
        try:
            [locks] = await tx.backend.run([_WROTE_IN_VISIT if tx.hold else _WROTE])
        except QueryFailed as error:  # a cancel, or the client's own timeout
            if tell:
                await tx.refuse(error.sqlstate, str(error))
            raise Interrupted from None
        return bool(locks)

    async def _relocate(self, statement: ClientStatement | None) -> None:
        """Roll the transaction back where it is, and bring it to the same point elsewhere."""
        tx = self._tx
        if not tx.backend.is_ready:
            await tx.backend.run(())
        was_open, progress = tx.block.now is Block.OPEN, tx.progress
        if tx.block.now is Block.IDLE:
            progress.history.clear()  # its settings have just been committed
        else:
            await tx.rollback()
        tx.progress = progress
        read_only = statement.traits.read_only if statement and not was_open else progress.read_only

        failure = None
        if statement and (live := self._held_run(statement, in_block=was_open)):
            try:
                await self._visit(live, read_only)
            except QueryFailed as error:
                failure = error
        if not tx.hold and (was_open or progress.history):
            begin = begin_like(progress.begin)
            await tx.backend.run([begin, READ_ONLY] if read_only else [begin])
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
        steps = await self._tx.visit_steps.begin(read_only)
        backend = await hold.enter(self._guest)
        self._tx.begin_visit(live, hold, backend)
        await backend.run(steps)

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
