"""JSON that keeps numbers exact, as money and long keys need."""

import json
from collections.abc import Iterator
from decimal import Decimal
from types import GeneratorType
from typing import Any

import orjson

_WORTH_TRIMMING = 1 << 16


def loads(text: str | bytes) -> Any:
    """Parse JSON, with fractions as Decimal. Raises ValueError on anything that is not JSON."""
    try:
        return json.loads(text, parse_float=Decimal, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ArithmeticError:
        raise ValueError("a number in the JSON is out of range") from None


def dumps(value: Any, *, indent: bool = False, sort_keys: bool = False) -> bytes:
    """Serialize to UTF-8. Decimals stay numbers; times become RFC 3339."""
    options = (orjson.OPT_INDENT_2 if indent else 0) | (orjson.OPT_SORT_KEYS if sort_keys else 0)
    return trimmed(_untrimmed(value, options))


def _untrimmed(value: Any, options: int = 0) -> bytes:
    try:
        return orjson.dumps(value, default=_encode, option=options)
    except orjson.JSONEncodeError:
        return orjson.dumps(_tamed(value, depth=200), default=_encode, option=options)


def trimmed(dumped: bytes) -> bytes:
    """What orjson makes of a long text keeps up to sixteen times its size reserved."""
    return bytes(memoryview(dumped)) if len(dumped) > _WORTH_TRIMMING else dumped


def verbatim(text: str) -> Any:
    """Stands for text that is JSON already, which `dumps` copies."""
    return orjson.Fragment(text)


def pieces(value: Any) -> Iterator[bytes]:
    """As `dumps`, with a generator for an array, so that the whole is never in memory."""
    if isinstance(value, GeneratorType):
        yield b"["
        for number, item in enumerate(value):
            yield b"," if number else b""
            yield from pieces(item)
        yield b"]"
    elif isinstance(value, dict) and GeneratorType in map(type, value.values()):
        lazy = {key: item for key, item in value.items() if isinstance(item, GeneratorType)}
        plain = {key: item for key, item in value.items() if key not in lazy}
        yield dumps(plain)[:-1]
        for number, (key, item) in enumerate(lazy.items()):
            yield (b"," if number or plain else b"") + dumps(key) + b":"
            yield from pieces(item)
        yield b"}"
    else:
        yield _untrimmed(value)  # nobody keeps it, and trimming would hold it twice


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _encode(value: Any) -> Any:
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value)) if value.is_finite() else str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _tamed(value: Any, depth: int) -> Any:
    """Rewrite what orjson refuses: integers past 64 bits, lone surrogates, deep nesting."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int) and not isinstance(value, bool):
        return Decimal(value)
    if isinstance(value, dict | list | tuple) and depth == 0:
        return "(nested too deeply)"
    if isinstance(value, dict):
        return {_tamed(str(key), 0): _tamed(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tamed(item, depth - 1) for item in value]
    return value
