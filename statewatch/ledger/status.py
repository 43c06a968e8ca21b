"""Where the chain stands."""

from datetime import datetime
from typing import NamedTuple

from statewatch.core.errors import Unavailable
from statewatch.database.connections import SyncConnection


class ChainStatus(NamedTuple):
    seq: int  # of the last entry
    hash: bytes
    at: datetime | None
    pruned_seq: int
    unsealed: int  # transactions whose entries are still in the inbox
    signed_seq: int | None  # the entry that the latest signed checkpoint names
    signed_at: datetime | None
    sidecars: int  # with a live lease


def chain_status(connection: SyncConnection) -> ChainStatus:
    query = """
        select chain.seq, chain.hash, (select at from statewatch.entries where seq = chain.seq),
            pruned_seq, (select count(*) from statewatch.inbox),
            substring(signed.body from '"seq": ?([0-9]{1,18})')::bigint, signed.at,
            (select count(*) from statewatch.sidecars where not revoked and expires_at > now())
        from statewatch.chain left join (
            select at, body from statewatch.entries where run is null and kind = 'checkpoint'
            order by seq desc limit 1
        ) as signed on true
    """
    row = connection.execute(query).fetchone()
    if row is None:
        raise Unavailable("The ledger's table statewatch.chain has been emptied.")
    return ChainStatus(*row)
