"""Options and output that several commands have in common."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Capture(StrEnum):
    GATE = "gate"
    WAL = "wal"


LedgerOption = Annotated[
    str,
    typer.Option(
        "--ledger",
        envvar="STATEWATCH_LEDGER",
        metavar="URL",
        help="The application's database, as statewatch_ledger.",
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", envvar="STATEWATCH_CONFIG", metavar="FILE", help="A statewatch.yaml."),
]
GatedDatabaseOption = Annotated[
    str | None,
    typer.Option(
        "--database", metavar="URL", help="The application's database, as the gated role."
    ),
]
SidecarLedger = Annotated[
    str | None,
    typer.Option("--ledger", metavar="URL", help="The same database, as statewatch_ledger."),
]
PoliciesOption = Annotated[
    list[Path] | None,
    typer.Option("--policies", metavar="PATH", help="A policy file or folder. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    from statewatch.core import jsontext

    # As bytes, since JSON is UTF-8 whatever the locale.
    typer.echo(jsontext.dumps(value, indent=True))
