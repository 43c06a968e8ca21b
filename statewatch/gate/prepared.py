"""A client's prepared statements, which follow it from one backend to another."""

from collections.abc import Callable
from typing import NamedTuple

from statewatch.gate import wire
from statewatch.gate.backend import Backend, Request
from statewatch.gate.statements import UNKNOWN, ClientStatement
from statewatch.gate.steps import RawStep

_UNSURE = object()
Undo = Callable[[], None]


class Prepared(NamedTuple):
    statement: ClientStatement
    definition: bytes
    by_sql: bool = False  # `definition` is that of a PREPARE statement


class PreparedStatements:
    def __init__(self) -> None:
        self.by_name: dict[bytes, Prepared] = {}

    def is_on(self, backend: Backend, name: bytes) -> bool:
        return backend.prepared.get(name) is self.by_name.get(name)

    def bring(self, backend: Backend, name: bytes) -> None:
        """Make the name mean on this backend what it means to the client."""
        if self.is_on(backend, name):
            return

        def undo() -> None:
            backend.prepared[name] = _UNSURE

        hidden = Request(plain=False, undo=undo)
        backend.prepared.pop(name, None)
        backend.send(wire.close_statement(name), hidden)
        if prepared := self.by_name.get(name):
            backend.prepared[name] = prepared
            if prepared.by_sql:
                backend.precede(RawStep(prepared.definition), undo)
            else:
                backend.send(wire.parse(name, prepared.definition), hidden)

    def change(self, backend: Backend, name: bytes, prepared: Prepared | None) -> Undo:
        """Note what a request about to be sent will do, and return how to take that back."""
        self.bring(backend, name)
        earlier = self.by_name.get(name)
        self._put(backend, name, prepared)
        return lambda: self._put(backend, name, earlier)

    def follow_sql(self, backend: Backend, statement: ClientStatement) -> Undo | None:
        """For PREPARE, EXECUTE, DEALLOCATE and DISCARD ALL."""
        name, verb = statement.traits.prepared or b"", statement.traits.verb
        if verb == b"execute":
            self.bring(backend, name)
            return None
        if verb == b"prepare":
            return self.change(
                backend, name, Prepared(UNKNOWN, wire.definition(statement.text), True)
            )
        if name:
            return self.change(backend, name, None)
        mine, its = self.by_name, backend.prepared
        self.by_name = {key: value for key, value in mine.items() if not key}
        backend.prepared = {key: value for key, value in its.items() if not key}

        def undo() -> None:
            self.by_name, backend.prepared = mine, its

        return undo

    def forget_unnamed(self, backend: Backend) -> None:
        """As a Query does."""
        self._put(backend, b"", None)

    def _put(self, backend: Backend, name: bytes, prepared: Prepared | None) -> None:
        if prepared:
            self.by_name[name] = backend.prepared[name] = prepared
        else:
            self.by_name.pop(name, None)
            backend.prepared.pop(name, None)
