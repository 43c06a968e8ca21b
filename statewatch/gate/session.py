"""What the gate does with each message of a client. `states.py` has the theory."""

from statewatch.gate import wire
from statewatch.gate.backend import EXTENDED, QUERY, SYNC, Request, Watched
from statewatch.gate.client import ClientEnd
from statewatch.gate.prepared import Prepared, PreparedStatements
from statewatch.gate.pump import Pump, Work
from statewatch.gate.queries import QueryRun
from statewatch.gate.services import Services
from statewatch.gate.statements import (
    CONTROL,
    EMPTY,
    ENDS,
    FUNCTION_CALL,
    UNKNOWN,
    ClientStatement,
    Nature,
    analyse,
    bound_run,
)
from statewatch.gate.states import Batch, Block, Event, Flow
from statewatch.gate.steps import PREFIX
from statewatch.gate.tags import cut_tag
from statewatch.runs.turns import Worker

_UNKNOWN = Prepared(UNKNOWN, b"")
_OF_STATEMENT = ord("S")  # in Describe and Close
_NAME_BYTES = 63  # PostgreSQL tells names apart by no more


class Session(Pump):
    def __init__(
        self, client: ClientEnd, services: Services, settings: dict[str, str], worker: Worker | None
    ) -> None:
        super().__init__(client, services, settings, worker)
        self._prepared = PreparedStatements()
        self._last_watched = Watched()  # the latest Execute whose end waits for the commit
        self._handlers |= {
            wire.PARSE: self._parse,
            wire.BIND: self._bind,
            wire.DESCRIBE: self._describe,
            wire.EXECUTE: self._execute,
            wire.CLOSE: self._close,
            wire.SYNC: self._sync,
            wire.FLUSH: self._flush,
            wire.QUERY: self._query,
            wire.FUNCTION_CALL: self._function_call,
        }
        client.shortcut = self._shortcut

    def _shortcut(self, packet: bytes) -> bool:
        """Pass on, in one piece, what the handlers would: a prepared query, write or BEGIN."""
        if (name := wire.run_once(packet)) is None:
            return False
        tx, backend, prepared = self.tx, self.tx.backend, self._prepared.by_name.get(name)
        if not (prepared and backend.is_ready):
            return False
        if self.flow.now is not Flow.READING or self.batch.now is Batch.DISCARDING:
            return False
        statement = prepared.statement
        begins = statement.traits.kind is Nature.BEGIN and tx.block.now is Block.IDLE
        if (
            not (statement.traits.is_ordinary or begins)
            or backend.prepared.get(name) is not prepared
        ):
            return False
        idle_read = tx.block.now is Block.IDLE and not tx.writes(statement.traits)
        if not (idle_read or tx.block.now is Block.OPEN) or self.mover.must_move(statement):
            return False
        tx.note(statement)
        self._portals[b""] = prepared, b""
        self.flow.on(Event.SENT_TO_SERVER)
        backend.send(packet, SYNC)
        backend.flush()
        return True

    def _analyse(self, sql: bytes) -> tuple[ClientStatement, ...]:
        parameters = self.tx.backend.parameters
        standard = parameters.get("standard_conforming_strings") != "off"
        return analyse(sql, standard, parameters.get("client_encoding", "UTF8"))

    # The extended protocol.

    def _parse(self, message: bytes) -> Work | None:
        tx, split = self.tx, message.index(0, 5)
        name, definition = message[5:split][:_NAME_BYTES], message[split + 1 :]
        sql, tag = cut_tag(definition[: definition.index(0)])
        statements = self._analyse(sql)
        statement = statements[0] if statements else EMPTY
        if tag:
            statement = statement._replace(tag=tag)
        # Preparing alone begins no visit to a held run, unless it may name a temporary table there.
        runs_now = self._next_is(wire.BIND) or not self.client.own.steps.trusted
        if runs_now and self.mover.must_move(statement):
            return self._again_after(self.mover.move(statement), message)
        tx.note_attempt(statement.traits)  # a schema's grants refuse it here already
        if name.startswith(PREFIX):
            self.client.own.steps.trusted = False
        is_rewritten = statement.is_rewritten and len(statements) == 1
        if is_rewritten or tag:
            text = statement.text if is_rewritten else sql
            definition = text + definition[definition.index(0) :]
            message = wire.parse(name, definition)
        undo = self._prepared.change(tx.backend, name, Prepared(statement, definition))
        tx.backend.send(message, Request(undo=undo))
        return None

    def _bind(self, message: bytes) -> Work | None:
        tx, split = self.tx, message.index(0, 5)
        name = message[split + 1 : message.index(0, split + 1)][:_NAME_BYTES]
        prepared = self._prepared.by_name.get(name, _UNKNOWN)
        statement = prepared.statement
        if statement.run and statement.run[0] == "$":
            statement = bound_run(statement, _arguments(message))
        if portal := message[5:split][:_NAME_BYTES]:  # it would anchor the transaction outside
            tx.progress.read_beside = None
        if self.mover.must_move(statement):
            return self._again_after(self.mover.move(statement, alone=not portal), message)
        traits, backend = statement.traits, tx.backend
        if tx.block.now is Block.IDLE and tx.writes(traits) and not traits.needs_block:
            tx.wrap()
        if portal:
            tx.progress.anchored = True
        if prepared is _UNKNOWN:  # perhaps one of the gate's own, which Bind would plan anew
            self.client.own.steps.trusted = False
        self._prepared.bring(backend, name)
        if traits.prepared and traits.verb == b"execute":
            self._prepared.bring(backend, traits.prepared)
        self._portals[portal] = prepared, message
        backend.send(message, EXTENDED)
        return None

    def _describe(self, message: bytes) -> Work | None:
        tx = self.tx
        name = message[6:-1][:_NAME_BYTES]
        if message[5] == _OF_STATEMENT:
            if name.startswith(PREFIX):
                self.client.own.steps.trusted = False
            self._prepared.bring(tx.backend, name)
        elif name not in self._portals and self.mover.must_move(EMPTY):  # a cursor
            return self._again_after(self.mover.move(EMPTY), message)
        tx.backend.send(message, EXTENDED)
        return None

    def _execute(self, message: bytes) -> Work | None:
        tx = self.tx
        prepared, bind = self._portals.get(message[5:-5][:_NAME_BYTES]) or (None, b"")
        if prepared is None:  # a cursor, which was noted when it was declared
            if self.mover.must_move(EMPTY):
                return self._again_after(self.mover.move(EMPTY), message)
            tx.backend.send(message, EXTENDED)
            return None
        statement = prepared.statement
        traits, request = statement.traits, EXTENDED
        kind = traits.kind
        if kind in CONTROL or (kind is Nature.SAVEPOINT and tx.block.now is Block.WRAPPED):
            if not self._can_pass(statement, then_ready=self._next_is(wire.SYNC)):
                return self._recovering(self._control(statement), in_batch=True)
            if kind is Nature.BEGIN:
                tx.block.on(Event.CLIENT_BEGAN)
        if kind is Nature.SETTING or traits.calls_set_config:
            tx.note(statement, (prepared.definition, _arguments(bind)))
        else:
            tx.note(statement)
        if traits.prepared is not None:
            request = Request(undo=self._prepared.follow_sql(tx.backend, statement))
        if tx.block.now is Block.WRAPPED:
            request = self._last_watched = Watched(undo=request.undo)
        tx.backend.send(message, request)
        return tx.backend.drain() if traits.verb == b"copy" else None

    def _close(self, message: bytes) -> None:
        name, request = message[6:-1][:_NAME_BYTES], EXTENDED
        if message[5] == _OF_STATEMENT:
            request = Request(undo=self._prepared.change(self.tx.backend, name, None))
        self.tx.backend.send(message, request)

    def _flush(self, message: bytes) -> None:
        self._last_watched.withholds = False  # the client waits for it before it will commit
        self.client.release()
        self.client.write(b"")
        if not self.tx.backend.is_ready:
            self.tx.backend.send(message)

    def _sync(self, message: bytes) -> Work | None:
        tx = self.tx
        self.batch.on(Event.SYNC)
        if tx.block.now is Block.WRAPPED:
            return self._answering(tx.commit())
        if tx.backend.is_ready:
            self._say_ready()
            return None
        self.flow.on(Event.SENT_TO_SERVER)
        tx.backend.send(message, SYNC)
        return None

    def _can_pass(self, statement: ClientStatement, *, then_ready: bool) -> bool:
        """Whether a statement of transaction control can simply go to the server."""
        tx, traits = self.tx, statement.traits
        if tx.hold or (tx.block.now is Block.WRAPPED and traits.kind is not Nature.MODES):
            return False
        if traits.kind not in ENDS:
            return True
        judged = tx.progress.must_judge and traits.kind is not Nature.ROLLBACK
        return not judged and (traits.kind is Nature.TWO_PHASE or (then_ready and not traits.chain))

    async def _control(self, statement: ClientStatement) -> None:
        self.client.write_soon(wire.complete(await self.tx.control(statement)))

    async def _again_after(self, work: Work, message: bytes) -> None:
        await self._recovering(work, in_batch=True)
        self.client.inbox.appendleft(message)

    # The simple protocol.

    def _query(self, message: bytes) -> Work | None:
        tx = self.tx
        if tx.backend.pending:  # an error in the batch before it would make the server skip it
            return self._again_after(tx.backend.drain(), message)
        sql, tag = cut_tag(message[5:-1])
        statements = self._analyse(sql) or (EMPTY._replace(text=sql),)
        if tag:
            statements = tuple(statement._replace(tag=tag) for statement in statements)
            message = wire.query(sql)
        if not all(self._is_simple(statement, len(statements) == 1) for statement in statements):
            in_pieces = QueryRun(self.client, tx, self.mover, self._prepared)
            return self._answering(in_pieces.run(sql, statements))
        for statement in statements:
            tx.note(statement)
        self._prepared.forget_unnamed(tx.backend)
        self.flow.on(Event.SENT_TO_SERVER)
        tx.backend.send(message, QUERY)
        return None

    def _is_simple(self, statement: ClientStatement, alone: bool) -> bool:
        tx, traits = self.tx, statement.traits
        if (
            self.mover.must_move(statement)
            or tx.block.now is Block.WRAPPED
            or traits.prepared is not None
            or statement.is_rewritten
        ):
            return False
        if traits.kind in CONTROL:
            if traits.kind in ENDS and not alone:
                return False
            return self._can_pass(statement, then_ready=alone)
        return tx.block.now is Block.OPEN or not tx.writes(traits) or (alone and traits.needs_block)

    def _function_call(self, message: bytes) -> Work | None:
        async def call() -> None:
            tx = self.tx
            if self.mover.must_move(FUNCTION_CALL):
                await self.mover.move(FUNCTION_CALL)
            if tx.block.now is Block.IDLE:
                tx.wrap()
            tx.note(FUNCTION_CALL)
            tx.backend.send(message, Watched(until_ready=True))
            await (tx.commit() if tx.block.now is Block.WRAPPED else tx.backend.run(()))

        if self.tx.backend.pending:
            return self._again_after(self.tx.backend.drain(), message)
        return self._answering(call())


def _arguments(bind: bytes) -> bytes:
    return bind[5:].split(b"\0", 2)[2]
