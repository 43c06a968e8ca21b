"""Which run, and which of its calls, a write belongs to."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from statewatch.core.model import Call
from statewatch.runs import guests
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.refusals import Refusal
from statewatch.runs.registry import Registry
from statewatch.runs.turns import Turns

_REMEMBERED_TRACES = 50_000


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
    # Other runs that may have made it, or a part of it.
    rivals: Sequence[LiveRun] = ()


class Attribution:
    """Told when each call's SQL begins and ends, it places a write made then."""

    def __init__(self, context: Context, registry: Registry) -> None:
        self._context, self._registry = context, registry
        # Under serial attribution tags name no run, since the model may be writing the SQL.
        self.tags_count = context.settings.attribution == "tagged"
        self._turns = Turns()
        # Calls that lost their turn unanswered, and may still write.
        self._stragglers: dict[Call, LiveRun] = {}
        # The run in each trace of a call that is in flight or straggling.
        self._by_trace: dict[str, LiveRun] = {}
        # The id of the run that was last in each trace: a job may write long after its call.
        self._past_traces: OrderedDict[str, str] = OrderedDict()

    def place(self, claim: Claim) -> LiveRun | None:
        """The run that a write belongs to. It may have ended, and left a call behind."""
        return claim.live or self.place_anew(claim)

    def place_anew(self, claim: Claim) -> LiveRun | None:
        """As `place`, whatever it was placed in before."""
        if claim.run_id:
            return self._registry.get(claim.run_id)
        if self.tags_count:
            live = self._by_trace.get(claim.trace_id or "")
            return live or self._registry.get(self.run_id_of_trace(claim.trace_id) or "")
        if claim.at is not None:
            return self._registry.get(self._turns.run_id_at(claim.at) or "")
        return self._turns.current or next(reversed(self._stragglers.values()), None)

    def pin(self, claim: Claim, visited: LiveRun | None) -> None:
        """At each statement of a transaction that may write."""
        is_first = claim.live is None
        claim.live = claim.live or visited or self.place_anew(claim)
        if claim.run_id or self.tags_count:
            return
        if is_first:
            others = [] if self._shows_its_turn(claim) else list(self._stragglers.values())
        else:
            # A pool may have handed its connection to another run's call without ending it.
            left_open = claim.live not in self._stragglers.values()
            others = [self._turns.current] if left_open and self._turns.current else []
        if rivals := [live for live in others if live is not claim.live]:
            claim.rivals = list(dict.fromkeys([*claim.rivals, *rivals]))

    def _shows_its_turn(self, claim: Claim) -> bool:
        """Whether it is tagged with the trace of a call that has the turn, and of no straggler.

        A tag only ever confirms the turn, so SQL gains nothing by forging one.
        """
        live = self._turns.current
        if live is None or claim.trace_id is None or self._is_straggling(claim.trace_id):
            return False
        return any(call.trace_id == claim.trace_id for call in live.in_flight)

    def _is_straggling(self, trace_id: str) -> bool:
        return any(call.trace_id == trace_id for call in self._stragglers)

    def run_id_of_trace(self, trace_id: str | None) -> str | None:
        return self._past_traces.get(trace_id or "")

    def calls_of(self, live: LiveRun, claim: Claim) -> list[Call]:
        """The run's calls that a write may belong to, the latest last."""
        if claim.call:
            return [claim.call]
        tagged = [call for call in live.in_flight if call.trace_id == claim.trace_id]
        if claim.trace_id and tagged:
            return tagged
        return list(live.in_flight or live.unfinished or live.unanswered)

    async def admit(self, live: LiveRun, call: Call) -> Refusal | None:
        """From here until its release, the call's SQL is known to be the run's."""
        if self._context.new_hold and not self.tags_count:  # without a gate, no SQL needs a turn
            seconds = self._context.settings.limits.turn_seconds
            if not await self._turns.take(live, call, seconds):
                waited = f"more than {seconds:g} s (limits.turn_seconds)"
                return Refusal(f"Other runs kept it waiting for {waited}.", "transient")
            has_rivals = any(other is not live for other in self._stragglers.values())
            if has_rivals and (call.trace_id is None or self._is_straggling(call.trace_id)):
                _begin_trace(call)  # by which a server that tags its SQL lifts the doubt
        else:
            await self._give_own_trace(live, call)
            if call.ended_at:  # its run ended meanwhile
                return None
            self._by_trace[call.trace_id or ""] = live
        live.in_flight.append(call)
        return None

    def straggle(self, live: LiveRun, call: Call) -> None:
        """The call passes its turn on, although its server has not answered."""
        self._stragglers[call] = live
        self._leave_flight(live, call)

    def release(self, live: LiveRun, call: Call) -> None:
        self._stragglers.pop(call, None)
        self._leave_flight(live, call)
        trace_id = call.trace_id or ""
        shared = any(other.trace_id == trace_id for other in [*live.in_flight, *live.unanswered])
        if self._by_trace.get(trace_id) is live and not shared:
            del self._by_trace[trace_id]
            self._remember(trace_id, live)

    def _leave_flight(self, live: LiveRun, call: Call) -> None:
        self._turns.release(call)
        if call in live.in_flight:
            live.in_flight.remove(call)

    def _remember(self, trace_id: str, live: LiveRun) -> None:
        self._past_traces.pop(trace_id, None)
        if live.run.is_whole_job:
            self._past_traces[trace_id] = live.run.id
        if len(self._past_traces) > _REMEMBERED_TRACES:
            self._past_traces.popitem(last=False)

    async def _give_own_trace(self, live: LiveRun, call: Call) -> None:
        """One that no other open run is in: SQL carries the trace's id, but not the call's span."""
        if not call.trace_id or self._is_anothers(call.trace_id, live):
            _begin_trace(call)
        while not await guests.announce(self._context, live, call) or self._is_anothers(
            call.trace_id or "", live
        ):
            _begin_trace(call)

    def _is_anothers(self, trace_id: str, live: LiveRun) -> bool:
        return self._by_trace.get(trace_id) not in (None, live)


def _begin_trace(call: Call) -> str:
    trace_id = os.urandom(16).hex()
    call.traceparent = f"00-{trace_id}-{os.urandom(8).hex()}-01"
    return trace_id
