import json
from decimal import Decimal
from typing import NamedTuple

import pytest
from structlog.testing import capture_logs

from statewatch.cli import main
from statewatch.ledger import approvals, reading
from statewatch.ledger.checkpoints import write_key_pair
from statewatch.policy import parse_policies
from tests.ledger.recording import POLICY, WRONG, Recorder, decide, need, new_call, new_run


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def logged():
    """What the stores log, which must not mix with what a command prints."""
    with capture_logs() as lines:
        yield lines


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def start(make_app):
    """start(app, redaction, **settings) gives a started store."""
    made = []

    def start_one(app, redaction=None, **settings):
        made.append(Recorder(app, redaction, **settings))
        made[-1].start()
        return made[-1]

    yield start_one
    for recorder in made:
        recorder.stop()


@pytest.fixture
def store(app, start):
    return start(app)


@pytest.fixture
def command(monkeypatch, capsys):
    """command(*arguments) runs `statewatch` in this process, which is quicker than starting one."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["statewatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def filled(make_module_app, tmp_path_factory):
    """A closed, signed ledger with every kind of entry that a sidecar writes, and one open run."""
    app = make_module_app()
    key = tmp_path_factory.mktemp("keys") / "signing.pem"
    app.public_key = write_key_pair(key)
    store = Recorder(app, signing_key=key)
    store.start()
    store.note_policies(parse_policies([POLICY]))
    store.note_mode("observe")
    store.record(new_run("good"))
    store.record(new_run("silent", task="t-1", cost_usd=Decimal("0.5")), [WRONG])
    store.record(new_run("stopped", workflow="refund"), blocked=True)
    waiting = new_run("waiting")
    store.open_run(waiting)
    new_call(waiting, "send_email", {"to": "=cmd|' /C calc'!A0", "note": "a;@b \x1b[2J[bold]"})
    app.sql("select statewatch.seal()")  # an approval is sealed at once, and would overtake them
    asked = store.claim_approvals(waiting, decide(waiting, "held"), [need("a"), need("b")])
    with reading.connect(app.ledger_url) as connection:
        approvals.decide(connection, asked[0].id, approve=True, by="-dana", reason="=1+1")
    store.stop()
    return app
