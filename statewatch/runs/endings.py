"""Judging a run as a whole, and committing or rolling back one that was held."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from statewatch.core.errors import QueryFailed, Unavailable
from statewatch.core.model import Decision, Run, Unjudged, now
from statewatch.core.pacing import aside
from statewatch.policy.reader import Judgement, Reader
from statewatch.runs import guests, rulings
from statewatch.runs.commits import COMMIT_UNKNOWN
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.losses import ALL_COMMITS_LOST, lost_commits
from statewatch.runs.ports import Evidence, Fate, HeldCommit, HeldTransaction

_COMMIT_FAILED = Unjudged("its commit failed with the connection")


async def judged_now(context: Context, live: LiveRun) -> Run:
    """A copy of an open run, with the verdict that it would get if it ended."""
    judgement = await judge_whole(context, live)
    copy = replace(live.run)
    rulings.conclude(copy, judgement)
    return copy


async def judge_whole(context: Context, live: LiveRun) -> Judgement:
    """What is to be said of the run as it stands, beyond its decisions."""
    if context.feed and live.run.is_whole_job:
        await context.feed.catch_up(live)
    await live.decided()
    if not live.run.is_whole_job:
        return Judgement(errors=list(live.errors))
    unknown = [] if live.is_orphan else await _catch_up(context, live)
    if live.hold is None:
        judgement = await _judge(context, live, context.database.reader)
        judgement.errors += unknown
        if loss := await lost_commits(context, live):
            return Judgement(errors=[*judgement.errors, loss])
        return judgement
    try:
        async with live.hold.reading() as reader:
            return await _judge(context, live, reader)
    except QueryFailed as failure:
        return Judgement(errors=[_lost(failure)])


async def end(context: Context, live: LiveRun) -> None:
    """The run has its ending, and nothing new can start in it."""
    recorded = False
    if live.hold:
        await live.decided()
        try:
            await _catch_up(context, live)
            recorded = await _end_held(context, live, live.hold)
        finally:
            await live.hold.close()
        if not live.run.committed and COMMIT_UNKNOWN not in live.run.errors:
            await return_approvals(context, live.run)
    else:
        conclude(live.run, await judge_whole(context, live))
        live.run.committed &= ALL_COMMITS_LOST not in live.run.errors
    context.ended(live.run, recorded=recorded)


async def return_approvals(context: Context, run: Run) -> None:
    """Of a held run that was rolled back. A call's yes stays spent, since the call was made."""
    undone = filter(_waits_for_the_commit, run.decisions)
    if spent := [approval for decision in undone for approval in decision.approvals]:
        with suppress(Unavailable):  # then a person has to say yes again
            await context.store.return_approvals(spent, run)


def conclude(run: Run, judgement: Judgement) -> None:
    rulings.conclude(run, judgement)
    run.ended_at = now()


async def _catch_up(context: Context, live: LiveRun) -> list[Unjudged]:
    return await guests.catch_up(context, live, closes=not live.takes_writes)


async def _judge(context: Context, live: LiveRun, reader: Reader) -> Judgement:
    judgement = await live.judge.end(reader)
    catalog = context.database.catalog
    if judgement.errors:  # perhaps over a table or column that a migration has just added
        await context.database.refresh()
        if context.database.catalog is not catalog:
            judgement = await live.judge.end(reader)
    if live.premises:
        broken = await live.premises.broken(reader)
        judgement.findings += broken.findings
        judgement.errors += broken.errors
    if context.feed:
        await context.feed.add_doubts(live, judgement)
    judgement.errors += [*live.errors, *_reservations(live, judgement)]
    return judgement


def _reservations(live: LiveRun, judgement: Judgement) -> list[Unjudged]:
    """What keeps the verdict that the findings would give from being certain."""
    kept = [decision for decision in live.run.decisions if decision.kept]
    fails = bool(judgement.findings) or any(decision.findings for decision in kept)
    reservations = list(live.handicaps) if fails else []
    if live.hold or not fails:  # a held run would commit half of what such a call does
        reservations += [
            Unjudged(f"its call {call.id} was never answered, and may still write")
            for call in sorted(live.unanswered, key=lambda call: call.seq)
        ]
    return reservations


async def _end_held(context: Context, live: LiveRun, hold: HeldTransaction) -> bool:
    """Whether the ending is already in the ledger, as part of the run's own commit."""
    run = live.run
    judgement = Judgement()
    try:
        async with hold.closing() as transaction:
            judgement = await _judge(context, live, transaction)
            conclude(run, judgement)
            if not _may_commit(live):
                return False
            if not any(map(_waits_for_the_commit, run.decisions)):
                await transaction.commit(None)  # no row depends on it, but a NOTIFY may
                run.committed = True
                return False
            fate = await _commit_held(context, run, transaction)
            if fate is Fate.COMMITTED:
                return True
            judgement.errors.append(COMMIT_UNKNOWN if fate is Fate.UNKNOWN else _COMMIT_FAILED)
    except QueryFailed as failure:
        judgement.errors.append(_lost(failure))
    conclude(run, judgement)
    return False


def _may_commit(live: LiveRun) -> bool:
    run = live.run
    return (
        not run.rehearse
        and run.ending in ("completed", "handoff")
        and not rulings.binding_findings(run.findings, live.enforcing)
        and not rulings.binding_errors(run.errors, live.enforcing)
    )


async def _commit_held(context: Context, run: Run, transaction: HeldCommit) -> Fate:
    """The evidence describes the run as it will be, and the run becomes that once it is so."""
    waiting = list(filter(_waits_for_the_commit, run.decisions))
    encoding = partial(context.store.evidence, replace(run, committed=True), waiting, ended=True)
    entries = await aside(sum(len(decision.changes) for decision in waiting), encoding)
    fate = await transaction.commit(Evidence(entries, run.id, waiting[-1].id))
    if fate is Fate.COMMITTED:
        run.committed = True
        run.decisions = [
            replace(decision, committed=True) if _waits_for_the_commit(decision) else decision
            for decision in run.decisions
        ]
    return fate


def _waits_for_the_commit(decision: Decision) -> bool:
    return decision.kept and decision.subject == "commit"


def _lost(failure: QueryFailed) -> Unjudged:
    return Unjudged(f"its transaction was lost: {failure}", sqlstate=failure.sqlstate)
