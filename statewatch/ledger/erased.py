"""Checking erased entries, which match no hash of their own, against their erasures."""

from typing import Any

from statewatch.ledger.format import ERASED_FORMAT, ROWS, head_of, link


class ErasedEntries:
    """An erasure follows the entries that it accounts for, so they wait for it."""

    def __init__(self) -> None:
        # By the erasure's place: what it must say of each entry.
        self._waiting: dict[int, dict[int, str]] = {}
        self._erased: list[tuple[int, int]] = []  # each entry's place, and its erasure's

    def __len__(self) -> int:
        return len(self._erased)

    def expect(self, previous: bytes, seq: int, digest: bytes, body: bytes) -> bool:
        """Whether this claims to be an erased entry, and could be one."""
        try:
            head = head_of(body)
        except ValueError:
            return False
        erasure = head.get("erased")
        if head.get("format") != ERASED_FORMAT or not isinstance(erasure, int) or ROWS in body:
            return False
        if "run" not in head and head.get("kind") != "unreadable":
            return False
        self._waiting.setdefault(erasure, {})[seq] = link(previous, seq, digest + body).hex()
        self._erased.append((seq, erasure))
        return True

    def contradicted_by(self, erasure: int, data: dict[str, Any]) -> int | None:
        """The first entry that is not as this erasure left it."""
        recorded, found = dict(data["entries"]), self._waiting.pop(erasure, {})
        return next((seq for seq, digest in found.items() if recorded.get(seq) != digest), None)

    def unrecorded(self) -> int | None:
        return min((min(entries) for entries in self._waiting.values()), default=None)

    def any_up_to(self, seq: int) -> bool:
        return bool(self._erased) and self._erased[0][0] <= seq

    def last_break(self, checkpoint: int) -> int | None:
        """How far back a checkpoint vouches for the chain, if not to its start.

        An erased entry ties its hash to the one before only through its erasure.
        """
        breaks = (seq for seq, erasure in self._erased if seq <= checkpoint < erasure)
        return max(breaks, default=None)
