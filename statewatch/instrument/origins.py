"""Which run the code that is running now works for."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from statewatch.instrument.hooking import warn
from statewatch.instrument.loops import worker_loop

_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class RunOrigin(NamedTuple):
    """Both are safe to put in SQL and in a header as they are."""

    run_id: str
    traceparent: str | None  # of the call


class _Work:
    """A request, or an `acting_for` block."""

    has_any_begun = False

    def __init__(self) -> None:
        self.is_open = _Work.has_any_begun = True


class Share:
    """The part that one thread, task or callback has in the work for a run."""

    def __init__(self, origin: RunOrigin, work: _Work, *, is_inherited: bool) -> None:
        self.origin: RunOrigin | None = origin  # None once it has turned out to be a worker's
        self.work, self.is_inherited = work, is_inherited


share: ContextVar[Share | None] = ContextVar("statewatch.share", default=None)


def current_run() -> str | None:
    """The id of the run that the calling code works for, if any."""
    origin = current_origin()
    return origin.run_id if origin else None


def acting_for(run_id: str | None) -> AbstractContextManager[None]:
    """A block whose SQL and HTTP calls are this run's, or with None, no run's.

    For a queued job: store `current_run()` with it, and do it inside this block.
    """
    if run_id is not None and not (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id)):
        raise ValueError(f"{run_id!r} is no run id. Give what current_run() returned.")
    if "statewatch.instrument.starting" not in sys.modules:
        warn("acting_for() tags no SQL, since `statewatch instrument` did not start this process")
    return working_for(RunOrigin(run_id, None) if run_id else None)


def origin_from(run_id: object, traceparent: object) -> RunOrigin | None:
    """From what a request says, which may be anything."""
    if not run_id:
        return None
    if not (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id)):
        warn("a request named its run with something that is no run id, and so is no run's")
        return None
    is_trace = isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent)
    return RunOrigin(run_id, str(traceparent) if is_trace else None)


@contextmanager
def working_for(origin: RunOrigin | None) -> Iterator[None]:
    work = _Work()
    try:
        with holding(Share(origin, work, is_inherited=False) if origin else None):
            yield
    finally:
        work.is_open = False


@contextmanager
def holding(held: Share | None) -> Iterator[None]:
    before = share.get()
    share.set(held)
    try:
        yield
    finally:
        share.set(before)  # not `reset`, which fails if a generator is closed from elsewhere


def current_origin() -> RunOrigin | None:
    held = share.get()
    if held is None or held.origin is None:
        return None
    is_open = held.work.is_open
    if (held.is_inherited or not is_open) and (place := worker_loop(is_late=not is_open)):
        held.origin = None
        warn(
            f"the loop at {place} began in a run's request, but may serve others, so its work is "
            "no run's. Put each job in `statewatch.instrument.acting_for(run_id)`."
        )
    return held.origin


def bequest() -> Share | None:
    """For a thread, task or callback that is being started now."""
    held, origin = share.get(), current_origin()
    return Share(origin, held.work, is_inherited=True) if held and origin else None


def knows_requests() -> bool:
    """Whether having no run means anything: it does not in a server of an unknown kind."""
    return _Work.has_any_begun
