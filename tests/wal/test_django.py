"""An unchanged Django backend that serves people too, watched by scope."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from statewatch.database.cluster import free_port
from tests.deployment.programs import output, running
from tests.support.sidecar import eventually, statewatch
from tests.wal.support import init

pytestmark = [pytest.mark.long, pytest.mark.by_version]

MANAGE = (sys.executable, Path(__file__).parent / "backend/manage.py")
POLICY = """
version: 1
name: cancellation
workflows: [cancellation]
params: {customer_id: bigint, order_id: bigint}
settle_seconds: 5
ignore: ["*.updated_at"]
scope:
  - {table: shop_order, where: new.customer_id = :customer_id}
  - {table: shop_refund, where: new.customer_id = :customer_id}
expect:
  - {name: cancelled, table: shop_order, where: new.id = :order_id, values: {status: cancelled}}
  - name: refunded
    table: shop_refund
    op: insert
    where: new.order_id = :order_id
    values: {amount: 19.90}
"""


class Visitor:
    """Each request goes to the next replica, as from a load balancer, and has to succeed."""

    def __init__(self, replicas):
        self._replicas = itertools.cycle(replicas)
        self._http = httpx.Client(trust_env=False, timeout=60)

    def post(self, path, **form):
        return self._http.post(next(self._replicas) + path, data=form).raise_for_status().json()

    def customer_with_orders(self, name, item):
        customer = self.post("/customers", name=name)["id"]
        orders = [self.post(f"/customers/{customer}/orders", item=item)["id"] for _ in range(2)]
        return customer, *orders


@contextmanager
def backend(app, folder):
    """Two replicas, whose URLs it gives, and a worker."""
    env = {**os.environ, "DATABASE_URL": app.owner_url}
    for arguments in (["migrate"], ["migrate", "--run-syncdb"]):
        output(*MANAGE, *arguments, env=env)
    with ExitStack() as stack:
        worker = subprocess.Popen([*MANAGE, "pay_refunds"], env=env)
        stack.callback(worker.wait)
        stack.callback(worker.kill)
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        for address in addresses:
            command = (*MANAGE, "runserver", "--noreload", address)
            stack.enter_context(
                running(folder / address, *command, env=env, ready=f"http://{address}")
            )
        yield [f"http://{address}" for address in addresses]
        assert worker.poll() is None


@contextmanager
def people(replicas):
    """Gives the list of their visits so far. Leaving the block raises what a request met."""
    stop, visits = threading.Event(), []

    def visit():
        visitor = Visitor(replicas)
        while not stop.wait(0.05):
            _, order, _ = visitor.customer_with_orders("A person", "a private matter")
            visits.append(visitor.post(f"/orders/{order}/cancel"))

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(visit) for _ in range(3)]
        try:
            yield visits
        finally:
            stop.set()
            for thread in threads:
                thread.result()


def start_run(sidecar, replicas, deed):
    """The agent is asked to cancel a customer's first order."""
    tools = Visitor(replicas)
    customer, first, second = tools.customer_with_orders("A caller", "a lamp")
    run = sidecar.open("cancellation", params={"customer_id": customer, "order_id": first})
    paths = {
        "right": [f"/orders/{first}/cancel"],
        "omission": [],
        "wrong order": [f"/orders/{second}/cancel"],
        "both orders": [f"/orders/{first}/cancel", f"/orders/{second}/cancel"],
    }
    for path in [f"/orders/{first}", *paths[deed]]:
        call = sidecar.post(f"/v1/runs/{run}/calls", tool="backend", arguments={"path": path})
        tools.post(path)
        sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
    return run


def outcome(run):
    return run["verdict"], run["silent"], {finding["kind"] for finding in run["findings"]}


def test_the_agents_runs_are_judged_and_no_person_notices(make_app, serve, tmp_path):
    app = make_app(install=False)
    wanted = {
        "right": ("pass", False, set()),
        "omission": ("fail", True, {"missing"}),
        "wrong order": ("fail", True, {"missing", "extra"}),
        "both orders": ("fail", True, {"extra"}),
    }
    with backend(app, tmp_path) as replicas, people(replicas) as visits:

        def people_go_on():
            so_far = len(visits)
            eventually(lambda: len(visits) >= so_far + 5)

        people_go_on()
        init(app)
        app.let_replicate()
        app.install_ledger()
        sidecar = serve(app, POLICY, limits={"lease_seconds": 10})

        deeds = [*wanted, "right", "right"]
        with ThreadPoolExecutor(len(deeds)) as pool:
            runs = list(pool.map(lambda d: sidecar.finish(start_run(sidecar, replicas, d)), deeds))
        assert list(map(outcome, runs)) == [wanted[deed] for deed in deeds]
        changes = {(change["table"], change["attributed"]) for change in runs[0]["changes"]}
        assert changes == {("shop_order", "scope"), ("shop_refund", "scope")}

        interrupted = start_run(sidecar, replicas, "right")
        assert len(app.slots()) == 1
        sidecar.process.kill()
        eventually(lambda: not app.slots())
        people_go_on()

        sidecar.start()
        assert outcome(sidecar.finish(start_run(sidecar, replicas, "right"))) == wanted["right"]
        assert eventually(lambda: sidecar.get(interrupted).get("verdict"), 60) == "error"
        sidecar.stop()
        eventually(lambda: not app.slots())
        init(app, "--remove")
        people_go_on()

    exported = statewatch("audit", "export", "--ledger", app.ledger_url, check=True).stdout
    assert "a lamp" in exported and "a private matter" not in exported
