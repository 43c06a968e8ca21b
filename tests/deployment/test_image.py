"""The Dockerfile's steps and the compose file's services, run as processes: no engine is needed."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from statewatch.database.cluster import free_port
from statewatch.demo.agent import Desk
from tests.deployment.programs import ROOT, http, output, program, running
from tests.support.application import PASSWORD

pytestmark = pytest.mark.programs


def build(folder):
    """Follow the Dockerfile with its paths under `folder`, and this Python as the base image."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    text = text.replace("/opt/", f"{folder}/opt/").replace("WORKDIR /", f"WORKDIR {folder}/")
    context = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    base = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    image = {}
    for instruction, argument in (line.split(" ", 1) for line in text.splitlines() if line):
        if instruction == "RUN":
            output("sh", "-c", argument, cwd=image["WORKDIR"], env=base)
        elif instruction == "COPY" and not argument.startswith("--from"):
            *sources, target = argument.split()
            assert context.issuperset(sources)
            destination = Path(image["WORKDIR"], target)
            destination.mkdir(parents=True, exist_ok=True)
            for source in map(ROOT.joinpath, sources):
                if source.is_dir():
                    shutil.copytree(source, destination, dirs_exist_ok=True)
                else:
                    shutil.copy(source, destination)
        else:
            image[instruction] = argument
    shutil.rmtree(image["WORKDIR"])  # the last stage does not have it
    return image


@pytest.fixture(scope="module")
def compose():
    command = ["--file", ROOT / "compose.yaml", "config", "--format", "json"]
    return json.loads(output(program("docker-compose"), *command))


def test_the_stack_is_published_on_loopback_and_its_files_exist(compose, tmp_path):
    ports = [port for service in compose["services"].values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert all(Path(c["file"]).is_file() for c in compose["configs"].values() if "file" in c)
    shutil.copy(compose["configs"]["rules"]["file"], tmp_path)
    (tmp_path / "config.yaml").write_text(compose["configs"]["prometheus"]["content"])
    assert "rules found" in output(program("promtool"), "check", "config", tmp_path / "config.yaml")


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_image_installs_and_runs_the_compose_stack(compose, make_app, tmp_path):
    image = build(tmp_path)
    assert image["USER"] == "65532:65532"
    app = make_app(Path(compose["configs"]["desk"]["file"]).read_text(), install=False)
    ports = {port: free_port() for port in ("6432", "8000", "8400", "8480", "9464")}
    [policies] = compose["services"]["statewatch"]["volumes"]
    # The test's own database, and listeners on free loopback ports.
    moves = {
        "postgresql://postgres:local-password@postgres:5432/desk": app.owner_url,
        "postgresql://desk_agent:local-password@postgres:5432/desk": app.agent_url,
        "postgresql://statewatch_ledger:local-password@postgres:5432/desk": app.ledger_url,
        "postgresql://desk_agent@127.0.0.1:6432/desk": (
            f"postgresql://{app.role}@127.0.0.1:{ports['6432']}/{app.name}"
        ),
        "desk=http://127.0.0.1:8000/mcp": f"desk=http://127.0.0.1:{ports['8000']}/mcp",
        "desk_agent": app.role,
        "local-password": PASSWORD,
        "8000": str(ports["8000"]),
        policies["target"]: policies["source"],
        **{f"0.0.0.0:{port}": f"127.0.0.1:{free}" for port, free in ports.items()},
    }

    def container(name):
        service = compose["services"][name]
        command = (service.get("entrypoint") or json.loads(image["ENTRYPOINT"])) + (
            service.get("command") or []
        )
        env = {key: moves.get(value, value) for key, value in service["environment"].items()}
        assert "0.0.0.0" not in str(env)
        env["PATH"] = image["ENV"].removeprefix("PATH=").replace("$PATH", os.defpath)
        env["STATEWATCH_PG_LISTEN"] = f"127.0.0.1:{ports['6432']}"
        return [moves.get(word, word) for word in command], {"env": env, "cwd": tmp_path}

    command, options = container("init")
    output(*command, **options)
    with ExitStack() as stack:
        for name, port, path in [
            ("statewatch", "9464", "readyz"),
            ("tools", "8000", ""),
            ("console", "8480", "healthz"),
        ]:
            command, options = container(name)
            ready = f"http://127.0.0.1:{ports[port]}/{path}"
            stack.enter_context(running(tmp_path / f"{name}.log", *command, ready=ready, **options))

        url = f"http://127.0.0.1:{ports['8400']}"
        token = compose["services"]["statewatch"]["environment"]["STATEWATCH_HTTP_TOKEN"]
        headers = {"Authorization": f"Bearer {token}"}
        run = {"id": "r-1", "workflow": "delayed_delivery", "params": {"ticket_id": 11}}
        http.post(f"{url}/v1/runs", json=run, headers=headers).raise_for_status()
        desk = Desk(url, {**headers, "Statewatch-Run": "r-1"})
        assert not desk.call("update_ticket", ticket_id=11, status="solved").is_error
        judged = http.post(
            f"{url}/v1/runs/r-1/finish", json={"ending": "completed"}, headers=headers
        )
        assert judged.json()["silent"] is True
