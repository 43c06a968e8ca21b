"""The application's relations, as `init` and `doctor` need to know them. It locks none."""

import hashlib
from typing import NamedTuple

from statewatch.database.connections import SyncConnection

INVENTORY = """
select c.oid, c.oid::regclass::text, c.relkind, n.nspname, c.relname,
    root_schema.nspname, root.relname,
    array(select relid::oid from pg_partition_ancestors(c.oid) where relid <> c.oid),
    c.relowner::regrole::text, pg_has_role(c.relowner, 'usage'),
    exists (
        select from pg_namespace
        where nspname = 'statewatch' and pg_has_role(nspowner, c.relowner, 'usage')
    ),
    has_table_privilege(c.oid, 'update, delete, truncate'),
    exists (
        select from pg_depend
        where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
    ),
    coalesce(t.tgenabled = 'A' and t.tgfoid::regproc::text = 'statewatch.capture', false),
    coalesce(t.tgparentid = 0, false), coalesce(t.tgparentid <> 0, false),
    case when c.relkind = 'S' then array(
        select refobjid from pg_depend
        where (classid, objid) = ('pg_class'::regclass, c.oid) and refclassid = classid
        union
        select adrelid from pg_depend d
        join pg_attrdef a on (classid, objid) = ('pg_attrdef'::regclass, a.oid)
        where (refclassid, refobjid) = ('pg_class'::regclass, c.oid)
    ) else '{}' end
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
join pg_class root on root.oid = coalesce(pg_partition_root(c.oid), c.oid)
join pg_namespace root_schema on root_schema.oid = root.relnamespace
left join pg_trigger t on t.tgrelid = c.oid and t.tgname = %s
where c.relkind in ('r', 'p', 'f', 'v', 'm', 'S') and c.relpersistence <> 't'
    and (c.oid >= 16384 or c.oid = 'pg_largeobject'::regclass) and n.nspname <> 'statewatch'
order by n.nspname, c.relname
"""


class InventoryItem(NamedTuple):
    oid: int
    qualified: str  # as SQL spells it
    kind: str  # pg_class.relkind
    schema: str
    name: str
    root_schema: str  # of the table whose partition it is, or else its own
    root_name: str
    ancestors: list[int]
    owner: str  # as SQL spells it
    is_mine: bool  # the connection's role may alter it
    is_keepers: bool  # so may the owner of the schema statewatch
    can_lock: bool  # an owner may have given up the rights that LOCK TABLE needs
    of_extension: bool
    has_capture: bool  # for the role, and in working order
    has_own_trigger: bool  # in whatever state
    inherits_trigger: bool
    used_by: list[int]  # of a sequence: the tables that it numbers

    @property
    def root(self) -> tuple[str, str]:
        return self.root_schema, self.root_name

    @property
    def is_table(self) -> bool:
        return self.kind in ("r", "p", "f")

    @property
    def can_have_capture(self) -> bool:
        return self.kind in ("r", "p") and not self.of_extension and self.schema != "pg_catalog"


def trigger_name(role: str) -> str:
    """As `statewatch.trigger_name`, which is not there before the first `init`."""
    return "statewatch_" + hashlib.sha256(role.encode()).hexdigest()[:12]


def read_inventory(connection: SyncConnection, role: str) -> list[InventoryItem]:
    """For a connection whose search path is pg_catalog."""
    return list(map(InventoryItem._make, connection.execute(INVENTORY, [trigger_name(role)])))
