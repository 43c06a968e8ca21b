"""The states of a session, and every transition between them.

Theory of operation
-------------------

A session joins one client to one connection to PostgreSQL, its *own backend*, and passes messages
through untouched. It steps in for two reasons.

*To judge a commit.* When a transaction that may have written is about to commit, the gate takes
its rows, proposes them to the engine, and sends the COMMIT itself or rolls back. A write outside a
transaction block has no such moment, so the gate *wraps* it in a block of its own.

*To serve a held run.* That run has one backend with one long transaction. A client's transaction
is a savepoint there, which is called a *visit*; there is one visit at a time. A pool may begin a
transaction before the call that uses it, so a transaction *moves* between backends, by being rolled
back and begun again, until something *anchors* it: a write, a lock, a cursor.

Between two Syncs the gate can predict the server's state, because after an error PostgreSQL skips
the gate's messages along with the client's. After a Sync it waits to be told.

Four small machines hold the state, and each moves independently of the others:

    Flow      whether the client's next message can be handled   (pump.py)
    Batch     whether messages are dropped up to the next Sync   (pump.py)
    Block     whose transaction block the backend is in          (transactions.py)
    Writing   whether the transaction may have written           (progress.py)

An event that a state's row lacks is a fault in the gate. It drops the connection, which rolls back.
"""

import enum
from collections.abc import Mapping
from typing import Generic, TypeVar


class Event(enum.StrEnum):
    SENT_TO_SERVER = enum.auto()  # a Query or a Sync was passed on as it was
    SERVER_READY = enum.auto()  # the ReadyForQuery for that has gone to the client
    SERVER_LOST = enum.auto()
    WORK_BEGAN = enum.auto()  # the gate has to wait: to move, or to judge
    WORK_DONE = enum.auto()
    CLIENT_GONE = enum.auto()

    GATE_FAILED_IT = enum.auto()  # the gate gave an error in the middle of a batch
    SYNC = enum.auto()

    GATE_BEGAN = enum.auto()  # a wrapping block, or a visit's savepoint
    CLIENT_BEGAN = enum.auto()  # it said BEGIN, or the server says that it is in a block
    FINISHED = enum.auto()  # committed or rolled back

    MAY_WRITE = enum.auto()  # a statement was sent that is not known to be a read
    WROTE_NOTHING = enum.auto()  # the server was asked, and says so


class Flow(enum.StrEnum):
    READING = enum.auto()  # each message is handled as it comes
    AWAITING = enum.auto()  # messages queue until the server says what state it is in
    WORKING = enum.auto()  # messages queue behind the gate's own work
    ENDED = enum.auto()


_FLOW: Mapping[Flow, Mapping[Event, Flow]] = {
    Flow.READING: {
        Event.SENT_TO_SERVER: Flow.AWAITING,
        Event.WORK_BEGAN: Flow.WORKING,
        Event.SERVER_LOST: Flow.READING,  # the client is hung up on, and leaves in the usual way
    },
    Flow.AWAITING: {
        Event.SERVER_READY: Flow.READING,
        Event.SERVER_LOST: Flow.READING,
    },
    Flow.WORKING: {
        Event.WORK_DONE: Flow.READING,
        Event.SERVER_LOST: Flow.WORKING,  # the work finds that out by itself
        Event.CLIENT_GONE: Flow.ENDED,  # leaving is work too, since a visit must be rolled back
    },
    Flow.ENDED: {
        Event.WORK_DONE: Flow.ENDED,
        Event.SERVER_READY: Flow.ENDED,
        Event.SERVER_LOST: Flow.ENDED,
    },
}


class Batch(enum.StrEnum):
    RUNNING = enum.auto()
    DISCARDING = enum.auto()  # as the server would, had the error been its own


_BATCH: Mapping[Batch, Mapping[Event, Batch]] = {
    Batch.RUNNING: {Event.GATE_FAILED_IT: Batch.DISCARDING, Event.SYNC: Batch.RUNNING},
    Batch.DISCARDING: {Event.SYNC: Batch.RUNNING},
}


class Block(enum.StrEnum):
    IDLE = enum.auto()
    WRAPPED = enum.auto()  # the gate began it, and the client knows nothing of it
    OPEN = enum.auto()  # the client's own


_BLOCK: Mapping[Block, Mapping[Event, Block]] = {
    Block.IDLE: {
        Event.GATE_BEGAN: Block.WRAPPED,
        Event.CLIENT_BEGAN: Block.OPEN,
        Event.FINISHED: Block.IDLE,  # an implicit transaction that only read
    },
    Block.WRAPPED: {
        Event.CLIENT_BEGAN: Block.OPEN,  # it takes the gate's block over
        Event.FINISHED: Block.IDLE,
    },
    Block.OPEN: {
        Event.CLIENT_BEGAN: Block.OPEN,
        Event.FINISHED: Block.IDLE,
    },
}


class Writing(enum.StrEnum):
    """Each transaction starts at NOTHING. In any other state, its commit is judged."""

    NOTHING = enum.auto()
    SUSPECTED = enum.auto()  # before it moves, the server must be asked whether it wrote
    ACQUITTED = enum.auto()  # most calls of functions turn out to be reads


_WRITING: Mapping[Writing, Mapping[Event, Writing]] = {
    Writing.NOTHING: {Event.MAY_WRITE: Writing.SUSPECTED},
    Writing.SUSPECTED: {Event.MAY_WRITE: Writing.SUSPECTED, Event.WROTE_NOTHING: Writing.ACQUITTED},
    Writing.ACQUITTED: {Event.MAY_WRITE: Writing.SUSPECTED},
}

State = TypeVar("State", Flow, Batch, Block, Writing)


class Machine(Generic[State]):
    __slots__ = ("_transitions", "now")

    def __init__(self, transitions: Mapping[State, Mapping[Event, State]], start: State) -> None:
        self._transitions: Mapping[State, Mapping[Event, State]] = transitions
        self.now: State = start

    def on(self, event: Event) -> None:
        try:
            self.now = self._transitions[self.now][event]
        except KeyError:
            raise RuntimeError(f"a session cannot meet {event!r} in {self.now!r}") from None


def new_flow() -> Machine[Flow]:
    return Machine(_FLOW, Flow.READING)


def new_batch() -> Machine[Batch]:
    return Machine(_BATCH, Batch.RUNNING)


def new_block() -> Machine[Block]:
    return Machine(_BLOCK, Block.IDLE)


def new_writing() -> Machine[Writing]:
    return Machine(_WRITING, Writing.NOTHING)
