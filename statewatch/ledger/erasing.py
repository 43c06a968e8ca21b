"""Removing a run's personal data from the ledger. Migration 041 says how the chain survives it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from psycopg import errors

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, Conflict, NotFound
from statewatch.core.model import Erasure, Run, now
from statewatch.ledger import approvals, reading
from statewatch.ledger.format import ERASED, INTACT, ascii_json, label
from statewatch.ledger.reading import UNREADABLE, SyncConnection
from statewatch.ledger.remains import counts, remains_of
from statewatch.ledger.resolutions import LONGEST_REASON

MAY_NOT = (
    "This login may not erase. Use the role that ran `statewatch init`, or have that role run: "
    "GRANT EXECUTE ON FUNCTION statewatch.erase TO ROLE"
)
_MAY = """
    select has_function_privilege('statewatch.erase(text, bigint[], text[], json)', 'execute')
"""
_STATE = f"""
    select count(*), exists (select from statewatch.open_runs where id = %(run)s),
        min(seq) filter (where not {INTACT})
    from statewatch.entries where run = %(run)s
"""
# An approval's entries repeat what it was about, whichever run they belong to.
_APPROVALS = """
    select ref from statewatch.entries where run = %(run)s and kind = 'approval'
    union select unnest(%(met)s::text[])
"""
_TO_ERASE = f"""
    select seq, body from statewatch.entries
    where not {ERASED} and seq = any (array(
        select seq from statewatch.entries where run = %(run)s
        union select seq from statewatch.entries
        where ref = any (array({_APPROVALS})) and kind = 'approval'
        union select seq from statewatch.entries
        where run is null and kind = 'unreadable' and strpos(body, %(as_hex)s) > 0
    ))
    order by seq
"""
_PENDING = f"""
    select id from statewatch.approvals
    where id = any (array({_APPROVALS})) and state = 'pending' and expires_at > now()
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
    erased = {run_id: _erase_run(connection, run_id, by, reason) for run_id in run_ids}
    if any(erased.values()):  # the planner's statistics hold samples of the old texts
        connection.execute("analyze statewatch.entries, statewatch.approvals")
    return erased


def _erase_run(connection: SyncConnection, run_id: str, by: str, reason: str) -> int:
    run = reading.load_run(connection, run_id)
    record = asdict(Erasure(label(by), reason, now(), counts(run.changes if run else ())))
    as_json = ascii_json(jsontext.dumps(record)).decode()
    sought = _sought(run_id, run)
    for (approval_id,) in connection.execute(_PENDING, sought).fetchall():
        with suppress(Conflict):  # nobody could see any more what a yes would be for
            approvals.decide(connection, approval_id, approve=False, by=by, reason=None)
    total = 0
    try:
        with connection.transaction():
            # The first round locks the chain, so that the second finds all that came meanwhile.
            while rows := connection.execute(_TO_ERASE, sought).fetchall():
                seqs = [seq for seq, _ in rows]
                bodies = [remains_of(body, jsontext.verbatim(as_json)) for _, body in rows]
                query = "select statewatch.erase(%s, %s::bigint[], %s::text[], %s::json)"
                connection.execute(query, [label(run_id), seqs, bodies, as_json])
                connection.execute("select statewatch.seal(true, true)")
                total += len(rows)
    except errors.RaiseException as error:
        raise Conflict(f"Run {run_id!r} was not erased: {error.diag.message_primary}.") from None
    except UNREADABLE:
        raise Conflict(f"Run {run_id!r} was not erased: an entry of it cannot be read.") from None
    return total


def _sought(run_id: str, run: Run | None) -> dict[str, object]:
    return {
        "run": label(run_id),
        "met": [
            each.id for decision in (run.decisions if run else ()) for each in decision.approvals
        ],
        "as_hex": (b'"run":' + jsontext.dumps(label(run_id))).hex(),
    }
