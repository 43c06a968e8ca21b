"""The official SDKs, as clients, against a server on the official SDK."""

import asyncio
import json
import subprocess

import pytest
from mcp import Client, StdioServerParameters, types

from tests.mcp.support import (
    INSTALLED,
    MODERN,
    NEVER_SOLVED,
    PEERS,
    command,
    installed,
    wrap_command,
)

pytestmark = pytest.mark.usefixtures("fresh_tickets")
ERAS = pytest.mark.parametrize("mode", ["legacy", MODERN])


@pytest.fixture(scope="module")
def sidecar(serve_desk):
    return serve_desk(NEVER_SOLVED, limits={"grace_seconds": 0.2})


async def agree(context, params):
    return types.ElicitResult(action="accept", content={"agreed": True})


async def sample(context, params):
    content = types.TextContent(type="text", text="in short")
    return types.CreateMessageResult(role="assistant", content=content, model="scripted")


async def use_the_desk(target, mode, run):
    steps = []

    async def note(progress, total, message):
        steps.append(progress)

    async with Client(
        target, mode=mode, elicitation_callback=agree, sampling_callback=sample
    ) as client:

        async def call(tool, **arguments):
            meta = {"statewatch/run": run}
            result = await client.call_tool(tool, arguments, progress_callback=note, meta=meta)
            return [result.is_error, result.content[0].text]

        return {
            "tools": [tool.name for tool in (await client.list_tools()).tools],
            "count": await call("count", to=2),
            "elicited": await call("send_if_agreed"),
            "sampled": await call("summarize"),
            "blocked": await call("set_status", id=1, status="solved"),
            "allowed": await call("set_status", id=1, status="hold"),
            "resource": (await client.read_resource("desk://hours")).contents[0].text,
            "prompt": (await client.get_prompt("greet", {"name": "Al"})).messages[0].content.text,
            "steps": steps,
        }


def assert_all_passed_through(seen, app):
    assert "set_status" in seen.pop("tools")
    is_error, reason = seen.pop("blocked")
    assert is_error and "failed" in reason and "Put the ticket on hold." in reason
    is_error, ticket = seen.pop("allowed")
    assert not is_error and json.loads(ticket) == {"id": 1, "status": "hold"}
    assert seen == {
        "count": [False, "counted"],
        "elicited": [False, "agreed: True"],
        "sampled": [False, "in short"],
        "resource": "9 to 5",
        "prompt": "Hello, Al",
        "steps": [1, 2],
    }
    assert app.sql("select status from tickets where id = 1") == [("hold",)]


def assert_each_call_recorded_once(run):
    assert [(call["tool"], call["outcome"]) for call in run["calls"]] == [
        ("count", "ok"),
        ("send_if_agreed", "ok"),
        ("summarize", "ok"),
        ("set_status", "blocked"),
        ("set_status", "ok"),
    ]
    assert [change["after"] for change in run["changes"]] == [{"id": 1, "status": "hold"}]


@ERAS
@pytest.mark.parametrize("server", ["sse", "resumable", "stdio"])
def test_python_sdk_2(sidecar, app, server, mode):
    run = sidecar.open()
    seen = asyncio.run(use_the_desk(f"{sidecar.url}/mcp/{server}", mode, run))
    assert_all_passed_through(seen, app)
    assert_each_call_recorded_once(sidecar.finish(run))


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.long
def test_python_sdk_2_under_wrap(app, tmp_path, mode):
    program, *arguments = wrap_command(app, tmp_path, NEVER_SOLVED, *command("desk"))
    target = StdioServerParameters(command=program, args=arguments)
    assert_all_passed_through(asyncio.run(use_the_desk(target, mode, f"wrapped-{mode}")), app)


@ERAS
@pytest.mark.parametrize("server", ["sse", "stdio"])
def test_a_cancellation_reaches_the_server(sidecar, server, mode):
    run = sidecar.open()

    async def cancel_a_call():
        async with Client(f"{sidecar.url}/mcp/{server}", mode=mode) as client, asyncio.timeout(30):
            began = asyncio.Event()

            async def note(*_):
                began.set()

            options = {"progress_callback": note, "meta": {"statewatch/run": run}}
            waiting = asyncio.create_task(client.call_tool("wait", {"label": run}, **options))
            await began.wait()
            waiting.cancel()
            while run not in (await client.call_tool("cancellations")).content[0].text:
                await asyncio.sleep(0.02)

    asyncio.run(cancel_a_call())
    (call,) = sidecar.finish(run)["calls"]
    assert call["is_error"] and "cancelled" in call["error"]


@pytest.mark.parametrize("server", ["sse", "stdio"])
def test_a_subscription_gets_its_notifications(sidecar, server):
    async def listen():
        async with (
            asyncio.timeout(30),
            Client(f"{sidecar.url}/mcp/{server}", mode=MODERN) as client,
            client.listen(tools_list_changed=True) as subscription,
        ):
            await client.call_tool("announce")
            return await anext(aiter(subscription))

    assert type(asyncio.run(listen())).__name__ == "ToolsListChanged"


@pytest.mark.programs
@pytest.mark.parametrize("server", ["sse", "stdio", pytest.param("wrap", marks=pytest.mark.long)])
@pytest.mark.parametrize("client", ["python-1", "typescript-1", "typescript-2"])
def test_other_sdks(sidecar, app, tmp_path, client, server):
    if server == "wrap":
        run, target = client, wrap_command(app, tmp_path, NEVER_SOLVED, *command("desk"))
    else:
        run, target = sidecar.open(), [f"{sidecar.url}/mcp/{server}"]
    if client == "python-1":
        program, script = [installed("agents/bin/python"), "-"], "sdk1_client.py"
    else:
        program = [installed("node/node"), "--input-type=module", "-", client[-1]]
        script = "typescript_client.mjs"
    done = subprocess.run(
        [*program, run, *target],
        input=(PEERS / script).read_text(),
        cwd=INSTALLED / "node",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert_all_passed_through(json.loads(done.stdout), app)
    if server != "wrap":
        assert_each_call_recorded_once(sidecar.finish(run))
