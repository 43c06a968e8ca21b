"""Giving a change that scopes have picked to its run, if no other run could claim it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from statewatch.core.errors import Unavailable
from statewatch.core.records import Change
from statewatch.ledger.inferences import ANY_CHANGE, Inference
from statewatch.wal.rivals import Rivals
from statewatch.wal.transactions import Transaction
from statewatch.wal.watches import Watch


class Pick(NamedTuple):
    watch: Watch
    transaction: Transaction
    inference: Inference
    change: Change | None  # None for some part of a transaction that is too large to be kept


def numbered(
    transaction: Transaction, changes: Sequence[Change]
) -> Iterator[tuple[Inference, Change]]:
    """`changes` has all of the transaction's in each of its tables."""
    counts: Counter[str] = Counter()
    for change in changes:
        counts[change.table.name] += 1
        yield Inference(transaction.position, change.table.name, counts[change.table.name]), change


async def award(
    picks: Sequence[Pick], rivals: Rivals, passed: int
) -> dict[tuple[Watch, Transaction], list[Change]]:
    """A run that does not get all that it picked gets a gap."""
    claims = Counter(pick.inference for pick in picks)
    try:
        contested = await rivals.contest(claims, passed) if picks else set()
    except Unavailable as why:
        for watch in {pick.watch for pick in picks}:
            watch.gap(f"another sidecar's run may have a change in its scope too: {why}")
        return {}
    awarded = defaultdict(list)
    for watch, transaction, inference, change in picks:
        if change is None:
            continue
        is_shared = claims[inference] > 1 or inference._replace(number=ANY_CHANGE) in claims
        if is_shared or inference in contested:
            watch.gap(
                f"a change to {inference.table} is in the scope of another open run too, so it is "
                "blamed on neither"
            )
        else:
            awarded[watch, transaction].append(change)
    return awarded
