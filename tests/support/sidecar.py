"""A real `statewatch serve` process, and ways to talk to it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psycopg
from prometheus_client.parser import text_string_to_metric_families

from statewatch.database.cluster import free_port
from tests.support.processes import start_statewatch

_TLS = httpx.create_ssl_context(trust_env=False)  # once, since it reads every root certificate


def statewatch(*arguments, env=None, cwd=None, timeout=None, check=False, **options):
    """Run the command to its end, as `subprocess.run` does."""
    if options:
        command = [sys.executable, "-m", "statewatch", *map(str, arguments)]
        options |= {"env": {**os.environ, **(env or {})}, "cwd": cwd, "timeout": timeout}
        return subprocess.run(command, capture_output=True, text=True, check=check, **options)
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        files = {"stdout": Path(out.name), "stderr": Path(err.name)}
        process = start_statewatch(arguments, env=env, cwd=cwd, **files)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(process.args, process.returncode, out.read(), err.read())
    if check:
        done.check_returncode()
    return done


def eventually(condition, seconds=30):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return value


class Sidecar:
    """`policies` are YAML texts; `config` holds keys of statewatch.yaml."""

    def __init__(self, app, folder, *policies, env=None, **config):
        self.app, self.folder, self.env = app, folder, env or {}
        self.pg_port, self.http_port, self.metrics_port = free_port(), free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.metrics_url = f"http://127.0.0.1:{self.metrics_port}"
        self.gate_url = f"postgresql://{app.role}@127.0.0.1:{self.pg_port}/{app.name}"
        self.policy_folder = folder / "policies"
        self.policy_folder.mkdir(parents=True)
        for number, text in enumerate(policies):
            (self.policy_folder / f"{number}.yaml").write_text(text)
        settings = {
            "database": app.agent_url,
            "ledger": app.ledger_url,
            "policies": [str(self.policy_folder)] if policies else [],
            "pg_listen": f"127.0.0.1:{self.pg_port}",
            "http_listen": f"127.0.0.1:{self.http_port}",
            "metrics_listen": f"127.0.0.1:{self.metrics_port}",
            **getattr(app, "settings", {}),
            **config,
        }
        self.config_file = folder / "statewatch.yaml"
        self.config_file.write_text(
            json.dumps({k: v for k, v in settings.items() if v is not None})
        )
        self.log_file = folder / "serve.log"
        self.http = httpx.Client(base_url=self.url, timeout=90, trust_env=False, verify=_TLS)
        self.process = None

    def start(self):
        self.log_file.touch()
        self.process = start_statewatch(
            ["serve", "--config", self.config_file],
            stdout=self.log_file,
            stderr=self.log_file,
            env=self.env,
        )
        eventually(self._ready, 90)
        return self

    def _ready(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.http.get(f"{self.metrics_url}/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(40)
            finally:
                self.process.kill()

    def log(self):
        return self.log_file.read_text()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def open(self, workflow="support", **body):
        """Open a run and return its id."""
        return self.post("/v1/runs", workflow=workflow, **body)["id"]

    def finish(self, run, ending="completed", **body):
        return self.post(f"/v1/runs/{run}/finish", ending=ending, **body)

    def get(self, run):
        return self.http.get(f"/v1/runs/{run}").json()

    def connect(self, run=None, autocommit=True, **options):
        """A psycopg connection through the gate, which belongs to `run` if one is given."""
        if run:
            options["options"] = f"-c statewatch.run={run}"
        return psycopg.connect(self.gate_url, autocommit=autocommit, **options)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get(f"{self.metrics_url}/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
