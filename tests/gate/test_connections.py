"""Cancel requests, notifications, isolation levels, large results and protocol versions."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from statewatch.gate import wire
from tests.gate import raw
from tests.gate.shop import SCHEMA, blocked
from tests.support.sidecar import eventually

SLOW_RULE = """
version: 1
name: slow
mode: enforce
require:
  - {name: slow-no, table: accounts, check: "(select new.balance >= 0 from pg_sleep(0.7))"}
"""


def sleeping(app):
    with psycopg.connect(app.superuser_url) as admin:
        query = "select from pg_stat_activity where wait_event = 'PgSleep' and datname = %s"
        query += " and application_name <> 'statewatch watchman'"
        return admin.execute(query, [app.name]).rowcount


def test_a_cancel_while_idle_does_nothing(shop):
    with shop.connect() as connection:
        connection.cancel_safe()
        assert connection.execute("select set_balance(1, 5)").fetchone() == (1,)


@pytest.mark.parametrize("rehearse", [False, True])
@pytest.mark.by_version
def test_a_cancel_while_running(shop, rehearse):
    run = shop.sidecar.open(rehearse=rehearse)
    with shop.connect(run) as connection, ThreadPoolExecutor() as pool:
        running = pool.submit(connection.execute, "select set_balance(1, 5), pg_sleep(60)")
        eventually(lambda: sleeping(shop.app))
        connection.cancel_safe()
        with pytest.raises(psycopg.errors.QueryCanceled):
            running.result()
        connection.execute("select set_balance(2, 6)")
    assert [change["key"] for change in shop.sidecar.finish(run)["changes"]] == [{"id": 2}]


def test_a_cancel_while_being_judged_skips_no_check(make_app, serve):
    app = make_app(SCHEMA)
    with serve(app, SLOW_RULE).connect() as connection, ThreadPoolExecutor() as pool:
        running = pool.submit(connection.execute, "insert into accounts values (1, -1)")
        eventually(lambda: sleeping(app))
        connection.cancel_safe()
        with blocked("slow-no"):
            running.result()
        assert connection.execute("select count(*) from accounts").fetchone() == (0,)


def test_notifications_arrive_once_their_transaction_is_allowed(shop):
    with shop.connect() as listener, shop.connect() as writer:
        listener.execute("listen news")
        with blocked():
            writer.execute("notify news, 'bad'; select set_balance(1, -1)")
        writer.execute("notify news, 'good'; select set_balance(1, 1)")
        [heard] = listener.notifies(timeout=30, stop_after=1)
        assert (heard.payload, heard.pid) == ("good", writer.info.backend_pid)


@pytest.mark.parametrize("level", psycopg.IsolationLevel)
@pytest.mark.by_version
def test_every_isolation_level(shop, level):
    with shop.connect(autocommit=False) as connection:
        connection.isolation_level = level
        connection.execute("insert into accounts select n, 1 from generate_series(10, 400) n")
        shown = connection.execute("show transaction_isolation").fetchone()[0]
        assert shown == level.name.lower().replace("_", " ")
        connection.commit()
        for last in (3, 400):  # under SERIALIZABLE, rows are found one way or the other
            connection.execute("update accounts set balance = 2 where id < %s", [last])
            connection.execute("update accounts set balance = -1 where id = %s", [last])
            with blocked():
                connection.commit()
        connection.read_only = True
        assert connection.execute("select sum(balance) from accounts").fetchone() == (900 + 391,)
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            connection.execute("select set_balance(1, 1)")


@pytest.mark.long
def test_serializable_clients_that_share_no_rows_do_not_conflict(shop):
    def failures(client):
        failed = 0
        with shop.connect(autocommit=False) as connection:
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            for n in range(100):
                try:
                    connection.execute("insert into accounts values (%s, 1)", [client * 1000 + n])
                    connection.commit()
                except psycopg.errors.SerializationFailure:
                    connection.rollback()
                    failed += 1
        return failed

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(failures, range(1, 9))) / 800 < 0.005


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


@pytest.mark.long
def test_a_gigabyte_streams_to_a_reader_that_lags(shop):
    before, received = peak_megabytes(shop.sidecar.process), 0
    size = "case n when 1 then 1e8 else 1e5 end::int"
    sql = f"select repeat('x', {size}) from generate_series(1, 9001) n"
    with (
        raw.RawClient(shop.sidecar.gate_url) as client,
        psycopg.connect(shop.app.superuser_url, autocommit=True) as admin,
    ):
        client.socket.sendall(raw.query(sql))
        stalled = "select from pg_stat_activity where wait_event = 'ClientWrite'"
        eventually(lambda: admin.execute(stalled).rowcount)
        tail = b""
        while not tail.endswith(wire.ready(wire.IDLE)):
            chunk = client.socket.recv(1 << 20)
            received, tail = received + len(chunk), (tail + chunk[-6:])[-6:]
    assert received > 10**9
    assert peak_megabytes(shop.sidecar.process) - before < 20


def start(shop, version, *parameters):
    words = [b"user", b"anyone", b"database", shop.app.name.encode(), *parameters, b"", b""]
    with socket.create_connection(("127.0.0.1", shop.sidecar.pg_port), timeout=30) as connection:
        connection.sendall(wire.startup_packet(version, b"\0".join(words)))
        splitter, replies = wire.Splitter(1 << 20), {}
        while not replies.keys() & {"Z", "E"}:
            replies |= {chr(m[0]): m[5:] for m in splitter.feed(connection.recv(65536))}
    return replies


@pytest.mark.by_version
def test_protocol_versions(shop):
    old, new = start(shop, wire.VERSION_3), start(shop, wire.VERSION_3 | 2)
    assert (len(old["K"]), len(new["K"]), "v" in old | new) == (8, 36, False)
    future = start(shop, wire.VERSION_3 | 9, b"_pq_.thing", b"1")
    assert future["v"] == b"\0\3\0\2\0\0\0\1_pq_.thing\0"
    assert b"version 3" in start(shop, 2 << 16)["E"]
    assert b"replication" in start(shop, wire.VERSION_3, b"replication", b"database")["E"]


@pytest.mark.by_version
def test_libpq_cancels_over_protocol_3_2(shop):
    with shop.connect(min_protocol_version="3.2") as connection, ThreadPoolExecutor() as pool:
        running = pool.submit(connection.execute, "select pg_sleep(60)")
        eventually(lambda: sleeping(shop.app))
        connection.cancel_safe()
        assert isinstance(running.exception(), psycopg.errors.QueryCanceled)


def test_startup_settings_reach_the_server_and_its_refusals_the_client(shop):
    with shop.connect(options="-c work_mem=7MB", application_name="desk") as connection:
        asked = "select current_setting('work_mem'), current_setting('application_name')"
        assert connection.execute(asked).fetchone() == ("7MB", "desk")
    with pytest.raises(psycopg.OperationalError, match='unrecognized configuration parameter "x"'):
        shop.connect(options="-c x=1")
    with pytest.raises(psycopg.OperationalError, match="and to no other"):
        shop.connect(dbname="postgres")


@pytest.mark.parametrize(("encoding", "text"), [("LATIN1", "Müller"), ("SJIS", "表")])
def test_other_client_encodings(shop, encoding, text):
    run = shop.sidecar.open()
    with shop.connect(run, client_encoding=encoding) as connection:
        connection.execute(f"begin; update accounts set note = E'{text}' where id = 1; commit")
        with blocked():
            connection.execute("select set_balance(1, -1)")
        assert connection.execute("select note from accounts where id = 1").fetchone() == (text,)
    assert shop.sidecar.finish(run)["changes"][0]["after"]["note"] == text


@pytest.mark.parametrize("garbage", [b"?\0\0\0\4", b"Q\0\0\0\1", b"B\0\0\0\5x", b"Q\x7f\0\0\0"])
def test_a_broken_message_costs_its_connection_alone(shop, garbage):
    with raw.RawClient(shop.sidecar.gate_url) as client:
        client.exchange(raw.query("begin; select set_balance(1, 5)"))
        assert client.exchange(garbage, until="E") == [("E", ("08P01", None))]
    with shop.connect() as connection:
        connection.execute("update accounts set balance = balance + 1 where id = 1")
    assert shop.balance() == 101


def test_a_write_whose_client_does_not_wait_is_still_judged_and_committed(shop):
    with raw.RawClient(shop.sidecar.gate_url) as client:
        client.socket.sendall(raw.query("select set_balance(1, 5)") + wire.TERMINATE_MESSAGE)
    eventually(lambda: shop.balance() == 5)
