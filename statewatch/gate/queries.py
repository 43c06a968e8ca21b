"""A Query message that the gate has to stop in: it writes outside a block, or it commits."""

from collections.abc import Iterator, Sequence

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.gate import wire
from statewatch.gate.backend import Watched
from statewatch.gate.client import ClientEnd
from statewatch.gate.moving import Mover
from statewatch.gate.prepared import PreparedStatements
from statewatch.gate.statements import CONTROL, ENDS, ClientStatement, Nature
from statewatch.gate.states import Block
from statewatch.gate.steps import RawStep, Step
from statewatch.gate.transactions import Transactions

_MOST_BLANKS = 8192


class QueryRun:
    """Sends the string in pieces, cut where a transaction ends, as if it had gone whole."""

    def __init__(
        self, client: ClientEnd, tx: Transactions, mover: Mover, prepared: PreparedStatements
    ) -> None:
        self._client, self._tx, self._mover, self._prepared = client, tx, mover, prepared
        self._sent = 0  # characters of the string so far

    async def run(self, sql: bytes, statements: Sequence[ClientStatement]) -> None:
        tx = self._tx
        self._prepared.by_name.pop(b"", None)  # as a Query does, even one that is never sent
        transactions = list(_cut(statements, after=ENDS))
        for number, statements_of_one in enumerate(transactions):
            await self._mover.move_for_all(statements_of_one)
            controlled = self._controlled(statements_of_one)
            pieces = list(_cut(statements_of_one, around=controlled))
            # In a held run the gate carries out BEGIN too, before PostgreSQL has seen the rest.
            acts_early = len(transactions) > 1 or (tx.hold is not None and len(pieces) > 1)
            if number == 0 and acts_early and await self._is_malformed(sql):
                await self._send([statements[0]._replace(text=sql)], last=False)
                break
            for piece in pieces:
                if piece[0].traits.kind in controlled:
                    self._client.write_soon(wire.complete(await tx.control(piece[0])))
                    self._sent += _characters(piece[0].text)
                else:
                    last = piece is pieces[-1] and statements_of_one is transactions[-1]
                    await self._send(piece, last=last)
        if tx.block.now is Block.WRAPPED:
            await tx.commit()

    def _controlled(self, statements: Sequence[ClientStatement]) -> Sequence[Nature]:
        """The kinds of statement that the gate carries out itself."""
        kinds = CONTROL if self._tx.hold else ENDS
        opening = (
            s.traits.kind for s in statements if s.traits.kind in (Nature.BEGIN, Nature.SAVEPOINT)
        )
        if self._tx.block.now is not Block.OPEN and next(opening, None) is Nature.SAVEPOINT:
            return (*kinds, Nature.SAVEPOINT)  # to refuse it: the block that it needs is the gate's
        return kinds

    async def _send(self, piece: Sequence[ClientStatement], *, last: bool) -> None:
        tx, backend = self._tx, self._tx.backend
        kinds = [statement.traits.kind for statement in piece]
        writes = any(tx.writes(statement.traits) for statement in piece)
        if tx.block.now is Block.IDLE and kinds[0] is not Nature.BEGIN and (writes or not last):
            tx.wrap()
        request = Watched(until_ready=True, adopts=tx.block.now is Block.WRAPPED)
        for statement in piece:
            tx.note(statement)
            if statement.traits.prepared is not None:
                request.undo = self._prepared.follow_sql(backend, statement)
        copies = any(statement.traits.verb == b"copy" for statement in piece)
        if copies:
            await backend.drain()
        text = b"".join(statement.text for statement in piece)
        # Blanks stand for what has been sent, so that an error points at the right place.
        blanks = b" " * self._sent if self._sent < _MOST_BLANKS else b""
        self._sent += 0 if last else _characters(text)
        self._prepared.forget_unnamed(backend)
        backend.send(wire.query(blanks + text), request)
        if copies:  # nothing of the gate's may get among the data
            await backend.drain()
        if last and tx.block.now is Block.WRAPPED and Nature.BEGIN not in kinds:
            return  # the commit joins this flight
        try:
            await backend.run(())
        finally:
            if request.began or tx.block.now is not Block.WRAPPED:
                tx.follow_backend()
        self._client.release()

    async def _is_malformed(self, sql: bytes) -> bool:
        """PostgreSQL runs nothing of a string with a syntax error, not even what comes before."""
        tx = self._tx
        # A transaction that has failed needs no savepoint to protect it, and can have none.
        in_block = tx.block.now is not Block.IDLE and not tx.progress.failed
        guard = [Step("savepoint statewatch_syntax")] * in_block
        malformed = False
        try:
            await tx.backend.run([*guard, RawStep(wire.definition(sql), parse_only=True)])
        except QueryFailed as failure:
            # That routine's one complaint comes after parsing: there are several statements.
            malformed = (
                failure.sqlstate == sqlstates.SYNTAX_ERROR
                and failure.routine != "exec_parse_message"
            )
        if in_block:
            await tx.backend.run(
                [Step("rollback to statewatch_syntax"), Step("release statewatch_syntax")]
            )
        return malformed


def _characters(text: bytes) -> int:
    return len(text.decode(errors="replace"))


def _cut(
    statements: Sequence[ClientStatement],
    after: Sequence[Nature] = (),
    around: Sequence[Nature] = (),
) -> Iterator[list[ClientStatement]]:
    piece: list[ClientStatement] = []
    for statement in statements:
        kind = statement.traits.kind
        if kind in around and piece:
            yield piece
            piece = []
        piece.append(statement)
        if kind in after or kind in around:
            yield piece
            piece = []
    if piece:
        yield piece
