"""One run's stretch of the stream, and what the run may have missed in it."""

import math
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from statewatch.core.model import Unjudged
from statewatch.core.records import Catalog
from statewatch.policy.reader import Judgement, Reader
from statewatch.policy.rulebook import Binding
from statewatch.policy.rules import Rule
from statewatch.policy.scopes import RunScope, ScopeSelector, picks_everybodys
from statewatch.runs.live import LiveRun
from statewatch.wal.checks import listed

_TAG_MEMORY_SECONDS = 3600


@dataclass
class Traffic:
    """What the stream has shown that concerns every run."""

    # By table, the last commit without a tag whose changes to it no scope has looked at.
    dropped: dict[str, int] = field(default_factory=dict)
    # By workflow, when a commit last had the tag of one of its runs.
    tagged_at: dict[str, float] = field(default_factory=dict)


class Watch:
    def __init__(self, live: LiveRun, traffic: Traffic, *, tags_suffice: bool) -> None:
        self.live = live
        # The commits from the first position up to the second may be the run's.
        self.opened: int = 0
        self.closed: float = math.inf
        self.publication: str | None = None  # its version when the run opened
        self._saw_tag = False
        self.passed_over: set[str] = set()  # tables with changes that its scope did not pick
        self.followed: set[Hashable] = set()  # records that an `expect` has picked
        self._traffic, self._tags_suffice = traffic, tags_suffice
        self._scope: RunScope | None = None
        self._scope_is_for: object = None
        # Selectors that came after a change which they might have picked had been let go, by
        # signature. Each with the number of calls that the run had made by then.
        self._late: dict[Hashable, int] = {}

    @property
    def is_tagged(self) -> bool:
        """Whether its writes can be expected to bear its tag, so that without one it made none."""
        latest = self._traffic.tagged_at.get(self.live.run.workflow, -math.inf)
        is_usual = time.monotonic() - latest < _TAG_MEMORY_SECONDS
        return self._saw_tag or self._tags_suffice or is_usual

    def note_tag(self) -> None:
        self._saw_tag = True
        self._traffic.tagged_at[self.live.run.workflow] = time.monotonic()

    def covers(self, position: int) -> bool:
        return self.opened <= position < self.closed

    def gap(self, why: str) -> None:
        """Some of the run's changes may not have been seen, so its verdict is `error`."""
        if (error := Unjudged(why)) not in self.live.errors:
            self.live.errors.append(error)

    def scope(self, catalog: Catalog) -> RunScope:
        """As the run's params and intents now have it."""
        live, is_tagged = self.live, self.is_tagged
        params = sum(value is not None for value in live.run.params.values())
        state = (live.policies, params, catalog, is_tagged)
        if self._scope is None or state != self._scope_is_for:
            earlier = self._scope
            self._scope = live.judge.scope(by_expect=not self._tags_suffice, is_tagged=is_tagged)
            self._scope_is_for = state
            self.note_applied(earlier)
        return self._scope

    def note_applied(self, applied: RunScope | None) -> None:
        """Changes were let go by this scope. What the present one has beyond it came too late."""
        if self._scope is None or self._scope is applied:
            return
        known = {one.signature for one in applied.selectors if one.is_usable} if applied else set()
        for one in self._scope.selectors:
            if one.signature not in known and self._missed(one.tables):
                self._late[one.signature] = len(self.live.run.calls)

    async def add_doubts(
        self, judgement: Judgement, catalog: Catalog, unpublished: Sequence[str], reader: Reader
    ) -> None:
        """To the judgement at the run's end."""
        scope, bindings = self.scope(catalog), self.live.judge.bindings()
        timely = [one for one in scope.selectors if self._is_timely(one)]
        declared = {name for one in timely if one.rule.section == "scope" for name in one.tables}
        for one in scope.selectors:
            if one.rule.section == "scope":
                problems = one.binding.unknown_tables(one.rule)
                judgement.errors += [_of_scope(one.rule, problem.text) for problem in problems]
            missed = self._missed(one.tables)
            if one in timely or not missed:
                continue
            if one.rule.section == "scope" or not (self.is_tagged or missed <= declared):
                judgement.errors.append(_too_late(one, missed))
            elif _is_missing(judgement, one.rule) and await scope.may_be_met(one, reader):
                _doubt_missing(judgement, one.rule, _too_late(one, missed))
        if named := sorted(_named(bindings, catalog, unpublished)):
            judgement.errors.append(_unpublished(named))
        decisions = self.live.run.decisions
        if judgement.findings or any(made.kept and made.findings for made in decisions):
            return  # what follows could only add to them
        if unseen := sorted(_closed_to(bindings, catalog, unpublished)):
            judgement.errors.append(_unpublished(unseen))
        if not (timely or self.is_tagged):
            missed = self._missed(catalog.tables)
            if unseen := sorted(
                _named(bindings, catalog, missed) | _closed_to(bindings, catalog, missed)
            ):
                judgement.errors.append(_unattributable(unseen))

    def _missed(self, tables: Iterable[str]) -> set[str]:
        return {
            name
            for name in tables
            if name in self.passed_over or self._traffic.dropped.get(name, -1) >= self.opened
        }

    def _is_timely(self, one: ScopeSelector) -> bool:
        """A run that makes calls has done nothing before the first."""
        calls_before = self._late.get(one.signature)
        in_time = calls_before is None or (calls_before == 0 and bool(self.live.run.calls))
        return one.is_usable and in_time


