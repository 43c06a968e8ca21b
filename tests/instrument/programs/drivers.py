"""Every way of writing, on connections that two runs and a person take turns at.

Arguments: the URL, a driver, and the writers: run ids, or `person`. Each row's text begins with its
writer. It prints all that an application could see.
"""

import asyncio
import io
import json
import sys
from contextlib import contextmanager

from statewatch.instrument import acting_for

URL, DRIVER, *WRITERS = sys.argv[1:]
INSERT = "insert into notes (text) values (%s)"
seen = []


def each_writer():
    for writer in WRITERS:
        yield acting_for(None if writer == "person" else writer), writer


@contextmanager
def failing():
    try:
        yield
    except Exception as error:
        seen.append([type(error).__name__, str(error)])
    else:
        raise AssertionError("it did not fail")


def with_dbapi(auto, manual, who):
    """What psycopg and psycopg2 have in common."""
    for kind, connection in (("auto", auto), ("manual", manual)):
        cursor = connection.cursor()
        cursor.execute(INSERT + " returning id -- 100%%", [f"{who} {kind} one"])
        seen.append([cursor.fetchall(), cursor.rowcount, cursor.statusmessage])
        cursor.executemany(INSERT, [[f"{who} {kind} many {n}"] for n in range(3)])
        seen.append(cursor.rowcount)
        connection.commit()
        cursor.execute("select note(%s);", [f"{who} {kind} function"])
        connection.commit()
        cursor.execute("select count(*) from notes")
        connection.commit()
        with failing():  # only at the commit
            cursor.execute(INSERT, [f"{who} {kind} one"])
            connection.commit()
        with failing():
            cursor.execute("select 1 +")
        connection.commit()
        with failing():
            cursor.executemany("select 1 / %s", [[1], [0], [1]])
        connection.rollback()
    cursor = manual.cursor()
    cursor.execute("set transaction isolation level serializable")
    cursor.execute("savepoint s")
    cursor.execute(INSERT, [f"{who} undone"])
    cursor.execute("rollback to s")
    cursor.execute(INSERT, [f"{who} after a savepoint"])
    manual.commit()
    cursor.execute("set transaction read only")
    cursor.execute("select txid_current_if_assigned()")
    seen.append(cursor.fetchall())
    manual.commit()
    cursor = auto.cursor()
    cursor.execute("begin")
    cursor.execute(INSERT, [f"{who} by hand"])
    cursor.execute("/* ; */ END")
    cursor.execute(f"begin; select note('{who} script;commit'), $x$;end$x$; commit; show port")
    cursor.execute("vacuum pg_catalog.pg_am")
    cursor.execute(f"do $$ begin perform note('{who} do'); end $$")
    with manual.cursor("named") as cursor:
        cursor.execute("select note(%s)", [f"{who} named cursor"])
        seen.append(cursor.fetchall())
    manual.commit()
    manual.cursor().execute("select count(*), pg_sleep(0) from notes")  # left open for the next


def with_psycopg():
    import psycopg

    auto = psycopg.connect(URL, autocommit=True, prepare_threshold=1)
    manual = psycopg.connect(URL)
    for acting, who in each_writer():
        with acting:
            with auto.transaction(), auto.transaction():
                auto.execute(INSERT, [f"{who} nested"])
            cursor = auto.execute(f"begin; select note('{who} results'); commit; select 2")
            seen.append([cursor.statusmessage for _ in cursor.results()])
            psycopg.ClientCursor(auto).executemany(INSERT, [[f"{who} client {n}"] for n in "ab"])
            for kind, connection in (("auto", auto), ("manual", manual)):
                with connection.pipeline():
                    connection.execute(INSERT, [f"{who} {kind} pipeline"])
                    with connection.transaction():
                        connection.execute(INSERT, [f"{who} {kind} pipeline block"])
                cursor = connection.cursor()
                with cursor.copy("copy notes (text) from stdin") as copy:
                    copy.write_row([f"{who} {kind} copy"])
                seen.append(cursor.rowcount)
                seen.append(list(cursor.stream("select note(%s)", [f"{who} {kind} stream"])))
                connection.commit()
            with failing(), auto.pipeline():
                auto.execute(INSERT, [f"{who} undone"])
                auto.execute("select 1 / 0")
            with failing(), auto.cursor().copy("copy notes (text) from stdin") as copy:
                copy.write_row([f"{who} undone"])
                raise ValueError("in a copy")
            with_dbapi(auto, manual, who)
    asyncio.run(with_async_psycopg())


