"""Connecting with psycopg, with errors that name the cause and never the password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from statewatch.core.errors import BadInput, Unavailable

Connection = psycopg.AsyncConnection[Any]
SyncConnection = psycopg.Connection[Any]

_DEFAULTS = {"connect_timeout": "10", "application_name": "statewatch"}
# An unescaped @ or / in a password puts the rest of it where the host or the database should be.
_SPILT_PASSWORD = re.compile(r"\w+://[^@/]*[@/][^?]*@")


def connection_options(url: str, what: str = "the database") -> dict[str, Any]:
    if not url.strip():
        raise BadInput(f"The URL of {what} is empty. Is your shell's variable set?")
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        given = {}  # libpq's complaint would quote the URL, password and all
    if not given or _SPILT_PASSWORD.match(url) or not _is_address(given):
        raise BadInput(
            f"Cannot read the URL of {what}. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any @, /, % or space in the password percent-encoded."
        )
    return {**_DEFAULTS, **given, "client_encoding": "UTF8"}


def _is_address(given: dict[str, Any]) -> bool:
    try:
        for host in str(given.get("host", "")).split(","):
            if not host.startswith(("/", "@")):
                host.encode("idna")
        return all(0 < int(port) < 65536 for port in str(given.get("port", "")).split(",") if port)
    except ValueError:
        return False


def connect(url: str, what: str = "the database") -> SyncConnection:
    try:
        return psycopg.connect(autocommit=True, **connection_options(url, what))
    except psycopg.Error as error:
        raise unreachable(error, what) from None


async def connect_async(url: str, what: str = "the database", **defaults: str) -> Connection:
    options: dict[str, Any] = defaults | connection_options(url, what)
    try:
        return await psycopg.AsyncConnection.connect(autocommit=True, **options)
    except psycopg.Error as error:
        raise unreachable(error, what) from None


def unreachable(error: psycopg.Error, what: str) -> Unavailable:
    cause = " ".join(str(error).partition("\n")[0].removeprefix("connection failed: ").split())
    fix = "Check its URL, and that PostgreSQL is running."
    if re.search(r"authentication failed|no password supplied|role .* does not exist", cause):
        fix = "Check the user and password in its URL. `statewatch init` creates a sidecar's roles."
    elif "walsender" in cause or "start WAL sender" in cause:
        fix = "A DBA has to give the role REPLICATION, or on RDS the role rds_replication."
    elif "pg_hba.conf" in cause:
        fix = "In pg_hba.conf the role needs a line for the database itself, also to read the WAL."
    elif re.search(r"too many connections for (role|database)", cause):
        fix = "Raise its CONNECTION LIMIT, or end some of its sessions."
    return Unavailable(f"Cannot connect to {what}: {cause}. {fix}")


def query_failed(error: psycopg.Error) -> Unavailable:
    cause = error.diag.message_primary or "the connection was lost"
    return Unavailable(f"Cannot query the database: {cause}.")


async def server_process(connection: Connection) -> int:
    """The id of the process that serves the connection now. A pooler's greeting makes one up."""
    try:
        cursor = await connection.execute("select pg_catalog.pg_backend_pid()", prepare=False)
    except psycopg.Error as error:
        raise query_failed(error) from None
    [(pid,)] = await cursor.fetchall()
    return int(pid)
