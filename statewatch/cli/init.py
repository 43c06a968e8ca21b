"""`statewatch init`."""

import os
from typing import Annotated

import typer

from statewatch.cli._shared import Capture, JsonOption, print_json

_INTERRUPTED = 130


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
        str | None,
        typer.Option(
            "--role",
            metavar="ROLE",
            help="A login for the agent alone, or for reading the WAL; created if missing.",
        ),
    ] = None,
    capture: Annotated[
        Capture,
        typer.Option(
            envvar="STATEWATCH_CAPTURE", help="By triggers and the gate, or by reading the WAL."
        ),
    ] = Capture.GATE,
    ledger_only: Annotated[
        bool,
        typer.Option(
            "--ledger-only", help="Put just the ledger there, apart from the application."
        ),
    ] = False,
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
    keep_identity: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB",
            help="With --capture wal: no REPLICA IDENTITY FULL on this [schema.]table. Repeatable.",
        ),
    ] = None,
    reset: Annotated[
        bool,
        typer.Option("--reset", help="Forget each earlier --table, --exclude and --keep-identity."),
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
    as_json: JsonOption = False,
) -> None:
    """Install, upgrade or repair statewatch's triggers and the ledger.

    With --capture wal it makes a publication and a role that only reads, and no trigger or schema.
    The ledger then goes into another database, with --ledger-only.

    It is safe on a live database, and goes on where it was stopped. Run it again after a migration
    that adds tables. New roles get the passwords in STATEWATCH_ROLE_PASSWORD and
    STATEWATCH_LEDGER_PASSWORD, or generated ones that are shown once.
    """
    from statewatch.cli import _init_text as text
    from statewatch.core.errors import BadInput
    from statewatch.database import install
    from statewatch.wal import install as wal

    is_wal = capture == Capture.WAL
    chooses = bool(table or exclude or no_grant or keep_identity or reset)
    if ledger_only and (role or schema or chooses or remove):
        raise BadInput("--ledger-only takes no --role, --remove or choice of tables.")
    if role is None and not ledger_only:
        raise BadInput("Missing option '--role'.")
    if remove and chooses:
        raise BadInput("--remove takes all capture off. For some tables, use --exclude alone.")
    if keep_identity and not is_wal:
        raise BadInput("--keep-identity goes with --capture wal.")
    wanted = install.Installation(
        role or "",
        schema or (),
        os.environ.get("STATEWATCH_ROLE_PASSWORD"),
        os.environ.get("STATEWATCH_LEDGER_PASSWORD"),
        tables=table or (),
        excluded=exclude or (),
        ungranted=no_grant or (),
        kept_identities=keep_identity or (),
        reset=reset,
    )
    with install.session(database) as connection:
        if not (is_wal or ledger_only) and wal.is_set_up_for(connection, wanted.role):
            raise BadInput(f"The role {role} reads this database's WAL. Add --capture wal.")
        planner = wal if is_wal else install
        if ledger_only:
            plan = install.plan_ledger(connection, wanted.ledger_password)
        elif remove:
            plan = planner.plan_removal(connection, wanted.role)
        else:
            plan = planner.plan_install(connection, wanted)
        for note in plan.notes:
            typer.echo(f"Note: {note}", err=True)
        if print_sql and as_json:
            return print_json(text.document(plan, {"sql": text.script(plan)}))
        if print_sql:
            return text.print_script(plan)
        try:
            install.apply(connection, plan, wait, text.progress(plan, to_stderr=as_json))
        except KeyboardInterrupt:
            typer.echo("Stopped. What is done stays; run this again to go on.", err=True)
            raise typer.Exit(_INTERRUPTED) from None
        if ledger_only:
            report = text.ledger_installed(plan)
        elif remove:
            report = (text.wal_removed if is_wal else text.gate_removed)(
                connection, plan, wanted.role
            )
        else:
            describe = text.wal_installed if is_wal else text.gate_installed
            report = describe(connection, plan, wanted.role)
    if as_json:
        return print_json(text.document(plan, report.facts | {"warnings": report.warnings}))
    return report.show()
