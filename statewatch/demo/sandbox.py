"""An empty database to try statewatch on, for somebody who has none."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg.sql import SQL

from statewatch.core.errors import BadInput
from statewatch.database.cluster import Cluster
from statewatch.demo.stack import own_the_process

# A user's start-up files could put another Python first on the PATH.
SHELL = ("bash", "--norc")
_DATABASE, _OTHER_DATABASE = "sandbox", "sandbox_ledger"


@contextmanager
def private_database() -> Iterator[dict[str, str]]:
    """The variables that lead to it."""
    own_the_process()
    password = secrets.token_hex(8)
    with Cluster({"wal_level": "logical"}) as cluster:
        with psycopg.connect(cluster.url(), autocommit=True) as admin:
            admin.execute(SQL("create role owner login createrole password {}").format(password))
            admin.execute(SQL("create role watcher login replication password {}").format(password))
            for name in (_DATABASE, _OTHER_DATABASE):
                admin.execute(f"create database {name} owner owner")
        programs = [Path(sys.executable).parent, cluster.programs, os.environ.get("PATH", "")]
        yield {
            "OWNER_URL": cluster.url(_DATABASE, "owner", password),
            "OTHER_URL": cluster.url(_OTHER_DATABASE, "owner", password),
            "WATCHER_URL": cluster.url(_DATABASE, "watcher", password),
            "LEDGER_URL": cluster.url(_OTHER_DATABASE, "statewatch_ledger", password),
            "SUPERUSER_URL": cluster.url(_DATABASE),
            "STATEWATCH_DATABASE": cluster.url(_DATABASE, "agent", password),
            "STATEWATCH_LEDGER": cluster.url(_DATABASE, "statewatch_ledger", password),
            "STATEWATCH_ROLE_PASSWORD": password,
            "STATEWATCH_LEDGER_PASSWORD": password,
            "PS1": r"(sandbox) \W \$ ",
            "PATH": os.pathsep.join(map(str, programs)),
        }


def run_inside(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns its exit status, as a shell would give it."""
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is meant for the command
    try:
        status = subprocess.call(command, env={**os.environ, **variables})
    except OSError as error:
        raise BadInput(f"Cannot run {command[0]}: {error.strerror}.") from None
    return status if status >= 0 else 128 - status
