"""`statewatch runs resolve` and `runs false-alarms`."""

from enum import StrEnum
from typing import Annotated

import typer

from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json


class OutcomeChoice(StrEnum):
    FIXED = "fixed"
    FALSE_ALARM = "false-alarm"
    ACCEPTED = "accepted"


def resolve(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    outcome: Annotated[
        OutcomeChoice,
        typer.Option("--as", help="It was put right, it was right, or it stays wrong."),
    ],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. It is recorded.")],
    ledger: LedgerOption,
    by: options.ByOption = None,
    mistaken: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POLICY/RULE",
            help="This rule's alarm, or the `reviewer`'s, was false, though the run was wrong. "
            "Repeatable.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Close a run's findings, with who and why. The verdict stays; resolve again to correct."""
    from dataclasses import asdict

    from statewatch.cli import _ledger_text, _terminal
    from statewatch.ledger import reading, resolutions

    who = options.person(by)
    with reading.connect(ledger) as connection:
        made = resolutions.resolve(
            connection, run_id, outcome.value, by=who, reason=reason, mistaken=mistaken or ()
        )
    if as_json:
        print_json({"run": run_id, **asdict(made)})
    else:
        title = f"Run {_terminal.plain(run_id)} is resolved:"
        options.print_lines([title, *_ledger_text.resolution_lines([made])])


def false_alarms(ledger: LedgerOption, as_json: JsonOption = False) -> None:
    """Show each rule's, and the reviewer's, share of false alarms among the resolved runs."""
    from statewatch.cli._terminal import table_lines
    from statewatch.ledger import alarms, reading
    from statewatch.reliability.false_alarms import shares
    from statewatch.reliability.figures import percent

    with reading.connect(ledger) as connection:
        found = shares(alarms.tally(connection).by_name)
    if as_json:
        print_json(found)
        return
    titles = ("RAISED BY", "FALSE ALARMS", "SHARE", "95% INTERVAL", "FIXED", "ACCEPTED", "IN QUEUE")
    rows = [
        (
            each["name"],
            f"{each['false_alarms']} of {each['resolved']}",
            percent(each["share"]),
            " to ".join(map(percent, each["interval"] or ())),
            *(str(each[name]) for name in ("fixed", "accepted", "unresolved")),
        )
        for each in found
    ]
    options.print_lines(table_lines(titles, rows) if rows else ["No run has raised an alarm."])
