"""The history of a record, and searches as files."""

import shlex
from collections.abc import Iterable

from statewatch.console import pages
from statewatch.console.query import PageQuery
from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput
from statewatch.ledger import index, reading, run_lists
from statewatch.ledger.history.results import RecordHistory
from statewatch.ledger.history.search import find_history
from statewatch.ledger.history.tables import name_of
from statewatch.ledger.reading import RunSummary, SyncConnection

_MOST_CHANGES = 2000
_MOST_RUNS = 20_000  # in a file


def page(connection: SyncConnection, query: PageQuery) -> Document:
    found = _search(connection, query) if query.get("table") or query.get("record") else None
    return {
        "history": found,
        "events": found and query.part(found.events[::-1], "events", pages.ROWS),
        "tables": sorted(map(name_of, index.seen_columns(connection))),
    }


def as_csv(connection: SyncConnection, query: PageQuery) -> Iterable[bytes]:
    return _search(connection, query).csv_lines()


def as_json(connection: SyncConnection, query: PageQuery) -> Iterable[bytes]:
    return [jsontext.dumps(_search(connection, query).document(), indent=True)]


def runs_as_csv(connection: SyncConnection, query: PageQuery) -> Iterable[bytes]:
    return run_lists.csv_lines(_all_runs(connection, query))


def runs_as_json(connection: SyncConnection, query: PageQuery) -> Iterable[bytes]:
    documents = list(map(run_lists.summary_document, _all_runs(connection, query)))
    return [jsontext.dumps(documents, indent=True)]


def _search(connection: SyncConnection, query: PageQuery) -> RecordHistory:
    try:
        conditions = shlex.split(query.get("record") or "")
    except ValueError:
        raise BadInput('Record: put a value that has a space or a quote in "quotes".') from None
    return find_history(
        connection,
        query.get("table") or "",
        conditions,
        related=query.flag("related"),
        limit=_MOST_CHANGES,
        indexing=pages.briefly(),
    )


def _all_runs(connection: SyncConnection, query: PageQuery) -> list[RunSummary]:
    which = pages.runs_filter(query)
    for blind_spot in run_lists.blind_spots(connection, which, pages.briefly()):
        raise BadInput(blind_spot)
    with reading.snapshot(connection):
        found = reading.open_runs(connection, which, _MOST_RUNS + 1)
        found += reading.list_runs(connection, which, _MOST_RUNS + 1)
    if len(found) > _MOST_RUNS:
        raise BadInput(
            f"Over {_MOST_RUNS:,} runs match. Narrow the filters, or use `statewatch runs list`."
        )
    return found
