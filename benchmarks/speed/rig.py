"""The deployments that are compared, all on one PostgreSQL with fsync on."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from statewatch.core.errors import Unavailable
from statewatch.database.cluster import Cluster, free_port
from statewatch.database.install import Installation, install
from statewatch.demo.stack import DemoDatabase, DemoSidecar, Stack
from statewatch.wal import install as wal

SCALE = 10
POLICY = """
version: 1
name: bench
mode: enforce
allow:
  - {table: pgbench_accounts, op: update, columns: [abalance]}
  - {table: pgbench_tellers, op: update, columns: [tbalance]}
  - {table: pgbench_branches, op: update, columns: [bbalance]}
  - {table: pgbench_history, op: insert}
require:
  - name: small-steps
    table: pgbench_accounts
    op: update
    check: abs(new.abalance - old.abalance) <= 5000
  - name: known-branch
    table: pgbench_accounts
    op: update
    check: exists (select 1 from pgbench_branches b where b.bid = new.bid)
"""
_OTHER_RULE = "  - {{name: other-{0}, table: other_{0}, check: new.n >= 0}}\n"
_ACCOUNT_RULE = "  - {{table: pgbench_accounts, check: new.abalance - old.abalance < 5000 + {0}}}\n"
# With a deferred foreign key, as Django makes them.
_OTHER_TABLE = (
    "create table other_{0} (id int primary key, n int, note text, "
    "parent int references other_{0} initially deferred)"
)
_AUDIT = """
create table audit (
    id bigserial primary key, at timestamptz default now(), who text default session_user,
    tablename text, op text, before jsonb, after jsonb
);
create function audit() returns trigger language plpgsql as $$ begin
    insert into audit (tablename, op, before, after)
    values (tg_table_name, tg_op, to_jsonb(old), to_jsonb(new));
    return null;
end $$;
""" + "".join(
    f"create trigger audit after insert or update or delete on pgbench_{table} "
    "for each row execute function audit();"
    for table in ("accounts", "tellers", "branches", "history")
)
_SETTINGS = {"fsync": "on", "shared_buffers": "1GB", "max_wal_size": "8GB"}


class Rig:
    """Each part is set up when a measurement first asks for it."""

    def __init__(self, cluster: Cluster, stack: Stack, cleanup: ExitStack) -> None:
        self.cluster, self.stack, self._cleanup = cluster, stack, cleanup
        self.tool_port = free_port()

    @cached_property
    def plain(self) -> DemoDatabase:
        return self._database("plain", gated=False)

    @cached_property
    def audited(self) -> DemoDatabase:
        return self._database("audited", [_AUDIT], gated=False)

    @cached_property
    def gated(self) -> DemoDatabase:
        return self._database("gated")

    @cached_property
    def watched(self) -> DemoDatabase:
        """Through its WAL, for which the rig needs `WAL_SETTINGS`."""
        database = self.stack.create_database("watched", "select", "wal")
        self._pgbench("-i", "-q", f"-s{SCALE}", database.owner_url)
        wal.install(database.superuser_url, Installation("watched_agent"))
        with psycopg.connect(database.superuser_url, autocommit=True) as admin:
            admin.execute("checkpoint")
        return database

    @cached_property
    def sidecar(self) -> DemoSidecar:
        return self.serve(self.gated)

    @cached_property
    def many_rules(self) -> DemoSidecar:
        rules = "".join(_OTHER_RULE.format(n) for n in range(1, 101))
        return self.serve(self._database("rules", _other_tables(100)), POLICY + rules)

    @cached_property
    def many_tables(self) -> DemoSidecar:
        return self.serve(self._database("tables", _other_tables(2000)))

    def with_rules_on_accounts(self, count: int) -> DemoSidecar:
        """Each rule has SQL of its own, on the table that a one-row write changes."""
        rules = "".join(_ACCOUNT_RULE.format(n) for n in range(count))
        return self.serve(self.gated, f"name: bench\nmode: enforce\nrequire:\n{rules}")

    def serve(self, database: DemoDatabase, policy: str = POLICY) -> DemoSidecar:
        path = self.stack.folder / f"{database.name}-policy-{len(policy)}.yaml"
        path.write_text(policy)
        servers = {"idle": {"url": f"http://127.0.0.1:{self.tool_port}/mcp"}}
        return self.stack.serve(database, policies=[path], mcp=servers)

    def behind_pgbouncer(self, database: DemoDatabase) -> str:
        return make_conninfo(database.owner_url, port=self._pgbouncer_port)

    def pgbench(self, url: str, script: str, clients: int, seconds: int) -> float:
        """Transactions a second."""
        options = ["-n", "-M", "prepared", "-b", script, f"-c{clients}", f"-T{seconds}"]
        done = self._pgbench(*options, url)
        return float(re.findall(r"tps = ([\d.]+)", done)[0])

    def _pgbench(self, *arguments: str) -> str:
        command = [str(self.cluster.programs / "pgbench"), *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"pgbench failed: {done.stderr.strip()}")
        return done.stdout

    def _database(
        self, name: str, more_sql: Sequence[str] = (), *, gated: bool = True
    ) -> DemoDatabase:
        database = self.stack.create_database(name, "select")
        self._pgbench("-i", "-q", f"-s{SCALE}", database.owner_url)
        with psycopg.connect(database.superuser_url, autocommit=True) as admin:
            admin.execute("set synchronous_commit = off")
            for statement in more_sql:
                admin.execute(f"set role owner; {statement}; reset role".encode())
            if gated:
                install(database.owner_url, Installation(f"{name}_agent"))
            admin.execute("analyze")
            admin.execute("checkpoint")
        return database

    @cached_property
    def _pgbouncer_port(self) -> int:
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            raise Unavailable("The benchmark needs PgBouncer: apt-get install pgbouncer")
        port, password = free_port(), conninfo_to_dict(self.plain.owner_url)["password"]
        users = self.cluster.write_file("pgbouncer.users", f'"owner" "{password}"\n'.encode())
        # Session pooling, since Debian's version cannot carry prepared statements otherwise.
        config = (
            f"[databases]\n* = host=127.0.0.1 port={self.cluster.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = session\n"
        )
        account: dict[str, Any] = {"user": "nobody"} if os.geteuid() == 0 else {}
        path = self.cluster.write_file("pgbouncer.ini", config.encode())
        process = subprocess.Popen([program, "-q", str(path)], **account)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        wait_for_port(port)
        return port


def _other_tables(count: int) -> list[str]:
    return [_OTHER_TABLE.format(number) for number in range(1, count + 1)]


def wait_for_port(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise Unavailable(f"Nothing began to listen on port {port}.")


@contextmanager
def private_rig(settings: Mapping[str, str] | None = None) -> Iterator[Rig]:
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="statewatch-"))
        cluster = cleanup.enter_context(Cluster({**_SETTINGS, **(settings or {})}))
        yield Rig(cluster, Stack(cluster, Path(folder), cleanup), cleanup)
