"""`statewatch init --capture wal`: a publication, replica identities and a role that only reads.

Installing, repairing and removing are one plan: it takes each table from what it is to what it
should be. A table's identity and its place in the publication change in one transaction, so no
write of the application ever meets a published table without an identity.
"""

from collections.abc import Sequence

from statewatch.core.errors import BadInput
from statewatch.database import install as shared
from statewatch.database.connections import SyncConnection
from statewatch.database.install import Installation, Plan
from statewatch.database.inventory import InventoryItem, read_inventory
from statewatch.database.logins import missing_role, role_exists, takes_no_hashes
from statewatch.database.selection import TableChoice
from statewatch.database.stages import Name, NewRole, Stage, TableLock, reading, statement
from statewatch.wal import role as watcher
from statewatch.wal.cautions import cautions
from statewatch.wal.identities import FULL, TableTraits, read_traits
from statewatch.wal.publication import (
    PUBLICATION,
    Alteration,
    ReplicaIdentity,
    Setup,
    alterations,
    is_watched,
    read_publication,
)

_EVERYTHING = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
# Changing a publication stops no read or write, and autovacuum gives way to it after a second.
_PATIENTLY = "set local lock_timeout = 2000;"
_READABLE = """
select c.oid::bigint from pg_class c, pg_roles r
where rolname = %s and c.oid >= 16384 and relkind in ('r', 'p', 'v', 'm')
    and has_table_privilege(r.oid, c.oid, 'select')
"""


def install(owner_url: str, wanted: Installation) -> Plan:
    """If the owner may not let the role replicate, that is left to a DBA."""
    with shared.session(owner_url) as connection:
        plan = plan_install(connection, wanted)
        shared.apply(connection, plan)
    return plan


def plan_install(connection: SyncConnection, wanted: Installation) -> Plan:
    with reading(connection):
        shared.check_request(connection, wanted, "watch as")
        return _PublicationPlanner(connection, wanted.role).installing(wanted)


def plan_removal(connection: SyncConnection, role: str) -> Plan:
    with reading(connection):
        return _PublicationPlanner(connection, role).removing()


def is_set_up_for(connection: SyncConnection, role: str) -> bool:
    with reading(connection):
        publication = read_publication(connection)
    return bool(publication and publication.setup and publication.setup.role == role)


