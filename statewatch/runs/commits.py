"""Deciding changes: those of a pending commit, and those that have already happened."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from statewatch.core import sqlstates
from statewatch.core.errors import Unavailable
from statewatch.core.model import Call, Decision, Subject, Unjudged, now
from statewatch.core.netting import NetChanges
from statewatch.core.pacing import aside, pause
from statewatch.policy.reader import Judgement, Reader
from statewatch.runs import guests, rulings
from statewatch.runs.context import Context
from statewatch.runs.decisions import Question, decide, flag
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import Captured, Evidence, Fate, PendingCommit
from statewatch.runs.readers import RunReader, WithoutLocks
from statewatch.runs.refusals import Refusal, refusal_of
from statewatch.runs.sizes import run_too_large

# A run that rewrites the same records over and over is bounded too, at this many times the limit.
REWRITES = 10
COMMIT_UNKNOWN = Unjudged("the answer to a commit was lost, and PostgreSQL stayed away")
_DENIED = Unjudged(
    "PostgreSQL refused it: the role's grants or row security do not allow it",
    sqlstate=sqlstates.INSUFFICIENT_PRIVILEGE,
)


def too_many_records(limit: int) -> Unjudged:
    return Unjudged(f"the run changes more than {limit:,} records (limits.run_records)")


class Commits:
    """In each method, `calls` are those that the changes may belong to, the likeliest last."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def propose(
        self, live: LiveRun, calls: Sequence[Call], pending: PendingCommit, *, vetoed: bool
    ) -> Refusal | None:
        async with live.deciding(pending.captured.changes):
            captured = pending.captured
            # A held run has nothing to learn from guests, which only refuse.
            if not live.hold and (
                unknown := await guests.catch_up(self._context, live, pending.xid)
            ):
                captured = replace(captured, blind_spots=[*captured.blind_spots, *unknown])
            question = await self._question(live, "commit", calls, captured, vetoed=vetoed)
            rechecked = await live.premises.recheck_after(question.captured.changes, pending.reader)
            fate = Fate.LOOK_AGAIN
            while fate is Fate.LOOK_AGAIN:
                judgement = await _judge_pending(question, pending)
                decision = await decide(self._context, question, judgement)
                if not decision.kept:
                    refusal = refusal_of(decision, live.enforcing)
                    self._refused(question, calls, decision, refusal)
                    return refusal
                fate = await pending.commit(await self._evidence(live, decision, pending.captured))
                if fate is Fate.LOOK_AGAIN and live.run.origin == "transaction":
                    live.run.changes = NetChanges()  # its evidence had counted them already
            if fate is Fate.COMMITTED:
                if live.hold:
                    live.premises.transaction_kept(rechecked, decision.changes)
                    await self._keep_premise(live, decision, judgement)
                self._kept(live, _timed(decision, question.captured), judgement)
            elif fate is Fate.UNKNOWN:
                live.errors.append(COMMIT_UNKNOWN)
            elif decision.approvals:
                with suppress(Unavailable):  # then a person has to say yes again
                    await self._context.store.return_approvals(decision.approvals)
        return None

    async def refuse(
        self, live: LiveRun, calls: Sequence[Call], captured: Captured, refusal: Refusal
    ) -> Refusal:
        """Refuse a commit for what it is, without judging its changes."""
        question = await self._question(live, "commit", calls, captured)
        judgement = Judgement(errors=[Unjudged(refusal.reason)])
        self._refused(question, calls, question.answered(judgement, "blocked", kept=False), refusal)
        return refusal

    def denied(self, live: LiveRun, calls: Sequence[Call], statements: Sequence[str]) -> None:
        """Record a write that PostgreSQL itself refused. The tool server has its error already."""
        captured = Captured(statements=statements)
        question = Question(live, "commit", _likeliest(calls), captured)
        self._record_refused(
            live, question.answered(Judgement(errors=[_DENIED]), "blocked", kept=False)
        )

    async def observe(
        self, live: LiveRun, calls: Sequence[Call], captured: Captured, subject: Subject
    ) -> None:
        async with live.deciding(captured.changes):
            question = await self._question(live, subject, calls, captured)
            judgement = await _judge(question, RunReader(self._context.database, live))
            if live.run.ended_at:
                return
            decision = flag(question, judgement)
            if self._context.feed and subject == "commit":
                decision = replace(
                    decision, inexact_rules=live.judge.live_readers(decision.changes)
                )
            if live.run.origin == "transaction":
                _conclude_lone_write(live, decision)
                self._announce_lone_write(live, decision, recorded=False)
            else:
                live.keep(decision, judgement)
                self._context.decided(live.run, decision)

    async def _question(
        self,
        live: LiveRun,
        subject: Subject,
        calls: Sequence[Call],
        captured: Captured,
        *,
        vetoed: bool = False,
    ) -> Question:
        limit = self._context.settings.limits.run_records
        weighing = partial(self._context.sizes.objection, live.run, captured.changes)
        if _is_past(limit, live, captured):
            captured = _without_rows(captured, too_many_records(limit))
        elif lack := await aside(len(captured.changes), weighing):
            captured = _without_rows(captured, lack)
        return Question(live, subject, _likeliest(calls), captured, vetoed)

    async def _evidence(
        self, live: LiveRun, decision: Decision, captured: Captured
    ) -> Evidence | None:
        if live.hold:  # it is written when the whole run commits
            return None
        run = live.run
        alone = run.origin == "transaction"
        if alone:
            _conclude_lone_write(live, decision)
        if captured.changes and not decision.changes:  # the run has no room, but the ledger has
            decision = replace(decision, changes=captured.changes)
        encoding = partial(self._context.store.evidence, run, [decision], ended=alone)
        return Evidence(await aside(len(decision.changes), encoding), run.id, decision.id)

    async def _keep_premise(self, live: LiveRun, decision: Decision, judgement: Judgement) -> None:
        room = partial(self._context.sizes.make_room, live.run)
        if not await live.premises.add(
            live.judge, decision.changes, decision.call, judgement, room
        ):
            live.errors.append(run_too_large(self._context.settings.limits))
        await pause(len(decision.changes))

    def _kept(self, live: LiveRun, decision: Decision, judgement: Judgement) -> None:
        if live.run.origin == "transaction":
            self._announce_lone_write(live, decision, recorded=True)
        else:
            live.keep(decision, judgement)
            self._context.decided(live.run, decision, recorded=decision.committed)

    def _refused(
        self, question: Question, calls: Sequence[Call], decision: Decision, refusal: Refusal
    ) -> None:
        live, run = question.live, question.live.run
        decision = _timed(decision, question.captured)
        # A held run is whole or nothing, and nobody knows whether this part of it was right.
        if run.per_run and decision.decision == "error" and refusal.outcome != "transient":
            errors = rulings.binding_errors(decision.errors, live.enforcing)
            live.errors += [error for error in errors if not _is_without_capture(error)]
        told = f"statewatch: {refusal.of_sql()}"
        if not refusal.may_be_retried_unseen:
            for call in calls:
                call.refused_as = refusal.outcome
                call.refusal = refusal.of_commit(
                    decision.changes,
                    others_stand=_has_kept_changes(live, call),
                    certain=len(calls) == 1,
                )
                told = call.refusal
        self._record_refused(live, replace(decision, told=told))

    def _record_refused(self, live: LiveRun, decision: Decision) -> None:
        if live.run.origin == "transaction":
            _conclude_lone_write(live, decision)
            self._announce_lone_write(live, decision, recorded=False)
        else:
            self._context.decided(live.run, decision)

    def _announce_lone_write(self, live: LiveRun, decision: Decision, *, recorded: bool) -> None:
        """Its run opens and ends with its one decision."""
        self._context.opened(live.run)
        self._context.decided(live.run, decision, recorded=recorded)
        self._context.ended(live.run, recorded=recorded)


