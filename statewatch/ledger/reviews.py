"""Reviews in the ledger. A run may have several, of which the latest stands."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from statewatch.core import jsontext
from statewatch.core.model import Review
from statewatch.database.connections import SyncConnection
from statewatch.ledger.decoding import decode_review
from statewatch.ledger.format import INTACT, ascii_json, label
from statewatch.ledger.lease import Lease
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.reading import UNREADABLE

_RECORD = "select statewatch.record_review(%s, %s, %s)"
# Named as `Table.name` names them. Any login may read the catalog.
_WATCHED_TABLES = """
    select distinct case when nspname = 'public' then '' else nspname || '.' end || relname
    from pg_trigger
        join pg_proc on pg_proc.oid = tgfoid
        join pg_class on pg_class.oid = tgrelid
        join pg_namespace on pg_namespace.oid = relnamespace
    where pronamespace = 'statewatch'::regnamespace and nspname <> 'statewatch'
        and not relispartition
"""
_LATEST = f"""
    select body from statewatch.entries where {INTACT} and seq = (
        select max(seq) filter (where kind = 'review') from statewatch.entries where run = %s
    )
"""
_START_FOLLOWING = """
    insert into statewatch.review_cursors select %s, seq from statewatch.chain
    on conflict do nothing
"""


def watched_tables(connection: SyncConnection) -> set[str]:
    return {name for (name,) in connection.execute(_WATCHED_TABLES)}


def record(connection: SyncConnection, run_id: str, review: Review) -> None:
    connection.execute(_RECORD, [label(run_id), review.verdict, _data(review)])


def latest(connection: SyncConnection, run_id: str) -> Review | None:
    """None also if its entry is damaged."""
    return _decoded(connection.execute(_LATEST, [label(run_id)]).fetchall())


def _data(review: Review) -> str:
    return ascii_json(jsontext.dumps({"review": asdict(review)})).decode()


def _decoded(rows: list[Any]) -> Review | None:
    with suppress(*UNREADABLE):
        return decode_review(jsontext.loads(rows[0][0])["data"]["review"]) if rows else None
    return None


class ReviewClaim(NamedTuple):
    run_id: str
    seq: int  # of the entry that called for the review
    sidecar: str  # the lease under which it was made


class ReviewQueue:
    """One agent's runs that wait for a review, shared by its sidecars. All raise Unavailable."""

    def __init__(self, link: LedgerLink, lease: Lease, agent: str) -> None:
        self._link, self._lease, self._agent = link, lease, label(agent)

    async def start_following(self) -> None:
        """The first time, at the chain's end: older runs are for the batch route."""
        await self._link.rows(_START_FOLLOWING, [self._agent])

    async def follow(self, sample: float, span_wait_seconds: float) -> None:
        query = "select statewatch.queue_reviews(%s, %s, %s)"
        await self._link.rows(query, [self._agent, sample, span_wait_seconds])

    async def claim(self, busy: list[str], most: int) -> list[ReviewClaim]:
        query = "select run, seq, sidecar from statewatch.claim_reviews(%s, %s, %s::text[], %s)"
        rows = await self._link.rows(query, [self._agent, self._lease.id, busy, most])
        return [ReviewClaim(*row) for row in rows]

    async def finish(self, claim: ReviewClaim, review: Review | None) -> bool:
        """False if the claim has passed to another sidecar, so that nothing was recorded."""
        outcome = (review.verdict, _data(review)) if review else (None, None)
        query = "select statewatch.finish_review(%s, %s, %s, %s, %s)"
        return bool(await self._link.value(query, [*claim, *outcome]))

    async def record(self, run_id: str, review: Review) -> None:
        await self._link.rows(_RECORD, [label(run_id), review.verdict, _data(review)], once=True)
        await self._link.rows("select statewatch.seal()")

    async def latest(self, run_id: str) -> Review | None:
        return _decoded(await self._link.rows(_LATEST, [label(run_id)]))
