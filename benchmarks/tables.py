"""A domain's tables: writing to them, putting them back, and comparing them without statewatch."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import psycopg

from benchmarks.corpus import Document, Domain
from statewatch.core import jsontext

Statement = tuple[str, list[str]]


def write_statement(write: Document, schema: str = "public") -> Statement:
    """One recorded write as SQL. PostgreSQL turns the JSON values into each column's type."""
    table = f"{schema}.{_quoted(write['table'])}"
    record = f"jsonb_populate_record(null::{table}, %s::jsonb)"
    key, values = write["key"], write.get("values") or {}
    if write["op"] == "insert":
        row = {**key, **values}
        columns = ", ".join(map(_quoted, row))
        return f"insert into {table} ({columns}) select {columns} from {record}", [_json(row)]
    if write["op"] == "delete":
        return f"delete from {table} t using {record} k where {_same(key)}", [_json(key)]
    columns = ", ".join(f"{name} = v.{name}" for name in map(_quoted, values or key))
    statement = f"update {table} t set {columns} from {record} v, {record} k where {_same(key)}"
    return statement, [_json(values or key), _json(key)]


class Tables:
    """Works as the superuser, past the gate. Schema `initial` mirrors where each run starts."""

    def __init__(self, connection: psycopg.Connection, domain: Domain) -> None:
        self._connection, self._base = connection, domain.base
        self._replaced: set[str] = set()  # tables that hold a task's rows instead of the base's
        self._columns: dict[str, list[str]] = dict(
            connection.execute(
                "select table_name::text, array_agg(column_name::text order by ordinal_position) "
                "from information_schema.columns where table_schema = 'public' group by 1"
            ).fetchall()
        )
        connection.execute("set session_replication_role = replica")  # no foreign key checks
        connection.execute("set jit = off")
        connection.execute("create schema initial")
        # Without constraints, since an expected insert leaves out the ignored columns.
        for table in map(_quoted, self._columns):
            connection.execute(f"create table initial.{table} as table public.{table}", [])
        self._fill(domain.base)
        connection.execute("analyze")

    def start_task(self, setup: Mapping[str, list[Document]]) -> None:
        self._fill({**{name: self._base.get(name, []) for name in self._replaced}, **setup})
        self._replaced = set(setup)

    def undo(self, writes: Iterable[Document]) -> None:
        statements: list[Statement] = []
        for write in writes:
            table, key = _quoted(write["table"]), write["key"]
            moved = {name: (write.get("values") or {}).get(name, key[name]) for name in key}
            for each in [key] if moved == key else [key, moved]:
                restore = (
                    f"insert into public.{table} select t.* from initial.{table} t, "
                    f"jsonb_populate_record(null::public.{table}, %s::jsonb) k where {_same(each)}"
                )
                statements.append(write_statement({**write, "op": "delete", "key": each}))
                statements.append((restore, [_json(each)]))
        self._execute(statements)

    def differing(self, effects: Sequence[Document] = (), ignore: Sequence[str] = ()) -> list[str]:
        """The tables that are not the initial state plus `effects`, outside ignored columns."""
        checks = []
        for name, columns in self._columns.items():
            kept = [c for c in columns if not any(fnmatchcase(f"{name}.{c}", g) for g in ignore)]
            rows = f"select {', '.join(map(_quoted, kept))} from"
            now, wanted = f"{rows} public.{_quoted(name)}", f"{rows} initial.{_quoted(name)}"
            checks.append(
                f"exists ({now} except all {wanted}) or exists ({wanted} except all {now})"
            )
        with self._connection.transaction(force_rollback=True):
            self._execute([write_statement(effect, "initial") for effect in effects])
            answers = self._connection.execute(f"select {', '.join(checks)}", []).fetchall()[0]
        return [name for name, differs in zip(self._columns, answers, strict=True) if differs]

    def _fill(self, tables: Mapping[str, list[Document]]) -> None:
        statements: list[Statement] = []
        for name, rows in tables.items():
            live, initial = f"public.{_quoted(name)}", f"initial.{_quoted(name)}"
            source = f"jsonb_populate_recordset(null::{live}, %s::jsonb)"
            statements += [(f"delete from {live}", []), (f"delete from {initial}", [])]
            statements.append((f"insert into {live} select * from {source}", [_json(rows)]))
            statements.append((f"insert into {initial} table {live}", []))
        self._execute(statements)

    def _execute(self, statements: Sequence[Statement]) -> None:
        with self._connection.pipeline():
            for statement in statements:
                self._connection.execute(*statement)


def _quoted(name: str) -> str:
    """An identifier, for a statement that psycopg will scan for placeholders."""
    return '"' + name.replace('"', '""').replace("%", "%%") + '"'


def _same(key: Document) -> str:
    return " and ".join(f"t.{name} = k.{name}" for name in map(_quoted, key))


def _json(value: object) -> str:
    return jsontext.dumps(value).decode()
