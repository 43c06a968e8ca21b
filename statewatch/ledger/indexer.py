"""A sidecar's part in the search index, so that a search finds little left to do."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from statewatch.core import jsontext
from statewatch.core.errors import StatewatchError
from statewatch.database.lines import brief_connection
from statewatch.ledger import foreign_keys
from statewatch.ledger.link import LedgerLink

_BATCH = 500  # entries
_SHARE = 0.08  # of the time, at most: the application comes first, and the index can catch up
_IDLE_SECONDS, _FOREIGN_KEY_SECONDS = 1, 60
_SHARES_A_DATABASE = """
    select count(*) > 0 from pg_trigger join pg_proc on pg_proc.oid = tgfoid
    where pronamespace = 'statewatch'::regnamespace and proname = 'capture'
"""


class Indexer:
    """A failure only leaves work for later, and the sealer reports an outage."""

    def __init__(self, link: LedgerLink, database: str | None, sealed: Callable[[], int]) -> None:
        self._link, self._database, self._sealed = link, database, sealed
        self._indexed: int | None = None  # what was sealed when nothing was left to index
        self._foreign_keys_at = 0.0

    async def keep_indexing(self) -> None:
        while True:
            pause: float = _IDLE_SECONDS
            with suppress(StatewatchError):
                if self._sealed() != self._indexed:
                    await self._copy_foreign_keys()
                    pause = await self._extend()
            await asyncio.sleep(pause)

    async def _extend(self) -> float:
        """Returns how long to rest."""
        sealed, began = self._sealed(), time.monotonic()
        left = await self._link.value("select statewatch.extend_index(%s, false)", [_BATCH])
        rest = (time.monotonic() - began) * (1 / _SHARE - 1)
        if not left:
            self._indexed = sealed
        return max(rest, _IDLE_SECONDS / 10 if left else _IDLE_SECONDS)

    async def _copy_foreign_keys(self) -> None:
        if self._database is None or time.monotonic() < self._foreign_keys_at:
            return
        self._foreign_keys_at = time.monotonic() + _FOREIGN_KEY_SECONDS
        if await self._link.value(_SHARES_A_DATABASE):
            rows = await self._link.rows(foreign_keys.IN_CATALOG)
        else:
            async with brief_connection(self._database, "the database") as connection:
                rows = await (await connection.execute(foreign_keys.IN_CATALOG)).fetchall()
        keys = [foreign_keys.ForeignKey(*row)._asdict() for row in rows]
        await self._link.rows(foreign_keys.RECORD, [jsontext.dumps(keys).decode()])
