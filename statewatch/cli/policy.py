"""`statewatch policy check` and `schema`, and the group that holds the authoring commands too."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from statewatch.cli import _authoring
from statewatch.cli._shared import JsonOption, print_json
from statewatch.core.errors import BadInput

if TYPE_CHECKING:
    from statewatch.config.settings import Settings
    from statewatch.policy import PolicySet

_WATCHED_SCHEMAS = """
select distinct n.nspname::text
from pg_trigger t
join pg_proc f on f.oid = t.tgfoid and f.pronamespace = to_regnamespace('statewatch')
join pg_class c on c.oid = t.tgrelid and c.relnamespace <> f.pronamespace
join pg_namespace n on n.oid = c.relnamespace
"""


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Write, check and test policies.", no_args_is_help=True)
    group.command()(check)
    _authoring.register(group)
    group.command()(schema)
    app.add_typer(group, name="policy")


def check(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.")],
    database: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Also check tables, columns and types against this."),
    ] = None,
    schemas: Annotated[
        list[str] | None,
        typer.Option(
            "--schema",
            metavar="NAME",
            help="A watched schema; repeatable. Default: public and those that init set up.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A sidecar's config, for its probes' tables and limits."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find mistakes in policies. The exit status is 1 if there are any."""
    import asyncio

    from statewatch.config.loading import load_settings
    from statewatch.policy import linting, loading

    # The config may leave the ledger to the environment; nothing here connects to it.
    settings = load_settings(config, {"ledger": "unused"}, environ={})
    files = [file for file in loading.policy_files(paths) if not loading.is_test_file(file)]
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path}: no such file or folder")
    if not files:
        raise BadInput(f"no policy file (*.yaml, *.yml) is in {', '.join(map(str, paths))}")
    policies, mistakes = loading.survey(files, settings.limits.policy_bytes)
    mistakes += linting.lint(policies, syntax=not database)
    warnings = linting.self_comparisons(policies)
    if database and policies.policies:
        found, doubted = asyncio.run(_check_against(policies, database, schemas or (), settings))
        mistakes += found
        warnings += doubted
    _report(policies, sorted(set(mistakes), key=_place), sorted(warnings, key=_place), as_json)
    if mistakes:
        raise typer.Exit(1)


async def _check_against(
    policies: "PolicySet", url: str, schemas: Sequence[str], settings: "Settings"
) -> tuple[list[str], list[str]]:
    """The mistakes and the warnings."""
    from statewatch.database.catalog import read_catalog
    from statewatch.database.connections import connect_async
    from statewatch.database.reader import ConnectionReader
    from statewatch.mcp.probes import virtual_tables
    from statewatch.policy.checking import check_against
    from statewatch.policy.upkeep import trigger_warnings

    async with await connect_async(url) as connection:
        if not schemas:
            watched = await (await connection.execute(_WATCHED_SCHEMAS)).fetchall()
            schemas = list(dict.fromkeys(["public", *sorted(name for (name,) in watched)]))
        catalog = await read_catalog(connection, schemas, virtual_tables(settings))
        mistakes = await check_against(policies, catalog, ConnectionReader(connection, schemas))
    return mistakes, list(trigger_warnings(policies, catalog))


def _report(
    policies: "PolicySet", mistakes: Sequence[str], warnings: Sequence[str], as_json: bool
) -> None:
    if as_json:
        loaded = [
            {"name": p.name, "file": p.document.source, "digest": p.digest, "rules": p.rule_names}
            for p in policies.policies
        ]
        found = {"mistakes": [*map(_parts, mistakes)], "warnings": [*map(_parts, warnings)]}
        print_json({"ok": not mistakes, "policies": loaded, **found})
        return
    count = len(policies.policies)
    fine = f"{count} {'policy' if count == 1 else 'policies'} ok: "
    lines = [warning.replace(": ", ": warning: ", 1) for warning in warnings]
    lines += mistakes or [fine + ", ".join(policy.name for policy in policies.policies)]
    for line in lines:
        typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _parts(mistake: str) -> dict[str, Any]:
    match = re.fullmatch(r"(.*?)(?::(\d+))?: (.*)", mistake, re.DOTALL)
    file, line, message = match.groups() if match else (None, None, mistake)
    return {"file": file, "line": line and int(line), "message": message}


def _place(mistake: str) -> tuple[str, int, str]:
    parts = _parts(mistake)
    return parts["file"] or "", parts["line"] or 0, mistake


def schema() -> None:
    """Print the JSON Schema of a policy file, for editors."""
    from statewatch.policy.schema import json_schema

    print_json(json_schema())
