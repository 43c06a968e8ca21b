"""CSV whose cells stay text in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from statewatch.core import jsontext
from statewatch.core.documents import Document

_LONGEST_CELL = 32_000  # Excel holds 32,767 UTF-16 units
# Where a cell starts, also for a program that splits at semicolons, and a formula follows.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def lines(columns: Sequence[str], rows: Iterable[Document]) -> Iterator[bytes]:
    yield codecs.BOM_UTF8 + _csv_line(columns)  # the mark is for Excel
    for row in rows:
        yield _csv_line(_cell(row.get(name)) for name in columns)


def _cell(value: Any) -> str:
    if value is None or value == "":
        return ""
    if isinstance(value, datetime):
        return value.isoformat()
    text = value if isinstance(value, str) else jsontext.dumps(value).decode()
    text = text[: _LONGEST_CELL + 1]
    if not text.isprintable():
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    if ";" in text or _FORMULA.match(text):
        text = _FORMULA.sub("'", text)
    if len(text) * 2 > _LONGEST_CELL and len(units := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        return units[: 2 * _LONGEST_CELL].decode("utf-16-le", errors="ignore") + " (cut short)"
    return text


def _csv_line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().encode()
