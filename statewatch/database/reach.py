"""The tables that a write leads to: by triggers and their functions, rules, views and cascades.

PostgreSQL does not record what a function's body touches, so this reads its text. It serves advice
alone: at a commit, the transaction's locks tell what was written.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from statewatch.database.connections import SyncConnection
from statewatch.database.inventory import InventoryItem

_FUNCTIONS = """
select p.oid, p.oid::regproc::text, n.nspname, p.proname, p.prosecdef,
    coalesce(pg_get_function_sqlbody(p.oid), p.prosrc),
    coalesce((select s from unnest(p.proconfig) s where starts_with(s, 'search_path=')), '')
from pg_proc p join pg_namespace n on n.oid = p.pronamespace
where p.oid >= 16384 and p.prolang not in (12, 13)  -- internal and C
    and n.nspname <> 'statewatch' and n.nspname !~ '^pg_temp'
"""
_TRIGGERS = "select tgrelid, tgfoid from pg_trigger where tgenabled in ('O', 'A')"
_CASCADES = """
select confrelid, conrelid from pg_constraint
where contype = 'f' and (confdeltype in ('c', 'n', 'd') or confupdtype in ('c', 'n', 'd'))
"""
# What a rule does, and what a view that can be written stands for.
_REWRITES = """
select ev_class, ev_type = '1', pg_get_ruledef(oid) from pg_rewrite
where ev_class >= 16384 and (ev_type <> '1' or pg_relation_is_updatable(ev_class, false) > 0)
"""

_WORD = r'"(?:[^"]|"")+"|[^\W\d][\w$]*'
_NAME = rf"(?:({_WORD})\s*\.\s*)?({_WORD})"
_WRITE = r"\b(?:insert\s+into|merge\s+into|update|delete\s+from)\s+(?:only\s+)?"
_WRITTEN = re.compile(_WRITE + _NAME, re.IGNORECASE)
# As in `execute format('insert into audit.%I ...`: any table of the schema.
_WRITTEN_SCHEMA = re.compile(rf"{_WRITE}({_WORD})\.(?:{_WORD})?(?:%|')", re.IGNORECASE)
_WRITTEN_HOW = re.compile(rf"(?=(insert|update|delete)){_WRITE}{_NAME}", re.IGNORECASE)
_CALLED = re.compile(rf"(?<![\w$]){_NAME}\s*\(")
_VIEWED = re.compile(rf"\n   FROM (?:ONLY )?{_NAME}")  # a subquery is indented further
_COMMENT = re.compile(r"('[^']*')|--[^\n]*|/\*.*?\*/", re.DOTALL)


class _Routine(NamedTuple):
    oid: int
    qualified: str
    schema: str
    name: str
    is_definer: bool
    source: str
    search_path: str


class _Body(NamedTuple):
    source: str  # without comments
    path: Sequence[str]  # where its bare names are looked for
    by_definer: bool


class IndirectWrite(NamedTuple):
    table: InventoryItem
    cause: str  # as in "a trigger on public.orders"
    by_definer: bool  # with the rights of a function's owner, so the writer needs none


class Reach:
    def __init__(
        self, connection: SyncConnection, inventory: Sequence[InventoryItem], schemas: Sequence[str]
    ) -> None:
        """`schemas` are where a bare name is looked for, unless its function says otherwise."""
        self._schemas = [*schemas, "public"]
        self._items = {item.oid: item for item in inventory}
        self._named = {(item.schema, item.name): item for item in inventory if item.kind != "S"}
        self._routines = {row[0]: _Routine(*row) for row in connection.execute(_FUNCTIONS)}
        self._overloads: dict[tuple[str, str], list[_Routine]] = defaultdict(list)
        for routine in self._routines.values():
            self._overloads[routine.schema, routine.name].append(routine)
        self._triggers: dict[int, list[int]] = defaultdict(list)
        for table, function in connection.execute(_TRIGGERS):
            self._triggers[table].append(function)
        # What PostgreSQL itself passes a write on to.
        self._passed_on: dict[int, list[InventoryItem]] = defaultdict(list)
        for table, child in connection.execute(_CASCADES):
            if child in self._items:
                self._passed_on[table].append(self._items[child])
        for table, is_view, text in connection.execute(_REWRITES):
            names = (_VIEWED if is_view else _WRITTEN).findall(text)
            self._passed_on[table] += self._tables(names, self._schemas)

    def writes(
        self, tables: Iterable[InventoryItem], functions: Iterable[int] = ()
    ) -> list[IndirectWrite]:
        """All that follows from writing the tables and calling the functions, each table once."""
        found: dict[int, IndirectWrite] = {}
        due = [write for table in tables for write in self._after(table, by_definer=False)]
        for routine in filter(None, map(self._routines.get, functions)):
            due += self._of_routine(routine, f"the function {routine.qualified}", False)
        while due:
            write = due.pop()
            known = found.get(write.table.oid)
            if known is None or (write.by_definer and not known.by_definer):
                found[write.table.oid] = write
                due += self._after(write.table, by_definer=write.by_definer)
        return sorted(found.values())

    def _after(self, table: InventoryItem, *, by_definer: bool) -> Iterator[IndirectWrite]:
        for target in self._passed_on[table.oid]:
            yield IndirectWrite(target, f"a write to {table.qualified}", by_definer)
        for routine in filter(None, map(self._routines.get, self._triggers[table.oid])):
            yield from self._of_routine(routine, f"a trigger on {table.qualified}", by_definer)

    def rights_needed(self, function: int) -> set[tuple[str, int]]:
        """The privileges that a function's writes take of its caller, each with the table's oid."""
        routine = self._routines.get(function)
        return {
            (privilege.upper(), table.oid)
            for body in (self._bodies(routine, False, set()) if routine else ())
            if not body.by_definer
            for privilege, schema, name in _WRITTEN_HOW.findall(body.source)
            for table in self._tables([(schema, name)], body.path)
        }

    def _of_routine(
        self, routine: _Routine, cause: str, by_definer: bool
    ) -> Iterator[IndirectWrite]:
        for body in self._bodies(routine, by_definer, set()):
            targets = self._tables(_WRITTEN.findall(body.source), body.path)
            for schema in map(_unquoted, _WRITTEN_SCHEMA.findall(body.source)):
                targets += [item for item in self._items.values() if item.schema == schema]
            for target in targets:
                yield IndirectWrite(target, cause, body.by_definer)

    def _bodies(self, routine: _Routine, by_definer: bool, seen: set[int]) -> Iterator[_Body]:
        """Of the routine and all that it calls."""
        if routine.oid in seen:
            return
        seen.add(routine.oid)
        by_definer = by_definer or routine.is_definer
        source = _COMMENT.sub(lambda found: found[1] or " ", routine.source)
        own_path = map(_unquoted, re.findall(_WORD, routine.search_path.partition("=")[2]))
        path = [*own_path, *self._schemas, routine.schema]
        yield _Body(source, path, by_definer)
        for name in set(_CALLED.findall(source)):
            key = next((key for key in _candidates(name, path) if key in self._overloads), None)
            for called in self._overloads[key] if key else ():
                yield from self._bodies(called, by_definer, seen)

    def _tables(self, names: Iterable[tuple[str, str]], path: Sequence[str]) -> list[InventoryItem]:
        tables = []
        for name in names:
            tables += [self._named[k] for k in _candidates(name, path) if k in self._named][:1]
        return tables


def _candidates(name: tuple[str, str], path: Sequence[str]) -> list[tuple[str, str]]:
    schemas = [_unquoted(name[0])] if name[0] else path
    return [(schema, _unquoted(name[1])) for schema in schemas]


def _unquoted(word: str) -> str:
    return word[1:-1].replace('""', '"') if word.startswith('"') else word.lower()
