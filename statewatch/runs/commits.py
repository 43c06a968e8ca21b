"""Deciding one commit."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from statewatch.core.errors import CommitLost, QueryFailed, Unavailable
from statewatch.core.model import Call, Decision, Unjudged, now
from statewatch.core.netting import NetChanges
from statewatch.core.records import Row
from statewatch.policy.reader import Judgement, Query
from statewatch.runs import rulings
from statewatch.runs.context import Context, new_id
from statewatch.runs.decisions import decide
from statewatch.runs.live import LiveRun
from statewatch.runs.ports import Captured, Transaction
from statewatch.runs.refusals import Refusal, refusal_of

# A run that rewrites the same records over and over is bounded too, at this many times the limit.
REWRITES = 10
_LEDGER_PATIENCE_SECONDS = 10


class _Watching:
    """A Reader that keeps the queries. While `hopeful`, it answers each with no rows, unasked."""

    def __init__(self, transaction: Transaction, *, hopeful: bool, locks: bool) -> None:
        self._locks = locks
        self._transaction = transaction
        self._hopeful = hopeful
        self.assumed: list[Query] = []
        self.found_rows = False

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        if self._hopeful:
            self.assumed += queries
            return [[] for _ in queries]
        results = await self._transaction.read(queries)
        self.found_rows |= any(results)
        return results

    async def lock(self, keys: Sequence[str]) -> None:
        if self._locks:  # observing makes nobody wait
            await self._transaction.lock(keys)


class Commits:
    """Judges, records and commits, or refuses.

    The judge's queries find no rows when all is well. So it is asked on that assumption, and if it
    has no objection, the queries travel with the COMMIT and stop it should one find a row. That
    saves most commits a round trip.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._disappointing: str | None = None  # the policies whose last queries found rows

    async def commit(
        self, live: LiveRun, calls: Sequence[Call], captured: Captured, transaction: Transaction
    ) -> Refusal | None:
        """Raises QueryFailed or CommitLost as the transaction does. The caller rolls back."""
        decision = self._new_decision(calls, captured)
        async with live.deciding(captured.changes):
            blind_spots = [*captured.blind_spots, *self._past_limit(live, decision)]
            hopeful = self._disappointing != live.run.policy_digest and not blind_spots
            while True:
                reader = _Watching(transaction, hopeful=hopeful, locks=bool(live.enforcing))
                judgement = await live.judge.commit(decision.changes, reader, decision.call)
                judgement.errors[:0] = blind_spots
                if not hopeful:
                    self._disappointing = live.run.policy_digest if reader.found_rows else None
                hopeful = False
                if reader.assumed and judgement != Judgement():
                    continue
                await decide(self._context, live, decision, judgement)
                if not decision.kept:
                    refusal = refusal_of(decision, live.enforcing)
                    return self._refused(live, calls, decision, refusal, captured)
                if await self._save(live, decision, transaction, reader.assumed):
                    break
            decision.seconds = time.perf_counter() - captured.started
            self._kept(live, decision, judgement)
        return None

    def refuse(self, live: LiveRun, captured: Captured, reason: str) -> Refusal:
        """Refuse a commit for what it is, without judging its changes."""
        calls = live.calls_with(None)
        decision = self._new_decision(calls, captured)
        decision.decision, decision.errors = "blocked", [Unjudged(reason)]
        return self._refused(live, calls, decision, Refusal(reason), captured)

    def _new_decision(self, calls: Sequence[Call], captured: Captured) -> Decision:
        call = calls[-1] if calls else None
        changes, statements = captured.changes, captured.statements
        return Decision(
            new_id("d"), "commit", "error", call, changes=changes, statements=statements
        )

    def _past_limit(self, live: LiveRun, decision: Decision) -> list[Unjudged]:
        limit, net = self._context.settings.limits.run_records, live.run.changes
        if live.kept_changes + len(decision.changes) <= limit:
            return []
        if live.kept_changes <= limit * REWRITES and net.size_with(decision.changes) <= limit:
            return []
        decision.changes = ()
        return [too_many_records(limit)]

    async def _save(
        self, live: LiveRun, decision: Decision, transaction: Transaction, assumed: Sequence[Query]
    ) -> bool:
        run = live.run
        if live.hold:  # its evidence is written when the whole run commits
            return await transaction.commit(b"", assumed)
        decision.committed = True
        alone = run.origin == "transaction"
        if alone:
            _end_lone_write(live, decision)
        evidence = self._context.store.evidence(run, [decision], ended=alone)
        try:
            return await transaction.commit(evidence, assumed)
        except QueryFailed:
            await self._return_approvals(decision)
            raise
        except CommitLost as lost:
            committed = await settle(self._context, live, lost, decision)
            if committed:
                self._kept(live, decision, Judgement(list(decision.findings)))
            elif committed is False:
                await self._return_approvals(decision)
            raise

    def _kept(self, live: LiveRun, decision: Decision, judgement: Judgement) -> None:
        alone = live.run.origin == "transaction"
        if alone:
            self._context.opened(live.run)
        else:
            live.keep(decision, judgement)
        self._context.decided(live.run, decision, recorded=decision.committed)
        if alone:
            self._context.ended(live.run, recorded=True)

    def _refused(
        self,
        live: LiveRun,
        calls: Sequence[Call],
        decision: Decision,
        refusal: Refusal,
        captured: Captured,
    ) -> Refusal:
        run, context = live.run, self._context
        decision.seconds = time.perf_counter() - captured.started
        decision.committed = False
        if decision.decision == "error" and run.per_run and refusal.outcome != "transient":
            live.errors += rulings.binding_errors(decision.errors, live.enforcing)
        # A tool server may well retry a serialization failure itself, and succeed.
        for call in calls if refusal.sqlstate[:2] != "40" else ():
            others = any(d.kept and d.changes and d.call is call for d in run.decisions)
            call.refusal = refusal.of_commit(decision, others_stand=others, certain=len(calls) == 1)
            call.refused_as = refusal.outcome
        if run.origin == "transaction":
            _end_lone_write(live, decision)
            context.opened(run)
        context.decided(run, decision)
        if run.origin == "transaction":
            context.ended(run)
        return refusal

    async def _return_approvals(self, decision: Decision) -> None:
        if decision.approvals:
            with suppress(Unavailable):  # then a person has to say yes again
                await self._context.store.return_approvals(decision.approvals)


