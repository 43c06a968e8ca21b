"""Tags for psycopg2. Its classes are written in C, so connections and cursors get subclasses."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from typing import Any

from statewatch.instrument import tagging
from statewatch.instrument.hooking import Function, Hook, around, warn
from statewatch.instrument.origins import current_run
from statewatch.instrument.tagging import MessagePlan

_IDLE, _IN_BLOCK, _FAILED = 0, 2, 3  # libpq's transaction statuses


def _extensions() -> Any:
    return sys.modules["psycopg2.extensions"]


def _run_own(connection: Any, sql: str) -> Any:
    with _extensions().cursor(connection) as cursor:
        cursor.execute(sql)
        return cursor.fetchone() if cursor.description else None


def _tagged(connection: Any, query: Any, send: Function) -> Any:
    """Call `send` with the query, and give that the tag which suits the connection."""
    if connection.closed or not hasattr(connection, "_statewatch"):
        return send(query)
    key = connection.get_parameter_status(tagging.GATE_PARAMETER)
    if hasattr(query, "as_string"):
        query = query.as_string(connection)
    if not (query and isinstance(query, (str, bytes))):
        return send(query)
    text = query if isinstance(query, str) else query.decode("latin-1")

    def send_text(sql: str) -> Any:
        return send(sql if isinstance(query, str) else sql.encode("latin-1"))

    if key:
        return send_text(text + tagging.comment_for(key))
    plan = MessagePlan(text)
    try:
        with _messages_around(connection, text) as plan:
            return send_text(plan.sql)
    except Exception as error:
        if not (plan.may_commit and getattr(error, "pgcode", "") == tagging.INVALID_TERMINATION):
            raise
    tagging.warn_of_own_commits()
    return send(query)


def _plan(connection: Any, sql: str) -> MessagePlan | None:
    messages, run_id = connection._statewatch, current_run()
    if not messages.concerns(run_id):
        return None
    if connection.async_:
        warn("psycopg2's asynchronous connections cannot be tagged in the WAL")
        return None
    status = connection.get_transaction_status()
    if status == _IDLE:
        messages.owner = None
    begins_itself = not connection.autocommit or connection._statewatch_is_entered
    plan: MessagePlan | None = messages.plan(sql, run_id, in_block=status != _IDLE or begins_itself)
    if plan is None or status == _FAILED:
        return None
    if messages.can_emit is None:
        messages.learn(_run_own(connection, tagging.CAN_EMIT)[0])
    return plan if messages.can_emit else None


@contextmanager
def _messages_around(connection: Any, sql: str) -> Iterator[MessagePlan]:
    with connection._statewatch_lock:  # no other thread's statement may get into a run's block
        plan = _plan(connection, sql) or MessagePlan(sql)
        try:
            if plan.before:
                _run_own(connection, plan.before)
            yield plan
            if plan.after:
                _run_own(connection, plan.after)
        finally:
            if plan.after and connection.get_transaction_status() in (_IN_BLOCK, _FAILED):
                with suppress(Exception):
                    _run_own(connection, "rollback")


@cache
def _tagging_cursor() -> type:
    class TaggingCursor(_extensions().cursor):  # type: ignore[misc]
        def execute(self, query: Any, vars: Any = None) -> Any:
            send = super().execute
            return _tagged(self.connection, query, lambda sql: send(sql, vars))

        def executemany(self, query: Any, vars_list: Any) -> Any:
            connection, send = self.connection, super().executemany
            if not _commits_each_for_a_run(connection):
                return _tagged(connection, query, lambda sql: send(sql, vars_list))

            def each_in_its_block() -> Generator[Any, None, None]:
                for values in vars_list:
                    with _messages_around(connection, "insert"):  # any statement that may write
                        yield values

            with closing(each_in_its_block()) as sets:
                return send(query, sets)

        def copy_expert(self, sql: Any, file: Any, size: int = 8192) -> Any:
            send = super().copy_expert
            return _tagged(self.connection, sql, lambda text: send(text, file, size))

        # The SQL of these two is put together in C, where no comment can be added.

        def copy_from(
            self,
            file: Any,
            table: str,
            sep: str = "\t",
            null: str = "\\N",
            size: int = 8192,
            columns: Any = None,
        ) -> Any:
            quote = partial(_extensions().quote_ident, scope=self)
            names = ",".join(map(quote, columns or ()))
            target = quote(table) + (f"({names})" if names else "")
            sql = f"COPY {target.replace('%', '%%')} FROM stdin WITH DELIMITER AS %s NULL AS %s"
            return TaggingCursor.copy_expert(self, self.mogrify(sql, (sep, null)), file, size)

        def callproc(self, procname: str, vars: Any = None) -> Any:
            if isinstance(vars, Mapping):
                places = [f"{_extensions().quote_ident(name, self)}:=%s" for name in vars]
                values = list(vars.values())
            else:
                places, values = ["%s"] * len(vars or ()), vars
            TaggingCursor.execute(self, f"SELECT * FROM {procname}({','.join(places)})", values)
            return None if vars and isinstance(vars, Mapping) else vars

    return TaggingCursor


def _commits_each_for_a_run(connection: Any) -> bool:
    if connection.closed or connection.get_parameter_status(tagging.GATE_PARAMETER):
        return False
    return bool(connection.autocommit and hasattr(connection, "_statewatch") and current_run())


def _with_tags(factory: Any) -> Any:
    """The application's cursor class, with the tag added as late as that class allows."""
    tagging_cursor = _tagging_cursor()
    if factory in (None, _extensions().cursor):
        return tagging_cursor
    if not isinstance(factory, type):
        warn("a cursor_factory of psycopg2 that is no class cannot be tagged")
        return factory
    # On the class itself, since some libraries make one for each connection.
    if "_statewatch_tagged" not in vars(factory):
        code = getattr(factory.execute, "__code__", None)  # type: ignore[attr-defined]
        skips_bases = code is not None and "super" not in code.co_names
        bases = (tagging_cursor, factory) if skips_bases else (factory, tagging_cursor)
        is_tagged = issubclass(factory, tagging_cursor)
        tagged = factory if is_tagged else type(factory.__name__, bases, {})
        factory._statewatch_tagged = tagged  # type: ignore[attr-defined]
    return vars(factory)["_statewatch_tagged"]


