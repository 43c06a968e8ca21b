"""Handing the run to the threads, timers, pools and tasks that a request sets going."""

from __future__ import annotations

import sys
from typing import Any

from statewatch.instrument.hooking import Function, Hook, around
from statewatch.instrument.loops import FRAMEWORKS, package_of
from statewatch.instrument.origins import Share, bequest, current_origin, holding, share


def _carrying(function: Function, held: Share | None) -> Function:
    def carried(*args: Any, **kwargs: Any) -> Any:
        with holding(held):
            return function(*args, **kwargs)

    return carried


def _hook_threads(threading: Any) -> None:
    @around(threading.Thread, "start")
    def start(original: Function, thread: Any) -> Any:
        # A timer that a timer sets is a clock, which ticks for nobody.
        starter = threading.current_thread()
        if isinstance(thread, threading.Timer) and isinstance(starter, threading.Timer):
            thread._statewatch_share = None
        else:
            thread._statewatch_share = bequest()
        with holding(None):  # a new thread may be given a copy of this context
            return original(thread)

    @around(threading.Thread, "_bootstrap_inner")
    def bootstrap(original: Function, thread: Any) -> Any:
        held = vars(thread).pop("_statewatch_share", None)
        if context := getattr(thread, "_context", None):  # Python 3.14 runs it in this one
            context.run(share.set, held)
        share.set(held)
        return original(thread)


def _hook_executors(module: Any) -> None:
    @around(module.ThreadPoolExecutor, "submit")
    def submit(original: Function, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        held = bequest()
        with holding(None):  # it may start one of the pool's threads
            return original(pool, _carrying(function, held) if held else function, *args, **kwargs)


def _hook_futures(module: Any) -> None:
    @around(module.Future, "add_done_callback")
    def add_done_callback(original: Function, future: Any, fn: Function) -> Any:
        return original(future, _carrying(fn, bequest()))


def _hook_thread_pools(module: Any) -> None:
    def give(original: Function, pool: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _carrying(func, bequest()), *args, **kwargs)

    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        around(module.ThreadPool, name)(give)


def _is_asked_by_framework() -> bool:
    """A framework's own task serves the request itself, whatever loops its handler has."""
    frame = sys._getframe()
    while (package := package_of(frame)) in ("statewatch", "asyncio", "anyio") and frame.f_back:
        frame = frame.f_back
    return package in FRAMEWORKS


def _hook_loop(loop: type) -> None:
    # Each gets a share of its own, so that one that turns out to be a worker spoils no other's.
    def spawn(original: Function, *args: Any, **kwargs: Any) -> Any:
        if share.get() is None or _is_asked_by_framework():
            current_origin()  # a worker must be known for one before its context is copied
            return original(*args, **kwargs)
        with holding(bequest()):
            return original(*args, **kwargs)

    def schedule(original: Function, *args: Any, **kwargs: Any) -> Any:
        current_origin()  # likewise
        return original(*args, **kwargs)

    # A connection's callbacks run in the context in which it was opened, for as long as it lasts.
    async def connect(original: Function, *args: Any, **kwargs: Any) -> Any:
        with holding(None):
            return await original(*args, **kwargs)

    for name in ("create_task", "call_later", "call_at"):
        around(loop, name)(spawn)
    around(loop, "call_soon_threadsafe")(schedule)
    for name in ("create_connection", "create_unix_connection", "create_server", "start_tls"):
        if hasattr(loop, name):
            around(loop, name)(connect)


def _hook_anyio(to_thread: Any) -> None:
    @around(to_thread, "run_sync")
    async def run_sync(original: Function, *args: Any, **kwargs: Any) -> Any:
        current_origin()  # as for a callback; its caller waits for it, so it is no worker itself
        return await original(*args, **kwargs)


HOOKS: dict[str, Hook] = {
    "threading": _hook_threads,
    "concurrent.futures.thread": _hook_executors,
    "concurrent.futures._base": _hook_futures,
    "multiprocessing.pool": _hook_thread_pools,
    "asyncio.base_events": lambda module: _hook_loop(module.BaseEventLoop),
    "uvloop": lambda module: _hook_loop(module.Loop),
    "anyio.to_thread": _hook_anyio,
}
