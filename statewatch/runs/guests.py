"""A run whose writes pass the gates of several sidecars.

A backend's pool does not know which sidecar owns a run. Another one, the run's *guest*, reads the
run from the ledger for each commit, judges that by the run's policies and records it there. All
commits of the run line up in PostgreSQL, and each waits for those before it. The owner takes in
what guests have recorded before it judges anything, and closes the line before the verdict.

That costs the owner round trips, so under serial attribution it begins when a guest first asks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from statewatch.core import sqlstates
from statewatch.core.errors import Conflict, Unavailable
from statewatch.core.model import UNATTRIBUTED, Call, Decision, Run, Unjudged
from statewatch.policy.reader import Judgement
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun, Phase
from statewatch.runs.refusals import refusal_of
from statewatch.runs.revival import in_catalog, reads_hashes, revived

_OUT_OF_TOUCH = Unjudged(
    "the ledger was out of reach, so what the run wrote through other sidecars is not known",
    sqlstate=sqlstates.CONNECTION_FAILURE,
)
_REDACTED = Unjudged("it wrote through another sidecar, and its rules read what is redacted")
_HELD_ELSEWHERE = Unjudged(
    "a write of its own was refused, since it reached another sidecar's gate"
)


# The guest's side.


async def as_guest(context: Context, run_id: str, xid: str | None) -> LiveRun | None:
    """Another sidecar's open run, for this one transaction, whose turn it now is.

    Raises Conflict if the run cannot take it, and Unavailable.
    """
    sharing = context.sharing
    with _never_unseen(context):
        if sharing is None or not await sharing.is_open_elsewhere(run_id):
            return None
        in_time = await sharing.line_up_as_guest(run_id, xid)
        in_flight = await sharing.calls_in_flight(run_id)
        run, policy_texts = await context.store.load_with_policies(run_id)
    in_flight = _add_calls(run, in_flight)
    # Naming a run of another agent must not lift what holds for all of this one's writes.
    live = revived(context, run, policy_texts, context.policies.for_workflow(UNATTRIBUTED))
    live.is_guest, live.in_flight = True, in_flight
    live.errors = [*run.errors, *([_REDACTED] if reads_hashes(live) else [])]
    if run.ending or not in_time:
        live.phase = Phase.ENDING
    return live


async def leave(context: Context, live: LiveRun) -> None:
    """After a refusal, which no commit records. The owner looks once the transaction is over."""
    if live.is_guest:
        with suppress(Unavailable):
            await context.store.flush()


async def run_id_of_trace(context: Context, trace_id: str) -> str | None:
    """Raises as `as_guest` does."""
    with _never_unseen(context):
        return await context.sharing.run_id_of_trace(trace_id) if context.sharing else None


async def workflow_of_lone_call(context: Context, run_id: str) -> str | None:
    """Of a call that named no run, and was given this id. Raises as `as_guest` does."""
    if not (context.sharing and context.sharing.has_peers):
        return None
    with _never_unseen(context):
        return await context.sharing.workflow_of_lone_call(run_id)


@contextmanager
def _never_unseen(context: Context) -> Iterator[None]:
    """Saved as no run's, a write could be a rehearsal's, or be missed by a run that then passes."""
    try:
        yield
    except Unavailable as error:
        is_emergency = context.settings.mode == "observe"  # then nothing is to be refused
        if context.sharing and context.sharing.has_peers and not is_emergency:
            why = f"It may belong to a run of another sidecar, which cannot be read now. {error}"
            raise Conflict(why) from error
        raise


def _add_calls(run: Run, announced: list[Call]) -> list[Call]:
    """Returns those that have not finished, as far as the ledger knows."""
    calls = {call.id: call for call in run.calls}
    for call in announced:
        calls.setdefault(call.id, call).traceparent = call.traceparent
    run.calls = sorted(calls.values(), key=lambda call: call.seq)
    running = {call.id for call in announced}
    return [call for call in run.calls if call.id in running and not call.ended_at]


# The owner's side.


async def answer(context: Context, lives: Callable[[], Sequence[LiveRun]]) -> None:
    """If a guest has asked, let guests in, once nothing that is under way can overlook them."""
    with suppress(Unavailable):
        if not (context.sharing and await context.sharing.is_asked()):
            return
        context.shares_runs = True
        for live in lives():
            await live.decided()
            if live.in_flight:
                await announce(context, live, live.in_flight[-1])
            if await catch_up(context, live, closes=not live.takes_writes):
                return
        await context.store.flush()
        await context.sharing.agree()


async def announce(context: Context, live: LiveRun, call: Call) -> bool:
    """Let guests know the call's trace, and the run so far. False if the trace is another run's."""
    if not (context.sharing and context.shares_runs):
        return True
    if not (live.run.is_whole_job or context.sharing.has_peers):
        return True
    trace_id = call.trace_id if context.settings.attribution == "tagged" else None
    live.arriving.add(call)  # or the announcement of a call that overlaps it would leave it out
    try:
        await context.store.flush()
        calls = [each for each in {*live.in_flight, *live.arriving} if each.is_listed]
        return await context.sharing.share_call(live.run, trace_id, calls)
    except Unavailable:
        if _OUT_OF_TOUCH not in live.errors:
            live.errors.append(_OUT_OF_TOUCH)
        return True
    finally:
        live.arriving.discard(call)


async def share_outcome(context: Context, live: LiveRun) -> None:
    """Of a call that has just finished. Else a guest's rules could take a failed one for good."""
    if _takes_guests(context, live) and live.policies.relates_changes_to_talk:
        with suppress(Unavailable):
            await context.store.flush()


