"""The states in which a sidecar cannot do its job, for /readyz and the metrics."""

import time
from collections.abc import Mapping

from statewatch.database.application import ApplicationDatabase
from statewatch.gate.services import Services
from statewatch.ledger.store import LedgerStore
from statewatch.telemetry.health import Reason
from statewatch.wal.feed import WalFeed


class Health:
    def __init__(
        self,
        database: ApplicationDatabase,
        store: LedgerStore,
        gate: Services | None,
        feed: WalFeed | None,
    ) -> None:
        self.phase: str | None = "starting"  # None while it serves
        self._database, self._store, self._gate, self._feed = database, store, gate, feed

    @property
    def unsealed_seconds(self) -> float:
        return self._store.unsealed_seconds

    @property
    def leases_lost(self) -> int:
        return self._store.leases_lost

    @property
    def failed_commits(self) -> int:
        return self._gate.failures.total if self._gate else 0

    def troubles(self) -> Mapping[Reason, str]:
        """Each that holds now, in words. They go to a port without a password, so quote nothing."""
        found: dict[Reason, str] = {}
        if self.phase:
            found["lifecycle"] = self.phase
        if self._gate:
            found |= self._of_gate(self._gate)
        if self._feed and self._feed.trouble:
            found["wal"] = self._feed.trouble
        if self._feed and not self._database.reachable:
            found["database"] = "the database cannot be reached, or is a standby"
        store = self._store
        if not store.healthy:
            found["ledger"] = "the ledger cannot be reached, or takes no entries"
        if not store.holds_lease:
            found["lease"] = "the lease on the ledger has run out"
        if store.is_behind:
            found["unsealed"] = "entries are not being sealed"
        return found

    def complaint(self) -> str | None:
        return "; ".join(self.troubles().values()) or None

    def _of_gate(self, gate: Services) -> dict[Reason, str]:
        found: dict[Reason, str] = {}
        if not (self._database.reachable and gate.watchman.is_heard):
            found["database"] = "the database cannot be reached, or is a standby"
        elif self._database.is_read_only:
            found["read_only"] = "the database is read-only"
        elif gate.watchman.is_absent:
            found["watchman"] = "the watchman cannot be started in the database"
        if time.monotonic() < gate.failures.lasting_until:
            found["commits"] = "commits are failing"
        return found
