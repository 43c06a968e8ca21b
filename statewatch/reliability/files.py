"""Records from JSON Lines, JSON or CSV, however an editor or a spreadsheet saved them."""

import codecs
import csv
import io
import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from statewatch.core.errors import BadInput

Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line, under plain field names
FieldNames = tuple[str, ...]

ZIP_MAGIC = b"PK\x03\x04"

_HEADER_WITHIN = 100  # lines
_DELIMITERS = ",;\t|"
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PACKED = {
    ZIP_MAGIC: "a workbook or an archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}
_FILLER = re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*")  # what may stand between JSON records


def input_name(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_input(path: Path) -> bytes:
    """A user's file, or standard input for `-`."""
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {input_name(path)}: {error.strerror}.") from None


class RecordFile:
    """The records in what `read_input` gave. Its errors name the file and the line."""

    def __init__(
        self, path: Path, data: bytes, rename: Callable[[FieldNames], FieldNames] | None = None
    ) -> None:
        """`rename` has the last word on plain field names; a field renamed to "" is unused."""
        self.name = input_name(path)
        self.delimiter: str | None = None  # known once CSV is being read
        self._rename = rename
        self._known_names: dict[tuple[Any, ...], FieldNames] = {}  # by the keys as written
        self.text = self._decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
        if not self.text.strip():
            raise BadInput(f"{self.name} is empty.")
        self._suffix = path.suffix.lower()

    def error(self, line: int, problem: str) -> BadInput:
        return BadInput(f"{self.name}:{line}: {problem}")

    @property
    def is_json(self) -> bool:
        opening = re.compile(r'\{\s*["\'}]|\[\s*[{"\]]').match(self.text, self._skip(0))
        return bool(opening) or self._suffix in (".json", ".jsonl", ".ndjson")

    def _decode(self, data: bytes) -> str:
        for magic, what in _PACKED.items():
            if data.startswith(magic):
                raise BadInput(f"{self.name} is {what}.")
        encoding = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
        if not encoding and b"\0" in data[:2]:
            encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
        for candidate in [encoding] if encoding else ["utf-8-sig", "cp1252"]:
            try:
                text = data.decode(candidate)
            except UnicodeDecodeError:
                continue
            if "\0" not in text:
                return text
        raise BadInput(f"{self.name} is not text; save it as CSV or JSON Lines in UTF-8.")

    def json_records(self, loads: Callable[[str], Any]) -> Records:
        for line, value in self._json_values(loads):
            for record in value if isinstance(value, list) else [value]:
                if not isinstance(record, dict):
                    raise self.error(line, 'expected an object, such as {"task": ...}.')
                yield line, self.plain(line, record)

    def plain(self, line: int, record: dict[Any, Any]) -> dict[str, Any]:
        """The record under plain field names."""
        keys = tuple(record)
        if (names := self._known_names.get(keys)) is None:
            names = self._known_names[keys] = self._field_names(keys)
            self._refuse_twins(line, names)
        return record if names == keys else dict(zip(names, record.values(), strict=True))

    def _field_names(self, keys: Iterable[Any]) -> FieldNames:
        names = tuple(map(plain_name, keys))
        return self._rename(names) if self._rename else names

    def _json_values(self, loads: Callable[[str], Any]) -> Iterator[tuple[int, Any]]:
        """A value a line, until one is laid out otherwise; from there on the slower way."""
        position = 0
        for number, line in enumerate(self.text.split("\n"), 1):
            if line.strip():
                try:
                    yield number, loads(line)
                except ValueError:
                    yield from self._spread_json_values(position, number)
                    return
            position += len(line) + 1

    def _spread_json_values(self, position: int, line: int) -> Iterator[tuple[int, Any]]:
        decoder, text = json.JSONDecoder(parse_float=Decimal), self.text
        counted, in_list = position, False
        while (position := self._skip(position)) < len(text):
            line += text.count("\n", counted, position)
            counted = position
            if text[position] == ("]" if in_list else "["):
                position, in_list = position + 1, not in_list
                continue
            try:
                value, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too large or too deeply nested")
                if (at := getattr(error, "lineno", line)) > line:
                    cause += f", at line {at}"
                raise self.error(line, f"this record is not valid JSON ({cause}).") from None
            yield line, value
        if in_list:
            raise self.error(line, "the list is never closed; is the file cut off?")

    def _skip(self, position: int) -> int:
        filler = _FILLER.match(self.text, position)
        return filler.end() if filler else position

    def find_header(self, required: Collection[str]) -> tuple[int, str] | None:
        """How many lines stand above the header, and its delimiter."""
        for above, line in enumerate(islice(io.StringIO(self.text), _HEADER_WITHIN)):
            for delimiter in _DELIMITERS:
                if set(required) <= set(self._field_names(line.split(delimiter))):
                    return above, delimiter
        return None

    def csv_records(self, required: Collection[str], advice: str = "") -> Records:
        if not (found := self.find_header(required)):
            wanted = " and ".join(f"`{name}`" for name in required)
            first = self.text.strip().partition("\n")[0][:80]
            problem = f"has no header row with the columns {wanted}; it begins {first!r}"
            raise BadInput(f"{self.name} {problem}. {advice}".rstrip())
        above, self.delimiter = found
        lines = islice(io.StringIO(self.text), above, None)
        csv.field_size_limit(1 << 30)  # other columns may hold whole transcripts
        rows = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        header = next(rows)
        names = self._field_names(header)
        self._refuse_twins(above + 1, names)
        end = above + rows.line_num
        for row in rows:
            line, end = end + 1, above + rows.line_num
            if end > line:
                self._refuse_open_quote(line, end)
            if not "".join(row).strip() or row == header:  # blank, or two files joined
                continue
            if len(row) > len(names) and "".join(row[len(names) :]).strip():
                raise self.error(
                    line,
                    f"the row has {len(row)} fields and the header {len(names)}. "
                    f"Put quotes around a value that holds {self.delimiter!r}.",
                )
            yield line, dict(zip(names, row, strict=False))

    @cached_property
    def _line_count(self) -> int:
        return self.text.rstrip("\n").count("\n") + 1

    def _refuse_open_quote(self, first: int, last: int) -> None:
        """A quote that is never closed swallows every row after it."""
        if last < self._line_count:
            return
        tail = self.text.split("\n")[first - 1 :]
        if sum(line.count('"') for line in tail) % 2:
            raise self.error(first, "a quote opens here and is never closed.")

    def _refuse_twins(self, line: int, names: FieldNames) -> None:
        for name in names:
            if name and names.count(name) > 1:
                raise self.error(line, f"two fields are named `{name}`; rename one.")


def plain_name(key: Any) -> str:
    """`Cost (USD)` is `cost_usd`."""
    return re.sub(r"[\W_]+", "_", str(key).casefold()).strip("_")


def plain_label(value: Any) -> str | None:
    """The name of a task, model or workflow: 7, 7.0 and " 7" are one, and "" is none."""
    whole = isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value)
    text = "" if value is None else str(int(value) if whole else value)
    return unicodedata.normalize("NFC", text).strip() or None
