"""Seeing to it that no backend of the gate keeps its locks once the gate cannot reach it.

A frozen process can do nothing, so the work is left with PostgreSQL beforehand. On one connection
the *watchman*, a procedure, runs in the server for as long as the sidecar lives. On another, the
sidecar sends a *pulse* with the list of its backends. When the pulse stops, the watchman ends them.

PostgreSQL's own timeouts would not do. None of them runs in the middle of a pipeline or a COPY,
sessions that queue for one row would each wait theirs out in turn, and a client can change them.

Each pulse also looks for single backends that have gone silent, as `database/silence.py` explains.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import structlog
from psycopg import sql

from statewatch.core.errors import Unavailable
from statewatch.database import own, silence
from statewatch.database.connections import Connection
from statewatch.database.lines import Patience, PrimaryLine
from statewatch.gate.backend import Backend
from statewatch.gate.stand_in import StandIn

log = structlog.get_logger()

_LONGEST_BEAT_SECONDS = 1.0
_BEATS = 1 << 30  # after which their numbers begin again
_PULSE = "select statewatch.take_locks(%s, %s, %s::integer[])"
_KEEP_WATCH = sql.SQL("call statewatch.end_turn({}, {}::integer[], {}, {})")
# The procedure has to outlast its connection, and its session must not outlast the procedure.
_SETTINGS = f"""{own.SETTINGS};
    set statement_timeout = 0; set lock_timeout = 0; set client_connection_check_interval = 0;
    set idle_session_timeout = '1s'; set application_name = 'statewatch watchman'
