"""The parts that the judge's queries are made of.

No value enters a query's text. Rows travel as one text array per column that is mentioned, and
are cast by `Column.type`, since they may be of a virtual table or of an older shape of a real one.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from statewatch.core.records import Change, Column, Table
from statewatch.core.values import array_literal
from statewatch.policy.expressions import RESULTS, WHOLE_ROW, Expression
from statewatch.policy.facts import CALLS, Facts, calls_json
from statewatch.policy.literals import Literal
from statewatch.policy.rules import Policy

# Types whose modifier rounds or cuts: 9.999 must not become a match for a numeric(10,2) of 10.00.
_MODIFIED = {"numeric", "varchar", "bpchar", "bit", "varbit", "interval"}
_MODIFIED |= {"time", "timetz", "timestamp", "timestamptz"}
_COMMON = {"text", "bool", "int2", "int4", "int8", "float4", "float8", "date", "uuid", "jsonb"}
_NO_EQUALITY = {"xml", "point", "polygon", "path", "box", "circle", "jsonpath"}
# Escapes that `json` stores but that cannot be read from it: NUL, and half a surrogate pair. The
# first group is what may stand, so that the scan keeps in step with the backslashes.
_UNREADABLE = r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\u(?:0000|d[89a-f]..)"
_JSON_ESCAPES = {
    "json": (re.compile(_UNREADABLE, re.IGNORECASE), r"\ufffd"),
    # An array's text doubles each backslash.
    "_json": (re.compile(_UNREADABLE.replace(r"\\", r"\\\\"), re.IGNORECASE), r"\\ufffd"),
}
_IMAGE_OF = {"old": "before", "new": "after", "each": "row", "each_old": "before"}
_CALL_COLUMNS = "(seq integer, tool text, arguments jsonb, is_error boolean)"
# As `ChangeLog` sends them. PostgreSQL works out only the columns that a rule reads.
_WHOLE_IMAGE = (
    "case when r.omitted is null then r.IMAGE else r.IMAGE || (select jsonb_object_agg(o.key, "
    "(select {values}::jsonb) -> o.value::integer) from jsonb_each_text(r.omitted) o) end as IMAGE"
)
_CHANGES = (
    '"run.changes" as (select r.call, r.table_name, r.op, r.key, '
    + ", ".join(_WHOLE_IMAGE.replace("IMAGE", image) for image in ("before", "after"))
    + " from jsonb_to_recordset({changes}::jsonb) r(call integer, table_name text, op text, "
    "key jsonb, before jsonb, after jsonb, omitted jsonb))"
)
_RESULT_COLUMNS = _CALL_COLUMNS.replace(")", ", result jsonb)")
_MESSAGE_COLUMNS = "(seq integer, role text, text text)"


class Inputs(NamedTuple):
    facts: Facts
    subjects: Sequence[Change] = ()  # what the rule is about
    each: Sequence[Change] = ()  # what its `for_each` picks from


Slot = Callable[[Inputs], str | None]


class Statement(NamedTuple):
    sql: str
    slots: Sequence[Slot]  # how to get each `$n`
    params: frozenset[str]  # of the run
    run_tables: frozenset[str] = frozenset()


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def typed(column: Column, text: str) -> str:
    """SQL that gives a column's value from its text, to be compared as the column itself is.

    A domain is left off, since a stored value need not meet a constraint that came later.
    """
    kind = column.under_domain or column.type
    value = text if kind == "text" else f"{text}::{kind}"
    return f"({value} collate {column.collation})" if column.collation else value


def _readable(column: Column, text: str | None) -> str | None:
    """Or else one such escape would fail `to_jsonb(new)`, and the reading of any other key."""
    if column.base not in _JSON_ESCAPES or text is None or "\\u" not in text:
        return text
    escapes, replacement = _JSON_ESCAPES[column.base]
    return escapes.sub(lambda match: match[1] or replacement, text)


def comparable(column: Column, sql: str, *, computed: bool = False) -> str:
    """Cast SQL so that `=` compares it as the column's type, with nothing rounded on the way."""
    element, suffix = column.base.removeprefix("_"), "[]" * column.base.startswith("_")
    if element == "json":
        element = "jsonb"
    elif computed and element in ("int2", "int4", "int8"):
        element = "numeric"
    if element in _MODIFIED or element in _COMMON:
        return f"{sql}::pg_catalog.{quoted(element)}{suffix}"
    if element in _NO_EQUALITY:
        return f"{sql}::{column.type}::text"
    return f"{sql}::{column.under_domain or column.type}"


