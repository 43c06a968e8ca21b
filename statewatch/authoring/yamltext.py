"""Writing YAML in which recorded text stays text, whatever it holds."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from statewatch.core import jsontext

_WORD = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)\Z)[a-z_][\w.-]*", re.I | re.A)


class YamlBlock(dict[str, Any]):
    """A mapping that is written a key to a line. Any other takes one line."""


class YamlLines(str):
    """A text in a list, which keeps its lines if they need no escapes."""


def block_lines(block: YamlBlock) -> Iterator[str]:
    for key, value in block.items():
        if isinstance(value, YamlBlock) and value:
            yield f"{inline(key)}:"
            yield from (f"  {line}" for line in block_lines(value))
        elif isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
            yield f"{inline(key)}:"
            for item in value:
                first, *rest = block_lines(item) if isinstance(item, YamlBlock) else [inline(item)]
                yield f"  - {first}"
                yield from (f"    {line}" for line in rest)
        elif isinstance(value, list) and value and all(isinstance(v, YamlLines) for v in value):
            yield f"{inline(key)}:"
            yield from (line for text in value for line in _text_item(text))
        else:
            yield f"{inline(key)}: {inline(value)}"


def _text_item(text: str) -> list[str]:
    lines = text.strip("\n").split("\n")
    if lines[0].startswith(" ") or not all(line.isprintable() for line in lines):
        return [f"  - {inline(text)}"]
    return ["  - |", *(line and f"    {line}" for line in lines)]


def inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inline(k)}: {inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    if not isinstance(value, str):
        return jsontext.dumps(value).decode()
    return value if _WORD.fullmatch(value) else escaped(json.dumps(value, ensure_ascii=False))


def escaped(text: str) -> str:
    """Recorded text could otherwise end a comment's line, or steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
