import os
import socket
import subprocess

import pytest

from statewatch.database.cluster import free_port
from tests.mcp.support import TICKETS, command
from tests.support.sidecar import eventually


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(TICKETS)


@pytest.fixture
def fresh_tickets(app):
    app.sql("update tickets set status = 'open'")


@pytest.fixture
def go(tmp_path):
    """The file for which the work of the peer `jobs` waits."""
    yield tmp_path / "go"
    (tmp_path / "go").touch()


@pytest.fixture(scope="module")
def serve_desk(serve_module, app):
    """A sidecar in front of the desk, as `sse`, `json`, `resumable` and `stdio`."""
    started = []

    def start(*policies, **config):
        ports = {style: free_port() for style in ("sse", "json", "resumable")}
        servers = {style: {"url": f"http://127.0.0.1:{port}/mcp"} for style, port in ports.items()}
        servers["stdio"] = {"command": command("desk")}
        sidecar = serve_module(app, *policies, mcp=servers, **config)
        environment = {**os.environ, "DATABASE_URL": sidecar.gate_url}
        arguments = [*command("desk"), *map(str, ports.values())]
        started.append(subprocess.Popen(arguments, env=environment))
        eventually(lambda: all(map(listens, ports.values())), 90)
        return sidecar

    yield start
    for process in started:
        process.kill()
        process.wait()
