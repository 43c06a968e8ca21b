"""`statewatch review`"""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json
from statewatch.core.errors import BadInput

LengthOption = Annotated[
    int, typer.Option(min=5000, metavar="N", help="A longer run is shortened to this in a request.")
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Have a model review runs in a batch.", no_args_is_help=True)
    group.command("export")(export)
    group.command("import")(import_answers)
    app.add_typer(group, name="review")


def export(
    ledger: LedgerOption,
    model: Annotated[str, typer.Option(metavar="NAME", help="The model that is to answer.")],
    instructions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The rules that the agent was given. Repeatable."),
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Also runs whose review failed or is out of date.")
    ] = False,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=JSON", help="Set a key of each request's body. Repeatable."),
    ] = None,
    max_characters: LengthOption = 100_000,
    workflow: options.WorkflowOption = None,
    agent: options.AgentOption = None,
    since: options.SinceOption = None,
    until: options.UntilOption = None,
    limit: options.LimitOption = 0,
    as_json: Annotated[bool, typer.Option("--json", help="The lines are JSON anyway.")] = False,
) -> None:
    """Print a request in OpenAI's Batch format for each ended run with dialogue and no review."""
    from statewatch.core import jsontext
    from statewatch.ledger import reading
    from statewatch.review import batch
    from statewatch.review.prompt import Prompt, read_instructions

    rules = read_instructions(instructions or ())
    prompt = Prompt(model, rules, max_characters, dict(map(_body_option, option or ())))
    which = reading.Filter(options.moment(since), options.moment(until), agent, workflow)
    count = 0
    with reading.connect(ledger) as connection:
        for request in islice(
            batch.requests(connection, prompt, which, again=again), limit or None
        ):
            sys.stdout.buffer.write(jsontext.dumps(request) + b"\n")
            count += 1
    if not count:
        typer.echo("No ended run with dialogue is waiting for a review.", err=True)


def import_answers(
    file: Annotated[Path, typer.Argument(help="The batch's output, or - for standard input.")],
    ledger: LedgerOption,
    threshold: Annotated[
        float, typer.Option(metavar="P", help="The `p_wrong` from which a run is suspect.")
    ] = 0.5,
    max_characters: LengthOption = 100_000,
    as_json: JsonOption = False,
) -> None:
    """Record a batch's answers as reviews. Exits 1 if a line had to be left out."""
    from statewatch.ledger import reading
    from statewatch.review import batch

    if not 0 <= threshold <= 1:
        raise BadInput("--threshold must be from 0 to 1.")
    try:
        content = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}.") from None
    answers, problems = batch.read_answers(content, str(file))
    with reading.connect(ledger) as connection:
        imported = batch.record_answers(
            connection, answers, threshold=threshold, max_characters=max_characters
        )
    problems += imported.problems
    counts = {verdict: imported.verdicts[verdict] for verdict in ("ok", "suspect", "error")}
    if as_json:
        print_json({**counts, "unchanged": imported.unchanged, "problems": problems})
    else:
        recorded = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
        typer.echo(f"Recorded: {recorded}. Unchanged: {imported.unchanged:,}.")
        for problem in problems:
            typer.echo(f"Left out: {problem}", err=True)
    if problems:
        raise typer.Exit(1)


def _body_option(pair: str) -> tuple[str, Any]:
    from statewatch.core import jsontext

    key, equals, text = pair.partition("=")
    if not (key and equals):
        raise BadInput("Write --option as KEY=JSON, such as temperature=0.")
    try:
        return key, jsontext.loads(text)
    except ValueError:
        return key, text  # a bare word, as in reasoning_effort=high
