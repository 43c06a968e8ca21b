"""Removing a run's personal data from the ledger. Migration 047 says what is left of it."""

from collections.abc import Sequence

from psycopg import errors

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, Conflict, NotFound
from statewatch.ledger.format import INTACT, ascii_json, label
from statewatch.ledger.reading import SyncConnection
from statewatch.ledger.resolutions import LONGEST_REASON

MAY_NOT = (
    "This login may not erase. Use the role that ran `statewatch init`, or have that role run: "
    "GRANT EXECUTE ON FUNCTION statewatch.erase, statewatch.renew_statistics TO ROLE"
)
_MAY = "select has_function_privilege('statewatch.erase(text, json)', 'execute')"
_ERASE = "select statewatch.erase(%s, %s::json)"
_STATE = f"""
    select count(*), exists (select from statewatch.open_runs where id = %(run)s),
        min(seq) filter (where not {INTACT})
    from statewatch.entries where run = %(run)s
"""


def may_erase(connection: SyncConnection) -> bool:
    return bool(connection.execute(_MAY).fetchall()[0][0])


def check_erasable(connection: SyncConnection, run_id: str) -> None:
    """Raises NotFound or Conflict."""
    [(entries, is_open, damaged)] = connection.execute(_STATE, {"run": label(run_id)})
    if is_open:
        raise Conflict(f"Run {run_id!r} is still open. Erase it once it has ended.")
    if not entries:
        raise NotFound(f"The ledger has no run {run_id!r}. `statewatch runs list` shows the ids.")
    if damaged:
        raise Conflict(
            f"Entry {damaged} of run {run_id!r} is damaged, and erasing it would hide that. "
            "Run `statewatch audit verify`."
        )


def erase(
    connection: SyncConnection, run_ids: Sequence[str], *, by: str, reason: str
) -> dict[str, int]:
    """How many entries were erased for each run. If one is not erasable, none is erased."""
    by, reason = by.strip(), reason.strip()
    if not by:
        raise BadInput("Say who is erasing: the name is empty.")
    if not 0 < len(reason) <= LONGEST_REASON:
        raise BadInput(f"Give a reason of up to {LONGEST_REASON:,} characters. It is kept.")
    if not may_erase(connection):
        raise BadInput(MAY_NOT)
    for run_id in run_ids:
        check_erasable(connection, run_id)
    who = ascii_json(jsontext.dumps({"by": label(by), "reason": reason})).decode()
    erased = {run_id: _erase_run(connection, run_id, who) for run_id in run_ids}
    if any(erased.values()):
        connection.execute("select statewatch.renew_statistics()")
    return erased


def _erase_run(connection: SyncConnection, run_id: str, who: str) -> int:
    try:
        [(entries,)] = connection.execute(_ERASE, [label(run_id), who])
    except errors.RaiseException as error:
        raise Conflict(f"Run {run_id!r} was not erased: {error.diag.message_primary}.") from None
    except errors.UntranslatableCharacter:
        raise BadInput("The name has a character that the ledger's encoding lacks.") from None
    except errors.DataError:
        raise Conflict(f"Run {run_id!r} was not erased: an entry of it cannot be read.") from None
    return int(entries)
