"""The publication, and what `init` remembers in its comment.

The application's database gets no schema of ours, so the comment is the one place for that.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from statewatch.database.connections import SyncConnection
from statewatch.database.inventory import InventoryItem
from statewatch.database.selection import TableChoice, TableGlob
from statewatch.database.stages import statement

PUBLICATION = "statewatch"

_PUBLICATION = f"""
select oid::bigint, pubowner::regrole::text, pg_has_role(pubowner, 'usage'),
    pubinsert and pubupdate and pubdelete and pubtruncate and not pubviaroot,
    coalesce(to_jsonb(p) ->> 'pubgencols' = 'n', false), obj_description(oid, 'pg_publication')
from pg_publication p where pubname = '{PUBLICATION}'
"""
_SAVE = f"""\
do $$ begin
    execute (
        select format('comment on publication %I is %L', pubname,
            current_setting('statewatch.setup')::jsonb
                || jsonb_build_object('publication_oid', oid::bigint))
        from pg_publication where pubname = '{PUBLICATION}'
    );
end $$;"""


class ReplicaIdentity(NamedTuple):
    kind: Literal["default", "nothing", "full", "index"]
    index_name: str | None = None


class Alteration(BaseModel):
    """What `init` did to one table or view, and has to undo."""

    name: str  # as SQL spells it
    earlier_identity: ReplicaIdentity | None = None
    granted: bool = False


class Setup(BaseModel):
    role: str
    created_role: bool = False
    granted_replication: bool = False
    granted_connect: bool = False
    granted_schemas: list[str] = []
    schemas: list[str] = []
    globs: list[TableGlob] = []
    altered: dict[int, Alteration] = {}  # by oid
    publication_oid: int = 0  # if that has changed, a dump was restored, with new oids throughout

    @property
    def choice(self) -> TableChoice:
        return TableChoice().adding(self.schemas, self.globs)

    def saving(self) -> str:
        text = self.model_dump_json(exclude_defaults=True)
        return statement("set local statewatch.setup = {};\n", text) + _SAVE


class Publication(NamedTuple):
    oid: int
    owner: str  # as SQL spells it
    is_mine: bool
    sends_everything: bool  # each kind of change, and a partition's under its own name
    omits_generated: bool  # though this version of PostgreSQL could send such columns
    setup: Setup | None  # None if `init` did not make it


def read_publication(connection: SyncConnection) -> Publication | None:
    row = connection.execute(_PUBLICATION).fetchone()
    if row is None:
        return None
    try:
        setup = Setup.model_validate_json(row[-1] or "")
    except ValidationError:
        setup = None
    return Publication._make([*row[:-1], setup])


def is_watched(item: InventoryItem, choice: TableChoice) -> bool:
    """A partition goes by its root, whatever schema it is in itself."""
    return (
        item.root_schema in choice.schemas
        and not item.of_extension
        and not choice.leaves_out(*item.root)
    )


def alterations(
    publication: Publication | None, inventory: Sequence[InventoryItem]
) -> dict[int, Alteration]:
    """Of the relations that still exist, by their present oids."""
    if publication is None or publication.setup is None:
        return {}
    altered = publication.setup.altered
    if publication.setup.publication_oid == publication.oid:
        return {item.oid: altered[item.oid] for item in inventory if item.oid in altered}
    by_name = {alteration.name: alteration for alteration in altered.values()}
    return {item.oid: by_name[item.qualified] for item in inventory if item.qualified in by_name}
