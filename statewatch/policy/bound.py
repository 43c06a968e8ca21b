"""A rule tied to one shape of one table: what Python can decide, and what is left for SQL."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from statewatch.core.records import Catalog, Change, Row, Table
from statewatch.core.yamlfile import Location, suggestion
from statewatch.policy.expressions import WHOLE_ROW, Expression
from statewatch.policy.facts import CALLS, tool_of
from statewatch.policy.literals import Literal, same_in_any_order
from statewatch.policy.rules import Rule, Selector, is_glob, matches


def resolve(name: str, catalog: Catalog) -> Table | None:
    """The table that a name means in SQL."""
    tables = catalog.tables
    for schema in catalog.schemas:
        if table := tables.get(name if schema == "public" else f"{schema}.{name}"):
            return table
    return tables.get(name) or tables.get(name.removeprefix("public."))


def names_table(pattern: str, table: Table, catalog: Catalog) -> bool:
    """As in SQL, a name stands for the tables that inherit from its own too."""
    if named := resolve(pattern, catalog):
        return named.name == table.name or (named.schema, named.relation) in table.ancestors
    lineage = [(table.schema, table.relation), *table.ancestors]
    names = (name for schema, relation in lineage for name in (relation, f"{schema}.{relation}"))
    return any(matches(name, [pattern]) for name in names)


def with_todays_traits(table: Table, catalog: Catalog) -> Table:
    """A table as the ledger has it, with the collations and so on that only the catalog knows."""
    today = catalog.tables.get(table.name)
    if today is None or today is table or table is CALLS:
        return table
    current = {(column.name, column.type): column for column in today.columns}
    columns = tuple(current.get((column.name, column.type), column) for column in table.columns)
    return replace(table, columns=columns, ancestors=today.ancestors, trigger=today.trigger)


def positions_named(patterns: Sequence[str], table: Table, catalog: Catalog) -> frozenset[int]:
    """The columns that globs of `table.column` stand for."""
    split = (pattern.rpartition(".") for pattern in patterns)
    globs = [column for name, _, column in split if names_table(name, table, catalog)]
    if not globs:
        return frozenset()
    return frozenset(at for name, at in table.positions.items() if matches(name, globs))


class UnknownName(NamedTuple):
    """A name in a rule that the database does not have."""

    rule: Rule
    origin: str | Location  # file:line, or a place within the rule
    text: str


class Fault(NamedTuple):
    """One way in which a selected change fails a rule."""

    position: int | None = None  # None for the rule's `check`
    expected: str | None = None  # for a `check`, the row of a `for_each` query that failed it


class Tie:
    """A selector on one table."""

    def __init__(self, rule: Rule, selector: Selector, table: Table) -> None:
        self.rule, self.selector, self.table = rule, selector, table
        self.problems: list[UnknownName] = []
        at = () if selector is rule.selector else ("for_each",)
        self.literal_key = self._literals((*at, "key"), selector.key)
        self.key = [literal for literal in self.literal_key if literal.decided]
        self.sql_key = [literal for literal in self.literal_key if not literal.decided]
        self.needs_sql = bool(selector.where or self.sql_key)  # to know what it selects
        self._check_images([selector.where], ("old", "new"))
        if at:
            self._check_images(rule.expressions, ("each", "each_old"))

    def candidates(self, changes: Sequence[Change]) -> Sequence[Change]:
        """The changes that it selects as far as Python can tell."""
        if self.selector.ops or self.key or self.table is CALLS:
            return [change for change in changes if self.admits(change)]
        return changes

    def selects_tool(self, tool: str) -> bool:
        return matches(tool, self.selector.tools)

    def admits(self, change: Change) -> bool:
        selector = self.selector
        if self.table is CALLS:
            return self.selects_tool(tool_of(change))
        if selector.ops and change.op not in selector.ops:
            return False
        return not self.key or all(key.matches(change.row[key.position]) for key in self.key)

    def _known(self, origin: str | Location, name: str) -> bool:
        if name not in self.table.positions:
            hint = suggestion(name, self.table.positions)
            text = f"table {self.table.name} has no column `{name}`{hint}"
            self.problems.append(UnknownName(self.rule, origin, text))
        return name in self.table.positions

    def _literals(self, at: Location, given: Mapping[str, Any]) -> list[Literal]:
        positions, columns = self.table.positions, self.table.columns
        return [
            Literal(positions[name], columns[positions[name]], value)
            for name, value in given.items()
            if self._known((*at, name), name)
        ]

    def _check_images(self, found: Iterable[Expression | None], images: Sequence[str]) -> None:
        for expression in filter(None, found):
            for image, name in sorted(expression.columns):
                if image in images and name != WHOLE_ROW and name not in self.table.positions:
                    self._known(self.rule.policy.origin_of(expression, name), name)


class BoundRule(Tie):
    def __init__(
        self,
        rule: Rule,
        selector: Selector,
        table: Table,
        ignored: frozenset[int],
        unordered: frozenset[int],
    ) -> None:
        super().__init__(rule, selector, table)
        self.unordered = unordered
        self._check_images([rule.when, rule.check, rule.lock], ("old", "new"))
        self._check_images(rule.computed.values(), ("old", "new"))
        literals = self._literals(("values",), rule.values)
        computed = {
            table.positions[name]: expression
            for name, expression in rule.computed.items()
            if self._known(("computed", name), name)
        }
        self.values = [v for v in literals if v.decided and v.position not in ignored]
        # The comparisons that PostgreSQL makes.
        wanted: list[tuple[int, Literal | Expression]] = [
            *((literal.position, literal) for literal in literals if not literal.decided),
            *computed.items(),
        ]
        self.compared = [pair for pair in wanted if pair[0] not in ignored]
        if not any(map(is_glob, selector.tables)):
            for index, name in enumerate(rule.columns):
                if not is_glob(name):
                    self._known(("columns", index), name)
        # What an update may change; None for anything.
        self.columns: frozenset[int] | None = None
        if rule.values or rule.computed or rule.columns:
            listed = [at for name, at in table.positions.items() if matches(name, rule.columns)]
            self.columns = frozenset([*listed, *computed, *(v.position for v in literals)])

    def faults(self, change: Change, answer: Row = ()) -> list[Fault]:
        """`answer` is what SQL found: whether the check failed, then each differing value."""
        row, found = change.row, []
        wanted = [Fault(v.position, v.text) for v in self.values if not v.matches(row[v.position])]
        if answer:
            found += [Fault()] * bool(answer[0])
            for (position, _), expected in zip(self.compared, answer[1:], strict=True):
                if expected is not None:
                    wanted.append(Fault(position, expected[1:] if expected else None))
        if change.after is None and "delete" not in self.selector.ops:
            # The values that the record had before it was deleted satisfy nothing.
            held = [*self.values, *(v for _, v in self.compared if isinstance(v, Literal))]
            wanted = [Fault(literal.position, literal.text) for literal in held] + [
                Fault(at) for at, source in self.compared if not isinstance(source, Literal)
            ]
            return found + wanted[:1]
        return found + [fault for fault in wanted if not self._only_reordered(fault, row)]

    def _only_reordered(self, fault: Fault, row: Row) -> bool:
        at = fault.position
        if at is None or at not in self.unordered:
            return False
        return same_in_any_order(self.table.columns[at].base, row[at], fault.expected)
