"""Writes the folder that the tests beside this file read, with the code of a release.

Copy tests/released into a checkout of the release, and there run `python -m tests.released.record`.
What a release has written is never edited or written again.
"""

import json
import re
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import psycopg

from statewatch.database.cluster import Cluster
from tests.released import surface
from tests.released.shop import (
    RELEASE,
    ask_ledger,
    change_address,
    console,
    dump,
    empty_database,
    open_return,
    output,
    refund,
    serving,
    use_tool,
)
from tests.runs.shop import call, write
from tests.support.sidecar import eventually

ROWS = """
insert into orders (id) select generate_series(1, 30);
insert into stock values ('lamp', 3);
insert into customers values (1, null), (2, null), (3, null);
"""


def hold_refund(sidecar, run, order):
    open_return(sidecar, run, order)
    return re.search(r"approval ([\w-]+)", refund(sidecar, run, order, 600))[1]


def plain_runs(sidecar):
    open_return(sidecar, "plain", 1, task="return-a-lamp", model="some-model")
    refund(sidecar, "plain", 1, "25.50")
    sidecar.finish("plain", reply="You have been refunded.", cost_usd=0.0125)
    sidecar.finish(open_return(sidecar, "silent", 2, status="lost", task="return-a-lamp"))
    sidecar.finish(open_return(sidecar, "rehearsed", 3, rehearse=True))

    open_return(sidecar, "blocked", 4)
    assert refund(sidecar, "blocked", 4, 901)
    assert use_tool(sidecar, "blocked", "send_mail", "select", to="everyone")
    sidecar.finish("blocked", "handoff")

    open_return(sidecar, "whole", 5, "whole_return")
    refund(sidecar, "whole", 5, 10)
    sidecar.finish("whole")
    sidecar.finish(open_return(sidecar, "rolled-back", 6, "whole_return"))

    sidecar.open("return", id="late-param")
    assert write(sidecar, "late-param", "update orders set status = 'returned' where id = 7")
    sidecar.http.patch("/v1/runs/late-param", json={"params": {"order_id": 7}}).raise_for_status()
    sidecar.finish("late-param", "truncated")

    expect = [{"table": "orders", "op": "delete", "key": {"id": 8}}]
    sidecar.open("contact", id="own-expect", expect=expect, params={"email": "a"})
    write(sidecar, "own-expect", "delete from orders where id = 8")
    sidecar.finish("own-expect")

    change_address(sidecar, "redacted", 1)
    sidecar.open("contact", id="probed")
    call(sidecar, "set_lead", {"id": 1, "stage": "lost"}, "probed")
    sidecar.finish("probed")
    write(sidecar, None, "update orders set updated_at = '2026-01-02 03:04:05+00' where id = 9")


def approvals(sidecar):
    """Each run is named for the state in which it leaves its request."""
    answers = {"pending": None, "approved": "approve", "denied": "deny", "used": "approve"}
    for order, (run, answer) in enumerate(answers.items(), 11):
        approval = hold_refund(sidecar, run, order)
        if answer:
            ask_ledger(sidecar.app, "approvals", answer, approval, "--by", "ops", "--reason", "Ok")
        if run == "used":
            assert refund(sidecar, run, order, 600) is None
        sidecar.finish(run)


def die_in_a_run(sidecar):
    """Leave an open run, whose last commit still waits in the inbox."""
    app = sidecar.app
    open_return(sidecar, "orphan", 16)
    eventually(lambda: ask_ledger(app, "runs", "show", "orphan")["calls"])
    with psycopg.connect(app.superuser_url) as blocker:
        blocker.execute("lock statewatch.chain")
        assert write(sidecar, "orphan", "insert into refunds values (default, 16, 5)") is None
        sidecar.process.kill()
        blocker.execute(
            "select pg_terminate_backend(pid, 5000) from pg_stat_activity "
            "where usename = 'statewatch_ledger'"
        )
    assert app.sql("select from statewatch.inbox")


def save(name, document):
    (RELEASE / name).write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def record(app, work):
    app.sql((RELEASE / "schema.sql").read_text() + ROWS)
    app.install()
    key = work / "signing.pem"
    output("audit", "keygen", key)
    shutil.copy(f"{key}.pub", RELEASE / "signing.pub")

    with serving(app, work / "first", signing_key=str(key)) as sidecar:
        sidecar.finish(open_return(sidecar, "pruned", 20))
        eventually(lambda: ask_ledger(app, "runs", "show", "pruned")["ending"])
        cutoff = datetime.now(UTC).isoformat()
        plain_runs(sidecar)
        approvals(sidecar)
        ask_ledger(app, "audit", "prune", "--before", cutoff)
    brief = {"approvals": {"expire_seconds": 1}, "limits": {"lease_seconds": 5}}
    with serving(app, work / "second", signing_key=str(key), **brief) as sidecar:
        hold_refund(sidecar, "expired", 15)
        sidecar.finish("expired")
        eventually(lambda: app.sql("select from statewatch.approvals where expires_at < now()"))
        die_in_a_run(sidecar)

    (RELEASE / "ledger.sql").write_text(dump(app))
    output("audit", "export", "--ledger", app.ledger_url, "--output", RELEASE / "export.jsonl")
    save("runs.json", ask_ledger(app, "runs", "list"))
    save("approvals.json", ask_ledger(app, "approvals", "list", "--all"))
    with serving(app, work / "third") as sidecar, console(app) as browser:
        change_address(sidecar, "again", 2)
        save("surface.json", surface.find_all(sidecar, browser, work))


if __name__ == "__main__":
    with Cluster() as cluster, tempfile.TemporaryDirectory() as work:
        record(empty_database(cluster), Path(work))
