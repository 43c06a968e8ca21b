"""The search index. It only names candidates: what they hold is read from their runs."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from psycopg import errors

from statewatch.core import jsontext
from statewatch.core.redaction import PREFIX, Redaction
from statewatch.database.connections import SyncConnection
from statewatch.ledger.format import ascii_json

TableName = tuple[str, str]  # schema and relation
GoOn = Callable[[int, int], bool | None]  # is told what is done and the total; False stops the work

_BATCH = 2000  # entries
_CANNOT_WRITE = (errors.ReadOnlySqlTransaction, errors.InsufficientPrivilege, errors.DiskFull)
_SOUGHT = "statewatch.sought(%s, %s)"
_LAG = """
    select greatest(chain.seq - greatest(index_cursor.seq, pruned_seq), 0)
    from statewatch.chain, statewatch.index_cursor
"""
_HAS_ANY_CELL = f"""
    terms && array(
        select statewatch.cell_term({_SOUGHT}, statewatch.sought(utf8, ascii))
        from unnest(%s::bytea[], %s::text[]) as given (utf8, ascii)
    )
"""
# With the escapes that `statewatch.defused` has put out of action.
_SEEN_COLUMNS = r"""
    select replace(json_build_array(schema, relation, name, base)::text, E'\x7fu', E'\\u')
    from statewatch.seen_columns
"""


def hasher() -> Callable[[str], str] | None:
    """With the sidecars' key, a redacted value can be found by its hash."""
    key = os.environ.get("STATEWATCH_REDACT_KEY")
    return (lambda text: Redaction(key.encode()).digest(text) or "") if key else None


def catch_up(connection: SyncConnection, go_on: GoOn | None = None) -> int:
    """Index what is sealed now, and return how many of those entries are left.

    A standby cannot do it, nor a full ledger.
    """
    [(lag, goal)] = connection.execute(f"select ({_LAG}), seq from statewatch.chain")
    left: int = lag
    with suppress(*_CANNOT_WRITE):
        while left > 0 and not (go_on and go_on(lag - left, lag) is False):
            connection.execute("select statewatch.extend_index(%s, true)", [_BATCH])
            [(left,)] = connection.execute("select %s - seq from statewatch.index_cursor", [goal])
    return max(left, 0)


def forget(connection: SyncConnection) -> None:
    connection.execute("select statewatch.forget_index()")


def seen_columns(connection: SyncConnection) -> dict[TableName, dict[str, str]]:
    """The base type of each column of each table that entries have rows of."""
    tables: dict[TableName, dict[str, str]] = {}
    for (row,) in connection.execute(_SEEN_COLUMNS):
        schema, relation, name, base = jsontext.loads(row)
        tables.setdefault((schema, relation), {})[name] = base
    return tables


def runs_with_cells(
    connection: SyncConnection, table: TableName, cells: Mapping[str, Collection[str]]
) -> list[str]:
    """Those that may have a row with one of the values in each column, newest first."""
    params = [param for name, texts in cells.items() for param in _cell_params(table, name, texts)]
    query = f"""
        select run from statewatch.entry_terms
        where {" and ".join([_HAS_ANY_CELL] * len(cells))} or terms && '{{0}}'
        group by run order by max(seq) desc
    """
    return [run for (run,) in _by_index(connection, query, params)]


def has_redacted_cells(connection: SyncConnection, table: TableName, column: str) -> bool:
    return _has_entry(connection, _HAS_ANY_CELL, _cell_params(table, column, [PREFIX]))


def has_redacted_pairs(connection: SyncConnection, part: str, name: str) -> bool:
    terms, params = _pair_terms(part, name, [PREFIX])
    return _has_entry(connection, f"terms && {terms}", params)


def of_run_with_pair(part: str, name: str, values: Collection[str]) -> tuple[str, list[Any]]:
    """A condition on entries: their run has had such a pair in its `params` or `metadata`."""
    terms, params = _pair_terms(part, name, values)
    return f"run = any ((select statewatch.runs_with_pair({terms}))::text[])", params


def _has_entry(connection: SyncConnection, condition: str, params: list[Any]) -> bool:
    query = f"select from statewatch.entry_terms where {condition} limit 1"
    return bool(_by_index(connection, query, params))


def _by_index(connection: SyncConnection, query: str, params: list[Any]) -> list[Any]:
    """The planner takes any term for a common one, and might read the whole table."""
    with connection.transaction():
        connection.execute("set local enable_seqscan = off")
        return connection.execute(query, params, prepare=False).fetchall()


def _pair_terms(part: str, name: str, values: Collection[str]) -> tuple[str, list[Any]]:
    terms = ", ".join([f"statewatch.pair_term(%s, {_SOUGHT}, {_SOUGHT})"] * len(values))
    params = [param for value in values for param in (part, *_forms(name), *_forms(value))]
    return f"array[{terms}]", params


def _cell_params(table: TableName, column: str, texts: Collection[str]) -> list[Any]:
    in_utf8, in_ascii = zip(*map(_forms, texts), strict=True)
    return [*_forms(".".join([*table, column])), list(in_utf8), list(in_ascii)]


def _forms(text: str) -> tuple[bytes, str]:
    """The arguments of `statewatch.sought`."""
    dumped = jsontext.dumps(text)
    return dumped, ascii_json(dumped).decode()
