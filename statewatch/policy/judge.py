"""Holding a run's calls and changes against its policies."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any

from statewatch.core.errors import BadInput
from statewatch.core.model import ApprovalNeed, Call, IntentList, Run, Unjudged
from statewatch.core.pacing import pause
from statewatch.core.records import Catalog, Change, Table
from statewatch.core.redaction import Redaction
from statewatch.policy.closing import Closing
from statewatch.policy.coalitions import Coalition
from statewatch.policy.facts import CALLS, ChangeLog, Facts, call_as_change
from statewatch.policy.guards import Guards
from statewatch.policy.hindsight import PastStep, Rewound, steps_before
from statewatch.policy.inquiry import Groups, Inquiry, drop_repeats
from statewatch.policy.intents import Intent, Intents
from statewatch.policy.literals import JSON_TYPES
from statewatch.policy.overlaps import Overlaps
from statewatch.policy.reader import Judgement, Reader
from statewatch.policy.rulebook import Binding, by_table
from statewatch.policy.rules import INTENTS, Rule
from statewatch.policy.scopes import RunScope
from statewatch.policy.sets import PolicySet
from statewatch.policy.strays import Strays, Tallies, TouchedView
from statewatch.policy.unknowns import Unknowns
from statewatch.policy.wording import Wording


class Judge:
    """Judges one run. It says what is so, whatever a policy's mode makes of that.

    A query that fails never raises: its rule is among the judgement's `errors`.
    """

    def __init__(
        self, policies: PolicySet, run: Run, catalog: Callable[[], Catalog], redaction: Redaction
    ) -> None:
        self._intents, self._run = Intents(policies), run
        self._catalog, self._redaction = catalog, redaction
        self._tallies = Tallies()
        self._log = ChangeLog()
        # The (policy, rule) of each `expect` and `allow` rule that selected something at the end.
        self.exercised: set[tuple[str, str]] = set()

    @property
    def policies(self) -> PolicySet:
        """The run's own, and those that its intents have brought."""
        return self._intents.policies

    @property
    def orders_commits(self) -> bool:
        """Whether a commit's judgement can depend on the run's earlier commits to other records."""
        return any(book.orders_commits for book in self.policies.rulebooks)

    @property
    def selects_calls(self) -> bool:
        return any(book.selects_calls for book in self.policies.rulebooks)

    def check_params(self, params: Mapping[str, Any]) -> None:
        _check_params(params, self.policies)

    def follow(self, stated: IntentList, loaded: PolicySet) -> None:
        """Judge by these intents from here on, with the policies that `loaded` has for them.

        Raises BadInput, and then nothing has changed.
        """
        intents = self._intents.after(stated, loaded, self._run)
        for intent in intents.current or ():
            _check_params({**self._run.params, **intent.params}, intent.policies)
        self._intents = intents
        self.count_changes()

    def count_changes(self) -> None:
        """Anew, for the rules that limit them."""
        self._tallies = Tallies()
        self._tally(self._run.changes.by_record)

    async def call(self, call: Call, reader: Reader) -> Judgement:
        """Judge a call, which is in `run.calls` already, before it is forwarded."""
        inquiry = self._inquiry(reader, call)
        for policy in self.policies.refusing_tool(call.tool):
            inquiry.judgement.findings.append(inquiry.wording.refused_tool(policy, call.tool))
        guards = Guards(inquiry, self._redaction, self._net_groups)
        for binding in self.bindings():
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
        inquiry, bindings = self._inquiry(reader, call, changes), self.bindings()
        coalitions, tallies = self._intents.coalitions, self._tallies  # new intents replace both
        inquiry.judgement.intent_lists = len(self._run.intent_lists)
        if not changes or not bindings:
            return inquiry.close()
        groups, unknowns = by_table(changes), Unknowns(changes, bindings)
        unknowns.fail_readers(inquiry, lambda rule: not rule.at_end)
        guards = Guards(inquiry, self._redaction, lambda: groups | self._call_group())
        if any(binding.book.locks for binding in bindings):
            await self._lock(guards, bindings, groups)
        for binding in bindings:
            inquiry.report(binding.commit_problems)
            for table, subjects in groups.items():
                rules = binding.table(table)
                for bound in rules.unscreened:
                    guards.judge(binding, bound, subjects)
                    await pause(len(subjects))
                for bounds in rules.screens:
                    guards.screen(binding, bounds, subjects)
                    await pause(len(subjects))
            for rule in binding.book.assertions:
                if not rule.at_end:
                    guards.judge_assertion(binding, rule)
        closed = await self._strays(inquiry, coalitions, tallies, changes)
        await inquiry.settle()
        guards.conclude(changes)
        for strays in closed:
            strays.conclude()
        unknowns.doubt_strays(inquiry.judgement)
        return inquiry.close()

    def scope(self, *, by_expect: bool, is_tagged: bool) -> RunScope:
        """What picks its changes among everybody's: `scope` and, if so asked, `expect` rules."""
        return RunScope(
            self.bindings(),
            lambda reader: self._inquiry(reader, None),
            by_expect=by_expect,
            is_tagged=is_tagged,
        )

    def live_readers(self, changes: Sequence[Change]) -> list[str]:
        """Each `policy/rule` on these changes whose answer depends on when it reads the tables."""
        tables, rules = {change.table for change in changes}, []
        for binding in self.bindings() if tables else ():
            rules += [bound.rule for table in tables for bound in binding.table(table).at_once]
            rules += [rule for rule in binding.book.assertions if not rule.at_end]
        return sorted({f"{rule.policy.name}/{rule.name}" for rule in rules if rule.can_go_stale})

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
        for binding in self.bindings():
            for table, subjects in groups.items():
                for bound in binding.table(table).at_once:
                    if bound.rule.can_go_stale:
                        guards.judge(binding, bound, subjects)
                        await pause(len(subjects))
            for rule in binding.book.assertions:
                if rule.can_go_stale and not rule.at_end:
                    guards.judge_assertion(binding, rule)
        await inquiry.settle()
        guards.conclude(changes)
        return inquiry.close()

    def may_go_stale_by(self, tables: Collection[Table]) -> bool:
        """Whether a change to these tables may alter what `again` says."""
        rules = (rule for book in self.policies.rulebooks for rule in book.rules)
        return any(
            rule.can_go_stale and self.may_read(rule.policy.name, rule.name, tables)
            for rule in rules
        )

    def may_read(self, policy: str, rule: str, tables: Collection[Table]) -> bool:
        """Whether a rule's SQL may read one of these tables. A view or a function may read any."""
        known = self._catalog().bare_names
        relations = {table.relation for table in tables}
        for book in self.policies.rulebooks:
            for each in book.rules:
                if (each.policy.name, each.name) == (policy, rule):
                    named = {name.rpartition(".")[2] for name in each.live_tables}
                    if named & relations or not named or not named <= known:
                        return True
        return False

    def keep(self, changes: Sequence[Change], judgement: Judgement) -> None:
        """The commit went through. Call this just before `run.changes.add(changes)`."""
        if any(book.counting for book in self.policies.rulebooks):
            self._tally(self._run.changes.preview(changes))
        for stated in self._run.intent_lists[judgement.intent_lists :]:  # they came meanwhile
            stated.kept = sum(decision.kept for decision in self._run.decisions) + 1

    async def end(self, reader: Reader) -> Judgement:
        """Judge the run as it stands. Breaches of `require` at earlier commits are not repeated."""
        inquiry = self._inquiry(reader, None)
        overlaps = Overlaps(self._run.changes, self.bindings())
        overlaps.fail_readers_of_lost_values(inquiry)

        async def judging(changes: Iterable[Change]) -> Judgement:
            again = self._inquiry(reader, None)
            again.failed |= inquiry.failed
            return await self._judge_net(again, changes)

        judgement = await self._judge_net(inquiry, self._run.changes)
        await overlaps.weigh(judgement, judging)
        for intent in self._intents.every:
            await self._judge_past(intent, reader, judgement)
        return judgement

    async def _judge_past(self, intent: Intent, reader: Reader, judgement: Judgement) -> None:
        """Add what the intent's `require`, `approve` and `tools` say of all that came before it."""
        policies = intent.policies.policies
        rules = [rule for policy in policies for rule in policy.rules if rule.is_guard]
        if not rules and all(policy.tools is None for policy in policies):
            return
        decisions = self._run.decisions
        said = {repr(finding) for made in decisions if made.kept for finding in made.findings}
        asked = {need.fingerprint for made in decisions if made.approvals for need in made.needs}
        enforcing = {policy.name for policy in policies if policy.mode == "enforce"}
        for step in steps_before(self._run, intent.stated):
            past = await self._judge_step(intent, step, rules, reader)
            judgement.findings += [each for each in past.findings if repr(each) not in said]
            judgement.errors += past.errors
            if isinstance(step.what, Call) or not self._run.rehearse:
                needs = (need for need in past.approvals if need.policy in enforcing)
                judgement.errors += [_unapproved(n) for n in needs if n.fingerprint not in asked]
        drop_repeats(judgement)

    async def _judge_step(
        self, intent: Intent, step: PastStep, rules: Sequence[Rule], reader: Reader
    ) -> Judgement:
        then = Judge(PolicySet(), step.run, self._catalog, self._redaction)
        then._intents = Intents.guarding(intent)
        rewound = Rewound(reader, self._catalog(), rules, step.later)
        if isinstance(step.what, Call):
            return await then.call(step.what, rewound)
        return await then.commit(step.what.changes, rewound, step.what.call)

    async def _judge_net(self, inquiry: Inquiry, changes: Iterable[Change]) -> Judgement:
        groups = by_table(changes) | self._call_group()
        guards = Guards(inquiry, self._redaction, lambda: groups)
        unknowns = Unknowns(chain.from_iterable(groups.values()), self.bindings())
        unknowns.fail_readers(inquiry, lambda rule: not rule.is_guard)
        for binding in self.bindings():
            inquiry.report(binding.problems)
            for table, subjects in groups.items():
                for bound in binding.table(table).at_end:
                    guards.judge(binding, bound, subjects)
                    await pause(len(subjects))
            for rule in binding.book.assertions:
                if rule.at_end:
                    guards.judge_assertion(binding, rule)
        closed = [Closing(inquiry, c, self._catalog(), groups) for c in self._intents.coalitions]
        for closing in closed:
            await closing.select()
        await inquiry.settle()
        for closing in closed:
            closing.fill_shortfalls()
        await inquiry.settle()
        guards.conclude()
        for closing in closed:
            await closing.conclude()
            self.exercised.update((rule.policy.name, rule.name) for rule in closing.exercised)
        unknowns.doubt_strays(inquiry.judgement)
        if errors := [error for decision in self._run.decisions for error in decision.errors]:
            inquiry.judgement.final_for = {
                (rule.policy.name, rule.name)
                for book in self.policies.rulebooks
                for rule in book.rules
                if rule.section in ("expect", "allow")
            } | {(error.policy, error.rule) for error in errors if error.policy == INTENTS}
        return inquiry.close()

    async def _strays(
        self,
        inquiry: Inquiry,
        coalitions: Sequence[Coalition],
        tallies: Tallies,
        changes: Sequence[Change],
    ) -> list[Strays]:
        early = [each for each in coalitions if not all(p.holds_runs for p in each.binding)]
        if not early:
            return []
        await self._run.changes.prepare(changes)
        await pause(len(changes))
        touched, catalog = self._run.changes.preview(changes), self._catalog()
        await pause(len(changes))
        groups = by_table(filter(None, touched.values()))
        closed = [Strays(inquiry, each, catalog, tallies, touched) for each in early]
        for strays in closed:
            strays.judge(groups)
        return closed

    def _tally(self, touched: TouchedView) -> None:
        counting = [binding for binding in self.bindings() if binding.book.counting]
        self._tallies.keep(counting, touched)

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
        run, intents = self._run, self._intents.by_policy
        facts = Facts(run, intents, self._log, call, pending)
        inquiry = Inquiry(facts, Wording(run, intents, self._redaction), reader)
        if isinstance(reader, Rewound):
            inquiry.blind = reader.blind
        return inquiry

    def bindings(self) -> list[Binding]:
        catalog = self._catalog()
        return [book.bind(catalog) for book in self.policies.rulebooks]

    def _net_groups(self) -> Groups:
        return by_table(self._run.changes) | self._call_group()

    def _call_group(self) -> Groups:
        """A call that failed or was refused did not do its job, so selectors pass it over."""
        if not self.selects_calls:
            return {}
        return by_table(call_as_change(call) for call in self._run.calls if not call.is_error)


def _check_params(params: Mapping[str, Any], policies: PolicySet) -> None:
    """Refuse a list or an object for a param whose type holds one value."""
    for name, value in params.items():
        for policy in policies.policies if isinstance(value, list | dict) else ():
            kind = policy.params.get(name, "jsonb").lower()
            if kind not in JSON_TYPES and not (kind.endswith("]") and isinstance(value, list)):
                raise BadInput(f"the param {name} must be one value of type {kind}")


def _unapproved(need: ApprovalNeed) -> Unjudged:
    text = f"Rule {need.rule} of policy {need.policy} came with an intent, too late to ask anyone: "
    return Unjudged(text + need.summary, need.policy, need.rule)
