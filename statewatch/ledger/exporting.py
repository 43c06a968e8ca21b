"""The ledger as JSON Lines, which can be verified offline, or as CSV."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

from statewatch.core import jsontext
from statewatch.core.documents import Document, change_document
from statewatch.core.redaction import Redaction
from statewatch.ledger.format import ROWS
from statewatch.ledger.reading import EVERYTHING, Filter, SyncConnection, snapshot, stream
from statewatch.ledger.rows import decode_changes
from statewatch.ledger.verifying import PROGRESS_STEP, OnProgress

_ENTRIES = """
    select seq, coalesce(
        (select hash from statewatch.entries where seq = entry.seq - 1),
        (select pruned_hash from statewatch.chain limit 1),
        hash
    ), hash, convert_to(body, 'UTF8')
    from statewatch.entries as entry where {} order by seq
"""
_AS_STORED = Redaction()
_CSV_COLUMNS = (
    *("seq", "at", "kind", "agent", "run", "workflow", "decision", "committed", "rules", "tool"),
    *("arguments", "statements", "findings", "changes", "policy_digest", "ending", "verdict"),
    *("silent", "approval", "state", "by", "reason", "details", "hash"),
)
_LONGEST_CELL = 32_000  # Excel holds 32,767 UTF-16 units
# Where a cell starts, also for a program that splits at semicolons, and a formula follows.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Exported(NamedTuple):
    seq: int
    line: int
    lines: int
    filtered: bool
    previous: bytes
    hash: bytes
    body: bytes


def export(
    connection: SyncConnection,
    output: BinaryIO,
    which: Filter = EVERYTHING,
    *,
    as_csv: bool = False,
    progress: OnProgress | None = None,
) -> int:
    """Write the selected entries in the chain's order, and return their number."""
    condition, params = which.sql()
    with snapshot(connection):
        count = f"select count(*) from statewatch.entries where {condition}"
        total: int = connection.execute(count, params).fetchall()[0][0]
        if as_csv:
            output.write(codecs.BOM_UTF8 + _csv_line(_CSV_COLUMNS))  # the mark is for Excel
        filtered = which != EVERYTHING
        with closing(stream(connection, _ENTRIES.format(condition), params)) as rows:
            for line, (seq, previous, digest, body) in enumerate(rows, 1):
                entry = Exported(seq, line, total, filtered, previous, digest, body)
                output.write(_csv_line(_cells(entry)) if as_csv else json_line(entry) + b"\n")
                if progress and line % PROGRESS_STEP == 0:
                    progress(line, total)
    return total


def json_line(entry: Exported) -> bytes:
    """The entry's own bytes, after what places it in the chain and its rows made readable."""
    envelope: Document = {
        "seq": entry.seq,
        "line": entry.line,
        "lines": entry.lines,
        "filtered": entry.filtered,
        "previous": entry.previous.hex(),
        "hash": entry.hash.hex(),
        "bytes": len(entry.body),
    }
    if ROWS in entry.body:
        envelope["changes"] = _changes(entry.body)
    return jsontext.dumps(envelope)[:-1] + b"," + entry.body[1:]


def _changes(body: bytes) -> list[Document] | None:
    try:
        # Rows hold only text, and nothing but closing braces follows them.
        rows = jsontext.loads(b"{" + body[body.index(ROWS) + 1 :].rstrip(b"}") + b"}")
        return [change_document(change, _AS_STORED) for change in decode_changes(rows)]
    except (ValueError, LookupError, TypeError):
        return None  # an altered entry is exported too, for `verify` to name


def _cells(entry: Exported) -> Iterator[str]:
    try:
        fields = _fields(entry.body)
    except (ValueError, LookupError, TypeError, AttributeError):
        fields = {"details": entry.body.decode(errors="replace")}
    fields |= {"seq": entry.seq, "hash": entry.hash.hex()}
    return (_cell(fields.get(name)) for name in _CSV_COLUMNS)


def _fields(body: bytes) -> Document:
    fields: Document = jsontext.loads(body)
    data = fields["data"]
    decision = data.get("attempt", data).get("decision", {})
    call = decision.get("call") or data.get("call", {})
    approval = data.get("approval", {})
    resolution = data.get("resolution", {})
    findings = data.get("end", {}).get("findings") or decision.get("findings", ())
    asked = [approval] if approval else decision.get("approvals", ())
    return fields | {
        "rules": ", ".join(fields.get("rules", ())),
        "tool": call.get("tool"),
        "arguments": call.get("arguments"),
        "statements": " | ".join(decision.get("statements", ())),
        "findings": " | ".join(f"{each['kind']}: {each['message']}" for each in findings),
        "changes": _changes(body) if ROWS in body else None,
        "policy_digest": (decision or data.get("run", {})).get("policy_digest"),
        "approval": ", ".join(each["id"] for each in asked),
        "state": approval.get("state") or resolution.get("outcome"),
        "by": approval.get("decided_by") or resolution.get("by"),
        "reason": approval.get("reason") or resolution.get("reason"),
        "details": None if decision or approval else data,
    }


def _cell(value: Any) -> str:
    if value is None or value == "":
        return ""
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
