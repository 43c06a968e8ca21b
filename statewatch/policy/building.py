"""From a document or a request to a policy, with every mistake that needs no database."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from pydantic import ValidationError

from statewatch.core import jsontext, yamlfile
from statewatch.core.errors import BadInput
from statewatch.core.yamlfile import Location, Mistakes, Plain, YamlDocument, suggestion
from statewatch.policy import schema
from statewatch.policy.defines import Defines
from statewatch.policy.expressions import IMAGES, Expression, analyse
from statewatch.policy.rules import (
    CLOSED_WORLD,
    INTENTS,
    REQUEST,
    TOOLS,
    Policy,
    Rule,
    Section,
    Selector,
)
from statewatch.policy.tokens import SqlMistake, tokenize

_SECTIONS: tuple[Section, ...] = ("expect", "allow", "require", "approve")
_BUILT_IN_PARAMS = {"now": "timestamptz", "reply": "text"}
_TYPE = re.compile(
    r'(\w+\.|"[^"]+"\.)?(\w+|"[^"]+")( precision| varying)?( ?\(\d+(, ?\d+)?\))?'
    r"( with(out)? time zone)?(\[\])*",
    re.IGNORECASE,
)
_FOREIGN_TYPES = {"string": "text", "str": "text", "number": "numeric", "datetime": "timestamptz"}
_FOREIGN_TYPES |= {"list": "text[]", "array": "text[]", "object": "jsonb", "dict": "jsonb"}
_NEEDED = ("name", "params", "define")
_CHANGE, _EACH = ("old", "new"), ("each", "each_old")


def policy_from_document(
    document: YamlDocument, max_bytes: int, mistakes: list[str]
) -> Policy | None:
    """Add to `mistakes`, and return what is sound of the policy so that checks can go on."""
    try:
        return _Builder(document, max_bytes, mistakes).policy()
    except ValidationError as error:
        found = list(yamlfile.explain(error, schema.PolicySpec))
    mistakes += [f"{document.where(*at)}: {text}" for at, text in found]
    # Without its name, params or defines, the rest would be full of mistakes that are none.
    for at, text in found:
        if not at or at[0] in _NEEDED or any(f"`{key}`" in text for key in _NEEDED[1:]):
            return None
    unsound = {at[:2] if at[0] in _SECTIONS else at[:1] for at, _ in found}
    return _Builder(document, max_bytes, mistakes, unsound).policy()


def policy_from_request(request: Mapping[str, Any], name: str = REQUEST) -> Policy:
    given = {key: value for key, value in request.items() if value is not None}
    try:
        spec = schema.RequestSpec.model_validate(given)
    except ValidationError as error:
        found = yamlfile.explain(error, schema.RequestSpec)
        raise Mistakes(f"{'.'.join(map(str, at))}: {text}" for at, text in found) from None
    for _, mistake in _pattern_mistakes(spec.ignore):
        raise BadInput(f"ignore: {mistake}")

    def source() -> YamlDocument:
        text = jsontext.dumps({"name": name, **given}, sort_keys=True).decode()
        return YamlDocument(name, given, text + "\n")

    policy = Policy(name, source, spec.mode, spec.commit, ignore=spec.ignore, closed=True)
    rules = []
    for index, effect in enumerate(spec.expect):
        selector = Selector((effect.table,), tuple(effect.op or ()), effect.key)
        rule, location = _default_name("expect", selector), ("expect", index)
        rules.append(
            Rule(policy, "expect", rule, location, selector, values=effect.values, least=1, most=1)
        )
    policy.rules = _with_peers(rules)
    return policy


def _default_name(section: Section, selector: Selector | None) -> str:
    parts = (*selector.tables, *selector.tools, *selector.ops) if selector else ()
    return "-".join((section, *parts))


def _pattern_mistakes(patterns: Sequence[str]) -> Iterator[tuple[int, str]]:
    for index, pattern in enumerate(patterns):
        if not all(pattern.rpartition(".")):
            name = pattern.strip(".")
            yield index, f"write `table.column`: `*.{name}` for a column, `{name}.*` for a table"


def _with_peers(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    groups = defaultdict(list)
    for rule in rules:
        selector = rule.selector
        if rule.section != "expect" or rule.conditional or not selector:
            continue
        if selector.ops == ("insert",) and not selector.key and not selector.where:
            groups[selector.tables].append(rule)
    for group in groups.values():
        wanted = {(name, repr(value)) for rule in group for name, value in rule.values.items()}
        conflicting = len(wanted) > len({name for name, _ in wanted})
        # A request has no `count`, so it asks for two equal inserts by listing one twice.
        is_request = group[0].policy.name in (REQUEST, INTENTS)
        repeated = is_request and len({*map(_wants, group)}) < len(group)
        if conflicting or repeated:
            group.sort(key=lambda rule: (_wants(rule), rule.name))
            for rule in group:
                rule.peers = group
    return tuple(rules)


def _wants(rule: Rule) -> str:
    return repr(sorted(rule.values.items()))


def _without(value: dict[str, Any], unsound: Collection[Location]) -> dict[str, Any]:
    kept = {key: item for key, item in value.items() if (key,) not in unsound}
    for section in _SECTIONS:
        if kept.get(section):
            kept[section] = [r for n, r in enumerate(kept[section]) if (section, n) not in unsound]
    return kept


class _Builder:
    def __init__(
        self,
        document: YamlDocument,
        max_bytes: int,
        mistakes: list[str],
        unsound: Collection[Location] = (),
    ) -> None:
        self._document, self._mistakes, self._unsound = document, mistakes, unsound
        value = _without(document.value, unsound) if unsound else document.value
        self._spec = spec = schema.PolicySpec.model_validate(value)
        self._defines = Defines(max_bytes)
        self._policy = Policy(
            name=spec.name,
            source=lambda: document,
            mode=spec.mode,
            commit=spec.commit,
            settle_seconds=spec.settle_seconds,
            workflows=tuple(spec.workflows),
            params=_BUILT_IN_PARAMS | spec.params,
            defines={key.partition("(")[0].strip(): key for key in spec.define},
            ignore=spec.ignore,
            unordered=spec.unordered,
            tools=spec.tools if "tools" in spec.model_fields_set else None,
            closed=bool({"expect", "allow"} & spec.model_fields_set),
        )

    def policy(self) -> Policy | None:
        if not self._add_head():
            return None
        rules, sound = [], []
        for section in _SECTIONS:
            places = (at for n in count() if (at := (section, n)) not in self._unsound)
            for spec, at in zip(getattr(self._spec, section), places, strict=False):
                known = len(self._mistakes)
                rules.append(self._rule(section, at, spec))
                sound += rules[-1:] if len(self._mistakes) == known else []
        self._name(rules)
        self._policy.scope = tuple(self._scope())
        unused = [
            self._sql(("define", key), key, IMAGES) for key in [*self._defines.unused.values()]
        ]
        self._policy.unused_defines = [expression for expression in unused if expression]
        self._policy.rules = _with_peers(sound)
        return self._policy

    def _scope(self) -> Iterator[Rule]:
        for index, entry in enumerate(self._spec.scope):
            at, known = ("scope", index), len(self._mistakes)
            selector = self._selector(at, schema.Selection.model_construct(**dict(entry)), _CHANGE)
            if selector.where and not selector.where.needs_only_the_change:
                self._mistake((*at, "where"), "a scope sees the change, params and live tables")
            if len(self._mistakes) == known:
                yield Rule(self._policy, "scope", _default_name("scope", selector), at, selector)

    def _mistake(self, at: Location, text: str) -> None:
        self._mistakes.append(f"{self._document.where(*at)}: {text}")

    def _add_head(self) -> bool:
        """Whether rules can be built on the params and defines."""
        spec = self._spec
        if spec.name in (REQUEST, INTENTS):
            self._mistake(
                ("name",), f"`{spec.name}` names the `expect` of a run; choose another name"
            )
        for key, patterns in (("ignore", spec.ignore), ("unordered", spec.unordered)):
            for index, mistake in _pattern_mistakes(patterns):
                self._mistake((key, index), f"`{key}`: {mistake}")
        known = len(self._mistakes)
        for name, kind in spec.params.items():
            if not name.isidentifier() or name == "reply":
                self._mistake(("params", name), f"`{name}` cannot name a param; choose another")
            elif not _TYPE.fullmatch(kind) or kind in _FOREIGN_TYPES:
                better = _FOREIGN_TYPES.get(kind, "text")
                self._mistake(("params", name), f"`{kind}` is no PostgreSQL type; try `{better}`")
        for signature, text in spec.define.items():
            try:
                self._defines.add(signature, text)
            except SqlMistake as mistake:
                self._mistake(("define", signature), f"`{signature}`: {mistake}")
        return len(self._mistakes) == known

    def _name(self, rules: Sequence[Rule]) -> None:
        taken = Counter([CLOSED_WORLD, TOOLS])
        for rule in sorted(rules, key=lambda rule: not rule.name):
            if rule.name in taken:
                problem = f"duplicate rule name: `{rule.name}` is taken; choose another"
                self._mistake((*rule.location, "name"), problem)
            name = rule.name or _default_name(rule.section, rule.selector)
            taken[name] += 1
            rule.name = name if taken[name] == 1 else f"{name}-{taken[name]}"

    def _rule(self, section: Section, at: Location, spec: schema.RuleSpec) -> Rule:
        rule = Rule(self._policy, section, spec.name, at, message=spec.message.strip())
        rule.at_end = isinstance(spec, schema.Require) and spec.at == "end"
        each = () if not spec.for_each else _EACH if spec.for_each.table else ("each",)
        images = (*each, *(_CHANGE if spec.table else ()))
        if spec.for_each:
            rule.for_each = self._for_each((*at, "for_each"), spec.for_each)
        if spec.table or spec.tool or section != "require" or spec.op or spec.key or spec.where:
            rule.selector = self._selector(at, spec, images)
        is_counted = isinstance(spec, schema.Expect | schema.Allow)
        rule.when = self._sql((*at, "when"), spec.when, each if is_counted else images)
        if isinstance(spec, schema.Demands):
            self._demands(rule, spec, images)
        if isinstance(spec, schema.Expect | schema.Allow):
            rule.columns, rule.least, rule.most = spec.columns, spec.count.min, spec.count.max
            if rule.most is not None and rule.least > rule.most:
                self._mistake((*at, "count"), "`min` is more than `max`; swap them")
            if rule.least and section == "allow":
                self._mistake((*at, "count"), "`allow` has no `min`; move the rule to `expect`")
        elif not rule.at_end:
            for expression in rule.expressions:
                if "reply" in expression.params:
                    problem = ":reply is known only when the run ends; use `require` with `at: end`"
                    self._mistakes.append(f"{expression.origin}: {problem}")
        return rule

    def _demands(self, rule: Rule, spec: schema.Demands, images: Sequence[str]) -> None:
        at = rule.location
        rule.values = self._literals((*at, "values"), spec.values, "computed")
        rule.check = self._sql((*at, "check"), spec.check, images)
        computed = {
            name: self._sql((*at, "computed", name), text or "null", images)
            for name, text in spec.computed.items()
        }
        rule.computed = {name: sql for name, sql in computed.items() if sql}
        for key in ("values", "computed", "columns"):
            if getattr(spec, key, None) and not spec.table:
                self._mistake((*at, key), f"`{key}` needs a `table`; for a call, write a `check`")
        if isinstance(spec, schema.Require):
            rule.lock = self._sql((*at, "lock"), spec.lock, images)
            if spec.lock and spec.tool:
                self._mistake((*at, "lock"), "`lock` orders commits, not calls; remove it")
            if not (spec.check or spec.values or spec.computed):
                self._mistake(
                    at, "the rule needs a `check`; `check: false` forbids what it selects"
                )

    def _for_each(self, at: Location, spec: schema.ForEach) -> Selector:
        if not spec.query:
            return self._selector(at, spec, IMAGES if spec.table else ("each",))
        if spec.model_fields_set != {"query"}:
            self._mistake(at, "`for_each` takes a `query` or a selector, not both")
        return Selector(query=self._sql((*at, "query"), spec.query, ()))

    def _selector(self, at: Location, spec: schema.Selection, images: Sequence[str]) -> Selector:
        if bool(spec.table) == bool(spec.tool):
            self._mistake(at, "give either a `table` or a `tool` to select")
        elif spec.tool and (spec.op or spec.key):
            self._mistake(at, "`op` and `key` select changes; select calls with `where`")
        return Selector(
            tables=tuple(spec.table),
            ops=tuple(dict.fromkeys(spec.op)),
            key=self._literals((*at, "key"), spec.key, "where"),
            tools=tuple(spec.tool),
            where=self._sql((*at, "where"), spec.where, images),
        )

    def _literals(self, at: Location, literals: dict[str, Any], instead: str) -> dict[str, Any]:
        for name, value in literals.items():
            if isinstance(value, Plain) and value[0] == ":" and value[1:] in self._policy.params:
                problem = f"`{at[-1]}` holds literals; use `{instead}` to compare with {value}"
                self._mistake((*at, name), problem)
        return literals

    def _sql(self, at: Location, text: str, images: Sequence[str]) -> Expression | None:
        if not text:
            return None
        try:
            tokens = self._defines.expand(tokenize(text))
            expression = analyse(text, self._document.where(*at), tokens)
        except SqlMistake as mistake:
            self._mistake(at, f"`{at[-1]}`: {mistake}")
            return None
        for name in sorted(set(expression.params) - set(self._policy.params)):
            hint = suggestion(name, self._policy.params)
            hint = hint if hint.endswith("?") else f"; declare it there, such as `{name}: text`"
            where = self._policy.origin_of(expression, f":{name}")
            self._mistakes.append(f"{where}: the param :{name} is not under `params`{hint}")
        for image in sorted(expression.images - set(images)):
            needs = "a `for_each` over a table" if image in _EACH else "a `table`"
            if at[-1] == "when" and image in _CHANGE:
                needs = "one change, and `when` is about the whole rule; use `where`"
            self._mistake(at, f"`{image}` needs {needs}")
        return expression