def too_many_records(limit: int) -> Unjudged:
    return Unjudged(f"the run changes more than {limit:,} records (limits.run_records)")


async def settle(
    context: Context, live: LiveRun, lost: CommitLost, decision: Decision
) -> bool | None:
    """Whether a commit whose answer was lost took place. None, and an error, if nobody can tell."""
    committed = await context.database.transaction_committed(lost.xid)
    if committed is None:
        live.errors.append(Unjudged("the answer to a commit was lost, and PostgreSQL stayed away"))
    if not committed:
        return committed
    # After a crash PostgreSQL may give the id to another transaction. The evidence cannot lie,
    # and is worth a wait, since the same crash has cut the ledger's connections.
    deadline = time.monotonic() + _LEDGER_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(Unavailable):
            stored = await context.store.load_run(live.run.id)
            decisions = stored.decisions if stored else ()
            return any(d.id == decision.id and d.committed for d in decisions)
        await asyncio.sleep(0.1)
    return True


def _end_lone_write(live: LiveRun, decision: Decision) -> None:
    run = live.run
    run.ending, run.ended_at, run.committed = "completed", now(), decision.kept
    run.changes = NetChanges(decision.changes if decision.kept else ())
    run.decisions.append(decision)
    rulings.conclude(run, Judgement())
    run.decisions.pop()
