"""What stands in the way of capture from the WAL, for `init` and `doctor`. It changes nothing."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psycopg
from psycopg import pq

from statewatch.database.connections import (
    SyncConnection,
    connect,
    connection_options,
    query_failed,
)
from statewatch.database.inventory import InventoryItem, read_inventory
from statewatch.database.powers import SetupProblem
from statewatch.database.selection import TableChoice, glob_for
from statewatch.database.stages import Name, reading, statement
from statewatch.wal.identities import FULL, TableTraits, read_traits
from statewatch.wal.publication import PUBLICATION, is_watched, read_publication
from statewatch.wal.role import may_replicate, replication_grant

_SERVER = """
select current_setting('wal_level'), pg_is_in_recovery(),
    current_setting('max_replication_slots')::integer - (select count(*) from pg_replication_slots),
    current_setting('max_wal_senders')::integer - (select count(*) from pg_stat_replication),
    strpos(current_setting('synchronous_standby_names'), '*') > 0
"""
_RIGHTS = """
select c.oid::bigint,
    has_table_privilege(r.oid, c.oid, 'select')
        and has_schema_privilege(r.oid, relnamespace, 'usage'),
    relrowsecurity and not (rolsuper or rolbypassrls)
        and (relforcerowsecurity or not pg_has_role(r.oid, relowner, 'usage')),
    has_any_column_privilege(r.oid, c.oid, 'insert, update')
        or has_table_privilege(r.oid, c.oid, 'delete, truncate')
from pg_class c, pg_roles r where rolname = %s and c.oid = any (%s::oid[]) order by relname
"""
# Anybody may call these, unless a DBA has revoked that.
_DENIED_FUNCTIONS = """
select p.oid::regprocedure::text from pg_proc p, pg_roles r
where rolname = %s and pronamespace = 'pg_catalog'::regnamespace
    and proname in (
        'pg_current_wal_insert_lsn', 'pg_current_wal_flush_lsn', 'pg_current_snapshot',
        'pg_logical_emit_message'
    )
    and not has_function_privilege(r.oid, p.oid, 'execute')
