"""What `statewatch init` says: while it works, and of the state that it leaves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import typer

from statewatch.database.connections import SyncConnection
from statewatch.database.install import Plan
from statewatch.database.logins import role_exists
from statewatch.database.schema import LEDGER_ROLE
from statewatch.database.stages import Name, NewRole, StageEvent, statement
from statewatch.database.survey import survey
from statewatch.wal.checks import survey_wal

_SCRIPT_HEAD = """\
-- Run as the tables' owner or a superuser. Each table has a transaction of its own, which fails
-- rather than keep the application waiting. If one does, print the script again for what is left.
"""


@dataclass
class InitReport:
    lines: list[str]
    warnings: list[str] = field(default_factory=list)
    advice: str | None = None  # the next step
    facts: dict[str, Any] = field(default_factory=dict)  # for --json

    def show(self) -> None:
        for line in self.lines:
            typer.echo(line)
        for warning in self.warnings:
            typer.echo(f"Warning: {warning}", err=True)
        if self.advice:
            typer.echo(f"Next: {self.advice}")


def script(plan: Plan) -> str:
    return f"{_SCRIPT_HEAD}\n{plan.script()}"


def print_script(plan: Plan) -> None:
    typer.echo(script(plan).encode(errors="surrogateescape"))
    if plan.plain_passwords and plan.new_roles:
        typer.echo("Note: This server takes no hashes, so the script holds passwords.", err=True)
    for role in plan.new_roles:
        _show_password(role, to_stderr=True)


def progress(plan: Plan, *, to_stderr: bool) -> Callable[[StageEvent], None]:
    tables_done, tables = 0, sum(1 for stage in plan.stages if stage.lock)

    def show(event: StageEvent) -> None:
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
                typer.echo(f"Created the role {role.name}.", err=to_stderr)
                _show_password(role, to_stderr=to_stderr)

    return show


def document(plan: Plan, facts: dict[str, Any]) -> dict[str, Any]:
    created = [
        {"name": role.name, "password": role.password if role.is_generated else None}
        for role in plan.new_roles
    ]
    return facts | {"created_roles": created, "migrations": plan.migrations, "notes": plan.notes}


def gate_installed(connection: SyncConnection, plan: Plan, role: str) -> InitReport:
    found = survey(connection, role, plan.choice.schemas)
    lines = _schema_lines(plan, role, LEDGER_ROLE)
    return InitReport(
        lines + _table_lines(f"The role {role} is gated on", plan, found.watched, found.excluded),
        [f"serve will refuse this role. {power}" for power in found.powers]
        + [str(problem) for problem in [*found.lacking_rights, *found.lacking_capture]],
        f"statewatch serve, with --database as {role} and --ledger as {LEDGER_ROLE}.",
        {"schemas": plan.choice.schemas, "watched": found.watched, "excluded": found.excluded},
    )


def gate_removed(connection: SyncConnection, plan: Plan, role: str) -> InitReport:
    said = f"The role {role} is not gated; nothing was changed."
    if plan.stages:
        said = f"Capture is off: {role} can write without a sidecar. The ledger stays."
    return InitReport([said], facts={"removed": bool(plan.stages)})


def wal_installed(connection: SyncConnection, plan: Plan, role: str) -> InitReport:
    found = survey_wal(connection, role)
    problems = [*found.server, *found.role.problems, *found.tables.problems]
    return InitReport(
        _table_lines(f"The role {role} watches", plan, found.watched, found.excluded),
        [str(each) for each in [*problems, *found.role.warnings, *found.tables.warnings]],
        "statewatch init --ledger-only on another database, unless you have. Then statewatch serve "
        f"--capture wal, with --database as {role} and --ledger there, as {LEDGER_ROLE}.",
        {"schemas": plan.choice.schemas, "watched": found.watched, "excluded": found.excluded},
    )


def wal_removed(connection: SyncConnection, plan: Plan, role: str) -> InitReport:
    said = "There is no publication statewatch; nothing was changed."
    if plan.stages:
        said = "The publication is gone, and the replica identities that init changed are put back."
    report = InitReport([said], facts={"removed": bool(plan.stages)})
    drop = statement("drop role {};", Name(role))
    if any(drop in stage.statements for stage in plan.closing) and role_exists(connection, role):
        report.warnings.append(f"This login may not drop the role. Ask a DBA to run: {drop}")
    return report


def ledger_installed(plan: Plan) -> InitReport:
    return InitReport(
        [*_schema_lines(plan, LEDGER_ROLE), "The ledger is up to date."],
        advice=f"statewatch serve, with --ledger as {LEDGER_ROLE} in this database.",
    )


def _schema_lines(plan: Plan, *roles: str) -> list[str]:
    created = [new.name for new in plan.new_roles]
    lines = [
        f"The role {name} exists already, and keeps its password."
        for name in roles
        if name not in created and (plan.migrations or created)
    ]
    if applied := len(plan.migrations):
        lines.append(f"Applied {_count(applied, 'migration')} to the schema statewatch.")
    return lines


def _table_lines(opening: str, plan: Plan, watched: int, excluded: int) -> list[str]:
    lines = [f"{opening} {_count(watched, 'table')} in {', '.join(plan.choice.schemas)}."]
    if excluded:
        lines.append(f"Left unwatched on purpose: {_count(excluded, 'table')}.")
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _show_password(role: NewRole, *, to_stderr: bool) -> None:
    if role.is_generated:
        typer.echo(f"Password of {role.name} (shown this once): {role.password}", err=to_stderr)
