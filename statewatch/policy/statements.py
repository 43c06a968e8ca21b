"""The judge's queries. Those that a commit needs return no row when all is well."""

from collections.abc import Callable, Iterable, Sequence

from statewatch.core.records import Table
from statewatch.policy.bound import BoundRule, Tie
from statewatch.policy.expressions import IMAGES, Expression
from statewatch.policy.literals import Literal
from statewatch.policy.rules import Rule
from statewatch.policy.sql import Builder, ChangedRows, Statement, comparable, quoted

_ONE_ROW = '(select) "#one"'
_Cell = Callable[[int], str]  # a column of the record's latest image, by position


def _present(*expressions: Expression | None) -> list[Expression]:
    return [expression for expression in expressions if expression]


def _where(conditions: Iterable[str]) -> str:
    return f" where {joined}" if (joined := " and ".join(conditions)) else ""


class _Query:
    """One rule's query over the rows of its table and of its `for_each`, if it has them."""

    def __init__(self, rule: Rule, each: Tie | None, builder: Builder | None = None) -> None:
        self.rule, self.builder = rule, builder or Builder(rule.policy)
        self._each = each
        self._each_rows = ChangedRows(self.builder, each.table, "each") if each else None
        # What tells one repetition of the rule from another.
        self.instance = f"{self._each_rows.number}::text" if self._each_rows else "''::text"
        if rule.for_each and rule.for_each.query:
            self.instance = "to_jsonb(each.*)::text"

    def sql(self, *expressions: Expression | None) -> list[str]:
        return [self.builder.expression(expression) for expression in _present(*expressions)]

    def equal(self, table: Table, cell: _Cell, at: int, wanted: Literal | Expression) -> str:
        actual, expected = self.operands(table, cell, at, wanted)
        if isinstance(wanted, Literal):  # `=` can use an index
            return f"{cell(at)} is null" if wanted.text is None else f"{actual} = {expected}"
        return f"{actual} is not distinct from {expected}"

    def operands(
        self, table: Table, cell: _Cell, at: int, wanted: Literal | Expression
    ) -> tuple[str, str]:
        column, computed = table.columns[at], isinstance(wanted, Expression)
        if isinstance(wanted, Literal):
            expected = self.builder.literal(wanted) if wanted.text is not None else "null"
        else:
            expected = self.builder.expression(wanted)
        actual = comparable(column, cell(at), computed=computed)
        return actual, comparable(column, expected, computed=computed)

    def selection(self, tie: Tie, cell: _Cell) -> list[str]:
        keys = [self.equal(tie.table, cell, key.position, key) for key in tie.sql_key]
        return keys + self.sql(tie.selector.where)

    def answers(self, bound: BoundRule | None, cell: _Cell) -> list[str]:
        """The columns that `BoundRule.faults` reads; all NULL for a change that is right."""
        failed = [f"case when {sql} is not true then 't' end" for sql in self.sql(self.rule.check)]
        found = failed or ["null::text"]
        if not bound:
            return found
        for at, wanted in bound.compared:
            actual, expected = self.operands(bound.table, cell, at, wanted)
            shown = f"case when {expected} is null then '' else concat('=', {expected}) end"
            found.append(f"case when {actual} is distinct from {expected} then {shown} end")
        return found

    def _each_source(self, used: Sequence[Expression]) -> str:
        for_each, tie, rows = self.rule.for_each, self._each, self._each_rows
        if for_each and for_each.query:
            query = self.builder.expression(for_each.query)
            call = self.builder.current_call() if for_each.query.uses_call else ""
            inner = f'select "#row".* from {_ONE_ROW}{call} cross join lateral {query} "#row"'
            return f"({inner}) each"
        if not tie or not rows:
            return _ONE_ROW
        outer = rows.images(used, ("each", "each_old"))
        where = _present(tie.selector.where)
        inner = (
            rows.images(where, IMAGES) + rows.call(where) + _where(self.selection(tie, rows.cell))
        )
        return f"(select {rows.alias}.* from {rows.source()}{inner} offset 0) {rows.alias}{outer}"

    def select(
        self,
        columns: str,
        rows: ChangedRows | None,
        used: Sequence[Expression],
        conditions: Iterable[str],
    ) -> str:
        """The whole query. Build its columns and conditions first."""
        if rows:
            joins = rows.images(used, ("old", "new")) + rows.call(used)
            source = rows.source() + joins
        else:
            call = any(expression.uses_call for expression in used)
            source = _ONE_ROW + (self.builder.current_call() if call else "")
        return self.repeated(f"select {columns} from {source}{_where(conditions)}", used)

    def repeated(self, select: str, used: Sequence[Expression]) -> str:
        if not self.rule.for_each:
            return select
        # Nested, so that a bare `arguments` is never taken for a column of `each`.
        return f'select "#found".* from {self._each_source(used)}, lateral ({select}) "#found"'


