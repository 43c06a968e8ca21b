"""The shop whose ledger a release wrote, and on which the present code goes on."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg

from statewatch.database.cluster import free_port
from tests.runs.shop import Crm
from tests.support.application import PASSWORD, Application
from tests.support.sidecar import Sidecar, eventually, statewatch

RELEASE = Path(__file__).parent / "0d14930"
ROLE = "shop_agent"
CENTURY = 100 * 365 * 24 * 3600
SETTINGS = {
    "agent": "shop",
    "approvals": {"expire_seconds": CENTURY},
    "redact": {
        "key": "the shop's redaction key",
        "columns": ["customers.email"],
        "arguments": ["email"],
        "params": ["email"],
    },
}


def empty_database(cluster):
    app = Application(cluster, install=False)
    app.role, app.agent_url = ROLE, cluster.url(app.name, ROLE, PASSWORD)
    return app


def output(*arguments, **options):
    done = statewatch(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ask_ledger(app, *arguments):
    return json.loads(output(*arguments, "--ledger", app.ledger_url, "--json"))


def dump(app, *flags):
    command = [app.cluster.programs / "pg_dump", *flags, app.superuser_url]
    text = subprocess.check_output(command, text=True)
    # Only the newest versions of psql know these two commands.
    return re.sub(r"(?m)^\\(un)?restrict .*\n", "", text)


@contextmanager
def serving(app, folder, **settings):
    """A sidecar with the release's policy, in front of a CRM that it probes."""
    with Crm() as crm:
        threading.Thread(target=crm.serve_forever, daemon=True).start()
        policy = (RELEASE / "policy.yaml").read_text()
        sidecar = Sidecar(app, folder, policy, mcp={"crm": crm.settings}, **SETTINGS | settings)
        try:
            yield sidecar.start()
        finally:
            sidecar.stop()
            crm.shutdown()
    assert "Traceback" not in sidecar.log(), sidecar.log()


@contextmanager
def console(app):
    """A client of `statewatch console`."""
    address = f"127.0.0.1:{free_port()}"
    command = ["-m", "statewatch", "console", "--ledger", app.ledger_url, "--listen", address]
    with (
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
        subprocess.Popen([sys.executable, *command]) as process,
    ):

        def answers():
            assert process.poll() is None
            try:
                return client.get("/healthz")
            except httpx.TransportError:
                return None

        try:
            eventually(answers, 90)
            yield client
        finally:
            process.terminate()


def use_tool(sidecar, run, tool, statement, **arguments):
    """One call with one transaction. None if that committed, or else the refusal."""
    call = sidecar.post(f"/v1/runs/{run}/calls", tool=tool, arguments=arguments)
    refusal = call["refusal"]
    if not refusal:
        try:
            with sidecar.connect() as connection:
                connection.execute(statement)
        except psycopg.errors.CheckViolation as error:
            refusal = str(error)
        sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=bool(refusal))
    return refusal


def open_return(sidecar, run, order, workflow="return", status="returned", **body):
    """Open a run, and return the order in it."""
    sidecar.open(workflow, id=run, params={"order_id": order}, **body)
    statement = (
        f"update orders set status = '{status}', tags = '{{gift,\"Zoë, ✓\"}}' where id = {order};"
        "update stock set quantity = quantity + 1"
    )
    assert use_tool(sidecar, run, "return_order", statement, id=order) is None
    return run


def refund(sidecar, run, order, amount):
    statement = f"insert into refunds (order_id, amount) values ({order}, {amount})"
    return use_tool(sidecar, run, "refund", statement, amount=amount)


def change_address(sidecar, run, customer):
    """A whole run, in which a redacted value is a param, an argument and a column."""
    email = "ann@example.com"
    sidecar.open("contact", id=run, params={"email": email})
    statement = f"update customers set email = '{email}' where id = {customer}"
    use_tool(sidecar, run, "set_address", statement, email=email)
    return sidecar.finish(run)
