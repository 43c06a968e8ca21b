"""An MCP server whose tools answer with the trace context that they were given. One writes."""

import os
from contextlib import suppress

import psycopg
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.exceptions import MCPError

server = MCPServer("desk")


@server.tool()
def update_ticket(status: str, ctx: Context) -> str:
    with (
        suppress(psycopg.IntegrityError),
        psycopg.connect(os.environ["DATABASE_URL"]) as connection,
    ):
        connection.execute("update tickets set status = %s", [status])
    return (ctx.request_context.meta or {}).get("traceparent", "none")


@server.tool()
def tracestate(ctx: Context) -> str:
    return (ctx.request_context.meta or {}).get("tracestate", "none")


@server.tool()
def refuse() -> str:
    raise MCPError(-32602, "never")


if __name__ == "__main__":
    server.run()
