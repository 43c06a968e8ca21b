"""`statewatch runs undo`"""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from statewatch.cli import _ledger as options
from statewatch.cli._shared import JsonOption, LedgerOption, print_json
from statewatch.core.errors import BadInput

if TYPE_CHECKING:
    from statewatch.repair.plan import UndoConflict
    from statewatch.repair.undoing import UndoReport

_HEADLINES = {
    "ready": "can be undone{}. Nothing was changed; --apply --reason TEXT does it.",
    "applied": "is undone{}.",
    "conflict": "was not undone, because of conflicts. Nothing was changed.",
    "nothing": "has nothing that can be put back. Nothing was changed.",
}


def undo(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    ledger: LedgerOption,
    # No variable stands in for it: STATEWATCH_DATABASE is the gated role's.
    database: Annotated[
        str, typer.Option(metavar="URL", help="The application's database, as the tables' owner.")
    ],
    sql: Annotated[bool, typer.Option("--sql", help="Print a script for psql.")] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Do it. Needs --reason.")] = False,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why. It is recorded.")] = None,
    by: options.ByOption = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="A TABLE or TABLE.COLUMN to leave alone. Repeatable."),
    ] = None,
    no_triggers: Annotated[
        bool, typer.Option("--no-triggers", help="Keep the application's triggers from firing.")
    ] = False,
    full: options.FullOption = False,
    as_json: JsonOption = False,
) -> None:
    """Put back what a run changed. The default is a preview. Exits 1 on a conflict."""
    from statewatch.ledger import reading
    from statewatch.repair import advice, undoing

    if sql and apply:
        raise BadInput("Give either --sql or --apply.")
    if apply and not reason:
        raise BadInput("An undo is recorded with who and why. Give --reason TEXT.")
    with reading.connect(ledger) as books, undoing.connect(database) as application:
        undoer = undoing.Undoer(books, application, run_id, ignore or (), triggers=not no_triggers)
        if apply:
            report = undoer.apply(options.person(by), reason or "")
        elif sql:
            report = undoer.printed(options.person(by), reason or "a script of `runs undo --sql`")
        else:
            report = undoer.preview()
    steps = list(advice.next_steps(report.plan, report.conflicts))
    if report.state == "applied" and undoer.awaits_resolution:
        resolve = f"statewatch runs resolve {shlex.quote(run_id)} --as fixed --reason TEXT"
        steps.append(f"The run's findings stay open. To close them: {resolve}")
    if as_json:
        print_json(_document(run_id, report, steps))
    elif report.script:
        typer.echo(report.script.encode(), nl=False)  # UTF-8, whatever the locale
    else:
        typer.echo("\n".join(_lines(run_id, report, steps, full)), err=sql)
    all_stays = apply and report.state == "nothing" and report.plan.is_partial
    raise typer.Exit(1 if report.conflicts or all_stays else 0)


def _document(run_id: str, report: "UndoReport", steps: list[str]) -> dict[str, Any]:
    from statewatch.core.documents import change_document
    from statewatch.core.redaction import Redaction

    plan = report.plan
    return {
        "run": run_id,
        "state": report.state,
        "changes": [change_document(change, Redaction()) for change in plan.changes()],
        "conflicts": [conflict._asdict() for conflict in report.conflicts],
        "not_undone": [leftover._asdict() for leftover in plan.leftovers],
        "next_steps": steps,
        "inferred": plan.inferred,
        "sql": report.script,
    }


def _lines(run_id: str, report: "UndoReport", steps: list[str], full: bool) -> Iterator[str]:
    from statewatch.cli._terminal import diff_lines, plain, section

    plan = report.plan
    yield f"Run {plain(run_id)} {_HEADLINES[report.state].format(' in part' * plan.is_partial)}"
    yield from filter(None, [plan.inference])
    yield from section("Conflicts", (plain(_conflict(each)) for each in report.conflicts))
    if any(conflict.kind == "undone" for conflict in report.conflicts):
        return
    yield from section("What you can do", map(plain, steps))
    title = "Put back" if report.state == "applied" else "Would be put back"
    yield from section(title, diff_lines(plan.changes(), full))
    yield from section("Cannot be undone", (plain(each.message) for each in plan.leftovers))


def _conflict(conflict: "UndoConflict") -> str:
    from statewatch.core import jsontext

    key = (
        f"{name}={jsontext.dumps(value).decode()}" for name, value in (conflict.key or {}).items()
    )
    where = f"{conflict.place} {', '.join(key)}".strip()
    return f"{where}: {conflict.message}" if where else conflict.message
