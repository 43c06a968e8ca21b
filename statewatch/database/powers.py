"""The rights with which a role could get around capture, and how to take each away."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from statewatch.database.coverage import init_command
from statewatch.database.reader import searched_schemas
from statewatch.database.schema import LEDGER_ROLE, PUBLIC_FUNCTIONS


class SetupProblem(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


# Each row is a kind of power, the role that holds it, and what it is held on.
_POWERS = """
with me as (
    select oid from pg_roles where rolname = %(role)s
), mine as (  -- the role can SET ROLE to any of these
    select r.*, r.oid::regrole::text as name from pg_roles r, me
    where pg_has_role(me.oid, r.oid, 'member')
), holders (oid, name) as (
    select oid, name from mine union all select 0, 'PUBLIC'
), schemas as (
    select * from pg_namespace where nspname = any (%(searched)s) or nspname = 'statewatch'
        -- Rules need these operators, and cannot take them from where the role may add its own.
        or oid in (
            select extnamespace from pg_extension intersect select oprnamespace from pg_operator
        )
), tables as (
    select c.*, nspname = 'statewatch' as ledger, nspname = any (%(schemas)s) or c.oid in (
        select tgrelid from pg_trigger where tgname ~ '^statewatch_[0-9a-f]{12}$'
    ) as watched,
    -- TRUNCATE on an excluded table would still reach its children by inheritance.
    c.oid = any (%(excluded)s::oid[]) and not (relkind = 'r' and relhassubclass) as excluded,
    c.oid in (
        select objid from pg_depend where classid = 'pg_class'::regclass and deptype = 'e'
    ) as of_extension
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where c.oid >= 16384 and relpersistence <> 't'
        and (relkind in ('r', 'p', 'f') or nspname = 'statewatch')
), powers (kind, holder, object) as (
    select 'superuser', oid, '' from mine where rolsuper
    union all select 'owner', relowner, oid::regclass::text from tables where watched
    union all select 'owner', datdba, 'the database' from pg_database
        where datname = current_database()
    union all select 'owner', nspowner, 'schema ' || oid::regnamespace from schemas
        where nspowner <> 'pg_database_owner'::regrole
    union all select 'owner', typowner, 'type ' || oid::regtype from pg_type
        where typtype in ('d', 'e', 'r') and typnamespace::regnamespace::text !~ '^pg_temp'
    union all select 'owner', proowner, 'function ' || oid::regproc from pg_proc
        where pronamespace::regnamespace::text !~ '^pg_temp'
    union all select 'createrole', oid, '' from mine where rolcreaterole
    union all select 'replication', oid, '' from mine where rolreplication
    union all select 'member', oid, '' from mine where rolname in (
        'pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program',
        'pg_read_all_data', 'pg_write_all_data', 'statewatch_ledger',
        'rds_superuser', 'rds_replication', 'cloudsqlsuperuser', 'azure_pg_admin', 'neon_superuser'
    )
    union all select case when of_extension then 'extension' else privilege_type end,
            grantee, oid::regclass::text
        from tables, aclexplode(relacl)
        where not ledger and (
            privilege_type = 'TRIGGER' and watched and not (excluded and of_extension)
            or privilege_type = 'TRUNCATE' and grantee <> relowner and not excluded
        )
    union all select 'create', grantee, oid::regnamespace::text from schemas, aclexplode(nspacl)
        where privilege_type = 'CREATE'
    union all select 'parameter', grantee, parname from pg_parameter_acl, aclexplode(paracl)
        where privilege_type = 'ALTER SYSTEM' or parname = 'track_counts'
    union all select 'ledger', grantee, oid::regclass::text from tables, aclexplode(relacl)
        where ledger
    union all select 'ledger', grantee, oid::regclass::text
        from tables join pg_attribute on attrelid = oid, aclexplode(attacl) where ledger
    union all select 'routine', grantee, oid::regproc::text
        from pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
        where pronamespace::regnamespace::text = 'statewatch' and proname <> all (%(public)s)
)
select kind, name, array_agg(distinct object), (select oid::regrole::text from me), array(
    -- The memberships through which the role gets there.
    select distinct roleid::regrole::text from pg_auth_members, me
    where member = me.oid and holders.oid not in (0, me.oid)
        and pg_has_role(roleid, holders.oid, 'member')
)
from powers join holders on holders.oid = holder
group by kind, name, holders.oid
order by holders.oid <> (select oid from me), kind <> 'superuser', kind, name
"""
_OWN_LOGIN = "Give the agent a login of its own: statewatch init --role NEW_ROLE creates one."
_LEAVE = "Run: REVOKE {through} FROM {me};"
_EXPLANATIONS = {
    "superuser": ("is, or can become, the superuser {holder}", _OWN_LOGIN),
    "owner": ("is, or can become, {holder}, the owner of {some}", _OWN_LOGIN),
    "createrole": ("can create and join roles", "Run: ALTER ROLE {me} NOCREATEROLE;"),
    "replication": ("can copy the whole cluster", "Run: ALTER ROLE {me} NOREPLICATION;"),
    "member": ("is a member of {holder}", _LEAVE),
    "TRUNCATE": (
        "may TRUNCATE {some}, which capture cannot see",
        "Run: REVOKE TRUNCATE ON {tables} FROM {holder};",
    ),
    "TRIGGER": (
        "may replace the triggers of {some}",
        "Run: REVOKE TRIGGER ON {tables} FROM {holder};",
    ),
    # Their rights are the extension's to give, and often beyond the owner's to take away.
    "extension": ("has TRUNCATE or TRIGGER on {some}, of an extension", "{exclude}"),
    "create": (
        "may create objects in schema {some}, and so change what policy SQL means",
        "Run: REVOKE CREATE ON SCHEMA {all} FROM {holder};",
    ),
    "parameter": (
        "may change the server's {some}",
        "Run: REVOKE ALL ON PARAMETER {all} FROM {holder};",
    ),
    "ledger": ("has rights on {some}", "Run: REVOKE ALL ON {all} FROM {holder};"),
    "routine": ("may call {some}", "Run: REVOKE ALL ON ROUTINE {all} FROM {holder};"),
}
_DECISIVE = ("superuser", "owner")
_ATTRIBUTES = (*_DECISIVE, "createrole", "replication")
_MOST_NAMED = 5
_SCHEMA_PART = re.compile(r'("[^"]*")+|[^.]+')


def powers_query(
    role: str, schemas: Sequence[str], excluded: Sequence[int] = ()
) -> tuple[str, dict[str, Any]]:
    """For a connection of any role whose search path is pg_catalog."""
    names = {"schemas": list(schemas), "searched": searched_schemas(schemas)}
    return _POWERS, {
        "role": role,
        "public": list(PUBLIC_FUNCTIONS),
        "excluded": list(excluded),
        **names,
    }


def explain_powers(rows: Sequence[Sequence[Any]], role: str) -> list[SetupProblem]:
    # All the rest follows from being one of these. The role's own powers come first.
    rows = [row for row in rows if row[0] in _DECISIVE][:1] or rows
    # So do the ledger login's rights, which it has to keep.
    rows = [row for row in rows if row[0] == "member" or row[1] != LEDGER_ROLE]
    return [_explained(role, *row) for row in rows]


def _explained(
    role: str, kind: str, holder: str, objects: list[str], me: str, through: list[str]
) -> SetupProblem:
    cause, fix = _EXPLANATIONS[kind]
    if through and kind in _ATTRIBUTES:
        fix = _LEAVE
    some = tables = everything = ", ".join(objects)
    if len(objects) > _MOST_NAMED:
        some = f"{', '.join(objects[:_MOST_NAMED])} and {len(objects) - _MOST_NAMED} more"
        schemas = {match[0] for match in map(_SCHEMA_PART.match, objects) if match}
        tables = f"ALL TABLES IN SCHEMA {', '.join(sorted(schemas))}"
    words = {"me": me, "holder": holder, "through": ", ".join(through)}
    words |= {"some": some, "tables": tables, "all": everything}
    words["exclude"] = init_command(role, *[f"--exclude={name}" for name in objects])
    cause = f"The role {me} could get around capture: it {cause.format(**words)}."
    return SetupProblem(cause, fix.format(**words))
