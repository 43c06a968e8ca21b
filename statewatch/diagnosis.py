"""The checks of `statewatch doctor`. They change nothing."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import psycopg

from statewatch.config.settings import Settings
from statewatch.core.errors import StatewatchError
from statewatch.database import checks
from statewatch.database.application import ApplicationDatabase
from statewatch.database.connections import connect, query_failed
from statewatch.database.survey import Survey, survey
from statewatch.gate.upstream import LoginFailed, Upstream
from statewatch.ledger.examining import examine
from statewatch.mcp.probes import virtual_tables
from statewatch.policy import load_policies
from statewatch.policy.checking import check_against
from statewatch.review.prompt import read_instructions
from statewatch.review.reviewer import review_warning
from statewatch.runs.feeds import refuse_what_needs_the_gate, scope_warnings
from statewatch.wal.checks import survey_as_sidecar
from statewatch.wal.database import database_of

_GATE_CONNECTIONS = 8  # the catalog's, three for rules, three of the watchman, and a tool server's
_WAL_CONNECTIONS = 6  # the catalog's, three for rules, one for positions, and the stream


@dataclass(frozen=True)
class Diagnosis:
    check: str
    summary: str = ""  # of what was found to be fine
    problems: Sequence[str] = ()
    warnings: Sequence[str] = ()  # of what may be meant, and so fails no check


async def diagnose(settings: Settings) -> list[Diagnosis]:
    database = database_of(settings, virtual_tables(settings))
    examine_database = _gated_database if settings.has_gate else _watched_database
    try:
        results, usable = await examine_database(database) if settings.database else ([], True)
        results.append(await _ledger(settings, database if settings.has_gate and usable else None))
        results.append(await _policies(settings, database if usable else None))
        return [*results, _review(settings)] if settings.review.url else results
    finally:
        await database.close()


async def _gated_database(database: ApplicationDatabase) -> tuple[list[Diagnosis], bool]:
    """With whether `serve` would start on it."""
    try:
        if pooled := await checks.pooler_problems(database.own.url, "the database"):
            return [Diagnosis("database", problems=list(map(str, pooled)))], False
        async with database.own.use() as connection:
            problems = await checks.installation_problems(connection)
            cursor = await connection.execute("select current_database(), session_user")
            [(name, role)] = await cursor.fetchall()
            troubles = await checks.service_problems(connection, is_installed=not problems)
            troubles += await checks.limit_problems(connection, _GATE_CONNECTIONS)
        reached = Diagnosis(
            "database",
            f"{name} as {role}",
            [*map(str, troubles), *await _gate_login_problems(database)],
        )
        if problems:
            return [reached, Diagnosis("role", problems=list(map(str, problems)))], False
        await database.load(always=True)
        found = await asyncio.to_thread(_survey, database, role)
    except StatewatchError as error:
        return [Diagnosis("database", problems=[str(error)])], False
    rights = list(map(str, found.lacking_rights))
    tables = _tables(len(database.catalog.tables), found.excluded)
    return [
        reached,
        Diagnosis("role", "gated, and unable to switch capture off", rights),
        Diagnosis("capture", tables, found.lacking_capture),
    ], True


async def _watched_database(database: ApplicationDatabase) -> tuple[list[Diagnosis], bool]:
    """With whether its tables could be read."""
    try:
        troubles = await checks.pooler_problems(database.own.url, "the database")
        async with database.own.use() as connection:
            cursor = await connection.execute("select current_database(), session_user")
            [(name, role)] = await cursor.fetchall()
            troubles += await checks.limit_problems(connection, _WAL_CONNECTIONS)
        found = await asyncio.to_thread(survey_as_sidecar, database.own.url)
        await database.load(always=True)
    except StatewatchError as error:
        return [Diagnosis("database", problems=[str(error)])], False
    tables = _tables(found.watched, found.excluded)
    return [
        Diagnosis("database", f"{name} as {role}", list(map(str, [*troubles, *found.server]))),
        Diagnosis("role", "may read the WAL and the tables", *found.role.texts()),
        Diagnosis("capture", tables, *found.tables.texts()),
    ], True


def _tables(watched: int, excluded: int) -> str:
    others = f", and {excluded} left unwatched on purpose" if excluded else ""
    return f"{watched} tables{others}"


async def _gate_login_problems(database: ApplicationDatabase) -> list[str]:
    """The gate does not log in through libpq, so it can fail where libpq does not."""
    upstream = Upstream(await database.own.options(), is_pooled=database.own.is_pooled)
    try:
        backend, _ = await upstream.connect({})
    except LoginFailed as error:
        return [f"The gate cannot log in to the database: {error}."]
    backend.close()
    return []


def _survey(database: ApplicationDatabase, role: str) -> Survey:
    with connect(database.own.url) as connection:
        try:
            connection.execute("set role none")
            return survey(connection, role, database.catalog.schemas)
        except psycopg.Error as error:
            raise query_failed(error) from None


async def _ledger(settings: Settings, database: ApplicationDatabase | None) -> Diagnosis:
    url, gated = settings.ledger.get_secret_value(), database.own if database else None
    try:
        problems = await checks.ledger_problems(url, gated, is_apart=not settings.has_gate)
        problems = problems or await examine(url, settings.limits.lease_seconds)
    except (StatewatchError, psycopg.Error) as error:
        return Diagnosis("ledger", problems=[str(error)])
    return Diagnosis("ledger", "takes entries and seals them", list(map(str, problems)))


def _review(settings: Settings) -> Diagnosis:
    try:
        read_instructions(settings.review.instructions)
    except StatewatchError as error:
        return Diagnosis("review", problems=[str(error)])
    warning = review_warning(settings)
    summary = f"by {settings.review.model}; its endpoint was not tried"
    return Diagnosis("review", summary, warnings=[warning] if warning else [])


async def _policies(settings: Settings, database: ApplicationDatabase | None) -> Diagnosis:
    try:
        policies = load_policies(settings.policies, settings.limits.policy_bytes)
        if settings.capture == "wal":
            refuse_what_needs_the_gate(policies)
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
    infers = settings.capture == "wal" and settings.attribution != "tagged"
    warnings = scope_warnings(policies) if infers else []
    return Diagnosis("policies", f"{len(policies.policies)} fit the tables", mistakes, warnings)
