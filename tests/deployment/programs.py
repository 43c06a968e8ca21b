"""Running the programs that tools/install/ provides, and the processes that manifests describe."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
from ruamel.yaml import YAML

from tests.support.sidecar import eventually

ROOT = Path(__file__).parents[2]
DESK = (ROOT / "statewatch/demo/desk.sql").read_text()
http = httpx.Client(trust_env=False, timeout=60)


def program(name):
    found = next(ROOT.glob(f".tools/*/bin/{name}"), None)
    assert found, f"{name} is not installed; `make programs` installs it"
    return found


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def documents(text):
    return [document for document in YAML(typ="safe").load_all(text) if document]


@contextmanager
def running(log, *command, ready, client=http, **options):
    """A server, once the URL `ready` answers."""
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)

    def answers():
        assert process.poll() is None, log.read_text()[-3000:]
        try:
            return client.get(ready).status_code < 500
        except httpx.TransportError:
            return False

    try:
        eventually(answers, 120)
        yield process
    finally:
        process.kill()
        process.wait()
