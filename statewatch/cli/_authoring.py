"""`statewatch policy test`, `case`, `draft` and `backtest`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from statewatch.cli import _authoring_help
from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.")]


def register(policy_app: typer.Typer) -> None:
    policy_app.command(epilog=_authoring_help.TEST)(test)
    policy_app.command()(case)
    policy_app.command(epilog=_authoring_help.DRAFT)(draft)
    policy_app.command()(backtest)


def test(
    paths: Paths,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Use this database, as its tables' owner, in a transaction that is rolled back. "
            "Default: a temporary PostgreSQL.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail if no case triggered some rule.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Run the cases in NAME_test.yaml against the policy NAME.yaml beside it."""
    from statewatch.authoring import testing
    from statewatch.cli import _authoring_text

    report = testing.run_cases(paths, database)
    if as_json:
        print_json(report)
    else:
        _print(_authoring_text.test_lines(report))
    if report["failed"] or (strict and report["untriggered"]):
        raise typer.Exit(1)


def case(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    ledger: LedgerOption,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="A login that can read the tables, for the rows that rules look up."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a recorded run as a test case. One that was a false alarm expects a pass."""
    from statewatch.authoring.transcribing import transcribe
    from statewatch.authoring.yamltext import escaped
    from statewatch.ledger import reading

    with reading.connect(ledger) as connection:
        transcript = transcribe(connection, run_id, database)
    if as_json:
        print_json(transcript.file)
        for note in transcript.notes:
            typer.echo(escaped(note), err=True)
    else:
        typer.echo(transcript.yaml.encode(), nl=False)


def draft(
    workflow: Annotated[str, typer.Option(metavar="NAME", help="The workflow that it is for.")],
    ledger: LedgerOption,
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN...", help="The ids of runs that were right.")
    ] = None,
) -> None:
    """Print a first policy that describes what some good runs did."""
    from statewatch.authoring import draft as drafting
    from statewatch.ledger import reading

    with reading.connect(ledger) as connection:
        good = drafting.good_runs(connection, workflow, runs or ())
    for run in good:
        if run.verdict == "fail":
            typer.echo(f"statewatch: run {run.id!r} failed its policies; taken as good.", err=True)
    typer.echo(drafting.draft(workflow, good).encode(), nl=False)


def backtest(
    paths: Paths,
    ledger: LedgerOption,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="A login that can read the tables, for rules that look them up."
        ),
    ] = None,
    schema: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A watched schema; repeatable. Default: public and those that the runs wrote.",
        ),
    ] = None,
    workflow: options.WorkflowOption = None,
    agent: options.AgentOption = None,
    since: options.SinceOption = None,
    limit: Annotated[
        int, typer.Option(min=0, max=10**9, metavar="N", help="The latest N runs; 0 for all.")
    ] = 1000,
    as_json: JsonOption = False,
) -> None:
    """Show what policies would have flagged among recorded runs, beside the verdicts then."""
    from statewatch.authoring import backtest as backtesting
    from statewatch.cli import _authoring_text
    from statewatch.ledger import reading
    from statewatch.policy import load_policies

    policies = load_policies(paths)
    which = reading.Filter(options.moment(since), agent=agent, workflow=workflow)
    with reading.connect(ledger) as connection:
        runs = backtesting.recorded_runs(connection, policies, which, limit)
        erased = reading.count_erased(connection, which)
    if erased:
        typer.echo(f"Erased runs cannot be replayed: {erased:,} are left out.", err=True)
    report = backtesting.backtest(policies, runs, database or ledger, schema or ())
    if as_json:
        print_json(report)
    else:
        _print(_authoring_text.backtest_lines(report))
    if len(report["runs"]) == limit:
        typer.echo(f"These are the newest {limit} runs. --limit 0 replays all.", err=True)


def _print(lines: Iterable[str]) -> None:
    from statewatch.cli._terminal import plain

    options.print_lines(map(plain, lines))
