"""What every session of the gate shares."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any

import structlog

from statewatch.core import sqlstates
from statewatch.core.errors import Unavailable
from statewatch.database.application import ApplicationDatabase
from statewatch.gate.backend import Backend
from statewatch.gate.effects import Routines
from statewatch.gate.failures import CommitFailures
from statewatch.gate.judged import CommitSteps, GatedTransaction
from statewatch.gate.upstream import LoginFailed, Upstream
from statewatch.gate.watchman import Watchman
from statewatch.runs.service import Runs


class Services:
    def __init__(self, runs: Runs, database: ApplicationDatabase, secret: bytes) -> None:
        self.runs = runs
        self.settings = runs.context.settings
        self.database = database
        # The digest of the policies whose last queries found rows, so that guessing did not pay.
        self.disappointing_policies: str | None = None
        self.routines = Routines(database)
        self._errands: set[asyncio.Task[None]] = set()
        self.watchman = Watchman(database.own.url, self.settings.limits.lease_seconds)
        self.failures = CommitFailures()
        self._secret = secret
        self._may_advise_tags = self.settings.attribution != "tagged"
        self._upstream: Upstream | None = None

    async def upstream(self) -> Upstream:
        """The server that the sidecar's own connection reaches, which follows a failover."""
        try:
            options = await self.database.own.options()
        except Unavailable as error:
            raise LoginFailed(str(error), sqlstates.CANNOT_CONNECT_NOW) from None
        if self._upstream is None or self._upstream.options != options:
            self._upstream = Upstream(options, is_pooled=self.database.own.is_pooled)
        return self._upstream

    async def connect(self, parameters: Mapping[bytes, bytes]) -> tuple[Backend, bytes]:
        """A backend that is under the watchman's eye, and its greeting. Raises LoginFailed."""
        backend, greeting = await (await self.upstream()).connect(parameters)
        try:
            if backend.parameters.get("in_hot_standby") == "on":
                raise Unavailable("The database is a standby.")
            await self.watchman.admit(backend)
        except BaseException as error:
            backend.close()
            if isinstance(error, Unavailable):
                raise LoginFailed(str(error), sqlstates.CANNOT_CONNECT_NOW) from None
            raise
        return backend, greeting

    def saw_tagged_run(self) -> None:
        if self._may_advise_tags:
            self._may_advise_tags = False
            structlog.get_logger().warning(
                "a client names its runs, yet calls take turns",
                advice="if every tool server does, set `attribution: tagged`",
            )

    def soon(self, errand: Coroutine[Any, Any, None]) -> None:
        """For what no client waits for."""
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    def transaction(self, backend: Backend, ending: CommitSteps) -> GatedTransaction:
        return GatedTransaction(backend, self.database, self._secret, self.settings.limits, ending)
