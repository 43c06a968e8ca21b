"""A tool server that knows nothing of statewatch, for either MCP SDK. With a port, over HTTP."""

import asyncio
import contextlib
import os
import sys
import threading

import psycopg
import uvicorn
from psycopg_pool import ConnectionPool

try:
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:
    from mcp.server.fastmcp import FastMCP as Server

URL, INSERT = os.environ["DATABASE_URL"], "insert into notes (text) values (%s)"
server = Server("notes", log_level="WARNING")
pool = ConnectionPool(URL, min_size=1, max_size=1, kwargs={"prepare_threshold": 0}, open=False)
meeting = asyncio.Barrier(2)


@server.tool()
def note(text: str) -> str:
    pool.open()
    with pool.connection() as connection:
        connection.execute(INSERT, [text])
    return "noted"


@server.tool()
async def note_together(text: str) -> str:
    """It writes only while another call of it is in flight."""
    await meeting.wait()
    with contextlib.suppress(psycopg.errors.CheckViolation):  # the relay tells the agent anyway
        async with await psycopg.AsyncConnection.connect(URL) as connection:
            await connection.execute(INSERT, [text])
    return "noted"


@server.tool()
def note_later(text: str, seconds: float) -> str:
    threading.Timer(seconds, note, [text]).start()
    return "planned"


@server.tool()
def sql(text: str) -> str:
    with psycopg.connect(URL, autocommit=True) as connection:
        try:
            cursor = connection.execute(text)
        except psycopg.Error as error:
            return str(error)
        return str(cursor.fetchall() if cursor.description else cursor.statusmessage)


if sys.argv[1:]:
    uvicorn.run(server.streamable_http_app(), port=int(sys.argv[1]), log_level="warning")
else:
    server.run()
