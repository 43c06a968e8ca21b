"""`statewatch init`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from statewatch.database.connections import SyncConnection
    from statewatch.database.install import Plan
    from statewatch.database.stages import NewRole, StageEvent

_INTERRUPTED = 130
_SCRIPT_HEAD = """\
-- Run as the tables' owner or a superuser. Each table has a transaction of its own, which fails
-- rather than keep the application waiting. If one does, print the script again for what is left.
"""


def register(app: typer.Typer) -> None:
    app.command()(init)


def init(
    database: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="STATEWATCH_DATABASE",
            help="The application's database, as the owner of its tables.",
        ),
    ],
    role: Annotated[
        str,
        typer.Option(
            "--role", metavar="ROLE", help="A login for the agent alone; created if missing."
        ),
    ],
    schema: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A schema to watch. Repeatable; public if none is."),
    ] = None,
    table: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Of its schema, watch only this [schema.]table. Repeatable."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Leave this [schema.]table unwatched; writes pass. Repeatable."
        ),
    ] = None,
    no_grant: Annotated[
        list[str] | None,
        typer.Option(
            "--no-grant", metavar="GLOB", help="Grant nothing on this [schema.]table. Repeatable."
        ),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Forget each earlier --table and --exclude.")
    ] = False,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to retry a busy table.")
    ] = 60,
    print_sql: Annotated[
        bool, typer.Option("--print-sql", help="Print the SQL for a DBA, and change nothing.")
    ] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Take the role's capture off. The ledger stays.")
    ] = False,
) -> None:
    """Install, upgrade or repair capture, the commit guard and the ledger.

    It is safe on a live database, and goes on where it was stopped. Run it again after a migration
    that adds tables. New roles get the passwords in STATEWATCH_ROLE_PASSWORD and
    STATEWATCH_LEDGER_PASSWORD, or generated ones that are shown once.
    """
    from statewatch.core.errors import BadInput
    from statewatch.database import install

    if remove and (table or exclude or no_grant or reset):
        raise BadInput("--remove takes all capture off. For some tables, use --exclude alone.")
    wanted = install.Installation(
        role,
        schema or (),
        os.environ.get("STATEWATCH_ROLE_PASSWORD"),
        os.environ.get("STATEWATCH_LEDGER_PASSWORD"),
        tables=table or (),
        excluded=exclude or (),
        ungranted=no_grant or (),
        reset=reset,
    )
    with install.session(database) as connection:
        if remove:
            plan = install.plan_removal(connection, role)
        else:
            plan = install.plan_install(connection, wanted)
        for note in plan.notes:
            typer.echo(f"Note: {note}", err=True)
        if print_sql:
            _print_script(plan)
            return
        try:
            install.apply(connection, plan, wait, _progress(plan))
        except KeyboardInterrupt:
            typer.echo("Stopped. What is done stays; run this again to go on.", err=True)
            raise typer.Exit(_INTERRUPTED) from None
        if not remove:
            _report(connection, plan, role)
        elif plan.stages:
            typer.echo(f"Capture is off: {role} can write without a sidecar. The ledger stays.")
        else:
            typer.echo(f"The role {role} is not gated; nothing was changed.")


def _print_script(plan: "Plan") -> None:
    typer.echo(f"{_SCRIPT_HEAD}\n{plan.script()}".encode(errors="surrogateescape"))
    if plan.plain_passwords and plan.new_roles:
        typer.echo("Note: This server takes no hashes, so the script holds passwords.", err=True)
    for role in plan.new_roles:
        _show_password(role, to_stderr=True)


def _progress(plan: "Plan") -> Callable[["StageEvent"], None]:
    tables_done, tables = 0, sum(1 for stage in plan.stages if stage.lock)

    def show(event: "StageEvent") -> None:
        nonlocal tables_done
        stage = event.stage
        if not event.done:
            users = f" (process {', '.join(map(str, event.blockers))})" if event.blockers else ""
            typer.echo(f"Busy, and put off until later: {stage.label}{users}", err=True)
        elif stage.lock:
            tables_done += 1
            typer.echo(f"[{tables_done}/{tables}] {stage.label}", err=True)
        else:
            for role in stage.roles:  # at once, since a later stage may be stopped
                typer.echo(f"Created the role {role.name}.")
                _show_password(role, to_stderr=False)

    return show


def _report(connection: "SyncConnection", plan: "Plan", role: str) -> None:
    from statewatch.database.schema import LEDGER_ROLE
    from statewatch.database.survey import survey

    created = [new.name for new in plan.new_roles]
    for name in (role, LEDGER_ROLE):
        if name not in created and (plan.migrations or created):
            typer.echo(f"The role {name} exists already, and keeps its password.")
    if plan.migrations:
        typer.echo(f"Applied {_count(len(plan.migrations), 'migration')} to the schema statewatch.")
    schemas = plan.choice.schemas
    found = survey(connection, role, schemas)
    typer.echo(
        f"The role {role} is gated on {_count(found.watched, 'table')} in {', '.join(schemas)}."
    )
    if found.excluded:
        typer.echo(f"Left unwatched on purpose: {_count(found.excluded, 'table')}.")
    for power in found.powers:
        typer.echo(f"Warning: serve will refuse this role. {power}", err=True)
    for problem in [*found.lacking_rights, *found.lacking_capture]:
        typer.echo(f"Warning: {problem}", err=True)
    typer.echo(f"Next: statewatch serve, with --database as {role} and --ledger as {LEDGER_ROLE}.")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _show_password(role: "NewRole", *, to_stderr: bool) -> None:
    if role.is_generated:
        typer.echo(f"Password of {role.name} (shown this once): {role.password}", err=to_stderr)
