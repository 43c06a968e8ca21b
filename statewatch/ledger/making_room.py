"""After a prune of a ledger that was too full to take the record of it."""

from contextlib import suppress

import psycopg

from statewatch.ledger.reading import SyncConnection
from statewatch.ledger.verifying import prune_waits


def seal_prunes(connection: SyncConnection) -> bool:
    """Whether no record waits any more. If one does, a sidecar seals it once there is room."""
    if prune_waits(connection):
        with suppress(psycopg.errors.DiskFull):
            connection.execute("vacuum statewatch.entries")  # which skips it, but for its owner
        connection.execute("select statewatch.seal_prunes()")
    return not prune_waits(connection)
