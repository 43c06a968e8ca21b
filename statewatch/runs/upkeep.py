"""Ending what nobody else will: quiet runs, forgotten calls, and the runs of dead sidecars."""

import asyncio
import time
from contextlib import suppress

from statewatch.core.errors import Unavailable
from statewatch.runs.orphans import end_orphan
from statewatch.runs.service import Runs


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
        if not live.busy and time.monotonic() - live.last_active > limits.idle_seconds:
            runs.end(live, "abandoned" if live.run.origin == "api" else "idle")


async def end_orphans(runs: Runs) -> None:
    with suppress(Unavailable):
        if await runs.context.store.release_strays(runs.registry.knows):
            runs.registry.forget_ended()
        while orphan := await runs.context.store.claim_orphan():
            await end_orphan(runs.context, *orphan)
            del orphan  # before the next is loaded


async def drain(runs: Runs) -> None:
    """Let the calls in flight finish, then end every run; held ones roll back."""
    runs.draining = True
    deadline = time.monotonic() + runs.context.settings.limits.drain_seconds
    while runs.active_calls() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    for live in runs.registry.all():
        # Nobody finishes an implicit run, and a rollout must not hide its silent failure.
        quiet = live.run.origin == "implicit" and not live.unfinished
        runs.end(live, "idle" if quiet else "abandoned")
    endings = [live.conclusion for live in runs.registry.all() if live.conclusion]
    if endings:  # what an outage keeps from ending in time, the next sidecar ends from the ledger
        await asyncio.wait(endings, timeout=runs.context.settings.limits.judge_seconds + 5)
