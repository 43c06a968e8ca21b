"""`statewatch instrument`."""

from typing import Annotated

import typer

from statewatch.cli._shared import print_json
from statewatch.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(instrument)


def instrument(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    as_json: Annotated[
        bool, typer.Option("--json", help="Run nothing; print the command and what it would get.")
    ] = False,
) -> None:
    """Run a Python tool server or backend so that its SQL names the run that caused it.

    COMMAND needs no change, and its Python (3.9 or later) needs no statewatch.
    """
    from statewatch.instrument import launching

    if as_json:
        print_json({"command": command, "env": launching.environment()})
        return
    try:
        launching.launch(command)
    except launching.CannotLaunch as error:
        raise BadInput(str(error)) from None
