"""Playing a recorded run through the engine again, under other policies.

History stands: what was kept is kept and what was refused is not, whatever is found now.
"""

import enum
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from statewatch.core.model import Call, Decision, IntentList, Run
from statewatch.policy import PolicySet
from statewatch.runs.attribution import Claim
from statewatch.runs.intents import put_in_force
from statewatch.runs.live import LiveRun
from statewatch.runs.memory import FixedDatabase, PlayedCommit, engine_in_memory
from statewatch.runs.ports import Captured
from statewatch.runs.service import Runs

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class _Stage(enum.IntEnum):
    """In the order in which things that share a timestamp happened."""

    CALL_STARTS = enum.auto()
    ROWS_CHANGE = enum.auto()
    CALL_ENDS = enum.auto()
    INTENTS_STATED = enum.auto()


class _Moment(NamedTuple):
    at: datetime
    stage: _Stage
    what: Call | Decision | IntentList


async def replay(recorded: Run, policies: PolicySet, database: FixedDatabase) -> Run:
    runs = engine_in_memory(policies, database, workflow=recorded.workflow, mode="observe")
    run = Run(
        recorded.id,
        recorded.agent,
        recorded.workflow,
        recorded.origin,
        recorded.params,
        started_at=recorded.started_at,
    )
    live = runs.context.bring_to_life(run, policies.for_workflow(run.workflow))
    # What was out of sight then, such as a write without capture, is out of sight now.
    live.errors += [error for error in recorded.errors if error.policy is None]
    await runs.registry.add(live)
    calls: dict[str, Call] = {}  # the new ones, by the id of the recorded ones
    heard = [each for each in recorded.messages if not each.late]
    run.dialogue_cut = recorded.dialogue_cut
    for at, stage, what in _moments(recorded):
        run.messages = [each for each in heard if each.at <= at.timestamp() * 1e9]
        if isinstance(what, Decision):
            call = calls.get(what.call.id) if what.call else None
            await _change_rows(runs, Claim(live, call=call), what)
        elif isinstance(what, IntentList):
            _restate(runs, live, what)
        elif stage is _Stage.CALL_STARTS:
            vetoed = _was_refused(recorded, what)
            calls[what.id] = await runs.start_call(run, what.tool, what.arguments, vetoed=vetoed)
        elif recorded.is_whole_job:  # a lone call would take its run with it, unjudged
            calls[what.id].result, calls[what.id].result_kept = what.result, what.result_kept
            runs.finish_call(calls[what.id], is_error=what.is_error)
    run.messages = heard
    if run.verdict is None:  # a lone write has ended with its decision
        await runs.finish(run.id, recorded.ending or "completed", recorded.reply)
    return run


def _moments(run: Run) -> list[_Moment]:
    moments = [_Moment(call.started_at, _Stage.CALL_STARTS, call) for call in run.calls]
    kept = [decision for decision in run.decisions if decision.kept]
    for stated in run.intent_lists:
        before = [call.started_at for call in run.calls if call.seq <= stated.calls]
        before += [decision.at for decision in kept[: stated.kept]]
        moments.append(_Moment(max(before, default=_LONG_AGO), _Stage.INTENTS_STATED, stated))
    for call in run.calls:
        if call.ended_at:
            moments.append(_Moment(call.ended_at, _Stage.CALL_ENDS, call))
    for decision in run.decisions:
        if decision.changes:
            moments.append(_Moment(decision.at, _Stage.ROWS_CHANGE, decision))
    return sorted(moments, key=lambda moment: (moment.at, moment.stage))


def _restate(runs: Runs, live: LiveRun, recorded: IntentList) -> None:
    """Unless these policies know nothing of any intent in it, and so take all for a stray."""
    unknown = unknown_workflows(recorded.intents, live.loaded)
    if not recorded.intents or len(unknown) < len(recorded.intents):
        put_in_force(runs.context, live, recorded.intents, at_opening=recorded.at_opening)


def unknown_workflows(intents: Sequence[Mapping[str, Any]], policies: PolicySet) -> list[str]:
    named = [intent["workflow"] for intent in intents if "workflow" in intent]
    return [workflow for workflow in named if workflow not in policies.workflows]


def _was_refused(run: Run, call: Call) -> bool:
    return any(
        decision.subject == "call" and decision.call is call and not decision.kept
        for decision in run.decisions
    )


async def _change_rows(runs: Runs, claim: Claim, recorded: Decision) -> None:
    captured = Captured(recorded.changes)
    if recorded.kept:
        await runs.observe(claim, captured, recorded.subject)
    else:
        await runs.propose(claim, PlayedCommit(captured, runs.context.database.reader), vetoed=True)
