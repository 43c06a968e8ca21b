"""`statewatch init --capture wal`: a publication, replica identities and a role that only reads.

As for the gate, a plan starts from what the database holds, and can be stopped after any stage.
"""

from collections.abc import Sequence

from statewatch.core.errors import BadInput
from statewatch.database import install as shared
from statewatch.database.connections import SyncConnection
from statewatch.database.install import Installation, Plan
from statewatch.database.inventory import read_inventory
from statewatch.database.logins import missing_role, role_exists, takes_no_hashes
from statewatch.database.selection import TableChoice
from statewatch.database.stages import Name, NewRole, Stage, reading, statement
from statewatch.wal import role as watcher
from statewatch.wal.cautions import cautions
from statewatch.wal.publication import (
    PUBLICATION,
    Setup,
    alterations,
    read_publication,
)
from statewatch.wal.table_work import TableWork

_EVERYTHING = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"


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
        self._notes: list[str] = []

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
        work = TableWork(connection, self._role, self._inventory, self._altered, choice)
        setup = self._earlier.model_copy(
            update={
                "created_role": self._earlier.created_role or bool(new_roles),
                "schemas": list(choice.schemas),
                "globs": sorted(choice.globs),
                "altered": self._altered | work.to_undo,
            }
        )
        opening = self._opening(setup, new_roles)
        setup.altered = work.to_undo
        closing = [*work.awaiting_put_back(), setup.saving()] if self._publication else []
        if self._publication and not self._publication.sends_everything:
            closing.append(f"alter publication {PUBLICATION} set ({_EVERYTHING});")
        last = [Stage("the publication", closing)] if closing else []
        if not watcher.may_replicate(connection, self._role):
            setup.granted_replication = True
            grant = [watcher.replication_grant(connection, self._role), setup.saving()]
            last.append(Stage("the right to replicate", grant, may_need_dba=True))
        return Plan(
            opening=[opening, *work.before],
            tables=work.stages,
            closing=[*work.after, *last],
            choice=choice,
            notes=[*self._notes, *work.notes, *cautions(connection, work.becoming_full)],
            plain_passwords=takes_no_hashes(connection),
            refusal=self._refusal(work),
        )

    def removing(self) -> Plan:
        if not self._publication:
            return Plan()
        connection, setup = self._connection, self._earlier
        work = TableWork(connection, self._role, self._inventory, self._altered, TableChoice())
        statements = work.awaiting_put_back()
        statements += watcher.dismissing(connection, setup) if self._role_exists else []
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
        notes = [*work.notes, *self._notes]
        return Plan(work.before, work.stages, closing, notes=notes, refusal=self._refusal(work))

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

    def _refusal(self, work: TableWork) -> str | None:
        if self._publication and not self._publication.is_mine:
            owner = self._publication.owner
            return f"the publication {PUBLICATION} belongs to {owner}. Run this as that role."
        return shared.of_another_owner(work.touched)
