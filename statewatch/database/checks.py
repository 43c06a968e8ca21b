"""What keeps `serve` from starting: a pooler in the way, or an install that is not sound."""

import secrets
from typing import Any

from statewatch.database.connections import Connection, server_process
from statewatch.database.coverage import EXCLUDED, init_command
from statewatch.database.lines import brief_connection
from statewatch.database.own import OwnConnection
from statewatch.database.powers import SetupProblem, explain_powers, powers_query
from statewatch.database.schema import LEDGER_ROLE, PUBLIC_FUNCTIONS, migrations

# Whether the schema is there, and whether this role may use it.
_INSTALLED = """
select has_schema_privilege(n.oid, 'usage') from pg_namespace n join pg_proc on pronamespace = n.oid
where nspname = 'statewatch' and proname = 'applied_migrations'
"""
# What a new session would find. A role that is read-only by its own default is so on purpose.
IS_READ_ONLY = """
with given as (
    select setdatabase, setrole, option_value::boolean as is_on
    from pg_db_role_setting, pg_options_to_table(setconfig)
    where option_name = 'default_transaction_read_only'
        and setdatabase in (0, (select oid from pg_database where datname = current_database()))
        and setrole in (0, (select oid from pg_roles where rolname = session_user))
)
select coalesce(
    (select is_on and setrole = 0 from given order by setrole desc, setdatabase desc limit 1),
    case when current_setting('default_transaction_read_only')::boolean then (
        select source in ('configuration file', 'command line') from pg_settings
        where name = 'default_transaction_read_only'
    ) else false end
)
"""
_DENIED_ROUTINES = """
select proname from pg_proc
where pronamespace = 'statewatch'::regnamespace and proname = any (%s)
    and not has_function_privilege(oid, 'execute')
"""
_CONNECTION_LIMITS = """
select 'ROLE', quote_ident(rolname), rolconnlimit from pg_roles
where rolname = session_user and not rolsuper
union all
select 'DATABASE', quote_ident(datname), datconnlimit from pg_database, pg_roles
where datname = current_database() and rolname = session_user and not rolsuper
"""
_INIT_LEDGER = "As that database's owner, run: statewatch init --ledger-only --database OWNER_URL"
_LOST_RIGHTS = "The schema statewatch lacks its grants, as after a restore without them."


async def pooler_problems(url: str, what: str) -> list[SetupProblem]:
    """Raises Unavailable. It sets nothing, since a pooler would pass that on to other clients."""
    async with brief_connection(url, what) as one:
        if await server_process(one) == one.info.backend_pid:
            return []
        # In session mode each connection keeps a process of its own. A pool that hands out its
        # last process gives both the same, and one that goes round gives each several.
        async with brief_connection(url, what) as other:
            order = (one, other, other, one, one, other)
            pairs = {(turn is one, await server_process(turn)) for turn in order}
    if len(pairs) == len({process for _, process in pairs}) == 2:
        return []
    cause = f"The URL of {what} leads to a pooler in transaction mode, which mixes up sessions."
    fix = (
        "Connect directly or in session mode: PgBouncer's pool_mode = session, Supabase's port "
        "5432, Neon's host without -pooler."
    )
    return [SetupProblem(cause, fix)]


async def database_problems(application: OwnConnection) -> list[SetupProblem]:
    """Raises Unavailable. The connection is the gated role's."""
    if pooled := await pooler_problems(application.url, "the database"):
        return pooled
    async with application.use() as connection:
        return await installation_problems(connection)