def _likeliest(calls: Sequence[Call]) -> Call | None:
    return next((call for call in reversed(calls) if call.is_listed), None)


async def _judge_pending(question: Question, pending: PendingCommit) -> Judgement:
    if question.vetoed:  # no commit will follow that could check a guess
        return await _judge(question, pending.reader)
    return await pending.judged(partial(_judge, question), question.live.run.policy_digest)


async def _judge(question: Question, reader: Reader) -> Judgement:
    live, captured = question.live, question.captured
    if not live.enforcing:
        reader = WithoutLocks(reader)
    judgement = await live.judge.commit(captured.changes, reader, question.call)
    judgement.errors[:0] = captured.blind_spots
    return judgement


def _without_rows(captured: Captured, why: Unjudged) -> Captured:
    return replace(captured, changes=(), blind_spots=[*captured.blind_spots, why])


def _is_past(limit: int, live: LiveRun, captured: Captured) -> bool:
    if live.kept_changes + len(captured.changes) <= limit:
        return False
    if live.kept_changes > limit * REWRITES:
        return True
    return live.run.changes.size_with(captured.changes) > limit


def _is_without_capture(error: Unjudged) -> bool:
    """Such a write is refused whatever it holds, so its refusal is as final as a rule's."""
    return error.policy is None and error.sqlstate == sqlstates.FEATURE_NOT_SUPPORTED


def _has_kept_changes(live: LiveRun, call: Call) -> bool:
    return any(made.kept and made.changes and made.call is call for made in live.run.decisions)


def _timed(decision: Decision, captured: Captured) -> Decision:
    """How long a commit took is known only after its decision has been written down."""
    return replace(decision, seconds=time.perf_counter() - captured.started)


def _conclude_lone_write(live: LiveRun, decision: Decision) -> None:
    run = live.run
    run.ending, run.ended_at, run.committed = "completed", now(), decision.kept
    if decision.kept:
        run.changes.add(decision.changes)
    rulings.conclude(run, Judgement(errors=list(live.errors)), decision)
