"""Which replica identity a table can have, and whether it can be published with that.

PostgreSQL checks neither when they are set. It refuses the application's next UPDATE or DELETE of
a published table instead, so everything that it would refuse has to be known here.
"""

from typing import Literal, NamedTuple

from statewatch.database.connections import SyncConnection
from statewatch.wal.publication import PUBLICATION, ReplicaIdentity

FULL = ReplicaIdentity("full")
DEFAULT = ReplicaIdentity("default")

_TRAITS = f"""
with tables as (
    select c.*, array(select relid::oid from pg_partition_ancestors(c.oid)) || c.oid as lineage,
        array(
            select attgenerated from pg_attribute where attrelid = c.oid and not attisdropped
        ) as generated
    from pg_class c where relkind in ('r', 'p') and oid >= 16384 and relpersistence <> 't'
), memberships (relation, publication, is_direct, has_columns, has_filter) as (
    select t.oid, prpubid, prrelid = t.oid, prattrs is not null, prqual is not null
    from tables t, unnest(lineage) as member join pg_publication_rel on prrelid = member
    union all
    select t.oid, pnpubid, false, false, false
    from tables t, unnest(lineage) as member
    join pg_class c on c.oid = member join pg_publication_namespace on pnnspid = c.relnamespace
    union all
    select t.oid, p.oid, false, false, false from tables t, pg_publication p where puballtables
), ours as (
    select relation, bool_or(is_direct) as is_listed,
        bool_or(has_columns or has_filter) as is_filtered
    from memberships join pg_publication p on p.oid = publication and pubname = '{PUBLICATION}'
    group by relation
), others as (
    select relation, bool_or(has_filter) as has_filter,
        min(pubname::text) filter (where has_columns) as with_columns,
        min(pubname::text) filter (where to_jsonb(p) ->> 'pubgencols' = 'n') as without_generated
    from memberships join pg_publication p on p.oid = publication and pubname <> '{PUBLICATION}'
    where pubupdate or pubdelete
    group by relation
)
select t.oid::bigint, relpersistence = 'p',
    case relreplident
        when 'd' then 'default' when 'f' then 'full' when 'i' then 'index' else 'nothing'
    end,
    (
        select relname::text from pg_index join pg_class on oid = indexrelid
        where indrelid = t.oid and indisreplident and indisvalid and t.relreplident = 'i'
    ),
    exists (
        select from pg_index where indrelid = t.oid and indisprimary and indimmediate and indisvalid
    ),
    array(
        select relname::text from pg_index join pg_class on oid = indexrelid
        where indrelid = t.oid and indisunique and indimmediate and indisvalid
            and indpred is null and indexprs is null and not exists (
                select from pg_attribute
                where attrelid = t.oid and not attnotnull
                    and attnum = any (indkey[:indnkeyatts - 1])
            )
    ),
    's' = any (generated), 'v' = any (generated),
    ours.relation is not null, coalesce(is_listed, false), coalesce(is_filtered, false),
    others.relation is not null, coalesce(has_filter, false),
    coalesce(with_columns, case when 's' = any (generated) then without_generated end)
from tables t left join ours on ours.relation = t.oid left join others on others.relation = t.oid
"""


class TableTraits(NamedTuple):
    oid: int
    is_logged: bool
    identity_kind: Literal["default", "nothing", "full", "index"]
    identity_index: str | None
    has_key: bool  # a primary key that is not deferrable
    unique_indexes: list[str]  # those that could be its identity
    has_stored_columns: bool  # generated ones
    has_virtual_columns: bool
    is_published: bool  # in our publication, perhaps through its parent
    is_listed: bool  # there, under its own name
    is_filtered: bool  # there, by a list of columns or a condition
    is_published_elsewhere: bool  # its updates or deletes are
    is_filtered_elsewhere: bool  # by a condition, which may name only its identity's columns
    partial_publication: str | None  # another one, which leaves out some of its columns

    @property
    def identity(self) -> ReplicaIdentity:
        return ReplicaIdentity(self.identity_kind, self.identity_index)

    @property
    def obstacle_to_full(self) -> str | None:
        """With FULL, each publication of the table has to send every column."""
        if self.has_virtual_columns:
            return "it has a virtual generated column"
        if self.partial_publication:
            return f"the publication {self.partial_publication} leaves out some of its columns"
        return None

    def can_be_published_with(self, identity: ReplicaIdentity) -> bool:
        usable = {
            "default": self.has_key,
            "full": not self.has_virtual_columns,
            "index": identity.index_name in self.unique_indexes,
            "nothing": False,
        }
        return self.is_logged and usable[identity.kind]

    def way_back(self, earlier: ReplicaIdentity) -> ReplicaIdentity:
        """From FULL, which stays if another publication has come to rest on it."""
        if earlier.kind == "index" and earlier.index_name not in self.unique_indexes:
            earlier = DEFAULT
        is_needed = self.is_filtered_elsewhere or not self.can_be_published_with(earlier)
        return FULL if self.is_published_elsewhere and self.is_logged and is_needed else earlier


def read_traits(connection: SyncConnection) -> dict[int, TableTraits]:
    """By oid. For a connection of any role whose search path is pg_catalog; it locks no table."""
    return {row[0]: TableTraits._make(row) for row in connection.execute(_TRAITS)}
