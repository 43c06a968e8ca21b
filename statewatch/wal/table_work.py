"""Taking each table from what it is to what it should be, for capture from the WAL.

A table's identity and its place in the publication change in one transaction, so no write of the
application ever meets a published table without an identity.
"""

from collections.abc import Mapping, Sequence

from statewatch.database.connections import SyncConnection
from statewatch.database.inventory import InventoryItem
from statewatch.database.logins import role_exists
from statewatch.database.selection import TableChoice
from statewatch.database.stages import Name, Stage, TableLock, statement
from statewatch.wal.identities import FULL, TableTraits, read_traits
from statewatch.wal.publication import PUBLICATION, Alteration, ReplicaIdentity, is_watched

# Changing a publication stops no read or write, and autovacuum gives way to it after a second.
_PATIENTLY = "set local lock_timeout = 2000;"
_ALL_PUT_BACK = """\
do $$ begin
    if exists (select from pg_class where oid = any ({}::oid[]) and relreplident = 'f') then
        raise 'a table has not got its replica identity back; run init again';
    end if;
end $$;"""
_READABLE = """
select c.oid::bigint from pg_class c, pg_roles r
where rolname = %s and c.oid >= 16384 and relkind in ('r', 'p', 'v', 'm')
    and has_table_privilege(r.oid, c.oid, 'select')
"""


class TableWork:
    """With an empty choice, it undoes all that is in `altered`."""

    def __init__(
        self,
        connection: SyncConnection,
        role: str,
        inventory: Sequence[InventoryItem],
        altered: Mapping[int, Alteration],
        choice: TableChoice,
    ) -> None:
        self._role, self._role_exists = role, role_exists(connection, role)
        self._inventory, self._altered = inventory, altered
        self._traits = read_traits(connection)
        self._readable = {oid for (oid,) in connection.execute(_READABLE, [role])}
        self.notes: list[str] = []
        self.touched: list[InventoryItem] = []
        self.to_undo: dict[int, Alteration] = {}
        self._published: set[int] = set()
        self._fragile: list[InventoryItem] = []  # unfit to publish, or fit just thanks to `init`
        self._put_back: list[int] = []  # tables that get their earlier identity
        self.becoming_full: list[tuple[InventoryItem, TableTraits]] = []
        self.stages = self._table_stages(choice)  # in any order
        self.before, self.after = self._parent_stages(choice)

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
                self.touched.append(item)
                stages.append(_stage(item, statements, is_exclusive=alters))
        return stages

    def _identity_for(self, table: InventoryItem, choice: TableChoice) -> ReplicaIdentity:
        traits, altered = self._traits[table.oid], self._altered.get(table.oid)
        # If it is FULL no longer, somebody has changed it since, and that is now what it was.
        is_ours = traits.identity == FULL and altered and altered.earlier_identity
        earlier = is_ours or traits.identity
        if traits.is_logged and not traits.can_be_published_with(earlier):
            self._fragile.append(table)
        is_wanted = is_watched(table, choice) and not choice.has_match("keep-identity", *table.root)
        if is_wanted and traits.is_logged and not traits.obstacle_to_full:
            if earlier != FULL:
                self._undoing(table).earlier_identity = earlier
            if traits.identity != FULL:
                self.becoming_full.append((table, traits))
            return FULL
        if is_wanted and traits.is_logged:
            self.notes.append(
                f"{table.qualified} gets no REPLICA IDENTITY FULL, with which its updates would "
                f"fail: {traits.obstacle_to_full}."
            )
        if not is_ours:
            return earlier
        identity = traits.way_back(earlier)
        if identity == FULL:
            self._undoing(table).earlier_identity = earlier
            self.notes.append(
                f"{table.qualified} keeps REPLICA IDENTITY FULL: another publication now needs it."
            )
        else:
            self._put_back.append(table.oid)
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
        unfit = {oid for table in self._fragile for oid in table.ancestors}
        withdrawn: list[Stage] = []
        added: list[Stage] = []
        for table in (item for item in self._inventory if item.kind == "p"):
            traits = self._traits[table.oid]
            is_fit = traits.has_key and traits.is_logged and table.oid not in unfit
            if is_watched(table, choice) and is_fit:
                self._published.add(table.oid)
            if statements := self._listing(table):
                self.touched.append(table)
                stages = added if table.oid in self._published else withdrawn
                stages.append(_stage(table, statements, is_exclusive=False))
        return withdrawn, added

    def awaiting_put_back(self) -> list[str]:
        """A printed script may go on past a busy table, whose record must not be lost then."""
        return [statement(_ALL_PUT_BACK, self._put_back)] if self._put_back else []

    def _undoing(self, item: InventoryItem) -> Alteration:
        return self.to_undo.setdefault(item.oid, Alteration(name=item.qualified))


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
