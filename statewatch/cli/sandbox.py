"""`statewatch sandbox`."""

from typing import Annotated

import typer

from statewatch.cli._shared import JsonOption, print_json


def register(app: typer.Typer) -> None:
    app.command()(sandbox)


def sandbox(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Default: bash.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Open a shell with an empty, private PostgreSQL, which is deleted when you exit.

    OWNER_URL leads to its database. STATEWATCH_DATABASE and STATEWATCH_LEDGER work once you have
    run `statewatch init --database "$OWNER_URL" --role agent`. To read the WAL instead, there are
    OTHER_URL, WATCHER_URL and LEDGER_URL, as in the README. SUPERUSER_URL can do anything.
    """
    from statewatch.demo.sandbox import SHELL, private_database, run_inside

    with private_database() as variables:
        if as_json:
            print_json(variables)
        elif not command:
            typer.echo("This shell has a private PostgreSQL at $OWNER_URL. `exit` deletes it.")
        status = run_inside(command or SHELL, variables)
    raise typer.Exit(status)
