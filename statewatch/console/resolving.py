"""The queue of runs that wait for a person, resolving one, and making a test case of one."""

from typing import cast, get_args

import structlog

from statewatch.authoring.transcribing import transcribe
from statewatch.console.browser import Form
from statewatch.console.pages import ROWS
from statewatch.console.query import PageQuery
from statewatch.console.rendering import link
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput
from statewatch.core.model import REVIEWER, ResolvedAs
from statewatch.ledger import alarms, resolutions, reviews
from statewatch.ledger.reading import SyncConnection
from statewatch.reliability.false_alarms import shares

_ALARMS = 20  # on a page of the queue, each with its form


def queue(connection: SyncConnection, query: PageQuery) -> Document:
    found = alarms.list_unresolved(connection, _ALARMS + 1, query.before())
    last = found[_ALARMS - 1].run if len(found) > _ALARMS else None
    suspect = (each.run.id for each in found[:_ALARMS] if REVIEWER in each.raised_by)
    tally = alarms.tally(connection)
    return {
        "waiting": found[:_ALARMS],
        "reviews": {run_id: reviews.latest(connection, run_id) for run_id in suspect},
        "older": last and last.ended_at and query.link_before(last.ended_at, last.seq),
        "unresolved": tally.unresolved,
        "shares": query.part(shares(tally.by_name), "shares", ROWS),
    }


def case(connection: SyncConnection, query: PageQuery) -> Document:
    return {"yaml": transcribe(connection, query.id).yaml}


def resolve(connection: SyncConnection, query: PageQuery, form: Form, name: str) -> str:
    if form.get("outcome") not in get_args(ResolvedAs):
        raise BadInput("Resolve it as fixed, false-alarm or accepted.")
    seen = form.get("seen", "")
    made = resolutions.resolve(
        connection,
        query.id,
        cast(ResolvedAs, form["outcome"]),
        by=name,
        reason=form.get("reason", ""),
        mistaken=[text for field, text in form.items() if field.startswith("mistaken_")],
        seen=int(seen) if seen.isdecimal() and len(seen) < 10 else None,
    )
    structlog.get_logger().info("run resolved", run=query.id, outcome=made.outcome, by=name)
    if "from_queue" in form:
        return link("/", before=form.get("before"))
    return link("/runs", query.id) + "#resolution"
