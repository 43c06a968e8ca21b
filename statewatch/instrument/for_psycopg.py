"""Tags for psycopg 3. Its sync and async classes share generators, so those are what is hooked."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

from statewatch.instrument import tagging
from statewatch.instrument.hooking import Function, Hook, around
from statewatch.instrument.origins import current_run
from statewatch.instrument.tagging import MessagePlan, Messages

Steps = Generator[Any, Any, Any]

_GATE_PARAMETER = tagging.GATE_PARAMETER.encode()
_IDLE, _IN_BLOCK, _FAILED = 0, 2, 3  # libpq's transaction statuses
_FATAL_ERROR = 7  # and its status of a result
_MESSAGE = object()  # stands in a pipeline's queue for a result that nobody waits for


class _State(Messages):
    # What ends the block that was begun around an autocommit statement, while it is open.
    ending: str | None = None


def _state_of(connection: Any) -> _State | None:
    """None behind the gate."""
    if connection.closed:  # psycopg is to say so, in its own words
        return None
    if "_statewatch" not in vars(connection):
        is_gate = connection.pgconn.parameter_status(_GATE_PARAMETER) is not None
        connection._statewatch = None if is_gate else _State()
    state: _State | None = connection._statewatch
    return state


@contextmanager
def _sending(query: Any, sql: bytes) -> Iterator[None]:
    written, query.query = query.query, sql
    try:
        yield
    finally:
        query.query = written


def _commented(cursor: Any, sql: bytes) -> bytes:
    key = not cursor._conn.closed and cursor._pgconn.parameter_status(_GATE_PARAMETER)
    comment = tagging.comment_for(key.decode()).encode() if key else b""
    return sql if sql.endswith(comment) else sql + comment


def _run(connection: Any, sql: str) -> Steps:
    psycopg = sys.modules["psycopg"]
    connection.pgconn.send_query(sql.encode())
    results = yield from psycopg.generators.execute(connection.pgconn)
    if results[-1].status == _FATAL_ERROR:
        raise psycopg.errors.error_from_result(results[-1], encoding=connection.info.encoding)
    return results[-1]


def _ask(connection: Any, state: _State) -> Steps:
    if state.can_emit is None and connection.pgconn.transaction_status in (_IDLE, _IN_BLOCK):
        state.learn((yield from _run(connection, tagging.CAN_EMIT)).get_value(0, 0) == b"t")


def _queue(connection: Any, sql: str) -> None:
    send = partial(connection.pgconn.send_query_params, sql.encode(), None)
    connection._pipeline.command_queue.append(send)
    connection._pipeline.result_queue.append(_MESSAGE)


def _open(connection: Any, sql: bytes) -> Generator[Any, Any, MessagePlan | None]:
    """Do what has to come before the application's SQL."""
    if (state := _state_of(connection)) is None:
        return None
    yield from _close(connection)
    run_id, status = current_run(), connection.pgconn.transaction_status
    if not state.concerns(run_id):
        return None
    in_block = status != _IDLE or bool(connection._pipeline)
    plan = state.plan(sql.decode("latin-1"), run_id, in_block=in_block)
    if plan is None or status == _FAILED:
        return None
    if connection._pipeline:
        if plan.before:
            _queue(connection, plan.before)
        return None
    yield from _ask(connection, state)
    if not state.can_emit:
        return None
    if plan.before:
        state.ending = plan.after
        yield from _run(connection, plan.before)
    return plan


def _close(connection: Any) -> Steps:
    """End the block that `_open` began, if it did."""
    state = connection._statewatch
    if state and state.ending:
        ending, state.ending = state.ending, None
        try:
            if connection.pgconn.transaction_status == _IN_BLOCK:
                yield from _run(connection, ending)
        finally:
            if connection.pgconn.transaction_status == _FAILED:
                yield from _run(connection, "rollback")


def _execute(original: Function, cursor: Any, query: Any, **options: Any) -> Steps:
    connection = cursor._conn
    if (state := _state_of(connection)) is None:
        with _sending(query, _commented(cursor, query.query)):
            return (yield from original(cursor, query, **options))
    plan = yield from _open(connection, query.query)
    if plan is None:
        results = yield from original(cursor, query, **options)
        if connection._pipeline and state.owner:
            # There is no telling where a pipeline will commit, so each statement has its message.
            _queue(connection, tagging.message_for(state.owner))
            state.owner = None
        return results
    try:
        with _sending(query, plan.sql.encode("latin-1")):
            results = yield from original(cursor, query, **options)
    except Exception as error:
        with suppress(Exception):
            yield from _close(connection)
        if not (plan.may_commit and getattr(error, "sqlstate", "") == tagging.INVALID_TERMINATION):
            raise
        tagging.warn_of_own_commits()
        return (yield from original(cursor, query, **options))
    for number in reversed(plan.added):
        del (results or cursor._results)[number]  # psycopg 3.1 returns them; 3.2 has stored them
    yield from _close(connection)
    return results


