"""The application's tables as they are now. All SQL is spelt from these, never from the ledger."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from statewatch.core.errors import BadInput
from statewatch.core.records import Table
from statewatch.core.yamlfile import suggestion
from statewatch.database.connections import SyncConnection
from statewatch.database.stages import reading

_TABLES = """
select oid::bigint, nspname, relname, oid::regclass::text, relkind = 'p'
from pg_class join (select oid as relnamespace, nspname from pg_namespace) n using (relnamespace)
where relkind in ('r', 'p') and not relispartition and relpersistence <> 't' and oid >= 16384
"""
# The rest take the oids of tables. What a partition has counts as its table's.
_FAMILY = "coalesce(pg_partition_root({0}), {0})::oid::bigint"
_COLUMNS = f"""
with recursive bases (type, base, modifier) as (
    select oid, oid, -1 from pg_type where typtype <> 'd'
    union all
    select t.oid, b.base, greatest(t.typtypmod, b.modifier)
    from pg_type t join bases b on b.type = t.typbasetype
), indexed as (
    -- An index depends on the columns in its expressions and its predicate.
    select {_FAMILY.format("indrelid")} as root, attname
    from pg_index join pg_attribute on attrelid = indrelid
    where (indisunique or indisexclusion) and indimmediate and (attnum = any (indkey) or exists (
        select from pg_depend where classid = 'pg_class'::regclass and objid = indexrelid
            and refobjid = indrelid and refobjsubid = attnum
    )) and {_FAMILY.format("indrelid")} = any (%(oids)s)
)
select attrelid::bigint, attname, quote_ident(attname),
    format_type(base, greatest(atttypmod, modifier)), t.typcategory,
    exists (
        select from pg_constraint
        where conrelid = attrelid and contype = 'p' and attnum = any (conkey)
    ),
    (attrelid::bigint, attname) in (table indexed), attgenerated <> '', attidentity = 'a',
    atthasmissing or not (atthasdef or attidentity <> '' or own.typdefault is not null),
    array_to_string(attmissingval, '')
from pg_attribute
join bases on type = atttypid join pg_type t on t.oid = base join pg_type own on own.oid = atttypid
where attrelid::bigint = any (%(oids)s) and attnum > 0 and not attisdropped order by attnum
"""
_NAMES = """array(
    select attname::text from unnest({0}) with ordinality as part (number, place)
    join pg_attribute on attrelid = {1} and attnum = number order by place
)"""
_REFERENCES = f"""
select {_FAMILY.format("confrelid")}, conname, {_FAMILY.format("conrelid")},
    case when relkind = 'p' then '' else 'only ' end || conrelid::regclass,
    {_NAMES.format("conkey", "conrelid")}, {_NAMES.format("confkey", "confrelid")},
    confdeltype, confupdtype
from pg_constraint join pg_class c on c.oid = conrelid
where contype = 'f' and conparentid = 0 and {_FAMILY.format("confrelid")} = any (%(oids)s)
order by conname
"""
_TRIGGERS = f"""
select {_FAMILY.format("tgrelid")}, tgrelid::regclass::text, quote_ident(tgname), tgenabled = 'A',
    prosrc
from pg_trigger join pg_proc p on p.oid = tgfoid
where not tgisinternal and tgenabled in ('O', 'A')
    and pronamespace::regnamespace::text <> 'statewatch'
order by 2, 3
"""
_SEQUENCES = f"""
select distinct {_FAMILY.format("used_by")}, seqrelid::regclass::text, seqincrement
from pg_sequence, lateral (
    select refobjid from pg_depend
    where (classid, objid) = ('pg_class'::regclass, seqrelid) and refclassid = classid
    union
    select adrelid from pg_depend
    join pg_attrdef a on (classid, objid) = ('pg_attrdef'::regclass, a.oid)
    where (refclassid, refobjid) = ('pg_class'::regclass, seqrelid)
) as users (used_by)
order by 2
"""
_ALL_COLUMNS = """
select attrelid::bigint, attname from pg_attribute
where attrelid >= 16384 and attnum > 0 and not attisdropped
"""
_BYTES = f"""
select coalesce(sum(pg_relation_size(oid)), 0) from pg_class
where relkind = 'r' and {_FAMILY.format("oid")} = any (%(oids)s)
"""
_WORD = re.compile(r'"((?:[^"]|"")+)"|([\w$]+)')


class LiveColumn(NamedTuple):
    name: str
    quoted: str
    type: str  # under any domains
    category: str  # as `pg_type` has it
    in_key: bool
    is_unique: bool  # a unique or exclusion constraint that cannot be deferred reads it
    is_computed: bool
    is_always_identity: bool
    # Whether it is known what rows held in it when it was added, and that value.
    has_first_value: bool
    first_value: str | None


class Referrer(NamedTuple):
    name: str
    child: int
    child_rows: str  # as FROM spells it
    child_columns: list[str]
    parent_columns: list[str]
    on_delete: str  # as `pg_constraint` has them
    on_update: str


class LiveTrigger(NamedTuple):
    relation: str  # as SQL spells it, like the name
    name: str
    is_always: bool
    source: str


class LiveSequence(NamedTuple):
    name: str  # as SQL spells it
    increment: int


@dataclass(eq=False)
class LiveTable:
    oid: int
    schema: str
    relation: str
    qualified: str
    is_partitioned: bool
    triggers: list[LiveTrigger] = field(default_factory=list)
    sequences: list[LiveSequence] = field(default_factory=list)
    # Only of the tables that were asked for.
    columns: dict[str, LiveColumn] = field(default_factory=dict)
    referrers: list[Referrer] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.relation if self.schema == "public" else f"{self.schema}.{self.relation}"

    @property
    def rows(self) -> str:
        """As FROM spells it. The rows of a table that inherits from it are that table's."""
        return self.qualified if self.is_partitioned else f"only {self.qualified}"

    @property
    def key(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.in_key]


