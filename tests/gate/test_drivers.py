"""Each real client commits, is blocked, and goes on using its connection."""

import asyncio
import subprocess
import sys
from pathlib import Path

import asyncpg
import psycopg
import psycopg2
import psycopg_pool
import pytest
import sqlalchemy

from tests.gate.shop import blocked

SET = "update accounts set balance = %s where id = %s"
CLIENTS = Path(__file__).parent / "clients"


@pytest.fixture(params=["per_transaction", "per_run"])
def url(request, shop):
    """After the test, account 1 must hold 50, account 2 its 100, and account 3 must hold 70."""
    run = shop.sidecar.open(expect=[], ignore=["*.*"], mode="enforce", commit=request.param)
    yield f"{shop.sidecar.gate_url}?options=-c%20statewatch.run%3D{run}"
    judged = shop.sidecar.finish(run)
    assert (judged["verdict"], judged["committed"]) == ("pass", True)
    assert "blocked" in [decision["decision"] for decision in judged["decisions"]]
    assert [shop.balance(account) for account in (1, 2, 3)] == [50, 100, 70]


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize("prepare", [0, None])
def test_psycopg(url, autocommit, prepare):
    with psycopg.connect(url, autocommit=autocommit, prepare_threshold=prepare) as connection:
        connection.execute(SET, [50, 1])
        connection.commit()
        with blocked():
            connection.execute(SET, [-1, 2])
            connection.commit()
        assert connection.info.transaction_status.name == "IDLE"
        connection.execute(SET, [70, 3])


def test_psycopg_pipeline(url):
    with psycopg.connect(url, autocommit=True) as connection:
        with connection.pipeline():
            connection.execute(SET, [60, 1])
            with connection.transaction():
                connection.execute(SET, [50, 1])
        with blocked(), connection.pipeline():
            connection.execute(SET, [5, 1])
            connection.execute(SET, [-1, 2])
        with blocked():
            connection.cursor().executemany(SET, [(5, 1), (-1, 2)])
        connection.cursor().executemany(SET, [(n, 3) for n in range(71)])


def test_psycopg_copy(url, shop):
    def copy(connection, *rows):
        with connection.cursor().copy("copy accounts (id, balance) from stdin") as stream:
            for row in rows:
                stream.write_row(row)

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("delete from accounts where id in (1, 3)")
        copy(connection, (1, 50), *((n, 0) for n in range(100, 3000)))
        with blocked():
            copy(connection, (10, 1), (11, -1))
        with pytest.raises(psycopg.errors.InvalidTextRepresentation):
            copy(connection, (12, "much"))
        copy(connection, (3, 70))
        with connection.cursor().copy("copy accounts to stdout") as stream:
            assert len(list(stream.rows())) == 9 + 2900


@pytest.mark.parametrize("withhold", [False, True])
def test_psycopg_server_side_cursor(url, withhold):
    with psycopg.connect(url) as connection:
        for balance, account in [(50, 1), (-1, 2), (70, 3)]:
            with connection.cursor("walk", withhold=withhold) as cursor:
                cursor.itersize = 2
                assert len(list(cursor.execute("select id from accounts"))) == 9
            connection.execute(SET, [balance, account])
            if balance < 0:
                with blocked():
                    connection.commit()
            connection.commit()


def test_psycopg_pool(url):
    check = psycopg_pool.ConnectionPool.check_connection
    with psycopg_pool.ConnectionPool(url, min_size=2, check=check) as pool:
        with pool.connection() as connection:
            connection.execute(SET, [50, 1])
        with blocked(), pool.connection() as connection:
            connection.execute(SET, [-1, 2])
        for _ in range(3):
            with pool.connection() as connection:
                connection.execute(SET, [70, 3])
        assert "returns_bad" not in pool.get_stats()


@pytest.mark.parametrize("autocommit", [True, False])
def test_psycopg2(url, autocommit):
    connection = psycopg2.connect(url)
    connection.autocommit = autocommit
    cursor = connection.cursor()
    cursor.execute(SET, [50, 1])
    connection.commit()
    with pytest.raises(psycopg2.errors.CheckViolation, match="no-overdraft") as refusal:
        cursor.execute(SET, [-1, 2])
        connection.commit()
    assert refusal.value.diag.constraint_name == "no-overdraft"
    cursor.execute(SET, [70, 3])
    connection.commit()
    connection.close()


def test_asyncpg(url, request):
    is_held = request.node.callspec.params["url"] == "per_run"
    isolation = "read_committed" if is_held else "repeatable_read"
    statement = "update accounts set balance = $1 where id = $2"

    async def main():
        async with asyncpg.create_pool(url, min_size=2, max_size=2) as pool:
            await pool.execute(statement, 50, 1)
            with pytest.raises(asyncpg.CheckViolationError, match="no-overdraft"):
                await pool.executemany(statement, [(1, 1), (-1, 2)])
            async with pool.acquire() as connection:
                with pytest.raises(asyncpg.CheckViolationError, match="no-overdraft"):
                    async with connection.transaction():
                        await connection.execute(statement, -1, 2)
                async with connection.transaction(isolation=isolation):
                    rows = connection.cursor("select id from accounts", prefetch=2)
                    assert len([row async for row in rows]) == 9
                    await connection.execute("delete from accounts where id = 3")
                await connection.copy_records_to_table("accounts", records=[(3, 70, None)])

    asyncio.run(main())


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy(url, driver):
    engine = sqlalchemy.create_engine(url.replace("://", f"+{driver}://"), pool_pre_ping=True)
    accounts = sqlalchemy.Table("accounts", sqlalchemy.MetaData(), autoload_with=engine)

    def save(balance, account):
        with engine.begin() as connection, connection.begin_nested():
            connection.execute(accounts.update().filter_by(id=account).values(balance=balance))

    save(50, 1)
    with pytest.raises(sqlalchemy.exc.IntegrityError, match="no-overdraft"):
        save(-1, 2)
    save(70, 3)
    engine.dispose()


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.long
def test_django(url):
    assert "no-overdraft" in run(sys.executable, CLIENTS / "django_client.py", url).stdout


@pytest.mark.programs
def test_node_postgres(url):
    folder = Path(".tools/node-postgres").resolve()
    environment = {"NODE_PATH": str(folder / "node_modules")}
    output = run(folder / "node", CLIENTS / "node_client.js", url, env=environment).stdout
    assert output.count("23514 statewatch:") == 2


def test_psql(url, cluster):
    script = """
        update accounts set balance = 50 where id = 1;
        begin; update accounts set balance = -1 where id = 2; commit;
        delete from accounts where id = 3;
        copy accounts (id, balance) from stdin;\n3\t70\n\\.
        \\d accounts
    """
    done = run(cluster.programs / "psql", "-X", url, input=script)
    assert done.stderr.count("ERROR:  statewatch:") == 1
    assert "accounts_pkey" in done.stdout


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
@pytest.mark.long
def test_pgbench(url, cluster, tmp_path, protocol):
    def pgbench(*lines):
        (script := tmp_path / "script.sql").write_text("\n".join(lines))
        command = [cluster.programs / "pgbench", "-n", "-c2", "-t5", "-M", protocol, "-f", script]
        return subprocess.run([*command, url], capture_output=True, text=True)

    spend = "update accounts set balance = balance - {} where id = {};"
    assert "10/10" in pgbench("begin;", spend.format(5, 1), "end;").stdout
    assert "no-overdraft" in pgbench(spend.format(101, 2)).stderr
    assert "10/10" in pgbench(spend.format(3, 3)).stdout
