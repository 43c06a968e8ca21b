"""Tasks on the Python SDK 1.x. With a port it is the server.

With a URL, a run and statements it is the client, which leaves while the last is still running.
"""

import asyncio
import contextlib
import json
import os
import sys
import warnings

import psycopg
import uvicorn
from mcp import ClientSession, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager


async def serve(port):
    server = Server("jobs")
    server.experimental.enable_tasks()

    @server.list_tools()
    async def list_tools():
        return [types.Tool(name="work", inputSchema={"type": "object"})]

    @server.call_tool()
    async def call_tool(name, arguments):
        async def work(task):
            await asyncio.sleep(0.3)
            with (
                contextlib.suppress(psycopg.errors.CheckViolation),
                psycopg.connect(os.environ["DATABASE_URL"]) as connection,
            ):
                connection.execute(arguments["sql"])
            return types.CallToolResult(content=[types.TextContent(type="text", text="done")])

        return await server.request_context.experimental.run_task(work)

    manager = StreamableHTTPSessionManager(server)
    options = {"port": port, "lifespan": "off", "interface": "asgi3", "log_level": "critical"}
    async with manager.run():
        await uvicorn.Server(uvicorn.Config(manager.handle_request, **options)).serve()


async def use(url, run, *statements):
    seen = []
    async with (
        streamable_http_client(url) as (read, write, _),
        ClientSession(read, write) as client,
    ):
        await client.initialize()
        tasks = client.experimental
        for sql in statements:
            handle = await tasks.call_tool_as_task(
                "work", {"sql": sql}, meta={"statewatch/run": run}
            )
            if sql == statements[-1]:
                break
            *_, state = [state async for state in tasks.poll_task(handle.task.taskId)]
            result = await tasks.get_task_result(handle.task.taskId, types.Result)
            content = getattr(result, "content", [{}])
            seen.append([state.status, getattr(result, "isError", None), content[0].get("text")])
    print(json.dumps(seen))


warnings.simplefilter("ignore", DeprecationWarning)
asyncio.run(serve(int(sys.argv[1])) if len(sys.argv) == 2 else use(*sys.argv[1:]))