def _hook_cursors(psycopg: Any) -> None:
    base = next(each for each in psycopg.Cursor.__mro__ if each.__name__ == "BaseCursor")
    around(base, "_maybe_prepare_gen")(_execute)

    # COPY, streams and named cursors do not pass through the above.
    @around(base, "_execute_send")
    def send(original: Function, cursor: Any, query: Any, **options: Any) -> Any:
        with _sending(query, _commented(cursor, query.query)):
            return original(cursor, query, **options)

    def starting(verb: bytes) -> Function:
        def start(original: Function, cursor: Any, *args: Any, **options: Any) -> Steps:
            connection = cursor._conn
            if _state_of(connection) and not (cursor.closed or connection._pipeline):
                yield from connection._start_query()
                yield from _open(connection, verb)
            return (yield from original(cursor, *args, **options))

        return start

    around(base, "_start_copy_gen")(starting(b"copy"))
    around(base, "_stream_send_gen")(starting(b"select"))
    for named in (psycopg.ServerCursor, psycopg.AsyncServerCursor):
        around(named, "_declare_gen")(starting(b"declare"))


def _has_open_block(cursor: Any) -> bool:
    state = vars(cursor._conn).get("_statewatch")
    return bool(state and state.ending)


@contextmanager
def _closing(cursor: Any) -> Iterator[None]:
    try:
        yield
    finally:
        if _has_open_block(cursor):
            with cursor._conn.lock:
                cursor._conn.wait(_close(cursor._conn))


@asynccontextmanager
async def _closing_async(cursor: Any) -> AsyncIterator[None]:
    try:
        yield
    finally:
        if _has_open_block(cursor):
            async with cursor._conn.lock:
                await cursor._conn.wait(_close(cursor._conn))


def _hook_copies_and_streams(psycopg: Any) -> None:
    @around(psycopg.Cursor, "copy")
    @contextmanager
    def copy(original: Function, cursor: Any, *args: Any, **options: Any) -> Iterator[Any]:
        with _closing(cursor), original(cursor, *args, **options) as copying:
            yield copying

    @around(psycopg.AsyncCursor, "copy")
    @asynccontextmanager
    async def copy_async(original: Function, cursor: Any, *args: Any, **options: Any) -> Any:
        async with _closing_async(cursor), original(cursor, *args, **options) as copying:
            yield copying

    @around(psycopg.Cursor, "stream")
    def stream(original: Function, cursor: Any, *args: Any, **options: Any) -> Iterator[Any]:
        with _closing(cursor):
            yield from original(cursor, *args, **options)

    @around(psycopg.AsyncCursor, "stream")
    async def stream_async(original: Function, cursor: Any, *args: Any, **options: Any) -> Any:
        async with _closing_async(cursor):
            rows = original(cursor, *args, **options)
            try:
                async for row in rows:
                    yield row
            finally:
                await rows.aclose()


def _hook_transactions(psycopg: Any) -> None:
    @around(psycopg.BaseConnection, "_exec_command")
    def command(original: Function, connection: Any, sql: Any, *args: Any, **kwargs: Any) -> Steps:
        state = vars(connection).get("_statewatch")
        if state and (state.owner or state.ending) and not connection.closed:
            text = sql.as_bytes(connection) if hasattr(sql, "as_bytes") else sql
            yield from _open(connection, text.encode() if isinstance(text, str) else text)
        return (yield from original(connection, sql, *args, **kwargs))

    pipeline = next(each for each in psycopg.Pipeline.__mro__ if each.__name__ == "BasePipeline")

    @around(pipeline, "_enter_gen")
    def enter(original: Function, entered: Any) -> Steps:
        state = None if entered.level else _state_of(entered._conn)
        if state and state.concerns(current_run()):
            if entered.pgconn.transaction_status == _IDLE:
                state.owner = None
            yield from _ask(entered._conn, state)
        return (yield from original(entered))

    @around(pipeline, "_process_results")
    def process(original: Function, entered: Any, queued: Any, results: Any) -> None:
        if queued is not _MESSAGE:
            original(entered, queued, results)
        elif results[0].status == _FATAL_ERROR:  # not if it was skipped after another's error
            original(entered, None, results)


def _hook(psycopg: Any) -> None:
    _hook_cursors(psycopg)
    _hook_copies_and_streams(psycopg)
    _hook_transactions(psycopg)


HOOKS: dict[str, Hook] = {"psycopg": _hook}
