"""From a wrong run to a team's webhook, and by the alert's link back to that run."""

import json
import os
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from statewatch.database.cluster import free_port
from tests.deployment.programs import DESK, ROOT, http, output, program, running
from tests.deployment.test_prometheus import CONSOLE, POLICY, RULES, play
from tests.support.sidecar import eventually

pytestmark = [pytest.mark.programs, pytest.mark.long]

AGENT = "desk & co"  # which a link has to escape
TOKEN = "a-token-for-the-console-viewer"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append(json.loads(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def alertmanager(folder, address, webhook):
    """With the route that the Prometheus Operator makes of a team's AlertmanagerConfig."""
    output("bash", "tools/install-alertmanager.sh", cwd=ROOT)
    hooks = [{"url": f"http://127.0.0.1:{webhook.server_port}/"}]
    config = {
        "route": {
            "receiver": "nobody",
            "group_wait": "0s",
            "routes": [{"matchers": ['namespace="shop"'], "receiver": "shop"}],
        },
        "receivers": [{"name": name, "webhook_configs": hooks} for name in ("nobody", "shop")],
    }
    (folder / "alertmanager.yaml").write_text(json.dumps(config))
    return running(
        folder / "alertmanager.log",
        program("alertmanager"),
        f"--config.file={folder}/alertmanager.yaml",
        f"--storage.path={folder}/alerts",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
        ready=f"http://{address}/-/ready",
    )


def prometheus(folder, sidecar, alerts_to, console):
    (folder / "rules.yaml").write_text(RULES.read_text().replace(CONSOLE, f"http://{console}"))
    pod = {"targets": [f"127.0.0.1:{sidecar.metrics_port}"], "labels": {"namespace": "shop"}}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "agents", "static_configs": [pod]}],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alerts_to]}]}]},
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    return running(
        folder / "prometheus.log",
        program("prometheus"),
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
        "--rules.alert.resend-delay=1s",  # it finds Alertmanager only some seconds after its start
        ready=f"http://{address}/-/ready",
    )


def console(folder, address, ledger):
    settings = {
        "STATEWATCH_LEDGER": ledger,
        "STATEWATCH_CONSOLE_LISTEN": address,
        "STATEWATCH_CONSOLE_VIEWERS": f"viewer={TOKEN}",
    }
    return running(
        folder / "console.log",
        *(sys.executable, "-m", "statewatch", "console"),
        env={**os.environ, **settings},
        ready=f"http://{address}/healthz",
    )


def test_a_silent_failure_reaches_its_team_with_a_link_to_the_run(
    make_app, serve, webhook, tmp_path
):
    sidecar = serve(make_app(DESK), POLICY, agent=AGENT)
    alerts_address, console_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
    right, wrong = play(sidecar, 11, "hold"), play(sidecar, 13, "solved")
    with ExitStack() as stack:
        stack.enter_context(alertmanager(tmp_path, alerts_address, webhook))
        stack.enter_context(prometheus(tmp_path, sidecar, alerts_address, console_address))
        stack.enter_context(console(tmp_path, console_address, sidecar.app.ledger_url))
        message = eventually(lambda: webhook.received, 90)[0]
        [alert] = message["alerts"]
        assert message["receiver"] == "shop"
        assert alert["labels"]["alertname"] == "StatewatchSilentFailure"
        link = alert["annotations"]["runs_url"]
        page = http.get(link, headers={"Authorization": f"Bearer {TOKEN}"}).raise_for_status().text
    assert wrong["id"] in page and right["id"] not in page
