"""Findings as sentences, with nothing in them that is to be redacted."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from statewatch.core import jsontext, values
from statewatch.core.model import Finding, Kind, Run
from statewatch.core.records import Change, Table
from statewatch.core.redaction import Redaction, hidden_values, leaves
from statewatch.policy.bound import BoundRule, Fault
from statewatch.policy.expressions import WHOLE_ROW, Expression
from statewatch.policy.facts import CALLS, tool_of
from statewatch.policy.literals import Literal
from statewatch.policy.rules import CLOSED_WORLD, TOOLS, Policy, Rule
from statewatch.policy.upkeep import column_advice, record_advice

_MAX_SHOWN = 200  # characters of one value or expression
_MAX_LISTED = 5  # records in one sentence
_PAST = {"insert": "inserted", "update": "updated", "delete": "deleted"}


def record_order(change: Change) -> list[tuple[int, str]]:
    """An order that does not depend on that of the writes, with 9 before 10."""
    cells = [change.table.name, *(change.row[at] or "" for at in change.table.key_positions)]
    return [(len(cell), cell) for cell in cells]


def _short(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."


def _shown(value: Any) -> str:
    return "NULL" if value is None else _short(jsontext.dumps(value).decode())


def _pairs(pairs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_shown(value)}" for name, value in pairs.items())


def _hidden_leaves(value: Any, redacted: Any) -> Iterator[str]:
    return (str(leaf) for hidden in hidden_values(value, redacted) for leaf in leaves(hidden))


class Wording:
    def __init__(
        self, run: Run, intents: Mapping[Policy, Mapping[str, Any]], redaction: Redaction
    ) -> None:
        self._run, self._redaction = run, redaction
        self._intents = intents  # by the policies that they brought

    @cached_property
    def _all_params(self) -> list[Mapping[str, Any]]:
        stated = (intent.get("params", {}) for intent in self._run.stated_intents)
        return [self._run.params, *stated]

    @cached_property
    def _hidden_arguments(self) -> set[str]:
        return {
            leaf
            for call in self._run.calls
            for leaf in _hidden_leaves(
                call.arguments, self._redaction.arguments(call.tool, call.arguments)
            )
        }

    @cached_property
    def _secrets(self) -> set[str]:
        """Redacted params and arguments, which a tool may have copied into any column."""
        return self._hidden_arguments.union(
            *(_hidden_leaves(params, self._redaction.params(params)) for params in self._all_params)
        )

    def _value(self, table: Table, position: int, text: str | None, hide: bool = False) -> Any:
        value = values.to_json(table.columns[position].base, text)
        if text is None or not (self._redaction or self._redaction.hidden(table)):
            return value
        # A very short secret is part of too many harmless values to hide them all.
        texts = {text, *map(str, leaves(value))}
        holds_secret = not texts.isdisjoint(self._secrets) or any(
            len(secret) > 3 and secret in leaf for secret in self._secrets for leaf in texts
        )
        if hide or holds_secret or position in self._redaction.hidden(table):
            return self._redaction.digest(text)
        return value

    def _may_reveal(self, expression: Expression, table: Table, rule: Rule) -> bool:
        """Whether what the SQL computes could be made from something that is redacted."""
        hidden = {table.columns[at].name for at in self._redaction.hidden(table)}
        if any(name in hidden or (hidden and name == WHOLE_ROW) for _, name in expression.columns):
            return True
        if not self._redaction:
            return False
        used = [{name: given.get(name) for name in expression.params} for given in self._all_params]
        return bool(
            expression.tables
            or expression.run_tables
            or "reply" in expression.params
            or (expression.uses_call and self._hidden_arguments)
            or any(self._redaction.params(params) != params for params in used)
            or (rule.for_each and expression.images & {"each", "each_old"})
        )

    def _literals(self, table: Table, literals: Sequence[Literal]) -> dict[str, Any]:
        columns = table.columns
        return {columns[v.position].name: self._value(table, v.position, v.text) for v in literals}

    def _key(self, change: Change) -> dict[str, Any]:
        table, row = change.table, change.row
        return {
            table.columns[at].name: self._value(table, at, row[at]) for at in table.key_positions
        }

    def record(self, change: Change) -> str:
        if change.table is CALLS:
            return f"call {change.row[0]} to {_short(tool_of(change))}"
        return f"{change.table.name} ({_pairs(self._key(change))})"

    def records(self, changes: Sequence[Change]) -> str:
        first = heapq.nsmallest(_MAX_LISTED, changes, key=record_order)
        rest = f" and {len(changes) - len(first)} more" if len(changes) > len(first) else ""
        return ", ".join(map(self.record, first)) + rest

    def query_row(self, text: str) -> str:
        return "a row of its query" if self._redaction else _short(text)

    def _event(self, change: Change) -> str:
        if change.table is CALLS:
            return f"The call to {_short(tool_of(change))}"
        return f"The {change.op} of {self.record(change)}"

    def _about(self, change: Change | None) -> dict[str, Any]:
        if change is None:
            return {}
        if change.table is CALLS:
            return {"tool": tool_of(change)}
        table = change.table
        return {"table": table.name, "key": self._key(change), "irreversible": table.virtual}

    def wrong(self, rule: Rule, change: Change | None, fault: Fault) -> Finding:
        about = self._about(change)
        if fault.position is None or change is None:
            subject = self._event(change) if change else "The run"
            check = rule.check.text if rule.check else ""
            verb = "is forbidden" if rule.forbids else f"fails the check `{_short(check)}`"
            row = f" for {self.query_row(fault.expected)}" if fault.expected else ""
            return _finding("wrong", rule, f"{subject} {verb}{row}.", **about)
        table, at = change.table, fault.position
        column = table.columns[at].name
        source = rule.computed.get(column)
        hide = bool(source and self._may_reveal(source, table, rule))
        expected, actual = self._value(table, at, fault.expected, hide), None
        if change.after is None and not (rule.selector and "delete" in rule.selector.ops):
            due = f"`{_short(source.text)}`" if source else _shown(expected)
            text = f"{self.record(change)} was deleted, but should be there with {column} {due}."
        else:
            actual = self._value(table, at, change.row[at])
            text = f"In {self.record(change)}, {column} is {_shown(actual)}"
            text += f" but should be {_shown(expected)}."
        return _finding(
            "wrong", rule, text, column=column, expected=expected, actual=actual, **about
        )

    def stray(self, policy: Policy, change: Change) -> Finding:
        text = f"{self._event(change)} is neither expected nor allowed.{record_advice(change)}"
        return Finding("extra", policy.name, CLOSED_WORLD, text, **self._about(change))

    def stray_column(self, rule: Rule, change: Change, position: int) -> Finding:
        table, name = change.table, change.table.columns[position].name
        was = self._value(table, position, (change.before or change.row)[position])
        now = self._value(table, position, change.row[position])
        text = f"In {self.record(change)}, {name} was changed from {_shown(was)} to {_shown(now)}"
        text += f" but should have been left alone.{column_advice(table, position)}"
        about = self._about(change)
        return _finding("extra", rule, text, column=name, expected=was, actual=now, **about)

    def refused_tool(self, policy: Policy, tool: str) -> Finding:
        text = f"The tool {_short(tool)} is not among the tools that may be called."
        return Finding("extra", policy.name, TOOLS, text, tool=tool)

    def surplus(self, rule: Rule, changes: Sequence[Change], most: int, each: str = "") -> Finding:
        text = f"Expected at most {most} {_noun(rule, most)}{self._condition(rule, each)}"
        text += f", but found {len(changes)}: {self.records(changes)}."
        about = self._about(max(changes, key=record_order))
        return _finding("extra", rule, text, expected=most, actual=len(changes), **about)

    def missing(self, rule: Rule, bound: BoundRule | None, found: int, each: str) -> Finding:
        """`bound` is the rule on its table, if it names just one."""
        assert rule.selector
        about: dict[str, Any] = {"tool": ", ".join(rule.selector.tools) or None}
        about["table"] = ", ".join(rule.selector.tables) or None
        subject = _noun(rule, rule.least)
        due = [f"{name}=`{_short(sql.text)}`" for name, sql in rule.computed.items()]
        if bound and bound.table is not CALLS:
            key = self._literals(bound.table, bound.literal_key)
            about |= {"table": bound.table.name, "key": key or None}
            about["irreversible"] = bound.table.virtual
            subject += f" ({_pairs(key)})" if key else ""
            literals = [*bound.values, *(v for _, v in bound.compared if isinstance(v, Literal))]
            due[:0] = [_pairs(self._literals(bound.table, literals))] if literals else []
        least = f"{rule.least}" if rule.least == rule.most else f"at least {rule.least}"
        text = f"Expected {least} {subject}{self._condition(rule, each)}"
        text += f", with {', '.join(due)}" if due else ""
        text += f", but found {found or 'none'}."
        return _finding("missing", rule, text, expected=rule.least, actual=found, **about)

    def _condition(self, rule: Rule, each: str) -> str:
        text = f" where `{_short(rule.where.text)}`" if rule.where else ""
        text += f" for {each}" if each else ""
        intent = self._intents.get(rule.policy, {})
        if "workflow" in intent:
            params = _short(_pairs(self._redaction.params(intent.get("params", {}))))
            text += f" for the intent {intent['workflow']}" + (f" ({params})" if params else "")
        return text

    def approval(self, rule: Rule, changes: Sequence[Change]) -> str:
        def details(change: Change) -> str:
            table, row = change.table, change.row
            if table is CALLS:
                given = self._redaction.arguments(tool_of(change), jsontext.loads(row[2] or ""))
                return f"{self._event(change)} with {_shown(given)}"
            names = [] if change.after is None else change.changed_columns()
            at = table.positions
            pairs = {n: self._value(table, at[n], row[at[n]]) for n in names if n not in table.key}
            return self._event(change) + (f" with {_short(_pairs(pairs))}" if pairs else "")

        more = f", and {len(changes) - 1} more," if len(changes) > 1 else ""
        return _led(rule, f"{details(min(changes, key=record_order))}{more} needs approval.")


def _noun(rule: Rule, count: int) -> str:
    selector, plural = rule.selector, "" if count == 1 else "s"
    assert selector
    if selector.tools:
        return f"successful call{plural} to {' or '.join(selector.tools)}"
    kinds = " or ".join(_PAST[op] for op in selector.ops)
    return f"{kinds} record{plural} in {' or '.join(selector.tables)}".lstrip()


def _led(rule: Rule, text: str) -> str:
    if not rule.message:
        return text
    return f"{rule.message}{'' if rule.message[-1] in '.!?' else '.'} {text}"


def _finding(kind: Kind, rule: Rule, text: str, **about: Any) -> Finding:
    return Finding(kind, rule.policy.name, rule.name, _led(rule, text), **about)


MAX_FINDINGS = 100  # of one kind by one rule; one more says how many were left out


def capped(
    items: Sequence[Any], order: Callable[[Any], Any], word: Callable[[Any], Finding]
) -> list[Finding]:
    findings = [word(item) for item in heapq.nsmallest(MAX_FINDINGS, items, key=order)]
    if rest := len(items) - len(findings):
        last = findings[-1]
        text = f"{rest} more findings like these are not listed."
        findings.append(Finding(last.kind, last.policy, last.rule, text, actual=rest))
    return findings