class Ignored(NamedTuple):
    """Globs of the `[schema.]table[.column]` that an undo neither puts back nor checks."""

    globs: Sequence[str] = ()

    def table(self, schema: str, relation: str) -> bool:
        return self._matches(schema, relation, "") or self._matches(schema, relation, ".*")

    def column(self, table: LiveTable, column: str) -> bool:
        return self._matches(table.schema, table.relation, f".{column}")

    def _matches(self, schema: str, relation: str, rest: str) -> bool:
        names = (relation + rest, f"{schema}.{relation}{rest}")
        # A glob without a dot names tables, though its `*` could reach into a column's name.
        globs = [glob for glob in self.globs if "." in glob or not rest]
        return any(fnmatchcase(name, glob) for name in names for glob in globs)


def read_tables(
    connection: SyncConnection, wanted: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], LiveTable]:
    """Every table, by its schema and name."""
    with reading(connection):
        connection.execute("set local extra_float_digits = 3; set local datestyle = 'ISO'")
        connection.execute("set local intervalstyle = 'postgres'")
        by_oid = {row[0]: LiveTable(*row) for row in connection.execute(_TABLES)}
        tables = {(table.schema, table.relation): table for table in by_oid.values()}
        oids = {"oids": [tables[name].oid for name in set(wanted) if name in tables]}
        for oid, *column in connection.execute(_COLUMNS, oids):
            by_oid[oid].columns[column[0]] = LiveColumn(*column)
        for oid, *reference in connection.execute(_REFERENCES, oids):
            by_oid[oid].referrers.append(Referrer(*reference))
        for oid, *trigger in connection.execute(_TRIGGERS):
            if oid in by_oid:
                by_oid[oid].triggers.append(LiveTrigger(*trigger))
        for oid, *sequence in connection.execute(_SEQUENCES):
            if oid in by_oid:
                by_oid[oid].sequences.append(LiveSequence(*sequence))
    return tables


def check_names(
    connection: SyncConnection,
    ignored: Ignored,
    tables: Mapping[tuple[str, str], LiveTable],
    recorded: Iterable[Table],
) -> None:
    """Raises BadInput: with a misspelt name, the undo would write what it was told to leave."""
    exact = [glob for glob in ignored.globs if set(glob).isdisjoint("*?[")]
    if not exact:
        return
    by_oid = {table.oid: table for table in tables.values()}
    columns = [(by_oid[oid], n) for oid, n in connection.execute(_ALL_COLUMNS) if oid in by_oid]
    places = [(table.schema, table.relation, name) for table, name in columns]
    places += [(each.schema, each.relation, name) for each in recorded for name in each.positions]
    known = {
        f"{prefix}{relation}{rest}"
        for schema, relation, column in places
        for prefix in ("", f"{schema}.")
        for rest in ("", f".{column}")
    }
    for name in exact:
        if name not in known:
            raise BadInput(
                f"--ignore: there is no table or column `{name}`{suggestion(name, known)}"
            )


def stored_bytes(connection: SyncConnection, tables: Iterable[LiveTable]) -> int:
    [(size,)] = connection.execute(_BYTES, {"oids": [table.oid for table in tables]})
    return int(size)


def sequences_of_triggers(
    written: Iterable[LiveTable], everything: Iterable[LiveTable]
) -> list[LiveSequence]:
    """Those that triggers may draw from: of each table that one names, and so on from there."""
    unnamed, waiting = list(everything), list(written)
    sequences: set[LiveSequence] = set()
    while waiting:
        source = " ".join(trigger.source for trigger in waiting.pop().triggers)
        words = {
            quoted.replace('""', '"') or bare.lower() for quoted, bare in _WORD.findall(source)
        }
        named = [table for table in unnamed if table.relation in words]
        unnamed = [table for table in unnamed if table.relation not in words]
        sequences.update(sequence for table in named for sequence in table.sequences)
        waiting += named
    return sorted(sequences)
