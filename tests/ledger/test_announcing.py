import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from statewatch.client import Client
from statewatch.core.errors import BadInput
from statewatch.core.model import Review
from statewatch.ledger import reading, resolutions, reviews
from tests.ledger.recording import POLICY
from tests.support.sidecar import eventually

SCHEMA = "create table tickets (id int primary key, status text, email text)"
UNTOLD = "select from statewatch.alarms where announce_at is not null"


@pytest.fixture
def hook():
    """It fails the first request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204 if server.bodies[1:] else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_each_run_is_announced_once_by_whichever_sidecar(make_app, serve, hook):
    app = make_app(SCHEMA)
    alarms = {
        "webhook": f"http://127.0.0.1:{hook.server_port}/s3cret",
        "console_url": "https://console.test/",
    }
    first, second = (
        serve(app, POLICY, alarms=alarms, limits={"lease_seconds": 3}) for _ in range(2)
    )

    def write(run_id, status):
        with first.connect(run_id) as agent:
            agent.execute(
                "insert into tickets select count(*), %s, 'ann@example.com' from tickets", [status]
            )

    with Client(first.url) as client:
        with client.run("support", id="silent:1") as silent:
            write("silent:1", "solved")
        for name in ("good", "suspect"):
            write(first.open(id=name), "open")
            first.finish(name)
        with reading.connect(app.ledger_url) as ledger:
            for name in ("silent:1", "suspect"):
                reviews.record(ledger, name, Review("suspect", "m", 1, 0.9))
            eventually(lambda: len(hook.bodies) >= 3)
            resolutions.resolve(ledger, "silent:1", "fixed", by="ann", reason="Reopened.")
        assert silent.get()["verdict"] == "fail" and silent.resolution["by"] == "ann"
    write(first.open(id="orphan"), "solved")
    first.process.kill()
    eventually(lambda: len(hook.bodies) >= 4 and not app.sql(UNTOLD))

    told = sorted((json.loads(body) for body in hook.bodies[1:]), key=lambda each: each["run"])
    assert [(each["event"], each["url"]) for each in told] == [
        ("abandoned_failure", "https://console.test/runs/orphan"),
        ("silent_failure", "https://console.test/runs/silent%3A1"),
        ("suspect_run", "https://console.test/runs/suspect"),
    ]
    assert told[0]["raised_by"] == ["support/stay-open"] and told[0]["url"] in told[0]["text"]
    assert not any(b"ann@" in body or b"solved" in body for body in hook.bodies)
    assert "s3cret" not in first.log() + second.log()


@pytest.mark.parametrize(
    "alarms", [{"webhook": "hooks/s3cret"}, {"console_url": "https://ann:s3cret@console.test"}]
)
def test_a_bad_address_is_refused_without_being_quoted(filled, start, alarms):
    with pytest.raises(BadInput, match=rf"alarms\.{next(iter(alarms))}") as refused:
        start(filled, alarms=alarms)
    assert "s3cret" not in str(refused.value)
