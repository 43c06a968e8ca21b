"""What a search knows of the application's tables: from entries, and from catalogs within reach."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence

import psycopg
from psycopg import sql

from statewatch.core import values
from statewatch.core.errors import BadInput
from statewatch.core.records import Row
from statewatch.core.redaction import is_redacted
from statewatch.database.connections import SyncConnection
from statewatch.ledger import foreign_keys, index
from statewatch.ledger.foreign_keys import ForeignKey
from statewatch.ledger.index import TableName

_MOST_ROWS = 100_000  # that are read from one table at a time
_LONGEST_VALUE = 4095  # an entry may have only the hash of a longer one
_COLUMNS = """
    select nspname, relname, attname, coalesce(under.typname, own.typname)
    from pg_catalog.pg_class
        join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
        join pg_catalog.pg_attribute on attrelid = pg_class.oid and attnum > 0 and not attisdropped
        join pg_catalog.pg_type as own on own.oid = atttypid
        left join pg_catalog.pg_type as under on under.oid = own.typbasetype
    where relkind in ('r', 'p') and not relispartition
        and nspname !~ '^(pg_|information_schema$|statewatch$)'
"""
# Values are spelt as in entries. A table with row security raises an error, and hides no row.
_READING = """
    set transaction read only; set local row_security = off; set local statement_timeout = '15s';
    set local timezone = 'UTC'; set local datestyle = 'ISO'; set local intervalstyle = 'postgres'
"""


class CannotRead(Exception):
    """Says why a table's present rows are not to be had."""


def name_of(table: TableName) -> str:
    return table[1] if table[0] in ("public", "") else ".".join(table)


class KnownTables:
    def __init__(self, ledger: SyncConnection, database: SyncConnection | None) -> None:
        self._ledger, self._application = ledger, database or ledger
        self.seen = index.seen_columns(ledger)
        self.foreign_keys = foreign_keys.read(ledger, foreign_keys.RECORDED)
        self.foreign_keys |= foreign_keys.read(self._application, foreign_keys.IN_CATALOG)
        self.in_catalog: dict[TableName, dict[str, str]] = {}
        for schema, relation, name, base in self._application.execute(_COLUMNS):
            self.in_catalog.setdefault((schema, relation), {})[name] = base

    def find(self, name: str) -> TableName:
        ends = (end for key in self.foreign_keys for end in (key.child, key.parent))
        known = sorted({*self.seen, *self.in_catalog, *ends})
        found = [table for table in known if name in (name_of(table), ".".join(table))]
        found = found or [table for table in known if table[1] == name]
        if len(found) > 1:
            raise BadInput(f"Give the table's schema too: {' or '.join(map('.'.join, found))}.")
        if not found:
            hint = _hint(name, [name_of(table) for table in known])
            raise BadInput(
                f"The ledger knows no table {name[:200]!r}: no agent has changed it, or it is "
                f"misspelt.{hint}"
            )
        return found[0]

    def cautions(self, table: TableName, asked_as: str) -> Iterator[str]:
        """Why a search of this table may not find what was meant."""
        name = name_of(table)
        if table not in self.seen:
            yield f"The ledger has no row of {name}: no agent wrote one, or it is not watched."
        if namesakes := [each for each in self.seen if each[1] == asked_as and each != table]:
            others = ", ".join(sorted(map(".".join, namesakes)))
            yield f"Only {'.'.join(table)} was searched. The ledger also has rows of {others}."
        columns = self.seen.get(table, {}).keys()
        if gone := sorted(columns - self.in_catalog.get(table, columns)):
            yield (
                f"Older rows of {name} have columns that it has no longer: {', '.join(gone)}. "
                "If one was renamed, search by its old name too."
            )

    def spelling(self, table: TableName, column: str, text: str) -> str:
        """A value that a person wrote, as PostgreSQL writes it."""
        bases = self.in_catalog.get(table, {}) | self.seen.get(table, {})
        if bases and column not in bases:
            hint = _hint(column, bases)
            raise BadInput(f"The table {name_of(table)} has no column {column[:200]!r}.{hint}")
        if len(text) > _LONGEST_VALUE:
            raise BadInput(f"A value of over {_LONGEST_VALUE:,} characters cannot be searched.")
        base = bases.get(column, "text")
        if is_redacted(text) or base in ("text", "varchar", "bpchar", "bit"):
            return text
        query = sql.SQL("select format('%%s', %s::text::{})")
        try:
            typed = query.format(sql.Identifier("pg_catalog", base))
            return str(self._ledger.execute(typed, [text]).fetchall()[0][0])
        except psycopg.errors.UndefinedObject:  # the application's own type, such as an enum
            return text
        except (psycopg.DataError, UnicodeError):
            raise BadInput(f"{text[:200]!r} is no value of {column}, which is {base}.") from None

    def leading_to_changes(self) -> list[ForeignKey]:
        """The foreign keys from whose child a table can be reached that agents have changed."""
        worthwhile = set(self.seen)
        while True:
            keys = sorted(key for key in self.foreign_keys if key.child in worthwhile)
            if worthwhile.issuperset(key.parent for key in keys):
                return keys
            worthwhile.update(key.parent for key in keys)

    def present_rows(
        self, table: TableName, cells: Mapping[str, Collection[str]], columns: Sequence[str]
    ) -> list[Row]:
        """The `columns` of the rows that have one of the values in each of `cells`."""
        shown = sql.SQL("case when {0} is not null then format('%%s', {0}) end")
        query = sql.SQL("select {} from {} where {} limit {}").format(
            sql.SQL(", ").join(shown.format(_identifier(name)) for name in columns),
            _identifier(*table),
            sql.SQL(" and ").join(sql.SQL("{} = any (%s)").format(_identifier(n)) for n in cells),
            _MOST_ROWS + 1,
        )
        try:
            with self._application.transaction():
                self._application.execute(_READING)
                params = [values.array_literal(texts) for texts in cells.values()]
                rows: list[Row] = self._application.execute(query, params).fetchall()
        except psycopg.Error as error:
            raise CannotRead(error.diag.message_primary or "the query failed") from None
        except UnicodeError:
            raise CannotRead("a value is no text") from None
        if len(rows) > _MOST_ROWS:
            raise CannotRead(f"over {_MOST_ROWS:,} of its rows match")
        return rows


def _identifier(*names: str) -> sql.Identifier:
    return sql.Identifier(*(name.replace("%", "%%") for name in names))  # the query has parameters


def _hint(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
