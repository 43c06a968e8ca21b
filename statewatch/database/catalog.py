"""Reading the shape of the application's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psycopg

from statewatch.core.records import Catalog, Column, Table

# None of these queries may lock a table: the gate runs them while a client holds locks that a
# migration could be waiting for. That rules out pg_get_expr, hence the look into `adbin`.
_RELATIONS = """
with recursive bases (type, base) as (
    select oid, oid from pg_type where typtype <> 'd'
    union all
    select t.oid, b.base from pg_type t join bases b on b.type = t.typbasetype
), columns as (
    select a.attrelid, array_agg(concat(a.xmin, '-', a.xmax) order by a.attnum) as versions,
        json_agg(json_build_array(
            a.attname, format_type(a.atttypid, a.atttypmod), t.typname,
            a.attidentity <> '' or a.attgenerated <> ''
                or coalesce(d.adbin::text ~ ':funcformat [03]|SQLVALUEFUNCTION', false)
        ) order by a.attnum) filter (where not a.attisdropped) as columns
    from pg_attribute a
    join pg_class c on c.oid = a.attrelid and c.relkind in ('r', 'p', 'f') and c.oid >= 16384
    left join bases b on b.type = a.atttypid
    left join pg_type t on t.oid = b.base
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
    )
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
    families: dict[int, dict[int, _Found]] = {}
    for found in map(_Found._make, rows):
        families.setdefault(found.root, {})[found.oid] = found
    relations = {}
    for oid, family in families.items():
        if (root := family.get(oid)) is None:
            continue
        columns = tuple(Column(*column) for column in root.columns)
        anchor = _anchor(root, list(family.values())) if root.partitioned else ()
        table = Table(root.schema, root.name, columns, tuple(root.key), anchor=anchor)
        if known and oid in known and _shape(known[oid].table) == _shape(table):
            table = known[oid].table
        wanted = [column.name for column in columns]
        for member in family.values():
            stored = [column[0] for column in member.columns]
            order = None if stored == wanted else tuple(map(stored.index, wanted))
            relations[member.oid] = Relation(table, member.signature, order)
    return relations


def _anchor(root: _Found, family: Sequence[_Found]) -> tuple[str, ...]:
    """What a move between partitions leaves alone: the rest of the key, or else of the row."""
    moving = {name for member in family for name in member.partitioned_by}
    leaf_keys = {tuple(member.key) for member in family if not member.partitioned}
    key = root.key or (leaf_keys.pop() if len(leaf_keys) == 1 else ())
    others = [column[0] for column in root.columns if column[0] not in moving]
    return tuple([name for name in key if name not in moving] or others)


def _shape(table: Table) -> object:
    return table.schema, table.relation, table.columns, table.key, table.anchor


def catalog_of(
    relations: Mapping[int, Relation], schemas: Sequence[str], virtual: Sequence[Table] = ()
) -> Catalog:
    tables = [relation.table for relation in relations.values() if relation.table.schema in schemas]
    return Catalog({table.name: table for table in [*tables, *virtual]}, tuple(schemas))


async def read_catalog(connection: psycopg.AsyncConnection[Any], schemas: Sequence[str]) -> Catalog:
    return catalog_of(await read_relations(connection), schemas)
