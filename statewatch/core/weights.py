"""What a run's values take in memory, and keeping one copy of those that did not change."""

from collections.abc import Iterable
from sys import getsizeof
from typing import Any

from statewatch.core.records import Change

LONG = 4096  # characters; from here on it pays to look whether a run has a value already
_CHANGE_BYTES = 256  # a change itself, and its place among the net changes


def long_unchanged(change: Change) -> dict[int, str]:
    """By position, the long values that an update left alone."""
    if change.before is None or change.after is None:
        return {}
    return {
        at: text
        for at, text in enumerate(change.before)
        if text and len(text) >= LONG and text == change.after[at]
    }


def weight_of(value: Any) -> int:
    """Of a parsed JSON value, in bytes."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        total += getsizeof(item)
        if isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
    return total


class SharedValues:
    """The long values that a run's updates left alone, each of which it keeps once."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        # A commit's changes are weighed when they are proposed, and again when they are kept.
        self._latest: tuple[Iterable[Change], int, dict[str, str]] | None = None

    def share(self, changes: Iterable[Change]) -> tuple[int, dict[str, str]]:
        """Put one copy in the place of equal values.

        Gives the bytes that the changes would add to the run, and the long values that are new to
        it, for `keep`.
        """
        if (latest := self._latest) and latest[0] is changes:
            return latest[1:]
        total = 0
        fresh: dict[str, str] = {}
        for change in changes:
            before, after, row = change.before, change.after, change.row
            total += _CHANGE_BYTES + getsizeof(row) + sum(map(getsizeof, row))
            if before is None or after is None:
                continue
            total += getsizeof(before)
            olds, news = list(before), list(after)
            for at, old in enumerate(before):
                if old != after[at]:
                    total += getsizeof(old)
                elif old is None or len(old) < LONG:
                    news[at] = old
                elif known := self._known.get(old) or fresh.get(old):
                    olds[at] = news[at] = known
                    total -= getsizeof(after[at])
                else:
                    news[at] = fresh[old] = old
            change.before, change.after = tuple(olds), tuple(news)
        self._latest = changes, total, fresh
        return total, fresh

    def keep(self, fresh: dict[str, str]) -> None:
        self._known |= fresh
        self._latest = None
