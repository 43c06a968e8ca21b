"""Handing each transaction's changes to the run that its tag or its scope names, or to nobody."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from statewatch.core.model import Unjudged
from statewatch.core.records import Attributed, Change
from statewatch.ledger.inferences import ANY_CHANGE, Inference
from statewatch.policy.scopes import RunScope
from statewatch.runs.attribution import Claim
from statewatch.runs.ports import Captured
from statewatch.runs.service import Runs
from statewatch.wal import pgoutput
from statewatch.wal.awards import Pick, award, numbered
from statewatch.wal.checks import listed
from statewatch.wal.database import WatchedDatabase
from statewatch.wal.pgoutput import Shape
from statewatch.wal.rivals import Rivals
from statewatch.wal.rows import Decoder, Layout, UnfitRows
from statewatch.wal.transactions import UNTAGGED_BYTES, Transaction
from statewatch.wal.watches import Traffic, Watch

# Of transactions without a tag, no more rows than this are parsed at a time.
_MOST_ROWS = 5000
_NOT_WHOLE = (
    "a transaction with its tag also had another run's, or was too large: past "
    f"limits.commit_bytes or limits.run_records, or past {UNTAGGED_BYTES >> 20} MiB before the tag"
)
_TOO_LARGE = f"a transaction of more than {_MOST_ROWS:,} rows without a tag reached into its scope"


class _Candidate(NamedTuple):
    """Rows without a tag that a scope may pick."""

    transaction: Transaction
    rows: Mapping[Shape, Sequence[bytes]]
    is_whole: bool  # it has all the transaction's rows in those tables


class _Delivery(NamedTuple):
    transaction: Transaction
    changes: Sequence[Change] | None  # None for all that a transaction with a tag has


class Router:
    """Its methods raise Unavailable."""

    def __init__(self, runs: Runs, database: WatchedDatabase, watches: Mapping[str, Watch]) -> None:
        self.traffic = Traffic()
        self._runs, self._database, self._watches = runs, database, watches
        self._decoder = Decoder(database)

    async def route(self, batch: Sequence[Transaction], rivals: Rivals, passed: int) -> None:
        """Returns when each run has judged its share of the commits before `passed`."""
        deliveries: dict[Watch, list[_Delivery]] = defaultdict(list)
        for transaction in batch:
            for watch in filter(None, map(self._watches.get, transaction.run_ids)):
                if watch.covers(transaction.position):
                    watch.note_tag()
                    deliveries[watch].append(_Delivery(transaction, None))
        picks = await self._infer([each for each in batch if not each.is_tagged])
        for (watch, transaction), changes in (await award(picks, rivals, passed)).items():
            deliveries[watch].append(_Delivery(transaction, changes))
        if deliveries:
            await self._until_visible([d.transaction for each in deliveries.values() for d in each])
            async with asyncio.TaskGroup() as group:
                for watch, due in deliveries.items():
                    group.create_task(self._deliver(watch, due))

    async def _infer(self, batch: Sequence[Transaction]) -> list[Pick]:
        catalog = self._database.catalog
        jobs = [watch for watch in self._watches.values() if watch.live.run.is_whole_job]
        scopes = {watch: watch.scope(catalog) for watch in jobs} if batch else {}
        writers: dict[Shape, list[Transaction]] = defaultdict(list)
        for transaction in batch:
            for shape in transaction.rows:
                writers[shape].append(transaction)
            for shape in transaction.truncated:
                await self._note_truncation(transaction, shape, scopes)
        names: dict[Shape, str] = {}
        wanted: dict[Transaction, set[str]] = defaultdict(set)  # the tables worth a look
        for shape, transactions in writers.items():
            layout = await self._decoder.layout(shape)
            if layout and layout.is_watched:
                names[shape] = layout.table.name
                for suspect in _suspects(shape, layout, transactions, scopes):
                    wanted[suspect].add(layout.table.name)
        for shape, name in names.items():
            unseen = (t for t in reversed(writers[shape]) if name not in wanted.get(t, ()))
            if last := next(unseen, None):
                self._note_dropped(name, last)
        picks: list[Pick] = []
        for parts in _in_portions({t: wanted[t] for t in batch if t in wanted}, names):
            picks += await self._picks(parts, scopes)
        for watch, scope in scopes.items():
            watch.note_applied(scope)
        return picks

    def _note_dropped(self, table: str, transaction: Transaction) -> None:
        dropped = self.traffic.dropped
        dropped[table] = max(transaction.position, dropped.get(table, 0))

    async def _note_truncation(
        self, transaction: Transaction, shape: Shape, scopes: Mapping[Watch, RunScope]
    ) -> None:
        if layout := await self._decoder.layout(shape):
            self._note_dropped(layout.table.name, transaction)
            for watch, scope in scopes.items():
                if watch.covers(transaction.position) and scope.clues(layout.table) != []:
                    watch.gap(f"{layout.table.name}, which is in its scope, was truncated")

    async def _picks(
        self, parts: Sequence[_Candidate], scopes: Mapping[Watch, RunScope]
    ) -> list[Pick]:
        decoded = [(part, await self._decode(part, scopes)) for part in parts]
        await self._until_visible([part.transaction for part in parts])
        picks: list[Pick] = []
        for watch, scope in scopes.items():
            covered = [(p, found) for p, found in decoded if watch.covers(p.transaction.position)]
            seen = [change for _, found in covered for change in found]
            picked, errors = await scope.pick(seen, self._database.reader, watch.followed)
            watch.passed_over.update(c.table.name for c in seen if id(c) not in picked)
            for error in errors:
                watch.gap(f"its scope could not be applied. {error.message}")
            for part, changes in covered if picked else ():
                picks += _picks_of(watch, part, changes, picked)
        return picks

    async def _decode(self, part: _Candidate, scopes: Mapping[Watch, RunScope]) -> list[Change]:
        try:
            return await self._decoder.changes(part.rows)
        except UnfitRows as why:
            for layout in filter(None, [await self._decoder.layout(each) for each in part.rows]):
                self._note_dropped(layout.table.name, part.transaction)
                for watch, scope in scopes.items():
                    if watch.covers(part.transaction.position) and scope.clues(layout.table) != []:
                        watch.gap(f"a transaction that may be in its scope cannot be read: {why}")
            return []

    async def _until_visible(self, transactions: Sequence[Transaction]) -> None:
        """Or a rule would read the tables as they were before the very commit that it judges."""
        while not await self._database.shows([each.xid for each in transactions]):
            await asyncio.sleep(0.01)

    async def _deliver(self, watch: Watch, deliveries: Sequence[_Delivery]) -> None:
        live = watch.live
        for transaction, picked in sorted(deliveries, key=lambda each: each.transaction.position):
            captured = await self._whole(transaction) if picked is None else Captured(picked)
            attributed: Attributed = "tag" if picked is None else "scope"
            for change in captured.changes:
                change.attributed = attributed
            # A call begins only when what came before it has been judged.
            forwarded = (c for c in reversed(live.run.calls) if not c.refusal)
            call = None if live.in_flight else next(forwarded, None)
            if captured.changes or captured.blind_spots:
                await self._runs.observe(Claim(live, call=call), captured, "commit")

    async def _whole(self, transaction: Transaction) -> Captured:
        if not transaction.is_whole:
            return Captured(blind_spots=[Unjudged(_NOT_WHOLE)])
        layouts = [await self._decoder.layout(shape) for shape in transaction.truncated]
        emptied = sorted({layout.table.name for layout in layouts if layout and layout.is_watched})
        reasons = [f"it truncated {listed(emptied)}, and the WAL has no rows of that"] * bool(
            emptied
        )
        changes: Sequence[Change] = ()
        try:
            changes = await self._decoder.changes(transaction.rows)
        except UnfitRows as why:
            reasons.append(f"its transaction cannot be read: {why}")
        return Captured(changes, list(map(Unjudged, reasons)))


def _picks_of(
    watch: Watch, part: _Candidate, changes: Sequence[Change], picked: set[int]
) -> Iterator[Pick]:
    transaction = part.transaction
    if part.is_whole:
        for inference, change in numbered(transaction, changes):
            if id(change) in picked:
                yield Pick(watch, transaction, inference, change)
        return
    for table in {change.table.name for change in changes if id(change) in picked}:
        watch.gap(_TOO_LARGE)
        yield Pick(watch, transaction, Inference(transaction.position, table, ANY_CHANGE), None)


def _suspects(
    shape: Shape, layout: Layout, batch: Sequence[Transaction], scopes: Mapping[Watch, RunScope]
) -> Sequence[Transaction]:
    """Those that may have a row of this shape which a scope picks, found without parsing one."""
    spellings: set[bytes] = set()
    for scope in scopes.values():
        clues = scope.clues(layout.table)
        if clues is None or any(not _is_sent(shape, layout, clue.position) for clue in clues):
            return batch
        spellings.update(pgoutput.spelling(clue.text) for clue in clues)
    if not spellings:
        return ()
    texts = [b"".join(transaction.rows[shape]) for transaction in batch]
    together = b"".join(texts)
    found = [spelling for spelling in spellings if spelling in together]
    both = zip(batch, texts, strict=True)
    return [each for each, text in both if any(one in text for one in found)] if found else ()


def _is_sent(shape: Shape, layout: Layout, position: int) -> bool:
    """Whether each message has the column, for every image of its row."""
    source = layout.sources[position]
    return source is not None and (shape.has_full_identity or shape.columns[source].identifies)


def _in_portions(
    wanted: Mapping[Transaction, set[str]], names: Mapping[Shape, str]
) -> Iterator[list[_Candidate]]:
    portion: list[_Candidate] = []
    size = 0
    for transaction, tables in wanted.items():
        rows = {s: found for s, found in transaction.rows.items() if names.get(s) in tables}
        count = sum(map(len, rows.values()))
        if count > _MOST_ROWS or not transaction.is_whole:
            for shape, messages in rows.items():
                for start in range(0, len(messages), _MOST_ROWS):
                    yield [
                        _Candidate(
                            transaction, {shape: messages[start : start + _MOST_ROWS]}, False
                        )
                    ]
            continue
        if size + count > _MOST_ROWS:
            yield portion
            portion, size = [], 0
        portion.append(_Candidate(transaction, rows, True))
        size += count
    if portion:
        yield portion
