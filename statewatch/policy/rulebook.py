"""Rules indexed by table, so that a commit pays only for those on the tables it touched."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar, cast

from statewatch.core.records import Catalog, Change, Table
from statewatch.core.yamlfile import suggestion
from statewatch.policy.bound import (
    BoundRule,
    Tie,
    UnknownName,
    names_table,
    positions_named,
    resolve,
    with_todays_traits,
)
from statewatch.policy.facts import CALLS
from statewatch.policy.literals import JSON_TYPES, meaning, same_in_any_order
from statewatch.policy.rules import Policy, Rule, Selector, is_glob, matches

_T = TypeVar("_T")
_MAX_COMPILED = 20_000  # a backtest meets ever new shapes of its tables
# How many rules share one query. For a few it gains nothing; and when it finds something, each of
# its rules is asked again.
_FEWEST_SCREENED, _MOST_SCREENED = 8, 50
_OPS = ("insert", "update", "delete")


def by_table(changes: Iterable[Change]) -> dict[Table, list[Change]]:
    groups: dict[Table, list[Change]] = {}
    for change in changes:
        groups.setdefault(change.table, []).append(change)
    return groups


class Rulebook:
    def __init__(self, policies: Sequence[Policy]) -> None:
        self.policies = policies
        self.rules = [rule for policy in policies for rule in policy.rules]
        self.scope = [entry for policy in policies for entry in policy.scope]
        self.closed = [policy for policy in policies if policy.closed]
        # Those whose `extra` is judged at each commit too.
        self.closed_early = [p for p in self.closed if not p.holds_runs]
        self.assertions = [rule for rule in self.rules if not rule.selector]
        self.locks = [rule for rule in self.rules if rule.lock and rule.policy.mode == "enforce"]
        self.owed = [rule for rule in self.rules if rule.section == "expect"]
        selectors = [s for rule in self.rules for s in (rule.selector, rule.for_each) if s]
        self.selects_calls = any(selector.tools for selector in selectors)
        self.counting = [p for p in self.closed_early if any(r.counts_inserts for r in p.rules)]
        self.orders_commits = bool(self.counting) or any(
            rule.reads_changes and not rule.at_end for rule in self.rules
        )
        self._binding: Binding | None = None

    def bind(self, catalog: Catalog) -> "Binding":
        if self._binding is None or self._binding.catalog is not catalog:
            self._binding = Binding(self, catalog)
        return self._binding


class Binding:
    """A rulebook for one catalog, with all that has been compiled for it."""

    def __init__(self, book: Rulebook, catalog: Catalog) -> None:
        self.book, self.catalog = book, catalog
        self._compiled: dict[Hashable, object] = {}
        self._by_name: dict[str, list[Rule]] = defaultdict(list)
        self._by_glob: list[Rule] = []
        self._unknown_tables: list[UnknownName] = []
        for rule in book.rules:
            self._index(rule)
        # A misspelt table may be the very one that a commit wrote to.
        self.commit_problems = [
            problem
            for problem in self._unknown_tables
            if problem.rule.section in ("require", "approve")
            and not problem.rule.at_end
            and not (problem.rule.selector and problem.rule.selector.tools)
        ]

    def _missing_tables(self, rule: Rule) -> Iterator[UnknownName]:
        for at, selector in (((), rule.selector), (("for_each",), rule.for_each)):
            for name in selector.tables if selector else ():
                if not is_glob(name) and not resolve(name, self.catalog):
                    hint = suggestion(name, self.catalog.tables)
                    text = f"there is no watched table `{name}`{hint}"
                    yield UnknownName(rule, (*at, "table"), text)

    def _index(self, rule: Rule) -> None:
        self._unknown_tables += self._missing_tables(rule)
        if rule.selector and any(map(is_glob, rule.selector.tables)):
            self._by_glob.append(rule)
        elif rule.selector:
            for table in self.all_tables(rule.selector):
                self._by_name[table.name].append(rule)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._compiled:
            if len(self._compiled) > _MAX_COMPILED + 8 * len(self.book.rules):
                self._compiled.clear()
            self._compiled[key] = make()
        return cast(_T, self._compiled[key])

    def named_tables(self, selector: Selector) -> list[Table]:
        """The tables that a selector names outright, as opposed to by a glob."""
        found = (resolve(name, self.catalog) for name in selector.tables)
        return [CALLS] if selector.tools else list(dict.fromkeys(filter(None, found)))

    def all_tables(self, selector: Selector) -> list[Table]:
        named = self.named_tables(selector)
        if not any(map(is_glob, selector.tables)) and not any(table.has_heirs for table in named):
            return named
        return [table for table in self.catalog.tables.values() if self.selects(selector, table)]

    def selects(self, selector: Selector, table: Table) -> bool:
        if table is CALLS:
            return bool(selector.tools)
        table = self.described(table)
        return any(names_table(name, table, self.catalog) for name in selector.tables)

    def described(self, table: Table) -> Table:
        return self.once((table, "traits"), lambda: with_todays_traits(table, self.catalog))

    @cached_property
    def problems(self) -> list[UnknownName]:
        """Every name that is wrong whatever the run does."""
        found = list(self._unknown_tables)
        for rule in self.book.rules:
            for table in self.named_tables(rule.selector) if rule.selector else ():
                found += self.rule(rule, table).problems
            for table in self.named_tables(rule.for_each) if rule.for_each else ():
                found += self.each(rule, table).problems
        return found

    def unknown_tables(self, rule: Rule) -> list[UnknownName]:
        if rule.section == "scope":  # it means nothing to the gate, so it is none of `problems`
            return list(self._missing_tables(rule))
        return [problem for problem in self._unknown_tables if problem.rule is rule]

    def view(self, policy: Policy, table: Table) -> "View":
        return self.once((policy, table), lambda: View(policy, self.described(table), self.catalog))

    def rule(self, rule: Rule, table: Table) -> BoundRule:
        def bind() -> BoundRule:
            view = self.view(rule.policy, table)
            ignored = view.ignored if rule.section != "require" else frozenset()
            return BoundRule(rule, rule.selector or Selector(), view.table, ignored, view.unordered)

        return self.once((rule, table), bind)

    def each(self, rule: Rule, table: Table) -> Tie:
        selector = rule.for_each or Selector()
        return self.once((rule, table, "each"), lambda: Tie(rule, selector, self.described(table)))

    def table(self, table: Table) -> "TableRules":
        def gather() -> TableRules:
            globbed = [r for r in self._by_glob if r.selector and self.selects(r.selector, table)]
            rules = [*self._by_name.get(table.name, ()), *globbed]
            return TableRules([self.rule(rule, table) for rule in rules])

        return self.once(table, gather)


class View:
    """How one policy's `ignore` and `unordered` make it see one table."""

    def __init__(self, policy: Policy, table: Table, catalog: Catalog) -> None:
        self.table = table
        ignore, unordered = ((), ()) if table is CALLS else (policy.ignore, policy.unordered)
        self.ignored = positions_named(ignore, table, catalog)
        self.unordered = positions_named(unordered, table, catalog)
        self.hidden = bool(positions_named([p for p in ignore if p.endswith(".*")], table, catalog))
        self._watched = [at for at in range(len(table.columns)) if at not in self.ignored]
        self._policy = policy

    def updated(self, change: Change) -> list[int]:
        """The columns in which an update counts as one."""
        before, after, table = change.before or (), change.after or (), self.table
        return [
            at
            for at in self._watched
            if before[at] != after[at]
            and table.differs(at, before[at], after[at])
            and not (
                at in self.unordered
                and same_in_any_order(table.columns[at].base, before[at], after[at])
            )
        ]

    def shows(self, change: Change) -> bool:
        if self.hidden:
            return False
        if change.before is None or change.after is None:
            return True
        updated = self.updated(change)
        if updated and self.ignored and self._followers.issuperset(updated):
            # They may just have followed an ignored column.
            ignored = self.ignored - self._maintained
            return not any(change.before[at] != change.after[at] for at in ignored)
        return bool(updated)

    @cached_property
    def _maintained(self) -> frozenset[int]:
        return frozenset(at for at, column in enumerate(self.table.columns) if column.upkeep)

    @cached_property
    def _followers(self) -> frozenset[int]:
        """The columns that the database maintains, but for those that a rule asks about."""
        rules = [rule for rule in self._policy.rules if rule.section in ("expect", "allow")]
        named = {name for rule in rules for name in rule.column_names}
        return frozenset(at for at in self._maintained if self.table.columns[at].name not in named)


