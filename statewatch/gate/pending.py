"""How a commit travels between the engine's yes and PostgreSQL's.

The judge's queries find no rows when all is well. So it is asked on that guess, and if it has no
objection, its queries travel with the COMMIT and stop it should one find a row. That saves most
commits a round trip.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from statewatch.core.errors import QueryFailed, Unavailable
from statewatch.core.records import Row
from statewatch.gate.judged import CommitLost, GatedTransaction
from statewatch.gate.services import Services
from statewatch.policy.reader import Guessing, Judgement, Query, Reader
from statewatch.runs.attribution import Claim
from statewatch.runs.ports import Captured, Evidence, Fate, Judging
from statewatch.runs.refusals import Refusal

_LEDGER_PATIENCE_SECONDS = 10


class Committer:
    """Reads in a transaction and commits it, finding out its fate if the answer is lost."""

    def __init__(self, services: Services, transaction: GatedTransaction) -> None:
        self._services, self._transaction = services, transaction
        self.found_rows = False  # whether a query has returned any
        self.lost: CommitLost | None = None

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        results = await self._transaction.read(queries)
        self.found_rows |= any(results)
        return results

    async def lock(self, keys: Sequence[str]) -> None:
        await self._transaction.lock(keys)

    async def commit(self, evidence: Evidence | None, provided: Sequence[Query] = ()) -> Fate:
        try:
            entries = evidence.entries if evidence else b""
            went_through = await self._transaction.commit(entries, provided)
        except CommitLost as lost:
            self.lost = lost
            self._services.failures.lost()
            return await self._fate_of(lost, evidence) if evidence else Fate.UNKNOWN
        if went_through and evidence:
            self._services.failures.succeeded()
        return Fate.COMMITTED if went_through else Fate.LOOK_AGAIN

    async def _fate_of(self, lost: CommitLost, evidence: Evidence) -> Fate:
        committed = await self._services.database.transaction_committed(lost.xid)
        if committed is None:
            return Fate.UNKNOWN
        return await self._fate_by_ledger(evidence) if committed else Fate.FAILED

    async def _fate_by_ledger(self, evidence: Evidence) -> Fate:
        """After a crash PostgreSQL may give a transaction's id to another. The evidence cannot
        lie, and is worth a wait, since the same crash has cut the ledger's connections."""
        deadline = time.monotonic() + _LEDGER_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                stored = await self._services.runs.context.store.load_run(evidence.run_id)
                decisions = stored.decisions if stored else ()
                entered = {each.id for each in decisions if each.committed}
                return Fate.COMMITTED if evidence.decision_id in entered else Fate.FAILED
            await asyncio.sleep(0.1)
        return Fate.UNKNOWN


class Proposal:
    """A client's commit, as the engine's `PendingCommit`."""

    def __init__(
        self, services: Services, transaction: GatedTransaction, captured: Captured
    ) -> None:
        self.captured = captured
        self.in_held_run, self.xid = transaction.is_visit, transaction.xid
        self._services, self._transaction = services, transaction
        self._committer = Committer(services, transaction)
        self._may_guess = not captured.blind_spots
        self._guessed: Sequence[Query] = ()  # what the latest judgement took for granted
        self._failure: QueryFailed | None = None

    async def submit(self, claim: Claim) -> Refusal | None:
        """Raises QueryFailed if the commit failed, and CommitLost if the connection did."""
        refusal = await self._services.runs.propose(claim, self)
        if trouble := self._failure or self._committer.lost:
            raise trouble
        return refusal

    @property
    def reader(self) -> Reader:
        return self._transaction

    async def judged(self, judging: Judging, policy_digest: str) -> Judgement:
        services = self._services
        if self._may_guess and services.disappointing_policies != policy_digest:
            self._may_guess = False
            guessing = Guessing(self._transaction)
            judgement = await judging(guessing)
            if judgement.is_clear or not guessing.queries:
                self._guessed = guessing.queries
                return judgement
        self._guessed = ()
        judgement = await judging(self._committer)
        services.disappointing_policies = policy_digest if self._committer.found_rows else None
        return judgement

    async def commit(self, evidence: Evidence | None) -> Fate:
        try:
            return await self._committer.commit(evidence, self._guessed)
        except QueryFailed as failure:
            self._failure = failure
            return Fate.FAILED
