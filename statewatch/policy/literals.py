"""Comparing a policy's literals with column values.

Python decides only for types and spellings whose meaning is beyond doubt. PostgreSQL decides the
rest, and so also refuses whatever is no value of the type.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from statewatch.core import jsontext, values
from statewatch.core.records import Column
from statewatch.core.yamlfile import as_json

JSON_TYPES = ("json", "jsonb")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_DAY = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_MOMENT = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+](0\d|1[0-4])(:[0-5]\d)?)?)?", re.ASCII
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TRUTHS = dict.fromkeys(["t", "true", "yes", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["f", "false", "no", "off", "0"], False)


def as_text(base: str, value: Any) -> str | None:
    """A YAML or JSON value as PostgreSQL reads it for a type, named as in `Column.base`."""
    if value is None:
        return None
    if base.startswith("_") and isinstance(value, list):
        if base[1:] not in JSON_TYPES and any(isinstance(item, list) for item in value):
            return "{" + ",".join(as_text(base, item) or "NULL" for item in value) + "}"
        return values.array_literal(as_text(base[1:], item) for item in value)
    if base in JSON_TYPES or isinstance(value, dict | list | bool):
        return jsontext.dumps(as_json(value)).decode()
    return str(value)


def _number(text: str) -> Hashable:
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def _integer(bits: int, text: str) -> Hashable:
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text)
    return number if abs(number) < 2**bits and number == int(number) else None


def _moment(zoned: bool, text: str) -> Hashable:
    match = _MOMENT.fullmatch(text)
    if not match or (match[4] and not zoned):
        return None
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _json(text: str) -> Hashable:
    return ("json", values.frozen(jsontext.loads(text)))


# What a text means, or None if that is for PostgreSQL to say.
_MEANINGS: dict[str, Callable[[str], Hashable]] = {
    "text": str,
    "varchar": str,
    "bool": lambda text: _TRUTHS.get(text.lower()),
    "int2": partial(_integer, 15),
    "int4": partial(_integer, 31),
    "int8": partial(_integer, 63),
    "numeric": _number,
    "date": lambda text: date.fromisoformat(text) if _DAY.fullmatch(text) else None,
    "timestamp": partial(_moment, False),
    "timestamptz": partial(_moment, True),
    "uuid": lambda text: text.lower() if _UUID.fullmatch(text.lower()) else None,
    "json": _json,
    "jsonb": _json,
}


def meaning(base: str, text: str | None) -> Hashable:
    """Equal for two texts that are one value. None for NULL; a unique object if unsure."""
    if text is None:
        return None
    try:
        found = _MEANINGS[base](text) if base in _MEANINGS else None
    except (ValueError, RecursionError):
        found = None
    return object() if found is None else found


def same_in_any_order(base: str, one: str | None, other: str | None) -> bool:
    return _bag(values.to_json(base, one)) == _bag(values.to_json(base, other))


def _bag(value: Any) -> Hashable:
    if isinstance(value, list):
        return (list, frozenset(Counter(map(_bag, value)).items()))
    if isinstance(value, dict):
        return (dict, frozenset((key, _bag(item)) for key, item in value.items()))
    return values.frozen(value)


class Literal:
    """What one column must equal."""

    __slots__ = ("_spelt_out", "base", "decided", "meaning", "position", "text")

    def __init__(self, position: int, column: Column, value: Any) -> None:
        self.position, self.base = position, column.base
        self.text = as_text(column.base, value)
        self.meaning = meaning(column.base, self.text)
        if isinstance(self.meaning, bool):  # in PostgreSQL's spelling, a finding shows a boolean
            self.text = "t" if self.meaning else "f"
        self.decided = type(self.meaning) is not object  # whether `matches` can be used
        if self.text is not None and not column.deterministic:
            self.decided = False
        # '{"a": 1}' may be meant as that object, the way it is in SQL, or as a string.
        quoted = self.base in JSON_TYPES and isinstance(value, str) and value[:1] in ("{", "[")
        self._spelt_out = meaning(column.base, value) if quoted else self.meaning

    def matches(self, text: str | None) -> bool:
        return text == self.text or meaning(self.base, text) in (self.meaning, self._spelt_out)
