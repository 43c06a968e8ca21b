"""Column values, which travel as PostgreSQL's own text (UTC, ISO dates, shortest exact floats).

`base` is the name of a column's type under any domains, as in `pg_type`: `int4`, `_numeric`.
"""

import io
import re
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any

from statewatch.core import jsontext

_INTEGERS = frozenset({"int2", "int4", "int8", "oid"})
_FRACTIONS = frozenset({"numeric", "float4", "float8"})
_JSON = frozenset({"json", "jsonb"})
_DEEPEST = 50
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d) ([\d:.]+)(\+00)?")
_ARRAY_TOKEN = re.compile(r'[{}]|"(?:[^"\\]++|\\.)*+"|[^{},"]+', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
# Possessive, or matching would keep a place to go back to for every quote in a long value.
_RECORD_FIELD = re.compile(r'(?:"([^"]*+(?:""[^"]*+)*+)"|([^,)]*+))[,)]')
_ENDS_IN_ZERO = re.compile(r"\.\d*0(?!\d)")
_STRING_OR_FRACTION = re.compile(r'"(?:[^"\\]++|\\.)*+"|(\.\d++)(?![eE])')
# JSON of this many characters is not parsed: as objects it would take thirty times as much.
_HUGE = 1 << 18


def has_spellings(base: str) -> bool:
    """Whether two different texts can be one value of this type, like 25 and 25.00."""
    element = base.removeprefix("_")
    return element in _FRACTIONS or element in _JSON


def comparable(base: str, text: str | None) -> Hashable:
    """A value that is equal for two texts exactly when they mean the same."""
    if text is None or not has_spellings(base):
        return text
    if is_huge_json(base, text):
        return _without_spare_zeros(text)
    value = to_json(base, text)
    # In a tuple, JSON's null stays apart from NULL.
    return (frozen(value),) if base in _JSON else frozen(value)


def identifying(base: str, text: str | None) -> Hashable:
    """As `comparable`, but no larger than the text, for a key that is kept."""
    if text is None or not has_spellings(base) or base in _FRACTIONS or is_huge_json(base, text):
        return comparable(base, text)
    return _without_spare_zeros(jsontext.dumps(to_json(base, text), sort_keys=True).decode())


def is_huge_json(base: str, text: str | None) -> bool:
    return base in _JSON and text is not None and len(text) >= _HUGE


def _without_spare_zeros(text: str) -> str:
    """Equal `jsonb` values differ in nothing else. A `json` value's layout counts as its own."""
    if not _ENDS_IN_ZERO.search(text):
        return text
    shortened, position = io.StringIO(), 0
    for match in _STRING_OR_FRACTION.finditer(text):
        if match[1] and match[1].endswith("0"):
            shortened.write(text[position : match.start()] + match[1].rstrip("0").rstrip("."))
            position = match.end()
    shortened.write(text[position:])
    return shortened.getvalue()


def frozen(value: Any, depth: int = 0) -> Hashable:
    """A hashable form of a JSON value in which 1 equals 1.0 but not true."""
    if depth == _DEEPEST:  # comparing it would overflow the stack, so the rest is laid flat
        return _flattened(value)
    if isinstance(value, dict):
        return frozenset((key, frozen(item, depth + 1)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(frozen(item, depth + 1) for item in value)
    if isinstance(value, bool):
        return (bool, value)
    scalar: Hashable = value
    return scalar


def _flattened(value: Any) -> tuple[Hashable, ...]:
    parts: list[Hashable] = []
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            parts.append((dict, *sorted(item)))
            pending += [item[key] for key in sorted(item)]
        elif isinstance(item, list):
            parts.append((list, len(item)))
            pending += item
        else:
            parts.append(frozen(item))
    return tuple(parts)


def to_json(base: str, text: str | None) -> Any:
    """The value as the API shows it. Text that does not fit the type is returned as it is."""
    if text is None:
        return None
    try:
        if base in _INTEGERS:
            return int(text)
        if base in _FRACTIONS:
            number = Decimal(text)
            return number if number.is_finite() else text
        if base in _JSON:
            return jsontext.loads(text)
    except (ValueError, ArithmeticError):
        return text
    if base == "bool":
        return {"t": True, "f": False}.get(text, text)
    if base in ("timestamp", "timestamptz") and (match := _TIMESTAMP.fullmatch(text)):
        return f"{match[1]}T{match[2]}{'+00:00' if match[3] else ''}"
    if base.startswith("_") and base != "_box" and text.startswith("{"):
        return _array_to_json(base[1:], text)
    return text


def _array_to_json(element: str, text: str) -> Any:
    levels: list[list[Any]] = [[]]
    for token in (match[0] for match in _ARRAY_TOKEN.finditer(text)):
        if token == "{":
            levels.append([])
        elif token == "}":
            finished = levels.pop()
            levels[-1].append(finished)
        elif token.startswith('"'):
            levels[-1].append(to_json(element, _ESCAPE.sub(r"\1", token[1:-1])))
        else:
            levels[-1].append(None if token == "NULL" else to_json(element, token))
    return levels[0][0]


def array_literal(items: Iterable[str | None]) -> str:
    """The text of a one-dimensional array, for binding as a parameter."""
    quoted = [
        "NULL" if item is None else '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'
        for item in items
    ]
    return "{" + ",".join(quoted) + "}"


def parse_record(text: str) -> tuple[str | None, ...]:
    """Split the text of a row, `(1,"a b",)`, into its fields."""
    if '"' not in text:
        return tuple([field or None for field in text[1:-1].split(",")])
    return tuple(
        [
            match[2] or None
            if match[1] is None
            else match[1].replace('""', '"').replace("\\\\", "\\")
            for match in _RECORD_FIELD.finditer(text, 1)
        ]
    )
