"""The logins that `init` creates."""

import secrets

from statewatch.database.connections import SyncConnection
from statewatch.database.stages import Name, NewRole, statement


def missing_role(connection: SyncConnection, name: str, given: str | None) -> list[NewRole]:
    if role_exists(connection, name):
        return []
    password = given or secrets.token_urlsafe(24)
    verifier = connection.pgconn.encrypt_password(
        password.encode(errors="surrogateescape"), name.encode(), b"scram-sha-256"
    )
    return [NewRole(name, password, not given, verifier.decode())]


def role_exists(connection: SyncConnection, name: str) -> bool:
    return bool(connection.execute("select from pg_roles where rolname = %s", [name]).rowcount)


def takes_no_hashes(connection: SyncConnection) -> bool:
    return role_exists(connection, "neon_superuser")


def connect_grants(connection: SyncConnection, *roles: str) -> list[str]:
    [(database,)] = connection.execute("select current_database()")
    return [
        statement("grant connect on database {} to {};", Name(database), Name(role))
        for role in roles
    ]
