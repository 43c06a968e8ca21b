"""The stored form of a decision's rows, which docs/reference/ledger.md describes.

A long value that an update left alone is stored once, and named by its hash wherever it stands.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.records import Change, Column, Row, Table
from statewatch.core.redaction import Redaction
from statewatch.core.weights import long_unchanged
from statewatch.ledger.format import ROWS

_NAME_PREFIX = "unchanged:"


def unchanged_values(changes: Iterable[Change], redaction: Redaction) -> Iterator[str]:
    """Those that an entry with these changes names."""
    for change in changes:
        for at, text in long_unchanged(change).items():
            if at not in redaction.hidden(change.table):
                yield text


def encode_changes(
    changes: Sequence[Change], redaction: Redaction, stored: Collection[str] | None = None
) -> bytes:
    """With `stored`, long unchanged values are named, and given unless they are in it."""
    numbers: dict[Table, int] = {}
    has_hidden: list[bool] = []  # by the table's number
    names: dict[str, str] = {}  # by value
    rows: list[tuple[Any, ...]] = []
    for change in changes:
        table, before, after = change.table, change.before, change.after
        if (number := numbers.get(table)) is None:
            number = numbers[table] = len(numbers)
            has_hidden.append(bool(redaction.hidden(table)))
        if has_hidden[number]:
            before = before and redaction.row(table, before)
            after = after and redaction.row(table, after)
        unchanged = {} if stored is None else long_unchanged(Change(table, before, after))
        if not unchanged:
            rows.append((number, before, after))
            continue
        for text in set(unchanged.values()) - names.keys():
            names[text] = _NAME_PREFIX + hashlib.sha256(_utf8(text)).hexdigest()
        named = {at: names[text] for at, text in unchanged.items()}
        rows.append((number, _with(before, named), _with(after, named), list(named)))
    parts = [ROWS, b"[", b",".join(map(_shape, numbers)), b'],"rows":', jsontext.dumps(rows)]
    if values := sorted((name, text) for text, name in names.items() if text not in (stored or ())):
        parts += [b',"values":', jsontext.dumps(values)]
    if changes and changes[0].attributed:  # it is the same for all that one decision has
        parts += [b',"attributed":', jsontext.dumps(changes[0].attributed)]
    return b"".join(parts)


def decode_changes(data: Document, values: Mapping[str, str] | None = None) -> list[Change]:
    """A name that is not in `values` stays in the place of its value."""
    tables = [
        _table(schema, relation, tuple(map(tuple, columns)), tuple(key), bool(virtual), *anchor)
        for schema, relation, columns, key, virtual, *anchor in data.get("tables", ())
    ]
    changes = []
    for number, before, after, *named in data.get("rows", ()):
        for at in named[0] if named and values else ():
            before[at] = after[at] = (values or {}).get(before[at], before[at])
        before, after = (None if row is None else tuple(row) for row in (before, after))
        changes.append(Change(tables[number], before, after, attributed=data.get("attributed")))
    return changes


def names_in(data: Document) -> set[str]:
    """Of the values that an entry's rows need."""
    return {row[1][at] for row in data.get("rows", ()) if len(row) > 3 for at in row[3]}


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _with(row: Row | None, named: Mapping[int, str]) -> Row:
    return tuple(named.get(at, text) for at, text in enumerate(row or ()))


@lru_cache(maxsize=2048)
def _shape(table: Table) -> bytes:
    columns = [(c.name, c.type, c.base, int(c.generated)) for c in table.columns]
    shape = [table.schema, table.relation, columns, table.key, int(table.virtual)]
    return jsontext.dumps([*shape, *table.anchor])


@lru_cache(maxsize=2048)  # equal shapes should be one object: caches elsewhere go by identity
def _table(
    schema: str,
    relation: str,
    columns: tuple[Any, ...],
    key: tuple[str, ...],
    virtual: bool,
    *anchor: str,
) -> Table:
    made = tuple(Column(name, cast, base, bool(made_up)) for name, cast, base, made_up in columns)
    return Table(schema, relation, made, key, virtual, anchor)
