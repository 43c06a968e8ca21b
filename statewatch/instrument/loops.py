"""Telling a worker, which serves anybody, from a job of the request that started it.

Both are threads or tasks that may outlive the request. What differs is their code: a worker stands
in a loop with no set end. So the stack is searched for one, and in doubt the work is no run's.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

# These call jobs for others, so the frames beyond them are no part of the job.
_DISPATCHERS = {
    ("anyio._backends._asyncio", "run"),
    ("asgiref.sync", "thread_handler"),
    ("statewatch.instrument.spawning", "carried"),
}
_EVENT_LOOPS = {("asyncio.events", "_run"), ("asyncio.runners", "run"), ("uvloop", "run")}
FRAMEWORKS = ("django", "starlette", "fastapi", "mcp")
# Their loops drive one statement, request or retry.
_PLUMBING = {
    *("statewatch", "importlib", "asyncio", "anyio", "asgiref", "tenacity", "backoff"),
    *("psycopg", "psycopg_pool", "psycopg2", "asyncpg", "sqlalchemy"),
    *FRAMEWORKS,
    *("http", "urllib", "urllib3", "requests", "httpx", "httpx2", "httpcore", "aiohttp"),
}
_ENDLESS = frozenset({"count", "cycle", "repeat", "listen", "notifies", "consume"})
_WAITING = frozenset({"sleep", "wait", "wait_for"})
_TAKING = frozenset({"get", "get_nowait", "popleft"})
_SCHEDULING = frozenset({"Timer", "call_later", "call_at", "create_task", "ensure_future"})


class _Loop(NamedTuple):
    lines: range
    # It takes from a queue, polls or runs for ever, where a retry or a walk over pages would not.
    serves: bool


def worker_loop(*, is_late: bool) -> str | None:
    """Where the caller stands in a worker's loop. Once its request is over, any open loop is."""
    for frame in _frames():
        for loop in _loops_of(frame.f_code.co_filename, frame.f_code):
            if frame.f_lineno in loop.lines and (loop.serves or is_late):
                return f"{frame.f_code.co_filename}:{loop.lines.start}"
    return None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    # SQLAlchemy's asyncio runs the driver in a greenlet, whose callers are its parent's frames.
    greenlet = sys.modules["greenlet"].getcurrent() if "greenlet" in sys.modules else None
    in_event_loop = "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop()
    while frame:
        package = package_of(frame)
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function in _DISPATCHERS or (in_event_loop and function in _EVENT_LOOPS):
            return
        if package not in _PLUMBING:
            yield frame
        frame = frame.f_back
        if frame is None and greenlet is not None and package == "sqlalchemy":
            greenlet = greenlet.parent
            frame = greenlet and greenlet.gr_frame


@lru_cache(maxsize=8192)
def _loops_of(filename: str, code: CodeType) -> list[_Loop]:
    import dis

    whole = range(code.co_firstlineno, sys.maxsize)
    names = {*code.co_names, *code.co_freevars}
    if code.co_name in names and names & _SCHEDULING:  # it schedules itself again
        return [_Loop(whole, serves=False)]
    jumps = (
        each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel + dis.hasjabs
    )
    if not any(jump.argval <= jump.offset and "INTERRUPT" not in jump.opname for jump in jumps):
        return []
    found = _loops_in_file(filename)
    if found is None:
        return [_Loop(whole, serves=False)]
    return [loop for loop in found if loop.lines.start >= code.co_firstlineno]


@cache
def _loops_in_file(filename: str) -> list[_Loop] | None:
    """None if there is no source to read."""
    import ast
    import linecache

    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    return list(filter(None, map(_as_open_loop, ast.walk(tree)))) if tree.body else None


def _as_open_loop(node: Any) -> _Loop | None:
    import ast

    if not isinstance(node, (ast.While, ast.For, ast.AsyncFor)):
        return None
    lines = range(node.lineno, (node.body[-1].end_lineno or node.lineno) + 1)
    if not isinstance(node, ast.While):
        source: Any = node.iter
        name = _name_of(source) if isinstance(source, ast.Call) else None
        if name in _ENDLESS or (name == "iter" and source.args[1:]):
            return _Loop(lines, serves=name not in ("count", "repeat"))
        return _Loop(lines, serves=False) if isinstance(node, ast.AsyncFor) else None
    inner = list(ast.walk(node))
    calls = [each for each in inner if isinstance(each, ast.Call)]
    is_endless = isinstance(node.test, ast.Constant) and not _has_way_out(node)
    is_retry = any(isinstance(each, ast.Try) and _has_way_out(each) for each in inner)
    polls = any(_name_of(call) in _WAITING for call in calls) and not is_retry
    return _Loop(lines, serves=is_endless or polls or any(map(_takes_from_queue, calls)))


def _has_way_out(node: Any) -> bool:
    import ast

    return any(isinstance(each, (ast.Break, ast.Return)) for each in ast.walk(node))


def _takes_from_queue(call: Any) -> bool:
    has_key = call.args or any(each.arg not in ("block", "timeout") for each in call.keywords)
    return _name_of(call) in _TAKING and not has_key


def _name_of(call: Any) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)
