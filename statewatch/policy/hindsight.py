"""The run and its tables as they were at an earlier call or commit.

An intent that comes late holds for what was done before it, so its `require` and `approve` rules
are asked afterwards what they would have said then.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from statewatch.core import jsontext
from statewatch.core.model import Call, Decision, IntentList, Run
from statewatch.core.records import Catalog, Change, Row, Table
from statewatch.policy.bound import resolve
from statewatch.policy.reader import Query, Reader
from statewatch.policy.rules import Rule
from statewatch.policy.sql import quoted, typed


class PastStep(NamedTuple):
    what: Call | Decision  # a call that was let through, or a decision that kept changes
    run: Run  # with the calls, decisions and dialogue that it had then
    later: Sequence[Change]  # what it has changed since, in order


def steps_before(run: Run, stated: IntentList) -> Iterator[PastStep]:
    kept = [decision for decision in run.decisions if decision.kept]

    def step(what: Call | Decision, at: datetime, done: int, undone: int) -> PastStep:
        calls = [_as_of(call, at) for call in run.calls if call.started_at <= at]
        later = [change for decision in kept[undone:] for change in decision.changes]
        said = [each for each in run.messages if each.at <= at.timestamp() * 1e9]
        then = replace(run, calls=calls, decisions=kept[:done], messages=said, ending=None)
        return PastStep(what, then, later)

    refused = {made.call for made in run.decisions if made.subject == "call" and not made.kept}
    for call in run.calls:
        if call.seq <= stated.calls and call not in refused and call.decision != "blocked":
            done = sum(decision.at < call.started_at for decision in kept)
            yield step(_as_of(call, call.started_at), call.started_at, done, done)
    for number, decision in enumerate(kept[: stated.kept]):
        if decision.changes:
            yield step(decision, decision.at, number, number + 1)


def _as_of(call: Call, at: datetime) -> Call:
    if call.ended_at is not None and call.ended_at < at:
        return call
    return replace(call, ended_at=None, is_error=False, result=None, result_kept=False)


class Rewound:
    """A Reader that hides the run's later changes, behind common table expressions."""

    def __init__(
        self, reader: Reader, catalog: Catalog, rules: Sequence[Rule], later: Sequence[Change]
    ) -> None:
        self._reader = reader
        # The first later change of each record: its `before` is what the record was.
        first: dict[str, dict[Hashable, Change]] = {}
        for change in later:
            if not change.table.virtual:
                first.setdefault(change.table.name, {}).setdefault(change.identity, change)
        self._tables: dict[Table, list[Change]] = {}
        # The rules that read something which may have changed, and cannot be put back.
        self.blind: list[Rule] = []
        for rule in rules if first else ():
            for name in sorted({name for each in rule.expressions for name in each.tables}):
                table = resolve(name, catalog)
                changes = list(first.get(table.name, {}).values()) if table else []
                if table is None or table.has_heirs or not _can_rewind(name, table, changes):
                    self.blind.append(rule)
                elif changes:
                    self._tables[table] = changes

    async def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        return await self._reader.read([self._rewound(query) for query in queries])

    async def lock(self, keys: Sequence[str]) -> None:
        """It is too late to make anyone wait."""

    def _rewound(self, query: Query) -> Query:
        params, shadows = list(query.params), []
        for table, changes in self._tables.items():
            params.append(jsontext.dumps([change.row for change in changes]).decode())
            params.append(jsontext.dumps([c.before for c in changes if c.before]).decode())
            shadows.append(_shadow(table, f"${len(params) - 1}", f"${len(params)}"))
        if not shadows:
            return query
        return Query(f"with {', '.join(shadows)} select * from ({query.sql}) asked", params)


def _can_rewind(name: str, table: Table, changes: Sequence[Change]) -> bool:
    if not changes:
        return True
    shape = [column.name for column in table.columns]
    shapes = ([column.name for column in each.columns] for each in {c.table for c in changes})
    return name == table.relation and bool(table.key) and all(each == shape for each in shapes)


def _shadow(table: Table, touched: str, former: str) -> str:
    """The table without the rows `touched`, and with the rows `former`: both JSON, of texts."""
    names = [quoted(column.name) for column in table.columns]
    cells = [typed(column, f"(image->>{at})") for at, column in enumerate(table.columns)]
    same = " and ".join(f"live.{names[at]} = {cells[at]}" for at in table.key_positions)
    return f"""{quoted(table.relation)} as not materialized (
        select {", ".join(names)} from {quoted(table.schema)}.{quoted(table.relation)} live
        where not exists (select from jsonb_array_elements({touched}::jsonb) i(image) where {same})
        union all
        select {", ".join(cells)} from jsonb_array_elements({former}::jsonb) i(image)
    )"""
