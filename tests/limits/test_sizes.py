"""Sizes and counts, at and past their defaults."""

import json
import socket

import pytest

from statewatch.config.settings import Limits
from tests.limits.notes import EACH, SCHEMA, WHOLE, refused, saved, write
from tests.mcp.support import Mcp, command, text
from tests.support.sidecar import eventually

MIB = 1 << 20
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_capped):
    tools = {"tools": {"command": command("unruly")}}
    patient = {"judge_seconds": 120}  # for 100,000 records on a busy machine
    return serve_capped(make_module_app(SCHEMA), EACH, WHOLE, mcp=tools, limits=patient)


def padded(document, size):
    """As JSON of exactly that size, by stretching the text PAD."""
    encoded = json.dumps(document).encode()
    return encoded.replace(b"PAD", b"x" * (size - len(encoded) + 3))


@pytest.mark.long
def test_policy_bytes(sidecar):
    def load(content):
        draft = sidecar.folder / "draft"
        draft.write_text(content)
        draft.rename(sidecar.policy_folder / "large.yaml")

    def refusals():
        return sidecar.log().count("limits.policy_bytes")

    head = "version: 1\nname: large\nworkflows: [large]\nallow: []\n#"
    load(head.ljust(MIB, "#"))
    eventually(lambda: sidecar.http.post("/v1/runs", json={"workflow": "large"}).is_success)
    load(head.ljust(MIB + 1, "#"))
    eventually(lambda: refusals() == 1)
    doublings = "".join(f"  - &a{n + 1} [*a{n}, *a{n}]\n" for n in range(24))
    load(f"{head}\nignore:\n  - &a0 [notes.text]\n{doublings}")
    eventually(lambda: refusals() == 2)
    assert sidecar.metric("statewatch_policies_stale") == 1
    assert sidecar.finish(sidecar.open("large"))["policies"] == ["large"]


@pytest.mark.parametrize("chunked", [False, True])
def test_api_body_bytes(sidecar, chunked):
    def post(size):
        body = padded({"workflow": "support", "params": {"note": "PAD"}}, size)
        return sidecar.http.post("/v1/runs", content=[body] if chunked else body, headers=JSON)

    assert sidecar.finish(post(4 * MIB).json()["id"])["verdict"] == "fail"
    response = post(4 * MIB + 1)
    assert response.status_code == 413
    assert "limits.api_body_bytes" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "limit"), [("/v1/runs", "api_body_bytes"), ("/mcp/tools", "mcp_message_bytes")]
)
def test_a_body_larger_than_the_memory_is_not_kept(sidecar, path, limit):
    response = sidecar.http.post(path, content=(b" " * MIB for _ in range(600)), headers=JSON)
    assert response.status_code == 413 and f"limits.{limit}" in response.text


def test_mcp_message_bytes_from_the_agent(sidecar):
    client = Mcp(sidecar, "tools")
    message = client.calling("say", text="heard", filler="PAD")
    assert text(client.post(padded(message, 16 * MIB)).json()["result"]) == "heard"
    response = client.post(padded(message, 16 * MIB + 1))
    assert response.status_code == 413 and "limits.mcp_message_bytes" in response.text


def test_mcp_message_bytes_from_the_server(sidecar):
    client = Mcp(sidecar, "tools")
    fitting = 16 * MIB - 200  # the rest is for the envelope, whose id is the relay's
    assert len(text(client.call("big", size=fitting))) == fitting
    result = client.call("big", size=16 * MIB)
    assert result["isError"] and "limits.mcp_message_bytes" in text(result)
    assert text(client.call("say", text="still here")) == "still here"


def test_sql_message_bytes(sidecar):
    too_long = Limits().sql_message_bytes + 1
    with socket.create_connection(("127.0.0.1", sidecar.pg_port), timeout=30) as raw:
        startup = (3 << 16).to_bytes(4) + b"user\0agent\0\0"
        raw.sendall((len(startup) + 4).to_bytes(4) + startup + b"Q" + too_long.to_bytes(4))
        assert b"limits.sql_message_bytes" in raw.makefile("rb").read()
    with sidecar.connect() as connection:
        large = bytes(63 * MIB)
        assert connection.execute("select length(%b)", [large]).fetchone() == (len(large),)


@pytest.mark.long
def test_run_records(sidecar):
    def insert(connection, run, count):
        connection.execute(
            "insert into notes select -n, %s from generate_series(1, %s) n", [run, count]
        )

    run = sidecar.open()
    with sidecar.connect(run) as connection:
        assert "limits.run_records" in refused(insert, connection, run, 100_001)
        insert(connection, run, 100_000)
        assert "limits.run_records" in refused(write, sidecar, run, "one more", 1)
        connection.execute("update notes set text = 'no new record' where id = -1")
    judged = sidecar.finish(run)
    assert (judged["verdict"], len(judged["changes"])) == ("pass", 100_000)
    assert saved(sidecar, run) == 100_000


def test_held_transactions(sidecar):
    runs = [sidecar.open("whole") for _ in range(20)]
    for gap, run in enumerate(runs, 10):
        write(sidecar, run, gap=gap)
    assert sidecar.metric("statewatch_held_transactions") == 20
    for more in ({"workflow": "whole"}, {"workflow": "support", "rehearse": True}):
        response = sidecar.http.post("/v1/runs", json=more)
        assert response.status_code == 429 and "limits.held_transactions" in response.text
    assert sidecar.finish(sidecar.open())["ending"] == "completed"

    assert sidecar.finish(runs.pop())["committed"]
    runs.append(sidecar.open("whole"))
    assert all(sidecar.finish(run)["committed"] for run in runs)
    assert sidecar.metric("statewatch_held_transactions") == 0


@pytest.mark.long
def test_label_values(sidecar):
    for number in range(110):
        sidecar.finish(sidecar.open(model=f"model-{number}"))
    assert sidecar.metric("statewatch_runs_total", model="model-95") == 1
    assert sidecar.metric("statewatch_runs_total", model="model-100") == 0
    assert sidecar.metric("statewatch_runs_total", model="other") >= 10


@pytest.mark.parametrize(
    ("rows", "width"), [pytest.param(600_000, 40, marks=pytest.mark.long), (1000, 68_000)]
)
@pytest.mark.long
def test_commit_bytes(sidecar, rows, width):
    insert = (
        "insert into notes select -1000000 - n, %s, repeat('x', %s) from generate_series(1, %s) n"
    )
    run = sidecar.open()
    with sidecar.connect(run) as connection:
        assert "limits.commit_bytes" in refused(connection.execute, insert, [run, width, rows])
        connection.execute(insert.replace("-1000000", f"-1000000 - {rows}"), [run, width, 950])
    assert saved(sidecar, run) == 950
    sidecar.finish(run, "error")
