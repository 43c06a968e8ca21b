"""Reading a run back into a sidecar, a part at a time and within its limit of memory."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakKeyDictionary

import structlog

from statewatch.core.errors import Unavailable
from statewatch.core.model import Run, Unjudged
from statewatch.ledger import decoding
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.reading import UNREADABLE, bare_opening

log = structlog.get_logger()

_PAGE_BYTES = 4 << 20
_LARGE_BYTES = 16 << 20  # a smaller run may stay for long, among the recent ones
_GROWTH = 4  # about how much larger narrow rows are in memory than in the ledger
_WAIT_SECONDS = 20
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
        # A large run takes seconds to put together. One thread, since each keeps its own heap.
        self._thread = ThreadPoolExecutor(max_workers=1)
        # Runs of more than a page are loaded in turn, and only while there is room for them
        # beside those that are still in use, which are here with their bytes.
        self._turn = asyncio.Lock()
        self._in_use: WeakKeyDictionary[Run, int] = WeakKeyDictionary()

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
            return run, await self._policy_texts(run, policy_set)
        except UNREADABLE:
            return await self._given_up(run_id, _UNREADABLE_RUN)

    async def with_policies(self, run_id: str) -> tuple[Run, Sequence[str]]:
        with suppress(*UNREADABLE):
            run, policy_set = await self._assembled(await self._link.rows(_SIZES, [run_id]))
            if run:
                return run, await self._policy_texts(run, policy_set)
        raise Unavailable(f"The entries of run {run_id} cannot be read; run `audit verify`.")

    async def _policy_texts(self, run: Run, policy_set: str | None) -> list[str]:
        loaded = await self._link.rows(decoding.POLICY_ENTRY, [policy_set])
        return list(decoding.policy_texts(loaded[0][0], run).values()) if loaded else []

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
        stored = sum(size for _, size in sizes)
        if stored <= _PAGE_BYTES:
            return await self._read(pages)
        async with self._turn:
            await self._wait_for_room(stored * _GROWTH)
            return await self._read(pages)

    async def _wait_for_room(self, size: int) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while self._in_use and sum(self._in_use.values()) + size > self._most_bytes:
            if time.monotonic() > deadline:
                raise Unavailable("Other large runs are being read (limits.run_bytes). Try again.")
            await asyncio.sleep(0.05)

    async def _read(self, pages: Sequence[list[int]]) -> tuple[Run | None, str | None]:
        assembly, loop = decoding.Assembly(self._most_bytes), asyncio.get_running_loop()
        for page in pages:
            bodies = [body for (body,) in await self._link.rows(_BODIES, [page])]
            await loop.run_in_executor(self._thread, assembly.add, bodies)
        run = await loop.run_in_executor(self._thread, assembly.run)
        if run and assembly.bytes > _LARGE_BYTES:
            self._in_use[run] = assembly.bytes
        return run, assembly.policy_set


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
