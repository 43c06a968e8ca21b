"""`statewatch init`: planning the transactions that install, upgrade, repair or remove it all.

A plan starts from what the database holds, and each stage leaves a sound state: a table that is not
reached yet has no capture, which the gate notices. So `init` can stop anywhere and be run again.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import psycopg

from statewatch.core.errors import BadInput
from statewatch.database import reading_role, schema, watching
from statewatch.database.cautions import cautions
from statewatch.database.connections import SyncConnection, connect
from statewatch.database.inventory import InventoryItem, read_inventory
from statewatch.database.logins import connect_grants, missing_role, takes_no_hashes
from statewatch.database.schema import LEDGER_ROLE, SchemaState
from statewatch.database.selection import TableChoice, TableGlob, glob_for
from statewatch.database.stages import (
    Name,
    NewRole,
    Stage,
    StageEvent,
    StageRunner,
    failure,
    reading,
    statement,
)

_ONE_AT_A_TIME = """
set local idle_in_transaction_session_timeout = 0;
set local lock_timeout = 0;
select pg_advisory_xact_lock(hashtext('statewatch init'))
"""
_EARLIER = """
select schemas::text[], managed, true from statewatch.gated_roles where role = %(role)s
union all select schemas::text[], managed, false from statewatch.former_roles where role = %(role)s
"""
_GATE_ROLE = """\
delete from statewatch.former_roles where role = {0};
insert into statewatch.gated_roles values ({0}, {1}, {2})
on conflict (role) do update set schemas = excluded.schemas, managed = excluded.managed;
delete from statewatch.table_globs where role = {0};"""
_UNGATE_ROLE = """\
with removed as (delete from statewatch.gated_roles where role = {} returning *)
insert into statewatch.former_roles table removed;"""
_GUARD_IS_OFF = """
select from pg_trigger
where tgrelid = to_regclass('statewatch.unjudged') and tgname = 'commit_guard' and tgenabled <> 'A'
"""
# Policy SQL casts values to their columns' types, which takes the use of those types' schema.
_SCHEMAS_WITH_TYPES = """
select nspname from pg_type t join pg_namespace n on n.oid = typnamespace
where typtype in ('b', 'd', 'e', 'r') and typelem = 0
    or typrelid in (select oid from pg_class where relkind = 'c')