def selected(rule: Rule, bound: BoundRule | None, each: Tie | None, only_faulty: bool) -> Statement:
    """Rows of (subject's number, instance, *answers) for what the rule selects."""
    query = _Query(rule, each)
    rows = ChangedRows(query.builder, bound.table, "subjects") if bound else None
    cell: _Cell = rows.cell if rows else str
    answers = query.answers(bound, cell)
    conditions = query.sql(rule.when) + (query.selection(bound, cell) if bound else [])
    used = _present(rule.when, rule.where, rule.check, *rule.computed.values())
    columns = ", ".join([f"{rows.number if rows else 0}::text", query.instance, *answers])
    select = query.select(columns, rows, used, conditions)
    if only_faulty:
        # OFFSET keeps the check from being evaluated on rows that the rule does not select.
        names = ", ".join(f"a{n}" for n in range(len(answers)))
        select = f"select * from ({select} offset 0) found(i, j, {names})"
        select += f" where coalesce({names}) is not null"
    return query.builder.statement(select)


def screening(bounds: Sequence[BoundRule]) -> Statement:
    """One row if any of these rules has something to say about any subject.

    They have no `for_each`, and those with params are of one policy. Each gets a subquery of its
    own, so that a name means in it what it would in the rule's own query.
    """
    builder = Builder(bounds[0].rule.policy)
    rows = ChangedRows(builder, bounds[0].table, "subjects")
    tests = []
    for bound in bounds:
        rule, query = bound.rule, _Query(bound.rule, None, builder)
        selects = " and ".join(query.sql(rule.when) + query.selection(bound, rows.cell)) or "true"
        objects = f"coalesce({', '.join(query.answers(bound, rows.cell))}) is not null"
        if rule.section == "approve":
            objects = "true"
        scope = rows.images(rule.expressions, ("old", "new")) + rows.call(rule.expressions)
        # CASE keeps the check from being evaluated on rows that the rule does not select.
        condition = f"case when {selects} then {objects} end"
        tests.append(f"exists (select from {_ONE_ROW}{scope} where {condition} offset 0)")
    return builder.statement(f"select '' from {rows.source()} where {' or '.join(tests)} limit 1")


def instances(rule: Rule, each: Tie | None) -> Statement:
    """One row for each time that the rule applies."""
    query = _Query(rule, each)
    select = query.select(query.instance, None, _present(rule.when), query.sql(rule.when))
    return query.builder.statement(select)


def lock_values(rule: Rule, bound: BoundRule | None, each: Tie | None) -> Statement:
    query = _Query(rule, each)
    rows = ChangedRows(query.builder, bound.table, "subjects") if bound else None
    # A condition that reads tables may come true while we wait, so it cannot spare us the lock.
    used = [e for e in _present(rule.when, rule.where) if not e.tables]
    (value,) = query.sql(rule.lock)
    select = query.select(f"{value}::text", rows, [*used, *_present(rule.lock)], query.sql(*used))
    return query.builder.statement(f"select distinct * from ({select}) found")


def chosen(bounds: Sequence[BoundRule], by_any: bool) -> Statement:
    """The numbers of the subjects that any of these rules selects, or else that none does."""
    query = _Query(bounds[0].rule, None)
    rows = ChangedRows(query.builder, bounds[0].table, "subjects")
    each_rule = [" and ".join(query.selection(bound, rows.cell)) for bound in bounds]
    condition = f"({' or '.join(each_rule)}) is {'true' if by_any else 'not true'}"
    used = _present(*(bound.selector.where for bound in bounds))
    return query.builder.statement(query.select(f"{rows.number}::text", rows, used, [condition]))


def live_records(bound: BoundRule, each: Tie | None) -> Statement:
    """Rows of (record, instance, *answers) for live records that may already be right.

    The subjects are the run's changes to the table: enough rows come back to leave those out.
    """
    rule, table = bound.rule, bound.table
    query = _Query(rule, each)

    def cell(at: int) -> str:
        return f"new.{quoted(table.columns[at].name)}"

    wanted = [(literal.position, literal) for literal in bound.values]
    exact = [pair for pair in (*wanted, *bound.compared) if pair[0] not in bound.unordered]
    keys = [(literal.position, literal) for literal in bound.literal_key]
    conditions = [query.equal(table, cell, at, value) for at, value in (*keys, *exact)]
    conditions += query.sql(bound.selector.where)
    used = _present(rule.when, rule.where, rule.check, *rule.computed.values())
    record = f"row({', '.join(map(cell, range(len(table.columns))))})::text"
    answers = query.answers(bound, cell)
    only = "only " if table.has_heirs else ""  # each heir is read in its own columns
    source = f"{only}{quoted(table.schema)}.{quoted(table.relation)} new"
    if any("old" in expression.images for expression in used):
        source += " cross join lateral (select new.*) old"
    if any(expression.uses_call for expression in used):
        source += query.builder.current_call()
    names = ", ".join(f"a{n}" for n in range(len(answers)))
    live = f"select {record}, {query.instance}, {', '.join(answers)} from {source}"
    live += _where(query.sql(rule.when) + conditions)
    live = f"select * from ({live} offset 0) found(record, j, {names}) where a0 is null"
    if len(exact) == len(wanted) + len(bound.compared):  # else Python has the last word
        limit = query.builder.slot("limit", lambda given: str(rule.least + len(given.subjects)))
        live += f" limit {limit}::bigint"
    return query.builder.statement(query.repeated(live, used))
