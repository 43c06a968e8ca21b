"""An ordinary tool server on the official SDK. It knows nothing of statewatch.

With no arguments it speaks stdio. With three ports it serves SSE, JSON and resumable SSE.
"""

import asyncio
import contextlib
import json
import os
import sys
from typing import Annotated

import psycopg
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve, Sample
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.types import CreateMessageResult, SamplingMessage, TextContent
from pydantic import BaseModel


class Ticket(BaseModel):
    id: int
    status: str


class Consent(BaseModel):
    agreed: bool


async def execute(sql, params=None):
    async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as connection:
        await connection.execute(sql, params)


async def status_of(id):
    async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as connection:
        found = await connection.execute("select status from tickets where id = %s", (id,))
        return (await found.fetchone())[0]


def ask_consent() -> Elicit[Consent]:
    return Elicit("Send it?", Consent)


def ask_model() -> Sample:
    question = SamplingMessage(role="user", content=TextContent(type="text", text="Sum it up."))
    return Sample([question], max_tokens=10)


def build():
    server = MCPServer("desk", log_level="CRITICAL")
    cancelled = []

    @server.tool()
    async def set_status(id: int, status: str, ctx: Context, detach: bool = False) -> Ticket:
        """Reports success even if its COMMIT fails, as some real servers do."""
        if detach:
            await ctx.report_progress(1)
            await ctx.close_sse_stream()
        with contextlib.suppress(psycopg.errors.CheckViolation):
            await execute("update tickets set status = %s where id = %s", (status, id))
        return Ticket(id=id, status=status)

    @server.tool()
    async def run_sql(statements: list[str], pause: float = 0) -> str:
        await asyncio.sleep(pause)
        url = os.environ["DATABASE_URL"]
        async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
            for statement in statements:
                try:
                    await connection.execute(statement)
                except psycopg.Error as error:
                    raise ToolError(str(error)) from None
        return "done"

    @server.tool()
    def send_email(to: str) -> str:
        return f"sent to {to}"

    @server.tool()
    def send_if_agreed(consent: Annotated[Consent, Resolve(ask_consent)]) -> str:
        return f"agreed: {consent.agreed}"

    @server.tool()
    def summarize(answer: Annotated[CreateMessageResult, Resolve(ask_model)]) -> str:
        return answer.content.text

    @server.tool()
    async def count(to: int, ctx: Context) -> str:
        for step in range(to):
            await ctx.report_progress(step + 1, to)
        await asyncio.sleep(0.1)  # SDKs drop progress that they read together with the answer
        return "counted"

    @server.tool()
    async def wait(label: str, ctx: Context) -> str:
        try:
            await ctx.report_progress(1)
            await asyncio.sleep(60)
        finally:
            cancelled.append(label)
        return "waited"

    @server.tool()
    def cancellations() -> str:
        return json.dumps(cancelled)

    @server.tool()
    async def announce(ctx: Context) -> str:
        await ctx.notify_tools_changed()
        return "announced"

    @server.resource("desk://hours")
    def hours() -> str:
        return "9 to 5"

    @server.resource("desk://tickets/{id}")
    async def ticket(id: str) -> str:
        return await status_of(id)

    @server.resource("desk://mark/{id}/{status}")
    async def mark(id: str, status: str) -> str:
        with contextlib.suppress(psycopg.errors.CheckViolation):
            await execute("update tickets set status = %s where id = %s", (status, id))
        return "marked"

    @server.prompt()
    async def about(id: str) -> str:
        return await status_of(id)

    @server.prompt()
    def greet(name: str) -> str:
        return f"Hello, {name}"

    return server


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.events[int(last_event_id) - 1][0]
        for number, (stream_id, message) in enumerate(self.events, 1):
            if number > int(last_event_id) and stream_id == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


async def serve_http(ports):
    styles = [{}, {"json_response": True}, {"event_store": Events(), "retry_interval": 20}]
    configs = [
        uvicorn.Config(build().streamable_http_app(**style), port=int(port), log_level="critical")
        for port, style in zip(ports, styles, strict=True)
    ]
    await asyncio.gather(*(uvicorn.Server(config).serve() for config in configs))


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(serve_http(sys.argv[1:]))
    else:
        build().run()
