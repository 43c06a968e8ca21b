"""Policies and their rules as loaded: checked, but not yet tied to any table."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

from statewatch.core.yamlfile import Location, YamlDocument
from statewatch.policy.expressions import RESULTS, WHOLE_ROW, Expression
from statewatch.policy.schema import Commit, Mode

Section = Literal["expect", "allow", "require", "approve", "scope"]

REQUEST = "request"  # the policy that comes with a run
INTENTS = "run.intents"  # the policy of an intent that is an `expect`, and of `intents: []`
CLOSED_WORLD = "closed-world"  # the rule of a finding about what no rule selects
TOOLS = "tools"  # the rule of a finding about a call outside the `tools` list
# Keywords that stand before a parenthesis, and common functions of their arguments alone.
_READ_NO_TABLE = frozenset(
    [
        "select",
        "from",
        "where",
        "and",
        "or",
        "not",
        "in",
        "exists",
        "any",
        "all",
        "some",
        "case",
        "when",
        "then",
        "else",
        "between",
        "like",
        "ilike",
        "array",
        "row",
        "cast",
        "coalesce",
        "nullif",
        "greatest",
        "least",
        "extract",
        "substring",
        "trim",
        "position",
        "numeric",
        "varchar",
        "count",
        "sum",
        "min",
        "max",
        "avg",
        "bool_and",
        "bool_or",
        "lower",
        "upper",
        "length",
        "left",
        "right",
        "concat",
        "replace",
        "split_part",
        "starts_with",
        "abs",
        "round",
        "floor",
        "ceil",
        "date_trunc",
        "to_jsonb",
        "jsonb_array_length",
        "cardinality",
    ]
)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True, eq=False)
class Selector:
    """Picks changes or calls; in `for_each` it may pick the rows of a query instead."""

    tables: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()  # empty for any
    key: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[str, ...] = ()
    where: Expression | None = None
    query: Expression | None = None


@dataclass(eq=False)
class Rule:
    policy: "Policy"
    section: Section
    name: str
    location: Location  # in the policy's document
    selector: Selector | None = None  # None for one assertion about the run
    for_each: Selector | None = None
    when: Expression | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    computed: Mapping[str, Expression] = field(default_factory=dict)
    check: Expression | None = None
    columns: Sequence[str] = ()
    least: int = 0
    most: int | None = None
    at_end: bool = False
    lock: Expression | None = None
    message: str = ""
    # `expect` rules, this one among them, that ask for different inserts into one table and can
    # be told apart only by their values.
    peers: Sequence["Rule"] = ()

    @cached_property
    def expressions(self) -> list[Expression]:
        found = [self.when, self.check, self.lock, *self.computed.values()]
        for selector in filter(None, (self.selector, self.for_each)):
            found += [selector.where, selector.query]
        return [expression for expression in found if expression]

    @cached_property
    def params(self) -> frozenset[str]:
        return frozenset(name for expression in self.expressions for name in expression.params)

    @cached_property
    def run_tables(self) -> frozenset[str]:
        return frozenset(name for expression in self.expressions for name in expression.run_tables)

    @property
    def where(self) -> Expression | None:
        return self.selector.where if self.selector else None

    @cached_property
    def forbids(self) -> bool:
        return bool(self.check and self.check.text.lower() == "false")

    @property
    def conditional(self) -> bool:
        """Whether what it selects may still change before the run ends."""
        where = self.where
        reads_words = where and ("reply" in where.params or "messages" in where.run_tables)
        return bool(self.when or self.for_each or reads_words)

    @cached_property
    def counts_inserts(self) -> bool:
        """Whether an insert past its count shows at that very commit."""
        if self.most is None or self.conditional or not self.selector or self.selector.tools:
            return False
        return "insert" in (self.selector.ops or ("insert",))

    @property
    def is_guard(self) -> bool:
        """Whether it is judged at each commit or call."""
        return self.section in ("require", "approve") and not self.at_end

    @property
    def is_counted(self) -> bool:
        return bool(self.least) or self.most is not None

    @property
    def accepts_untouched(self) -> bool:
        """Whether records that were already right make up a shortfall."""
        return bool(self.least and self.selector and self.selector.tables and not self.selector.ops)

    @property
    def reads_live(self) -> bool:
        return self.accepts_untouched or any(expression.tables for expression in self.expressions)

    @cached_property
    def live_tables(self) -> frozenset[str]:
        return frozenset(name for expression in self.expressions for name in expression.tables)

    @cached_property
    def can_go_stale(self) -> bool:
        """Whether others' writes can change its answer: it reads a table, or calls a function.

        One that reads the client's settings has no answer outside the client's transaction.
        """
        sql = " ".join(part for expression in self.expressions for part in expression.parts)
        if "current_setting" in sql.lower():
            return False
        called = re.findall(r'([\w."]+) ?\(', sql.lower())
        return bool(self.live_tables) or not _READ_NO_TABLE.issuperset(called)

    @property
    def reads_calls(self) -> bool:
        return any(e.uses_call or e.run_tables & {"calls", RESULTS} for e in self.expressions)

    @property
    def reads_changes(self) -> bool:
        return any("changes" in expression.run_tables for expression in self.expressions)

    @property
    def column_names(self) -> frozenset[str]:
        """Every column of a changed record whose value it reads; `*` stands for all."""
        names = {name for expression in self.expressions for _, name in expression.columns}
        names.update(self.values, self.computed, [WHOLE_ROW] if self.reads_changes else [])
        for selector in filter(None, (self.selector, self.for_each)):
            names.update(selector.key)
        return frozenset(names)


@dataclass(eq=False)
class Policy:
    name: str
    source: Callable[[], YamlDocument]  # a request's is made only if someone asks for it
    mode: Mode = "observe"
    commit: Commit = "per_transaction"
    settle_seconds: float = 0
    workflows: tuple[str, ...] = ()  # empty for every run
    params: Mapping[str, str] = field(default_factory=dict)  # name -> PostgreSQL type
    defines: Mapping[str, str] = field(default_factory=dict)  # name -> its key in the document
    unused_defines: Sequence[Expression] = ()  # only to be checked
    ignore: Sequence[str] = ()
    unordered: Sequence[str] = ()
    tools: Sequence[str] | None = None
    closed: bool = False  # whatever no `expect` or `allow` rule selects is extra
    rules: tuple[Rule, ...] = ()
    scope: tuple[Rule, ...] = ()  # each has nothing but its selector, and judges nothing

    @property
    def with_scope(self) -> tuple[Rule, ...]:
        """All that has SQL to be checked."""
        return (*self.scope, *self.rules)

    @property
    def holds_runs(self) -> bool:
        return (self.mode, self.commit) == ("enforce", "per_run")

    def copy(self, commit: Commit) -> "Policy":
        """One that is judged apart from this, since policies and rules go by their identity."""
        twin = replace(self, commit=commit)
        twins = {rule: replace(rule, policy=twin) for rule in self.rules}
        for rule in twins.values():
            rule.peers = [twins[peer] for peer in rule.peers]
        twin.rules = tuple(twins.values())
        twin.scope = tuple(replace(entry, policy=twin) for entry in self.scope)
        return twin

    @cached_property
    def document(self) -> YamlDocument:
        return self.source()

    @property
    def text(self) -> str:
        return self.document.text

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="backslashreplace")).hexdigest()

    @cached_property
    def rule_names(self) -> tuple[str, ...]:
        """Every `rule` that a finding of this policy can have."""
        implied = [CLOSED_WORLD] * self.closed + [TOOLS] * (self.tools is not None)
        return tuple(dict.fromkeys([*(rule.name for rule in self.rules), *implied]))

    def rule_text(self, rule: str) -> str:
        """The rule as it was written; empty for an unknown name."""
        sections = {TOOLS: ["tools"], CLOSED_WORLD: ["expect", "allow"]}.get(rule, [])
        texts = [(section, self.document.excerpt(section)) for section in sections]
        found = [f"{section}:\n{text}" for section, text in texts if text]
        found += [self.document.excerpt(*each.location) for each in self.rules if each.name == rule]
        return "\n".join(filter(None, found))

    def origin_of(self, expression: Expression, word: str) -> str:
        """`file:line` of a word in some SQL, which may have come from a define."""
        pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)
        if not pattern.search(expression.text):
            for key in self.defines.values():
                if pattern.search(self.document.value["define"][key]):
                    return self.document.where("define", key)
        return expression.origin