order by 1
"""
_SHOWN_NAMES = 5
WOULD_BE_SYNCHRONOUS = SetupProblem(
    "synchronous_standby_names has a *, so the application's commits could wait for a sidecar in "
    "place of a standby.",
    "Ask a DBA to name the standbys there.",
)


class _Remark(NamedTuple):
    """About some tables. {init} is the command, and {excluding} that with these left out."""

    cause: str
    fix: str
    is_problem: bool = True


_FAILING = _Remark(
    "The application's updates and deletes of {tables} fail: PostgreSQL wants a usable replica "
    "identity for a published table.",
    "As the tables' owner, run at once: {init}",
)
_NEW = _Remark("Changes to {tables} are not published.", "As the tables' owner, run: {init}")
_FILTERED = _Remark(
    "Only some rows or columns of {tables} are published.", "As the tables' owner, run: {init}"
)
_NOT_IN_THE_WAL = _Remark(
    "Changes to {tables} are not in the WAL, as is so for unlogged and foreign tables.",
    "To leave them unwatched on purpose, run: {excluding}",
)
_KEYLESS = _Remark(
    "Changes to {tables} are not published: that takes REPLICA IDENTITY FULL or a primary key "
    "that is not deferrable.",
    "Add such a key and run init again, or run: {excluding}",
)
_NOT_FULL_YET = _Remark(
    "Updates of {tables} come without their earlier values, for lack of REPLICA IDENTITY FULL.",
    "As the tables' owner, run: {init}",
)
_NOT_FULL = _Remark(
    "Updates of {tables} come without their earlier values, for lack of REPLICA IDENTITY FULL.",
    "What needs those cannot be judged. If a migration drops the key of such a table, the "
    "application's updates of it fail.",
    is_problem=False,
)
_BY_PARTITION = _Remark(
    "A new partition of {tables} will not be published: it might lack a replica identity.",
    "Run init after adding one.",
    is_problem=False,
)
_UNREADABLE = _Remark(
    "The role may not read {tables}, as rules may have to.", "As the tables' owner, run: {init}"
)
_SECURED = _Remark(
    "Row security may hide rows of {tables} from the role, so a rule that reads there is an error. "
    "The WAL has all of their changes.",
    "If a rule does, ask a DBA to run: ALTER ROLE {role} BYPASSRLS;",
    is_problem=False,
)
_WRITABLE = _Remark(
    "The role can write to {tables}, which it never needs to.",
    "Give the sidecar a role that only reads.",
    is_problem=False,
)


class Assessment(NamedTuple):
    problems: list[SetupProblem]
    warnings: list[SetupProblem]  # of what may be meant

    def texts(self) -> tuple[list[str], list[str]]:
        return list(map(str, self.problems)), list(map(str, self.warnings))


class WalSurvey(NamedTuple):
    watched: int  # tables, without their partitions
    excluded: int
    server: list[SetupProblem]
    role: Assessment
    tables: Assessment


def survey_wal(connection: SyncConnection, role: str) -> WalSurvey:
    """The connection may be any role's."""
    with reading(connection):
        inventory = [
            item
            for item in read_inventory(connection, role)
            if item.is_table and not item.of_extension and item.schema != "pg_catalog"
        ]
        publication, traits = read_publication(connection), read_traits(connection)
        published = [i for i in inventory if i.oid in traits and traits[i.oid].is_published]
        if publication and publication.setup:
            choice = publication.setup.choice
        else:  # a DBA's own
            choice = TableChoice().adding(item.root_schema for item in published)
        watched = [item for item in inventory if is_watched(item, choice)]
        roots = [item for item in watched if not item.ancestors]
        granted = [item for item in roots if not choice.has_match("no-grant", *item.root)]
        rights = _assessment(_remarks_on_rights(connection, role, granted), role)
        tables = _assessment(_remarks_on_tables(inventory, traits, choice), role)
        if not may_replicate(connection, role):
            rights.problems.insert(0, _replication_problem(connection, role))
        rights.problems.extend(_function_problems(connection, role))
        if not (publication and publication.sends_everything):
            state = "does not send every change as it is" if publication else "does not exist"
            cause = f"The publication {PUBLICATION} {state} in database {connection.info.dbname}."
            tables.problems.insert(
                0, SetupProblem(cause, f"As the tables' owner, run: {_init(role)}")
            )
        in_schemas = [i for i in inventory if i.schema in choice.schemas and not i.ancestors]
        return WalSurvey(
            watched=len({item.root for item in published}),
            excluded=len(in_schemas) - len(roots),
            server=_server_problems(connection),
            role=rights,
            tables=tables,
        )


def survey_as_sidecar(url: str) -> WalSurvey:
    """Raises Unavailable. It also tries the login, once nothing else is in the way of that."""
    with connect(url) as connection:
        try:
            [(role,)] = connection.execute("select session_user")
            found = survey_wal(connection, role)
            if not found.server and may_replicate(connection, role):
                found.role.problems.extend(_login_problems(url))
        except psycopg.Error as error:
            raise query_failed(error) from None
    return found


def _login_problems(url: str) -> list[SetupProblem]:
    """Logs in as the stream does, which a pooler or a proxy may refuse where a query passes."""
    try:
        with psycopg.connect(replication="database", **connection_options(url)) as connection:
            if connection.pgconn.exec_(b"IDENTIFY_SYSTEM").status == pq.ExecStatus.TUPLES_OK:
                return []
        cause = "The connection takes no replication commands."
    except psycopg.Error as error:
        first_line = str(error).partition("\n")[0]
        cause = f"The login for replication commands failed: {first_line}."
    return [SetupProblem(cause, "Connect directly: a pooler or a proxy may not carry those.")]


def _server_problems(connection: SyncConnection) -> list[SetupProblem]:
    [(level, is_standby, free_slots, free_senders, awaits_any_standby)] = connection.execute(
        _SERVER
    )
    problems = [WOULD_BE_SYNCHRONOUS] if awaits_any_standby else []
    if is_standby:
        problems.append(SetupProblem("The database is a standby.", "Give --database the primary."))
    if level != "logical":
        fix = (
            "Ask a DBA to set it to logical, which takes a restart. On RDS and Aurora that is "
            "rds.logical_replication = 1, and on Cloud SQL cloudsql.logical_decoding = on."
        )
        problems.append(SetupProblem(f"wal_level is {level}.", fix))
    for free, thing, setting in (
        (free_slots, "replication slot", "max_replication_slots"),
        (free_senders, "WAL sender", "max_wal_senders"),
    ):
        if free < 1:
            cause = f"No {thing} is free, and each sidecar needs one."
            problems.append(SetupProblem(cause, f"Ask a DBA to raise {setting}, with a restart."))
    return problems