@cache
def _tagging_connection() -> type:
    import threading

    class TaggingConnection(_extensions().connection):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._statewatch, self._statewatch_lock = tagging.Messages(), threading.RLock()
            self._statewatch_is_entered = False  # `with` begins a block even under autocommit
            super().__init__(*args, **kwargs)

        def cursor(
            self, name: Any = None, cursor_factory: Any = None, *args: Any, **kw: Any
        ) -> Any:
            factory = _with_tags(cursor_factory or self.cursor_factory)
            return super().cursor(name, factory, *args, **kw)

        def __enter__(self) -> Any:
            entered = super().__enter__()
            self._statewatch_is_entered = True
            return entered

        def __exit__(self, *exception: Any) -> Any:
            self._statewatch_is_entered = False
            return super().__exit__(*exception)

        def commit(self) -> Any:
            return self._ending(super().commit)

        def tpc_prepare(self) -> Any:
            return self._ending(super().tpc_prepare)

        def tpc_commit(self, *xid: Any) -> Any:
            return self._ending(partial(super().tpc_commit, *xid))

        def _ending(self, end: Function) -> Any:
            if not self._statewatch.owner or self.status != _extensions().STATUS_BEGIN:
                return end()
            return _tagged(self, "commit", lambda _: end())

    return TaggingConnection


@cache
def _connection_with_tags(factory: Any) -> Any:
    if factory in (None, _extensions().connection):
        return _tagging_connection()
    if not isinstance(factory, type):
        warn("a connection_factory of psycopg2 that is no class cannot be tagged")
        return factory
    if issubclass(factory, _tagging_connection()):
        return factory
    return type(factory.__name__, (factory, _tagging_connection()), {})


def _hook(psycopg2: Any) -> None:
    @around(psycopg2, "_connect")
    def connect(original: Function, dsn: str, connection_factory: Any = None, **kwargs: Any) -> Any:
        return original(dsn, connection_factory=_connection_with_tags(connection_factory), **kwargs)


HOOKS: dict[str, Hook] = {"psycopg2": _hook}
