"""Options that the commands over the ledger share."""

import getpass
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from statewatch.core.errors import BadInput

_TIME = "an age (30m, 12h, 7d) or an ISO date or time, in UTC unless it says"


class ListFormat(StrEnum):
    JSON = "json"
    CSV = "csv"


FormatOption = Annotated[
    ListFormat | None, typer.Option("--format", help="Print JSON, or CSV for a spreadsheet.")
]
RelatedOption = Annotated[
    bool, typer.Option("--related", help="Also the records that refer to them, however indirectly.")
]
TablesOption = Annotated[
    str | None,
    typer.Option(
        "--database",
        metavar="URL",
        help="The application's database, where --related reads records that no agent touched.",
    ),
]
SinceOption = Annotated[str | None, typer.Option(metavar="TIME", help=f"From this time: {_TIME}.")]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Before this time.")]
AgentOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only of this agent.")]
WorkflowOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only of this workflow.")]
RuleOption = Annotated[
    str | None,
    typer.Option(
        metavar="[POLICY/]RULE", help="Only where this rule objected or asked for approval."
    ),
]
LimitOption = Annotated[int, typer.Option(min=0, max=10**9, help="The most to list; 0 for all.")]
FullOption = Annotated[bool, typer.Option("--full", help="Cut no value or list short.")]
ByOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decides. The default is your login name.")
]


def person(by: str | None) -> str:
    try:
        return getpass.getuser() if by is None else by
    except (OSError, KeyError):
        raise BadInput("This account has no name. Say who decides with --by NAME.") from None


def chosen_format(form: ListFormat | None, as_json: bool) -> ListFormat | None:
    if as_json and form is ListFormat.CSV:
        raise BadInput("Give either --json or --format csv.")
    return ListFormat.JSON if as_json else form


@contextmanager
def progress(title: str, hidden: bool = False) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    errors = Console(stderr=True)
    with Progress(
        *columns,
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=hidden or not errors.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def moment(text: str | None) -> datetime | None:
    from statewatch.ledger.times import parse_time

    return None if text is None else parse_time(text)


def print_lines(lines: Iterable[str]) -> None:
    typer.echo("\n".join(lines))


def at_most(found: list[Any], limit: int) -> None:
    """Cut a list that was fetched with one to spare, and say so."""
    if limit and len(found) > limit:
        del found[limit:]
        typer.echo(f"These are the newest {limit}. --limit 0 lists all.", err=True)
