"""What the drill breaks: PostgreSQL, and two pods that each have a sidecar and a tool server."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg import sql

from benchmarks.drill import bank, space
from benchmarks.drill.proxy import LEDGER_WRITE, Proxy
from statewatch.database.cluster import Cluster
from statewatch.demo.stack import DemoDatabase, Stack

LEASE_SECONDS = 2
_LIMITS = {
    "lease_seconds": LEASE_SECONDS,
    "idle_seconds": 5,
    "held_wait_seconds": 1,
    "grace_seconds": 2,
    "late_seconds": 0.5,
    "drain_seconds": 1,
}
_RESTART_SECONDS = 0.2
_PROJECT = Path(__file__).resolve().parents[2]


class Supervised:
    """A Python process that is started again whenever it ends, as by a kubelet."""

    def __init__(self, log: Path, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.log = log
        self.deaths: list[str] = []  # the last words of each process that ended unasked
        self._arguments = arguments
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(("STATEWATCH_", "PG"))}
        self._env |= env
        self._stopping = threading.Event()
        self._killed: subprocess.Popen[bytes] | None = None
        self._start()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def kill(self) -> None:
        self._killed = self._process
        self._killed.kill()

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        self._stopping.set()
        while self._watcher.is_alive():
            self.kill()
            self._watcher.join(0.1)

    def _start(self) -> None:
        with self.log.open("ab") as output:
            self._log_from = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=_PROJECT,
                env=self._env,
                start_new_session=True,
            )

    def _watch(self) -> None:
        while True:
            self._process.wait()
            if self._process is not self._killed:
                self.deaths.append(self.log.read_bytes()[self._log_from :].decode(errors="replace"))
            if self._stopping.wait(_RESTART_SECONDS):
                return
            self._start()


@dataclass(frozen=True)
class Pod:
    attribution: str  # also its name
    url: str
    gate_url: str
    metrics_url: str
    ledger_login: str
    database_proxy: Proxy
    ledger_proxy: Proxy
    sidecar: Supervised
    tool_server: Supervised


@dataclass(frozen=True)
class Deployment:
    cluster: Cluster
    database: DemoDatabase
    pods: Sequence[Pod]

    def connect(self) -> psycopg.Connection:
        """As the superuser, past every sidecar."""
        return psycopg.connect(self.database.superuser_url, autocommit=True)


@contextmanager
def deploy(logs: Path | None) -> Iterator[Deployment]:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="statewatch-")))
        cluster = Cluster({"fsync": "on"})
        _reserve(cleanup, cluster.port)
        cleanup.enter_context(cluster)
        database = Stack(cluster, folder, cleanup).create_database("bank", bank.SCHEMA)
        with psycopg.connect(database.superuser_url, autocommit=True) as admin:
            space.install(admin)
        (folder / "policies").mkdir()
        for policy in bank.POLICIES:
            (folder / "policies" / f"{policy['name']}.yaml").write_text(json.dumps(policy))
        pods = [
            _start_pod(attribution, cluster, database, folder, logs or folder, cleanup)
            for attribution in ("serial", "tagged")
        ]
        yield Deployment(cluster, database, pods)


def _start_pod(
    name: str,
    cluster: Cluster,
    database: DemoDatabase,
    folder: Path,
    logs: Path,
    cleanup: ExitStack,
) -> Pod:
    # With a login each, one sidecar can lose the ledger while the other takes its runs.
    login, password = f"ledger_{name}", secrets.token_hex(8)
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        create = sql.SQL("create role {} login password {} in role statewatch_ledger")
        admin.execute(create.format(sql.Identifier(login), password))
    database_proxy = cleanup.enter_context(Proxy(cluster.port))
    ledger_proxy = cleanup.enter_context(Proxy(cluster.port, LEDGER_WRITE))
    gate, http, metrics, tools = (_reserve(cleanup) for _ in range(4))
    config = {
        "database": database_proxy.instead_of(database.agent_url),
        "ledger": ledger_proxy.instead_of(cluster.url(database.name, login, password)),
        "policies": [str(folder / "policies")],
        "attribution": name,
        "mcp": {"bank": {"url": f"http://127.0.0.1:{tools}/mcp", "errors": {"other": "^Error"}}},
        "pg_listen": f"127.0.0.1:{gate}",
        "http_listen": f"127.0.0.1:{http}",
        "metrics_listen": f"127.0.0.1:{metrics}",
        "limits": _LIMITS,
    }
    config_file = folder / f"{name}.yaml"
    config_file.write_text(json.dumps(config))
    gate_url = f"postgresql://agent@127.0.0.1:{gate}/{database.name}"

    def supervise(what: str, *arguments: str, **env: str) -> Supervised:
        process = Supervised(logs / f"{name}-{what}.log", ["-m", *arguments], env)
        cleanup.callback(process.stop)
        return process

    return Pod(
        name,
        f"http://127.0.0.1:{http}",
        gate_url,
        f"http://127.0.0.1:{metrics}",
        login,
        database_proxy,
        ledger_proxy,
        supervise("sidecar", "statewatch", "serve", "--config", str(config_file)),
        supervise("tools", "benchmarks.drill.tool_server", str(tools), DATABASE_URL=gate_url),
    )


def _reserve(cleanup: ExitStack, port: int = 0) -> int:
    """Bind a port without listening, so that nothing else is given it while its server is down."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", port))
    return int(holder.getsockname()[1])
