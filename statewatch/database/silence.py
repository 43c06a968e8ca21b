"""Telling a connection that has gone silent from a server that is merely slow.

A relay, a NAT or a failover can drop all that an open connection carries, and tell neither end.
Another connection can ask, though: if the process that owes us an answer is gone, or is itself
waiting for us, then no answer will come.
"""

import os
import socket
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg

_TCP_BYTE_COUNTS = slice(120, 136)  # of Linux's tcp_info: acknowledged, and received
_PROCESSES = """
    from unnest(%s::integer[], %s::float8[]) as ours (pid, age) join pg_stat_activity using (pid)
    where usename = session_user and backend_start < now() - (age - 1) * interval '1 second'
"""


class Process(NamedTuple):
    """One of PostgreSQL's. Its age tells it from a later one with the same id."""

    pid: int
    known_since: float  # by `time.monotonic`


def quiet_seconds(lease_seconds: float) -> float:
    """How long a connection may owe an answer, and carry nothing, before it is looked into."""
    return min(max(lease_seconds / 10, 1), 3)


def traffic(descriptor: int) -> bytes:
    """Changes whenever the socket carries something. Constant where the system does not say."""
    if sys.platform == "linux":
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
            facts = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTE_COUNTS.stop)
            return facts[_TCP_BYTE_COUNTS]
    return b""


def cut(connection: psycopg.AsyncConnection[Any]) -> None:
    """Fail the statement in flight. Cancelling it would wait for a server that may be gone."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


async def working(
    connection: psycopg.AsyncConnection[Any], processes: Collection[Process]
) -> dict[int, bool]:
    """By id, for each that exists: whether it is doing anything but wait for its client."""
    query = f"select pid, wait_event_type is distinct from 'Client' {_PROCESSES}"
    return dict(await (await connection.execute(query, _columns(processes))).fetchall())


async def terminate(
    connection: psycopg.AsyncConnection[Any], processes: Collection[Process]
) -> None:
    """They cannot hear that we hang up, and would keep their locks."""
    await connection.execute(f"select pg_terminate_backend(pid) {_PROCESSES}", _columns(processes))


def _columns(processes: Collection[Process]) -> list[list[int] | list[float]]:
    now = time.monotonic()
    return [[each.pid for each in processes], [now - each.known_since for each in processes]]
