"""Checking policy SQL with no database at hand. Only `policy check` pays for importing sqlglot."""

import logging
import re
from collections.abc import Iterator
from itertools import product

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from statewatch.core.yamlfile import suggestion
from statewatch.policy.expressions import CALL, IMAGES, RESULTS, Expression
from statewatch.policy.facts import CALLS
from statewatch.policy.rules import Policy
from statewatch.policy.sets import PolicySet
from statewatch.policy.tokens import at, tokenize

_SIDE_EFFECTS = re.compile(
    r"nextval|setval|set_config|dblink\w*|lo_(creat|create|import|export|unlink|put|from_bytea)"
    r"|pg_(notify|(try_)?advisory_\w+|(terminate|cancel)_backend|reload_conf|logical_emit_message)"
)
_CALL_TABLES = ("run.calls", f"run.{RESULTS}")
_KEYWORDS = {"user", "current_role", "current_schema", "current_catalog", "session_user"}
_KEYWORDS |= {"localtime", "localtimestamp", "unknown"}
# @>, <@ and &&, which sqlglot does not count as predicates. Its versions differ in their classes.
_CONTAINMENTS = ("arraycontainsall", "arraycontainedby", "arrayoverlaps")


def lint(policies: PolicySet, *, syntax: bool = True) -> list[str]:
    """Each mistake as `file:line: what and how to fix it`.

    Pass `syntax=False` if PostgreSQL will be asked: it knows its own grammar better.
    """
    mistakes: list[str] = []
    for policy in policies.policies:
        used = [expression for rule in policy.with_scope for expression in rule.expressions]
        for expression in (*used, *policy.unused_defines):
            sql = expression.sql(lambda _: "(null::text)")
            mistakes += _side_effects(policy, expression, sql)
            mistakes += _grammar(policy, expression, sql) if syntax else ()
    return list(dict.fromkeys(mistakes))


def self_comparisons(policies: PolicySet) -> list[str]:
    """A warning, as `file:line: text`, for each comparison of a subquery's row with itself."""
    warnings = []
    for policy in policies.policies:
        for expression in (e for rule in policy.with_scope for e in rule.expressions):
            try:
                tree = _parsed(expression.sql(lambda _: "(null::text)"))
            except (SqlglotError, RecursionError):
                continue  # `lint` or PostgreSQL has its say on that
            for comparison in tree.find_all(exp.Binary, exp.In):
                select = comparison.find_ancestor(exp.Select)
                if select and select is not tree and (found := _on_both_sides(comparison, select)):
                    name, advice = found
                    warnings.append(f"{policy.origin_of(expression, name)}: {advice}")
    return list(dict.fromkeys(warnings))


def _on_both_sides(comparison: "exp.Expr", select: exp.Select) -> tuple[str, str] | None:
    """A column that a comparison seems to take from two rows, and what to write instead.

    A bare name belongs to the innermost FROM that has it. If the other side shows that this very
    subquery has it, or says just the same, both sides are of one row.
    """
    if not isinstance(comparison, exp.Predicate) and comparison.key not in _CONTAINMENTS:
        return None
    left, *others = comparison.iter_expressions()
    sources = {
        source.alias_or_name.lower(): source
        for source in select.find_all(exp.Table, exp.Subquery)
        if source.parent_select is select
    }
    for right in others:
        for one, other in product(_own_columns(left, select), _own_columns(right, select)):
            name, alias = one.name.lower(), (one.table or other.table).lower()
            half_bare = bool(one.table) != bool(other.table) and alias in sources
            if name != other.name.lower() or not (half_bare or left == right):
                continue
            candidates = [sources[alias]] if alias in sources else sources.values()
            if name in CALLS.positions and any(s.name in _CALL_TABLES for s in candidates):
                thing, meant = "call", f"`call.{name}` for the current call"
            else:
                thing, meant = "row", f"each side with its table, such as `new.{name}`"
            return name, (
                f"this compares a {thing} with itself, since `{name}` is the subquery's own on "
                f"both sides; write {meant}"
            )
    return None


def _own_columns(side: "exp.Expr", select: exp.Select) -> list[exp.Column]:
    return [column for column in side.find_all(exp.Column) if column.parent_select is select]


def _parsed(sql: str) -> "exp.Expr":
    logging.getLogger("sqlglot").setLevel(logging.ERROR)
    return sqlglot.parse_one(f"select {sql}", dialect="postgres")


def _side_effects(policy: Policy, expression: Expression, sql: str) -> Iterator[str]:
    tokens = tokenize(sql)
    for index, token in enumerate(tokens):
        if at(tokens, index + 1).text == "(" and _SIDE_EFFECTS.fullmatch(token.name):
            where = policy.origin_of(expression, token.name)
            yield f"{where}: {token.name}() writes; policy SQL is read-only, so take it out"


def _grammar(policy: Policy, expression: Expression, sql: str) -> Iterator[str]:
    try:
        tree = _parsed(sql)
    except (SqlglotError, RecursionError) as error:
        found = error.errors[0] if isinstance(error, ParseError) and error.errors else {}
        word = str(found.get("highlight") or "")
        near = f" near `{word}`" if word else ""
        yield (
            f"{policy.origin_of(expression, word)}: SQL syntax error{near}; correct it, or if it "
            "is valid, check with --database URL, which asks PostgreSQL itself"
        )
        return
    for column in () if expression in policy.unused_defines else tree.find_all(exp.Column):
        if column.find_ancestor(exp.Select, exp.Values) is not tree:
            continue  # it may belong to a table of the subquery
        first = column.parts[0]
        quoted = bool(first.args.get("quoted"))
        name = first.name if quoted else first.name.lower()
        if name in (*IMAGES, CALL) or name in CALLS.positions or name in _KEYWORDS:
            continue
        hint = suggestion(name, IMAGES if column.table else [*policy.defines, "arguments"])
        if name in policy.params and not column.table:
            hint = f"; write the param as :{name}"
        elif "did you mean" not in hint and not column.table:
            hint = f"; write a column as new.{name} or old.{name}, and text as '{name}'"
        yield f"{policy.origin_of(expression, name)}: unknown name `{name}`{hint}"