async def catch_up(
    context: Context, live: LiveRun, xid: str | None = None, *, closes: bool = False
) -> list[Unjudged]:
    """Take in what guests have decided, and say what keeps the run from being known whole.

    `xid` is the transaction that is about to be judged. After `closes`, no guest is let in.
    """
    if live.is_guest:
        return live.errors
    run, sharing = live.run, context.sharing
    if not (sharing and _takes_guests(context, live)):
        return []
    lists_before, lists = live.intent_lists_shared, len(run.intent_lists)
    try:
        if lists > lists_before:  # so that every guest who lines up after this knows them
            await context.store.flush()
        guest_commits = await sharing.line_up(run.id, xid, closes=closes)
        if guest_commits > live.guest_commits:
            stored = await context.store.load_run(run.id)
            _take_in(context, live, stored or replace(run, errors=[_OUT_OF_TOUCH]), lists_before)
    except Unavailable:
        return [] if run.per_run else [_OUT_OF_TOUCH]
    live.guest_commits, live.intent_lists_shared = max(live.guest_commits, guest_commits), lists
    if guest_commits and run.per_run:
        live.handicaps.add(_HELD_ELSEWHERE)
        if run.rehearse and _HELD_ELSEWHERE not in live.errors:  # a real run would have made it
            live.errors.append(_HELD_ELSEWHERE)
        return []
    return [_REDACTED] if guest_commits and reads_hashes(live) else []


def _takes_guests(context: Context, live: LiveRun) -> bool:
    return context.shares_runs and live.run.is_whole_job


def _take_in(context: Context, live: LiveRun, stored: Run, intent_lists: int) -> None:
    run, known = live.run, {decision.id for decision in live.run.decisions}
    calls = {call.id: call for call in run.calls}
    live.last_active = time.monotonic()
    live.errors += [error for error in stored.errors if error not in live.errors]
    for found in stored.decisions:
        if found.by_guest and found.id not in known:
            own_call = calls.get(found.call.id) if found.call else None
            decision = replace(in_catalog(context.database.catalog, found), call=own_call)
            _add_decision(context, live, decision, intent_lists)
    # Its tool server does use a gate.
    run.warnings[:] = [warning for warning in run.warnings if warning.kind != "gate_unused"]


def _add_decision(context: Context, live: LiveRun, decision: Decision, intent_lists: int) -> None:
    """The guest has recorded and counted it. It knew of at least so many lists of intents."""
    if lack := context.sizes.objection(live.run, decision.changes):
        decision = replace(decision, changes=(), errors=[*decision.errors, lack])
    if decision.kept:
        live.keep(decision, Judgement(intent_lists=intent_lists))
    elif decision.told and (call := decision.call) and not call.ended_at:
        refusal = refusal_of(decision, live.enforcing)
        if not refusal.may_be_retried_unseen:
            call.refused_as, call.refusal = refusal.outcome, decision.told
    live.run.decisions.append(decision)
    context.sizes.add_decision(live.run, decision)
