"""What `init` is about to mean for replication and backups. It is said before anything changes."""

from statewatch.database.connections import SyncConnection
from statewatch.database.schema import SchemaState

_PUBLICATIONS = "select pubname from pg_publication where puballtables order by 1"
# Logins that can dump the database today through grants, which new tables will lack.
_DUMPERS = """
with tables as (
    select oid from pg_class where oid >= 16384 and relkind = 'r' and relpersistence <> 't'
)
select r.oid::regrole::text from pg_roles r
where rolcanlogin and rolname <> %(gated)s and exists (select from tables)
    and not pg_has_role(r.oid, %(keeper)s, 'usage')
    and not pg_has_role(r.oid, 'pg_read_all_data', 'usage')
    and not exists (select from tables t where not has_table_privilege(r.oid, t.oid, 'select'))
order by 1
"""


def cautions(connection: SyncConnection, state: SchemaState, role: str) -> list[str]:
    if not state.due:
        return []
    found = []
    publications = [name for (name,) in connection.execute(_PUBLICATIONS)]
    if publications:
        found.append(
            f"The publication {', '.join(publications)} is for all tables, so the ledger is "
            "published too, with the rows that it records. In Debezium, add statewatch to "
            "schema.exclude.list. A PostgreSQL subscriber stops until it has the same tables: "
            'see "Backups and replication" in docs/gate.md.'
        )
    if state.applied is None:
        found.append(
            "The triggers call a function in the schema statewatch. To restore a dump that leaves "
            'it out (pg_dump -n or -t), see "Backups and replication" in docs/gate.md.'
        )
    names = {"gated": role, "keeper": state.keeper}
    if dumpers := [name for (name,) in connection.execute(_DUMPERS, names)]:
        found.append(
            f"pg_dump as {', '.join(dumpers)} will be refused statewatch's new tables. For a "
            "role that takes backups, run: GRANT pg_read_all_data TO ROLE;"
        )
    return found
