"""Checking policy SQL with no database at hand. Only `policy check` pays for importing sqlglot."""

import logging
import re
from collections.abc import Iterator

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from statewatch.core.yamlfile import suggestion
from statewatch.policy.expressions import IMAGES, Expression
from statewatch.policy.facts import CALLS
from statewatch.policy.rules import Policy
from statewatch.policy.sets import PolicySet
from statewatch.policy.tokens import at, tokenize

_SIDE_EFFECTS = re.compile(
    r"nextval|setval|set_config|dblink\w*|lo_(creat|create|import|export|unlink|put|from_bytea)"
    r"|pg_(notify|(try_)?advisory_\w+|(terminate|cancel)_backend|reload_conf|logical_emit_message)"
)
_KEYWORDS = {"user", "current_role", "current_schema", "current_catalog", "session_user"}
_KEYWORDS |= {"localtime", "localtimestamp", "unknown"}


def lint(policies: PolicySet, *, syntax: bool = True) -> list[str]:
    """Each mistake as `file:line: what and how to fix it`.

    Pass `syntax=False` if PostgreSQL will be asked: it knows its own grammar better.
    """
    logging.getLogger("sqlglot").setLevel(logging.ERROR)
    mistakes: list[str] = []
    for policy in policies.policies:
        used = [expression for rule in policy.rules for expression in rule.expressions]
        for expression in (*used, *policy.unused_defines):
            sql = expression.sql(lambda _: "(null::text)")
            mistakes += _side_effects(policy, expression, sql)
            mistakes += _grammar(policy, expression, sql) if syntax else ()
    return list(dict.fromkeys(mistakes))


def _side_effects(policy: Policy, expression: Expression, sql: str) -> Iterator[str]:
    tokens = tokenize(sql)
    for index, token in enumerate(tokens):
        if at(tokens, index + 1).text == "(" and _SIDE_EFFECTS.fullmatch(token.name):
            where = policy.origin_of(expression, token.name)
            yield f"{where}: {token.name}() writes; policy SQL is read-only, so take it out"


def _grammar(policy: Policy, expression: Expression, sql: str) -> Iterator[str]:
    try:
        tree = sqlglot.parse_one(f"select {sql}", dialect="postgres")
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
        if name in IMAGES or name in CALLS.positions or name in _KEYWORDS:
            continue
        hint = suggestion(name, IMAGES if column.table else [*policy.defines, "arguments"])
        if name in policy.params and not column.table:
            hint = f"; write the param as :{name}"
        elif "did you mean" not in hint and not column.table:
            hint = f"; write a column as new.{name} or old.{name}, and text as '{name}'"
        yield f"{policy.origin_of(expression, name)}: unknown name `{name}`{hint}"
