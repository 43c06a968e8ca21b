"""Following records through the ledger.

A search works off selections. Each row that one finds brings more: its key, the key that it had
before or got later, and the foreign keys that refer to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from statewatch.core.errors import BadInput
from statewatch.core.model import Decision, Run
from statewatch.core.records import Row, Table
from statewatch.core.redaction import is_redacted
from statewatch.ledger import damage, index
from statewatch.ledger.filters import split_pair
from statewatch.ledger.history.halves import Halves
from statewatch.ledger.history.results import RecordEvent, RecordHistory
from statewatch.ledger.history.selections import ColumnSet, Extent, Matcher, RowSelection, picked
from statewatch.ledger.history.tables import CannotRead, KnownTables, name_of
from statewatch.ledger.reading import SyncConnection

_LOSSES = """
    select (select at from statewatch.entries where seq = pruned_seq + 1 and pruned_seq > 0),
        (select count(*) from statewatch.entries where run is null and kind = 'erasure'),
        (
            select count(*) from statewatch.entries
            where run is null and kind in ('gap', 'unreadable')
        ),
        (
            -- Through its index, since the table keeps the size of its largest backlog.
            select count(*) from (select written_at from statewatch.inbox order by xid) as waiting
            where current_setting('transaction_read_only')::boolean
                or not has_function_privilege('statewatch.seal(boolean, boolean)', 'execute')
                -- Connecting has sealed all that it could, so these are stuck, as in a full ledger.
                or coalesce(written_at, '-infinity') < now() - interval '5 seconds'
        )
    from statewatch.chain
"""


def find_history(
    ledger: SyncConnection,
    table: str,
    conditions: Sequence[str],
    *,
    related: bool = False,
    database: SyncConnection | None = None,
    limit: int = 0,
    indexing: index.GoOn | None = None,
) -> RecordHistory:
    """`conditions` are each `COLUMN=VALUE`. `database` is the application's, for `related`."""
    pairs = dict(split_pair("a record", each, "COLUMN") for each in conditions)
    if not pairs or len(pairs) < len(conditions):
        raise BadInput("Name the records by one or more COLUMN=VALUE, each column once.")
    [(pruned_until, erasures, losses, unsealed)] = ledger.execute(_LOSSES)
    lag = index.catch_up(ledger, indexing)
    history = _Search(ledger, database, related=related, limit=limit).history(table, pairs)
    if lag:
        history.gaps.append(
            f"The newest {lag:,} entries are not indexed yet, and were not searched. "
            "`statewatch audit index` indexes them, where it can write."
        )
    if unsealed:
        history.gaps.append(f"{unsealed:,} writes are not sealed yet, and were not searched.")
    if pruned_until:
        history.notes.append(f"Entries before {pruned_until:%Y-%m-%d %H:%M:%S} UTC were pruned.")
    if erasures:
        history.notes.append("Some runs were erased, and cannot be found by their records.")
    if losses:
        history.notes.append("Some entries were lost; `statewatch audit verify` counts them.")
    return history


