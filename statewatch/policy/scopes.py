"""Which of everybody's changes a run takes for its own, where nothing else says whose they are.

Most changes are other people's. A selector that demands a plain value of a column turns those
away without SQL.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from statewatch.core.model import Unjudged
from statewatch.core.records import Change, Column, Row, Table
from statewatch.policy import statements
from statewatch.policy.bound import BoundRule
from statewatch.policy.expressions import Expression
from statewatch.policy.facts import Facts
from statewatch.policy.inquiry import Inquiry
from statewatch.policy.reader import Guessing, Reader
from statewatch.policy.rulebook import Binding, by_table
from statewatch.policy.rules import Rule, Selector
from statewatch.policy.tokens import Token, tokenize
from statewatch.policy.unknowns import reads_unknown

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Types among which equal values have equal text, each with how PostgreSQL writes a value.
_PLAIN_TYPES = (
    ({"int2", "int4", "int8", "smallint", "int", "integer", "bigint"}, _INTEGER),
    ({"text", "varchar"}, re.compile(r".*", re.DOTALL)),
    ({"uuid"}, _UUID),
)
_OPS = ("insert", "update", "delete")
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}


class Clue(NamedTuple):
    """A value without which a selector picks no change."""

    image: str  # a field of Change
    position: int
    text: str


class _Test(NamedTuple):
    """A selector on one table."""

    bound: BoundRule
    clues: Sequence[Clue]
    needs_sql: bool


@dataclass(frozen=True, eq=False)
class ScopeSelector:
    binding: Binding
    rule: Rule  # an entry of `scope`, or an `expect` rule
    signature: Hashable  # equal for two that pick the same
    is_usable: bool  # it has its params, needs nothing but the change, and is not too wide

    @property
    def selector(self) -> Selector:
        return self.rule.selector or Selector()

    @property
    def tables(self) -> set[str]:
        return {table.name for table in self.binding.all_tables(self.selector)}


class RunScope:
    """For a run's policies and params as they are now."""

    def __init__(
        self,
        bindings: Sequence[Binding],
        inquire: Callable[[Reader], Inquiry],
        *,
        by_expect: bool,
        is_tagged: bool,
    ) -> None:
        """Beside tags, an `expect` that picks everybody's changes would only add other people's."""
        self._inquire, self._facts = inquire, inquire(Guessing()).facts
        selectors = [
            _selector(binding, rule, self._facts)
            for binding in bindings
            for rule in [*binding.book.scope, *(binding.book.owed if by_expect else ())]
            if rule.selector and rule.selector.tables
        ]
        self.selectors = [
            replace(one, is_usable=False) if is_tagged and picks_everybodys(one.rule) else one
            for one in selectors
            if not _yields_to_scope(one, selectors)
        ]
        self._tests: dict[Table, list[_Test]] = {}

    def clues(self, table: Table) -> list[Clue] | None:
        """Each change that it picks has one of these. None if it may pick any."""
        tests = self._tests_on(table)
        return [test.clues[0] for test in tests] if all(test.clues for test in tests) else None

    async def pick(
        self, changes: Sequence[Change], reader: Reader, followed: set[Hashable]
    ) -> tuple[set[int], list[Unjudged]]:
        """The ids of the changes that it picks, and why it cannot tell of others.

        An `expect` rule is about the net change, so a record that it picks is `followed` from then
        on. Otherwise a run could undo or spoil its work unseen, or not be seen to complete it.
        """
        inquiry = self._inquire(reader)
        picked: set[int] = set()
        expected: set[int] = set()
        for table, group in by_table(changes).items():
            for test in self._tests_on(table):
                is_expect = test.bound.rule.section == "expect"
                _apply(test, group, inquiry, expected if is_expect else picked)
        await inquiry.settle()
        for change in changes if expected or followed else ():
            if id(change) in expected or change.identity in followed:
                followed.add(change.identity)
                picked.add(id(change))
        return picked, inquiry.judgement.errors

    async def may_be_met(self, one: ScopeSelector, reader: Reader) -> bool:
        """False if the tables show that nobody has done what an `expect` rule asks for."""
        rule, inquiry = one.rule, self._inquire(reader)
        looks_back = any("old" in expression.images for expression in rule.expressions)
        if rule.conditional or looks_back or "delete" in one.selector.ops:
            return True
        found: list[Row] = []
        for table in one.binding.all_tables(one.selector):
            bound = one.binding.rule(rule, table)
            if not table.virtual and inquiry.can_judge(rule, bound):
                inquiry.ask(rule, statements.live_records(bound, None), found.extend)
        await inquiry.settle()
        return bool(found or inquiry.failed)

    def _tests_on(self, table: Table) -> list[_Test]:
        if table not in self._tests:
            self._tests[table] = [
                _test(one, table, self._facts)
                for one in self.selectors
                if one.is_usable and one.binding.selects(one.selector, table)
            ]
        return self._tests[table]


def _selector(binding: Binding, rule: Rule, facts: Facts) -> ScopeSelector:
    selector, policy = rule.selector or Selector(), rule.policy
    where = selector.where
    is_usable = not where or (where.needs_only_the_change and not facts.lack(policy, where))
    params = [facts.param(policy, name) for name in where.params] if where and is_usable else []
    picks = (selector.tables, selector.ops, repr(selector.key), where and where.parts)
    return ScopeSelector(binding, rule, (rule.section, *picks, *params), is_usable)


