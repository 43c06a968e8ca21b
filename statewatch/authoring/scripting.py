"""A recorded run's calls, dialogue and commits as the steps of a test case."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from datetime import datetime

from statewatch.authoring.lacks import stand_in
from statewatch.authoring.yamltext import YamlBlock
from statewatch.core.documents import Document
from statewatch.core.model import Call, Decision, IntentList, Run, Utterance
from statewatch.core.records import Change, Row, Table


def row_values(table: Table, row: Row, names: Iterable[str] | None = None) -> Document:
    positions = [table.positions[name] for name in (table.positions if names is None else names)]
    return {table.columns[at].name: stand_in(table.columns[at], row[at]) for at in positions}


class CaseScript:
    """`workflows` are those that have a policy; an intent for another is to change nothing."""

    def __init__(self, run: Run, workflows: Collection[str], *, as_right: bool) -> None:
        self.given: defaultdict[Table, list[Row]] = defaultdict(list)  # as the run found them
        self.touched: set[Hashable] = set()
        self._run, self._workflows = run, workflows
        self._rows: defaultdict[Hashable, list[Row]] = defaultdict(list)  # as they now stand
        self._unsaid = [each for each in run.messages if not each.late]
        self._let_through = _wrongly_refused(run.decisions) if as_right else set()
        self.steps = self._steps()

    def intents(self, stated: IntentList) -> list[Document]:
        return [
            dict(intent)
            for intent in stated.intents
            if "workflow" not in intent or intent["workflow"] in self._workflows
        ]

    def _steps(self) -> list[YamlBlock]:
        within: defaultdict[str | None, list[Decision]] = defaultdict(list)
        listed = {call.id for call in self._run.calls if call.is_listed}
        for each in self._run.decisions:
            within[each.call.id if each.call and each.call.id in listed else None].append(each)
        moments: list[tuple[datetime, Call | None, list[Decision]]] = [
            (call.started_at, call, within[call.id]) for call in self._run.calls if call.is_listed
        ]
        moments += [(each.at, None, [each]) for each in within[None] if each.changes]
        moments.sort(key=lambda moment: moment[0])
        steps = [self._step(*moment) for moment in moments]
        return steps + [YamlBlock(messages=_messages(self._unsaid))] * bool(self._unsaid)

    def _step(self, at: datetime, call: Call | None, decisions: Sequence[Decision]) -> YamlBlock:
        step = YamlBlock()
        heard = sum(each.at <= at.timestamp() * 1e9 for each in self._unsaid)
        if heard:
            step["messages"], self._unsaid = _messages(self._unsaid[:heard]), self._unsaid[heard:]
        if call:
            for stated in self._run.intent_lists:
                if stated.calls == call.seq - 1:
                    step["intents"] = self.intents(stated)
            step.update(tool=call.tool, arguments=call.arguments)
            if any(each.subject == "call" and not each.kept for each in decisions):
                step["refused"] = True
            if call.is_error:
                step["is_error"] = True
            if call.result is not None:
                step["result"] = call.result
        if commits := [commit for each in decisions for commit in self._commits(each)]:
            step["commits"] = commits
        return step

    def _commits(self, decision: Decision) -> list[YamlBlock]:
        """The decision's own, after one that makes its rows what it found them to be."""
        if not decision.changes:
            return []
        kept = decision.kept or decision.id in self._let_through
        by_others = self._prepare_for(decision.changes)
        if kept:
            for change in decision.changes:
                self._apply(change)
        own = YamlBlock() if kept else YamlBlock(fate="refused")
        own["changes"] = [*map(_change, decision.changes)]
        return [YamlBlock(fate="outside", changes=[*map(_change, by_others)]), own][not by_others :]

    def _prepare_for(self, changes: Sequence[Change]) -> list[Change]:
        """Adds to `given` what is met for the first time, and returns what others have changed."""
        by_others = []
        claimed: defaultdict[Hashable, int] = defaultdict(int)  # equal rows, of a keyless table
        for change in changes:
            table, found = change.table, change.before
            identity = table.identity(found or change.row)
            standing, is_new = self._rows[identity], identity not in self.touched
            self.touched.add(identity)
            claimed[identity] += found is not None
            if found and (is_new if table.key else len(standing) < claimed[identity]):
                self.given[table].append(found)
                standing.append(found)
            elif table.key and (was := standing[0] if standing else None) != found:
                # After a migration, the row has other columns than it had.
                between = Change(table, was, found)
                if len(was or ()) in (0, len(table.columns)) and between.changes_something():
                    by_others.append(between)
                standing[:] = [found] if found else []
        return by_others

    def _apply(self, change: Change) -> None:
        if change.before and (standing := self._rows[change.table.identity(change.before)]):
            standing.pop()
        if change.after:
            self.touched.add(change.identity)
            self._rows[change.identity].append(change.after)


def _wrongly_refused(decisions: Sequence[Decision]) -> set[str]:
    """Of a run that was right, the blocked commits that no later one made up for."""
    found: set[str] = set()
    later: set[str] = set()
    for decision in reversed(decisions):
        tables = {change.table.name for change in decision.changes}
        if not decision.kept and decision.findings and later.isdisjoint(tables):
            found.add(decision.id)
        if decision.kept or decision.id in found:
            later |= tables
    return found


def _change(change: Change) -> Document:
    table = change.table
    document: Document = {"table": table.name, "op": change.op}
    if change.before:
        document["key"] = row_values(table, change.before, table.key or None)
    if change.after:
        document["values"] = row_values(table, change.after, change.changed_columns())
    return document


def _messages(said: Iterable[Utterance]) -> list[Document]:
    return [{"role": each.role, "content": each.text} for each in said]
