"""A throwaway deployment: a private PostgreSQL and real statewatch processes in front of it."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psycopg
from psycopg.sql import SQL, Identifier

from statewatch.core.errors import Unavailable
from statewatch.database.cluster import STOP_SIGNALS, Cluster, uninterrupted
from statewatch.database.install import Installation, apply, install, plan_ledger, session
from statewatch.wal import install as wal

ANY_PORT = "127.0.0.1:0"
WAL_SETTINGS = {"wal_level": "logical", "max_replication_slots": "20", "max_wal_senders": "20"}
Entry = dict[str, Any]


@dataclass(frozen=True)
class DemoDatabase:
    name: str
    superuser_url: str
    owner_url: str
    agent_url: str  # as the sidecar's role
    ledger_url: str
    capture: str = "gate"


@dataclass(frozen=True)
class DemoSidecar:
    process: "DemoProcess"
    url: str
    gate_url: str | None  # it has none if it reads the WAL
    metrics_url: str

    def scrape(self) -> str:
        return httpx.get(self.metrics_url, trust_env=False, timeout=30).text


class DemoProcess:
    """A Python child that logs to a file, and is stopped by its parent rather than by Ctrl-C."""

    def __init__(
        self, log: Path, arguments: Sequence[str], env: Mapping[str, str], keep_open: Sequence[int]
    ) -> None:
        self._log = log
        # Settings meant for the user's real database or sidecar must not reach this one.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STATEWATCH_", "PG"))}
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env={**inherited, **env},
                pass_fds=keep_open,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    def wait_for(self, event: str, having: Callable[[Entry], bool] = lambda _: True) -> Entry:
        """The first line of its JSON log that tells of `event`."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            self.check()
            for line in self._log.read_text(errors="replace").split("\n")[:-1]:
                entry: Entry = json.loads(line) if line.startswith("{") else {}
                if entry.get("event") == event and having(entry):
                    return entry
            time.sleep(0.03)
        raise Unavailable(f"The {self._log.stem} process did not log `{event}` in two minutes.")

    def check(self) -> None:
        if self._child.poll() is not None:
            last_words = self._log.read_text(errors="replace")[-1000:].strip()
            raise Unavailable(f"The {self._log.stem} process stopped: {last_words}")

    def stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(5)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


class Stack:
    def __init__(self, cluster: Cluster, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.processes: list[DemoProcess] = []
        self._cluster, self._cleanup = cluster, cleanup
        self._password = secrets.token_hex(8)
        with psycopg.connect(cluster.url(), autocommit=True) as admin:
            admin.execute(
                SQL("create role owner login createrole password {}").format(self._password)
            )

    def create_database(self, name: str, schema_sql: str, capture: str = "gate") -> DemoDatabase:
        """Make the application's tables, then do what `statewatch init` does."""
        role, password = f"{name}_agent", self._password
        ledger_name = f"{name}_ledger" if capture == "wal" else name
        url = partial(self._cluster.url, password=password)
        with psycopg.connect(self._cluster.url(), autocommit=True) as admin:
            for each in {name, ledger_name}:
                admin.execute(SQL("create database {} owner owner").format(Identifier(each)))
        urls = url(name, "owner"), url(name, role), url(ledger_name, "statewatch_ledger")
        database = DemoDatabase(name, self._cluster.url(name), *urls, capture)
        with psycopg.connect(database.owner_url) as owner:
            owner.execute(schema_sql.encode())
        wanted = Installation(role, ("public",), role_password=password, ledger_password=password)
        if capture == "wal":
            wal.install(database.superuser_url, wanted)  # who may let the role replicate
            with session(url(ledger_name, "owner")) as connection:
                apply(connection, plan_ledger(connection, password))
        else:
            install(database.owner_url, wanted)
        return database

    def spawn(
        self,
        name: str,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        keep_open: Sequence[int] = (),
    ) -> DemoProcess:
        with uninterrupted():
            process = DemoProcess(self.folder / f"{name}.log", arguments, env or {}, keep_open)
            self._cleanup.callback(process.stop)
        self.processes.append(process)
        return process

    def serve(self, database: DemoDatabase, **config: Any) -> DemoSidecar:
        """Start `statewatch serve`. `config` holds keys of statewatch.yaml."""
        name = f"{database.name}-sidecar"
        config |= {"database": database.agent_url, "ledger": database.ledger_url}
        config |= {"http_listen": ANY_PORT, "metrics_listen": ANY_PORT}
        config |= {"capture": "wal"} if database.capture == "wal" else {"pg_listen": ANY_PORT}
        path = self.folder / f"{name}.yaml"
        path.write_text(json.dumps(config, default=str, ensure_ascii=False), encoding="utf-8")
        process = self.spawn(name, "-m", "statewatch", "serve", "--config", str(path))
        ready = process.wait_for("ready")
        gate = ready.get("pg_listen")
        return DemoSidecar(
            process=process,
            url=f"http://{ready['http_listen']}",
            gate_url=gate and f"postgresql://{database.name}_agent@{gate}/{database.name}",
            metrics_url=f"http://{ready['metrics_listen']}/metrics",
        )


@contextmanager
def private_stack(capture: str = "gate") -> Iterator[Stack]:
    """Leaving the block, also by Ctrl-C, stops every process and removes every file."""
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="statewatch-"))
        cluster = cleanup.enter_context(Cluster(WAL_SETTINGS if capture == "wal" else {}))
        yield Stack(cluster, Path(folder), cleanup)


def own_the_process() -> None:
    """For a command built on a stack: forget libpq's variables, and unwind on a stop signal."""
    for name in [name for name in os.environ if name.startswith("PG")]:
        del os.environ[name]

    def interrupt(*_: object) -> None:
        for number in STOP_SIGNALS:  # a second Ctrl-C must not cut the cleaning short
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
