"""Counting the commits that fail through no fault of their client or their changes."""

import time

from statewatch.core import sqlstates

_IN_A_ROW = 3
# A sidecar that is not ready may be sent no more commits, by which to show that it has recovered.
_REMEMBERED_SECONDS = 15
# Not conflicts, cancels and the like, which a client can bring about whenever it likes.
_CAUSES = (
    sqlstates.RESOURCE_CLASS,
    sqlstates.SYSTEM_CLASS,
    sqlstates.INTERNAL_CLASS,
    sqlstates.CANNOT_CONNECT_NOW,
    sqlstates.INSUFFICIENT_PRIVILEGE,
)


class CommitFailures:
    def __init__(self) -> None:
        self.total = 0
        self.lasting_until = 0.0  # by `time.monotonic`: until then, commits count as failing
        self._in_a_row = 0

    def failed(self, sqlstate: str) -> None:
        if sqlstate.startswith(_CAUSES):
            self.total += 1
            self._in_a_row += 1
            if self._in_a_row >= _IN_A_ROW:
                self.lasting_until = time.monotonic() + _REMEMBERED_SECONDS

    def lost(self) -> None:
        """Its connection broke, which /readyz learns of in other ways."""
        self.total += 1

    def succeeded(self) -> None:
        self._in_a_row, self.lasting_until = 0, 0.0