class TableRules:
    """Every rule on one table, by when it is judged."""

    def __init__(self, rules: Sequence[BoundRule]) -> None:
        guards = [bound for bound in rules if bound.rule.section in ("require", "approve")]
        self.at_once = [bound for bound in guards if not bound.rule.at_end]
        self.screens = _screens(self.at_once)
        screened = {bound for screen in self.screens for bound in screen}
        self.unscreened = [bound for bound in self.at_once if bound not in screened]
        self.at_end = [bound for bound in guards if bound.rule.at_end]
        self.locking = [b for b in guards if b.rule.lock and b.rule.policy.mode == "enforce"]
        grouped = defaultdict(list)
        for bound in rules:
            if bound.rule.section in ("expect", "allow"):
                grouped[bound.rule.policy].append(bound)
        self._worlds = {policy: World(bounds) for policy, bounds in grouped.items()}

    def world(self, policy: Policy) -> "World":
        return self._worlds.get(policy, _NO_RULES)


def _screens(rules: Sequence[BoundRule]) -> list[tuple[BoundRule, ...]]:
    """Groups of rules that SQL alone decides, on the same changes, and that can share a query."""
    groups: dict[Hashable, list[BoundRule]] = defaultdict(list)
    for bound in rules:
        rule = bound.rule
        asks = bound.needs_sql or rule.when or bound.compared or (rule.check and not rule.forbids)
        if asks and not (bound.problems or bound.key or bound.values or rule.for_each):
            # A param's type is its policy's affair.
            company = rule.policy if rule.params else rule.policy.mode
            groups[company, bound.selector.ops].append(bound)
    return [
        tuple(group[start : start + _MOST_SCREENED])
        for group in groups.values()
        if len(group) >= _FEWEST_SCREENED
        for start in range(0, len(group), _MOST_SCREENED)
    ]


