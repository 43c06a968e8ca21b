"""Turning the JSON records that a probe read into rows, in PostgreSQL's text for each type."""

import re
from collections.abc import Callable, Hashable
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from statewatch.core import jsontext, values
from statewatch.core.records import Row, Table

_BARE_ELEMENT = re.compile(r'(?!null$)[^{},"\\\s]+', re.IGNORECASE | re.ASCII)


class Unreadable(Exception):
    """What a probe got cannot be made into rows. The message quotes no value."""


def rows_of(table: Table, records: Any) -> list[Row]:
    """`records` is one record, a list of them, or null or `{}` for none."""
    if records is None or records == {}:
        return []
    rows: dict[Hashable, Row] = {}
    for record in records if isinstance(records, list) else [records]:
        if not isinstance(record, dict):
            raise Unreadable("`records` gave something that is no JSON object")
        row = tuple(_text(c.name, c.base, c.type, record.get(c.name)) for c in table.columns)
        if any(row[at] is None for at in table.key_positions):
            raise Unreadable(f"a record lacks its key ({', '.join(table.key)})")
        if rows.setdefault(table.identity(row), row) != row:
            raise Unreadable(f"two records have the same key ({', '.join(table.key)})")
    return list(rows.values())


def _text(column: str, base: str, type: str, value: Any) -> str | None:
    try:
        return None if value is None else _WRITERS[base](value)
    except (ValueError, TypeError, ArithmeticError, AttributeError, KeyError):
        raise Unreadable(f"a record's {column} is not of type {type}") from None


def _string(value: Any) -> str:
    text = value if isinstance(value, str) else jsontext.dumps(value, sort_keys=True).decode()
    if b"\0" in text.encode():
        raise ValueError
    return text


def _number(value: Any) -> Decimal:
    number = Decimal(str(value))
    if not number.is_finite() or abs(number.adjusted()) > 1000:
        raise ValueError
    return number


def _integer(bits: int) -> Callable[[Any], str]:
    def write(value: Any) -> str:
        number = _number(value)
        if number != int(number) or not -(1 << bits - 1) <= number < 1 << bits - 1:
            raise ValueError
        return str(int(number))

    return write


def _moment(value: Any, zoned: bool) -> str:
    moment = datetime.fromisoformat(value)
    if zoned and moment.tzinfo:
        moment = moment.astimezone(UTC)
    text = moment.replace(tzinfo=None).isoformat(" ")
    return (text.rstrip("0") if moment.microsecond else text) + ("+00" if zoned else "")


def _strings(value: Any) -> str:
    if not isinstance(value, list):
        raise TypeError
    items = ("NULL" if item is None else _element(_string(item)) for item in value)
    return "{" + ",".join(items) + "}"


def _element(text: str) -> str:
    """Quoted only where PostgreSQL quotes it, since arrays of text are compared as text."""
    return text if _BARE_ELEMENT.fullmatch(text) else values.array_literal([text])[1:-1]


_WRITERS: dict[str, Callable[[Any], str]] = {
    "text": _string,
    "int4": _integer(32),
    "int8": _integer(64),
    "numeric": lambda value: f"{_number(value):f}",
    "bool": lambda value: {"true": "t", "1": "t", "false": "f", "0": "f"}[str(value).lower()],
    "date": lambda value: date.fromisoformat(value).isoformat(),
    "timestamp": lambda value: _moment(value, zoned=False),
    "timestamptz": lambda value: _moment(value, zoned=True),
    "uuid": lambda value: str(UUID(value)),
    "jsonb": lambda value: jsontext.dumps(value, sort_keys=True).decode(),
    "_text": _strings,
}
