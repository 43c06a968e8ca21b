"""What a person can do about an undo's conflicts."""

import glob
import shlex
from collections.abc import Iterable, Iterator, Sequence

from statewatch.core import jsontext
from statewatch.repair.plan import UndoConflict, UndoPlan


def next_steps(plan: UndoPlan, conflicts: Sequence[UndoConflict]) -> Iterator[str]:
    kinds = {conflict.kind for conflict in conflicts}
    if changed := [each for each in conflicts if each.kind == "changed" and each.table]:
        yield from _about_changes(plan, changed)
    if "dependent" in kinds:
        yield (
            "Delete the rows that depend on the run's, or point them elsewhere, and try again. "
            "If a later run made them, undo that first."
        )
    if triggered := [each for each in conflicts if each.kind == "trigger"]:
        yield (
            "To let triggers keep these, as is right for timestamps and audit tables, add: "
            + _ignoring(triggered)
        )
        yield (
            "To get the old rows exactly, add --no-triggers instead. That also takes back what "
            "triggers wrote during the run, such as audit rows."
        )
    if "refused" in kinds:
        yield "Change the rows that the constraint objects to. If a trigger objects: --no-triggers"
    if kinds & {"refused", "hidden"} and any(each.kind == "hidden" for each in plan.leftovers):
        yield (
            "Other rows may need a deleted one that the ledger cannot bring back. Restore that "
            "from a backup first, or --ignore its redacted columns if their defaults will do."
        )
    if stuck := [each for each in conflicts if each.kind in ("schema", "hidden")]:
        yield f"To leave these tables as they are and undo the rest, add: {_ignoring(stuck)}"


def _about_changes(plan: UndoPlan, changed: Sequence[UndoConflict]) -> Iterator[str]:
    first = changed[0]
    if any(each.table.name == first.table and each.table.key for each in plan.tables):
        key = [
            f"{name}={value if isinstance(value, str) else jsontext.dumps(value).decode()}"
            for name, value in (first.key or {}).items()
        ]
        command = shlex.join(["statewatch", "history", first.table or "", *key])
        yield f"If a later run made the change, undo that first. To see: {command}"
    yield (
        "To leave these as they are, in all of the run's rows, and undo the rest, add: "
        + _ignoring(changed)
    )
    deleting = {each.table.name for each in plan.tables if any(not r.back for r in each.reversals)}
    if names := sorted({str(c.table) for c in changed if c.column and c.table in deleting}):
        yield (
            f"Mind that the rows which the run inserted in {', '.join(names)} are then deleted, "
            "with what others wrote in those columns. To keep them, --ignore the whole table."
        )


def _ignoring(conflicts: Iterable[UndoConflict]) -> str:
    places = dict.fromkeys(conflict.place for conflict in conflicts)
    return " ".join(f"--ignore {shlex.quote(glob.escape(place))}" for place in places)