def _replication_problem(connection: SyncConnection, role: str) -> SetupProblem:
    who = "a superuser"
    if connection.info.server_version >= 160000:
        who += ", or as a role that has REPLICATION, CREATEROLE and ADMIN OPTION on this one"
    fix = (
        f"Ask a DBA to run this as {who} (on a managed service, as its admin login): "
        + replication_grant(connection, role)
    )
    return SetupProblem(f"The role {role} may not read the WAL.", fix)


def _function_problems(connection: SyncConnection, role: str) -> list[SetupProblem]:
    denied = ", ".join(name for (name,) in connection.execute(_DENIED_FUNCTIONS, [role]))
    cause = f"The role {role} cannot tell how far the WAL has got."
    grant = f"GRANT EXECUTE ON FUNCTION {denied} TO " + statement("{};", Name(role))
    return [SetupProblem(cause, f"Ask a DBA to run: {grant}")] if denied else []


def _remarks_on_rights(
    connection: SyncConnection, role: str, roots: Sequence[InventoryItem]
) -> dict[_Remark, list[InventoryItem]]:
    items = {item.oid: item for item in roots if item.kind != "f"}
    remarks = defaultdict(list)
    for oid, may_read, is_secured, may_write in connection.execute(_RIGHTS, [role, list(items)]):
        found = {_UNREADABLE: not may_read, _SECURED: is_secured, _WRITABLE: may_write}
        for remark in (remark for remark, applies in found.items() if applies):
            remarks[remark].append(items[oid])
    return remarks


def _remarks_on_tables(
    inventory: Sequence[InventoryItem], traits: Mapping[int, TableTraits], choice: TableChoice
) -> dict[_Remark, list[InventoryItem]]:
    remarks = defaultdict(list)
    for table in inventory:
        if remark := _remark_on(table, traits.get(table.oid), choice):
            remarks[remark].append(table)
    return remarks


def _remark_on(
    table: InventoryItem, traits: TableTraits | None, choice: TableChoice
) -> _Remark | None:
    if traits is None or not traits.is_logged:
        return _NOT_IN_THE_WAL if is_watched(table, choice) else None
    if table.kind == "p":
        return _BY_PARTITION if is_watched(table, choice) and not traits.is_published else None
    is_usable = traits.can_be_published_with(traits.identity)
    if traits.is_published and not is_usable:
        return _FAILING
    if not is_watched(table, choice):
        return None
    may_be_full = not (traits.obstacle_to_full or choice.has_match("keep-identity", *table.root))
    if not traits.is_published:
        return _NEW if is_usable or may_be_full else _KEYLESS
    if traits.is_filtered:
        return _FILTERED
    if traits.identity != FULL:
        return _NOT_FULL_YET if may_be_full else _NOT_FULL
    return None


def _assessment(remarks: Mapping[_Remark, Sequence[InventoryItem]], role: str) -> Assessment:
    assessment = Assessment([], [])
    for remark, tables in remarks.items():
        roots = dict.fromkeys(glob_for(*table.root) for table in tables)
        words = {
            "tables": listed([table.qualified for table in tables]),
            "init": _init(role),
            "excluding": _init(role, *(word for root in roots for word in ("--exclude", root))),
            "role": statement("{}", Name(role)),
        }
        said = SetupProblem(remark.cause.format(**words), remark.fix.format(**words))
        (assessment.problems if remark.is_problem else assessment.warnings).append(said)
    return assessment


def listed(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + (f" and {more} more" if more > 0 else "")


def _init(role: str, *flags: str) -> str:
    command = ["statewatch", "init", "--database", "OWNER_URL", "--role", role]
    return shlex.join([*command, "--capture", "wal", *flags])
