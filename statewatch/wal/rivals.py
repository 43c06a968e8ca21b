"""Finding out whether another sidecar's run could claim a change too.

Each sidecar enters in the ledger what its scopes pick, and only then confirms that position to
PostgreSQL. So once every other sidecar's slot is past a commit, the ledger has all claims on it.
"""

import asyncio
import time
from collections.abc import Collection

import structlog

from statewatch.core.errors import Unavailable
from statewatch.ledger.inferences import ANY_CHANGE, Inference, Inferences
from statewatch.wal.database import WatchedDatabase
from statewatch.wal.stream import SLOT_PREFIX, Stream

log = structlog.get_logger()

_POLL_SECONDS = 0.02
_BRIEF_SECONDS = 0.25
_IS_ANY_BEHIND = f"""
select exists (
    select from pg_replication_slots
    where database = current_database() and temporary and starts_with(slot_name, '{SLOT_PREFIX}')
        and slot_name <> %s and confirmed_flush_lsn - '0/0' <= %s
)
"""


class Rivals:
    """The other sidecars, as one stream's reader deals with them."""

    def __init__(
        self, stream: Stream, database: WatchedDatabase, ledger: Inferences, patience: float
    ) -> None:
        self._stream, self._database, self._ledger = stream, database, ledger
        self._patience = patience
        self._waited_in_vain = False  # the last time; one that is stuck must not hold this one up

    async def contest(self, inferences: Collection[Inference], passed: int) -> set[Inference]:
        """Those that another has made too. With them, all before `passed` are known.

        Raises Unavailable, in words that quote nothing.
        """
        slot = self._stream.slot
        single = [each for each in inferences if each.number != ANY_CHANGE]
        try:
            await self._ledger.enter(slot, inferences)
            self._stream.confirm(passed)  # before the wait, or two would wait for each other
            if not single:
                return set()
            if await self._have_passed(max(each.position for each in single)):
                return await self._ledger.made_elsewhere(slot, single)
        except Unavailable as error:
            log.warning("inferred changes cannot be compared with others'", reason=str(error))
            raise Unavailable("the ledger or the database did not answer") from None
        raise Unavailable("that sidecar is too far behind in the WAL")

    async def _have_passed(self, position: int) -> bool:
        deadline = time.monotonic() + (_BRIEF_SECONDS if self._waited_in_vain else self._patience)
        self._waited_in_vain = True
        while await self._database.ask(_IS_ANY_BEHIND, self._stream.slot, position) == [(True,)]:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        self._waited_in_vain = False
        return True
