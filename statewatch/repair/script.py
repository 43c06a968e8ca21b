"""The SQL of an undo: one block, so that no client can run a part of it.

1. It stages the reversals, locks their rows, and stops if others have changed or rely on them.
2. One statement writes all tables. Foreign keys are checked at its end, so cycles need no order.
   Cascades and triggers may then undo some of it, which a further pass mends.
3. If a unique constraint objects, it starts again, with two ways of getting rows past each other.
4. It verifies its own rows. PostgreSQL's counters tell whether it wrote any others.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from statewatch.repair.keyed import KeyedTable
from statewatch.repair.keyless import KeylessTable
from statewatch.repair.plan import UndoPlan
from statewatch.repair.staging import StagedTable, literal, report
from statewatch.repair.tables import LiveSequence

# One snapshot, so that a row which someone adds meanwhile makes a cascade fail, not spread.
BEGIN = "begin isolation level repeatable read;"
CONFLICTS = "SW001"  # the SQLSTATE whose detail has a conflict on each line, as JSON
UNFIT = "SW002"  # and the one for a connection that must not undo
LOCK_SECONDS = 5
_PASSES = 3
GUARD = f"""\
if session_user = 'statewatch_ledger' or exists (
    select from pg_catalog.pg_trigger where tgname = 'statewatch_'
        || left(encode(sha256(convert_to(session_user, 'UTF8')), 'hex'), 12)
) then
    raise sqlstate '{UNFIT}' using message = format(
        'This connection is through the gate, or as %s, '
        'whose password a sidecar holds. An undo must be beyond an agent''s reach: connect to '
        'PostgreSQL itself, as the tables'' owner.', session_user);
end if;"""
_SETTINGS = f"""\
if current_setting('transaction_isolation') = 'read committed'
    or current_setting('track_counts') = 'off'
then
    raise sqlstate '{UNFIT}' using
        message = 'An undo can be verified only under repeatable read, with track_counts on.';
end if;
set local lock_timeout = '{LOCK_SECONDS}s';
set local idle_in_transaction_session_timeout = '60s';
set local row_security = off;  -- an error, where a policy would hide rows
set local extra_float_digits = 3;
set local intervalstyle = 'postgres';
set local array_nulls = on;
set local xmloption = content;
set local jit = off;
create temp table pg_temp.undo_conflicts (conflict jsonb) on commit drop;"""
_STOP_AT_CONFLICTS = f"""\
if exists (select from pg_temp.undo_conflicts) then
    raise sqlstate '{CONFLICTS}' using message = 'statewatch: conflicts; nothing was changed',
        detail = (select string_agg(conflict::text, chr(10)) from pg_temp.undo_conflicts);