async def with_async_psycopg():
    from psycopg_pool import AsyncConnectionPool

    options = {"min_size": 1, "kwargs": {"autocommit": True}, "open": False}
    async with AsyncConnectionPool(URL, **options) as pool:

        async def write(acting, who):
            with acting:
                async with pool.connection() as connection, connection.cursor() as cursor:
                    await cursor.execute(INSERT, [f"{who} async"], prepare=True)
                    async with cursor.copy("copy notes (text) from stdin") as copy:
                        await copy.write_row([f"{who} async copy"])
                    rows = cursor.stream("select note(%s) > 0", [f"{who} async stream"])
                    seen.append([row async for row in rows])

        await asyncio.gather(*(write(*each) for each in each_writer()))


def with_psycopg2():
    import psycopg2
    from psycopg2 import extras, sql

    class OldStyle(psycopg2.extensions.cursor):
        def execute(self, query, values=None):
            psycopg2.extensions.cursor.execute(self, query, values)

    auto = psycopg2.connect(URL)
    auto.autocommit = True
    manual = psycopg2.connect(URL, connection_factory=extras.NamedTupleConnection)
    extras.register_default_jsonb(manual)
    for acting, who in each_writer():
        with acting:
            for kind, connection in (("auto", auto), ("manual", manual)):
                with connection, connection.cursor(cursor_factory=extras.RealDictCursor) as cursor:
                    cursor.execute(sql.SQL(INSERT + " returning id"), [f"{who} {kind} with é"])
                    seen.append(cursor.fetchall())
                cursor = connection.cursor(cursor_factory=OldStyle)
                extras.execute_values(cursor, INSERT[:-4] + "%s", [[f"{who} {kind} values é"]])
                cursor.copy_from(io.StringIO(f"{who} {kind} copy\n"), "notes", columns=["text"])
                seen.append(cursor.rowcount)
                cursor.copy_expert("copy notes (text) from stdin", io.StringIO(f"{who} {kind} x"))
                seen.append([cursor.callproc("note", [f"{who} {kind} proc"]), cursor.fetchall()])
                connection.commit()
            with_dbapi(auto, manual, who)


async def with_asyncpg():
    import asyncpg

    insert = INSERT.replace("%s", "$1")
    for cache in (100, 0):
        pool = await asyncpg.create_pool(URL, min_size=1, max_size=1, statement_cache_size=cache)
        connection = await asyncpg.connect(URL, statement_cache_size=cache)
        prepared = None
        for acting, writer in each_writer():
            who = f"{writer} {cache}"
            with acting:
                prepared = prepared or await connection.prepare("select note($1)")
                seen.append([await prepared.fetchval(f"{who} prepared"), prepared.get_statusmsg()])
                await prepared.executemany([[f"{who} prepared many"]])
                seen.append(await pool.execute(insert, f"{who} one"))
                seen.append(await pool.execute(f"begin; select note('{who} script'); commit"))
                seen.append(await pool.fetchval("select note($1)", f"{who} function"))
                await pool.executemany(insert, [[f"{who} many {n}"] for n in range(2)])
                await pool.fetch("table notes")
                rows, text = [[f"{who} records"]], io.BytesIO(f"{who} copy".encode())
                seen.append(
                    await pool.copy_records_to_table("notes", records=rows, columns=["text"])
                )
                seen.append(await pool.copy_to_table("notes", source=text, columns=["text"]))
                with failing():
                    await connection.execute(insert, f"{who} one")
                with failing():
                    await connection.execute("select pg_sleep(20)", timeout=0.05)
                async with connection.transaction(isolation="serializable"):
                    with failing():
                        async with connection.transaction():
                            await connection.execute(insert, f"{who} undone")
                            await connection.execute("select 1 / 0")
                    await connection.execute(insert, f"{who} after a savepoint")
                async with connection.transaction():
                    seen.append([row[0] async for row in prepared.cursor(f"{who} cursor")])
                async with connection.transaction():
                    with failing():
                        await connection.fetch("select 1 +")
        await pool.close()
        await connection.close()


async def with_sqlalchemy():
    from sqlalchemy import create_engine, text
    from sqlalchemy.ext.asyncio import create_async_engine

    insert = text(INSERT.replace("%s", ":text"))
    drivers = {name: URL.replace("://", f"+{name}://") for name in ("psycopg", "psycopg2")}
    engines = {name: create_engine(url) for name, url in drivers.items()}
    with_await = create_async_engine(URL.replace("://", "+asyncpg://"))
    for acting, who in each_writer():
        with acting:
            for name, engine in engines.items():
                with engine.begin() as connection:
                    seen.append(connection.execute(insert, {"text": f"{who} {name}"}).rowcount)
            async with with_await.begin() as connection:
                seen.append((await connection.execute(insert, {"text": f"{who} async"})).rowcount)
    await with_await.dispose()


if asyncio.iscoroutine(outcome := globals()[f"with_{DRIVER}"]()):
    asyncio.run(outcome)
print(json.dumps(seen))
