"""A streaming standby of a private PostgreSQL, and a failover to it."""

import os
import shutil
import signal
import subprocess
import time

import psycopg

from statewatch.database.cluster import Cluster

_PATIENCE_SECONDS = 60


class Standby(Cluster):
    def __init__(self, primary: Cluster) -> None:
        super().__init__(primary.settings)
        self.password, self._primary = primary.password, primary

    def catch_up(self) -> None:
        """Wait until it has replayed all that the primary has written so far."""
        [(position,)] = _ask(self._primary, "select pg_current_wal_flush_lsn()")
        self._await(f"select pg_last_wal_replay_lsn() >= '{position}'")

    def fall_behind(self) -> None:
        """From now on it receives nothing."""
        _ask(self, "alter system set primary_conninfo = ''")
        _ask(self, "select pg_reload_conf()")
        self._await("select not exists (select from pg_stat_wal_receiver)")

    def take_the_primarys_place(self) -> None:
        """The primary must be down. Its address then leads to this one, still as a standby."""
        self.stop(signal.SIGINT)
        shutil.rmtree(self._primary.folder / "data")
        (self.folder / "data").rename(self._primary.folder / "data")
        (self._primary.folder / "data" / "postgresql.auto.conf").write_text("")
        self._primary.start()

    def _create(self) -> None:
        if self._account:
            os.chown(self.folder, self._account.pw_uid, self._account.pw_gid)
        command = [str(self.programs / "pg_basebackup"), "-D", "data", "-d", self._primary.url()]
        command += ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        subprocess.run(command, capture_output=True, check=True, **self._as_account())

    def _await(self, query: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _ask(self, query) != [(True,)]:
            if time.monotonic() > deadline:
                raise TimeoutError(query)
            time.sleep(0.02)


def promote(cluster: Cluster) -> None:
    _ask(cluster, "select pg_promote()")


def _ask(cluster: Cluster, query: str) -> list[tuple[object, ...]]:
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else []
