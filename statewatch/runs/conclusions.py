"""Taking a run from its ending to its verdict, and out of the registry."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from statewatch.core.errors import Unavailable
from statewatch.core.model import Ending, Run
from statewatch.runs import endings
from statewatch.runs.calls import Calls
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun, Phase
from statewatch.runs.registry import Registry


class Conclusions:
    def __init__(self, context: Context, registry: Registry, calls: Calls) -> None:
        self._context, self._registry, self._calls = context, registry, calls

    def end(self, live: LiveRun, ending: Ending) -> None:
        """Stop new calls and commits at once; the judging follows. The first ending wins."""
        self._begin_ending(live, ending, self._conclude)

    def forget_all(self) -> None:
        """After the lease was lost: whoever claims these runs will end them from the ledger."""
        for live in self._registry.all():
            self._begin_ending(live, "abandoned", self._give_up)

    def call_done(self, live: LiveRun) -> None:
        """A lone call's run ends with it, and leaves no trace if there is nothing to tell."""
        if live.run.origin != "call" or not live.is_open:
            return
        if self._context.feed:
            self._begin_ending(live, "completed", self._conclude_when_caught_up)
        elif _has_something_to_tell(live):
            self.end(live, "completed")
        else:
            self._registry.remove(live)
            self._context.dropped(live.run)

    def settle(self, live: LiveRun, ending: Ending) -> None:
        """End it once its background jobs have had their time."""
        if not (live.run.settle_seconds and self._context.has_background_work):
            self.end(live, ending)
            return
        live.phase, live.run.ending = Phase.SETTLING, ending
        asyncio.get_running_loop().call_later(live.run.settle_seconds, self.end, live, ending)

    def _begin_ending(
        self, live: LiveRun, ending: Ending, work: Callable[[LiveRun], Coroutine[Any, Any, Run]]
    ) -> None:
        if live.takes_writes:
            live.phase, live.run.ending = Phase.ENDING, live.run.ending or ending
            live.conclusion = asyncio.create_task(work(live))
            live.settled.set()

    async def _conclude(self, live: LiveRun) -> Run:
        run = live.run
        try:
            await live.decided()
            self._calls.cut_short(live)
            if run.origin == "call":
                for call in run.calls:
                    self._context.store.note_call(run, call)
            await endings.end(self._context, live)
            with suppress(Unavailable):  # the ending stays queued, and is written later
                await self._context.store.flush()
        finally:
            self._registry.remove(live)
        self._registry.remember(run)
        return run

    async def _conclude_when_caught_up(self, live: LiveRun) -> Run:
        """Of a lone call, whose commits have yet to arrive."""
        if self._context.feed:
            await self._context.feed.catch_up(live)
        if _has_something_to_tell(live):
            return await self._conclude(live)
        self._registry.remove(live)
        self._context.dropped(live.run)
        return live.run

    async def _give_up(self, live: LiveRun) -> Run:
        live.run.verdict = "error"
        try:
            self._calls.cut_short(live)
            if live.hold:
                await live.hold.close()
        finally:
            self._registry.remove(live)
        self._context.dropped(live.run)
        return live.run


def _has_something_to_tell(live: LiveRun) -> bool:
    return bool(live.run.decisions or live.run.warnings or live.errors or live.busy)
