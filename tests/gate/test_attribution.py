"""Which run a write belongs to, with many runs at once."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest

from statewatch.database.cluster import free_port
from tests.gate.shop import POLICY, SCHEMA, blocked
from tests.gate.test_held_runs import call
from tests.support.sidecar import eventually

RUNS = 50
FILLED = SCHEMA + f"insert into accounts select n, 100 from generate_series(1, {RUNS}) n"


@contextmanager
def tool_server(port, database_url):
    script = Path(__file__).parent / "clients" / "traced_server.py"
    with subprocess.Popen([sys.executable, script, str(port), database_url]) as process:

        def listening():
            assert process.poll() is None
            try:
                return httpx.get(f"http://127.0.0.1:{port}/", trust_env=False) is not None
            except httpx.TransportError:
                return False

        try:
            eventually(listening, 90)
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("attribution", ["serial", "tagged"])
@pytest.mark.long
def test_fifty_runs_through_one_pooled_server(make_app, serve, attribution):
    app, port = make_app(FILLED), free_port()
    servers = {"bank": {"url": f"http://127.0.0.1:{port}/mcp"}}
    limits = {"held_transactions": RUNS}
    sidecar = serve(app, POLICY, mcp=servers, attribution=attribution, limits=limits)

    def withdraw(run, account, amount):
        # Every agent is in the same trace, as under one batch job.
        meta = {"statewatch/run": run, "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
        arguments = {"account": account, "amount": amount}
        params = {"name": "withdraw", "arguments": arguments, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        accept = {"Accept": "application/json, text/event-stream"}
        return sidecar.http.post("/mcp/bank", json=request, headers=accept).json()["result"]

    def agent(account):
        wanted = {"table": "accounts", "op": "update", "key": {"id": account}}
        run = sidecar.open(
            expect=[{**wanted, "values": {"balance": 70}}],
            mode="enforce",
            commit="per_run" if account % 2 else "per_transaction",
        )
        errors = [withdraw(run, account, amount).get("isError", False) for amount in (10, 500, 20)]
        assert errors == [False, True, False]
        return sidecar.finish(run)

    with tool_server(port, sidecar.gate_url), ThreadPoolExecutor(RUNS) as pool:
        judged = list(pool.map(agent, range(1, RUNS + 1)))
    for account, run in enumerate(judged, 1):
        assert (run["verdict"], run["committed"]) == ("pass", True)
        assert [[c["key"] for c in d["changes"]] for d in run["decisions"]] == [
            [{"id": account}]
        ] * 3
        assert [d["call"] for d in run["decisions"]] == ["c-1", "c-2", "c-3"]
    assert app.sql("select distinct balance from accounts") == [(70,)]
    assert sidecar.metric("statewatch_commits_total", workflow="unattributed") == 0


def keys(run):
    return [change["key"]["id"] for change in run["changes"]]


def test_tags_name_the_run_and_the_earliest_one_stands(make_app, serve):
    sidecar = serve(make_app(FILLED), attribution="tagged")
    one, other, rehearsal = sidecar.open(), sidecar.open(), sidecar.open(rehearse=True)
    with sidecar.connect(autocommit=False) as connection:
        connection.execute(f"set local statewatch.run = '{one}'")
        connection.execute("select set_balance(1, 1)")
        connection.execute(f"set local statewatch.run = '{other}'")
        connection.execute("select set_balance(2, 1)")
        connection.commit()
        connection.execute("select pg_advisory_xact_lock(1)")
        connection.execute("select set_config('statewatch.run', %s, true)", [other])
        connection.execute("select set_balance(3, 1)")
        connection.commit()
        connection.execute(f'SET LOCAL "statewatch.run" TO "{rehearsal}"; select set_balance(4, 1)')
        connection.commit()
        connection.execute("select set_config('statewatch.run', %s, true)", [rehearsal])
        connection.execute("select set_balance(5, 1)")
        connection.commit()
    assert [keys(sidecar.finish(run)) for run in (one, other, rehearsal)] == [[1, 2], [3], [4, 5]]
    assert sidecar.app.sql("select id from accounts where balance = 1 order by 1") == [
        (1,),
        (2,),
        (3,),
    ]


def test_under_serial_attribution_sql_cannot_choose_its_run(shop):
    run = shop.sidecar.open()
    with shop.connect() as connection:
        connection.execute(
            f"begin; set local statewatch.run = '{run}'; select set_balance(1, 1); end"
        )
    assert keys(shop.sidecar.finish(run)) == []


def test_a_write_after_its_run_has_ended_is_unattributed(shop):
    sidecar, run = shop.sidecar, shop.sidecar.open()
    before = sidecar.metric("statewatch_runs_total", workflow="unattributed", verdict="pass")
    with shop.connect(run) as connection, shop.connect(run, autocommit=False) as slow:
        slow.execute("select set_balance(2, 1)")
        sidecar.finish(run)
        connection.execute("select set_balance(1, 1)")
        with blocked("ended before it committed"):
            slow.commit()
    assert (keys(sidecar.get(run)), shop.balance(1), shop.balance(2)) == ([], 1, 100)
    after = sidecar.metric("statewatch_runs_total", workflow="unattributed", verdict="pass")
    assert after - before == 2


@pytest.mark.parametrize(
    ("earlier", "charged"),
    [("select md5(note) from accounts", [[], [1]]), ("select set_balance(2, 1)", [[1, 2], []])],
)
def test_an_open_transaction_belongs_to_the_run_that_began_writing_it(shop, earlier, charged):
    sidecar = shop.sidecar
    first, second = sidecar.open(), sidecar.open()
    with shop.connect(autocommit=False) as connection:
        call(sidecar, first, lambda: connection.execute(earlier))
        call(sidecar, second, lambda: connection.execute("select set_balance(1, 1); commit"))
    assert [sorted(keys(sidecar.finish(run))) for run in (first, second)] == charged


def test_a_connection_can_name_a_run_that_nobody_opened(shop):
    with shop.connect("unopened") as connection:
        connection.execute("begin; select 1; commit")
        assert shop.sidecar.http.get("/v1/runs/unopened").status_code == 404
        connection.execute("select set_balance(1, 1)")
    assert keys(shop.sidecar.get("unopened")) == [1]


def test_unattributed_writes_can_be_blocked(make_app, serve):
    sidecar = serve(make_app(FILLED), unattributed="block")
    with sidecar.connect() as connection, blocked("unattributed: block"):
        assert connection.execute("select count(*) from accounts").fetchone() == (RUNS,)
        connection.execute("select set_balance(1, 1)")
    with sidecar.connect(sidecar.open()) as connection:
        connection.execute("select set_balance(1, 2)")
    assert sidecar.app.sql("select balance from accounts where id = 1") == [(2,)]


REFUNDS = "create table refunds (order_id int, amount numeric)"
CAPPED = """
version: 1
name: refunds
mode: enforce
require:
  - name: within-total
    table: refunds
    op: insert
    lock: new.order_id
    check: >
      (select sum(r.amount) from refunds r, pg_sleep(0.2) where r.order_id = new.order_id) <= 100
