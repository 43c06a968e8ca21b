"""Rights that a gated role lacks, so that its tools would fail."""

from collections import defaultdict
from collections.abc import Sequence

from statewatch.database.connections import SyncConnection
from statewatch.database.powers import SetupProblem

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
select 'rows', oid::regclass::text from closed
where not exists (select from relations where granted and oid not in (select oid from closed))
order by 1, 2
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
