"""`statewatch init`: one SQL script that installs, upgrades or removes everything at once."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Any

import psycopg
from psycopg import sql

from statewatch.core.errors import BadInput
from statewatch.database.connections import connect

LEDGER_ROLE = "statewatch_ledger"

# What the gate calls in a client's session, whatever role the client has set. Those that matter
# demand a sidecar's secret.
PUBLIC_FUNCTIONS = (
    "take",
    "record",
    "take_locks",
    "look_again",
    "end_turn",
    "watched_schemas",
    "is_watched",
    "trigger_name",
    "applied_migrations",
)
_PREAMBLE = """\
-- A busy table makes this fail instead of queueing the application's traffic behind it.
set local lock_timeout = '10s';
set local search_path = pg_catalog, pg_temp;
set local client_encoding = 'UTF8';
do $$ begin perform pg_advisory_xact_lock(hashtext('statewatch init')); end $$;"""
_MIGRATIONS = """\
create table statewatch.migrations (
    name text primary key,
    applied_at timestamptz not null default now()
);
create function statewatch.applied_migrations() returns text[]
language sql stable security definer
return array(select name from statewatch.migrations);"""


@dataclass(frozen=True)
class Installation:
    role: str
    schemas: Sequence[str] = ()  # added to those already watched; `public` if there are none
    role_password: str | None = None  # for a role that has to be created
    ledger_password: str | None = None


@dataclass(frozen=True)
class Plan:
    script: str
    migrations: Sequence[str] = ()
    created_roles: Sequence[str] = ()
    generated_passwords: Sequence[tuple[str, str]] = ()


def migrations() -> dict[str, str]:
    """The SQL of each migration by name, in the order in which they apply."""
    found = [
        (file.name, f"{room}/{file.name}", file.read_text(encoding="utf-8"))
        for room in ("database", "ledger")
        for file in (resources.files("statewatch") / room / "migrations").iterdir()
        if file.name.endswith(".sql")
    ]
    return {name: text for _, name, text in sorted(found)}


def install(owner_url: str, wanted: Installation) -> Plan:
    with session(owner_url) as connection:
        plan = plan_install(connection, wanted)
        apply(connection, plan)
    return plan


@contextmanager
def session(owner_url: str) -> Iterator[psycopg.Connection[Any]]:
    """One transaction to plan and apply in. Another `init` waits for it, and plans afresh."""
    with connect(owner_url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        try:
            with connection.transaction():
                connection.execute(_PREAMBLE)
                yield connection
        except psycopg.Error as error:
            raise _failure(error, ()) from None


def plan_install(connection: psycopg.Connection[Any], wanted: Installation) -> Plan:
    _check_request(connection, wanted)
    keeper, applied = _installed(connection)
    known = migrations()
    if newer := sorted(set(applied or ()) - set(known)):
        raise BadInput(
            f"A newer statewatch set up this database (migration {newer[0]}). Upgrade this one."
        )
    parts = [_PREAMBLE]
    created, generated = [], []
    for role, given in (wanted.role, wanted.role_password), (LEDGER_ROLE, wanted.ledger_password):
        if not connection.execute("select from pg_roles where rolname = %s", [role]).rowcount:
            password = given or secrets.token_urlsafe(24)
            created.append(role)
            generated += [] if given else [(role, password)]
            verifier = connection.pgconn.encrypt_password(
                password.encode(errors="surrogateescape"), role.encode(), b"scram-sha-256"
            )
            parts.append(_sql("create role {} login password {};", role, verifier.decode()))
    if applied is None:
        parts.append(_sql("create schema statewatch authorization {};", keeper))
    # Whoever runs the script, one role owns all that it makes, and can upgrade it later.
    parts += [_sql("set local role {};", keeper)] + [_MIGRATIONS] * (applied is None)
    due = [name for name in known if name not in (applied or ())]
    for name in due:
        parts += [known[name], f"insert into statewatch.migrations values ('{name}');"]
    functions = ",\n    ".join(f"statewatch.{name}" for name in PUBLIC_FUNCTIONS)
    parts += [
        "set local role to default;",
        _call("watch", wanted.role, list(wanted.schemas), wanted.role in created, bool(due)),
        "grant usage on schema statewatch to public;",
        f"grant execute on function\n    {functions}\nto public;",
    ]
    return Plan("\n\n".join(parts), due, created, generated)


def plan_removal(connection: psycopg.Connection[Any], role: str) -> Plan:
    _check_name("--role", role)
    gated = "select from statewatch.gated_roles where role = %s"
    if _installed(connection)[1] is None or not connection.execute(gated, [role]).rowcount:
        return Plan("")
    return Plan(f"{_PREAMBLE}\n\n{_call('unwatch', role)}")


def apply(connection: psycopg.Connection[Any], plan: Plan) -> None:
    try:
        connection.execute(plan.script.encode())
    except psycopg.Error as error:
        raise _failure(error, plan.created_roles) from None


def coverage(connection: psycopg.Connection[Any], role: str) -> tuple[int, list[str]]:
    """How many tables are watched for the role, and in which schemas."""
    [(tables, schemas)] = connection.execute(
        "select (select count(*) from pg_trigger where tgname = statewatch.trigger_name(role) "
        "and tgparentid = 0), schemas::text[] from statewatch.gated_roles where role = %s",
        [role],
    )
    return tables, schemas


def _failure(error: psycopg.Error, new_roles: Sequence[str]) -> BadInput:
    cause, fix = error.diag.message_primary, error.diag.message_hint or ""
    if cause is None:
        return BadInput("The connection was lost. Run this again: it does all or nothing.")
    if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
        fix = "A long transaction is using a watched table; run this again when it has ended."
    elif isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        fix = "Give --database the primary."
    elif isinstance(error, psycopg.errors.InsufficientPrivilege):
        roles = " and ".join(new_roles)
        fix = (
            "Run this as the tables' owner, with CREATE on the database"
            + (f" and CREATEROLE (or create {roles} beforehand)" if roles else "")
            + ", or give the output of --print-sql to a DBA."
        )
    return BadInput(f"Nothing was changed: {cause}. {fix}".strip())


def _check_request(connection: psycopg.Connection[Any], wanted: Installation) -> None:
    if connection.info.server_version < 150000:
        raise BadInput("statewatch needs PostgreSQL 15 or later.")
    _check_name("--role", wanted.role)
    if wanted.role in (connection.info.user, LEDGER_ROLE):
        why = "writes the ledger" if wanted.role == LEDGER_ROLE else "--database logs in as"
        raise BadInput(
            f"Cannot gate {wanted.role}, the role that {why}. Give --database the tables' owner, "
            "and --role a login that the agent alone uses; a missing one is created."
        )
    for schema in wanted.schemas:
        _check_name("--schema", schema)
        if schema in ("statewatch", "information_schema") or schema.startswith("pg_"):
            raise BadInput(f"Cannot watch the schema {schema}. Give --schema the application's.")


def _check_name(flag: str, name: str) -> None:
    if not name.isprintable() or not 0 < len(name.encode()) < 64:
        raise BadInput(f"{flag} must be a printable name of 1 to 63 bytes.")


def _installed(connection: psycopg.Connection[Any]) -> tuple[str, list[str] | None]:
    """Who owns the schema statewatch, or is going to; and its migrations, if it exists."""
    found = connection.execute(
        "select pg_get_userbyid(nspowner), pg_has_role(nspowner, 'usage') "
        "from pg_namespace where nspname = 'statewatch'"
    ).fetchone()
    if found is None:
        [(me,)] = connection.execute("select current_user")
        return me, None
    keeper, mine = found
    if not mine:
        raise BadInput(f"The schema statewatch belongs to {keeper}. Run this as that role.")
    try:
        rows = connection.execute("select name from statewatch.migrations")
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
        raise BadInput(
            "A schema named statewatch exists, but statewatch did not make it. Rename or drop it."
        ) from None
    return keeper, [name for (name,) in rows]


def _sql(template: str, identifier: str, *literals: str) -> str:
    parts = [sql.Identifier(identifier), *map(sql.Literal, literals)]
    return sql.SQL(template).format(*parts).as_string()


def _call(procedure: str, *arguments: object) -> str:
    listed = ", ".join(sql.Literal(argument).as_string().strip() for argument in arguments)
    return f"call statewatch.{procedure}({listed});"
