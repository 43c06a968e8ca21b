"""Silent failures by time, kind and rule, counted once and then kept up to date."""

import threading
from collections import Counter
from datetime import datetime, timedelta

from statewatch.ledger.reading import SyncConnection

# A step's start, kinds, rules, and whether they are of rehearsals.
Key = tuple[datetime, tuple[str, ...], tuple[str, ...], bool]

_COUNTS = """
    select date_bin(%(step)s, at, %(since)s), kinds, broken, rehearse is true, count(*)
    from statewatch.entries
    where silent and at >= %(since)s and seq > %(after)s and seq <= %(tip)s group by 1, 2, 3, 4
"""
_CHAIN = """
    select seq, hash, pruned_seq, (select hash from statewatch.entries where seq = %s)
    from statewatch.chain
"""


class SilentCounts:
    """Each failure costs a page of the table, too much to read a month of them for every visit.

    Entries are only ever appended, so the counts hold until a prune or a restore.
    """

    def __init__(self, step: timedelta) -> None:
        self._step = step
        self._lock = threading.Lock()
        self._counts: Counter[Key] = Counter()
        self._seq, self._hash, self._pruned = 0, b"", 0  # the chain, when it was last counted

    def since(self, connection: SyncConnection, since: datetime) -> dict[Key, int]:
        """`since` is the start of a step, and moves only forward."""
        with self._lock:
            for tip, tip_hash, pruned, counted_hash in connection.execute(_CHAIN, [self._seq]):
                if (counted_hash, pruned) != (self._hash, self._pruned):
                    self._counts, self._seq = Counter(), 0
                span = {"step": self._step, "since": since, "after": self._seq, "tip": tip}
                for start, kinds, rules, rehearse, count in connection.execute(_COUNTS, span):
                    self._counts[start, tuple(kinds or ()), tuple(rules or ()), rehearse] += count
                self._seq, self._hash, self._pruned = tip, tip_hash, pruned
            self._counts = Counter({key: n for key, n in self._counts.items() if key[0] >= since})
            return dict(self._counts)
