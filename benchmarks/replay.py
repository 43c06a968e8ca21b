"""Replay recorded runs through a real `statewatch serve`, and compare it with their labels.

python -m benchmarks.replay FOLDER [--per-run | --capture wal] [--policies PATH] [--keep] [--json]
"""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

if not __package__:  # started by its path
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.corpus import Document, read_corpus
from benchmarks.player import FIGURES, DomainReplay, Options, mismatches, replay, totals
from statewatch.cli._shared import Capture
from statewatch.core import jsontext
from statewatch.core.errors import BadInput, StatewatchError
from statewatch.demo.stack import own_the_process


def _show(results: Sequence[DomainReplay], options: Options, found: Sequence[str]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("corpus", "pass", "fail", "silent failures", "silent wrong / missing / extra")
    for group, figures in totals(results).items():
        counts = [f"{figures[name]:,}" for name in FIGURES]
        table.add_row(_printable(group), *counts[:3], " / ".join(counts[3:]))
    console.print("As /metrics shows it:", table)
    runs = [run for result in results for run in result.runs]
    for text in found[:20]:
        console.print(_printable(text[:300]), soft_wrap=True)
    if options.policies:
        for state_ok, words in ((False, "wrong"), (True, "right")):
            labelled = [run for run in runs if run.recorded["label"]["state_ok"] == state_ok]
            console.print(
                f"Of {len(labelled):,} runs labelled {words}, "
                f"{sum(run.caught for run in labelled):,} were blocked or flagged and "
                f"{sum(run.unjudged for run in labelled):,} could not be judged."
            )
    else:
        agreed = sum(not run.mismatches for run in runs)
        tables = ", and left the tables as they should be" if options.per_run else ""
        tables += ", and were undone to the identical database" if options.undo else ""
        console.print(
            f"{agreed:,} of {len(runs):,} runs got their label's verdict and kinds{tables}."
        )


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _document(results: Sequence[DomainReplay], found: Sequence[str]) -> Document:
    return {
        "metrics": {
            group: {n: each[n] for n in FIGURES} for group, each in totals(results).items()
        },
        "mismatches": found,
        "runs": [
            {"id": run.recorded["id"], "label": run.recorded["label"], "caught": run.caught}
            | {
                key: run.judged[key]
                for key in ("verdict", "findings", "errors", "committed", "decisions")
            }
            for result in results
            for run in result.runs
        ],
    }


def main(
    folder: Annotated[Path, typer.Argument(help="A corpus, or one domain of it.")],
    per_run: Annotated[
        bool, typer.Option("--per-run", help="Enforce with commit: per_run, and check the tables.")
    ] = False,
    capture: Annotated[
        Capture, typer.Option(help="With wal, the owner writes, and tags each transaction.")
    ] = Capture.GATE,
    policies: Annotated[
        list[Path] | None, typer.Option(help="Judge by these instead of each task's `expect`.")
    ] = None,
    workflow: Annotated[str | None, typer.Option(help="Default: the domain's name.")] = None,
    param: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For every run.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="TASK", help="Leave it out.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Undo each run, and compare.")] = False,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the ledgers up to read.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Replay recorded runs through a real sidecar. Exits 1 if one differs from its label."""
    if any("=" not in pair for pair in param or ()):
        raise BadInput("Write --param as NAME=VALUE.")
    if per_run and policies:
        raise BadInput(
            "--per-run applies to `expect`; with --policies, set `commit` in the policy."
        )
    if per_run and capture == Capture.WAL:
        raise BadInput("--per-run holds a run's transaction, which takes the gate.")
    params = dict(pair.split("=", 1) for pair in param or ())
    options = Options(per_run, policies or (), workflow, params, capture.value, undo)
    domains, errors = read_corpus(folder, skip or ()), Console(stderr=True)
    own_the_process()
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=errors) as bar:
        counter = bar.add_task("Replaying", total=sum(domain.run_count for domain in domains))
        with replay(domains, options, lambda: bar.advance(counter)) as results:
            bar.stop()
            found = mismatches(results, options)
            if as_json:
                print(jsontext.dumps(_document(results, found), indent=True).decode(), flush=True)
            else:
                _show(results, options, found)
            if keep:
                for result in results:
                    ledger = f"{result.domain.name}: --ledger {result.database.ledger_url}"
                    print(ledger, file=sys.stderr)
                print("Ctrl-C removes them.", file=sys.stderr)
                while True:
                    signal.pause()
    raise typer.Exit(1 if found else 0)


if __name__ == "__main__":
    command = typer.Typer(
        add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    command.command()(main)
    try:
        command()
    except StatewatchError as error:
        print(f"replay: {error}", file=sys.stderr)
        sys.exit(2)
