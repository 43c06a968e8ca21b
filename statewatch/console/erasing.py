"""The page on which a run is erased."""

from collections import Counter

import structlog

from statewatch.console import pages
from statewatch.console.browser import Form
from statewatch.console.query import PageQuery
from statewatch.console.rendering import link
from statewatch.core.documents import Document
from statewatch.ledger import erasing
from statewatch.ledger.reading import SyncConnection


def page(connection: SyncConnection, query: PageQuery) -> Document:
    run = pages.load(connection, query.id).run
    counted = Counter((change.table.name, change.op) for change in run.changes)
    counts = [
        {"table": table, "op": op, "records": n} for (table, op), n in sorted(counted.items())
    ]
    return {"run": run, "counts": counts, "may": erasing.may_erase(connection)}


def erase(connection: SyncConnection, query: PageQuery, form: Form, name: str) -> str:
    connection.execute("set statement_timeout = 0")  # a large ledger takes long to sample anew
    erasing.erase(connection, [query.id], by=name, reason=form.get("reason", ""))
    structlog.get_logger().info("run erased", run=query.id, by=name)
    return link("/runs", query.id)
