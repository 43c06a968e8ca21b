"""Tags for asyncpg."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import Any

from statewatch.instrument import tagging
from statewatch.instrument.hooking import Function, Hook, around
from statewatch.instrument.origins import current_run
from statewatch.instrument.tagging import Messages

# A connection has slots, and so no room for this.
_messages: weakref.WeakKeyDictionary[Any, Messages] = weakref.WeakKeyDictionary()


def _gate_key(connection: Any) -> str | None:
    if connection.is_closed():
        return None
    return getattr(connection._protocol.get_settings(), tagging.GATE_PARAMETER, None)


def _commented(connection: Any, sql: Any) -> Any:
    key = _gate_key(connection)
    comment = tagging.comment_for(key) if key and isinstance(sql, str) else ""
    return sql + comment if comment and not sql.endswith(comment) else sql


async def _tagged(connection: Any, sql: Any, send: Function) -> Any:
    """Await `send` with the SQL, and give that the tag which suits the connection."""
    if _gate_key(connection):
        return await send(_commented(connection, sql))
    run_id, messages = current_run(), _messages.get(connection)
    if run_id and messages is None:
        messages = _messages[connection] = Messages()
    if not (messages and messages.concerns(run_id) and isinstance(sql, str)):
        return await send(sql)
    if connection.is_closed():
        return await send(sql)
    plan = messages.plan(sql, run_id, in_block=connection.is_in_transaction())
    if plan is None:
        return await send(sql)
    try:
        await _open(connection, messages, plan)
        result = await send(plan.sql if messages.can_emit else sql)
        if messages.can_emit and plan.after:
            await connection._protocol.query(plan.after, None)
        return result
    except BaseException as error:
        if not (plan.after and messages.can_emit):
            raise
        await _roll_back(connection)
        if not (plan.may_commit and getattr(error, "sqlstate", "") == tagging.INVALID_TERMINATION):
            raise
    tagging.warn_of_own_commits()
    return await send(sql)


async def _open(connection: Any, messages: Messages, plan: tagging.MessagePlan) -> None:
    # The application's own statement is to find out that its transaction has failed.
    with suppress(sys.modules["asyncpg"].InFailedSQLTransactionError):
        if messages.can_emit is None:
            answer = await connection._protocol.query(f"select where ({tagging.CAN_EMIT})", None)
            messages.learn(answer == "SELECT 1")
        if messages.can_emit and plan.before:
            await connection._protocol.query(plan.before, None)


async def _roll_back(connection: Any) -> None:
    async def roll_back() -> None:
        with suppress(Exception):
            await connection._protocol._wait_for_cancellation()
            if connection.is_in_transaction():
                await connection._protocol.query("rollback", None)

    # Even if it is cancelled again: the block would swallow the connection's later writes.
    await sys.modules["asyncio"].shield(roll_back())


def _hook_connections(asyncpg: Any) -> None:
    @around(asyncpg.Connection, "execute")
    async def execute(
        original: Function, connection: Any, query: Any, *args: Any, **kw: Any
    ) -> Any:
        if args:  # it comes to `_do_execute`
            return await original(connection, query, *args, **kw)
        return await _tagged(connection, query, lambda sql: original(connection, sql, **kw))

    async def send(original: Function, connection: Any, query: Any, *args: Any, **kw: Any) -> Any:
        return await _tagged(connection, query, lambda sql: original(connection, sql, *args, **kw))

    around(asyncpg.Connection, "_copy_in")(send)
    around(asyncpg.Connection, "_copy_out")(send)

    @around(asyncpg.Connection, "_do_execute")
    async def do_execute(original: Function, connection: Any, *args: Any, **kw: Any) -> Any:
        try:
            return await send(original, connection, *args, **kw)
        except asyncpg.InvalidCachedStatementError:
            # asyncpg would have prepared it again, but for the block that was put around it.
            if connection.is_in_transaction() or not kw.get("retry", True):
                raise
        return await send(original, connection, *args, **kw)

    @around(asyncpg.Connection, "copy_records_to_table")
    async def copy_records(original: Function, connection: Any, *args: Any, **kw: Any) -> Any:
        return await _tagged(connection, "copy", lambda _: original(connection, *args, **kw))

    @around(asyncpg.Connection, "_format_copy_where")
    def end_of_copy(original: Function, connection: Any, where: Any) -> Any:
        return _commented(connection, original(connection, where))

    @around(asyncpg.Connection, "cursor")
    def cursor(original: Function, connection: Any, query: Any, *args: Any, **kw: Any) -> Any:
        return original(connection, _commented(connection, query), *args, **kw)

    async def bind(original: Function, cursor: Any, *args: Any) -> Any:
        return await _tagged(cursor._connection, "fetch", lambda _: original(cursor, *args))

    around(asyncpg.cursor.BaseCursor, "_bind")(bind)
    around(asyncpg.cursor.BaseCursor, "_bind_exec")(bind)


def _hook_prepared(asyncpg: Any) -> None:
    """A statement is prepared with no tag, as any run may use it. A tagged twin runs instead."""
    prepared = asyncpg.prepared_stmt.PreparedStatement

    @around(prepared, "_PreparedStatement__do_execute")
    async def do_execute(original: Function, statement: Any, executor: Function) -> Any:
        connection, own = statement._connection, statement._state

        async def send(sql: str) -> Any:
            if sql == statement._query:
                if not own.name and connection in _messages:  # any other statement replaces it
                    own.mark_unprepared()
                return await original(statement, executor)
            twin = await connection._get_statement(sql, None, record_class=own.record_class)

            def execute_twin(protocol: Any) -> Any:
                statement._state = twin
                try:
                    return executor(protocol)
                finally:
                    statement._state = own

            try:
                return await original(statement, execute_twin)
            except asyncpg.InvalidCachedStatementError:
                connection._drop_global_statement_cache()
                raise

        return await _tagged(connection, statement._query, send)

    @around(prepared, "cursor")
    def cursor(original: Function, statement: Any, *args: Any, **kw: Any) -> Any:
        connection, record_class = statement._connection, statement._state.record_class
        if not _gate_key(connection):
            return original(statement, *args, **kw)
        return connection.cursor(statement._query, *args, record_class=record_class, **kw)


def _hook(asyncpg: Any) -> None:
    _hook_connections(asyncpg)
    _hook_prepared(asyncpg)


HOOKS: dict[str, Hook] = {"asyncpg": _hook}
