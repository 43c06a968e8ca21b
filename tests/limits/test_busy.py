"""An event loop that does not answer for longer than the lease, because it works or it waits."""

import asyncio
import time

import psycopg
import pytest

from statewatch.gate.watchman import Watchman
from tests.limits.notes import SCHEMA
from tests.support.sidecar import eventually

LEASE = 4


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


def on_duty(app):
    with psycopg.connect(app.agent_url, autocommit=True) as connection:
        return connection.execute(
            "select pid from pg_stat_activity where datname = current_database() "
            "and application_name = 'statewatch watchman' and wait_event = 'PgSleep'"
        ).fetchall()


def work():
    until = time.monotonic() + LEASE
    while time.monotonic() < until:
        pass


def wait():
    time.sleep(LEASE)


@pytest.mark.parametrize(
    ("block", "is_spared"), [(work, True), pytest.param(wait, False, marks=pytest.mark.long)]
)
def test_only_a_sidecar_at_work_keeps_its_sessions(app, block, is_spared):
    async def play():
        watchman = Watchman(app.agent_url, LEASE)
        await watchman.start()
        try:
            first = eventually(lambda: on_duty(app))
            await watchman.beat()
            block()
            eventually(lambda: on_duty(app) == (first if is_spared else []), 1)
        finally:
            await watchman.close()

    eventually(lambda: not on_duty(app))
    asyncio.run(play())
