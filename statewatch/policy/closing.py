"""The closed world at a run's end: what a coalition's rules owe, and what none of them selects."""

from functools import partial

from statewatch.core.pacing import paced
from statewatch.core.records import Catalog, Change
from statewatch.policy.coalitions import Coalition
from statewatch.policy.expecting import Expectations
from statewatch.policy.facts import CALLS, tool_of
from statewatch.policy.inquiry import Groups, Inquiry
from statewatch.policy.rules import Rule
from statewatch.policy.sharing import share_among_intents
from statewatch.policy.strays import word_strays
from statewatch.policy.wording import capped, record_order


class Closing:
    """Call `select`, `fill_shortfalls` and `conclude`, settling the inquiry between."""

    def __init__(
        self, inquiry: Inquiry, coalition: Coalition, catalog: Catalog, groups: Groups
    ) -> None:
        self._inquiry, self._coalition, self._groups = inquiry, coalition, groups
        self._members = {
            member: Expectations(inquiry, member.book.bind(catalog), member.policy, groups)
            for member in coalition.members
        }

    @property
    def exercised(self) -> list[Rule]:
        return [rule for each in self._members.values() for rule in each.exercised]

    async def select(self) -> None:
        for expectations in self._members.values():
            await expectations.select()

    def fill_shortfalls(self) -> None:
        demands = [
            demand
            for member, expectations in self._members.items()
            if member.intent is not None
            for demand in expectations.demands(member.intent)
        ]
        if len({demand.intent for demand in demands}) > 1:
            share_among_intents(demands)
        for expectations in self._members.values():
            expectations.look_for_untouched()

    async def conclude(self) -> None:
        findings = self._inquiry.judgement.findings
        for member, expectations in self._members.items():
            known = len(findings)
            expectations.conclude(worded=member.policy in self._coalition.binding)
            if member.policy in self._coalition.released:
                findings[known:] = [each for each in findings[known:] if each.kind == "extra"]
        await self._close_world()

    async def _close_world(self) -> None:
        inquiry, members = self._inquiry, self._members.values()
        unaccounted = [await expectations.unaccounted() for expectations in members]
        strays: list[Change] = []
        columns: dict[Rule, list[tuple[Change, int]]] = {}
        async for change in paced(
            [change for changes in self._groups.values() for change in changes]
        ):
            accounts = [each[id(change)] for each in unaccounted if id(change) in each]
            if len(accounts) < len(unaccounted):
                continue
            if rules := [account.rule for account in accounts if account.rule]:
                for at in set.intersection(*(set(account.columns) for account in accounts)):
                    columns.setdefault(self._objector(rules), []).append((change, at))
            elif change.table is not CALLS or any(m.limits_tool(tool_of(change)) for m in members):
                strays.append(change)
        word_strays(inquiry, self._coalition.speaker, strays)
        for rule, cells in columns.items():
            inquiry.judgement.findings += capped(
                cells,
                lambda cell: (record_order(cell[0]), cell[1]),
                partial(lambda rule, cell: inquiry.wording.stray_column(rule, *cell), rule),
            )

    def _objector(self, rules: list[Rule]) -> Rule:
        """An enforcing one if there is any, so that a held run does not commit."""
        return min(rules, key=lambda rule: rule.policy.mode != "enforce")
