"""`statewatch runs`"""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from statewatch.cli import _ledger as options
from statewatch.cli import _resolving, _undo
from statewatch.cli._shared import JsonOption, LedgerOption, print_json
from statewatch.core.errors import BadInput, NotFound

if TYPE_CHECKING:
    from statewatch.ledger.damage import SalvagedRun


class VerdictChoice(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    UNCHECKED = "unchecked"


class ReviewChoice(StrEnum):
    OK = "ok"
    SUSPECT = "suspect"
    ERROR = "error"
    NONE = "none"


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Read and resolve recorded runs.", no_args_is_help=True)
    group.command("list")(list_runs)
    group.command("show")(show)
    group.command("undo")(_undo.undo)
    group.command("resolve")(_resolving.resolve)
    group.command("false-alarms")(_resolving.false_alarms)
    app.add_typer(group, name="runs")


def list_runs(
    ledger: LedgerOption,
    silent: Annotated[bool, typer.Option("--silent", help="Only silent failures.")] = False,
    unresolved: Annotated[
        bool,
        typer.Option("--unresolved", help="Only silent failures and suspect runs in the queue."),
    ] = False,
    rule: options.RuleOption = None,
    workflow: options.WorkflowOption = None,
    agent: options.AgentOption = None,
    verdict: Annotated[VerdictChoice | None, typer.Option(help="Only with this verdict.")] = None,
    review: Annotated[ReviewChoice | None, typer.Option(help="Only with this review.")] = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Only held runs whose changes were undone.")
    ] = False,
    rehearsals: Annotated[
        bool | None, typer.Option("--rehearsals/--no-rehearsals", help="Only rehearsals, or none.")
    ] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Only with this in their metadata. Repeatable."),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Only with this param, or an intent. Repeatable."),
    ] = None,
    since: options.SinceOption = None,
    until: options.UntilOption = None,
    limit: options.LimitOption = 100,
    form: options.FormatOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the open runs, then those that ended, newest first."""
    from statewatch.cli import _ledger_text
    from statewatch.core import jsontext
    from statewatch.ledger import damage, reading, run_lists

    form = options.chosen_format(form, as_json)
    which = reading.Filter(
        *(options.moment(since), options.moment(until), agent, workflow, rule),
        silent=silent,
        unresolved=unresolved,
        verdict=verdict.value if verdict else None,
        review=review.value if review else None,
        rolled_back=rolled_back,
        rehearse=rehearsals,
        metadata=metadata or (),
        params=param or (),
    )
    most = limit + 1 if limit else sys.maxsize
    with reading.connect(ledger) as connection:
        with options.progress("Indexing") as progress:
            blind_spots = run_lists.blind_spots(connection, which, progress)
        with reading.snapshot(connection):
            found = reading.open_runs(connection, which, most)
            found += reading.list_runs(connection, which, most)
        options.at_most(found, limit)
        if blind_spots and not found:
            raise BadInput(blind_spots[0])
        for blind_spot in blind_spots:
            typer.echo(blind_spot, err=True)
        if form is options.ListFormat.CSV:
            sys.stdout.buffer.writelines(run_lists.csv_lines(found))
            return
        if form is None:
            options.print_lines(
                _ledger_text.runs_table(found) if found else ["No runs were found."]
            )
            return
        runs = filter(None, (damage.salvage_run(connection, summary.id) for summary in found))
        sys.stdout.buffer.write(b"[")
        for number, run in enumerate(runs):  # one at a time: each may be large
            document = jsontext.dumps(_document(run), indent=True)
            sys.stdout.buffer.write(b"," + document if number else document)
        sys.stdout.buffer.write(b"]\n")


def show(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    ledger: LedgerOption,
    full: options.FullOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show a run: its findings, its rows before and after, its calls and decisions."""
    from statewatch.cli import _ledger_text
    from statewatch.ledger import approvals, damage, reading

    with reading.connect(ledger) as connection:
        found = damage.salvage_run(connection, run_id)
        if found is None:
            raise NotFound(
                f"The ledger has no run {run_id!r}. `statewatch runs list` shows the ids."
            )
        requests = approvals.requests_of(connection, found.run.decisions)
    if as_json:
        print_json(_document(found))
    else:
        options.print_lines(_ledger_text.run_lines(found, requests, full=full))


def _document(found: "SalvagedRun") -> dict[str, Any]:
    from statewatch.core.documents import run_document
    from statewatch.core.redaction import Redaction

    document = run_document(found.run, Redaction())
    return {**document, "doubts": found.doubts} if found.doubts else document
