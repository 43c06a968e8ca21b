"""Values, rows and tables as lines for a terminal."""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len
from typer import style

from statewatch.core import jsontext
from statewatch.core.differences import Passage, compare
from statewatch.core.documents import change_document
from statewatch.core.model import AWAITING_APPROVAL
from statewatch.core.records import Change
from statewatch.core.redaction import Redaction

_COLOURS = {
    **dict.fromkeys(("pass", "ok", "allowed", "approved", "used", "insert"), "green"),
    **dict.fromkeys(("fail", "fail (silent)", "blocked", "denied", "delete"), "red"),
    **dict.fromkeys(("wrong", "missing", "extra"), "red"),
    **dict.fromkeys(("error", "unchecked", "would_block", "pending", "update"), "yellow"),
    "committed": "green",
    "suspect": "yellow",
}
_ATTRIBUTED = {None: "", "tag": " (by tag)", "scope": " (inferred from its scope)"}
MOST_CHANGES, _LONGEST_VALUE = 50, 120


def plain(text: str) -> str:
    """With control characters spelt out, so that none can steer the terminal or fake a line."""
    return text if text.isprintable() else "".join(map(_spelt, text))


def table_lines(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [
        max(cell_len(plain(cell)) for cell in cells) for cells in zip(titles, *rows, strict=True)
    ]
    for row in (titles, *rows):
        cells = [
            (coloured(cell) if title == "VERDICT" else plain(cell))
            + " " * (width - cell_len(plain(cell)))
            for title, cell, width in zip(titles, row, widths, strict=True)
        ]
        yield "  ".join(cells).rstrip()


def diff_lines(changes: Iterable[Change], full: bool) -> Iterator[str]:
    listed = list(changes)
    for change in listed if full else listed[:MOST_CHANGES]:
        document, table = change_document(change, Redaction()), change.table
        key = ", ".join(f"{name}={value_text(document['key'][name], full)}" for name in table.key)
        note = " (irreversible)" if table.virtual else _ATTRIBUTED[change.attributed]
        yield f"{coloured(change.op)} {plain(f'{table.name} {key}').rstrip()}{note}"
        names = [name for name in change.changed_columns() if name not in table.key]
        width = max((len(plain(name)) for name in names), default=0)
        for name in names:
            values = [document[side][name] for side in ("before", "after") if document[side]]
            colours = {"insert": ["green"], "delete": ["red"]}.get(change.op, ["red", "green"])
            sides = [value_text(value, full) for value in values]
            if len(sides) == 2 and max(map(len, sides)) > _LONGEST_VALUE:
                before, after = (jsontext.dumps(value).decode() for value in values)
                sides = [_marked(passages, full) for passages in compare(before, after)]
            shown = [painted(text, fg=fg) for text, fg in zip(sides, colours, strict=True)]
            yield f"  {plain(name):{width}}  {' -> '.join(shown)}"
    if not full and len(listed) > MOST_CHANGES:
        yield f"and {len(listed) - MOST_CHANGES} more; --full shows all"


def section(title: str, lines: Iterable[str]) -> list[str]:
    body = list(indented(lines))
    return ["", painted(title, bold=True), *body] if body else []


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _marked(passages: Iterable[Passage], full: bool) -> str:
    """One side of a long value, with «» around what changed."""
    parts = []
    for kind, text in passages:
        if kind == "changed":
            parts.append(f"«{cut(text, full)}»")
        elif kind == "folded" and not full:
            parts.append(f"...({len(text)} unchanged characters)...")
        else:
            parts.append(plain(text))
    return "".join(parts)


def named_values(values: Any, full: bool) -> str:
    """Arguments or params. Each is cut on its own, so that a long one hides no other."""
    if not isinstance(values, dict):
        return value_text(values, full)
    pairs = (
        f"{value_text(name, full)}:{named_values(value, full)}" for name, value in values.items()
    )
    return "{" + ",".join(pairs) + "}"


def value_text(value: Any, full: bool) -> str:
    return cut(jsontext.dumps(value).decode(), full)


def cut(text: str, full: bool) -> str:
    if not full and len(text) > _LONGEST_VALUE:
        text = f"{text[:_LONGEST_VALUE]}... ({len(text)} characters; --full shows all)"
    return plain(text)


def ruling_word(word: str) -> str:
    """A decision, or a call's outcome."""
    return (
        painted("awaiting approval", fg="yellow") if word == AWAITING_APPROVAL else coloured(word)
    )


def coloured(word: str) -> str:
    return painted(word, fg=_COLOURS[word]) if word in _COLOURS else plain(word)


def painted(text: str, **how: Any) -> str:
    return text if os.environ.get("NO_COLOR") else style(text, **how)


def time_text(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def _spelt(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
