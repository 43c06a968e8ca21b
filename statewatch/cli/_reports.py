"""What `report` and `trial` have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

from statewatch.cli._shared import print_json
from statewatch.core.errors import BadInput

GroupByOption = Annotated[
    list[str] | None,
    typer.Option(
        "--by",
        "--group-by",
        metavar="FIELD",
        help="Group by model (the default), workflow, both or none.",
    ),
]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write one self-contained page.")
]
BarsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--min-pass-hat",
        metavar="K=VALUE",
        help="Exit 1 if a group's unbiased pass^K is below VALUE. A task with fewer than K "
        "attempts counts as 0. Repeatable.",
    ),
]


def parse_grouping(given: list[str] | None) -> list[str]:
    from statewatch.reliability.summary import GROUPINGS

    words = [word.strip().lower() for text in given or ["model"] for word in text.split(",")]
    for word in words:
        if word not in GROUPINGS:
            raise BadInput(f"Cannot group by {word!r}; choose model, workflow, both or none.")
    return sorted({field for word in words for field in GROUPINGS[word]})


def check_page_path(page: Path | None, source: Path | None) -> None:
    """Before the work, which for a trial can be hours."""
    if page and (page.is_dir() or not page.parent.is_dir()):
        raise BadInput(f"Cannot write {page}: give a file name in a folder that exists.")
    if page and source and page.resolve() == source.resolve():
        raise BadInput(f"--html {page} would overwrite the input; choose another name.")


def show(report: dict[str, Any], bars: dict[int, float], as_json: bool, page: Path | None) -> bool:
    """Print the report, and say whether it clears the bars."""
    from statewatch.cli._report_text import print_report, printable
    from statewatch.reliability.bars import missed_bars

    missed = missed_bars(report, bars)
    if as_json:
        print_json(report)
    else:
        print_report(report)
    if page:
        from statewatch.reliability.page import report_page

        try:
            page.write_text(report_page(report), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"Cannot write {page}: {error.strerror}.") from None
    for line in missed:
        typer.echo(f"statewatch: {printable(line)}", err=True)
    return not missed
