"""The `expect` and `allow` rules of one policy, judged on a run's net changes."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from statewatch.core import values
from statewatch.core.pacing import paced
from statewatch.core.records import Change, Row, Table
from statewatch.policy import statements
from statewatch.policy.bound import BoundRule, Tie
from statewatch.policy.facts import CALLS
from statewatch.policy.guards import word_breaches
from statewatch.policy.inquiry import EachPart, Groups, Inquiry
from statewatch.policy.rulebook import Binding
from statewatch.policy.rules import Policy, Rule, is_glob
from statewatch.policy.sharing import Demand, Selected, share_among_peers
from statewatch.policy.upkeep import is_upkeep
from statewatch.policy.wording import capped, record_order

Instance = tuple[Tie | None, str]  # one repetition of a rule: its `for_each` table and row
_ONLY: Instance = (None, "")


class Account(NamedTuple):
    """What one policy makes of a change that it sees, and does not wholly account for."""

    rule: Rule | None  # one that selects it, if any does
    columns: Collection[int]  # those of an update that none of its rules names


class Expectations:
    """Call `select`, `look_for_untouched` and `conclude`, settling between."""

    def __init__(self, inquiry: Inquiry, binding: Binding, policy: Policy, groups: Groups) -> None:
        self._inquiry, self._binding, self._policy = inquiry, binding, policy
        self._groups = groups
        self._visible: dict[Table, list[Change]] = {}  # those of them that the policy sees
        self._candidates: dict[BoundRule, list[Change]] = {}
        self._parts: dict[Rule, list[EachPart]] = {}
        self._matches: dict[Rule, dict[Instance, dict[int, Selected]]] = {}
        self._untouched: Counter[tuple[Rule, Instance]] = Counter()

    @property
    def exercised(self) -> list[Rule]:
        return [rule for rule, found in self._matches.items() if any(found.values())]

    async def select(self) -> None:
        for table, changes in self._groups.items():
            view = self._binding.view(self._policy, table)
            self._visible[table] = [change async for change in paced(changes) if view.shows(change)]
            world = self._binding.table(table).world(self._policy)
            async for change in paced(self._visible[table]):
                for bound in world.admitting(change):
                    self._candidates.setdefault(bound, []).append(change)
        for rule in self._binding.book.owed:
            if rule.policy is self._policy and self._inquiry.can_judge(rule) and rule.least:
                self._find_instances(rule)
        for bound, changes in self._candidates.items():
            if self._inquiry.can_judge(bound.rule, bound):
                await self._match(bound, changes)

    def _each_parts(self, rule: Rule) -> list[EachPart]:
        if rule not in self._parts:
            self._parts[rule] = self._inquiry.each_parts(self._binding, rule, lambda: self._visible)
        return self._parts[rule]

    def _find_instances(self, rule: Rule) -> None:
        found = self._matches.setdefault(rule, {})
        if not rule.conditional:
            found[_ONLY] = {}
            return

        def read(tie: Tie | None, rows: list[Row]) -> None:
            for (instance,) in rows:
                found.setdefault((tie, instance or ""), {})

        for tie, each in self._each_parts(rule):
            build = partial(statements.instances, rule, tie)
            statement = self._binding.once(("instances", rule, tie), build)
            self._inquiry.ask(rule, statement, partial(read, tie), each=each)

    async def _match(self, bound: BoundRule, changes: list[Change]) -> None:
        rule = bound.rule
        found = self._matches.setdefault(rule, {})
        if not (bound.needs_sql or rule.conditional or rule.check or bound.compared):
            matches = {
                id(c): Selected(bound, c, bound.faults(c) if bound.values else ())
                async for c in paced(changes)
            }
            found.setdefault(_ONLY, {}).update(matches)
            return

        def read(tie: Tie | None, rows: list[Row]) -> None:
            for row in rows:
                change = changes[int(row[0] or 0) - 1]
                match = Selected(bound, change, bound.faults(change, row[2:]))
                found.setdefault((tie, row[1] or ""), {})[id(change)] = match

        for tie, each in self._each_parts(rule):
            build = partial(statements.selected, rule, bound, tie, False)
            statement = self._binding.once(("selected", bound, tie, False), build)
            self._inquiry.ask(rule, statement, partial(read, tie), changes, each)

    def look_for_untouched(self) -> None:
        for rule, found in self._matches.items():
            if not rule.accepts_untouched or rule in self._inquiry.failed:
                continue
            if rule.selector and any(len(matches) < rule.least for matches in found.values()):
                for table in self._binding.all_tables(rule.selector):
                    bound = self._binding.rule(rule, table)
                    if not table.virtual and self._inquiry.can_judge(rule, bound):
                        self._read_live(bound)

    def _read_live(self, bound: BoundRule) -> None:
        rule, table = bound.rule, bound.table
        touched = [
            change
            for other, changes in self._visible.items()
            if other.name == table.name
            for change in changes
            if change.after is not None
        ]
        written = Counter(change.identity for change in touched)

        def read(tie: Tie | None, rows: list[Row]) -> None:
            seen: Counter[object] = Counter()
            for row in rows:
                record = values.parse_record(row[0] or "")
                live, instance = Change(table, record, record), (tie, row[1] or "")
                seen[instance, live.identity] += 1
                untouched = seen[instance, live.identity] > written[live.identity]
                if untouched and not bound.faults(live, row[2:]):
                    self._untouched[rule, instance] += 1

        for tie, each in self._each_parts(rule):
            build = partial(statements.live_records, bound, tie)
            statement = self._binding.once(("live", bound, tie), build)
            self._inquiry.ask(rule, statement, partial(read, tie), touched, each)

    def demands(self, intent: int) -> list[Demand]:
        return [
            Demand(rule, selected, intent)
            for rule, found in self._matches.items()
            if rule not in self._inquiry.failed
            for selected in found.values()
        ]

    def conclude(self, *, worded: bool) -> None:
        """Settle what each rule selects and, if `worded`, report the rules that are not met."""
        failed = self._inquiry.failed
        self._matches = {rule: found for rule, found in self._matches.items() if rule not in failed}
        for rule in list(self._matches):
            if rule.peers and rule is rule.peers[0] and failed.isdisjoint(rule.peers):
                offered = [self._matches.setdefault(peer, {}) for peer in rule.peers]
                selected = [found.setdefault(_ONLY, {}) for found in offered]
                share_among_peers(list(map(Demand, rule.peers, selected)))
        for rule, found in self._matches.items():
            if worded and failed.isdisjoint(rule.peers):
                self._word_rule(rule, found)

    def _word_rule(self, rule: Rule, found: dict[Instance, dict[int, Selected]]) -> None:
        inquiry, wording = self._inquiry, self._inquiry.wording
        matches = [match for selected in found.values() for match in selected.values()]
        word_breaches(inquiry, rule, [(m.change, fault) for m in matches for fault in m.faults])
        counts = {
            instance: len(selected) + self._untouched[rule, instance]
            for instance, selected in found.items()
        }
        order, label = partial(self._instance_order, rule), partial(self._label, rule)
        if short := [instance for instance, count in counts.items() if count < rule.least]:
            tables = self._binding.all_tables(rule.selector) if rule.selector else []
            if rule.selector and not any(map(is_glob, rule.selector.tables)):
                tables = self._binding.named_tables(rule.selector)  # without their heirs
            bound = self._binding.rule(rule, tables[0]) if len(tables) == 1 else None
            inquiry.judgement.findings += capped(
                short, order, lambda one: wording.missing(rule, bound, counts[one], label(one))
            )
        if (most := rule.most) is not None:
            over = {i: [m.change for m in s.values()] for i, s in found.items() if len(s) > most}
            inquiry.judgement.findings += capped(
                list(over), order, lambda one: wording.surplus(rule, over[one], most, label(one))
            )

    def _each(self, rule: Rule, instance: Instance) -> Change | None:
        tie, number = instance
        return dict(self._each_parts(rule))[tie][int(number) - 1] if tie else None

    def _instance_order(self, rule: Rule, instance: Instance) -> list[tuple[int, str]]:
        each = self._each(rule, instance)
        return record_order(each) if each else [(len(instance[1]), instance[1])]

    def _label(self, rule: Rule, instance: Instance) -> str:
        wording, each = self._inquiry.wording, self._each(rule, instance)
        return wording.record(each) if each else instance[1] and wording.query_row(instance[1])

    def limits_tool(self, tool: str) -> bool:
        return self._binding.table(CALLS).world(self._policy).limits_tool(tool)

    async def unaccounted(self) -> dict[int, Account]:
        """By the id of each change. Call it after `conclude`."""
        inquiry = self._inquiry
        selecting: dict[int, list[BoundRule]] = {}
        for found in self._matches.values():
            for selected in found.values():
                async for record, match in paced(selected.items()):
                    selecting.setdefault(record, []).append(match.bound)
        # What a rule that could not be judged may have selected is not known to be extra.
        doubtful = {
            id(change)
            for bound, changes in self._candidates.items()
            if bound.rule in inquiry.failed
            for change in changes
        }
        accounts = {}
        for table, changes in self._visible.items():
            view = self._binding.view(self._policy, table)
            async for change in paced(changes):
                bounds, is_update = selecting.get(id(change)), change.op == "update"
                if id(change) in doubtful:
                    continue
                if not bounds:
                    accounts[id(change)] = Account(None, view.updated(change) if is_update else ())
                elif is_update and all(bound.columns is not None for bound in bounds):
                    columns = [
                        at
                        for at in view.updated(change)
                        if not any(at in (bound.columns or ()) for bound in bounds)
                        and not is_upkeep(view.table, change, at, inquiry.facts.run)
                    ]
                    rule = min((bound.rule for bound in bounds), key=lambda rule: rule.name)
                    accounts[id(change)] = Account(rule, columns)
        return accounts
