"""`statewatch audit erase`"""

from contextlib import nullcontext
from typing import Annotated

import typer

from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json
from statewatch.core.errors import BadInput, Conflict


def erase(
    ledger: LedgerOption,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why. It is kept, so do not name the person.")
    ],
    conditions: Annotated[
        list[str] | None, typer.Argument(metavar="[COLUMN=VALUE]...", help="For --record.")
    ] = None,
    run: Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeatable.")] = None,
    record: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE COLUMN=VALUE", help="The runs that `history` finds for it."),
    ] = None,
    related: options.RelatedOption = False,
    database: options.TablesOption = None,
    by: options.ByOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only name the runs.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove runs' rows, arguments and dialogue for good. Exit 1 if some may be left."""
    from statewatch.cli._terminal import plain
    from statewatch.database.connections import connect
    from statewatch.ledger import erasing, reading
    from statewatch.ledger.history.search import find_history

    if not (run or record) or bool(record) != bool(conditions) or len(record or ()) > 1:
        raise BadInput("Say what to erase: --run ID, or one --record TABLE COLUMN=VALUE.")
    if (related or database) and not record:
        raise BadInput("--related and --database belong to --record.")
    run_ids, left, notes = dict.fromkeys(run or ()), [], []
    with reading.connect(ledger) as connection:
        connection.execute("set statement_timeout = 0")
        for run_id in run_ids:
            erasing.check_erasable(connection, run_id)
        if record and conditions:
            with connect(database) if database else nullcontext() as application:
                found = find_history(
                    connection, record[0], conditions, related=related, database=application
                )
            left, notes = [f"Not searched: {gap}" for gap in found.gaps], found.notes
            for run_id in dict.fromkeys(event.run.id for event in found.events):
                try:
                    erasing.check_erasable(connection, run_id)
                    run_ids[run_id] = None
                except Conflict as why:
                    left.append(str(why))
        entries = (
            {}
            if dry_run
            else erasing.erase(connection, list(run_ids), by=options.person(by), reason=reason)
        )
    notes = [*left, *notes]
    if as_json:
        runs = [{"id": run_id, "entries": entries.get(run_id)} for run_id in run_ids]
        print_json({"runs": runs, "dry_run": dry_run, "complete": not left, "notes": notes})
    else:
        lines = [_line(run_id, entries.get(run_id)) for run_id in run_ids]
        options.print_lines(map(plain, [*(lines or ["No run was found to erase."]), *notes]))
    raise typer.Exit(1 if left else 0)


def _line(run_id: str, entries: int | None) -> str:
    if entries is None:
        return f"Would erase run {run_id}."
    return (
        f"Erased run {run_id}: {entries:,} entries." if entries else f"{run_id} is erased already."
    )
