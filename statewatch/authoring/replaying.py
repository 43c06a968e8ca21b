"""Playing a recorded run through the engine again, under other policies.

History stands: what was kept is kept and what was refused is not, whatever is found now.
"""

import enum
from datetime import datetime
from typing import NamedTuple

from statewatch.core.model import Call, Decision, Run
from statewatch.policy import PolicySet
from statewatch.runs.attribution import Claim
from statewatch.runs.memory import FixedDatabase, PlayedCommit, engine_in_memory
from statewatch.runs.ports import Captured
from statewatch.runs.service import Runs


class _Stage(enum.IntEnum):
    """In the order in which things that share a timestamp happened."""

    CALL_STARTS = enum.auto()
    ROWS_CHANGE = enum.auto()
    CALL_ENDS = enum.auto()


class _Moment(NamedTuple):
    at: datetime
    stage: _Stage
    what: Call | Decision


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
    live = runs.context.bring_to_life(run, policies)
    # What was out of sight then, such as a write without capture, is out of sight now.
    live.errors += [error for error in recorded.errors if error.policy is None]
    await runs.registry.add(live)
    calls: dict[str, Call] = {}  # the new ones, by the id of the recorded ones
    for _, stage, what in _moments(recorded):
        if isinstance(what, Decision):
            call = calls.get(what.call.id) if what.call else None
            await _change_rows(runs, Claim(live, call=call), what)
        elif stage is _Stage.CALL_STARTS:
            vetoed = _was_refused(recorded, what)
            calls[what.id] = await runs.start_call(run, what.tool, what.arguments, vetoed=vetoed)
        elif recorded.is_whole_job:  # a lone call would take its run with it, unjudged
            runs.finish_call(calls[what.id], is_error=what.is_error)
    if run.verdict is None:  # a lone write has ended with its decision
        await runs.finish(run.id, recorded.ending or "completed", recorded.reply)
    return run


def _moments(run: Run) -> list[_Moment]:
    moments = [_Moment(call.started_at, _Stage.CALL_STARTS, call) for call in run.calls]
    for call in run.calls:
        if call.ended_at:
            moments.append(_Moment(call.ended_at, _Stage.CALL_ENDS, call))
    for decision in run.decisions:
        if decision.changes:
            moments.append(_Moment(decision.at, _Stage.ROWS_CHANGE, decision))
    return sorted(moments, key=lambda moment: (moment.at, moment.stage))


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
