"""The part of the closed world that is judged at each commit: stray records and surplus inserts."""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

from statewatch.core.records import Change, Row
from statewatch.policy import statements
from statewatch.policy.bound import BoundRule
from statewatch.policy.inquiry import Inquiry
from statewatch.policy.rulebook import Binding, by_table
from statewatch.policy.rules import Policy, Rule
from statewatch.policy.wording import capped, record_order

TouchedView = Mapping[Hashable, Change | None]  # as `NetChanges.preview` gives it


def word_strays(inquiry: Inquiry, policy: Policy, strays: Sequence[Change]) -> None:
    word = partial(inquiry.wording.stray, policy)
    inquiry.judgement.findings += capped(strays, record_order, word)


def _counted(binding: Binding, touched: TouchedView) -> Iterator[tuple[Rule, Hashable, Change]]:
    """Each net change with each rule that limits inserts and may select it."""
    for record, change in touched.items():
        if change is None:
            continue
        for policy in binding.book.counting:
            world = binding.table(change.table).world(policy)
            if world.counts_inserts and binding.view(policy, change.table).shows(change):
                for bound in world.admitting(change):
                    if bound.rule.counts_inserts:
                        yield bound.rule, record, change


class Tallies:
    """What each rule with a limit may have selected so far, so that no commit goes over it all."""

    def __init__(self) -> None:
        self._by_rule: dict[Rule, dict[Hashable, Change]] = {}
        self._by_record: dict[Hashable, list[Rule]] = {}

    def keep(self, bindings: Sequence[Binding], touched: TouchedView) -> None:
        for record in touched:
            for rule in self._by_record.pop(record, ()):
                del self._by_rule[rule][record]
        for binding in bindings:
            for rule, record, change in _counted(binding, touched):
                self._by_rule.setdefault(rule, {})[record] = change
                self._by_record.setdefault(record, []).append(rule)

    def of(self, rule: Rule) -> Mapping[Hashable, Change]:
        return self._by_rule.get(rule, {})


class Strays:
    def __init__(self, inquiry: Inquiry, tallies: Tallies, touched: TouchedView) -> None:
        self._inquiry, self._tallies, self._touched = inquiry, tallies, touched
        self._groups = by_table(filter(None, touched.values()))
        self._strays: dict[Policy, list[Change]] = {}
        self._selected: dict[Rule, list[Change]] = {}  # in the whole run, by rules near their limit

    def judge(self, binding: Binding) -> None:
        for policy in binding.book.closed_early:
            for table, changes in self._groups.items():
                world, view = binding.table(table).world(policy), binding.view(policy, table)
                if view.hidden or len(world.open_ops) == 3:
                    continue
                undecided: dict[tuple[BoundRule, ...], list[Change]] = {}
                for change in changes:
                    if change.op not in world.open_ops:
                        bounds = world.admitting(change)
                        if all(b.needs_sql or b.problems for b in bounds) and view.shows(change):
                            undecided.setdefault(tuple(bounds), []).append(change)
                for candidates, subjects in undecided.items():
                    self._find_strays(binding, policy, candidates, subjects)
        if binding.book.counting:
            fresh: dict[Rule, list[Change]] = {}
            for rule, _, change in _counted(binding, self._touched):
                fresh.setdefault(rule, []).append(change)
            for rule, changes in fresh.items():
                if not rule.peers or rule is rule.peers[0]:
                    self._count(binding, rule, changes)

    def _find_strays(
        self, binding: Binding, policy: Policy, bounds: Sequence[BoundRule], changes: list[Change]
    ) -> None:
        inquiry = self._inquiry
        usable = tuple(
            bound
            for bound in bounds
            if not bound.problems and not inquiry.facts.unset(bound.where_params)
        )

        def unselected(strays: Sequence[Change]) -> None:
            # A rule that cannot be judged matters only for what no other rule selects.
            doubts = [bound for bound in bounds if strays and bound not in usable]
            for bound in doubts:
                inquiry.can_judge(bound.rule, bound)
            if strays and not doubts:
                self._strays.setdefault(policy, []).extend(strays)

        if not usable:
            unselected(changes)
            return
        statement = binding.once(("none", usable), partial(statements.chosen, usable, False))
        first, *others = (bound.rule for bound in usable)
        inquiry.ask(first, statement, lambda r: unselected(_pick(changes, r)), changes, also=others)

    def _count(self, binding: Binding, rule: Rule, fresh: Sequence[Change]) -> None:
        most, earlier = _limit(rule), self._tallies.of(rule)
        if len(earlier) + len(fresh) <= most:
            return
        known = {id(earlier[record]) for record in self._touched if record in earlier}
        again = {id(self._touched[record]) for record in self._touched if record in earlier}
        inserts = [c for c in fresh if c.before is None and id(c) not in again]
        if not inserts or len(earlier) - len(known) + len(fresh) <= most:
            return

        def count_all() -> None:
            if rule not in self._selected:
                found = self._selected[rule] = []
                others = [change for change in earlier.values() if id(change) not in known]
                self._select(binding, rule, [*others, *fresh], found.extend)

        self._select(binding, rule, inserts, lambda found: count_all() if found else None)

    def _select(
        self,
        binding: Binding,
        rule: Rule,
        changes: Sequence[Change],
        then: Callable[[Sequence[Change]], None],
    ) -> None:
        for table, subjects in by_table(changes).items():
            bound = binding.rule(rule, table)
            if not bound.needs_sql and not bound.problems:
                then(subjects)
            elif bound.problems or self._inquiry.facts.unset(bound.where_params):
                self._inquiry.can_judge(rule, bound)
            else:
                statement = binding.once(("any", bound), partial(statements.chosen, [bound], True))
                read = partial(lambda given, rows: then(_pick(given, rows)), subjects)
                self._inquiry.ask(rule, statement, read, subjects)

    def conclude(self) -> None:
        for policy, strays in self._strays.items():
            word_strays(self._inquiry, policy, strays)
        for rule, selected in self._selected.items():
            if len(selected) > _limit(rule):
                finding = self._inquiry.wording.surplus(rule, selected, _limit(rule))
                self._inquiry.judgement.findings.append(finding)


def _limit(rule: Rule) -> int:
    return sum(sys.maxsize if peer.most is None else peer.most for peer in rule.peers or [rule])


def _pick(changes: Sequence[Change], rows: Sequence[Row]) -> list[Change]:
    return [changes[int(row[0] or 0) - 1] for row in rows]
