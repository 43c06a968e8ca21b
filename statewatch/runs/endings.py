"""Judging a run as a whole, and committing or rolling back one that was held."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from statewatch.core.errors import BadInput, CommitLost, QueryFailed
from statewatch.core.model import Run, Unjudged, now
from statewatch.core.redaction import is_redacted
from statewatch.policy import parse_policies
from statewatch.policy.reader import Judgement, Reader
from statewatch.runs import rulings
from statewatch.runs.commits import settle
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import HeldTransaction, Transaction

_PATIENCE_SECONDS = 60
_DATABASE_AWAY = ("08", "57P")  # SQLSTATEs: no connection; shutting down or starting


async def judged_now(context: Context, live: LiveRun) -> Run:
    await live.settled()
    copy = replace(live.run)
    try:
        async with live.reader(context.database) as reader:
            rulings.conclude(copy, await _judge(context, live, reader))
    except QueryFailed as failure:
        rulings.conclude(copy, Judgement(errors=[_lost(failure)]))
    return copy


async def end(context: Context, live: LiveRun) -> None:
    """The run has its ending, and nothing new can start in it."""
    run = live.run
    await live.settled()
    recorded = False
    if live.hold:
        try:
            recorded = await _end_held(context, live, live.hold)
        finally:
            await live.hold.close()
    else:
        whole = rulings.is_judged_at_end(run)
        at_end = await _judge(context, live, context.database.reader) if whole else Judgement()
        rulings.conclude(run, at_end)
        run.ended_at = now()
    context.ended(run, recorded=recorded)


async def end_orphan(context: Context, run: Run, policy_texts: Sequence[str]) -> None:
    """Judge, from the ledger, a run whose sidecar died."""
    run.ending = "abandoned"
    judgement = Judgement()
    if run.per_run or run.rehearse:
        run.committed = False
        judgement.errors.append(Unjudged("its sidecar died, which rolled its transaction back"))
    elif _has_hashes(run):
        judgement.errors.append(Unjudged("its sidecar died, and the ledger has it redacted"))
    elif rulings.is_judged_at_end(run):
        try:
            policies = parse_policies(policy_texts)
            if run.request is not None and all(p.name != "request" for p in policies.policies):
                policies = policies.with_request(run.request)
            live = context.bring_to_life(run, policies)
            judgement = await _judge_patiently(context, live)
        except BadInput as error:
            judgement.errors.append(Unjudged("its policies cannot be read", detail=str(error)))
    rulings.conclude(run, judgement)
    run.ended_at = now()
    context.ended(run)


async def _judge_patiently(context: Context, live: LiveRun) -> Judgement:
    """Nobody waits for an orphan's verdict, and what killed its sidecar may not be over."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        judgement = await _judge(context, live, context.database.reader)
        away = any((error.sqlstate or "").startswith(_DATABASE_AWAY) for error in judgement.errors)
        if not away or time.monotonic() > deadline:
            return judgement
        await asyncio.sleep(0.5)


def _has_hashes(run: Run) -> bool:
    values = [*run.params.values(), *(value for change in run.changes for value in change.row)]
    return any(is_redacted(value) for value in values)


async def _judge(context: Context, live: LiveRun, reader: Reader) -> Judgement:
    judgement = await live.judge.end(reader)
    catalog = context.database.catalog
    if judgement.errors:  # perhaps over a table or column that a migration has just added
        await context.database.refresh()
        if context.database.catalog is not catalog:
            judgement = await live.judge.end(reader)
    judgement.errors += live.errors
    return judgement


async def _end_held(context: Context, live: LiveRun, hold: HeldTransaction) -> bool:
    """Whether the ending is already in the ledger, as part of the run's own commit."""
    run = live.run
    judgement = Judgement()
    try:
        async with hold.stopped(final=True) as transaction:
            judgement = await _judge(context, live, transaction)
            rulings.conclude(run, judgement)
            run.ended_at = now()
            if not _may_commit(live):
                return False
            if not any(d.kept and d.subject == "commit" for d in run.decisions):
                run.committed = True
                with suppress(CommitLost):  # no row depends on it, but a NOTIFY may be waiting
                    await transaction.commit(b"")
                return False
            if await _commit_held(context, live, transaction):
                return True
            judgement.errors += live.errors or [Unjudged("its commit failed with the connection")]
    except QueryFailed as failure:
        judgement.errors.append(_lost(failure))
    rulings.conclude(run, judgement)
    run.ended_at = now()
    return False


def _may_commit(live: LiveRun) -> bool:
    run = live.run
    return (
        not run.rehearse
        and run.ending in ("completed", "handoff")
        and not rulings.binding_findings(run.findings, live.enforcing)
        and not rulings.binding_errors(run.errors, live.enforcing)
    )


async def _commit_held(context: Context, live: LiveRun, transaction: Transaction) -> bool:
    run = live.run
    kept = [d for d in run.decisions if d.kept and d.subject == "commit"]

    def mark(committed: bool) -> None:
        run.committed = committed
        for decision in kept:
            decision.committed = committed

    mark(True)
    committed = False
    try:
        committed = await transaction.commit(context.store.evidence(run, kept, ended=True))
    except CommitLost as lost:
        committed = bool(await settle(context, live, lost, kept[-1]))
    finally:
        mark(committed)
    return committed


def _lost(failure: QueryFailed) -> Unjudged:
    return Unjudged(f"its transaction was lost: {failure}", sqlstate=failure.sqlstate)
