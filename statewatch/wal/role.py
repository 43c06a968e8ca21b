"""The role that reads: its way in, its right to replicate, and taking it away again."""

from collections.abc import Collection

from statewatch.database.connections import SyncConnection
from statewatch.database.logins import role_exists
from statewatch.database.stages import Name, statement
from statewatch.wal.publication import Setup

_RDS_ROLE = "rds_replication"
_MAY_REPLICATE = f"""
select rolsuper or rolreplication
    or coalesce(pg_has_role(oid, to_regrole('{_RDS_ROLE}'), 'member'), false)
from pg_roles where rolname = %s
"""
_MAY_CONNECT = "select has_database_privilege(%s, current_database(), 'connect')"
_CLOSED_SCHEMAS = """
select nspname from pg_namespace n
where nspname = any (%s) and not has_schema_privilege(%s, n.oid, 'usage')
"""
_GRANTED_SCHEMAS = "select nspname from pg_namespace where nspname = any (%s) order by 1"
_IN_OTHER_DATABASES = """
select from pg_shdepend, pg_roles r, pg_database here
where (refclassid, refobjid) = ('pg_authid'::regclass, r.oid) and rolname = %s
    and datname = current_database() and dbid not in (0, here.oid)
"""
# What the role owns or may use, in any database, apart from what is about to be revoked.
_OTHER_USES = """
select from pg_shdepend, pg_roles r, pg_database here
where (refclassid, refobjid) = ('pg_authid'::regclass, r.oid) and rolname = %(role)s
    and datname = current_database() and not (deptype = 'a' and case classid
        when 'pg_database'::regclass then objid = here.oid and %(connect)s
        when 'pg_class'::regclass then dbid = here.oid and objid = any (%(tables)s::oid[])
        when 'pg_namespace'::regclass then dbid = here.oid and objid in (
            select oid from pg_namespace where nspname = any (%(schemas)s)
        )
        else false
    end)
"""


def may_replicate(connection: SyncConnection, role: str) -> bool:
    return connection.execute(_MAY_REPLICATE, [role]).fetchall() == [(True,)]


def replication_grant(connection: SyncConnection, role: str) -> str:
    if role_exists(connection, _RDS_ROLE):
        return statement(f"GRANT {_RDS_ROLE} TO {{}};", Name(role))
    return statement("ALTER ROLE {} REPLICATION;", Name(role))


def replication_revocation(connection: SyncConnection, role: str) -> str:
    if role_exists(connection, _RDS_ROLE):
        return statement(f"REVOKE {_RDS_ROLE} FROM {{}};", Name(role))
    return statement("ALTER ROLE {} NOREPLICATION;", Name(role))


def is_used_elsewhere(connection: SyncConnection, role: str) -> bool:
    return bool(connection.execute(_IN_OTHER_DATABASES, [role]).rowcount)


def admitting(connection: SyncConnection, setup: Setup) -> list[str]:
    """Grants of the database and the schemas, where they lack. It enters them in `setup`."""
    holder = setup.role if role_exists(connection, setup.role) else "public"
    role, statements = Name(setup.role), []
    if connection.execute(_MAY_CONNECT, [holder]).fetchall() == [(False,)]:
        setup.granted_connect = True
        database = _database(connection)
        statements.append(statement("grant connect on database {} to {};", database, role))
    for (schema,) in connection.execute(_CLOSED_SCHEMAS, [setup.schemas, holder]):
        setup.granted_schemas = sorted({*setup.granted_schemas, schema})
        statements.append(statement("grant usage on schema {} to {};", Name(schema), role))
    return statements


def dismissing(connection: SyncConnection, setup: Setup) -> list[str]:
    """What undoes `admitting`."""
    role, statements = Name(setup.role), []
    if setup.granted_connect:
        database = _database(connection)
        statements.append(statement("revoke connect on database {} from {};", database, role))
    for (schema,) in connection.execute(_GRANTED_SCHEMAS, [setup.granted_schemas]):
        statements.append(statement("revoke usage on schema {} from {};", Name(schema), role))
    return statements


def has_other_uses(connection: SyncConnection, setup: Setup, granted: Collection[int]) -> bool:
    known = {
        "role": setup.role,
        "connect": setup.granted_connect,
        "schemas": setup.granted_schemas,
        "tables": list(granted),
    }
    return bool(connection.execute(_OTHER_USES, known).rowcount)


def _database(connection: SyncConnection) -> Name:
    [(name,)] = connection.execute("select current_database()")
    return Name(name)
