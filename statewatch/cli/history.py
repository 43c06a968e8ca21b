"""`statewatch history`"""

import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json


def register(app: typer.Typer) -> None:
    app.command()(history)


def history(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="As [SCHEMA.]TABLE.")],
    conditions: Annotated[
        list[str], typer.Argument(metavar="COLUMN=VALUE...", help="A key, or any other columns.")
    ],
    ledger: LedgerOption,
    related: options.RelatedOption = False,
    database: options.TablesOption = None,
    limit: options.LimitOption = 10_000,
    full: options.FullOption = False,
    form: options.FormatOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show every change that agents made or attempted to some records, oldest first."""
    from statewatch.cli._history_text import history_lines
    from statewatch.database.connections import connect
    from statewatch.ledger import reading
    from statewatch.ledger.history.search import find_history

    form = options.chosen_format(form, as_json)
    with (
        reading.connect(ledger) as connection,
        connect(database) if database else nullcontext() as application,
        options.progress("Indexing") as progress,
    ):
        found = find_history(
            connection,
            table,
            conditions,
            related=related,
            database=application,
            limit=limit,
            indexing=progress,
        )
    if form is options.ListFormat.JSON:
        print_json(found.document())
    elif form is options.ListFormat.CSV:
        sys.stdout.buffer.writelines(found.csv_lines())
    else:
        options.print_lines(history_lines(found, full=full))