"""


def test_two_refunds_that_each_fit_cannot_both_commit(make_app, serve):
    app = make_app(REFUNDS)
    one, two = serve(app, CAPPED), serve(app, CAPPED)

    def commit(connection):
        try:
            connection.commit()
        except psycopg.Error as error:
            return error.sqlstate
        finally:
            connection.close()
        return "saved"

    def race(order, *sides):
        connections = [sidecar.connect(autocommit=False) for sidecar, _ in sides]
        for connection, (_, level) in zip(connections, sides, strict=True):
            connection.isolation_level = psycopg.IsolationLevel[level]
            connection.execute("insert into refunds values (%s, 60)", [order])
        with ThreadPoolExecutor() as pool:
            return sorted(pool.map(commit, connections))

    plain, strict = "READ_COMMITTED", "SERIALIZABLE"
    assert race(1, (one, plain), (one, plain)) == ["23514", "saved"]
    assert race(2, (one, plain), (two, plain)) == ["23514", "saved"]
    assert race(3, (one, strict), (two, strict)) == ["40001", "saved"]
    assert race(4, (one, plain), (two, strict)).count("saved") == 1
    assert race(5, (one, "REPEATABLE_READ")) == ["23514"]
    assert app.sql("select sum(amount) from refunds") == [(4 * 60,)]
