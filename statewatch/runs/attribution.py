"""Which run, and which of its calls, a write belongs to."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from statewatch.core.model import Call, Unjudged
from statewatch.runs import guests
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.pools import Pools
from statewatch.runs.refusals import Refusal
from statewatch.runs.registry import Registry
from statewatch.runs.turns import Seat, Worker

_REMEMBERED_TRACES = 50_000
NEVER_ITS_TURN = Unjudged("a call of its own was never made, since other runs kept it waiting")


@dataclass(slots=True)
class Claim:
    """All that is known of where a write comes from. The surest clue that it has counts."""

    # The run that it has been placed in. A transaction stays there once it has written.
    live: LiveRun | None = None
    # The run that it names: in its connection's options or, if tags count, in a tag.
    run_id: str | None = None
    # The runs that it named at its statements that may have written, in their order.
    writers: tuple[str, ...] = ()
    # The workflow of the run that `run_id` opens, if nobody has opened it.
    workflow: str | None = None
    # The trace that its SQL is tagged with.
    trace_id: str | None = None
    # Its client tags all that it does for a run, so whose turn it is says nothing.
    is_tagged: bool = False
    # The worker as which its connection has logged in.
    worker: Worker | None = None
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
        self.pools = Pools(context.settings, registry)
        # Of each call that waits for a turn, has one, or is straggling.
        self._seats: dict[Call, Seat] = {}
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
        if self.tags_count or claim.is_tagged:
            live = self._by_trace.get(claim.trace_id or "")
            return live or self._registry.get(self.run_id_of_trace(claim.trace_id) or "")
        if claim.worker:
            return claim.worker.author
        if live := self.pools.others.author:
            return live
        suspects = set().union(*self.pools.suspects().values())
        return suspects.pop() if len(suspects) == 1 else None

    def pin(self, claim: Claim, visited: LiveRun | None) -> None:
        """At each statement of a transaction that may write."""
        is_first = claim.live is None
        if claim.run_id and claim.run_id not in claim.writers:
            claim.writers += (claim.run_id,)
        claim.live = claim.live or visited or self.place_anew(claim)
        if claim.run_id or self.tags_count or claim.is_tagged:
            named = self._registry.get(claim.run_id or "")
            if named and named is not claim.live and named not in claim.rivals:
                claim.rivals = [*claim.rivals, named]  # it writes in another run's transaction
            return
        worker = claim.worker or self.pools.others
        if is_first:
            others = [] if _shows_its_turn(claim, worker) else list(worker.stragglers.values())
        else:
            # A pool may have handed its connection to another run's call without ending it.
            left_open = claim.live not in worker.stragglers.values()
            others = [worker.current] if left_open and worker.current else []
        if claim.worker is None:
            others += self._rivals_in_pools(claim)
        if rivals := [live for live in others if live is not claim.live]:
            claim.rivals = list(dict.fromkeys([*claim.rivals, *rivals]))

    def _rivals_in_pools(self, claim: Claim) -> list[LiveRun]:
        """Of a write under the plain login.

        In another run's turn it is very likely that run's, and so is not held up, unless it could
        escape a held run.
        """
        rivals = []
        for worker, suspects in self.pools.suspects().items():
            for live in suspects - {claim.live}:
                self.pools.doubt(worker, live)
                if live.run.per_run or self.pools.others.author is None:
                    rivals.append(live)
        return rivals

    def run_id_of_trace(self, trace_id: str | None) -> str | None:
        return self._past_traces.get(trace_id or "")

    def calls_of(self, live: LiveRun, claim: Claim) -> list[Call]:
        """The run's calls that a write may belong to, the latest last."""
        if claim.call:
            return [claim.call]
        tagged = [call for call in live.in_flight if call.trace_id == claim.trace_id]
        if claim.trace_id and tagged:
            return tagged
        if worker := claim.worker:  # the run's calls elsewhere have no part in it
            there = [call for call in live.in_flight if call in worker.calls]
            if there := there or [call for call in live.unanswered if call in worker.stragglers]:
                return there
        return list(live.in_flight or live.unfinished or live.unanswered)

    def is_waiting(self, call: Call) -> bool:
        return call in self._seats and call in self._seats[call].turns.waiting

    async def admit(self, live: LiveRun, call: Call, seat: Seat | None) -> Refusal | None:
        """From here until its release, the call's SQL is known to be the run's."""
        if self._context.new_hold and not self.tags_count:  # without a gate, no SQL needs a turn
            seconds = self._context.settings.limits.turn_seconds
            seat = self._seats[call] = seat or Seat(self.pools.shared)
            if (worker := await seat.turns.take(live, call, seat, seconds)) is None:
                live.handicaps.add(NEVER_ITS_TURN)
                waited = f"more than {seconds:g} s (limits.turn_seconds)"
                return Refusal(f"Other runs kept it waiting for {waited}.", "transient")
            has_rivals = any(other is not live for other in worker.stragglers.values())
            if has_rivals and (call.trace_id is None or _is_straggling(call.trace_id, worker)):
                _begin_trace(call)  # by which a server that tags its SQL lifts the doubt
            await guests.announce(self._context, live, call)
        else:
            await self._give_own_trace(live, call)
            if not call.ended_at:
                self._by_trace[call.trace_id or ""] = live
        if not call.ended_at:  # else its run ended meanwhile
            live.in_flight.append(call)
        return None

    def straggle(self, live: LiveRun, call: Call) -> None:
        """The call passes its turn on, although its server has not answered."""
        if (seat := self._seats.get(call)) and seat.worker:
            seat.worker.stragglers[call] = live
        self._leave_flight(live, call)

    def release(self, live: LiveRun, call: Call) -> None:
        if (seat := self._seats.get(call)) and seat.worker:
            seat.worker.stragglers.pop(call, None)
        self._leave_flight(live, call)
        self._seats.pop(call, None)
        trace_id = call.trace_id or ""
        shared = any(other.trace_id == trace_id for other in [*live.in_flight, *live.unanswered])
        if self._by_trace.get(trace_id) is live and not shared:
            del self._by_trace[trace_id]
            self._remember(trace_id, live)

    def _leave_flight(self, live: LiveRun, call: Call) -> None:
        if seat := self._seats.get(call):
            seat.turns.release(call, seat)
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


def _shows_its_turn(claim: Claim, worker: Worker) -> bool:
    """Whether it is tagged with the trace of a call that has the turn, and of no straggler.

    A tag only ever confirms the turn, so SQL gains nothing by forging one.
    """
    if claim.trace_id is None or _is_straggling(claim.trace_id, worker):
        return False
    return any(call.trace_id == claim.trace_id for call in worker.calls)


def _is_straggling(trace_id: str, worker: Worker) -> bool:
    return any(call.trace_id == trace_id for call in worker.stragglers)


def _begin_trace(call: Call) -> None:
    trace_id = os.urandom(16).hex()
    call.traceparent = f"00-{trace_id}-{os.urandom(8).hex()}-01"
