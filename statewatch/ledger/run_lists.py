"""What a list of runs needs beside its query: its blind spots, and its form as a file."""

from collections.abc import Iterable, Iterator

from statewatch.core.documents import Document
from statewatch.core.redaction import is_redacted
from statewatch.ledger import index, spreadsheet
from statewatch.ledger.reading import Filter, RunSummary, SyncConnection

_FIELDS = [name for name in RunSummary._fields if name != "seq"]


def blind_spots(connection: SyncConnection, which: Filter, go_on: index.GoOn | None) -> list[str]:
    """Brings the index up to date if the filter uses it, and says what it cannot find."""
    pairs = list(which.pairs())
    if pairs:
        index.catch_up(connection, go_on)
    return [
        f"Runs that have {name!r} redacted in their {part} were not searched. Give its hash, or "
        "set STATEWATCH_REDACT_KEY to the sidecars' key."
        for part, name, spellings in pairs
        if not any(map(is_redacted, spellings)) and index.has_redacted_pairs(connection, part, name)
    ]


def summary_document(run: RunSummary) -> Document:
    return {name: getattr(run, name) for name in _FIELDS}


def csv_lines(runs: Iterable[RunSummary]) -> Iterator[bytes]:
    rows = (
        {name: ", ".join(v) if isinstance(v, list) else v for name, v in document.items()}
        for document in map(summary_document, runs)
    )
    return spreadsheet.lines(_FIELDS, rows)
