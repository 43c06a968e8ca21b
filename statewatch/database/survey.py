"""A thorough look at what a gated role can and cannot do, for `init` and `doctor`."""

from collections.abc import Sequence
from typing import NamedTuple

from statewatch.database.connections import SyncConnection
from statewatch.database.coverage import EXCLUDED, coverage_problems
from statewatch.database.grants import grant_problems, trigger_problems
from statewatch.database.inventory import read_inventory
from statewatch.database.powers import SetupProblem, explain_powers, powers_query
from statewatch.database.stages import reading


class Survey(NamedTuple):
    watched: int  # tables, without their partitions
    excluded: int
    powers: Sequence[SetupProblem]
    lacking_rights: Sequence[SetupProblem]
    lacking_capture: Sequence[str]


def survey(connection: SyncConnection, role: str, schemas: Sequence[str]) -> Survey:
    """The connection may be any role's. statewatch has to be installed and up to date."""
    with reading(connection):
        inventory = read_inventory(connection, role)
        excluded = {oid for (oid,) in connection.execute(EXCLUDED, {"role": role})}
        rows = connection.execute(*powers_query(role, schemas, list(excluded))).fetchall()
        powers = explain_powers(rows, role)
        return Survey(
            watched=sum(item.has_own_trigger for item in inventory),
            excluded=sum(item.oid in excluded and not item.ancestors for item in inventory),
            powers=powers,
            lacking_rights=[
                *grant_problems(connection, role, schemas),
                *trigger_problems(connection, inventory, role, schemas),
            ],
            lacking_capture=coverage_problems(connection, inventory, role, schemas),
        )
