"""Rights that a gated role lacks, so that its tools would fail."""

from collections import defaultdict
from collections.abc import Sequence

from statewatch.database.connections import SyncConnection
from statewatch.database.inventory import InventoryItem
from statewatch.database.powers import SetupProblem
from statewatch.database.reach import Reach
from statewatch.database.stages import Name, statement

# Each row is a kind of lack, and what it is about.
_LACKS = """
with mine as (  -- it can SET ROLE to any of these
    select oid, rolbypassrls from pg_roles where pg_has_role(%(role)s, oid, 'member')
), relations as (
    select c.*, exists (
        select from mine m
        where has_any_column_privilege(m.oid, c.oid, 'select, insert, update')
            or has_table_privilege(m.oid, c.oid, 'delete')
    ) as granted
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where nspname = any (%(schemas)s) and relkind in ('r', 'p', 'v') and not exists (
        select from pg_depend
        where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
    )
), closed as (  -- by row security
    select * from relations c
    where granted and relrowsecurity and not exists (select from mine where rolbypassrls)
        and not exists (
            select from pg_policy
            where polrelid = c.oid and polpermissive
                and polroles && array(select oid from mine union all select 0)
        )
)
select distinct 'tables', relnamespace::regnamespace::text from relations
where not exists (select from relations where granted) and not exists (
    -- It may be meant to work through functions alone.
    select from pg_proc, aclexplode(proacl)
    where prosecdef and grantee in (select oid from mine)
)
union
select 'schema', relnamespace::regnamespace::text from relations
where granted and not exists (
    select from mine where has_schema_privilege(mine.oid, relnamespace, 'usage')
)
union
select 'sequence', s.oid::regclass::text from relations c
join pg_attrdef a on a.adrelid = c.oid
join pg_depend d on (d.classid, d.objid) = ('pg_attrdef'::regclass, a.oid)
join pg_class s on (d.refclassid, d.refobjid) = ('pg_class'::regclass, s.oid) and s.relkind = 'S'
where exists (select from mine where has_any_column_privilege(mine.oid, c.oid, 'insert'))
    and not exists (
        select from mine where case  -- it fails for what is no sequence
            when s.relkind = 'S' then has_sequence_privilege(mine.oid, s.oid, 'usage, update')
        end
    )
union
select 'function', f.oid::regprocedure::text from relations c
join (
    select adrelid, tableoid, oid from pg_attrdef
    union all select conrelid, tableoid, oid from pg_constraint
) as part (relation, catalog, id) on part.relation = c.oid
join pg_depend d on (d.classid, d.objid) = (part.catalog, part.id)
join pg_proc f on (d.refclassid, d.refobjid) = ('pg_proc'::regclass, f.oid)
where exists (select from mine where has_any_column_privilege(mine.oid, c.oid, 'insert'))
    and not exists (select from mine where has_function_privilege(mine.oid, f.oid, 'execute'))
union
select 'rows', oid::regclass::text from closed
where not exists (select from relations where granted and oid not in (select oid from closed))
order by 1, 2
"""
# The triggers that the role's own writes can fire. Of a partition, the parent's stands for it.
_FIRED = """
select t.tgfoid, min(format('%%I on %%s', tgname, tgrelid::regclass))
from pg_trigger t, pg_roles mine
where not tgisinternal and tgparentid = 0 and tgenabled in ('O', 'A')
    and pg_has_role(%(role)s, mine.oid, 'member') and (
        tgtype & 4 > 0 and has_any_column_privilege(mine.oid, tgrelid, 'insert')
        or tgtype & 8 > 0 and has_table_privilege(mine.oid, tgrelid, 'delete')
        or tgtype & 16 > 0 and has_any_column_privilege(mine.oid, tgrelid, 'update')
    )
group by 1 order by 2
"""
_HAS_RIGHT = """
select from pg_class c, pg_roles mine
where c.oid = %(table)s and pg_has_role(%(role)s, mine.oid, 'member')
    and has_schema_privilege(mine.oid, relnamespace, 'usage') and case %(privilege)s::text
        when 'DELETE' then has_table_privilege(mine.oid, c.oid, 'delete')
        else has_any_column_privilege(mine.oid, c.oid, %(privilege)s::text)
    end
"""
_EXPLANATIONS = {
    "tables": (
        "has no right on any table, since init grants nothing to a role that it did not create",
        "Grant what the agent needs. For all of it, run: GRANT USAGE ON SCHEMA {all} TO {me}; "
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {all} TO {me}; "
        "GRANT USAGE ON ALL SEQUENCES IN SCHEMA {all} TO {me};",
    ),
    "schema": (
        "has rights on tables in {all}, but may not use that schema",
        "Run: GRANT USAGE ON SCHEMA {all} TO {me};",
    ),
    "sequence": (
        "may insert rows, but not draw their numbers from {all}",
        "Run: GRANT USAGE ON SEQUENCE {all} TO {me};",
    ),
    "function": (
        "may insert rows, but not call {all}, which their defaults or constraints do",
        "Run: GRANT EXECUTE ON FUNCTION {all} TO {me};",
    ),
    "rows": (
        "can see no row: all of its tables have row security, and no policy applies to it",
        "Add a policy for it to each that the agent needs, such as: "
        "CREATE POLICY agent ON {first} TO {me} USING (true);",
    ),
}


def grant_problems(
    connection: SyncConnection, role: str, schemas: Sequence[str]
) -> list[SetupProblem]:
    """For a connection of any role whose search path is pg_catalog."""
    [(me,)] = connection.execute("select quote_ident(%s)", [role])
    lacks = defaultdict(list)
    for kind, name in connection.execute(_LACKS, {"role": role, "schemas": list(schemas)}):
        lacks[kind].append(name)
    problems = []
    for kind, names in lacks.items():
        words = {"me": me, "all": ", ".join(names), "first": names[0]}
        cause, fix = (text.format(**words) for text in _EXPLANATIONS[kind])
        problems.append(SetupProblem(f"The role {me} {cause}.", fix))
    return problems


def trigger_problems(
    connection: SyncConnection,
    inventory: Sequence[InventoryItem],
    role: str,
    schemas: Sequence[str],
) -> list[SetupProblem]:
    """Triggers that write, with the role's rights, where it has none."""
    reach, items = Reach(connection, inventory, schemas), {item.oid: item for item in inventory}
    problems = []
    for function, trigger in connection.execute(_FIRED, {"role": role}):
        for privilege, oid in sorted(reach.rights_needed(function)):
            asked = {"role": role, "table": oid, "privilege": privilege}
            if connection.execute(_HAS_RIGHT, asked).rowcount:
                continue
            table = items[oid]
            cause = (
                f"The trigger {trigger} needs {privilege} on {table.qualified}, which the role "
                f"{role} lacks, so a write that fires it can fail."
            )
            grants = _grants(privilege, table, inventory, role)
            fix = f"Make its function SECURITY DEFINER, or grant that. Run: {grants}"
            problems.append(SetupProblem(cause, fix))
    return problems


def _grants(
    privilege: str, table: InventoryItem, inventory: Sequence[InventoryItem], role: str
) -> str:
    rights = [statement("USAGE ON SCHEMA {}", Name(table.schema))]
    if privilege == "INSERT":
        rights.append(f"INSERT ON {table.qualified}")
        rights += [f"USAGE ON SEQUENCE {s.qualified}" for s in inventory if table.oid in s.used_by]
    else:  # it has to find the rows
        rights.append(f"SELECT, {privilege} ON {table.qualified}")
    grantee = statement("{}", Name(role))
    return " ".join(f"GRANT {right} TO {grantee};" for right in rights)
