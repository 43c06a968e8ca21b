"""Backends that serve agents and people, and the recipes of docs/shared-backends.md."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from statewatch.database.cluster import free_port
from tests.instrument.support import (
    PROGRAMS,
    ROOT,
    instrumented,
    listening,
    notes_now,
    notes_of,
    recipe,
    slot_on,
    tags_by_text,
    web_peer,
)
from tests.mcp.support import Mcp, installed
from tests.support.sidecar import eventually

pytestmark = [pytest.mark.programs, pytest.mark.usefixtures("no_notes")]
NO_RUN_IDS = ["r'); drop table notes; --", "r*/", "-r", "r" * 129, "r-1, r-2"]
ONE_REFUND = """
version: 1
name: refunds
mode: enforce
workflows: [refund]
expect:
  - {name: refunded, table: notes, op: insert, where: "new.text like 'refund%'"}
"""


@contextmanager
def backend(command, **variables):
    """Yields a function that asks for a path, in a run's name or not, and gives the status."""
    port = free_port()
    command = [str(word).format(port=port) for word in command]
    with (
        listening(command, port, PORT=str(port), **variables),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):

        def get(path, run=None):
            return client.get(path, headers={"Statewatch-Run": run} if run else {}).status_code

        yield get


def server(words):
    program, *arguments = words.split()
    address = {"gunicorn": ["--bind=127.0.0.1:{port}"], "uvicorn": ["--port={port}"]}
    return instrumented(web_peer(program), *arguments, *address.get(program, ()))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("words", "paths"),
    [
        ("uvicorn --factory web:fastapi", ["now", "calls"]),
        long("uvicorn --factory web:fastapi", ["background", "awaits"]),
        long("uvicorn --workers=2 shop:asgi", ["now", "later", "queued", "streamed"]),
        long("gunicorn --preload --workers=2 shop:wsgi", ["now", "later", "queued", "streamed"]),
        long("gunicorn --threads=2 --workers=2 web:flask()", ["now"]),
        long("gunicorn --worker-class=gevent web:bare", ["now"]),
        long("gunicorn --worker-class=uvicorn.workers.UvicornWorker web:fastapi()", ["calls"]),
        long("python web.py", ["now"]),
    ],
)
def test_each_request_is_its_own_runs_or_nobodys(app, words, paths):
    writers = {"r-1": "r-1", "person": None, "r-2": "r-2", "forger": NO_RUN_IDS[0]}
    count = len(writers) * sum({"calls": 3, "awaits": 2}.get(path, 1) for path in paths)
    with slot_on(app) as transactions, backend(server(words), DATABASE_URL=app.owner_url) as get:
        for path in paths:
            for writer, run in writers.items():
                assert get(f"/{path}/{writer}.{path}", run) == 200
        eventually(lambda: len(app.sql("table notes")) == count)
        tags = tags_by_text(transactions())
    assert len(tags) == count
    assert tags == {text: text[:3] if text.startswith("r-") else "" for text in tags}


def test_people_never_depend_on_the_sidecar(app, serve_module):
    sidecar = serve_module(app, ONE_REFUND, unattributed="block", attribution="tagged")
    variables = {
        "DATABASE_URL": app.owner_url,
        "RECIPE": recipe("Keeping people off the gate"),
        "GATE_HOST": "127.0.0.1",
        "GATE_PORT": str(sidecar.pg_port),
    }
    with backend(server("gunicorn --workers=2 shop:wsgi"), **variables) as get:
        # A person edits while the agent's request is in flight.
        run = sidecar.open("refund")
        with ThreadPoolExecutor() as threads:
            agent = threads.submit(get, "/until/refund-1?text=address", run)
            eventually(lambda: app.sql("select from pg_locks where relation = 'notes'::regclass"))
            assert (get("/now/address"), agent.result()) == (200, 200)
        assert get("/now/not-asked-for", run) == 500
        assert get("/failing/refund-undone", run) == 500
        judged = sidecar.finish(run)
        assert (judged["verdict"], notes_of(judged)) == ("pass", ["refund-1"])

        # A job writes while the run is open; another just after it was finished.
        run = sidecar.open("refund")
        assert (get("/queued/refund-2", run), get("/queued/parcel")) == (200, 200)
        eventually(lambda: len(app.sql("table notes")) == 4)
        assert notes_of(sidecar.finish(run)) == ["refund-2"]
        run = sidecar.open("refund", settle_seconds=2.5)
        assert get("/later/refund-3", run) == 200
        judged = sidecar.finish(run)
        assert (judged["verdict"], notes_of(judged)) == ("pass", ["refund-3"])

        run = sidecar.open("refund")
        sidecar.process.kill()
        sidecar.process.wait()
        assert [get(f"/now/meanwhile-{number}") for number in range(4)] == [200] * 4
        assert get("/now/refund-4", run) == 500
    assert len(app.sql("table notes")) == 9


@pytest.mark.long
def test_a_backend_may_write_through_another_sidecars_gate(app, serve_module):
    owner, other = (serve_module(app, ONE_REFUND, attribution="tagged") for _ in range(2))
    with backend(server("python web.py"), DATABASE_URL=other.gate_url) as get:
        run = owner.open("refund")
        assert [get("/refund-1", run), get("/not-asked-for", run), get("/address")] == [
            200,
            500,
            200,
        ]
    judged = owner.finish(run)
    assert (judged["verdict"], notes_of(judged)) == ("pass", ["refund-1"])


@pytest.fixture(scope="module")
def node_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    (folder / "recipe.mjs").write_text(recipe("Node"))
    modules = folder / "node_modules"
    modules.mkdir()
    (modules / "pg").symlink_to(ROOT / ".tools/node-postgres/node_modules/pg")
    for name in ("@modelcontextprotocol", "zod"):
        (modules / name).symlink_to(installed(f"node/node_modules/{name}"))
    return [installed("node/node"), str(shutil.copy(PROGRAMS / "node_server.mjs", folder))]


def test_the_node_recipe_behind_the_gate(app, serve_module, node_server):
    sidecar = serve_module(app, attribution="tagged", mcp={"notes": {"command": node_server}})
    runs, client = [sidecar.open() for _ in range(15)], Mcp(sidecar, "notes")
    with ThreadPoolExecutor(len(runs)) as threads:  # more than the pool has connections
        list(threads.map(lambda run: client.call("note", run, text=run), runs))
    assert [notes_now(sidecar, run) for run in runs] == [[run] for run in runs]


def test_the_node_recipe_in_the_wal(app, node_server):
    command = [*node_server, "{port}"]
    with slot_on(app) as transactions, backend(command, DATABASE_URL=app.owner_url) as get:
        for number, run in enumerate(["r-1", None, *NO_RUN_IDS]):
            assert (get(f"/{number}", run), get("/read", run)) == (200, 200)
        tags = tags_by_text(transactions())
    assert tags == {"0": "r-1", **dict.fromkeys("123456", "")}


@pytest.mark.long
def test_only_a_run_id_is_taken_from_a_header(app):
    command = instrumented(sys.executable, "web.py")
    with slot_on(app) as transactions, backend(command, DATABASE_URL=app.owner_url) as get:
        for number, run in enumerate(["a:b@c.d_e-" + "f" * 118, *NO_RUN_IDS]):
            assert get(f"/{number}", run) == 200
        tags = tags_by_text(transactions())
    assert tags == {"0": "a:b@c.d_e-" + "f" * 118, **dict.fromkeys("12345", "")}
