"""What sidecars that read the WAL tell each other of the changes that their runs' scopes pick."""

from collections.abc import Collection
from typing import NamedTuple

from statewatch.ledger.link import LedgerLink

ANY_CHANGE = 0

_GIVEN = "unnest(%s::bigint[], %s::text[], %s::integer[]) as given (position, relation, number)"
_ENTER = f"""
    with tidied as (
        delete from statewatch.inferences where ctid = any (array(
            select ctid from statewatch.inferences where entered_at < now() - interval '1 hour'
            limit 10000 for update skip locked
        ))
    )
    insert into statewatch.inferences select given.*, %s from {_GIVEN} on conflict do nothing
"""
_MADE_ELSEWHERE = f"""
    select given.* from {_GIVEN} where exists (
        select from statewatch.inferences as made
        where (made.position, made.relation) = (given.position, given.relation)
            and made.number in (given.number, {ANY_CHANGE}) and slot <> %s
    )
"""


class Inference(NamedTuple):
    """Names a change in the same way on every sidecar."""

    position: int  # of its commit
    table: str
    number: int  # among the commit's changes to the table, from 1


class Inferences:
    """A sidecar goes by the name of its slot. The methods raise Unavailable."""

    def __init__(self, link: LedgerLink) -> None:
        self._link = link

    async def enter(self, slot: str, inferences: Collection[Inference]) -> None:
        await self._link.rows(_ENTER, [slot, *_arrays(inferences)])

    async def made_elsewhere(self, slot: str, inferences: Collection[Inference]) -> set[Inference]:
        found = await self._link.rows(_MADE_ELSEWHERE, [*_arrays(inferences), slot])
        return set(map(Inference._make, found))


def _arrays(inferences: Collection[Inference]) -> list[list[object]]:
    return [list(column) for column in zip(*inferences, strict=True)]