class _Search:
    def __init__(
        self, ledger: SyncConnection, database: SyncConnection | None, *, related: bool, limit: int
    ) -> None:
        self._ledger, self._related, self._limit = ledger, related, limit
        self._tables = KnownTables(ledger, database)
        self._foreign_keys = self._tables.leading_to_changes() if related else []
        self._hashed = index.hasher()
        self._waiting: defaultdict[ColumnSet, list[RowSelection]] = defaultdict(list)
        self._reached: defaultdict[tuple[ColumnSet, Row], list[Extent]] = defaultdict(list)
        self._runs: dict[str, Run | None] = {}
        self._halves: dict[tuple[Decision, Table], Halves] = {}
        self._events: dict[tuple[Decision, int], RecordEvent] = {}
        self._gaps: dict[str, None] = {}  # in their order
        self._by_hash: set[str] = set()  # columns

    def history(self, table_name: str, pairs: Mapping[str, str]) -> RecordHistory:
        """Call it once."""
        table = self._tables.find(table_name)
        texts = [self._tables.spelling(table, column, text) for column, text in pairs.items()]
        asked = ColumnSet(table, tuple(pairs))
        self._select(asked, texts, Extent(), is_of_known_row=False)
        blind = list(self._blind_spots(asked, self._waiting[asked]))
        while self._waiting:
            columns = next(iter(self._waiting))
            selections = self._waiting.pop(columns)
            self._read_ledger(columns, selections)
            self._read_table(columns, [each for each in selections if not each.is_of_known_row])
        if blind and not self._events:
            raise BadInput(blind[0])
        self._note_unknowns(asked)
        places = sorted(self._events, key=lambda place: (place[0].at, place[1]))
        history = RecordHistory([self._events[place] for place in places], list(self._gaps))
        history.notes += self._tables.cautions(table, table_name)
        history.notes += [
            f"{column} was searched by a hash, which misses rows that were stored before it was "
            "redacted, or under another key."
            for column in sorted(self._by_hash)
        ]
        return history

    def _select(
        self,
        columns: ColumnSet,
        row: Iterable[str | None],
        extent: Extent,
        *,
        is_of_known_row: bool,
    ) -> None:
        given = tuple(row)
        texts = tuple(text for text in given if text is not None)
        earlier = self._reached[columns, given]
        if texts == given and not any(each.covers(extent) for each in earlier):
            earlier.append(extent)
            self._waiting[columns].append(RowSelection(texts, extent, is_of_known_row))

    def _read_ledger(self, columns: ColumnSet, selections: list[RowSelection]) -> None:
        if columns.table not in self._tables.seen:
            return
        self._gaps |= dict.fromkeys(self._blind_spots(columns, selections))
        selections = [*selections, *self._as_hashes(columns, selections)]
        matcher = Matcher(columns, selections, self._tables.seen[columns.table])
        for run in self._loaded(index.runs_with_cells(self._ledger, columns.table, matcher.cells)):
            for decision, at, row in columns.images_in(run):
                cells = picked(decision.changes[at].table, row, columns.names)
                for extent in matcher.extents(cells):
                    if extent.since <= decision.at <= extent.until:
                        self._found(run, decision, at, row, extent)

    def _loaded(self, run_ids: Iterable[str]) -> Iterator[Run]:
        for run_id in run_ids:
            if run_id not in self._runs:
                if self._limit and len(self._events) >= self._limit:
                    stop = f"The search stopped after {self._limit:,} changes, newest runs first."
                    self._gaps[f"{stop} `statewatch history --limit 0` finds all."] = None
                    return
                salvaged = damage.salvage_run(self._ledger, run_id)
                self._runs[run_id] = salvaged.run if salvaged else None
                for doubt in salvaged.doubts if salvaged else ():
                    self._gaps[f"Run {run_id}: {doubt}"] = None
            if run := self._runs[run_id]:
                yield run

    def _found(self, run: Run, decision: Decision, at: int, row: Row, extent: Extent) -> None:
        change = decision.changes[at]
        self._add_event(run, decision, at, extent)
        has_existed = decision.committed or row is change.before
        self._follow(change.table, row, extent if has_existed else extent.within(run))
        if (other := self._other_half(run, decision, at)) is None:
            return
        half = decision.changes[other]
        self._add_event(run, decision, other, extent)
        if half.op == "delete":
            extent = extent._replace(until=decision.at)
        else:
            extent = extent._replace(since=decision.at)
        if change.table.key:
            self._follow(half.table, half.row, extent if decision.committed else extent.within(run))

    def _add_event(self, run: Run, decision: Decision, at: int, extent: Extent) -> None:
        if not (extent.related and (decision, at) in self._events):
            self._events[decision, at] = RecordEvent(
                run, decision, decision.changes[at], extent.related
            )

    def _other_half(self, run: Run, decision: Decision, at: int) -> int | None:
        change = decision.changes[at]
        if change.op == "update":
            return None
        if (decision, change.table) not in self._halves:
            self._halves[decision, change.table] = Halves(decision, change.table)
        halves = self._halves[decision, change.table]
        if at in halves.unpaired and change.table.key and decision.committed:
            gap = f"Run {run.id} may have changed keys of {change.table.name}"
            self._gaps[f"{gap}, and a record could not be followed to its other key."] = None
        return halves.other.get(at)

    def _follow(self, table: Table, row: Row, extent: Extent) -> None:
        name = (table.schema, table.relation)
        if table.key:
            key = picked(table, row, table.key)
            self._select(ColumnSet(name, table.key), key, extent, is_of_known_row=True)
        for foreign in self._foreign_keys:
            if foreign.parent == name and set(foreign.parent_columns) <= table.positions.keys():
                children = ColumnSet(foreign.child, foreign.child_columns)
                self._refer(children, picked(table, row, foreign.parent_columns), extent)

    def _refer(self, children: ColumnSet, row: Iterable[str | None], extent: Extent) -> None:
        self._select(children, row, extent._replace(related=True), is_of_known_row=False)

    def _read_table(self, columns: ColumnSet, selections: Sequence[RowSelection]) -> None:
        """Finds what refers to the selected records, also to those that no agent has touched."""
        for foreign in self._foreign_keys:
            if foreign.parent != columns.table or not selections:
                continue
            children = ColumnSet(foreign.child, foreign.child_columns)
            try:
                for row, extent in self._referred(columns, selections, foreign.parent_columns):
                    self._refer(children, row, extent)
            except CannotRead as why:
                parent, child = name_of(foreign.parent), name_of(foreign.child)
                gap = f"Records of {child} were followed only from the {parent} that agents touched"
                fix = "`--database URL` names a login that can."
                self._gaps[f"{gap}, since {parent} cannot be read ({why}). {fix}"] = None

    def _referred(
        self, columns: ColumnSet, selections: Sequence[RowSelection], names: Sequence[str]
    ) -> Iterator[tuple[Row, Extent]]:
        """The values of `names` in the selected records."""
        if sorted(names) == sorted(columns.names):
            for each in selections:
                yield tuple(each.texts[columns.names.index(name)] for name in names), each.extent
            return
        if any(is_redacted(text) for each in selections for text in each.texts):
            raise CannotRead("the ledger has only a hash to look for")
        matcher = Matcher(columns, selections, self._tables.in_catalog.get(columns.table, {}))
        read = [*names, *columns.names]
        for row in self._tables.present_rows(columns.table, matcher.cells, read):
            for extent in matcher.extents(row[len(names) :]):
                yield row[: len(names)], extent

    def _redacted(self, columns: ColumnSet) -> list[bool]:
        return [index.has_redacted_cells(self._ledger, columns.table, n) for n in columns.names]

    def _as_hashes(
        self, columns: ColumnSet, selections: list[RowSelection]
    ) -> Iterator[RowSelection]:
        if self._hashed and any(redacted := self._redacted(columns)):
            for each in selections:
                pairs = zip(each.texts, redacted, strict=True)
                texts = (self._hashed(text) if hide else text for text, hide in pairs)
                yield each._replace(texts=tuple(texts))

    def _blind_spots(self, columns: ColumnSet, selections: list[RowSelection]) -> Iterator[str]:
        for at, redacted in enumerate(self._redacted(columns)):
            column = f"{name_of(columns.table)}.{columns.names[at]}"
            hashed = {is_redacted(each.texts[at]) for each in selections}
            if redacted and False in hashed and not self._hashed:
                yield (
                    f"{column} is redacted, so it cannot be searched by its value. Give its hash, "
                    "or set STATEWATCH_REDACT_KEY to the sidecars' key."
                )
            if redacted and True in hashed:
                self._by_hash.add(column)
            if not redacted and True in hashed and columns.table in self._tables.seen:
                yield f"{column} is not redacted, so it cannot be searched by a hash."

    def _note_unknowns(self, asked: ColumnSet) -> None:
        tables, name = self._tables, name_of(asked.table)
        if self._hashed and not self._events and any(self._redacted(asked)):
            self._gaps[f"Values of {name} that were redacted under another key, or none."] = None
        for column in set(asked.names) - set(tables.seen.get(asked.table, asked.names)):
            self._gaps[f"The entries about {name} are older than its column {column}."] = None
        if self._related and not tables.foreign_keys and asked.table not in tables.in_catalog:
            gap = "The ledger knows no foreign keys, so none was followed."
            self._gaps[f"{gap} `--database URL` reads them from the application."] = None
