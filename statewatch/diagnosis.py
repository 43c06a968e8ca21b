"""The checks of `statewatch doctor`. They change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import psycopg

from statewatch.config.settings import Settings
from statewatch.core.errors import StatewatchError
from statewatch.database import checks
from statewatch.database.application import ApplicationDatabase
from statewatch.mcp.probes import virtual_tables
from statewatch.policy import load_policies
from statewatch.policy.checking import check_against


@dataclass(frozen=True)
class Diagnosis:
    check: str
    summary: str = ""  # of what was found to be fine
    problems: Sequence[str] = ()


async def diagnose(settings: Settings) -> list[Diagnosis]:
    database = ApplicationDatabase.of(settings, virtual_tables(settings))
    try:
        results = await _database(database) if settings.database else []
        usable = not any(result.problems for result in results[:2])
        results.append(await _ledger(settings, database if settings.database and usable else None))
        return [*results, await _policies(settings, database if usable else None)]
    finally:
        await database.close()


async def _database(database: ApplicationDatabase) -> list[Diagnosis]:
    try:
        async with database.own.use() as connection:
            info = connection.info
            reached = Diagnosis("database", f"{info.dbname} as {info.user}")
            problems = await checks.installation_problems(connection)
            role = Diagnosis(
                "role", "gated, and unable to switch capture off", list(map(str, problems))
            )
            fix = checks.init_command(info.user)
        if problems:
            return [reached, role]
        await database.load(always=True)
    except StatewatchError as error:
        return [Diagnosis("database", problems=[str(error)])]
    drift = [
        f"The table {table} has no capture, so a write to it cannot be judged. {fix} (with "
        "--schema if it lies in another schema). If it is a foreign table or an extension's, "
        "revoke the role's right to write to it."
        for table in database.unwatched
    ]
    return [reached, role, Diagnosis("capture", f"{len(database.catalog.tables)} tables", drift)]


async def _ledger(settings: Settings, database: ApplicationDatabase | None) -> Diagnosis:
    try:
        problems = await checks.ledger_problems(
            settings.ledger.get_secret_value(), database.own if database else None
        )
    except (StatewatchError, psycopg.Error) as error:
        return Diagnosis("ledger", problems=[str(error)])
    return Diagnosis("ledger", "reachable and writable", list(map(str, problems)))


async def _policies(settings: Settings, database: ApplicationDatabase | None) -> Diagnosis:
    try:
        policies = load_policies(settings.policies, settings.limits.policy_bytes)
    except StatewatchError as error:
        return Diagnosis("policies", problems=str(error).splitlines())
    if not policies.policies:
        return Diagnosis("policies", "none are given, so runs without `expect` are unchecked")
    if database is None:
        return Diagnosis(
            "policies", f"{len(policies.policies)} load; not checked against the tables"
        )
    try:
        mistakes = await check_against(policies, database.catalog, database.reader)
    except StatewatchError as error:
        mistakes = [str(error)]
    return Diagnosis("policies", f"{len(policies.policies)} fit the tables", mistakes)
