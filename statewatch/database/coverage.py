"""The tables that a gated role's writes can reach without capture, and what to do about each."""

import shlex
from collections.abc import Sequence
from typing import Any

from statewatch.database.connections import Connection, SyncConnection
from statewatch.database.inventory import INVENTORY, InventoryItem, trigger_name
from statewatch.database.reach import Reach
from statewatch.database.selection import glob_for

# The tables that are left unwatched on purpose. A partition goes by its root's name.
EXCLUDED = """
select c.oid from pg_class c
join pg_class root on root.oid = coalesce(pg_partition_root(c.oid), c.oid)
join pg_namespace n on n.oid = root.relnamespace
where c.relkind in ('r', 'p', 'f') and c.oid >= 16384
    and not statewatch.is_watched(%(role)s, n.nspname, root.relname)
"""
_CAN_ASK = """
select from pg_proc
where proname = 'is_watched' and pronargs = 3 and pronamespace = to_regnamespace('statewatch')
    and has_schema_privilege(pronamespace, 'usage') and has_function_privilege(oid, 'execute')
"""
_GATED_ROLES = """
select rolname, rolname = session_user from pg_roles
where statewatch.trigger_name(rolname) in (select tgname from pg_trigger)
"""
_WRITABLE = """
exists (
    select from unnest(array(
        select oid from pg_roles where pg_has_role(%(role)s, oid, 'member')
    )) as mine (role)
    where has_any_column_privilege(role, c.oid, 'insert, update')
        or has_table_privilege(role, c.oid, 'delete')
)
"""
# Other tables without capture that are in a watched schema, or that the role can write.
_UNWATCHED = f"""
select c.oid::regclass::text from pg_class c
where c.relkind in ('r', 'f') and c.relpersistence <> 't' and c.oid >= 16384
    and c.relnamespace <> 'statewatch'::regnamespace
    and c.oid not in (
        select tgrelid from pg_trigger
        where tgname = (select statewatch.trigger_name(%(role)s)) and tgenabled = 'A'
    )
    and c.oid not in ({EXCLUDED})
    and (
        (c.relkind = 'r' and c.relnamespace in (
            select oid from pg_namespace where nspname = any (%(schemas)s)
        ) and not exists (
            select from pg_depend
            where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
        ))
        or {_WRITABLE}
    )
order by 1
"""
_WRITABLE_RELATIONS = f"""
select oid from pg_class c where oid >= 16384 and relkind in ('r', 'p', 'f', 'v') and {_WRITABLE}
"""
# The application's own functions that the role may call.
_CALLABLE = """
select p.oid from pg_proc p join pg_namespace n on n.oid = p.pronamespace
where nspname = any (%(schemas)s) and prosecdef and prorettype <> 'trigger'::regtype
    and has_function_privilege(%(role)s, p.oid, 'execute')
    and has_schema_privilege(%(role)s, n.oid, 'usage')
    and not exists (
        select from pg_depend
        where classid = 'pg_proc'::regclass and objid = p.oid and deptype = 'e'
    )
"""


def init_command(role: str, *flags: str) -> str:
    return f"As the tables' owner, run: {_command(role, flags)}"


def _command(role: str, flags: Sequence[str]) -> str:
    return shlex.join(["statewatch", "init", "--database", "OWNER_URL", "--role", role, *flags])


def _remedy_flags(table: InventoryItem, schemas: Sequence[str]) -> list[str]:
    """The flags of the `init` after which a write to a table without capture passes."""
    if not (table.can_have_capture and table.is_keepers):
        return ["--exclude", glob_for(*table.root)]
    if table.schema in schemas:
        return []
    return ["--schema", table.schema, "--no-grant", glob_for(table.schema) + ".*"]


async def read_gaps(connection: Connection) -> tuple[set[int], list[str]]:
    """For the gated role's connection: the excluded tables, and the others without capture."""
    gating = await _gating(connection)
    excluded = await (await connection.execute(EXCLUDED, gating)).fetchall()
    unwatched = await (await connection.execute(_UNWATCHED, gating)).fetchall()
    return {oid for (oid,) in excluded}, [name for (name,) in unwatched]


async def read_excluded(connection: Connection) -> set[int]:
    """The tables that are excluded for this login or, if it is not gated, for all that are."""
    async with connection.transaction(force_rollback=True):
        if not (await connection.execute(_CAN_ASK)).rowcount:
            return set()
        gated = await (await connection.execute(_GATED_ROLES)).fetchall()
        roles = [role for role, is_me in gated if is_me] or [role for role, _ in gated]
        excluded = []
        for role in roles:
            rows = await (await connection.execute(EXCLUDED, {"role": role})).fetchall()
            excluded.append({oid for (oid,) in rows})
    return set.intersection(*excluded) if excluded else set()


async def read_remedy(connection: Connection, table: str) -> str | None:
    """The command after which a write to `table` passes. For the gated role's connection."""
    gating = await _gating(connection)
    rows = await (await connection.execute(INVENTORY, [trigger_name(gating["role"])])).fetchall()
    for item in map(InventoryItem._make, rows):
        if item.qualified == table:
            return _command(gating["role"], _remedy_flags(item, gating["schemas"]))
    return None


async def _gating(connection: Connection) -> dict[str, Any]:
    cursor = await connection.execute("select session_user, statewatch.watched_schemas()::text[]")
    [(role, schemas)] = await cursor.fetchall()
    return {"role": role, "schemas": schemas or []}


def coverage_problems(
    connection: SyncConnection,
    inventory: Sequence[InventoryItem],
    role: str,
    schemas: Sequence[str],
) -> list[str]:
    """For a connection of any role whose search path is pg_catalog."""

    def column(query: str) -> set[Any]:
        rows = connection.execute(query, {"role": role, "schemas": list(schemas)})
        return {value for (value,) in rows}

    unwatched, excluded = column(_UNWATCHED), column(EXCLUDED)
    writable = column(_WRITABLE_RELATIONS)
    causes = {item.oid: "" for item in inventory if item.qualified in unwatched}
    reach = Reach(connection, inventory, schemas)
    written = [item for item in inventory if item.oid in writable]
    for write in reach.writes(written, column(_CALLABLE)):
        table = write.table
        if table.is_table and not table.has_capture and table.oid not in excluded:
            causes[table.oid] = f", and {write.cause} leads to one"
    problems = []
    for item in inventory:
        if item.oid in causes:
            flags = _remedy_flags(item, schemas)
            lack = f"The table {item.qualified} has no capture, so a write to it cannot be judged"
            why = "It cannot be watched, so exclude it. " if "--exclude" in flags else ""
            problems.append(f"{lack}{causes[item.oid]}. {why}{init_command(role, *flags)}")
    return problems
