"""The `statewatch` command.

Each module here adds its commands in `register(app)` and imports what they need inside them, so
that `--help` stays quick.
"""

import importlib
import io
import pkgutil
import sys

import typer

from statewatch.core.errors import StatewatchError


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Judge what an AI agent did to PostgreSQL before it commits.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )

    @app.callback(invoke_without_command=True)
    def root(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
        if version:
            from importlib import metadata

            typer.echo(metadata.version("statewatch-sidecar"))
            raise typer.Exit

    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a user's letters
    try:
        build_app()(prog_name="statewatch")
    except StatewatchError as error:
        typer.echo(f"statewatch: {error}", err=True)
        sys.exit(2)
