"""`statewatch doctor`."""

from typing import Annotated

import typer

from statewatch.cli._shared import (
    Capture,
    ConfigOption,
    GatedDatabaseOption,
    JsonOption,
    PoliciesOption,
    SidecarLedger,
    print_json,
)


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    config: ConfigOption = None,
    database: GatedDatabaseOption = None,
    ledger: SidecarLedger = None,
    capture: Annotated[Capture | None, typer.Option(help="As for serve.")] = None,
    policies: PoliciesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check connections, grants, capture and policies, and name the fix for each problem.

    It takes the settings of `serve`, and exits 1 if it finds a problem.
    """
    import asyncio

    from statewatch.config.loading import load_settings
    from statewatch.diagnosis import diagnose

    flags = {"database": database, "ledger": ledger, "policies": policies}
    settings = load_settings(config, flags | {"capture": capture and capture.value})
    results = asyncio.run(diagnose(settings))
    healthy = not any(result.problems for result in results)
    if as_json:
        checks = [
            {"check": r.check, "ok": not r.problems, "problems": r.problems}
            | ({"warnings": r.warnings} if r.warnings else {})
            for r in results
        ]
        print_json({"ok": healthy, "checks": checks})
    else:
        for result in results:
            mark = (
                typer.style("FAIL", fg="red")
                if result.problems
                else typer.style("ok  ", fg="green")
            )
            typer.echo(
                f"{mark} {result.check}" + ("" if result.problems else f": {result.summary}")
            )
            for problem in result.problems:
                typer.echo(f"       {problem}")
            for warning in result.warnings:
                typer.echo(f"       {typer.style('Warning:', fg='yellow')} {warning}")
    raise typer.Exit(0 if healthy else 1)
