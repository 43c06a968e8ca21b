"""Whether capture and the ledger are installed, and cover what the gated role can write."""

import secrets
import shlex
from typing import Any

from statewatch.database.connections import Connection, OwnConnection, connect_async
from statewatch.database.install import migrations
from statewatch.database.powers import SetupProblem, explain_powers, powers_query

_INSTALLED = "select from pg_proc where oid = to_regproc('statewatch.applied_migrations')"
_UNWATCHED = """
with mine as (select oid from pg_roles where pg_has_role(session_user, oid, 'member'))
select c.oid::regclass::text from pg_class c
where c.relkind in ('r', 'f') and c.relpersistence <> 't' and c.oid >= 16384
    and c.relnamespace <> 'statewatch'::regnamespace
    and c.oid not in (
        select tgrelid from pg_trigger
        where tgname = (select statewatch.trigger_name(session_user)) and tgenabled = 'A'
    )
    and (
        (c.relkind = 'r' and c.relnamespace in (
            select oid from pg_namespace where nspname = any (statewatch.watched_schemas())
        ) and not exists (
            select from pg_depend
            where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
        ))
        or exists (
            select from mine m
            where has_any_column_privilege(m.oid, c.oid, 'insert, update')
                or has_table_privilege(m.oid, c.oid, 'delete')
        )
    )
order by 1
"""


async def installation_problems(connection: Connection) -> list[SetupProblem]:
    """What keeps `serve` from starting. The connection is the gated role's."""
    user = connection.info.user
    init = init_command(user)
    if not await _rows(connection, _INSTALLED):
        unfit = await _rows(connection, *powers_query(user, ["public"]))
        cause = f"statewatch is not set up in database {connection.info.dbname}."
        return [SetupProblem(cause, init_command("NEW_ROLE") if unfit else init)]
    [(applied, schemas, guarded)] = await _rows(
        connection,
        "select statewatch.applied_migrations(), statewatch.watched_schemas()::text[], exists ("
        "select from pg_trigger where tgrelid = to_regclass('statewatch.unjudged') "
        "and tgname = 'commit_guard' and tgenabled = 'A')",
    )
    if set(migrations()) - set(applied):
        return [SetupProblem("An older statewatch set up this database.", init)]
    if powers := await _rows(connection, *powers_query(user, schemas or ["public"])):
        return explain_powers(powers)
    if schemas is None:
        return [SetupProblem(f"The role {user} is not gated.", init)]
    if not guarded:
        return [SetupProblem("The commit guard has been disabled.", init)]
    return []


async def ledger_problems(url: str, application: OwnConnection | None) -> list[SetupProblem]:
    """Raises Unavailable. `application` is given once it is known to be set up."""
    same = "A change and its record are one transaction: give --ledger the database of --database."
    async with await connect_async(url, "the ledger") as ledger:
        if not await _rows(ledger, _INSTALLED):
            cause = f"There is no ledger in database {ledger.info.dbname}."
            return [SetupProblem(cause, same if application else init_command("ROLE"))]
        [(writable,)] = await _rows(
            ledger, "select has_table_privilege(to_regclass('statewatch.gate_keys'), 'insert')"
        )
        if not writable:
            cause = f"The role {ledger.info.user} cannot write the ledger."
            return [SetupProblem(cause, "Give --ledger the login statewatch_ledger.")]
        if application is None:
            return []
        # An advisory lock is seen in its own database and nowhere else.
        key = secrets.randbits(62)
        await ledger.execute("select pg_advisory_lock(%s)", [key])
        async with application.use() as connection:
            [(free,)] = await _rows(connection, "select pg_try_advisory_xact_lock(%s)", [key])
    cause = "--ledger and --database lead to different databases."
    return [SetupProblem(cause, same)] if free else []


def init_command(role: str) -> str:
    command = f"statewatch init --database OWNER_URL --role {shlex.quote(role)}"
    return f"As the tables' owner, run: {command}"


async def unwatched_tables(connection: Connection) -> list[str]:
    """Tables without capture that are in a watched schema, or that the role can write."""
    return [name for (name,) in await _rows(connection, _UNWATCHED)]


async def _rows(connection: Connection, query: str, params: Any = None) -> list[Any]:
    return await (await connection.execute(query, params)).fetchall()
