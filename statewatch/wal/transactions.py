"""Gathering the stream's messages into transactions, in bounded memory, and parsing no row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from statewatch.config.settings import Limits
from statewatch.wal import pgoutput
from statewatch.wal.pgoutput import KIND, RELATION_ID, Shape

TAG = b"statewatch"
# A tag may follow the rows, so this much of any transaction waits for one.
UNTAGGED_BYTES = 16 << 20
_ROW_BYTES = 48  # what keeping a message takes beyond its length
_ROWS_PER_RECORD = 3  # a transaction may write a record several times
_ROW_KINDS = (pgoutput.INSERT, pgoutput.UPDATE, pgoutput.DELETE)


@dataclass(slots=True, eq=False)
class Transaction:
    """One that has committed, or a piece of a large one."""

    position: int  # of its commit
    xid: int
    rows: dict[Shape, list[bytes]] = field(default_factory=dict)
    truncated: Sequence[Shape] = ()
    is_tagged: bool = False
    run_ids: Sequence[str] = ()  # of the runs here that its tags name
    is_whole: bool = True  # otherwise it was too large, or is not the business of one run here


class Assembler:
    def __init__(self, limits: Limits, is_watched: Callable[[str], bool]) -> None:
        self.passed = 0  # every commit before this position has been handed on
        self.latest = 0  # the position of the last commit whose transaction has begun to arrive
        self.owes_answer = False
        self.mistagged: set[str] = set()  # runs that a message outside any transaction named
        self._limits, self._is_watched = limits, is_watched
        self._shapes: dict[bytes, Shape] = {}  # by relation id
        self._descriptions: dict[bytes, bytes] = {}  # likewise, as they were sent
        self._current: Transaction | None = None  # None also while one is skipped
        self._first_tag = ""  # of the current one
        self._keeps_rows = False
        self._bytes = self._rows = 0  # that the current one has kept

    def add(self, messages: Iterable[bytes], *, skip: bool) -> list[Transaction]:
        """Those that are complete now. With `skip`, none that begins here is of any interest."""
        done: list[Transaction] = []
        for message in messages:
            if message[0] == pgoutput.KEEPALIVE:
                position, asks = pgoutput.keepalive(message)
                self.passed = max(self.passed, position)
                self.owes_answer |= asks
            elif (kind := message[KIND]) in _ROW_KINDS:
                if self._keeps_rows and self._current:
                    self._add_row(self._current, message, done)
            elif kind == pgoutput.BEGIN:
                self.latest, xid = pgoutput.begin(message)
                self._begin(None if skip else Transaction(self.latest, xid))
            elif kind == pgoutput.COMMIT:
                self.passed = pgoutput.end_of_commit(message)
                if self._current:
                    done.append(self._current)
                self._current = None
            elif kind == pgoutput.RELATION:
                self._describe(message)
            elif kind == pgoutput.MESSAGE:
                self._add_tag(pgoutput.emitted(message))
            elif kind == pgoutput.TRUNCATE and self._current:
                shapes = (self._shapes[each] for each in pgoutput.truncated(message))
                self._current.truncated = list({*self._current.truncated, *shapes})
        return done

    def _begin(self, transaction: Transaction | None) -> None:
        self._current, self._keeps_rows = transaction, True
        self._bytes = self._rows = 0

    def _add_row(self, current: Transaction, message: bytes, done: list[Transaction]) -> None:
        current.rows.setdefault(self._shapes[message[RELATION_ID]], []).append(message)
        self._bytes += len(message) + _ROW_BYTES
        self._rows += 1
        if not current.is_tagged:
            if self._bytes > UNTAGGED_BYTES:
                current.is_whole = False
                done.append(current)
                self._begin(Transaction(current.position, current.xid, is_whole=False))
        elif (
            self._bytes > self._limits.commit_bytes
            or self._rows > self._limits.run_records * _ROWS_PER_RECORD
        ):
            self._drop_rows(current)

    def _drop_rows(self, current: Transaction) -> None:
        current.rows, current.is_whole, self._keeps_rows = {}, False, False

    def _describe(self, message: bytes) -> None:
        """It comes again after each vacuum, mostly with no news."""
        relation, description = message[RELATION_ID], message[KIND:]
        if self._descriptions.get(relation) != description:
            self._descriptions[relation] = description
            self._shapes[relation] = pgoutput.shape(message)

    def _add_tag(self, emitted: pgoutput.LogicalMessage) -> None:
        if emitted.prefix != TAG:
            return
        run_id, current = emitted.content.decode(errors="replace"), self._current
        is_ours = self._is_watched(run_id)
        if not emitted.is_transactional:
            self.mistagged.update([run_id] * is_ours)
        elif current and run_id:  # an empty tag names no run
            if is_ours and run_id not in current.run_ids:
                current.run_ids = [*current.run_ids, run_id]
            if not current.is_tagged:
                self._first_tag = run_id
            current.is_tagged = True
            if not (is_ours and current.is_whole and run_id == self._first_tag):
                self._drop_rows(current)
