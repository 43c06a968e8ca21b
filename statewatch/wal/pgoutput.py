"""The messages of pgoutput, version 1, each with the replication protocol's header before it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from statewatch.core.records import UNKNOWN

# A message begins with `w` and three numbers, unless it is a keepalive. Then comes its kind.
KEEPALIVE = ord("k")
KIND = 25
BEGIN, COMMIT, RELATION, TRUNCATE, MESSAGE = b"BCRTM"
INSERT, UPDATE, DELETE = b"IUD"
RELATION_ID = slice(26, 30)  # of a row, a change to one, or a relation's description

_BODY = KIND + 1
_NULL, _TEXT, _NEW, _WHOLE_OLD = b"ntNO"
_FULL_IDENTITY = ord("f")
_BEGIN = struct.Struct("!Q8xI")
_POSITION = struct.Struct("!Q")
_LENGTH = struct.Struct("!I")
_COUNT = struct.Struct("!H")
_TYPE = struct.Struct("!Ii")
_STATUS = struct.Struct("!cQQQ8x?")

Cells = list[str | None]


class SentColumn(NamedTuple):
    name: str
    type_oid: int
    modifier: int
    identifies: bool  # it is part of the replica identity


@dataclass(frozen=True, eq=False)
class Shape:
    """A relation as the stream described it, which is how it was when its rows were written."""

    oid: int
    has_full_identity: bool
    columns: Sequence[SentColumn]


class RowImages(NamedTuple):
    """In either, a value that was not sent is UNKNOWN."""

    old: Cells | None
    new: Cells | None


class LogicalMessage(NamedTuple):
    """What `pg_logical_emit_message` was given."""

    is_transactional: bool
    prefix: bytes
    content: bytes


def keepalive(message: bytes) -> tuple[int, bool]:
    """The position before which all has been sent, and whether an answer is due."""
    return _POSITION.unpack_from(message, 1)[0], bool(message[-1])


def status(position: int, *, wants_answer: bool) -> bytes:
    return _STATUS.pack(b"r", position, position, position, wants_answer)


def begin(message: bytes) -> tuple[int, int]:
    """The position of the transaction's commit, and its id."""
    return _BEGIN.unpack_from(message, _BODY)


def end_of_commit(message: bytes) -> int:
    return int(_POSITION.unpack_from(message, _BODY + 9)[0])


def truncated(message: bytes) -> list[bytes]:
    """The ids of its relations."""
    return [message[at : at + 4] for at in range(_BODY + 5, len(message), 4)]


def emitted(message: bytes) -> LogicalMessage:
    prefix, at = _string(message, _BODY + 9)
    return LogicalMessage(bool(message[_BODY]), prefix, message[at + 4 :])


def shape(message: bytes) -> Shape:
    _, at = _string(message, RELATION_ID.stop)
    _, at = _string(message, at)
    identity, (count,) = message[at], _COUNT.unpack_from(message, at + 1)
    at += 3
    columns = []
    for _ in range(count):
        identifies = bool(message[at])
        name, at = _string(message, at + 1)
        type_oid, modifier = _TYPE.unpack_from(message, at)
        columns.append(SentColumn(name.decode(), type_oid, modifier, identifies))
        at += _TYPE.size
    return Shape(int.from_bytes(message[RELATION_ID]), identity == _FULL_IDENTITY, columns)


def images(message: bytes, of: Shape) -> RowImages:
    at = RELATION_ID.stop
    old = new = None
    if (part := message[at]) != _NEW:
        old, at = _cells(message, at + 1)
        if part != _WHOLE_OLD:
            old = _key_alone(old, of)
    if message[KIND] != DELETE:
        new, _ = _cells(message, at + 1)
    if message[KIND] == UPDATE and new is not None:
        old = _key_alone(new, of) if old is None else old
        if UNKNOWN in new:  # a long value that the update left alone
            new = [was if now is UNKNOWN else now for was, now in zip(old, new, strict=True)]
    return RowImages(old, new)


def spelling(text: str) -> bytes:
    """What the message of a row holds if one of its values is this."""
    encoded = text.encode(errors="replace")
    return b"t" + _LENGTH.pack(len(encoded)) + encoded


def _key_alone(cells: Cells, of: Shape) -> Cells:
    sent = zip(cells, of.columns, strict=True)
    return [cell if column.identifies else UNKNOWN for cell, column in sent]


def _string(message: bytes, start: int) -> tuple[bytes, int]:
    end = message.index(0, start)
    return message[start:end], end + 1


def _cells(message: bytes, at: int) -> tuple[Cells, int]:
    (count,) = _COUNT.unpack_from(message, at)
    at += _COUNT.size
    cells: Cells = []
    for _ in range(count):
        kind = message[at]
        if kind == _TEXT:
            start = at + 1 + _LENGTH.size
            at = start + _LENGTH.unpack_from(message, at + 1)[0]
            cells.append(message[start:at].decode())
        else:
            cells.append(None if kind == _NULL else UNKNOWN)
            at += 1
    return cells, at
