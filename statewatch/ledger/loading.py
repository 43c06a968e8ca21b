"""Reading a run back into a sidecar, a part at a time and within its limit of memory."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import structlog

from statewatch.core.model import Run, Unjudged
from statewatch.ledger import decoding
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.reading import UNREADABLE, bare_opening

log = structlog.get_logger()

_PAGE_BYTES = 4 << 20
_UNREADABLE_RUN = Unjudged("its sidecar died, and its entries cannot be read; run `audit verify`")
_DEADLY = Unjudged("its sidecar died, and so did the next one while it was taking the run over")
_OF_RUN = "from statewatch.entries where run = %s and kind <> 'approval'"
# The length of a stored text is known without reading it.
_SIZES = f"select seq, octet_length(body) {_OF_RUN} order by seq"
_BODIES = "select body from statewatch.entries where seq = any (%s) order by seq"
_BEGINNING = f"""
    select run, agent, workflow, at, case when octet_length(body) < {_PAGE_BYTES} then body end
    {_OF_RUN} order by seq limit 1
"""


class Loader:
    def __init__(self, link: LedgerLink, most_bytes: int) -> None:
        self._link, self._most_bytes = link, most_bytes
        self._turn = asyncio.Lock()  # for runs of more than a page

    async def run(self, run_id: str) -> Run | None:
        return (await self._assembled(await self._link.rows(_SIZES, [run_id])))[0]

    async def orphan(self, run_id: str, *, deadly: bool) -> tuple[Run, Sequence[str]] | None:
        """With the texts of its policies. One that cannot be judged has `errors` that say why."""
        if deadly:
            return await self._given_up(run_id, _DEADLY)
        sizes = await self._link.rows(_SIZES, [run_id])
        # Entries hold both images of a value that memory holds once.
        if sum(size for _, size in sizes) > 2 * self._most_bytes:
            return await self._given_up(run_id, decoding.TOO_LARGE)
        try:
            run, policy_set = await self._assembled(sizes)
            if run is None:
                return await self._given_up(run_id, _UNREADABLE_RUN)
            if run.ending is not None:
                return None
            loaded = await self._link.rows(decoding.POLICY_ENTRY, [policy_set])
            return run, list(decoding.policy_texts(loaded[0][0], run).values()) if loaded else []
        except UNREADABLE:
            return await self._given_up(run_id, _UNREADABLE_RUN)

    async def _given_up(self, run_id: str, why: Unjudged) -> tuple[Run, Sequence[str]] | None:
        log.error("an orphaned run cannot be taken over", run=run_id, reason=why.message)
        for *head, body in await self._link.rows(_BEGINNING, [run_id]):
            run = None
            with suppress(*UNREADABLE):
                run = decoding.assemble([body] if body else [])
            run = run or decoding.assemble([bare_opening(*head)])
            assert run, "an opening alone is a run"
            run.errors = [why]
            return run, []
        return None

    async def _assembled(self, sizes: Sequence[tuple[int, int]]) -> tuple[Run | None, str | None]:
        pages = _pages(sizes)
        if len(pages) <= 1:
            return await self._read(pages)
        async with self._turn:
            return await self._read(pages)

    async def _read(self, pages: Sequence[list[int]]) -> tuple[Run | None, str | None]:
        assembly = decoding.Assembly(self._most_bytes)
        for page in pages:
            bodies = [body for (body,) in await self._link.rows(_BODIES, [page])]
            # In a thread: a run at the limit of records takes seconds to put together.
            await asyncio.to_thread(assembly.add, bodies)
        return await asyncio.to_thread(assembly.run), assembly.policy_set


def _pages(sizes: Sequence[tuple[int, int]]) -> list[list[int]]:
    pages: list[list[int]] = []
    room = 0
    for seq, size in sizes:
        if size > room:
            pages.append([])
            room = _PAGE_BYTES
        pages[-1].append(seq)
        room -= size
    return pages
