"""The queue of requests for approval, one request's page, and answering it."""

from functools import partial

import structlog

from statewatch.console.browser import Form
from statewatch.console.pages import ROWS
from statewatch.console.query import PageQuery
from statewatch.console.rendering import link
from statewatch.console.rules import RuleTexts
from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput, Conflict
from statewatch.ledger import approvals, damage, reading
from statewatch.ledger.approvals import ApprovalRequest, HeldAttempt
from statewatch.ledger.reading import SyncConnection

_REQUESTS = 20  # on a page of the queue, each with its rows
_BRIEF_ROWS, _BRIEF_CHARACTERS = 3, 2000  # the most that can be answered from the queue
_ASKED_ROWS = 1000  # on a page; only the last page has Approve


def queue(connection: SyncConnection, query: PageQuery) -> Document:
    fetch_pending = partial(approvals.list_approvals, connection, "pending")
    pending = query.fetched_part(fetch_pending, "waiting", _REQUESTS)
    attempts = {each.id: approvals.attempt_of(connection, each) for each in pending.shown}
    return {
        "pending": pending,
        "attempts": attempts,
        "brief": {key for key, attempt in attempts.items() if attempt and _is_brief(attempt)},
        "closed": query.fetched_part(partial(approvals.list_closed, connection), "closed", ROWS),
    }


def approval(connection: SyncConnection, query: PageQuery) -> Document:
    request = approvals.get_approval(connection, query.id)
    attempt = approvals.attempt_of(connection, request)
    asker = damage.salvage_run(connection, request.run)
    return {
        "request": request,
        "attempt": attempt,
        "rehearse": bool(asker and asker.run.rehearse),
        "rules": RuleTexts(reading.policy_texts(connection, asker.run) if asker else {}, None),
        "asked": query.part(attempt.asked if attempt else (), "changes", _ASKED_ROWS),
        "others": query.part(attempt.others if attempt else (), "others", ROWS),
    }


def answer(connection: SyncConnection, query: PageQuery, form: Form, name: str) -> str:
    if form.get("answer") not in ("approve", "deny"):
        raise BadInput("The answer must be approve or deny.")
    approve, reason = form["answer"] == "approve", form.get("reason", "").strip()
    if not reason:
        raise BadInput("Give a reason: it is recorded with your name.")
    try:
        approvals.decide(connection, query.id, approve=approve, by=name, reason=reason)
    except Conflict:
        # A double click sends the form twice, and the browser shows what came of the second.
        if _answer_of(approvals.get_approval(connection, query.id)) != (approve, name, reason):
            raise
    else:
        log = structlog.get_logger()
        log.info("approval decided", approval=query.id, answer=form["answer"], by=name)
    return link("/approvals", query.id)


def _answer_of(request: ApprovalRequest) -> tuple[bool, str | None, str | None]:
    return request.state != "denied", request.decided_by, request.reason


def _is_brief(attempt: HeldAttempt) -> bool:
    """Whether all that the answer covers fits the queue, uncut."""
    if len(attempt.asked) > _BRIEF_ROWS:
        return False
    call = attempt.decision.call if attempt.decision.subject == "call" else None
    covered = [call and call.arguments, *((each.before, each.after) for each in attempt.asked)]
    return len(jsontext.dumps(covered)) <= _BRIEF_CHARACTERS
