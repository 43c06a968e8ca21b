"""Ending what nobody else will: quiet runs, forgotten calls, and the runs of dead sidecars."""

import asyncio
import time
from contextlib import suppress

from statewatch.core.errors import Unavailable
from statewatch.core.model import Unjudged
from statewatch.runs import guests
from statewatch.runs.live import LiveRun, Phase
from statewatch.runs.orphans import end_orphan
from statewatch.runs.service import Runs

_CUT_SHORT = Unjudged("its sidecar stopped before its `settle_seconds` had passed")


async def end_quiet_runs(runs: Runs) -> None:
    limits = runs.context.settings.limits
    # The MCP relay times its own calls; this is for those that a caller of the API never finishes.
    longest = limits.call_seconds + 1
    for live in runs.registry.all():
        for call, admitted in list(live.unfinished.items()):
            if time.monotonic() - admitted > longest:
                error = f"not finished within {limits.call_seconds:g} s (limits.call_seconds)"
                runs.calls.finish(
                    call, is_error=True, error=error, outcome="transient", unanswered=True
                )
    quiet = [live for live in runs.registry.all() if _is_quiet(live, limits.idle_seconds)]
    # They may have been writing through other gates.
    await asyncio.gather(*(guests.catch_up(runs.context, live) for live in quiet))
    for live in quiet:
        if _is_quiet(live, limits.idle_seconds):
            runs.conclusions.end(live, "abandoned" if live.run.origin == "api" else "idle")


async def end_orphans(runs: Runs) -> None:
    with suppress(Unavailable):
        if await runs.context.store.release_strays(runs.registry.knows):
            runs.registry.forget_ended()
        while orphan := await runs.context.store.claim_orphan():
            await end_orphan(runs.context, *orphan)
            del orphan  # before the next is loaded


async def drain(runs: Runs) -> None:
    """Let calls finish and runs settle, then end every run; held ones that are open roll back."""
    runs.draining = True
    deadline = time.monotonic() + runs.context.settings.limits.drain_seconds
    while time.monotonic() < deadline:
        if not (runs.active_calls() or any(map(_is_settling, runs.registry.all()))):
            break
        await asyncio.sleep(0.02)
    for live in runs.registry.all():
        if _is_settling(live):
            live.errors.append(_CUT_SHORT)
        # Nobody finishes an implicit run, and a rollout must not hide its silent failure.
        quiet = live.run.origin == "implicit" and not live.unfinished
        runs.conclusions.end(live, "idle" if quiet else "abandoned")
    endings = [live.conclusion for live in runs.registry.all() if live.conclusion]
    if endings:  # what an outage keeps from ending in time, the next sidecar ends from the ledger
        await asyncio.wait(endings, timeout=runs.context.settings.limits.judge_seconds + 5)


def _is_quiet(live: LiveRun, idle_seconds: float) -> bool:
    is_idle = time.monotonic() - live.last_active > idle_seconds
    return is_idle and live.is_open and not live.busy and not _is_settling(live)


def _is_settling(live: LiveRun) -> bool:
    """Whether its background jobs still have time to land."""
    if live.is_open:
        return time.monotonic() - live.last_active < live.run.settle_seconds
    return live.phase is Phase.SETTLING
