"""The gate's own statements, written as messages that disturb nothing of the client's."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from statewatch.gate import wire

BOOL, BYTEA, NAME, TEXT = 16, 17, 19, 25  # the oids of these types
CUT_OFF = b""  # stands for the rows past a step's `most_bytes`
# Names of the gate's own. The unnamed statement is the client's.
PREFIX = b"statewatch_"
_FRESH = PREFIX + b"step"
_KEPT = PREFIX + b"kept_%d"  # `statewatch.take` counts these
_MOST_KEPT = 100
_NO_ARGUMENTS = bytes(6)
_EXECUTE = wire.execute(b"")


class Step(NamedTuple):
    """One of the gate's own statements. Parameters and results are in binary format."""

    sql: str
    types: tuple[int, ...] = ()
    params: Sequence[bytes | None] = ()
    # It may stay prepared. Only for what follows `take`, which shows that nothing was replaced.
    kept: bool = False
    clients: bool = False  # it runs the application's code: errors and notices are the client's
    most_bytes: int = 1 << 30  # of memory for its rows


Rows = list[bytes]  # DataRow messages, which `cells` takes apart


def cells(row: bytes, start: int = 5) -> list[bytes | None]:
    """A count, then each value with its length, as in a DataRow or a Bind."""
    found: list[bytes | None] = []
    position = start + 2
    for _ in range(int.from_bytes(row[start:position])):
        size = int.from_bytes(row[position : position + 4], signed=True)
        position += 4
        found.append(None if size < 0 else row[position : position + size])
        position += max(size, 0)
    return found


class RawStep(NamedTuple):
    """A client's statement, to be run again."""

    definition: bytes
    arguments: bytes = _NO_ARGUMENTS
    parse_only: bool = False
    carried: bool = False  # the gate wrote it, to repeat what one of the client's functions set
    clients: bool = False
    most_bytes: int = 0  # its rows are of no interest


@lru_cache(maxsize=256)
def _parsing(name: bytes, sql: str, types: tuple[int, ...]) -> tuple[bytes, bytes]:
    return wire.close_statement(name), wire.parse(name, wire.definition(sql.encode(), types))


class StepWriter:
    """For one backend, on which it keeps the statements that are marked so prepared."""

    def __init__(self) -> None:
        self.trusted = True  # false once the client could have meddled with what is prepared
        self._kept: dict[str, bytes] = {}
        self._stale = 0  # how many names are to be closed before any is used again

    def check_kept(self, count: int) -> None:
        if count != len(self._kept):
            self._forget()

    def flight(self, steps: Sequence[Step | RawStep]) -> tuple[bytes, Callable[[], None]]:
        """The steps and a Sync, and what to call if they fail. They use the unnamed portal."""
        if len(self._kept) >= _MOST_KEPT:
            self._forget()
        parts = [wire.close_statement(_KEPT % number) for number in range(self._stale)]
        self._stale, known = 0, len(self._kept)
        for step in steps:
            name = _FRESH
            if isinstance(step, RawStep):
                parts += wire.close_statement(name), wire.parse(name, step.definition)
                if step.parse_only:
                    continue
            elif not (step.kept and self.trusted):
                parts += _parsing(name, step.sql, step.types)
            elif not (name := self._kept.get(step.sql, b"")):
                name = self._kept[step.sql] = _KEPT % len(self._kept)
                parts += _parsing(name, step.sql, step.types)
            if isinstance(step, Step) and step.params:
                parts += wire.binary_bind(name, step.params)
            else:
                raw = step.arguments if isinstance(step, RawStep) else _NO_ARGUMENTS
                parts.append(wire.bind(b"", name, raw))
            parts.append(_EXECUTE)
        parts.append(wire.SYNC_MESSAGE)
        return b"".join(parts), self._forget if len(self._kept) > known else _nothing

    def among_clients(self, step: Step | RawStep) -> Sequence[bytes]:
        """A step with a portal of its own, since the client may be using the unnamed one."""
        raw = step if isinstance(step, RawStep) else RawStep(wire.definition(step.sql.encode()))
        return [
            wire.close_statement(_FRESH),
            wire.parse(_FRESH, raw.definition),
            wire.bind(_FRESH, _FRESH, raw.arguments),
            wire.execute(_FRESH),
            wire.close_portal(_FRESH),
        ]

    def _forget(self) -> None:
        self._stale = max(self._stale, len(self._kept))
        self._kept.clear()


def _nothing() -> None:
    return None
