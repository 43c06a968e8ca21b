"""The views of the tables that the judge is given."""

from collections.abc import Sequence

from statewatch.core.records import Row
from statewatch.policy.reader import Query, Reader
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import Database


class RunReader:
    """Outside any commit: the tables with the run's changes in them.

    It waits for a held run's transaction only when it is asked something.
    """

    def __init__(self, database: Database, live: LiveRun) -> None:
        self._database, self._hold = database, live.hold

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        if self._hold is None:
            return await self._database.reader.read(queries)
        async with self._hold.reading() as reader:
            return await reader.read(queries)

    async def lock(self, keys: Sequence[str]) -> None:
        """Nothing commits from here."""


class WithoutLocks:
    """For a run that is only observed, which must make nobody wait."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        return await self._reader.read(queries)

    async def lock(self, keys: Sequence[str]) -> None:
        """Takes none."""
