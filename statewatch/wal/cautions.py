"""What REPLICA IDENTITY FULL is about to mean for the application. It is said before it is set."""

from collections.abc import Sequence

from statewatch.database.connections import SyncConnection
from statewatch.database.inventory import InventoryItem
from statewatch.wal.checks import listed
from statewatch.wal.identities import TableTraits


def cautions(
    connection: SyncConnection, tables: Sequence[tuple[InventoryItem, TableTraits]]
) -> list[str]:
    if not tables:
        return []
    found = [
        "With REPLICA IDENTITY FULL, each update and delete also writes the old row to the WAL. "
        "--keep-identity declines that for a table."
    ]
    if shared := [table.qualified for table, traits in tables if traits.is_published_elsewhere]:
        found.append(f"Another publication has {listed(shared)}, and will send the old rows too.")
    if connection.info.server_version >= 180000:
        found.append(
            "Before a migration adds a virtual generated column to a table, give that table to "
            "--keep-identity. PostgreSQL refuses the updates of a published table that has both."
        )
    elif generated := [table.qualified for table, traits in tables if traits.has_stored_columns]:
        found.append(
            "Run init --remove before an upgrade to PostgreSQL 18, and init after it. With this "
            f"publication, 18 would refuse updates of {listed(generated)}, for a generated column."
        )
    return found
