"""Reading the shape of the application's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import psycopg

from statewatch.core.records import Catalog, Column, Table
from statewatch.database.coverage import read_excluded
from statewatch.database.triggers import TRIGGERS, Trigger, column_effects, tables_written

# None of these queries may lock a table: the gate runs them while a client holds locks that a
# migration could be waiting for. That rules out pg_get_expr, hence the look into `adbin`.
_RELATIONS = """
with recursive bases (type, base, modifier) as (
    select oid, oid, -1 from pg_type where typtype <> 'd'
    union all
    select t.oid, b.base, greatest(t.typtypmod, b.modifier)
    from pg_type t join bases b on b.type = t.typbasetype
), lineage (heir, ancestor) as (
    select inhrelid, inhparent from pg_inherits join pg_class on oid = inhparent and relkind = 'r'
    union
    select heir, inhparent from lineage join pg_inherits on inhrelid = ancestor
), columns as (
    select a.attrelid, array_agg(concat(a.xmin, '-', a.xmax) order by a.attnum) as versions,
        json_agg(json_build_array(
            a.attname, format_type(a.atttypid, a.atttypmod), t.typname,
            a.attidentity <> '' or a.attgenerated <> ''
                or coalesce(d.adbin::text ~ ':funcformat [03]|SQLVALUEFUNCTION', false),
            case when b.base <> b.type then format_type(b.base, b.modifier) else '' end,
            coalesce(k.collnamespace::regnamespace || '.' || quote_ident(k.collname), ''),
            k.collisdeterministic is not false,
            case when a.attgenerated = 'v'
                then encode(sha256(convert_to(d.adbin::text, 'UTF8')), 'hex') else '' end,
            case when a.attgenerated <> '' then 'formula' end
        ) order by a.attnum) filter (where not a.attisdropped) as columns
    from pg_attribute a
    join pg_class c on c.oid = a.attrelid and c.relkind in ('r', 'p', 'f') and c.oid >= 16384
    left join bases b on b.type = a.atttypid
    left join pg_type t on t.oid = b.base
    left join pg_collation k on k.oid = a.attcollation and k.oid <> t.typcollation
    left join pg_attrdef d on (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
    where a.attnum > 0
    group by a.attrelid
)
select c.oid::bigint, coalesce(pg_partition_root(c.oid), c.oid)::oid::bigint,
    n.nspname::text, c.relname::text,
    concat(c.oid::regclass, array(
        select concat(xmin, '-', xmax) from pg_index where indrelid = c.oid and indisprimary
    ) || versions),
    coalesce(columns, '[]'),
    array(
        select a.attname::text
        from pg_constraint k, unnest(k.conkey) with ordinality as part (attnum, position)
        join pg_attribute a on a.attrelid = c.oid and a.attnum = part.attnum
        where k.conrelid = c.oid and k.contype = 'p'
        order by part.position
    ),
    c.relkind = 'p',
    -- A table depends on each column of its partition key, also through an expression.
    array(
        select a.attname::text
        from pg_depend d join pg_attribute a on (a.attrelid, a.attnum) = (d.objid, d.objsubid)
        where c.relkind = 'p' and d.classid = 'pg_class'::regclass and d.objid = c.oid
            and d.refclassid = d.classid and d.refobjid = c.oid and d.deptype = 'i'
    ),
    array(select ancestor::bigint from lineage where heir = c.oid order by 1)
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
left join columns on attrelid = c.oid
where c.relkind in ('r', 'p', 'f') and c.oid >= 16384 and c.relpersistence <> 't'
    and n.nspname <> 'statewatch'
"""


class _Found(NamedTuple):
    oid: int
    root: int
    schema: str
    name: str
    signature: str
    columns: list[list[Any]]
    key: list[str]
    partitioned: bool
    partitioned_by: list[str]
    ancestors: list[int]


@dataclass(frozen=True, slots=True)
class Relation:
    """Where rows are stored: a table, or one partition of it."""

    table: Table  # a partition's root
    signature: str  # changes with its name, key and columns; `statewatch.take` reports the same
    order: tuple[int, ...] | None  # for a partition whose columns lie otherwise than the root's


async def read_relations(
    connection: psycopg.AsyncConnection[Any], known: Mapping[int, Relation] | None = None
) -> dict[int, Relation]:
    """Every relation by its oid. A table that is as in `known` stays the same object."""
    async with connection.transaction(force_rollback=True):
        await connection.execute("set local search_path = pg_catalog, pg_temp; set local jit = off")
        rows = await (await connection.execute(_RELATIONS)).fetchall()
        trigger_rows = await (await connection.execute(TRIGGERS)).fetchall()
    everything = {found.oid: found for found in map(_Found._make, rows)}
    families: dict[int, dict[int, _Found]] = {}
    for found in everything.values():
        families.setdefault(found.root, {})[found.oid] = found
    inherited_from = {oid for found in everything.values() for oid in found.ancestors}
    triggers: dict[int, list[Trigger]] = {}
    writers: dict[str, str] = {}  # by a table's bare name, a trigger that may write to it
    for trigger in map(Trigger._make, trigger_rows):
        triggers.setdefault(trigger.relation, []).append(trigger)
        writers |= dict.fromkeys(tables_written(trigger), trigger.name)
    relations = {}
    for oid, family in families.items():
        if (root := family.get(oid)) is None:
            continue
        leaves = [member for member in family.values() if not member.partitioned]
        columns = _columns(root, [triggers.get(leaf.oid, []) for leaf in leaves])
        ancestors = [everything[at] for at in root.ancestors if at in everything]
        table = Table(
            root.schema,
            root.name,
            columns,
            tuple(root.key),
            anchor=_anchor(root, list(family.values())) if root.partitioned else (),
            ancestors=tuple((ancestor.schema, ancestor.name) for ancestor in ancestors),
            has_heirs=oid in inherited_from,
            trigger=writers.get(root.name, ""),
        )
        if known and oid in known and _shape(known[oid].table) == _shape(table):
            table = known[oid].table
        wanted = [column.name for column in columns]
        for member in family.values():
            stored = [column[0] for column in member.columns]
            order = None if stored == wanted else tuple(map(stored.index, wanted))
            relations[member.oid] = Relation(table, member.signature, order)
    return relations


def _columns(root: _Found, triggers_by_leaf: Sequence[Sequence[Trigger]]) -> tuple[Column, ...]:
    """A trigger maintains a column of a partitioned table only if it does in every partition."""
    effects_by_leaf = [column_effects(triggers) for triggers in triggers_by_leaf]
    columns = []
    for described in root.columns:
        column = Column(*described)
        effects = [leaf.get(column.name) for leaf in effects_by_leaf]
        if not column.upkeep and (effect := next(filter(None, effects), None)):
            upkeep = effect.upkeep if len(set(effects)) == 1 else None
            column = replace(column, upkeep=upkeep, trigger=effect.trigger)
        columns.append(column)
    return tuple(columns)


def _anchor(root: _Found, family: Sequence[_Found]) -> tuple[str, ...]:
    """What a move between partitions leaves alone: the rest of the key, or else of the row."""
    moving = {name for member in family for name in member.partitioned_by}
    leaf_keys = {tuple(member.key) for member in family if not member.partitioned}
    key = root.key or (leaf_keys.pop() if len(leaf_keys) == 1 else ())
    others = [column[0] for column in root.columns if column[0] not in moving]
    return tuple([name for name in key if name not in moving] or others)


def _shape(table: Table) -> object:
    return [getattr(table, field.name) for field in fields(table)]


def catalog_of(
    relations: Mapping[int, Relation], schemas: Sequence[str], virtual: Sequence[Table] = ()
) -> Catalog:
    tables = [relation.table for relation in relations.values() if relation.table.schema in schemas]
    return Catalog({table.name: table for table in [*tables, *virtual]}, tuple(schemas))


async def read_catalog(
    connection: psycopg.AsyncConnection[Any], schemas: Sequence[str], virtual: Sequence[Table] = ()
) -> Catalog:
    """As a sidecar would have it, for a connection of any role, with or without `init`."""
    relations, excluded = await read_relations(connection), await read_excluded(connection)
    watched = {oid: one for oid, one in relations.items() if oid not in excluded}
    return catalog_of(watched, schemas, virtual)