class _PublicationPlanner:
    def __init__(self, connection: SyncConnection, role: str) -> None:
        self._connection, self._role = connection, role
        self._inventory = read_inventory(connection, role)
        self._traits = read_traits(connection)
        self._publication = publication = read_publication(connection)
        if publication and not publication.setup:
            raise BadInput(
                f"A publication named {PUBLICATION} exists, but init did not make it, or its "
                "comment has been changed. Rename or drop it."
            )
        self._earlier = (publication and publication.setup) or Setup(role=role)
        if self._earlier.role != role:
            raise BadInput(
                f"This database is set up for the role {self._earlier.role}. Give --role that one."
            )
        self._altered = alterations(publication, self._inventory)
        self._role_exists = role_exists(connection, role)
        self._readable = {oid for (oid,) in connection.execute(_READABLE, [role])}
        self._notes: list[str] = []
        # What the plan comes to:
        self._touched: list[InventoryItem] = []
        self._to_undo: dict[int, Alteration] = {}
        self._published: set[int] = set()
        self._becoming_full: list[tuple[InventoryItem, TableTraits]] = []

    def installing(self, wanted: Installation) -> Plan:
        connection, earlier = self._connection, self._earlier.choice
        if any(item.has_own_trigger for item in self._inventory):
            raise BadInput(f"The role {self._role} is gated. Give --role another, to read the WAL.")
        existing = shared.existing_schemas(connection)
        kept = TableChoice().adding(
            [name for name in earlier.schemas if name in existing],
            [glob for glob in earlier.globs if glob.flag == "no-grant" or not wanted.reset],
        )
        choice = shared.choose(connection, self._inventory, kept, wanted, self._notes)
        new_roles = missing_role(connection, self._role, wanted.role_password)
        tables = self._table_stages(choice)
        withdrawn, added = self._parent_stages(choice)
        setup = self._earlier.model_copy(
            update={
                "created_role": self._earlier.created_role or bool(new_roles),
                "schemas": list(choice.schemas),
                "globs": sorted(choice.globs),
                "altered": self._altered | self._to_undo,
            }
        )
        opening = self._opening(setup, new_roles)
        setup.altered = self._to_undo
        closing = [setup.saving()] if self._publication else []
        if self._publication and not self._publication.sends_everything:
            closing.append(f"alter publication {PUBLICATION} set ({_EVERYTHING});")
        added += [Stage("the publication", closing)] if closing else []
        if not watcher.may_replicate(connection, self._role):
            setup.granted_replication = True
            grant = [watcher.replication_grant(connection, self._role), setup.saving()]
            added.append(Stage("the right to replicate", grant, may_need_dba=True))
        return Plan(
            opening=[opening, *withdrawn],
            tables=tables,
            closing=added,
            choice=choice,
            notes=[*self._notes, *cautions(connection, self._becoming_full)],
            plain_passwords=takes_no_hashes(connection),
            refusal=self._refusal(),
        )

    def removing(self) -> Plan:
        if not self._publication:
            return Plan()
        connection, setup = self._connection, self._earlier
        tables = self._table_stages(TableChoice())
        withdrawn, _ = self._parent_stages(TableChoice())
        statements = watcher.dismissing(connection, setup) if self._role_exists else []
        statements.append(f"drop publication {PUBLICATION};")
        closing = [Stage("the publication", statements)]
        granted = [oid for oid, altered in self._altered.items() if altered.granted]
        if not self._role_exists:
            last = None
        elif setup.created_role and not watcher.has_other_uses(connection, setup, granted):
            last = statement("drop role {};", Name(self._role))
        else:
            last = self._keeping_the_role()
        closing += [Stage("the role", [last], may_need_dba=True)] if last else []
        return Plan(withdrawn, tables, closing, notes=self._notes, refusal=self._refusal())

    def _keeping_the_role(self) -> str | None:
        """It loses the right to replicate if `init` gave that, and no other database uses it."""
        connection, setup = self._connection, self._earlier
        why = "it has been given other rights" if setup.created_role else "init did not create it"
        self._notes.append(f"The role {self._role} stays: {why}.")
        if setup.granted_replication and not watcher.is_used_elsewhere(connection, self._role):
            return watcher.replication_revocation(connection, self._role)
        return None

    def _opening(self, setup: Setup, new_roles: Sequence[NewRole]) -> Stage:
        """What is to be undone is written down before it is done."""
        connection, statements = self._connection, []
        if not self._publication:
            [(me,)] = connection.execute("select current_user")
            statements += [
                f"create publication {PUBLICATION} with ({_EVERYTHING});",
                # A DBA may run the script, and the tables' owner the next `init`.
                statement(f"alter publication {PUBLICATION} owner to {{}};", Name(me)),
            ]
        is_18 = connection.info.server_version >= 180000
        if self._publication.omits_generated if self._publication else is_18:
            statements.append(
                f"alter publication {PUBLICATION} set (publish_generated_columns = stored);"
            )
        statements += watcher.admitting(connection, setup)
        return Stage("the publication", [*statements, setup.saving()], new_roles)

    def _table_stages(self, choice: TableChoice) -> list[Stage]:
        stages = []
        for item in self._inventory:
            if item.kind not in ("r", "p", "v", "m") or item.schema == "pg_catalog":
                continue
            identity = self._identity_for(item, choice) if item.kind == "r" else None
            alters = identity is not None and identity != self._traits[item.oid].identity
            statements = self._grants(item, choice)
            if identity is not None:
                traits = self._traits[item.oid]
                if is_watched(item, choice) and traits.can_be_published_with(identity):
                    self._published.add(item.oid)
                statements += [_setting(item, identity)] if alters else []
                statements += self._listing(item)
            if statements:
                self._touched.append(item)
                stages.append(_stage(item, statements, is_exclusive=alters))
        return stages

    def _identity_for(self, table: InventoryItem, choice: TableChoice) -> ReplicaIdentity:
        traits, altered = self._traits[table.oid], self._altered.get(table.oid)
        # If it is FULL no longer, somebody has changed it since, and that is now what it was.
        is_ours = traits.identity == FULL and altered and altered.earlier_identity
        earlier = is_ours or traits.identity
        is_wanted = is_watched(table, choice) and not choice.has_match("keep-identity", *table.root)
        if is_wanted and traits.is_logged and not traits.obstacle_to_full:
            if earlier != FULL:
                self._undoing(table).earlier_identity = earlier
            if traits.identity != FULL:
                self._becoming_full.append((table, traits))
            return FULL
        if is_wanted and traits.is_logged:
            self._notes.append(
                f"{table.qualified} gets no REPLICA IDENTITY FULL, with which its updates would "
                f"fail: {traits.obstacle_to_full}."
            )
        if not is_ours:
            return earlier
        identity = traits.way_back(earlier)
        if identity == FULL:
            self._undoing(table).earlier_identity = earlier
            self._notes.append(
                f"{table.qualified} keeps REPLICA IDENTITY FULL: another publication now needs it."
            )
        return identity

    def _grants(self, item: InventoryItem, choice: TableChoice) -> list[str]:
        was_granted = item.oid in self._altered and self._altered[item.oid].granted
        role = statement("{}", Name(self._role))
        if not is_watched(item, choice) or choice.has_match("no-grant", *item.root):
            is_held = was_granted and self._role_exists
            return [f"revoke select on {item.qualified} from {role};"] if is_held else []
        is_due = not item.ancestors if item.is_table else item.is_mine
        is_lacking = is_due and item.oid not in self._readable
        if was_granted or is_lacking:
            self._undoing(item).granted = True
        return [f"grant select on {item.qualified} to {role};"] if is_lacking else []

    def _listing(self, table: InventoryItem) -> list[str]:
        traits, is_wanted = self._traits[table.oid], table.oid in self._published
        stays = is_wanted and traits.is_listed and not traits.is_filtered
        actions = ["drop"] if traits.is_listed and not stays else []
        actions += ["add"] if is_wanted and not stays else []
        return [
            f"alter publication {PUBLICATION} {action} table only {table.qualified};"
            for action in actions
        ]

    def _parent_stages(self, choice: TableChoice) -> tuple[list[Stage], list[Stage]]:
        """Those that take a partitioned table out of the publication, and those that put one in.

        It brings later partitions with it. They inherit its key but not its identity, so one
        without a key stays out, and its partitions are published one by one.
        """
        unfit = {
            ancestor
            for item in self._inventory
            if item.kind == "r" and item.oid not in self._published
            for ancestor in item.ancestors
            if self._traits[item.oid].is_logged
        }
        withdrawn: list[Stage] = []
        added: list[Stage] = []
        for table in (item for item in self._inventory if item.kind == "p"):
            traits = self._traits[table.oid]
            is_fit = traits.has_key and traits.is_logged and table.oid not in unfit
            if is_watched(table, choice) and is_fit:
                self._published.add(table.oid)
            if statements := self._listing(table):
                self._touched.append(table)
                stages = added if table.oid in self._published else withdrawn
                stages.append(_stage(table, statements, is_exclusive=False))
        return withdrawn, added

    def _undoing(self, item: InventoryItem) -> Alteration:
        return self._to_undo.setdefault(item.oid, Alteration(name=item.qualified))

    def _refusal(self) -> str | None:
        if self._publication and not self._publication.is_mine:
            owner = self._publication.owner
            return f"the publication {PUBLICATION} belongs to {owner}. Run this as that role."
        return shared.of_another_owner(self._touched)


def _setting(table: InventoryItem, identity: ReplicaIdentity) -> str:
    how = (
        statement("using index {}", Name(identity.index_name))
        if identity.index_name
        else identity.kind
    )
    return f"alter table only {table.qualified} replica identity {how};"


def _stage(item: InventoryItem, statements: list[str], *, is_exclusive: bool) -> Stage:
    if not is_exclusive:
        return Stage(item.qualified, [_PATIENTLY, *statements], lock=TableLock(None, [], False))
    target = f"only {item.qualified}" if item.can_lock else None
    return Stage(item.qualified, statements, lock=TableLock(target, [item.oid], stops_reads=True))
