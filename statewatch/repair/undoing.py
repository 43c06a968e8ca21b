"""Previewing, printing and applying an undo.

The ledger may be in another database, so an undo is two commits. It is claimed in the ledger with
the id of the transaction that has put the rows back, that transaction commits, and the claim is
settled. If the process dies in between, the next one asks PostgreSQL what became of the id.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Literal, NamedTuple

import psycopg
from psycopg import errors

from statewatch.core.errors import BadInput, Conflict, NotFound, Unavailable
from statewatch.core.model import RunUndo
from statewatch.database import connections
from statewatch.database.connections import SyncConnection
from statewatch.ledger import damage, decoding, reading, undos
from statewatch.ledger.resolutions import LONGEST_REASON
from statewatch.ledger.undos import UndoClaim
from statewatch.repair import script
from statewatch.repair.failures import UndoStopped, cause_of, explained
from statewatch.repair.plan import UndoConflict, UndoPlan
from statewatch.repair.planning import committed_changes, make_plan
from statewatch.repair.script import ScriptOptions, UndoScript
from statewatch.repair.staging import literal
from statewatch.repair.tables import (
    Ignored,
    check_names,
    read_tables,
    sequences_of_triggers,
    stored_bytes,
)

_TRIES = 3
# The application cannot draw from a sequence that a preview holds, so only a quick one does.
_QUICK_RECORDS, _QUICK_BYTES = 1000, 32 << 20
_CLUSTER = "(select system_identifier from pg_catalog.pg_control_system())"
_IDENTITY = f"select session_user, current_database(), {_CLUSTER}"
_MAY_RECORD = """
    select from pg_catalog.pg_proc
    where proname = 'begin_undo' and pronamespace = to_regnamespace('statewatch')
        and has_function_privilege(oid, 'execute')
"""
_AT_IT = UndoConflict("undone", "Someone else is undoing this run, or has just done so.")


class UndoReport(NamedTuple):
    state: Literal["ready", "applied", "conflict", "nothing"]
    plan: UndoPlan
    conflicts: Sequence[UndoConflict] = ()
    script: str | None = None


@contextmanager
def connect(url: str) -> Iterator[SyncConnection]:
    """To the application's database, with a login that no sidecar holds."""
    with connections.connect(url) as connection:
        with explained():
            connection.execute(script.do_block(["begin", script.GUARD, "end"]))
        yield connection


