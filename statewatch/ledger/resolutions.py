"""Closing a run's alarm, with who and why. A run may have several resolutions; the last counts."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, Conflict, NotFound
from statewatch.core.model import ResolvedAs, Run, RunResolution
from statewatch.ledger import damage
from statewatch.ledger.decoding import decode_resolution
from statewatch.ledger.format import INTACT, ascii_json, label
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.reading import UNREADABLE, SyncConnection

LONGEST_REASON = 2000  # characters
_RECORD = "select statewatch.record_resolution(%s, %s, %s::text[], %s::text[], %s)"
_OF_RUN = f"""
    select body from statewatch.entries where kind = 'resolution' and run = %s and {INTACT}
    order by seq
"""


def resolve(
    connection: SyncConnection,
    run_id: str,
    outcome: ResolvedAs,
    *,
    by: str,
    reason: str,
    mistaken: Collection[str] = (),
    seen: int | None = None,
) -> RunResolution:
    """`mistaken` names the false alarms of a run that was wrong all the same.

    `seen` is how many resolutions the person was shown, so that none is replaced unseen.
    """
    by, reason = by.strip(), reason.strip()
    if not by:
        raise BadInput("Say who is resolving it: the name is empty.")
    if not reason:
        raise BadInput("Give a reason: it is recorded with your name.")
    if len(reason) > LONGEST_REASON:
        raise BadInput(f"The reason may have {LONGEST_REASON:,} characters, not {len(reason):,}.")
    run = _resolvable(connection, run_id)
    false_alarms = _false_alarms(run, outcome, mistaken)
    storable = reason.encode(errors="backslashreplace").decode()
    made = RunResolution(outcome, label(by), storable, run.raised_by, false_alarms)
    if earlier := run.resolution:
        if replace(made, at=earlier.at) == earlier:  # a double click, or a script's retry
            return earlier
        if seen not in (None, len(run.resolutions)) and not run.is_reopened:
            raise Conflict(
                f"{earlier.by} has resolved this run as {earlier.outcome} meanwhile, so nothing "
                "was done. Send the form again to correct that."
            )
    data = ascii_json(jsontext.dumps({"resolution": asdict(made)})).decode()
    names = ([*map(label, made.raised_by)], [*map(label, made.mistaken)])
    [(recorded,)] = connection.execute(_RECORD, [label(run_id), outcome, *names, data])
    if not recorded:
        raise NotFound(f"Run {run_id!r} has just been pruned.")
    return made


async def of_run(link: LedgerLink, run_id: str) -> list[RunResolution]:
    """Less those whose entries are damaged. Raises Unavailable."""
    found = []
    for (body,) in await link.rows(_OF_RUN, [label(run_id)]):
        with suppress(*UNREADABLE):
            found.append(decode_resolution(jsontext.loads(body)["data"]["resolution"]))
    return found


def _resolvable(connection: SyncConnection, run_id: str) -> Run:
    found = damage.salvage_run(connection, run_id)
    if found is None:
        raise NotFound(f"The ledger has no run {run_id!r}. `statewatch runs list` shows the ids.")
    if found.run.ending is None:
        raise Conflict(f"Run {run_id!r} is still open. Resolve it once it has ended.")
    if not found.run.is_resolvable:
        raise Conflict(
            f"Run {run_id!r} has nothing to resolve: no rule objected to it, and it is not suspect."
        )
    return found.run


def _false_alarms(run: Run, outcome: ResolvedAs, named: Collection[str]) -> list[str]:
    raised_by = run.raised_by
    for name in named:
        if name not in raised_by:
            known = ", ".join(map(repr, raised_by)) or "nothing"
            raise BadInput(f"{name!r} raised no alarm about this run; {known} did.")
    if outcome != "false-alarm":
        return [name for name in raised_by if name in named]
    if named and set(named) != set(raised_by):
        raise BadInput(
            "A false alarm says that the run was right, so that every alarm was mistaken. If only "
            "some were, resolve it as fixed or accepted, and name those."
        )
    return raised_by
