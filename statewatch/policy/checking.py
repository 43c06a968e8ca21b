"""Checking policies against a database's tables, columns and types, without running a rule."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed, Unavailable
from statewatch.core.records import Catalog, Table
from statewatch.core.yamlfile import Mistakes, suggestion
from statewatch.policy import statements
from statewatch.policy.access import TableAccess
from statewatch.policy.bound import BoundRule, Tie, UnknownName, names_table, resolve
from statewatch.policy.expressions import Expression
from statewatch.policy.facts import CALLS
from statewatch.policy.literals import JSON_TYPES
from statewatch.policy.reader import Query, Reader
from statewatch.policy.rulebook import Binding, Rulebook
from statewatch.policy.rules import Policy, Rule, Selector, is_glob, matches
from statewatch.policy.sets import PolicySet
from statewatch.policy.sql import Statement, comparable

_Mistakes = dict[str, str | None]  # each with its SQLSTATE, if PostgreSQL found it
_TABLES_PER_GLOB = 20  # on which PostgreSQL is asked about a rule's SQL
_UNKNOWN = re.compile(r'(column|relation) "?([^"]+?)"? does not exist')
_RUN_COLUMNS = ["call", "table_name", "op", "key", "before", "after", *CALLS.positions]
_RUN_COLUMNS += ["result", "role", "text"]


class _Trial(NamedTuple):
    """A query that fails if, and only if, one part of a policy is wrong."""

    origin: str
    subject: str
    query: Query
    expression: Expression | None = None


class _Examiner(NamedTuple):
    reader: Reader
    access: TableAccess


async def check_against(policies: PolicySet, catalog: Catalog, reader: Reader) -> list[str]:
    """Each mistake as `file:line: what and how to fix it`."""
    return list(await _survey(policies, catalog, reader))


async def vet(policies: PolicySet, catalog: Catalog, reader: Reader) -> list[str]:
    """For a sidecar that loads policies: raise BadInput for SQL that no database could run.

    Returns the other mistakes as warnings, since a migration or a grant may yet put them right.
    """
    mistakes = await _survey(policies, catalog, reader)
    if broken := [
        text for text, sqlstate in mistakes.items() if sqlstate == sqlstates.SYNTAX_ERROR
    ]:
        raise Mistakes(broken)
    return list(mistakes)


async def _survey(policies: PolicySet, catalog: Catalog, reader: Reader) -> _Mistakes:
    try:
        return await _survey_with(policies, catalog, _Examiner(reader, TableAccess(reader)))
    except QueryFailed as error:
        raise Unavailable(f"Cannot check the policies: {error}.") from None


async def _survey_with(policies: PolicySet, catalog: Catalog, examiner: _Examiner) -> _Mistakes:
    mistakes: _Mistakes = {}
    for policy in policies.policies:
        binding = Rulebook([policy]).bind(catalog)
        mistakes |= dict.fromkeys(_pattern_mistakes(policy, catalog))
        if bad_types := await _failures(policy, catalog, examiner, list(_param_trials(policy))):
            mistakes |= bad_types
            continue
        for rule in policy.with_scope:
            problems = [*binding.unknown_tables(rule)]
            problems += [problem for tie in _ties(binding, rule) for problem in tie.problems]
            mistakes |= dict.fromkeys(map(_placed, problems[:_TABLES_PER_GLOB]))
            if not problems:
                found = await _hidden_rows(binding, rule, examiner.access)
                mistakes |= found or await _check_rule(binding, rule, examiner)
    return mistakes


async def _hidden_rows(binding: Binding, rule: Rule, access: TableAccess) -> _Mistakes:
    """Whoever is checking may well see rows that the gated role does not."""
    read = [(e.origin, table) for e in rule.expressions for table in sorted(e.tables)]
    if rule.selector and rule.accepts_untouched:
        origin = rule.policy.document.where(*rule.location, "table")
        tables = binding.all_tables(rule.selector)[:_TABLES_PER_GLOB]
        read += [(origin, f"{t.schema}.{t.relation}") for t in tables if not t.virtual]
    obstacles = [(origin, await access.obstacle(table)) for origin, table in read]
    for expression in rule.expressions:
        called = await access.caller_obstacles(expression.sql(lambda _: "null"))
        obstacles += [(expression.origin, obstacle) for obstacle in called]
    return {
        f"{origin}: {obstacle}": sqlstates.INSUFFICIENT_PRIVILEGE
        for origin, obstacle in obstacles
        if obstacle
    }


def _placed(problem: UnknownName) -> str:
    rule, origin = problem.rule, problem.origin
    where = (
        origin if isinstance(origin, str) else rule.policy.document.where(*rule.location, *origin)
    )
    return f"{where}: {problem.text}"


def _pattern_mistakes(policy: Policy, catalog: Catalog) -> Iterator[str]:
    for key, patterns in (("ignore", policy.ignore), ("unordered", policy.unordered)):
        for index, pattern in enumerate(patterns):
            where, (name, _, column) = policy.document.where(key, index), pattern.rpartition(".")
            tables = [t for t in catalog.tables.values() if names_table(name, t, catalog)]
            columns = {found.name: found for table in tables for found in table.columns}
            if not tables and not is_glob(name):
                yield f"{where}: there is no table `{name}`{suggestion(name, catalog.tables)}"
            elif is_glob(name) or is_glob(column):
                continue  # may well match nothing
            elif not any(matches(known, [column]) for known in columns):
                yield f"{where}: {name} has no column `{column}`{suggestion(column, columns)}"
            elif key == "unordered" and not _holds_lists(columns[column].base):
                yield f"{where}: {pattern} is neither an array nor JSON, so it has no order"


def _holds_lists(base: str) -> bool:
    return base in JSON_TYPES or base.startswith("_")


def _ties(binding: Binding, rule: Rule) -> list[Tie]:
    subjects = binding.all_tables(rule.selector) if rule.selector else []
    each = binding.all_tables(rule.for_each) if rule.for_each else []
    return [*(binding.rule(rule, t) for t in subjects), *(binding.each(rule, t) for t in each)]


def _param_trials(policy: Policy) -> Iterator[_Trial]:
    for name, kind in policy.params.items():
        query = Query("select $1::regtype::text", [kind])
        yield _Trial(policy.document.where("params", name), f"the param {name}", query)


async def _check_rule(binding: Binding, rule: Rule, examiner: _Examiner) -> _Mistakes:
    policy, ties = rule.policy, _ties(binding, rule)
    bounds = [tie.table for tie in ties if isinstance(tie, BoundRule)][:_TABLES_PER_GLOB]
    eaches: list[Tie | None] = [tie for tie in ties if not isinstance(tie, BoundRule)]
    del eaches[_TABLES_PER_GLOB:]
    if (rule.selector and not bounds) or (rule.for_each and not rule.for_each.query and not eaches):
        return {}  # a glob that matches nothing
    trials = [trial for tie in ties[:_TABLES_PER_GLOB] for trial in _literal_trials(tie)]
    bare = replace(rule, when=None, check=None, lock=None, values={}, computed={})
    if rule.for_each and (picks := rule.for_each.query or rule.for_each.where):
        trials += [
            _trial("for_each", picks, statements.instances(bare, e)) for e in eaches or [None]
        ]
    if mistakes := await _failures(policy, binding.catalog, examiner, trials):
        return mistakes  # the rest is built on these
    tables: list[Table | None] = [*bounds] or [None]
    trials = [
        trial
        for table in tables
        for each in eaches or [None]
        for trial in _expression_trials(rule, bare, table, each)
    ]
    return await _failures(policy, binding.catalog, examiner, trials)


def _literal_trials(tie: Tie) -> Iterator[_Trial]:
    rule = tie.rule
    at = rule.location if tie.selector is rule.selector else (*rule.location, "for_each")
    literals = [("key", literal) for literal in tie.sql_key]
    if isinstance(tie, BoundRule):
        literals += [("values", v) for _, v in tie.compared if not isinstance(v, Expression)]
    for key, literal in literals:
        column = tie.table.columns[literal.position]
        query = Query(f"select ({comparable(column, '$1')})::text", [literal.text])
        origin = rule.policy.document.where(*at, key, column.name)
        yield _Trial(origin, f"the value for {tie.table.name}.{column.name}", query)


def _expression_trials(
    rule: Rule, bare: Rule, table: Table | None, each: Tie | None
) -> Iterator[_Trial]:
    """The rule with one of its expressions at a time, so that a mistake has a line."""
    selector = rule.selector or Selector()

    def alone(part: Rule, where: Expression | None = None) -> Statement:
        only = replace(selector, key={}, where=where)
        bound = BoundRule(part, only, table, frozenset(), frozenset()) if table else None
        return (
            statements.lock_values(part, bound, each)
            if part.lock
            else statements.selected(part, bound, each, only_faulty=False)
        )

    if selector.where:
        yield _trial("where", selector.where, alone(bare, selector.where))
    if rule.when:
        yield _trial("when", rule.when, alone(replace(bare, when=rule.when)))
    if rule.check:
        yield _trial("check", rule.check, alone(replace(bare, check=rule.check)))
    if rule.lock:
        yield _trial("lock", rule.lock, alone(replace(bare, lock=rule.lock)))
    for name, sql in rule.computed.items():
        yield _trial(f"computed: {name}", sql, alone(replace(bare, computed={name: sql})))


def _trial(key: str, expression: Expression, statement: Statement) -> _Trial:
    query = Query(f"select * from ({statement.sql}) trial limit 0", [None] * len(statement.slots))
    return _Trial(expression.origin, f"`{key}`", query, expression)


async def _failures(
    policy: Policy, catalog: Catalog, examiner: _Examiner, trials: list[_Trial]
) -> _Mistakes:
    mistakes: _Mistakes = {}
    while trials:
        try:
            await examiner.reader.read([trial.query for trial in trials])
        except QueryFailed as error:
            if error.sqlstate.startswith(("08", "57")):  # gone, or stuck behind a migration
                raise
            if text := await examiner.access.remaining(error):
                left = QueryFailed(error.sqlstate, text)
                mistakes[_explained(policy, catalog, trials[error.index], left)] = error.sqlstate
            trials = trials[error.index + 1 :]
        else:
            break
    return mistakes


def _explained(policy: Policy, catalog: Catalog, trial: _Trial, error: QueryFailed) -> str:
    origin, hint, expression = trial.origin, "", trial.expression
    if expression and (unknown := _UNKNOWN.match(str(error))):
        name = unknown[2].rpartition(".")[2]
        origin = policy.origin_of(expression, name)
        tables = filter(None, (resolve(table, catalog) for table in expression.tables))
        columns = [column for table in tables for column in table.positions]
        columns += [*policy.defines, *(_RUN_COLUMNS if expression.run_tables else ())]
        hint = suggestion(name, columns if unknown[1] == "column" else catalog.tables)
    elif str(error).startswith("permission denied"):
        hint = "; check with a role that may read it, and grant that to the gated role too"
    text = re.sub(r"^argument of [A-Z ]+ must", "it must", str(error))
    return f"{origin}: {trial.subject}: {text}{hint}"