class Undoer:
    """For one run. `ledger` comes from `reading.connect`, and `database` from `connect`."""

    def __init__(
        self,
        ledger: SyncConnection,
        database: SyncConnection,
        run_id: str,
        ignore: Sequence[str] = (),
        *,
        triggers: bool = True,
    ) -> None:
        self._ledger, self._database = ledger, database
        found, self._ending = _undoable(ledger, run_id)
        self._run, self._ignored = found.run, Ignored(ignore)
        changes = [
            change
            for commits in committed_changes(found.run).values()
            for change in chain(*commits)
        ]
        with explained():
            self._tables = read_tables(database, committed_changes(found.run))
            [(self._login, self._database_name, self._cluster)] = database.execute(_IDENTITY)
            check_names(database, self._ignored, self._tables, {each.table for each in changes})
        [(_, *place)] = ledger.execute(_IDENTITY)
        self._has_the_ledger = place == [self._database_name, self._cluster]
        # A copy has the same rows, so nothing else would tell that the run stays as it is.
        if not self._has_the_ledger and any(each.attributed is None for each in changes):
            raise BadInput(
                f"The run wrote to the database that has its ledger, {place[0]!r}. --database is "
                "another one, or on another server."
            )
        self._plan = make_plan(found.run, found.doubts, self._tables, self._ignored)
        self._script = UndoScript(self._plan)
        ignored = [t.name for name, t in self._tables.items() if self._ignored.table(*name)]
        self._options = ScriptOptions(ignored, triggers)

    @property
    def awaits_resolution(self) -> bool:
        return self._run.is_resolvable and not self._run.resolved_as

    def preview(self) -> UndoReport:
        return self._reported(self._rehearse, "ready")

    def printed(self, by: str, reason: str) -> UndoReport:
        """With a script, if a preview finds no conflict."""
        return self._reported(lambda: self._printable(self._undo(by, reason)), "ready")

    def apply(self, by: str, reason: str) -> UndoReport:
        return self._reported(lambda: self._commit(self._undo(by, reason)), "applied")

    def _reported(
        self, work: Callable[[], object], success: Literal["ready", "applied"]
    ) -> UndoReport:
        plan = self._plan
        if earlier := self._earlier_undo():
            return UndoReport("conflict", plan, [earlier])
        if plan.conflicts:
            return UndoReport("conflict", plan, plan.conflicts)
        if not plan.tables:
            return UndoReport("nothing", plan)
        try:
            text = work()
        except UndoStopped as stopped:
            return UndoReport("conflict", plan, stopped.conflicts)
        return UndoReport(success, plan, script=text if isinstance(text, str) else None)

    def _undo(self, by: str, reason: str) -> RunUndo:
        for flag, text in (("--by", by), ("--reason", reason)):
            if not text.strip():
                raise BadInput(f"An undo is recorded with who and why. Give {flag}.")
        if len(by) > LONGEST_REASON or len(reason) > LONGEST_REASON:
            raise BadInput(f"--by and --reason may have {LONGEST_REASON:,} characters each.")
        return RunUndo(
            *("begun", by, reason, self._login, self._database_name, self._plan.records),
            tables=[each.table.name for each in self._plan.tables],
            partial=self._plan.is_partial,
            ignored=list(self._ignored.globs),
            triggers=self._options.triggers,
        )

    def _earlier_undo(self) -> UndoConflict | None:
        """Settles the claim of a process that died."""
        claim = undos.claim_on(self._ledger, self._ending)
        if claim is None:
            return None
        if (undo := self._run.undo) is None or undo.state == "failed":
            return _AT_IT
        whose = f"by {undo.by} at {undo.at:%Y-%m-%d %H:%M:%S} UTC"
        fate = "committed" if claim.done else self._fate(claim)
        if fate == "in progress":
            return _AT_IT
        if fate is None:
            message = f"An undo was begun {whose}, and this database cannot say if it committed."
            return UndoConflict("undone", message)
        if not claim.done:
            undos.settle(self._ledger, self._ending, claim, undo, committed=fate == "committed")
        if fate == "aborted":
            return None
        return UndoConflict("undone", f"The run was already undone {whose}: {undo.reason}")

    def _fate(self, claim: UndoClaim) -> str | None:
        if claim.cluster != self._cluster:
            return None
        with explained():
            try:
                [(fate,)] = self._database.execute("select pg_xact_status(%s::xid8)", [claim.xid])
            except errors.InvalidParameterValue:  # "in the future": a crash took all trace of it
                return "aborted"
        return fate and str(fate)

    def _held_sequences(self) -> ScriptOptions:
        written = [each.table for each in self._plan.tables]
        sequences = sequences_of_triggers(written, self._tables.values())
        if not (sequences and self._options.triggers) or self._plan.records > _QUICK_RECORDS:
            return self._options
        with explained():
            is_quick = stored_bytes(self._database, written) <= _QUICK_BYTES
        return self._options._replace(held_sequences=sequences if is_quick else ())

    def _rehearse(self) -> int:
        """Gives `count_copies`."""
        try:
            return int(self._begin(self._held_sequences(), self._script.count_copies()))
        finally:
            self._roll_back()

    def _begin(self, options: ScriptOptions, question: str) -> str:
        """Runs the script, leaves its transaction open, and gives the value of some SQL in it."""
        block = self._script.block(options).encode()
        for _ in range(_TRIES):
            with explained(stops=True):
                try:
                    self._database.execute(script.BEGIN)
                    self._database.execute(block)
                    [(answer,)] = self._database.execute(f"select ({question})::text".encode())
                    return str(answer)
                except (errors.SerializationFailure, errors.DeadlockDetected):
                    self._roll_back()
        raise Unavailable("Others keep writing these rows. Nothing was changed; try again.")

    def _roll_back(self) -> None:
        with suppress(psycopg.Error):  # a lost connection is rolled back too
            self._database.rollback()

    def _commit(self, undo: RunUndo) -> None:
        if self._held_sequences().held_sequences:  # so that a conflict costs no number either
            self._rehearse()
        try:
            claim = UndoClaim(self._cluster, self._begin(self._options, "pg_current_xact_id()"))
            self._make_id_durable()
            if not undos.begin(self._ledger, self._ending, claim, undo):
                raise UndoStopped(_AT_IT)
            try:
                self._database.execute("set local synchronous_commit = on; commit")
                undos.settle(self._ledger, self._ending, claim, undo, committed=True)
            except psycopg.Error as error:
                raise Unavailable(
                    f"The undo may have committed ({cause_of(error)}). Run the same command again: "
                    "it finds out, and records the outcome."
                ) from None
        finally:
            self._roll_back()

    def _make_id_durable(self) -> None:
        """After a crash, PostgreSQL gives out again an id that had not reached its disk.

        A later transaction's commit takes it there, so the claim can never name a stranger's.
        """
        info = self._database.info
        with explained(), psycopg.connect(info.dsn, password=info.password or None) as other:
            other.execute("set synchronous_commit = on; create temp table flush () on commit drop")

    def _printable(self, undo: RunUndo) -> str:
        options = self._options._replace(copies=self._rehearse())
        with explained():
            may_record = self._database.execute(_MAY_RECORD).rowcount
        note = "It cannot reach the ledger, so it is NOT RECORDED. --apply would record it."
        if may_record and self._has_the_ledger:
            note = "It records the undo in the ledger."
            options = options._replace(first=[self._recording(undo)])
        notes = [f"Undoes the run {self._run.id}, or changes nothing.", note]
        notes += [f"Not undone: {each.message}" for each in self._plan.leftovers]
        notes += filter(None, [self._plan.inference])
        comments = [f"-- {text.encode('unicode_escape').decode()}" for text in notes]
        opening = ["set client_encoding = 'UTF8';", script.BEGIN]
        return "\n".join([*comments, *opening, self._script.block(options), "commit;", ""])

    def _recording(self, undo: RunUndo) -> str:
        stored = literal(undos.stored(replace(undo, login="")))
        data = f"{stored}::jsonb || jsonb_build_object('login', session_user)"
        return (
            f"begin\n    perform statewatch.begin_undo({self._ending}, {_CLUSTER},\n"
            f"        pg_current_xact_id(), {data});\n"
            "exception when unique_violation then\n"
            "    raise 'statewatch: the run was already undone; nothing was changed';\nend;\n"
            f"perform statewatch.settle_undo({self._ending}, pg_current_xact_id(), true, {data});"
        )


def _undoable(ledger: SyncConnection, run_id: str) -> tuple[damage.SalvagedRun, int]:
    """The run, and the entry that ended it."""
    reading.catch_up(ledger)
    with reading.snapshot(ledger):
        found, (ending, intact) = (
            damage.salvage_run(ledger, run_id),
            undos.ending_of(ledger, run_id),
        )
    if found is None:
        raise NotFound(f"The ledger has no run {run_id!r}. `statewatch runs list` shows the ids.")
    if not intact:
        raise Conflict(f"An entry of run {run_id!r} is damaged. Run `statewatch audit verify`.")
    if ending is None:
        raise Conflict(f"Run {run_id!r} is still open, and may write more. Finish it first.")
    for lack in (decoding.PRUNED, decoding.VALUES_LOST):
        if lack in found.run.errors:
            raise Conflict(f"Run {run_id!r} cannot be undone. {lack.message}")
    return found, ending