"""


@dataclass(slots=True)
class _Ward:
    """What is known of a backend."""

    process: silence.Process
    is_listed: bool = False  # a pulse has told the watchman of it
    was_dropped: bool = False  # the gate gave up on its connection
    # Since when it has been closed, or has owed an answer and carried nothing but `traffic`.
    quiet_since: float | None = None
    traffic: bytes = b""


class Watchman:
    def __init__(self, url: str, lease_seconds: float) -> None:
        # Called when the sidecar's other connections are probably silent too, or lead elsewhere.
        self.on_doubt: Callable[[], None] = lambda: None
        self.beat_seconds = min(lease_seconds / 10, _LONGEST_BEAT_SECONDS)
        self.is_absent = False  # the watchman is not on duty, and could not be put on
        self._url, self._patience = url, Patience(own.STATEMENT_SECONDS, lease_seconds)
        # The watchman may see the last pulse a tick late, and act a tick late.
        self._longest_pause, self._tick = 0.8 * lease_seconds, self.beat_seconds / 2
        self._key = 1 + secrets.randbelow(1 << 30)
        self._pulses = own.OwnConnection(url, self._patience)
        self._pulsing = asyncio.Lock()
        self._beats, self._heard_at = itertools.count(), time.monotonic()
        self._failure, self._failed_at = "", 0.0  # of the last pulse that failed
        self._expiry: asyncio.TimerHandle | None = None
        self._post: PrimaryLine | None = None  # on which the watchman runs
        self._was_on_duty = False  # on that connection
        self._wards: dict[Backend, _Ward] = {}
        self._listed: list[int] = []  # by the last pulse
        self._stand_in = StandIn(url, self._patience, self.beat_seconds, self._repeat_pulse)

    @property
    def is_heard(self) -> bool:
        """Whether PostgreSQL is answering the pulse."""
        overdue = self._heard_at + self.beat_seconds + self._patience.quiet_seconds
        return self._failed_at < self._heard_at and time.monotonic() < overdue

    async def admit(self, backend: Backend) -> None:
        """Before the backend is given any work. Raises Unavailable."""
        ward = self._wards[backend] = _Ward(silence.Process(backend.pid, time.monotonic()))
        async with self._pulsing:  # one pulse, or its failure, serves all who waited for it
            if not ward.is_listed and self._failed_at < ward.process.known_since:
                await self._pulse()
        if not ward.is_listed:
            raise Unavailable(self._failure)

    async def start(self) -> None:
        await self.beat()
        self._stand_in.start()

    async def beat(self) -> None:
        async with self._pulsing:
            await self._pulse()

    async def close(self) -> None:
        """The watchman leaves by itself, once the pulse's connection and the backends are gone."""
        self._stand_in.close()
        if self._expiry:
            self._expiry.cancel()
        await self._pulses.close()
        if self._post:
            await self._post.connection.close()

    async def _pulse(self) -> None:
        for _ in range(2):
            line = self._pulses.line
            try:
                async with self._pulses.use() as connection:
                    await self._look_after_wards(connection)
                    is_on_duty, pids = await self._send_pulse(connection)
            except Unavailable as error:
                failure = str(error)
                if line is None or not line.went_silent:
                    break
                line.went_silent = False
                self._drop_all("its connections have gone silent", listed_only=True)
                self.on_doubt()
            else:
                if is_on_duty:
                    self.is_absent, self._was_on_duty = False, True
                else:
                    await self._post_watchman(pids)
                return
        self._failure, self._failed_at = failure, time.monotonic()

    async def _send_pulse(self, connection: Connection) -> tuple[bool, list[int]]:
        """Whether the watchman is on duty, and the processes that it has been told of."""
        wards = list(self._wards.values())
        pids = [ward.process.pid for ward in wards]
        if self._pulses.line:
            pids.append(self._pulses.line.process.pid)
        self._listed = pids
        is_on_duty = await self._repeat_pulse(connection)
        for ward in wards:
            ward.is_listed = True
        self._heard_at = time.monotonic()
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(self._longest_pause, self._expire)
        return is_on_duty, pids

    async def _repeat_pulse(self, connection: Connection) -> bool:
        """Whether the watchman is on duty. The stand-in calls this from its thread."""
        beat = next(self._beats) % _BEATS + 1
        cursor = await connection.execute(_PULSE, [self._key, beat, self._listed])
        [(is_on_duty,)] = await cursor.fetchall()
        return bool(is_on_duty)

    def _expire(self) -> None:
        left = self._stand_in.heard_at + self._longest_pause - time.monotonic()
        if left > 0:
            self._expiry = asyncio.get_running_loop().call_later(left, self._expire)
        else:
            self._drop_all("the sidecar was frozen or cut off")

    async def _look_after_wards(self, connection: Connection) -> None:
        """Forget the backends that have ended, and end those that cannot be reached."""
        for backend, ward in list(self._wards.items()):
            if backend.closed and self._pulses.is_pooled and not ward.was_dropped:
                del self._wards[backend]  # its process goes on to serve another
        asked = {
            backend: ward
            for backend, ward in self._wards.items()
            if self._is_overdue(backend, ward) or backend.closed or not ward.is_listed
        }
        if not asked:
            return
        working = await silence.working(connection, [ward.process for ward in asked.values()])
        lost = []
        for backend, ward in asked.items():
            is_working = working.get(backend.pid)
            if is_working is None and backend.closed:
                del self._wards[backend]
            elif is_working is None and not ward.is_listed:
                _drop(backend, ward)
                self._pulses.cut()
                self.on_doubt()
                raise Unavailable("The database's address has moved to another server.")
            elif ward.was_dropped or (not is_working and self._is_overdue(backend, ward)):
                _drop(backend, ward)
                lost.append(ward.process)
        if lost:
            log.warning("ending sessions that are out of reach", count=len(lost))
            await silence.terminate(connection, lost)

    def _is_overdue(self, backend: Backend, ward: _Ward) -> bool:
        if not (backend.closed or backend.owes_an_answer):
            ward.quiet_since = None
            return False
        traffic, now = b"", time.monotonic()
        if not backend.closed and (end := backend.transport.get_extra_info("socket")):
            traffic = silence.traffic(end.fileno()) or b"%d" % backend.flushes
        if ward.quiet_since is None or traffic != ward.traffic:
            ward.quiet_since, ward.traffic = now, traffic
        return now - ward.quiet_since >= self._patience.quiet_seconds

    def _drop_all(self, why: str, *, listed_only: bool = False) -> None:
        wards = {
            backend: ward
            for backend, ward in self._wards.items()
            if not backend.closed and (ward.is_listed or not listed_only)
        }
        if wards:
            log.error("dropping every session with the database", reason=why, count=len(wards))
        for backend, ward in wards.items():
            _drop(backend, ward)

    async def _post_watchman(self, pids: list[int]) -> None:
        if post := self._post:
            if not self._was_on_duty:
                age = time.monotonic() - post.process.known_since
                if age < self._patience.quiet_seconds and await post.is_alive():
                    return  # it may be about to begin
                self._note_absence("statewatch.end_turn ends at once; see PostgreSQL's log")
            await post.connection.close()
        self._was_on_duty = False
        times = [timedelta(seconds=seconds) for seconds in (self._longest_pause, self._tick)]
        try:
            self._post = None
            self._post = post = await PrimaryLine.open(
                self._url, "the database", _SETTINGS, self._patience
            )
            # No answer is awaited: the next pulse shows whether it is on duty.
            call = _KEEP_WATCH.format(self._key, pids, *times)
            post.connection.pgconn.send_query(call.as_bytes(post.connection))
        except (Unavailable, psycopg.Error) as error:
            self._note_absence(str(error))

    def _note_absence(self, why: str) -> None:
        if not self.is_absent:
            log.error("the watchman cannot be started", reason=why)
        self.is_absent = True


def _drop(backend: Backend, ward: _Ward) -> None:
    ward.was_dropped = True
    backend.transport.abort()