class World:
    """One policy's `expect` and `allow` rules on one table."""

    def __init__(self, rules: Sequence[BoundRule]) -> None:
        self.counts_inserts = any(bound.rule.counts_inserts for bound in rules)
        # Until the run ends, anything of these operations is selected, or may yet be.
        self.open_ops = {
            op
            for bound in rules
            if bound.rule.conditional or not (bound.selector.key or bound.selector.where)
            for op in bound.selector.ops or _OPS
        }
        self._tools = [t for b in rules if b.rule.section == "allow" for t in b.selector.tools]
        self._unkeyed: list[BoundRule] = []
        self._keyed: dict[tuple[int, ...], dict[Hashable, list[BoundRule]]] = {}
        for bound in rules:
            if key := [literal for literal in bound.key if literal.base not in JSON_TYPES]:
                index = self._keyed.setdefault(tuple(literal.position for literal in key), {})
                index.setdefault(tuple(literal.meaning for literal in key), []).append(bound)
            else:
                self._unkeyed.append(bound)

    def admitting(self, change: Change) -> list[BoundRule]:
        """The rules that select a change as far as Python can tell."""
        found, row, columns = self._unkeyed, change.row, change.table.columns
        for positions, index in self._keyed.items():
            key = tuple(meaning(columns[at].base, row[at]) for at in positions)
            found = found + index.get(key, [])
        return [bound for bound in found if bound.admits(change)]

    def limits_tool(self, tool: str) -> bool:
        """Calls are no changes, so the world is closed only to tools that `allow` names."""
        return matches(tool, self._tools)


_NO_RULES = World(())
