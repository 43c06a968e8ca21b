"""Judging changes of which some values are not known, for lack of REPLICA IDENTITY FULL.

A rule that reads none of those is judged as ever. Any other is an error, never a guess.
"""

from collections.abc import Callable, Iterable, Sequence

from statewatch.core.model import Finding, Unjudged
from statewatch.core.records import UNKNOWN, Change
from statewatch.policy.bound import Tie
from statewatch.policy.expressions import WHOLE_ROW
from statewatch.policy.inquiry import Inquiry
from statewatch.policy.reader import Judgement
from statewatch.policy.rulebook import Binding, by_table
from statewatch.policy.rules import CLOSED_WORLD, Rule

_IMAGES = {"old": "before", "new": "after", "each": "row", "each_old": "before"}


def reads_unknown(tie: Tie, change: Change) -> bool:
    """Whether a rule's selector or `for_each` lacks a value of a change that its `key` may mean."""
    rule, selector, positions = tie.rule, tie.selector, change.table.positions
    if not _is_partial(change):
        return False
    if any(
        change.row[k.position] != UNKNOWN and not k.matches(change.row[k.position]) for k in tie.key
    ):
        return False
    is_subject = selector is rule.selector
    own = ("old", "new") if is_subject else ("each", "each_old")
    read = {pair for e in rule.expressions for pair in e.columns if pair[0] in own}
    if selector.where and not is_subject:
        read |= selector.where.columns
    compared = [*rule.values, *rule.computed] if is_subject else []
    read.update(("each", name) for name in [*selector.key, *compared])
    for image, name in read:
        row = getattr(change, _IMAGES[image]) or ()
        if name == WHOLE_ROW and UNKNOWN in row:
            return True
        if row and name in positions and row[positions[name]] == UNKNOWN:
            return True
    return False


class Unknowns:
    def __init__(self, changes: Iterable[Change], bindings: Sequence[Binding]) -> None:
        self._groups = by_table(c for c in changes if c.attributed and _is_partial(c))
        self._bindings = bindings if self._groups else ()

    def fail_readers(self, inquiry: Inquiry, is_due: Callable[[Rule], bool]) -> None:
        for binding in self._bindings:
            for rule in binding.book.rules:
                for table, changes in self._groups.items():
                    ties: list[Tie] = []
                    if rule.selector and binding.selects(rule.selector, table):
                        ties.append(binding.rule(rule, table))
                    if rule.for_each and binding.selects(rule.for_each, table):
                        ties.append(binding.each(rule, table))
                    lacks = any(_lacks(tie, changes) for tie in ties)
                    if rule.reads_changes or (lacks and is_due(rule)):
                        inquiry.fail(rule, _reason(table.name))

    def doubt_strays(self, judgement: Judgement) -> None:
        """An unknown value looks changed, and may well not be."""
        if not self._groups:
            return
        for finding in [each for each in judgement.findings if self._is_doubtful(each)]:
            judgement.findings.remove(finding)
            text = (
                f"Policy {finding.policy} cannot tell which columns were changed: "
                f"{_reason(finding.table or '')}."
            )
            if (error := Unjudged(text, finding.policy, finding.rule)) not in judgement.errors:
                judgement.errors.append(error)

    def _is_doubtful(self, finding: Finding) -> bool:
        table = next((table for table in self._groups if table.name == finding.table), None)
        if table is None or finding.kind != "extra":
            return False
        if finding.rule != CLOSED_WORLD:
            return finding.column is not None
        # It may have changed nothing but what is ignored, or be what a rule's `key` means.
        return any(
            binding.view(policy, table).ignored
            or (
                rule.selector
                and binding.selects(rule.selector, table)
                and _lacks(binding.rule(rule, table), self._groups[table])
            )
            for binding in self._bindings
            for policy in binding.book.closed
            for rule in policy.rules
            if policy.name == finding.policy
        )


def _lacks(tie: Tie, changes: Iterable[Change]) -> bool:
    ops = tie.selector.ops
    return any(reads_unknown(tie, change) for change in changes if not ops or change.op in ops)


def _is_partial(change: Change) -> bool:
    return UNKNOWN in (change.before or ()) or UNKNOWN in (change.after or ())


def _reason(table: str) -> str:
    return f"the WAL lacks values of {table}, which REPLICA IDENTITY FULL would put there"