end if;"""
_ROOT = "coalesce(pg_partition_root(c.oid), c.oid::regclass)"
# As `--ignore` takes it, whatever the search path.
_NAME = """(select concat(nullif(nspname, 'public') || '.', relname) from pg_catalog.pg_class named
    join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace where named.oid = {})"""
# How many rows this session has written to each table.
_COUNTERS = f"""\
(select {_ROOT} as root, sum(
        pg_stat_get_xact_tuples_inserted(c.oid) + pg_stat_get_xact_tuples_updated(c.oid)
        + pg_stat_get_xact_tuples_deleted(c.oid)) as written
    from pg_catalog.pg_class c where c.relkind = 'r' and c.relpersistence <> 't'
        and (c.oid >= 16384 or c.oid = 'pg_catalog.pg_largeobject'::regclass)
    group by 1)"""
# TRUNCATE and DROP count no rows, but a table loses its file. The snapshot shows no one else's.
_FILES = f"""\
(select c.oid, c.relfilenode, {_NAME.format(_ROOT)} as name
    from pg_catalog.pg_class c where c.relkind = 'r' and c.relpersistence <> 't')"""
_OTHER_ROWS = literal("A trigger or a cascade would change rows here that the run did not.")
_EMPTIED = literal("A trigger would truncate, rewrite or drop this table.")


class ScriptOptions(NamedTuple):
    ignored_tables: Sequence[str] = ()  # their names
    triggers: bool = True  # whether the application's triggers fire
    held_sequences: Sequence[LiveSequence] = ()  # a rollback takes back what was drawn from these
    first: Sequence[str] = ()  # statements to begin with
    copies: int | None = None  # what `count_copies` must give


def do_block(statements: Iterable[str]) -> str:
    body = "\n".join(statements)
    quote = next(tag for number in count() if (tag := f"$undo{number or ''}$") not in body)
    return f"do {quote}\n{body}\n{quote};"


class UndoScript:
    def __init__(self, plan: UndoPlan) -> None:
        self._tables: list[StagedTable] = [
            (KeyedTable if each.table.key else KeylessTable)(number, each)
            for number, each in enumerate(plan.tables)
        ]
        self._keyed = [table for table in self._tables if isinstance(table, KeyedTable)]

    def count_copies(self) -> str:
        """After the block: the copies found of keyless rows that it inserts, less those it deletes.

        Each undo raises this. Nothing else tells a second one that the work is done.
        """
        sums = [
            f"(select coalesce(sum(c.present * (c.given - c.taken)), 0) from {table.copies} c)"
            for table in self._tables
            if isinstance(table, KeylessTable)
        ]
        return " + ".join(sums) or "0"

    def block(self, options: ScriptOptions) -> str:
        return do_block(self._statements(options))

    def _statements(self, options: ScriptOptions) -> Iterator[str]:
        yield "#variable_conflict use_column"
        yield "<<undo>> declare undo_row integer; undo_digest text;"
        # A cursor keeps the view of the moment when it is opened, and costs nothing until read.
        for number, table in enumerate(self._tables):
            yield f"undo_rest_{number} cursor for {table.digest_of_the_rest()};"
        yield from ("begin", GUARD, _SETTINGS, *options.first)
        if not options.triggers:
            yield from self._switching_triggers(on=False)
        yield from self._checks(options)
        yield from map(_holding, options.held_sequences)
        yield from (f"open undo_rest_{number};" for number in range(len(self._tables)))
        yield f"create temp table pg_temp.undo_files on commit drop as {_FILES};"
        yield "\n-- Put the rows back."
        yield from self._attempts()
        yield "\n-- Nothing else may have changed."
        yield from self._other_rows(options.ignored_tables)
        yield _STOP_AT_CONFLICTS
        if not options.triggers:
            yield from self._switching_triggers(on=True)
        yield "end"

    def _checks(self, options: ScriptOptions) -> Iterator[str]:
        yield "\n-- What the run left, and what is to come back."
        for table in self._tables:
            yield from table.staging()
        yield "\n-- Lock the rows, and see what others have done since."
        for table in self._tables:
            yield from table.preparation()
        for table in self._keyed:
            yield from table.dependents(self._tables)
        if options.copies is not None:
            message = literal("Rows like the run's came or went since this was printed.")
            where = f"where {self.count_copies()} <> {options.copies}"
            yield report("changed", message, "null", where)
        yield _STOP_AT_CONFLICTS

    def _attempts(self) -> Iterator[str]:
        if not any(table.swappable for table in self._keyed):
            yield from self._passes()
            return
        retry = "exception when unique_violation or exclusion_violation then"
        aside = [statement for table in self._keyed for statement in table.stepping_aside()]
        yield from ("begin", *self._passes(), retry)
        yield from ("begin", *self._passes(aside), retry)
        yield from (*self._passes(rewriting=True), "end;", "end;")

    def _passes(self, first: Sequence[str] = (), *, rewriting: bool = False) -> Iterator[str]:
        yield f"create temp table pg_temp.undo_explained on commit drop as {_COUNTERS};"
        yield from ("set constraints all deferred;", *first)
        yield f"for undo_pass in 1..{_PASSES} loop"
        yield "set constraints all deferred;"
        yield self._writing(rewriting)
        for keyed in self._keyed:
            yield from keyed.after_writes()
        yield "set constraints all immediate;"
        yield "delete from pg_temp.undo_conflicts where true;"
        for table in self._tables:
            yield from table.verification()
        yield "exit when not exists (select from pg_temp.undo_conflicts);"
        yield "end loop;"

    def _writing(self, rewriting: bool) -> str:
        """Each part runs when its rows are counted, so deletes free keys before inserts."""
        parts = [(table, table.writes(rewriting=rewriting)) for table in self._tables]
        writes = [(table, text) for table, each in reversed(parts) for text in each.deletes]
        writes += [(table, text) for table, each in parts for text in each.updates + each.inserts]
        named = ",\n".join(f"w{number} as ({text})" for number, (_, text) in enumerate(writes))
        counts = ",\n".join(
            f"({_regclass(table.table.qualified)}, (select count(*) from w{number}))"
            for number, (table, _) in enumerate(writes)
        )
        return f"with {named}\ninsert into pg_temp.undo_explained values\n{counts};"

    def _other_rows(self, ignored: Sequence[str]) -> Iterator[str]:
        yield (
            f"create temp table pg_temp.undo_unexplained on commit drop as\n"
            f"select {_NAME.format('s.root')} as name from {_COUNTERS} s left join (\n"
            "    select e.root, sum(e.written) as written\n"
            "    from pg_temp.undo_explained e group by 1\n"
            ") e on e.root = s.root where s.written <> coalesce(e.written, 0);"
        )
        planned = [table.table.name for table in self._tables]
        source = f"from pg_temp.undo_unexplained u where {_is_none_of([*planned, *ignored])}"
        yield report("trigger", _OTHER_ROWS, "u.name", source)
        source = (
            f"from pg_temp.undo_files u where {_is_none_of(ignored)} and (u.oid, u.relfilenode)\n"
            "    not in (select c.oid, c.relfilenode from pg_catalog.pg_class c) group by u.name"
        )
        yield report("trigger", _EMPTIED, "u.name", source)
        for number, table in enumerate(self._tables):
            source = f"where undo_digest <> ({table.digest_of_the_rest()})"
            yield (
                f"if {table.name} in (select name from pg_temp.undo_unexplained) then\n"
                f"fetch undo_rest_{number} into undo_digest;\n"
                f"{report('trigger', _OTHER_ROWS, table.name, source)}\n"
                f"end if;\nclose undo_rest_{number};"
            )

    def _switching_triggers(self, *, on: bool) -> Iterator[str]:
        for table in self._tables:
            for trigger in table.table.triggers:
                switch = "disable" if not on else "enable always" if trigger.is_always else "enable"
                yield f"alter table only {trigger.relation} {switch} trigger {trigger.name};"


def _regclass(name: str) -> str:
    return f"{literal(name)}::regclass"


def _is_none_of(tables: Sequence[str]) -> str:
    """By name, since a cast would need the right to use each one's schema."""
    names = ", ".join(map(literal, tables))
    return f"u.name <> all (array[{names}]::text[])"


def _holding(sequence: LiveSequence) -> str:
    """Altering a sequence gives the transaction a copy of its own. A busy one is let be."""
    return (
        "begin\n    set local lock_timeout = 50;\n"
        f"    alter sequence {sequence.name} increment by {sequence.increment};\n"
        f"    set local lock_timeout = '{LOCK_SECONDS}s';\n"
        "exception when lock_not_available or insufficient_privilege then null;\nend;"
    )
