"""Which run, and which of its calls, a write belongs to."""

import os
from dataclasses import dataclass

from statewatch.core.model import Call
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.refusals import Refusal
from statewatch.runs.registry import Registry
from statewatch.runs.turns import Turns


@dataclass(slots=True)
class Claim:
    """All that is known of where a write comes from. The surest clue that it has counts."""

    # The run that it has been placed in. A transaction stays there once it has written.
    live: LiveRun | None = None
    # The run that it names: in its connection's options or, if tags count, in a tag.
    run_id: str | None = None
    # The workflow of the run that `run_id` opens, if nobody has opened it.
    workflow: str | None = None
    # The trace that its SQL is tagged with.
    trace_id: str | None = None
    # When it was made, by `time.monotonic`, if it is seen only later.
    at: float | None = None
    # The call that made it, if that is known for certain.
    call: Call | None = None


class Attribution:
    """Told when each call's SQL begins and ends, it places a write made then."""

    def __init__(self, context: Context, registry: Registry) -> None:
        self._context, self._registry = context, registry
        # Under serial attribution tags name no run, since the model may be writing the SQL.
        self.tags_count = context.settings.attribution == "tagged"
        self._turns = Turns()
        self._by_trace: dict[str, LiveRun] = {}

    def place(self, claim: Claim) -> LiveRun | None:
        """The open run that a write belongs to, or an ending one that must refuse it."""
        if claim.live:
            return claim.live
        return self.place_anew(claim)

    def place_anew(self, claim: Claim) -> LiveRun | None:
        """As `place`, whatever it was placed in before."""
        if claim.run_id:
            live = self._registry.get(claim.run_id)
        elif self.tags_count:
            live = self._by_trace.get(claim.trace_id or "")
        elif claim.at is None:
            live = self._turns.current
        else:
            live = self._registry.get(self._turns.run_id_at(claim.at) or "")
        if live and not live.is_open and not self._context.bars_late_work(live.run):
            return None  # a late write is nobody's
        return live

    def calls_of(self, live: LiveRun, claim: Claim) -> list[Call]:
        """The run's calls that a write may belong to, the latest last."""
        if claim.call:
            return [claim.call]
        tagged = [call for call in live.in_flight if call.trace_id == claim.trace_id]
        if claim.trace_id and tagged:
            return tagged
        return list(live.in_flight or live.unfinished)

    async def admit(self, live: LiveRun, call: Call) -> Refusal | None:
        """From here until its release, the call's SQL is known to be the run's."""
        if self._context.new_hold and not self.tags_count:  # without a gate, no SQL needs a turn
            seconds = self._context.settings.limits.turn_seconds
            if not await self._turns.take(live, call, seconds):
                waited = f"more than {seconds:g} s (limits.turn_seconds)"
                return Refusal(f"Other runs kept it waiting for {waited}.", "transient")
        else:
            self._by_trace[self._own_trace(live, call)] = live
        live.in_flight.append(call)
        return None

    def release(self, live: LiveRun, call: Call) -> None:
        self._turns.release(call)
        if call not in live.in_flight:
            return
        live.in_flight.remove(call)
        shared = any(other.trace_id == call.trace_id for other in live.in_flight)
        if call.trace_id and self._by_trace.get(call.trace_id) is live and not shared:
            del self._by_trace[call.trace_id]

    def _own_trace(self, live: LiveRun, call: Call) -> str:
        """A trace that no other run is in: SQL carries the trace's id, but not the call's span."""
        if call.trace_id and self._by_trace.get(call.trace_id) in (None, live):
            return call.trace_id
        trace_id = os.urandom(16).hex()
        call.traceparent = f"00-{trace_id}-{os.urandom(8).hex()}-01"
        return trace_id
