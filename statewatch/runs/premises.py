"""What a held run's commits were allowed on, checked again before the run really commits.

A rule that reads live tables held when its commit was judged, but the run's changes stay invisible
until its end, and others may change those tables meanwhile. The run's own later changes must not
count against it, as they would not in a plain run. So the premises are looked at before and after
each of its transactions: one that breaks in between, by a table that it wrote, is its own doing.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from statewatch.core import jsontext
from statewatch.core.errors import QueryFailed
from statewatch.core.model import ApprovalNeed, Call, Finding, Unjudged
from statewatch.core.records import Change
from statewatch.policy import Judge
from statewatch.policy.reader import Guessing, Judgement, Query, Reader

Objection = Finding | ApprovalNeed


@dataclass(eq=False)
class _Premise:
    """One kept commit, with a judge that sees the run as it was then."""

    judge: Judge
    changes: Sequence[Change]
    call: Call | None
    # They find no row while nothing is amiss, which spares asking the judge.
    queries: Sequence[Query]
    # The objections that were known at the commit.
    known: set[Hashable]
    # Those that the run itself has caused since, for as long as they stand.
    caused: set[Hashable] = field(default_factory=set)
    # The objections that stood when the run's current transaction began.
    standing: set[Hashable] = field(default_factory=set)


# Of each premise that no longer holds without objection, what the judge says now.
Rechecked = dict[_Premise, Judgement]


class Premises:
    def __init__(self) -> None:
        self._premises: list[_Premise] = []

    def __bool__(self) -> bool:
        return bool(self._premises)

    async def add(
        self,
        judge: Judge,
        changes: Sequence[Change],
        call: Call | None,
        judgement: Judgement,
        make_room: Callable[[int], bool],
    ) -> bool:
        """Before the changes count among the run's. False if there is no room for the premise."""
        as_then, guessing = judge.frozen(), Guessing()
        await as_then.again(changes, guessing, call)
        size = sum(len(param or "") for query in guessing.queries for param in query.params)
        if not make_room(size):
            return False
        if guessing.queries:
            known = set(_objections(judgement))
            self._premises.append(_Premise(as_then, changes, call, guessing.queries, known))
        return True

    async def recheck(self, reader: Reader) -> Rechecked:
        return {
            premise: await premise.judge.again(premise.changes, reader, premise.call)
            for premise in await self._suspects(reader)
        }

    async def recheck_after(self, changes: Sequence[Change], reader: Reader) -> Rechecked | None:
        """Inside a transaction that is about to be kept. None if it cannot have touched them."""
        written = {change.table for change in changes}
        if self._premises and self._premises[-1].judge.may_go_stale_by(written):
            return await self.recheck(reader)
        return None

    def transaction_began(self, rechecked: Rechecked) -> None:
        for premise in self._premises:
            premise.standing = set(_objections(rechecked.get(premise, Judgement())))
            premise.caused &= premise.standing

    def transaction_kept(self, rechecked: Rechecked | None, changes: Sequence[Change]) -> None:
        """`rechecked` is what `recheck_after` gave."""
        if rechecked is None:
            return
        written = {change.table for change in changes}
        for premise in self._premises:
            objections = _objections(rechecked.get(premise, Judgement()))
            premise.caused &= objections.keys()
            for name, objection in objections.items():
                is_new = name not in premise.standing
                if is_new and premise.judge.may_read(objection.policy, objection.rule, written):
                    premise.caused.add(name)

    async def broken(self, reader: Reader) -> Judgement:
        """What others have made untrue."""
        broken = Judgement()
        for premise, judgement in (await self.recheck(reader)).items():
            broken.errors += judgement.errors
            for objection in _unexcused(judgement, premise.known | premise.caused):
                if isinstance(objection, Finding):
                    broken.findings.append(objection)
                else:
                    broken.errors.append(_never_approved(objection))
        return broken

    async def _suspects(self, reader: Reader) -> list[_Premise]:
        """Those of whose queries one finds a row, asked in one round trip."""
        queries = [query for premise in self._premises for query in premise.queries]
        try:
            results = iter(await reader.read(queries) if queries else ())
        except QueryFailed:
            return self._premises  # the judge will say which rule it was
        return [
            premise
            for premise in self._premises
            if sum(len(next(results)) for _ in premise.queries)
        ]


def _objections(judgement: Judgement) -> dict[Hashable, Objection]:
    """By a name that is the same whenever that rule objects to that record."""
    named: dict[Hashable, Objection] = {}
    for finding in judgement.findings:
        key = jsontext.dumps(finding.key, sort_keys=True)
        named[finding.policy, finding.rule, finding.table, key, finding.column] = finding
    for need in judgement.approvals:
        named[need.policy, need.rule, need.fingerprint] = need
    return named


def _unexcused(judgement: Judgement, excused: Collection[Hashable]) -> Iterator[Objection]:
    for name, objection in _objections(judgement).items():
        if name not in excused:
            yield objection


def _never_approved(need: ApprovalNeed) -> Unjudged:
    text = (
        f"Rule {need.rule} of policy {need.policy} has come to need an approval since the commit."
    )
    return Unjudged(text, need.policy, need.rule)
