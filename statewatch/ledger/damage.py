"""Reading what is left where entries were dropped or damaged, and saying what is not."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from statewatch.core import jsontext
from statewatch.core.model import Run
from statewatch.ledger import decoding
from statewatch.ledger.format import INTACT, label
from statewatch.ledger.reading import UNREADABLE, SyncConnection, bare_opening

_MOST_LOSSES = 20  # that are named for one run
_LOSSES = """
    select seq, kind, at, agent, case when kind = 'gap' then body end from statewatch.entries
    where run is null and kind in ('gap', 'unreadable')
"""
_RUN_ENTRIES = f"""
    select seq, {INTACT}, body, agent, workflow, at, ending, verdict from statewatch.entries
    where run = %s and kind <> 'approval' order by seq
"""


class Loss(NamedTuple):
    """An entry that stands for others, which never reached the chain."""

    seq: int
    since: datetime | None  # when a sidecar began to drop entries, if that is known
    message: str


class SalvagedRun(NamedTuple):
    run: Run
    doubts: list[str]  # each reason why it may not be whole


class _StoredEntry(NamedTuple):
    seq: int
    intact: bool
    body: str
    agent: str
    workflow: str
    at: datetime
    ending: Any
    verdict: Any


def list_losses(connection: SyncConnection, limit: int, skip: int = 0) -> list[Loss]:
    """Newest first."""
    query = f"{_LOSSES} order by at desc, seq desc limit %s offset %s"
    return [_loss(*row) for row in connection.execute(query, [limit, skip])]


def salvage_run(connection: SyncConnection, run_id: str) -> SalvagedRun | None:
    """A run without its damaged entries, for a person to read. Judge only `load_run`'s."""
    entries = [_StoredEntry(*row) for row in connection.execute(_RUN_ENTRIES, [label(run_id)])]
    if not entries:
        return None
    first = entries[0]
    stand_in = bare_opening(run_id, first.agent, first.workflow, first.at)
    sound = [entry for entry in entries if entry.intact]
    run = _assembled([entry.body for entry in sound])
    if run is None or len(sound) < len(entries):
        sound = [entry for entry in sound if _assembled([entry.body, stand_in])]
        run = _assembled([*(entry.body for entry in sound), stand_in]) or _assembled([stand_in])
    assert run, "the stand-in alone is a run"

    used = {entry.seq for entry in sound}
    damaged = [entry for entry in entries if entry.seq not in used]
    for entry in damaged:
        if entry.ending and not run.ending:
            run.ending, run.verdict, run.ended_at = entry.ending, entry.verdict, entry.at
    doubts = [
        f"Entry {entry.seq} of this run is damaged, and is left out. Run `statewatch audit verify`."
        for entry in damaged
    ]
    return SalvagedRun(run, [*doubts, *_losses_during(connection, run)])


def _assembled(bodies: list[str]) -> Run | None:
    with suppress(*UNREADABLE):
        return decoding.assemble(bodies)
    return None


def _losses_during(connection: SyncConnection, run: Run) -> Iterator[str]:
    """A gap does not name its runs, so it casts doubt on all that its agent had open."""
    named = (b'"run":' + jsontext.dumps(label(run.id))).hex()
    query = f"""
        {_LOSSES} and at >= %s
            and case when kind = 'gap' then agent = %s else strpos(body, %s) > 0 end
        order by at limit {_MOST_LOSSES}
    """
    for row in connection.execute(query, [run.started_at, label(run.agent), named]).fetchall():
        loss = _loss(*row)
        if not (loss.since and run.ended_at and loss.since > run.ended_at):
            yield f"This run may be incomplete. {loss.message}"


def _loss(seq: int, kind: str, at: datetime, agent: str | None, body: str | None) -> Loss:
    until = f"{at:%Y-%m-%d %H:%M:%S} UTC"
    if kind == "unreadable":
        return Loss(seq, None, f"Entry {seq}, of {until}, holds something unreadable.")
    try:
        data = jsontext.loads(body or "")["data"]
        since, count = datetime.fromisoformat(data["since"]).astimezone(at.tzinfo), data["entries"]
        dropped = f"{count:,} {'entry' if count == 1 else 'entries'}"
    except UNREADABLE:
        return Loss(seq, None, f"Entry {seq}, of {until}, records a gap, and is itself damaged.")
    return Loss(
        seq,
        since,
        f"Entry {seq} records a gap: a sidecar of agent {agent} dropped {dropped} between "
        f"{since:%Y-%m-%d %H:%M:%S} and {until}.",
    )
