"""What `init` does to the application's tables: choosing them, their triggers, and grants."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from statewatch.core.errors import BadInput
from statewatch.database.connections import SyncConnection
from statewatch.database.inventory import InventoryItem, trigger_name
from statewatch.database.reach import Reach
from statewatch.database.selection import ANY_NAME, TableChoice, TableGlob, exactly
from statewatch.database.stages import Name, Stage, TableLock, statement

_CREATE_TRIGGER = (
    "after insert or update or delete on {table} for each row\n"
    "when (session_user = {role}) execute function statewatch.capture();"
)


def watched_tables(inventory: Sequence[InventoryItem], choice: TableChoice) -> list[InventoryItem]:
    """Partitions that get their trigger from one of these are left out."""
    tables = {
        item.oid: item
        for item in inventory
        if item.can_have_capture
        and item.schema in choice.schemas
        and not choice.leaves_out(*item.root)
    }
    return [item for item in tables.values() if tables.keys().isdisjoint(item.ancestors)]


def with_tables(
    choice: TableChoice, inventory: Sequence[InventoryItem], texts: Sequence[str]
) -> TableChoice:
    """The choice after --table. A glob narrows just the schemas that it names at this moment."""
    bare_name_schemas = choice.schemas or ("public",)
    for text in texts:
        glob = TableGlob.parse("table", text)
        is_bare = glob.schema_pattern == ANY_NAME and not text.startswith("*.")
        found = [
            item
            for item in inventory
            if (item.can_have_capture or item.kind in ("v", "m"))
            and not item.ancestors
            and glob.matches(item.schema, item.name)
            and (item.schema in bare_name_schemas or not is_bare)
        ]
        if not found:
            where = f" in {', '.join(bare_name_schemas)}" if is_bare else ""
            raise BadInput(
                f"--table {text} matches no table{where} that can be watched. Partitions go by "
                "their parent's name, and foreign tables and those of extensions have no capture."
            )
        if all(choice.has_match("exclude", *item.root) for item in found):
            raise BadInput(f"--table {text} is excluded. --reset forgets an earlier --exclude.")
        schemas = bare_name_schemas if is_bare else [item.schema for item in found]
        globs = [glob._replace(schema_pattern=exactly(schema)) for schema in schemas]
        choice = choice.adding(schemas, globs)
    return choice


def new_trails(
    connection: SyncConnection, inventory: Sequence[InventoryItem], choice: TableChoice
) -> list[InventoryItem]:
    """Audit trails that the role is about to be granted: tables that a definer trigger writes.

    Such triggers also keep up tables that an agent has to write itself. So a table counts only if
    it is excluded, or lies apart from both `public` and the trigger's own table.
    """
    watched = watched_tables(inventory, choice)
    new = [item for item in grantable(inventory, choice) if item.is_table and not item.has_capture]
    excluded = {table.oid for table in new if choice.leaves_out(*table.root)}
    schemas = {table.schema for table in new} - {"public"} if len(choice.schemas) > 1 else set()
    if not (excluded or schemas):
        return []
    reach = Reach(connection, inventory, choice.schemas)
    writes = [write for write in reach.writes(watched) if write.table.oid in excluded]
    for schema in schemas:
        from_outside = reach.writes(table for table in watched if table.schema != schema)
        writes += [write for write in from_outside if write.table.schema == schema]
    trails = {write.table.oid for write in writes if write.by_definer}
    return [table for table in new if table.oid in trails]


def trigger_stages(
    inventory: Sequence[InventoryItem], choice: TableChoice, role: str
) -> list[tuple[InventoryItem, Stage]]:
    """One for each table that lacks capture, or that has it and is now left out."""
    name, partitions = trigger_name(role), _partitions(inventory)
    stages = [
        (item, _removal(item, partitions, role))
        for item in inventory
        if item.has_own_trigger and choice.leaves_out(*item.root)
    ]
    for table in watched_tables(inventory, choice):
        if all(member.has_capture for member in [table, *partitions[table.oid]]):
            continue
        statements = []
        if not table.inherits_trigger:
            action = _CREATE_TRIGGER.format(table=table.qualified, role=statement("{}", role))
            statements.append(f"create or replace trigger {name} {action}")
        statements.append(f"alter table {table.qualified} enable always trigger {name};")
        lock = _lock(table, partitions, stops_reads=False)
        stages.append((table, Stage(table.qualified, statements, lock=lock)))
    return stages


def removal_stages(inventory: Sequence[InventoryItem], role: str) -> list[Stage]:
    partitions = _partitions(inventory)
    return [_removal(item, partitions, role) for item in inventory if item.has_own_trigger]


def grantable(inventory: Sequence[InventoryItem], choice: TableChoice) -> list[InventoryItem]:
    """The relations on which a role that `init` created gets rights."""
    candidates = [i for i in inventory if i.schema in choice.schemas and not i.of_extension]
    allowed = [item for item in candidates if not choice.has_match("no-grant", *item.root)]
    relations = {
        item.oid: item
        for item in allowed
        if item.kind not in ("S", "f") and choice.is_chosen(*item.root)
    }
    withheld = {item.oid for item in candidates} - relations.keys()
    sequences = [
        item
        for item in allowed
        if item.kind == "S"
        and (
            not withheld.issuperset(item.used_by) if item.used_by else choice.is_chosen(*item.root)
        )
    ]
    return [*relations.values(), *sequences]


def grants(inventory: Sequence[InventoryItem], choice: TableChoice, role: str) -> list[str]:
    relations = [item.qualified for item in grantable(inventory, choice)]
    return [statement("call statewatch.grant_rows({}, {});", role, relations)]


def partition_rights(tables: Sequence[InventoryItem]) -> list[str]:
    """Without this right an owner could not add a partition, which copies the trigger."""
    owners = sorted({table.owner for table in tables if table.kind == "p"})
    return [f"grant execute on function statewatch.capture() to {owner};" for owner in owners]


def _removal(
    table: InventoryItem, partitions: Mapping[int, list[InventoryItem]], role: str
) -> Stage:
    drop = statement("drop trigger if exists {} on ", Name(trigger_name(role))) + table.qualified
    return Stage(table.qualified, [drop + ";"], lock=_lock(table, partitions, stops_reads=True))


def _lock(
    table: InventoryItem, partitions: Mapping[int, list[InventoryItem]], *, stops_reads: bool
) -> TableLock:
    # A child by inheritance has a trigger of its own, and so a stage of its own.
    target = table.qualified if table.kind == "p" else f"only {table.qualified}"
    oids = [member.oid for member in [table, *partitions[table.oid]]]
    return TableLock(target if table.can_lock else None, oids, stops_reads)


def _partitions(inventory: Sequence[InventoryItem]) -> Mapping[int, list[InventoryItem]]:
    """Each table's partitions, at every depth."""
    partitions = defaultdict(list)
    for item in inventory:
        for ancestor in item.ancestors:
            partitions[ancestor].append(item)
    return partitions
