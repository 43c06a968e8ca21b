"""The part of the closed world that is judged at each commit: stray records and surplus inserts."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

from statewatch.core.records import Catalog, Change, Row, Table
from statewatch.policy import statements
from statewatch.policy.bound import BoundRule
from statewatch.policy.coalitions import Coalition, Member
from statewatch.policy.inquiry import Groups, Inquiry
from statewatch.policy.rulebook import Binding, by_table
from statewatch.policy.rules import Policy, Rule
from statewatch.policy.wording import capped, record_order

TouchedView = Mapping[Hashable, Change | None]  # as `NetChanges.preview` gives it


def word_strays(inquiry: Inquiry, policy: Policy, strays: Sequence[Change]) -> None:
    """With intents, a policy may be in several coalitions, and only the first objects."""
    if inquiry.facts.run.intent_lists:
        strays = [change for change in strays if id(change) not in inquiry.strays]
        inquiry.strays.update(map(id, strays))
    word = partial(inquiry.wording.stray, policy)
    inquiry.judgement.findings += capped(strays, record_order, word)


def _counted(
    binding: Binding, policies: Sequence[Policy], touched: TouchedView
) -> Iterator[tuple[Rule, Hashable, Change]]:
    """Each net change with each rule that limits inserts and may select it."""
    for record, change in touched.items():
        if change is None:
            continue
        for policy in policies:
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
            for rule, record, change in _counted(binding, binding.book.counting, touched):
                self._by_rule.setdefault(rule, {})[record] = change
                self._by_record.setdefault(record, []).append(rule)

    def of(self, rule: Rule) -> Mapping[Hashable, Change]:
        return self._by_rule.get(rule, {})


class Strays:
    """One coalition at one commit. Call `judge`, settle the inquiry, then call `conclude`."""

    def __init__(
        self,
        inquiry: Inquiry,
        coalition: Coalition,
        catalog: Catalog,
        tallies: Tallies,
        touched: TouchedView,
    ) -> None:
        self._inquiry, self._coalition, self._tallies = inquiry, coalition, tallies
        self._touched = touched
        self._bindings = {policy: book.bind(catalog) for book, policy, _ in coalition.members}
        self._strays: list[Change] = []
        self._selected: dict[Rule, list[Change]] = {}  # in the whole run, by rules near their limit
        # Of those, how many the rules of other intents can take off each.
        self._relief: Counter[Rule] = Counter()

    def judge(self, groups: Groups) -> None:
        if not self._coalition.speaker.holds_runs:
            for table, changes in groups.items():
                self._judge_table(table, changes)
        for member in self._coalition.members:
            if member.policy in self._coalition.binding and member.policy in member.book.counting:
                fresh: dict[Rule, list[Change]] = {}
                binding = self._bindings[member.policy]
                for rule, _, change in _counted(binding, [member.policy], self._touched):
                    fresh.setdefault(rule, []).append(change)
                for rule, changes in fresh.items():
                    if not rule.peers or rule is rule.peers[0]:
                        self._count(member, rule, changes)

    def _judge_table(self, table: Table, changes: Sequence[Change]) -> None:
        worlds = [binding.table(table).world(policy) for policy, binding in self._bindings.items()]
        views = [binding.view(policy, table) for policy, binding in self._bindings.items()]
        open_ops = {op for world in worlds for op in world.open_ops}
        if len(open_ops) == 3 or any(view.hidden for view in views):
            return
        undecided: dict[tuple[BoundRule, ...], list[Change]] = {}
        for change in changes:
            if change.op not in open_ops:
                bounds = tuple(bound for world in worlds for bound in world.admitting(change))
                takes_sql = all(bound.needs_sql or bound.problems for bound in bounds)
                if takes_sql and all(view.shows(change) for view in views):
                    undecided.setdefault(bounds, []).append(change)
        for bounds, subjects in undecided.items():
            usable = [bound for bound in bounds if self._is_usable(bound)]
            self._find_strays(usable, [bound for bound in bounds if bound not in usable], subjects)

    def _is_usable(self, bound: BoundRule) -> bool:
        lack = self._inquiry.facts.lack(bound.rule.policy, bound.selector.where)
        return not bound.problems and not lack

    def _find_strays(
        self, usable: Sequence[BoundRule], unusable: Sequence[BoundRule], changes: Sequence[Change]
    ) -> None:
        """Ask one policy after another about what those before it have not selected."""
        if not changes:
            return
        if not usable:
            # A rule that cannot be judged matters only for what no other rule selects.
            for bound in unusable:
                self._inquiry.can_judge(bound.rule, bound)
            if not unusable:
                self._strays += changes
            return
        policy = usable[0].rule.policy
        asked = tuple(bound for bound in usable if bound.rule.policy is policy)

        def go_on(rows: list[Row]) -> None:
            self._find_strays(usable[len(asked) :], unusable, _pick(changes, rows))

        build = partial(statements.chosen, asked, False)
        statement = self._bindings[policy].once(("none", asked), build)
        first, *others = (bound.rule for bound in asked)
        self._inquiry.ask(first, statement, go_on, changes, also=others)

    def _count(self, member: Member, rule: Rule, fresh: Sequence[Change]) -> None:
        most, earlier = _limit(rule), self._tallies.of(rule)
        if len(earlier) + len(fresh) <= most:
            return
        known = {id(earlier[record]) for record in self._touched if record in earlier}
        again = {id(self._touched[record]) for record in self._touched if record in earlier}
        inserts = [c for c in fresh if c.before is None and id(c) not in again]
        if not inserts or len(earlier) - len(known) + len(fresh) <= most:
            return

        def count(selected: Sequence[Change]) -> None:
            self._selected[rule] += selected
            self._find_relief(member, rule, selected)

        def count_all() -> None:
            if rule not in self._selected:
                self._selected[rule] = []
                others = [change for change in earlier.values() if id(change) not in known]
                self._select(rule, [*others, *fresh], count)

        self._select(rule, inserts, lambda found: count_all() if found else None)

    def _find_relief(self, member: Member, rule: Rule, selected: Sequence[Change]) -> None:
        """Another intent that asks for the same kind of record may be who it is for."""

        def relieve(rival: Rule, its: Sequence[Change]) -> None:
            most = len(its) if rival.most is None or rival.conditional else rival.most
            self._relief[rule] += min(len(its), most)

        for _, policy, intent in self._coalition.members:
            if member.intent is None or intent in (None, member.intent):
                continue
            binding, admitted = self._bindings[policy], defaultdict(list)
            for change in selected:
                for bound in binding.table(change.table).world(policy).admitting(change):
                    if bound.rule.is_counted:
                        admitted[bound.rule].append(change)
            for rival, changes in admitted.items():
                if rival.conditional:  # what it selects is known only at the end
                    relieve(rival, changes)
                else:
                    self._select(rival, changes, partial(relieve, rival))

    def _select(
        self, rule: Rule, changes: Sequence[Change], then: Callable[[Sequence[Change]], None]
    ) -> None:
        binding = self._bindings[rule.policy]
        for table, subjects in by_table(changes).items():
            bound = binding.rule(rule, table)
            if not bound.needs_sql and not bound.problems:
                then(subjects)
            elif not self._is_usable(bound):
                self._inquiry.can_judge(rule, bound)
            else:
                statement = binding.once(("any", bound), partial(statements.chosen, [bound], True))
                read = partial(lambda given, rows: then(_pick(given, rows)), subjects)
                self._inquiry.ask(rule, statement, read, subjects)

    def conclude(self) -> None:
        if self._strays:
            word_strays(self._inquiry, self._coalition.speaker, self._strays)
        for rule, selected in self._selected.items():
            if len(selected) - self._relief[rule] > _limit(rule):
                finding = self._inquiry.wording.surplus(rule, selected, _limit(rule))
                self._inquiry.judgement.findings.append(finding)


def _limit(rule: Rule) -> int:
    return sum(sys.maxsize if peer.most is None else peer.most for peer in rule.peers or [rule])


def _pick(changes: Sequence[Change], rows: Sequence[Row]) -> list[Change]:
    return [changes[int(row[0] or 0) - 1] for row in rows]
