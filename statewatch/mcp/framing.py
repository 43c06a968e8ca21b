"""Cutting a byte stream into stdio lines or server-sent events, in bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple

_KEPT = 1024  # bytes of each end of an overlong line


class Overlong(NamedTuple):
    """The two ends of a line past the limit, in which its id can be found."""

    head: bytes
    tail: bytes


class Lines:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._head: bytes | None = None  # set while an overlong line is being skipped

    def feed(self, data: bytes) -> Iterator[bytes | Overlong]:
        """The lines that `data` completes, but for blank ones."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._append(end)
            line, head = bytes(self._line), self._head
            self._line, self._head = bytearray(), None
            if head is not None:
                yield Overlong(head, line)
            elif line := line.strip():
                yield line
        self._append(rest)

    def _append(self, piece: bytes) -> None:
        self._line += piece
        if self._head is None and len(self._line) > self._limit:
            self._head = bytes(self._line[:_KEPT])
        if self._head is not None:
            del self._line[:-_KEPT]


class StreamEvent(NamedTuple):
    raw: bytes  # with its closing blank line
    data: bytes = b""
    id: bytes | None = None
    retry_seconds: float | None = None

    @classmethod
    def of(cls, data: bytes, id: bytes | None = None) -> "StreamEvent":
        lines = b"".join(b"data: %s\n" % line for line in data.splitlines())
        return cls(b"%sevent: message\n%s\n" % (b"id: %s\n" % id if id else b"", lines), data, id)


class EventTooLarge(Exception):
    pass


class Events:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._after_return = False  # the last chunk may have ended in the middle of a CRLF

    def feed(self, data: bytes) -> Iterator[StreamEvent]:
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        searched = max(len(self._buffer) - 1, 0)
        self._buffer += data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        while (end := self._buffer.find(b"\n\n", searched)) >= 0:
            event = _parse_event(bytes(self._buffer[: end + 2]))
            del self._buffer[: end + 2]
            searched = 0
            if len(event.data) > self._limit:
                raise EventTooLarge
            yield event
        if len(self._buffer) > self._limit + _KEPT:  # field names do not count
            raise EventTooLarge


def _parse_event(raw: bytes) -> StreamEvent:
    data, id, retry_seconds = [], None, None
    for line in raw.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            data.append(value)
        elif name == b"id":
            id = value
        elif name == b"retry" and value.isdigit():
            retry_seconds = float(value) / 1000
    return StreamEvent(raw, b"\n".join(data), id, retry_seconds)