"""


@dataclass(frozen=True)
class Installation:
    role: str
    schemas: Sequence[str] = ()  # added to those already watched; `public` if there are none
    role_password: str | None = None  # for a role that has to be created
    ledger_password: str | None = None
    # Globs of `[schema.]table`, added to those given before.
    tables: Sequence[str] = ()
    excluded: Sequence[str] = ()
    ungranted: Sequence[str] = ()
    kept_identities: Sequence[str] = ()  # for capture from the WAL: not to be made FULL
    reset: bool = False  # forget the earlier `tables`, `excluded` and `kept_identities`


@dataclass(frozen=True)
class Plan:
    opening: Sequence[Stage] = ()  # in this order
    tables: Sequence[Stage] = ()  # then these, in any order
    closing: Sequence[Stage] = ()
    choice: TableChoice = field(default_factory=TableChoice)
    migrations: Sequence[str] = ()
    notes: Sequence[str] = ()  # to be said before anything changes
    plain_passwords: bool = False  # the server takes no hash
    refusal: str | None = None  # why this connection cannot apply it, though a superuser could

    @property
    def stages(self) -> list[Stage]:
        return [*self.opening, *self.tables, *self.closing]

    @property
    def new_roles(self) -> list[NewRole]:
        return [role for stage in self.opening for role in stage.roles]

    def script(self) -> str:
        bodies = [stage.script(plain_passwords=self.plain_passwords) for stage in self.stages]
        return "\n\n".join(f"begin;\n{body}\ncommit;" for body in bodies)


def install(owner_url: str, wanted: Installation) -> Plan:
    with session(owner_url) as connection:
        plan = plan_install(connection, wanted)
        apply(connection, plan)
    return plan


@contextmanager
def session(owner_url: str) -> Iterator[SyncConnection]:
    """A connection to plan and apply on. Another `init` waits for it, and plans afresh.

    Nothing outlasts a transaction, not even the lock, so this works through any pooler.
    """
    with connect(owner_url) as turn, connect(owner_url) as connection:
        connection.prepare_threshold = None
        try:
            with reading(turn):
                turn.execute(_ONE_AT_A_TIME)
                yield connection
        except psycopg.Error as error:
            raise failure(error, None, has_changed=False) from None


def apply(
    connection: SyncConnection,
    plan: Plan,
    wait_seconds: float = 60,
    listener: Callable[[StageEvent], None] = lambda _: None,
) -> None:
    if plan.refusal:
        raise BadInput(f"Nothing was changed: {plan.refusal}")
    runner = StageRunner(connection, wait_seconds, listener, plain_passwords=plan.plain_passwords)
    for stage in plan.opening:
        runner.run([stage])
    runner.run(plan.tables)
    for stage in plan.closing:
        runner.run([stage])


def plan_install(connection: SyncConnection, wanted: Installation) -> Plan:
    with reading(connection):
        check_request(connection, wanted)
        return _Planner(connection, wanted).plan()


def plan_ledger(connection: SyncConnection, password: str | None) -> Plan:
    """For a database that holds the ledger and no application."""
    with reading(connection):
        _check_version(connection)
        state, ledger = (
            schema.read_state(connection),
            missing_role(connection, LEDGER_ROLE, password),
        )
        return Plan(
            opening=schema.stages_due(state, [], ledger, connect_grants(connection, LEDGER_ROLE)),
            migrations=state.due,
            plain_passwords=takes_no_hashes(connection),
        )


def plan_removal(connection: SyncConnection, role: str) -> Plan:
    """It needs no migration, so it also removes what another version installed."""
    _check_name("--role", role)
    with reading(connection):
        tables = watching.removal_stages(read_inventory(connection, role), role)
        is_gated = schema.read_state(connection).applied is not None and any(
            gated for _, _, gated in connection.execute(_EARLIER, {"role": role})
        )
        tables += reading_role.undoing_stages(connection, role) if is_gated else []
    ungate = Stage("the role", [statement(_UNGATE_ROLE, role)])
    return Plan(tables=tables, closing=[ungate] if is_gated else [])


class _Planner:
    def __init__(self, connection: SyncConnection, wanted: Installation) -> None:
        self._connection, self._wanted, self._role = connection, wanted, wanted.role
        self._state: SchemaState = schema.read_state(connection)
        self._inventory = read_inventory(connection, wanted.role)
        self._notes = cautions(connection, self._state, wanted.role)

    def plan(self) -> Plan:
        connection, wanted = self._connection, self._wanted
        agent = missing_role(connection, self._role, wanted.role_password)
        ledger = missing_role(connection, LEDGER_ROLE, wanted.ledger_password)
        earlier, was_managed = self._earlier_choice()
        managed = was_managed or bool(agent)  # `init` created it, and so grants it the tables
        choice = choose(connection, self._inventory, earlier, wanted, self._notes)
        if managed:
            choice = self._sparing_trails(choice, earlier)
        if managed and self._state.lost_its_rights:
            self._notes.append(
                f"This database was restored without its grants, so {self._role} is granted the "
                "tables anew. Repeat any REVOKE that you had made."
            )
        triggers = watching.trigger_stages(self._inventory, choice, self._role)
        # Last, so that the role gets no table before that has capture.
        rights = watching.partition_rights(watching.watched_tables(self._inventory, choice))
        if managed:
            rights += self._schema_usage(choice)
            rights += watching.grants(self._inventory, choice, self._role)
        grants = [Stage("the grants", rights)] if rights else []
        self._notes += reading_role.reader_cautions(self._connection)
        gating = self._gating(choice, managed, is_new=bool(agent))
        return Plan(
            opening=schema.stages_due(self._state, agent, ledger, gating),
            tables=[stage for _, stage in triggers],
            closing=[*grants, *reading_role.preparing_stages(self._connection, self._role)],
            choice=choice,
            migrations=self._state.due,
            notes=self._notes,
            plain_passwords=takes_no_hashes(connection),
            refusal=of_another_owner([table for table, _ in triggers]),
        )

    def _gating(self, choice: TableChoice, managed: bool, *, is_new: bool) -> list[str]:
        role = self._role
        statements = [statement(_GATE_ROLE, role, list(choice.schemas), managed)]
        for glob in sorted(choice.globs):
            row = "insert into statewatch.table_globs values ({}, {}, {}, {});"
            statements.append(statement(row, role, *glob))
        if is_new:
            statements.append(statement("delete from statewatch.granted where role = {};", role))
        if self._connection.execute(_GUARD_IS_OFF).rowcount:
            statements.append("alter table statewatch.unjudged enable always trigger commit_guard;")
        return [*statements, *connect_grants(self._connection, role, LEDGER_ROLE)]

    def _earlier_choice(self) -> tuple[TableChoice, bool]:
        """What an earlier `init` was told, and whether it created the role."""
        connection, wanted = self._connection, self._wanted
        if self._state.applied is None:
            return TableChoice(), False
        found = connection.execute(_EARLIER, {"role": self._role}).fetchone()
        schemas, managed, is_gated = found or ([], False, False)
        globs = []
        if "database/005_tables.sql" in self._state.applied:
            query = "select flag, schema_pattern, table_pattern from statewatch.table_globs"
            rows = connection.execute(query + " where role = %s", [self._role])
            globs = list(map(TableGlob._make, rows))
        starts_anew = not is_gated and bool(wanted.schemas or wanted.tables)  # after --remove
        if wanted.reset or starts_anew:
            globs = [glob for glob in globs if glob.flag == "no-grant"]
        existing = existing_schemas(connection)
        kept = [] if starts_anew else [name for name in schemas if name in existing]
        return TableChoice().adding(kept, globs), managed

    def _sparing_trails(self, choice: TableChoice, earlier: TableChoice) -> TableChoice:
        """The choice with a --no-grant for each audit trail."""
        spared = set()
        for trail in watching.new_trails(self._connection, self._inventory, choice):
            if earlier.schemas and trail.schema not in earlier.schemas:  # added for the trail
                spared.add(glob_for(trail.schema) + ".*")
            else:
                spared.add(glob_for(*trail.root))
        self._notes += [
            f"A SECURITY DEFINER trigger writes to {text}, so {self._role} gets no right on it."
            for text in sorted(spared)
        ]
        return choice.adding(globs=[TableGlob.parse("no-grant", text) for text in spared])

    def _schema_usage(self, choice: TableChoice) -> list[str]:
        """For every schema but those that are there for capture alone."""
        filled = {item.schema for item in self._inventory}
        used = {item.schema for item in watching.grantable(self._inventory, choice)}
        used |= {name for (name,) in self._connection.execute(_SCHEMAS_WITH_TYPES)}
        return [
            statement("grant usage on schema {} to {};", Name(name), Name(self._role))
            for name in choice.schemas
            if name in used or name not in filled
        ]


def choose(
    connection: SyncConnection,
    inventory: Sequence[InventoryItem],
    earlier: TableChoice,
    wanted: Installation,
    notes: list[str],
) -> TableChoice:
    """The earlier choice with what is wanted now. It adds to `notes`."""
    choice = earlier.adding(wanted.schemas)
    given = [(text, TableGlob.parse("exclude", text)) for text in wanted.excluded]
    given += [(text, TableGlob.parse("no-grant", text)) for text in wanted.ungranted]
    given += [(text, TableGlob.parse("keep-identity", text)) for text in wanted.kept_identities]
    for text, glob in given:
        choice = choice.adding(globs=[glob])
        if not any(glob.matches(*item.root) for item in inventory):
            notes.append(
                f"--{glob.flag} {text} matches no table yet. Partitions go by their parent's name."
            )
    choice = watching.with_tables(choice, inventory, wanted.tables)
    choice = choice if choice.schemas else choice.adding(["public"])
    if missing := sorted(set(choice.schemas) - existing_schemas(connection)):
        raise BadInput(
            f'Nothing was changed: there is no schema "{missing[0]}". Name the '
            "application's schemas with --schema."
        )
    return choice


def existing_schemas(connection: SyncConnection) -> set[str]:
    return {name for (name,) in connection.execute("select nspname from pg_namespace")}


def of_another_owner(tables: Sequence[InventoryItem]) -> str | None:
    for table in tables:
        if not table.is_mine:
            return (
                f"the table {table.qualified} belongs to {table.owner}. Run statewatch init as a "
                "role that is a member of every watched table's owner, or leave the table "
                f"unwatched with --exclude {shlex.quote(glob_for(*table.root))}"
            )
    return None


def _check_version(connection: SyncConnection) -> None:
    [(version,)] = connection.execute("select current_setting('server_version_num')::integer")
    if version < 150000:
        raise BadInput("statewatch needs PostgreSQL 15 or later.")


def check_request(connection: SyncConnection, wanted: Installation, verb: str = "gate") -> None:
    _check_version(connection)
    [(me,)] = connection.execute("select session_user")
    _check_name("--role", wanted.role)
    if wanted.role in (me, LEDGER_ROLE):
        why = "writes the ledger" if wanted.role == LEDGER_ROLE else "--database logs in as"
        raise BadInput(
            f"Cannot {verb} {wanted.role}, the role that {why}. Give --database the tables' owner, "
            "and --role a login that nothing else uses; a missing one is created."
        )
    # A pooler may take a login such as `owner.project` for the role `owner`.
    login = connection.info.user
    suffix = login[len(me) :] if login.startswith(me) else ""
    if suffix and wanted.role.endswith(suffix):
        raise BadInput(
            f"The pooler takes {suffix} off a login. Give --role the name without it, and keep it "
            "in the URLs."
        )
    for name in wanted.schemas:
        _check_name("--schema", name)
        if name in ("statewatch", "information_schema") or name.startswith("pg_"):
            raise BadInput(f"Cannot watch the schema {name}. Give --schema the application's.")


def _check_name(flag: str, name: str) -> None:
    if not name.isprintable() or not 0 < len(name.encode()) < 64:
        raise BadInput(f"{flag} must be a printable name of 1 to 63 bytes.")
