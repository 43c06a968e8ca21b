"""An ordinary tool server on the official SDK, whose one tool takes a while and writes a row.

With a port it serves HTTP, and otherwise stdio. It knows nothing of statewatch.
"""

import asyncio
import os
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from psycopg_pool import AsyncConnectionPool

server = MCPServer("slow", log_level="ERROR")
pool = AsyncConnectionPool(os.environ["DATABASE_URL"], min_size=1, max_size=20, open=False)


@server.tool()
async def work(author: str, seconds: float) -> str:
    await asyncio.sleep(seconds)
    await pool.open()
    async with pool.connection() as connection:
        await connection.execute("insert into jobs (author) values (%s)", [author])
    return "done"


if __name__ == "__main__":
    if sys.argv[1:]:
        application = server.streamable_http_app(json_response=True)
        uvicorn.run(application, port=int(sys.argv[1]), log_level="error")
    else:
        server.run()