class Builder:
    """Collects the parameters and the `run.` tables of one query."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._numbers: dict[Hashable, int] = {}
        self._slots: list[Slot] = []
        self._params: set[str] = set()
        self._run_tables: set[str] = set()

    def slot(self, key: Hashable, value: Slot) -> str:
        if key not in self._numbers:
            self._slots.append(value)
            self._numbers[key] = len(self._slots)
        return f"${self._numbers[key]}"

    def literal(self, literal: Literal) -> str:
        return self.slot(literal, lambda _: literal.text)

    def expression(self, expression: Expression) -> str:
        self._run_tables |= expression.run_tables
        return expression.sql(self._param)

    def _param(self, name: str) -> str:
        policy = self._policy
        self._params.add(name)
        slot = self.slot(("param", name), lambda given: given.facts.param(policy, name))
        return f"({slot}::{policy.params[name]})"

    def current_call(self) -> str:
        """A join that gives `call` to SQL that is about no record."""
        slot = self.slot("call", lambda given: calls_json(filter(None, [given.facts.call])))
        return f' left join jsonb_to_recordset({slot}::jsonb) "call"{_CALL_COLUMNS} on true'

    def statement(self, select: str) -> Statement:
        tables = []
        if "calls" in self._run_tables:
            slot = self.slot("calls", lambda given: given.facts.calls)
            tables.append(_run_table("calls", slot, _CALL_COLUMNS))
        if "changes" in self._run_tables:
            slot = self.slot("changes", lambda given: given.facts.changes[0])
            long_values = self.slot("long values", lambda given: given.facts.changes[1])
            tables.append(_CHANGES.format(changes=slot, values=long_values))
        if RESULTS in self._run_tables:
            slot = self.slot(RESULTS, lambda given: given.facts.results)
            tables.append(_run_table(RESULTS, slot, _RESULT_COLUMNS))
        if "messages" in self._run_tables:
            slot = self.slot("messages", lambda given: given.facts.messages)
            tables.append(_run_table("messages", slot, _MESSAGE_COLUMNS))
        sql = f"with {', '.join(tables)} {select}" if tables else select
        return Statement(sql, self._slots, frozenset(self._params), frozenset(self._run_tables))


def _run_table(name: str, slot: str, columns: str) -> str:
    return f'"run.{name}" as (select * from jsonb_to_recordset({slot}::jsonb) r{columns})'


class ChangedRows:
    """Changes of one table as a FROM item. Call `source` last: it sends what was asked for."""

    def __init__(self, builder: Builder, table: Table, side: str) -> None:
        self._builder, self._table, self._side = builder, table, side  # a field of Inputs
        self.alias = quoted("#" + side)
        self.number = f'{self.alias}."#"'  # from 1
        self._arrays: dict[str, None] = {}

    def _array(self, key: Hashable, text: Callable[[Facts, Change], str | None]) -> str:
        side = self._side

        def value(given: Inputs) -> str:
            return array_literal([text(given.facts, change) for change in getattr(given, side)])

        slot = self._builder.slot((side, key), value)
        self._arrays[slot] = None
        return f'{self.alias}."{slot}"'

    def cell(self, position: int, image: str = "row") -> str:
        column = self._table.columns[position]

        def text(_: Facts, change: Change) -> str | None:
            row = getattr(change, image)
            return None if row is None else _readable(column, row[position])

        sent = self._array((image, position), text)
        if column.type == "text" or column.under_domain:
            return typed(column, sent)
        # A table from the ledger does not say which types are domains, and one may be NOT NULL.
        return f"case when {sent} is not null then {typed(column, sent)} end"

    def images(self, expressions: Iterable[Expression], names: Sequence[str]) -> str:
        """Joins that give these expressions their `new`, `old` and so on."""
        mentioned = {pair for expression in expressions for pair in expression.columns}
        return "".join(self._image(name, {c for i, c in mentioned if i == name}) for name in names)

    def _image(self, name: str, wanted: set[str]) -> str:
        if not wanted:
            return ""
        image, whole = _IMAGE_OF[name], WHOLE_ROW in wanted
        cells = ", ".join(
            f"{self.cell(position, image)} as {quoted(column)}"
            for column, position in self._table.positions.items()
            if whole or column in wanted
        )
        if not whole:
            return f" cross join lateral (select {cells}) {name}"
        exists = self._array(image, lambda _, change: getattr(change, image) and "")
        return f" left join lateral (select {cells}) {name} on {exists} is not null"

    def call(self, expressions: Iterable[Expression]) -> str:
        """A join that gives `call`: the selected one, or the one that wrote the record."""
        if self._table is CALLS:
            cells = (f"{self.cell(at)} as {name}" for name, at in CALLS.positions.items())
            return f' cross join lateral (select {", ".join(cells)}) "call"'
        if not any(expression.uses_call for expression in expressions):
            return ""
        side = self._side

        def writers(given: Inputs) -> str:
            calls = filter(None, map(given.facts.writer, getattr(given, side)))
            return calls_json({call.seq: call for call in calls}.values())

        def seq(facts: Facts, change: Change) -> str | None:
            return str(call.seq) if (call := facts.writer(change)) else None

        calls = f"jsonb_to_recordset({self._builder.slot((side, 'writers'), writers)}::jsonb)"
        joined = f'"call".seq = {self._array("writer", seq)}::integer'
        return f' left join {calls} "call"{_CALL_COLUMNS} on {joined}'

    def source(self) -> str:
        side = self._side
        if not self._arrays:
            count = self._builder.slot(
                (side, "count"), lambda given: str(len(getattr(given, side)))
            )
            return f'generate_series(1, {count}::integer) {self.alias}("#")'
        arrays = ", ".join(f"{slot}::text[]" for slot in self._arrays)
        names = ", ".join(f'"{slot}"' for slot in self._arrays)
        return f'unnest({arrays}) with ordinality {self.alias}({names}, "#")'
