"""One judgement in the making: its queries, sent in batches, and what went wrong with them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from statewatch.core import sqlstates
from statewatch.core.errors import QueryFailed
from statewatch.core.model import Unjudged
from statewatch.core.records import Change, Row, Table
from statewatch.policy.bound import Tie, UnknownName
from statewatch.policy.facts import Facts
from statewatch.policy.reader import Judgement, Query, Reader
from statewatch.policy.rulebook import Binding
from statewatch.policy.rules import Rule
from statewatch.policy.sql import Inputs, Statement
from statewatch.policy.wording import Wording

Groups = dict[Table, list[Change]]
# Part of what a `for_each` picks from. A rule without one, or with a query, has one empty part.
EachPart = tuple[Tie | None, Sequence[Change]]

_REASONS = {  # by SQLSTATE or its class; PostgreSQL's own words can quote a row
    sqlstates.QUERY_CANCELED: "its SQL was cancelled or ran out of time (limits.judge_seconds)",
    sqlstates.READ_ONLY_TRANSACTION: "its SQL tried to write",
    sqlstates.INSUFFICIENT_PRIVILEGE: "its SQL may not read all that it needs; see `doctor`",
    "42": "its SQL does not fit the database; run `statewatch policy check --database URL`",
    "22": "a literal, a param or a computed value is not valid for its type",
    "21": "a subquery gave more than one row",
    "40": "it conflicted with another transaction",
    "08": "the database could not be reached",
}
_KINDS = ("wrong", "missing", "extra")


class _Asked(NamedTuple):
    rule: Rule
    query: Query
    then: Callable[[list[Row]], None]
    also: Sequence[Rule]  # whose SQL is in the query too


class _Screen(NamedTuple):
    """A query that stands for many rules, and finds no row if all of them are content."""

    query: Query
    otherwise: Callable[[], None]  # asks each of them


class Inquiry:
    def __init__(self, facts: Facts, wording: Wording, reader: Reader) -> None:
        self.facts, self.wording, self.reader = facts, wording, reader
        self.judgement = Judgement()
        self.failed: set[Rule] = set()
        # When the past is judged: the rules for which the tables cannot be shown as they were.
        self.blind: Sequence[Rule] = ()
        self.strays: set[int] = set()  # the ids of the changes that were found to be extra
        self._waiting: list[_Asked] = []
        self._screens: list[_Screen] = []

    def fail(self, rule: Rule, reason: str, error: QueryFailed | None = None) -> None:
        if rule not in self.failed:
            self.failed.add(rule)
            text = f"Rule {rule.name} of policy {rule.policy.name} cannot be judged: {reason}"
            text += "" if reason.endswith("?") else "."
            sqlstate, detail = (error.sqlstate, str(error)) if error else (None, None)
            self.judgement.errors.append(
                Unjudged(text, rule.policy.name, rule.name, sqlstate, detail)
            )

    def report(self, problems: Iterable[UnknownName]) -> None:
        for problem in problems:
            self.fail(problem.rule, problem.text)

    def can_judge(self, rule: Rule, tie: Tie | None = None) -> bool:
        """Whether the rule has what it needs. If not, that is recorded."""
        if tie and tie.problems:
            self.report(tie.problems)
        if (rule.params or rule.run_tables) and (lack := self.facts.lack(rule.policy, rule)):
            self.fail(rule, lack)
        if rule in self.blind:
            self.fail(rule, "its intent came after the run had changed what it may read")
        return rule not in self.failed

    def each_parts(
        self, binding: Binding, rule: Rule, groups: Callable[[], Groups]
    ) -> list[EachPart]:
        if not rule.for_each or rule.for_each.query:
            return [(None, ())]
        self.report(binding.unknown_tables(rule))
        parts: list[EachPart] = []
        for table, changes in groups().items():
            if binding.selects(rule.for_each, table):
                tie = binding.each(rule, table)
                if (picked := tie.candidates(changes)) and self.can_judge(rule, tie):
                    parts.append((tie, picked))
        return parts

    def ask(
        self,
        rule: Rule,
        statement: Statement,
        then: Callable[[list[Row]], None],
        subjects: Sequence[Change] = (),
        each: Sequence[Change] = (),
        also: Sequence[Rule] = (),
    ) -> None:
        """Queue a query. `then` gets its rows, unless the rule fails, and may ask for more."""
        try:
            self._waiting.append(_Asked(rule, self._query(statement, subjects, each), then, also))
        except QueryFailed as error:
            for lost in (rule, *also):
                self.fail(lost, str(error), error)

    def screen(
        self, statement: Statement, subjects: Sequence[Change], otherwise: Callable[[], None]
    ) -> None:
        """Queue a query for many rules. `otherwise` is called if it finds a row, or fails."""
        try:
            self._screens.append(_Screen(self._query(statement, subjects, ()), otherwise))
        except QueryFailed:
            otherwise()

    def _query(
        self, statement: Statement, subjects: Sequence[Change], each: Sequence[Change]
    ) -> Query:
        inputs = Inputs(self.facts, subjects, each)
        return Query(statement.sql, [slot(inputs) for slot in statement.slots])

    async def _settle_screens(self) -> None:
        screens, self._screens = self._screens, []
        try:
            results = await self.reader.read([screen.query for screen in screens])
            doubted = [screen for screen, rows in zip(screens, results, strict=True) if rows]
        except QueryFailed:
            doubted = screens  # their own queries will show whose failure it is
        for screen in doubted:
            screen.otherwise()

    async def settle(self) -> None:
        if self._screens:
            await self._settle_screens()
        while batch := [asked for asked in self._waiting if asked.rule not in self.failed]:
            try:
                results = await self.reader.read([asked.query for asked in batch])
            except QueryFailed as error:
                for rule in _lost_to(error, batch):
                    reason = _REASONS.get(error.sqlstate) or _REASONS.get(error.sqlstate[:2])
                    self.fail(rule, reason or f"its SQL failed ({error.sqlstate})", error)
                continue
            self._waiting = []
            for asked, rows in zip(batch, results, strict=True):
                asked.then(rows)

    def close(self) -> Judgement:
        if self.facts.run.intent_lists:
            drop_repeats(self.judgement)
        findings = self.judgement.findings
        if len(findings) > 1:
            findings.sort(key=lambda f: (_KINDS.index(f.kind), f.policy, f.rule))
        return self.judgement


def drop_repeats(judgement: Judgement) -> None:
    """Two intents that brought the same rule need not both say the same."""
    judgement.findings = list({repr(each): each for each in judgement.findings}.values())
    judgement.errors = list(dict.fromkeys(judgement.errors))
    judgement.approvals = list({need.fingerprint: need for need in judgement.approvals}.values())


def _lost_to(error: QueryFailed, batch: Sequence[_Asked]) -> list[Rule]:
    """The rules that are not worth asking about again."""
    rule, _, _, also = batch[max(0, min(error.index, len(batch) - 1))]
    if error.sqlstate.startswith(("08", "57P")):
        return [asked.rule for asked in batch]
    if (
        error.sqlstate == sqlstates.QUERY_CANCELED
    ):  # or a policy's slow rules would each take the whole limit
        later = batch[error.index :]
        return [rule, *(asked.rule for asked in later if asked.rule.policy is rule.policy)]
    return [rule, *also]
