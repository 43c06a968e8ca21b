"""The one backend and transaction of a held run, which its clients visit one at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.gate import wire
from statewatch.gate.backend import Backend, Interrupted, Owner
from statewatch.gate.effects import SessionEffects, effects_of
from statewatch.gate.judged import COUNT_LARGE_OBJECTS, CommitSteps, GatedTransaction
from statewatch.gate.pending import Committer
from statewatch.gate.services import Services
from statewatch.gate.statements import ClientStatement, Nature
from statewatch.gate.steps import Step
from statewatch.gate.upstream import LoginFailed
from statewatch.gate.visit import OWN_SETTINGS, READ_ONLY
from statewatch.gate.waits import HELD_MARK

_PATIENCE_SECONDS = 0.5  # with a client that sits in a transaction in which it has only read
_BEGIN = [
    Step("begin isolation level read committed, read write"),
    Step(f"select pg_catalog.pg_try_advisory_xact_lock_shared{HELD_MARK}"),
]
_COMMIT = CommitSteps([READ_ONLY, Step("commit", clients=True)])
_INSERTING_VERBS = (b"insert", b"merge", b"copy", b"with", b"call", b"do")
_SOME_CLIENT = object()
NO_COMMIT = CommitSteps((), real=False)


class Guest(Owner, Protocol):
    def make_way(self, *, insist: bool) -> None:
        """End the visit if that loses nothing; with `insist`, even if it does."""


class HeldBackend:
    """It connects when its run first sends SQL."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._limits = services.settings.limits
        self._backend: Backend | None = None
        self._occupied = asyncio.Lock()  # by a visit, or by the judge
        self._guest: Guest | None = None  # whose visit it is
        self._expiry: asyncio.TimerHandle | None = None
        self._xid: str | None = None  # of the run's transaction, to see that it is still that one
        self._lost: str | None = None  # why it is gone
        # What its clients' code, and the functions that they may call, do to a session.
        self.effects = SessionEffects()
        # Whether a visit has written, so that the tables look different from outside.
        self.has_writes = False
        # The client that may have drawn from a sequence last, which is what `currval` recalls.
        self.last_to_insert: object = None

    @property
    def is_visited(self) -> bool:
        return self._guest is not None

    @property
    def pid(self) -> int | None:
        return self._backend.pid if self._backend else None

    def note(self, client: object, statement: ClientStatement) -> None:
        """Before a statement runs in a visit."""
        traits = statement.traits
        if traits.taints:
            self.effects |= effects_of(statement.text.decode(errors="replace"))
        if traits.verb in _INSERTING_VERBS or "nextval" in traits.fingerprint.lower():
            self.last_to_insert = client
        elif traits.kind is Nature.WRITE and not traits.recalls_sequence:
            # A function or a trigger may insert, or may not.
            is_alone = self.last_to_insert in (None, client)
            self.last_to_insert = client if is_alone else _SOME_CLIENT

    @property
    def is_lost(self) -> bool:
        return self._lost is not None or bool(self._backend and self._backend.closed)

    async def enter(self, guest: Guest) -> Backend:
        """Wait until it is free, and begin a visit. Raises QueryFailed."""
        backend = await self._acquire(_PATIENCE_SECONDS, insist=False)
        self._guest = backend.owner = guest
        return backend

    def leave(self) -> None:
        self._guest = None
        if self._backend:
            self._backend.owner = None
            if self._backend.status != wire.IN_TRANSACTION or not self._backend.is_ready:
                self.lose("a statement broke it")
        self._occupied.release()

    def lose(self, why: str) -> None:
        self._lost = self._lost or why
        if self._expiry:
            self._expiry.cancel()
        if self._backend and not self._backend.closed:
            if self._backend.pending:
                self._backend.cancel()
            self._backend.close()

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[GatedTransaction]:
        async with self._taken_over(insist=False) as backend:
            await backend.run(OWN_SETTINGS)
            yield self._services.transaction(backend, NO_COMMIT)

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[Committer]:
        async with self._taken_over(insist=True) as backend:
            try:
                await backend.run([Step("close all"), *OWN_SETTINGS])
                transaction = self._services.transaction(backend, _COMMIT)
                await self._release_guard(backend, transaction)
                yield Committer(self._services, transaction)
            except (ConnectionError, Interrupted):
                raise self._gone() from None
            except QueryFailed as failure:
                self._services.failures.failed(failure.sqlstate)
                raise
            finally:  # the guard is off, so no client may have the backend again
                await self.close()

    async def close(self) -> None:
        self._lost = self._lost or "its run has ended"
        backend = self._backend
        if backend and backend.is_ready and backend.status != wire.IDLE and not self._guest:
            # Closing would roll back too, but the locks must be gone when `finish` answers.
            with suppress(ConnectionError, QueryFailed, Interrupted):
                await backend.run([Step("rollback")])
        self.lose(self._lost)

    @asynccontextmanager
    async def _taken_over(self, *, insist: bool) -> AsyncIterator[Backend]:
        backend = await self._acquire(0, insist=insist)
        try:
            yield backend
        except (ConnectionError, Interrupted):
            raise self._gone() from None
        finally:
            self.leave()

    async def _release_guard(self, backend: Backend, transaction: GatedTransaction) -> None:
        [large_objects] = await backend.run([COUNT_LARGE_OBJECTS])
        captured = await transaction.captured(await transaction.take(flush=True), large_objects)
        if captured.changes or captured.blind_spots or transaction.xid != self._xid:
            raise QueryFailed(sqlstates.INTERNAL_ERROR, "it holds changes that were not judged")

    async def _acquire(self, patience: float, *, insist: bool) -> Backend:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def nudge() -> None:
            nonlocal timer
            timer = loop.call_later(_PATIENCE_SECONDS / 2, nudge)
            if self._guest:
                self._guest.make_way(insist=insist)

        timer = loop.call_later(patience, nudge)
        seconds = self._limits.held_wait_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._occupied.acquire()
        except TimeoutError:
            text = (
                "this run is held in one transaction, so its connections work one at a time, and "
                f"another has had a transaction open for over {seconds:g} s "
                "(limits.held_wait_seconds). End that one first, or use the same connection."
            )
            raise QueryFailed(sqlstates.LOCK_NOT_AVAILABLE, text) from None
        finally:
            timer.cancel()
        try:
            if self._backend is None and not self._lost:
                await self._begin()
            if self._lost or self._backend is None or self._backend.closed:
                raise self._gone()
        except BaseException:
            self._occupied.release()
            raise
        return self._backend

    async def _begin(self) -> None:
        seconds = self._limits.held_seconds
        parameters = {
            b"application_name": b"statewatch held run",
            # Should this process freeze, PostgreSQL gives up the run's locks by itself.
            b"idle_in_transaction_session_timeout": b"%d" % ((seconds + 5) * 1000),
        }
        try:
            backend, _ = await self._services.connect(parameters)
        except LoginFailed as error:
            raise QueryFailed(
                sqlstates.CANNOT_CONNECT_NOW, f"cannot connect to PostgreSQL: {error}"
            ) from None
        self._backend = backend
        backend.reports_parameters = backend.steps.trusted = False
        why = f"it was held for more than {seconds:g} s (limits.held_seconds)"
        self._expiry = asyncio.get_running_loop().call_later(seconds, self.lose, why)
        try:
            await backend.run(_BEGIN)
            # This sets the guard, so that no spelling of COMMIT can end the transaction early.
            transaction = self._services.transaction(backend, NO_COMMIT)
            await transaction.captured(await transaction.take(flush=False))
            self._xid = transaction.xid
        except (ConnectionError, QueryFailed):
            self.lose("it could not begin")
        if self._lost:
            self.lose(self._lost)

    def _gone(self) -> QueryFailed:
        why = self._lost or "the connection to PostgreSQL broke"
        return QueryFailed(
            sqlstates.NOT_IN_PREREQUISITE_STATE, f"the run's transaction is rolled back, as {why}"
        )