def picks_everybodys(rule: Rule) -> bool:
    """Whether it is an `expect` with nothing to tell one run's records from another's."""
    selector = rule.selector
    if rule.section != "expect" or not (selector and selector.tables):
        return False
    return not (selector.key or (selector.where and selector.where.params))


def _yields_to_scope(one: ScopeSelector, selectors: Sequence[ScopeSelector]) -> bool:
    """If it did not, anybody's change could meet the rule, whatever `scope` says of the table."""
    if not (one.is_usable and one.tables and picks_everybodys(one.rule)):
        return False
    declared = {
        (table, op)
        for entry in selectors
        if entry.rule.section == "scope"
        for table in entry.tables
        for op in entry.selector.ops or _OPS
    }
    return declared.issuperset(product(one.tables, one.selector.ops or _OPS))


def _test(one: ScopeSelector, table: Table, facts: Facts) -> _Test:
    rule, where = one.rule, one.selector.where
    bare = partial(Rule, rule.policy, rule.section, rule.name, rule.location, rule.selector)
    bound = one.binding.rule(one.binding.once((rule, "selector"), bare), table)
    columns = bound.table.columns
    clues = [
        Clue("row", key.position, key.text)
        for key in bound.key
        if key.text is not None and _is_plain(columns[key.position], key.base, key.text)
    ]
    conditions = _conditions(where) if where else []
    equalities = [clue for each in conditions if (clue := _equality(each, bound, facts))]
    needs_sql = bool(bound.sql_key) or len(equalities) < len(conditions)
    return _Test(bound, clues + equalities, needs_sql)


def _conditions(where: Expression) -> list[list[Token]]:
    """The parts that AND joins."""
    parts = (f":{part}" if number % 2 else part for number, part in enumerate(where.parts))
    tokens = tokenize("".join(parts))
    conditions: list[list[Token]] = [[]]
    depth = 0
    for token in tokens:
        depth += _NESTING.get(token.text, 0)
        if not depth and token.word in ("or", "between", "case"):
            return [tokens]
        if not depth and token.word == "and":
            conditions.append([])
        else:
            conditions[-1].append(token)
    return conditions


def _equality(condition: Sequence[Token], bound: BoundRule, facts: Facts) -> Clue | None:
    """Of `new.column = :param`, either way round."""
    if len(condition) != 5:
        return None
    if condition[0].kind == "param":
        condition = [*condition[2:], condition[1], condition[0]]
    image, dot, name, equals, param = condition
    position, side = bound.table.positions.get(name.name), {"new": "after", "old": "before"}
    is_equality = (dot.text, equals.text, param.kind) == (".", "=", "param")
    if not is_equality or position is None or image.name not in side:
        return None
    policy, column = bound.rule.policy, bound.table.columns[position]
    text = facts.param(policy, param.text[1:])
    if text is None or not _is_plain(column, policy.params[param.text[1:]].lower(), text):
        return None
    return Clue(side[image.name], position, text)


def _is_plain(column: Column, kind: str, text: str) -> bool:
    return column.deterministic and any(
        {column.base, kind} <= kinds and spelling.fullmatch(text)
        for kinds, spelling in _PLAIN_TYPES
    )


def _apply(test: _Test, changes: Sequence[Change], inquiry: Inquiry, picked: set[int]) -> None:
    bound, rule = test.bound, test.bound.rule
    if not inquiry.can_judge(rule, bound):
        return
    candidates, subjects = [], []
    for change, subject in _subjects(bound, changes):
        if reads_unknown(bound, subject):
            inquiry.fail(rule, f"the WAL lacks a value of {change.table.name} that it reads")
        elif bound.admits(change) and all(_has(subject, clue) for clue in test.clues):
            candidates.append(change)
            subjects.append(subject)
    if not test.needs_sql:
        picked.update(map(id, candidates))
    elif candidates:

        def read(rows: list[Row]) -> None:
            picked.update(id(candidates[int(number or 0) - 1]) for (number,) in rows)

        inquiry.ask(rule, statements.chosen([bound], by_any=True), read, subjects)


def _subjects(bound: BoundRule, changes: Sequence[Change]) -> Iterator[tuple[Change, Change]]:
    """Each change, and it as the selector sees it.

    In `scope`, a `where` that knows only `new` sees the earlier row there too: to miss that the
    very record of a run was deleted, or given to somebody else, would let the run pass.
    """
    where, ops = bound.selector.where, bound.selector.ops
    looks_back = bound.rule.section == "scope" and where and "old" not in where.images
    for change in changes:
        if ops and change.op not in ops:
            continue
        if change.after is not None or not looks_back:
            yield change, change
        if looks_back and change.before is not None:
            earlier = replace(change, after=change.before)
            if change.after is None or not reads_unknown(bound, earlier):
                yield change, earlier


def _has(change: Change, clue: Clue) -> bool:
    row: Row | None = getattr(change, clue.image)
    return row is not None and row[clue.position] == clue.text