def _named(bindings: Sequence[Binding], catalog: Catalog, names: Iterable[str]) -> set[str]:
    """Those among the tables whose changes a rule selects or reads."""
    return {
        name
        for name in names
        for binding in bindings
        for rule in [*binding.book.rules, *binding.book.scope]
        if rule.reads_changes
        or any(
            s and binding.selects(s, catalog.tables[name]) for s in (rule.selector, rule.for_each)
        )
    }


def _closed_to(bindings: Sequence[Binding], catalog: Catalog, names: Iterable[str]) -> set[str]:
    """Those in which any change could be `extra`."""
    return {
        name
        for name in names
        for binding in bindings
        for policy in binding.book.closed
        if not binding.view(policy, catalog.tables[name]).hidden
    }


def _is_missing(judgement: Judgement, rule: Rule) -> bool:
    about = ("missing", rule.policy.name, rule.name)
    return any((each.kind, each.policy, each.rule) == about for each in judgement.findings)


def _doubt_missing(judgement: Judgement, rule: Rule, why: Unjudged) -> None:
    about = ("missing", rule.policy.name, rule.name)
    judgement.findings = [f for f in judgement.findings if (f.kind, f.policy, f.rule) != about]
    judgement.errors.append(replace(why, policy=rule.policy.name, rule=rule.name))


def _of_scope(rule: Rule, problem: str) -> Unjudged:
    return Unjudged(f"the scope of policy {rule.policy.name} cannot be applied: {problem}")


def _too_late(one: ScopeSelector, tables: Iterable[str]) -> Unjudged:
    lack = "came too late" if one.is_usable else "lacks a param, or needs more than the change"
    if not one.is_usable and picks_everybodys(one.rule):
        lack = "has no key and no param, so it needs a `scope` or a tag"
    return Unjudged(
        f"changes to {listed(sorted(tables))} were let go that may have been its own: the "
        f"selector of {one.rule.policy.name}/{one.rule.name} {lack}"
    )


def _unpublished(tables: Sequence[str]) -> Unjudged:
    return Unjudged(f"changes to {listed(tables)} are not published; see `statewatch doctor`")


def _unattributable(tables: Sequence[str]) -> Unjudged:
    return Unjudged(
        f"it has no scope and no transaction had its tag, so changes to {listed(tables)} may "
        "have been its own. If the backend tags all of a run's writes, set `attribution: tagged`"
    )
