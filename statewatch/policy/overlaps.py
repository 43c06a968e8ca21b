"""Judging records that someone else changed between two of a run's commits.

What the run did to such a record can often be read in two ways. Both are judged, and a policy that
is met in only one of them cannot be judged.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence

from statewatch.core.model import Finding, Unjudged
from statewatch.core.netting import NetChanges
from statewatch.core.records import Change, OverlapKind
from statewatch.policy.bound import Tie
from statewatch.policy.inquiry import Inquiry
from statewatch.policy.reader import Judgement
from statewatch.policy.rulebook import Binding
from statewatch.policy.rules import Rule

JudgingNet = Callable[[Iterable[Change]], Awaitable[Judgement]]

_EDITED = (OverlapKind.EDITED, OverlapKind.PERHAPS_UNDONE)
# Each of these is another reading of the net changes, by the overlaps that it reads otherwise.
_AS_FOUND = (OverlapKind.THEIRS, OverlapKind.REPLACED, *_EDITED)
_AT_THE_LEAST = (OverlapKind.PERHAPS_UNDONE, OverlapKind.TOPPED_UP)
_AS_WRITTEN = (OverlapKind.SUMMED,)


class Overlaps:
    def __init__(self, net: NetChanges, bindings: Sequence[Binding]) -> None:
        self._net, self._bindings = net, bindings
        self._shared = [change for change in net if change.overlaps] + net.cancelled()
        self._superseded = net.superseded()

    def fail_readers_of_lost_values(self, inquiry: Inquiry) -> None:
        """Where edits are mixed, no value is what the run's own edits began with."""
        for change in self._shared:
            lost = _columns(change, _EDITED)
            for binding in self._bindings if lost else ():
                for rule in binding.book.rules:
                    if read := sorted(_old_columns_read(binding, rule, change) & set(lost)):
                        inquiry.fail(rule, _reason(f"{change.table.name}.{read[0]}"))

    async def weigh(self, judgement: Judgement, judging: JudgingNet) -> None:
        """Turn what depends on the reading into errors."""
        if not (self._shared or self._superseded):
            return
        cancelled = {c for change in self._net.cancelled() for c in _columns(change, _AS_WRITTEN)}
        if cancelled and judgement.findings:
            self._accept_written_values(
                judgement, await self._read(_AS_WRITTEN, judging), cancelled
            )
        if self._has(_AS_FOUND):
            other = await self._read(_AS_FOUND, judging)
            judgement.errors += [error for error in other.errors if error not in judgement.errors]
            self._doubt(judgement, _in_other_policies(other.findings, judgement.findings))
            self._doubt(judgement, _in_other_policies(judgement.findings, other.findings))
        if judgement.findings and (self._superseded or self._has(_AT_THE_LEAST)):
            other = await self._read(_AT_THE_LEAST, judging)
            self._doubt(judgement, _in_other_policies(judgement.findings, other.findings))

    def _has(self, kinds: Collection[OverlapKind]) -> bool:
        return any(_columns(change, kinds) for change in self._shared)

    async def _read(self, kinds: Collection[OverlapKind], judging: JudgingNet) -> Judgement:
        left_out = set(map(id, self._superseded)) if kinds is _AT_THE_LEAST else set()
        changes = [
            _reread(change, kinds) if change.overlaps else change
            for change in (*self._net, *self._net.cancelled())
            if id(change) not in left_out
        ]
        return await judging(filter(Change.changes_something, changes))

    def _accept_written_values(
        self, judgement: Judgement, as_written: Judgement, cancelled: set[str]
    ) -> None:
        """`values` asks what the run last wrote, even if its steps add up to nothing."""
        broken = {(error.policy, error.rule) for error in as_written.errors}
        broken |= {(finding.policy, finding.rule) for finding in as_written.findings}
        met = {
            (rule.policy.name, rule.name)
            for binding in self._bindings
            for rule in binding.book.owed
            if not cancelled.isdisjoint(rule.values)
        } - broken
        judgement.findings = [
            finding
            for finding in judgement.findings
            if finding.kind != "missing" or (finding.policy, finding.rule) not in met
        ]

    def _doubt(self, judgement: Judgement, findings: Sequence[Finding]) -> None:
        doubted = dict.fromkeys((finding.policy, finding.rule) for finding in findings)
        judgement.findings = [f for f in judgement.findings if (f.policy, f.rule) not in doubted]
        columns = {f"{c.table.name}.{name}" for c in self._shared for name in c.overlaps or ()}
        columns |= {f"a record of {change.table.name}" for change in self._superseded}
        reason = _reason(", ".join(sorted(columns)[:5]))
        for policy, rule in doubted:
            message = f"Rule {rule} of policy {policy} cannot be judged: {reason}."
            judgement.errors.append(Unjudged(message, policy, rule))


def _reason(columns: str) -> str:
    return f"someone else changed {columns} between the run's commits, and the result depends on it"


def _columns(change: Change, kinds: Collection[OverlapKind]) -> list[str]:
    overlaps, known = change.overlaps or {}, change.table.positions
    return [name for name, overlap in overlaps.items() if overlap.kind in kinds and name in known]


def _reread(change: Change, kinds: Collection[OverlapKind]) -> Change:
    before, after = list(change.before or change.row), list(change.row)
    for name in _columns(change, kinds):
        at, (kind, other) = change.table.positions[name], (change.overlaps or {})[name]
        if kind is OverlapKind.THEIRS:
            before[at] = after[at] = other
        elif kind is OverlapKind.TOPPED_UP:
            after[at] = other
        elif kinds is _AT_THE_LEAST:
            before[at] = after[at]
        else:
            before[at] = other
    return Change(change.table, change.before and tuple(before), change.after and tuple(after))


def _in_other_policies(findings: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    """The findings of those policies that have none among `others`."""
    failing = {finding.policy for finding in others}
    return [finding for finding in findings if finding.policy not in failing]


def _old_columns_read(binding: Binding, rule: Rule, change: Change) -> set[str]:
    """By a rule that is judged on net changes, if it may select this one."""
    if rule.section not in ("expect", "allow") and not rule.at_end:
        return set()
    images = {image for image, tie in _ties(binding, rule, change) if tie.admits(change)}
    picking = rule.for_each.where if rule.for_each else None
    return {
        name
        for expression in rule.expressions
        for image, name in expression.columns
        if ("each_old" if expression is picking and image == "old" else image) in images
    }


def _ties(binding: Binding, rule: Rule, change: Change) -> Iterator[tuple[str, Tie]]:
    if rule.selector and binding.selects(rule.selector, change.table):
        yield "old", binding.rule(rule, change.table)
    if rule.for_each and binding.selects(rule.for_each, change.table):
        yield "each_old", binding.each(rule, change.table)
