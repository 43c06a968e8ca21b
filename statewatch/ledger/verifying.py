"""Checking the ledger's tables against the chain. Hashes are computed here, not by the server."""

from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from typing import Any

import orjson
import psycopg

from statewatch.ledger.checkpoints import Checkpoint
from statewatch.ledger.format import COLUMNS, DATA, GENESIS
from statewatch.ledger.reading import SyncConnection, snapshot, stream
from statewatch.ledger.walk import Broken, Report, Trust, Walk

OnProgress = Callable[[int, int], None]  # done, total
PROGRESS_STEP = 1000

# An older ledger has no lineage. A false one is harmless: it would not lead to a checkpoint's.
_ENDS = """
    select seq, hash, pruned_seq, pruned_hash,
        coalesce(to_jsonb(chain) ->> 'pruned_lineage', '')::bytea
    from statewatch.chain
"""
_ENTRIES = f"""
    select seq, hash, convert_to(body, 'UTF8'), {", ".join(COLUMNS)} from statewatch.entries
    where seq > %s or %s order by seq
"""
_TYPED: dict[str, Callable[[str], Any]] = {
    "at": datetime.fromisoformat,
    "started_at": datetime.fromisoformat,
    "cost_usd": Decimal,
}
_ALTERED_APPROVAL = f"""
    select coalesce(approvals.id, latest.ref), latest.seq
    from statewatch.approvals
    full join (
        select ref, max(seq) as seq from statewatch.entries
        where ref is not null and kind = 'approval' group by ref
    ) as latest on latest.ref = approvals.id
    left join statewatch.entries using (seq)
    where starts_with(
        substr(body, strpos(body, '{DATA.decode()}')),
        '{DATA.decode()}{{"approval":' || to_json(approvals)::text
    ) is not true
    order by latest.seq limit 1
"""
_ALTERED_OPEN_RUN = """
    select run, seq from statewatch.entries as opening
    where kind = 'open' and not exists (select from statewatch.open_runs where id = opening.run)
        and not exists (
            select from statewatch.entries where run = opening.run and ending is not null
        )
    union all
    select id, null from statewatch.open_runs
    where statewatch.has_ended(id) or (
        not exists (select from statewatch.entries where run = id)
        and not exists (select from statewatch.inbox)
    )
    limit 1
"""


def verify_ledger(
    connection: SyncConnection,
    trust: Trust | None = None,
    *,
    last: int | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Check everything, or only the `last` entries. It writes nothing."""
    walk = Walk(trust or Trust())
    try:
        with snapshot(connection):
            _verify(connection, walk, last, progress)
    except Broken as broken:
        return walk.failed(broken)
    return walk.report


def _verify(
    connection: SyncConnection, walk: Walk, last: int | None, progress: OnProgress | None
) -> None:
    ends = connection.execute(_ENDS).fetchall()
    if len(ends) != 1 or None in ends[0]:
        raise Broken(None, "The table statewatch.chain was altered: it must have one full row.")
    [(tip, tip_hash, start, start_hash, lineage)] = ends
    whole = last is None or tip - last <= start
    if last is not None and not whole:
        start = tip - last
        row = connection.execute("select hash from statewatch.entries where seq = %s", [start])
        [start_hash] = row.fetchone() or [b""]
    walk.resume(start, start_hash, (lineage or start_hash) if whole else b"")

    try:
        with closing(stream(connection, _ENTRIES, [start, whole])) as rows:
            for seq, digest, body, *columns in rows:
                head = walk.step(seq or 0, digest, body or b"")
                _check_columns(seq, head, columns)
                if seq > tip:
                    raise Broken(seq, f"Entry {seq} lies past the chain's end: it was inserted.")
                if progress and seq % PROGRESS_STEP == 0:
                    progress(seq - start, tip - start)
    except psycopg.DataError:  # such as a time that Python cannot hold
        raise Broken(walk.seq + 1, f"Entry {walk.seq + 1} was edited.") from None

    if walk.seq < tip:
        raise Broken(walk.seq + 1, f"The tail is cut off: entry {walk.seq + 1} was removed.")
    if (walk.seq, walk.hash) != (tip, tip_hash):
        raise Broken(walk.seq, f"Entry {walk.seq} is not the one with which the chain ends.")
    if whole:
        _read_waiting_prunes(connection, walk)
        check_start(walk, start, start_hash)
        _check_state(connection)
    walk.finish(whole=whole)
    if whole and lineage and walk.report.entries:
        walk.report.full_checkpoint = Checkpoint(walk.seq, walk.hash, lineage=walk.lineage).in_full
    [(walk.report.unsealed,)] = connection.execute("select count(*) from statewatch.inbox")


def prune_waits(connection: SyncConnection) -> bool:
    """Whether the ledger was too full for the record of a prune. An older ledger cannot say."""
    query = "select from statewatch.chain where to_jsonb(chain) -> 'prune_waits' = 'true'"
    return bool(connection.execute(query).rowcount)


def _read_waiting_prunes(connection: SyncConnection, walk: Walk) -> None:
    if not prune_waits(connection):
        return
    try:
        for (body,) in connection.execute("select unnest(statewatch.waiting_entries())"):
            if (entry := orjson.loads(body))["kind"] == "prune":
                walk.pruned = (entry["data"]["seq"], bytes.fromhex(entry["data"]["hash"]))
    except (ValueError, KeyError, TypeError, psycopg.DataError):
        raise Broken(None, "The table statewatch.reserve was altered.") from None
    walk.report.notes.append("The record of the last prune is not sealed yet, for lack of room.")


def check_start(walk: Walk, seq: int, digest: bytes) -> None:
    """A chain begins with nothing, or where the latest prune says that it cut."""
    if (seq, digest) != (walk.pruned or (0, GENESIS)):
        first = walk.pruned[0] + 1 if walk.pruned else 1
        raise Broken(first, f"The chain does not begin with entry {first}: its start was altered.")
    if seq:
        walk.report.notes.append(f"Entries 1 to {seq} were pruned, as the chain records.")


def _check_columns(seq: int, head: dict[str, Any], columns: Sequence[Any]) -> None:
    for name, convert in _TYPED.items():
        if name in head:
            try:
                head[name] = convert(head[name])
            except (ValueError, TypeError, ArithmeticError):
                break  # it differs from its column as it stands
    if (expected := list(map(head.get, COLUMNS))) != columns:
        name = next(n for n, a, b in zip(COLUMNS, expected, columns, strict=True) if a != b)
        raise Broken(seq, f"Entry {seq} was edited: its column `{name}` differs from its text.")


def _check_state(connection: SyncConnection) -> None:
    """The tables that say what holds now must agree with the entries that led there."""
    for table, query in (("approvals", _ALTERED_APPROVAL), ("open_runs", _ALTERED_OPEN_RUN)):
        for key, seq in connection.execute(query):
            what = f"differs from entry {seq}" if seq else "has no support in the chain"
            raise Broken(seq, f"The table statewatch.{table} was altered: {key!r} {what}.")