async def installation_problems(connection: Connection) -> list[SetupProblem]:
    # Not the login's name, which a pooler may map to another role.
    [(user,)] = await _rows(connection, "select session_user")
    init = init_command(user)
    installed = await _rows(connection, _INSTALLED)
    if not installed:
        unfit = await _rows(connection, *powers_query(user, ["public"]))
        cause = f"statewatch is not set up in database {connection.info.dbname}."
        return [SetupProblem(cause, init_command("NEW_ROLE") if unfit else init)]
    if installed == [(False,)]:
        return [SetupProblem(_LOST_RIGHTS, init)]
    [(applied, schemas, guarded)] = await _rows(
        connection,
        "select statewatch.applied_migrations(), statewatch.watched_schemas()::text[], exists ("
        "select from pg_trigger where tgrelid = to_regclass('statewatch.unjudged') "
        "and tgname = 'commit_guard' and tgenabled = 'A')",
    )
    if set(migrations()) - set(applied):
        return [SetupProblem("An older statewatch set up this database.", init)]
    excluded = [oid for (oid,) in await _rows(connection, EXCLUDED, {"role": user})]
    if powers := await _rows(connection, *powers_query(user, schemas or ["public"], excluded)):
        return explain_powers(powers, user)
    if schemas is None:
        return [SetupProblem(f"The role {user} is not gated.", init)]
    if not guarded:
        return [SetupProblem("The commit guard has been disabled.", init)]
    return []


async def service_problems(connection: Connection, *, is_installed: bool) -> list[SetupProblem]:
    """What lets a sidecar start, and keeps it from committing."""
    problems = []
    if await _rows(connection, IS_READ_ONLY) == [(True,)]:
        fix = "Turn default_transaction_read_only off. Some providers set it when the disk is full."
        problems.append(SetupProblem("The database is read-only.", fix))
    if is_installed and (
        denied := await _rows(connection, _DENIED_ROUTINES, [[*PUBLIC_FUNCTIONS]])
    ):
        cause = f"The role may not run statewatch.{denied[0][0]}, which the gate needs."
        problems.append(SetupProblem(cause, init_command("ROLE")))
    return problems


async def limit_problems(connection: Connection, needed: int) -> list[SetupProblem]:
    """A sidecar opens most of its connections when it is busy, so it starts under a low limit."""
    return [
        SetupProblem(
            f"The {kind.lower()} {name} has a CONNECTION LIMIT of {limit}, and one sidecar can "
            f"need {needed}.",
            f"Allow that many for each sidecar, or run: ALTER {kind} {name} CONNECTION LIMIT -1;",
        )
        for kind, name, limit in await _rows(connection, _CONNECTION_LIMITS)
        if 0 <= limit < needed
    ]


async def ledger_problems(
    url: str, application: OwnConnection | None, *, is_apart: bool
) -> list[SetupProblem]:
    """Raises Unavailable. A gated `application` is given once it is known to be set up."""
    init = _INIT_LEDGER if is_apart else init_command("ROLE")
    if pooled := await pooler_problems(url, "the ledger"):
        return pooled
    same = "A change and its record are one transaction: give --ledger the database of --database."
    async with brief_connection(url, "the ledger") as ledger:
        installed = await _rows(ledger, _INSTALLED)
        if not installed:
            cause = f"There is no ledger in database {ledger.info.dbname}."
            return [SetupProblem(cause, same if application else init)]
        if installed == [(False,)]:
            return [SetupProblem(_LOST_RIGHTS, init)]
        [(user, writable)] = await _rows(
            ledger,
            "select session_user, "
            "has_table_privilege(to_regclass('statewatch.gate_keys'), 'insert')",
        )
        if not writable:
            cause = f"The role {user} cannot write the ledger."
            fix = "Give --ledger the login statewatch_ledger."
            return [SetupProblem(cause, init if user == LEDGER_ROLE else fix)]
        if application is None:
            [(applied,)] = await _rows(ledger, "select statewatch.applied_migrations()")
            is_old = set(migrations()) - set(applied)
            return [SetupProblem("An older statewatch set up the ledger.", init)] if is_old else []
        # An advisory lock is seen in its own database and nowhere else.
        key = secrets.randbits(62)
        await ledger.execute("select pg_advisory_lock(%s)", [key])
        async with application.use() as connection:
            [(free,)] = await _rows(connection, "select pg_try_advisory_xact_lock(%s)", [key])
    cause = "--ledger and --database lead to different databases."
    return [SetupProblem(cause, same)] if free else []


async def _rows(connection: Connection, query: str, params: Any = None) -> list[Any]:
    return await (await connection.execute(query, params)).fetchall()
