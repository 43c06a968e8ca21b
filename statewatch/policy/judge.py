"""Holding a run's calls and changes against its policies."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from statewatch.core.errors import BadInput
from statewatch.core.model import Call, Run
from statewatch.core.records import Catalog, Change, Table
from statewatch.core.redaction import Redaction
from statewatch.policy.expecting import Expectations
from statewatch.policy.facts import CALLS, ChangeLog, Facts, call_as_change
from statewatch.policy.guards import Guards
from statewatch.policy.inquiry import Groups, Inquiry
from statewatch.policy.literals import JSON_TYPES
from statewatch.policy.overlaps import Overlaps
from statewatch.policy.reader import Judgement, Reader
from statewatch.policy.rulebook import Binding, by_table
from statewatch.policy.sets import PolicySet
from statewatch.policy.strays import Strays, Tallies
from statewatch.policy.wording import Wording


class Judge:
    """Judges one run. It says what is so, whatever a policy's mode makes of that.

    A query that fails never raises: its rule is among the judgement's `errors`.
    """

    def __init__(
        self, policies: PolicySet, run: Run, catalog: Callable[[], Catalog], redaction: Redaction
    ) -> None:
        self._policies, self._run = policies, run
        self._catalog, self._redaction = catalog, redaction
        self._tallies = Tallies()
        self._log = ChangeLog()
        # The (policy, rule) of each `expect` and `allow` rule that selected something at the end.
        self.exercised: set[tuple[str, str]] = set()

    @property
    def orders_commits(self) -> bool:
        """Whether a commit's judgement can depend on the run's earlier commits to other records."""
        return any(book.orders_commits for book in self._policies.rulebooks)

    def check_params(self, params: Mapping[str, Any]) -> None:
        """Refuse a list or an object for a param whose type holds one value."""
        for name, value in params.items():
            for policy in self._policies.policies if isinstance(value, list | dict) else ():
                kind = policy.params.get(name, "jsonb").lower()
                if kind not in JSON_TYPES and not (kind.endswith("]") and isinstance(value, list)):
                    raise BadInput(f"the param {name} must be one value of type {kind}")

    async def call(self, call: Call, reader: Reader) -> Judgement:
        """Judge a call, which is in `run.calls` already, before it is forwarded."""
        inquiry = self._inquiry(reader, call)
        for policy in self._policies.refusing_tool(call.tool):
            inquiry.judgement.findings.append(inquiry.wording.refused_tool(policy, call.tool))
        guards = Guards(inquiry, self._redaction, self._net_groups)
        for binding in self._bindings():
            for bound in binding.table(CALLS).at_once:
                if bound.selects_tool(call.tool):
                    guards.judge(binding, bound, [call_as_change(call)])
        await inquiry.settle()
        guards.conclude()
        return inquiry.close()

    async def commit(
        self, changes: Sequence[Change], reader: Reader, call: Call | None = None
    ) -> Judgement:
        """Judge one transaction's changes, which are not yet in `run.changes`.

        Unless a rule has a `lock` or is near its `count`, that takes one batch of queries, and one
        more for screens. None of them returns a row if all is well.
        """
        inquiry, bindings = self._inquiry(reader, call, changes), self._bindings()
        if not changes or not bindings:
            return inquiry.close()
        groups = by_table(changes)
        guards = Guards(inquiry, self._redaction, lambda: groups | self._call_group())
        if any(binding.book.locks for binding in bindings):
            await self._lock(guards, bindings, groups)
        for binding in bindings:
            inquiry.report(binding.commit_problems)
            for table, subjects in groups.items():
                rules = binding.table(table)
                for bound in rules.unscreened:
                    guards.judge(binding, bound, subjects)
                for bounds in rules.screens:
                    guards.screen(binding, bounds, subjects)
            for rule in binding.book.assertions:
                if not rule.at_end:
                    guards.judge_assertion(binding, rule)
        strays = None
        if any(binding.book.closed_early for binding in bindings):
            strays = Strays(inquiry, self._tallies, self._run.changes.preview(changes))
            for binding in bindings:
                strays.judge(binding)
        await inquiry.settle()
        guards.conclude(changes)
        if strays:
            strays.conclude()
        return inquiry.close()

    def frozen(self) -> "Judge":
        """A judge that goes on seeing the run's params, calls and commits as they are now."""
        frozen, run = copy(self), self._run
        frozen._run = replace(  # noqa: SLF001
            run,
            params=dict(run.params),
            calls=[copy(call) for call in run.calls],
            decisions=list(run.decisions),
        )
        return frozen

    async def again(
        self, changes: Sequence[Change], reader: Reader, call: Call | None
    ) -> Judgement:
        """Judge a commit anew, by the rules whose answer depends on other rows."""
        inquiry, groups = self._inquiry(reader, call, changes), by_table(changes)
        guards = Guards(inquiry, self._redaction, lambda: groups | self._call_group())
        for binding in self._bindings():
            for table, subjects in groups.items():
                for bound in binding.table(table).at_once:
                    if bound.rule.can_go_stale:
                        guards.judge(binding, bound, subjects)
            for rule in binding.book.assertions:
                if rule.can_go_stale and not rule.at_end:
                    guards.judge_assertion(binding, rule)
        await inquiry.settle()
        guards.conclude(changes)
        return inquiry.close()

    def may_read(self, policy: str, rule: str, tables: Collection[Table]) -> bool:
        """Whether a rule's SQL may read one of these tables. A view or a function may read any."""
        known = {table.relation for table in self._catalog().tables.values()}
        relations = {table.relation for table in tables}
        for book in self._policies.rulebooks:
            for each in book.rules:
                if (each.policy.name, each.name) == (policy, rule):
                    named = {name.rpartition(".")[2] for name in each.live_tables}
                    if named & relations or not named or not named <= known:
                        return True
        return False

    def keep(self, changes: Sequence[Change], judgement: Judgement) -> None:
        """The commit went through. Call this just before `run.changes.add(changes)`."""
        if counting := [binding for binding in self._bindings() if binding.book.counting]:
            self._tallies.keep(counting, self._run.changes.preview(changes))

    async def end(self, reader: Reader) -> Judgement:
        """Judge the run as it stands. Breaches of `require` at earlier commits are not repeated."""
        inquiry, overlaps = (
            self._inquiry(reader, None),
            Overlaps(self._run.changes, self._bindings()),
        )
        overlaps.fail_readers_of_lost_values(inquiry)

        async def judging(changes: Iterable[Change]) -> Judgement:
            again = self._inquiry(reader, None)
            again.failed |= inquiry.failed
            return await self._judge_net(again, changes)

        judgement = await self._judge_net(inquiry, self._run.changes)
        await overlaps.weigh(judgement, judging)
        return judgement

    async def _judge_net(self, inquiry: Inquiry, changes: Iterable[Change]) -> Judgement:
        groups = by_table(changes) | self._call_group()
        guards = Guards(inquiry, self._redaction, lambda: groups)
        closed = []
        for binding in self._bindings():
            inquiry.report(binding.problems)
            for table, subjects in groups.items():
                for bound in binding.table(table).at_end:
                    guards.judge(binding, bound, subjects)
            for rule in binding.book.assertions:
                if rule.at_end:
                    guards.judge_assertion(binding, rule)
            closed += [Expectations(inquiry, binding, p, groups) for p in binding.book.closed]
        for expectations in closed:
            expectations.select()
        await inquiry.settle()
        for expectations in closed:
            expectations.look_for_untouched()
        await inquiry.settle()
        guards.conclude()
        for expectations in closed:
            expectations.conclude()
            self.exercised.update((rule.policy.name, rule.name) for rule in expectations.exercised)
        if any(decision.errors for decision in self._run.decisions):
            inquiry.judgement.final_for = {
                (rule.policy.name, rule.name)
                for book in self._policies.rulebooks
                for rule in book.rules
                if rule.section in ("expect", "allow")
            }
        return inquiry.close()

    async def _lock(self, guards: Guards, bindings: Sequence[Binding], groups: Groups) -> None:
        real = {table: changes for table, changes in groups.items() if not table.virtual}
        for binding in bindings if real else ():
            for table, subjects in real.items():
                for bound in binding.table(table).locking:
                    guards.find_locks(binding, bound.rule, bound, subjects)
            for rule in binding.book.locks:
                if not rule.selector:
                    guards.find_locks(binding, rule, None, ())
        await guards.take_locks()

    def _inquiry(
        self, reader: Reader, call: Call | None, pending: Sequence[Change] = ()
    ) -> Inquiry:
        facts = Facts(self._run, self._log, call, pending)
        return Inquiry(facts, Wording(self._run, self._redaction), reader)

    def _bindings(self) -> list[Binding]:
        catalog = self._catalog()
        return [book.bind(catalog) for book in self._policies.rulebooks]

    def _net_groups(self) -> Groups:
        return by_table(self._run.changes) | self._call_group()

    def _call_group(self) -> Groups:
        """A call that failed or was refused did not do its job, so selectors pass it over."""
        if not any(book.selects_calls for book in self._policies.rulebooks):
            return {}
        return by_table(call_as_change(call) for call in self._run.calls if not call.is_error)
