"""The ledger as JSON Lines, which can be verified offline, or as CSV."""

from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

from statewatch.core import jsontext
from statewatch.core.documents import Document, change_document
from statewatch.core.redaction import Redaction
from statewatch.ledger import spreadsheet
from statewatch.ledger.format import ERASED, ERASED_BY, ROWS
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
_ANY_ERASURE = "select from statewatch.entries where run is null and kind = 'erasure' limit 1"
_AS_STORED = Redaction()
_CSV_COLUMNS = (
    *("seq", "at", "kind", "agent", "run", "workflow", "decision", "committed", "rules", "tool"),
    *("arguments", "statements", "findings", "changes", "policy_digest", "ending", "verdict"),
    *("silent", "approval", "state", "by", "reason", "details", "hash"),
)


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
    with snapshot(connection):
        condition, params = _with_erasures(connection, which)
        count = f"select count(*) from statewatch.entries where {condition}"
        total: int = connection.execute(count, params).fetchall()[0][0]
        filtered = which != EVERYTHING
        with closing(stream(connection, _ENTRIES.format(condition), params)) as rows:
            entries = (
                Exported(seq, line, total, filtered, previous, digest, body)
                for line, (seq, previous, digest, body) in enumerate(rows, 1)
            )
            if as_csv:
                lines = spreadsheet.lines(_CSV_COLUMNS, map(_cells, entries))
            else:
                lines = (json_line(entry) + b"\n" for entry in entries)
            for line, text in enumerate(lines, 1):
                output.write(text)
                if progress and line % PROGRESS_STEP == 0:
                    progress(line, total)
    return total


def _with_erasures(connection: SyncConnection, which: Filter) -> tuple[str, list[Any]]:
    """An erased entry does not verify without its erasure."""
    condition, params = which.sql()
    if which == EVERYTHING or not connection.execute(_ANY_ERASURE).rowcount:
        return condition, params
    query = f"select distinct {ERASED_BY} from statewatch.entries where {condition} and {ERASED}"
    erasures = [seq for (seq,) in connection.execute(query, params)]
    return f"({condition} or seq = any (%s::bigint[]))", [*params, erasures]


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


def _cells(entry: Exported) -> Document:
    try:
        fields = _fields(entry.body)
    except (ValueError, LookupError, TypeError, AttributeError):
        fields = {"details": entry.body.decode(errors="replace")}
    return fields | {"seq": entry.seq, "hash": entry.hash.hex()}


def _fields(body: bytes) -> Document:
    fields: Document = jsontext.loads(body)
    data = fields["data"]
    decision = data.get("attempt", data).get("decision", {})
    call = decision.get("call") or data.get("call", {})
    approval = data.get("approval", {})
    resolution = data.get("resolution") or data.get("undo", {})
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
        "details": data.get("erasure") if decision or approval else data,
    }
