"""Listing and answering requests for approval, over a connection from `reading.connect`."""

from datetime import datetime
from typing import Literal, NamedTuple

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, Conflict, NotFound
from statewatch.core.model import Decision
from statewatch.ledger.decoding import decode_decision
from statewatch.ledger.format import label
from statewatch.ledger.reading import SyncConnection

ApprovalState = Literal["pending", "approved", "denied", "used", "expired"]


class ApprovalRequest(NamedTuple):
    id: str
    state: ApprovalState
    agent: str
    run: str  # that asked
    workflow: str
    policy: str
    rule: str
    summary: str
    requested_at: datetime
    expires_at: datetime  # of the request or, once there is one, of its answer
    decided_at: datetime | None
    decided_by: str | None
    reason: str | None
    used_by: str | None  # the run that spent the yes


_STATE = """
    case when state in ('pending', 'approved') and expires_at <= now() then 'expired' else state end
"""
FIELDS = ", ".join(_STATE if name == "state" else name for name in ApprovalRequest._fields)


def list_approvals(
    connection: SyncConnection, state: ApprovalState | None = "pending", limit: int = 50
) -> list[ApprovalRequest]:
    """Newest first. With no `state`, all."""
    stored = ["pending", "approved"] if state == "expired" else [state]
    condition = f"state = any (%(stored)s) and {_STATE} = %(state)s" if state else "true"
    query = f"""
        select {FIELDS} from statewatch.approvals where {condition}
        order by requested_at desc limit %(limit)s
    """
    rows = connection.execute(
        query, {"stored": stored, "state": state, "limit": limit}, prepare=False
    )
    return [ApprovalRequest(*row) for row in rows]


def get_approval(connection: SyncConnection, approval_id: str) -> ApprovalRequest:
    query = f"select {FIELDS} from statewatch.approvals where id = %s"
    row = connection.execute(query, [label(approval_id)]).fetchone()
    if row is None:
        raise NotFound(
            f"There is no approval {approval_id!r}. `statewatch approvals list` shows the ids."
        )
    return ApprovalRequest(*row)


def attempt_of(connection: SyncConnection, approval_id: str) -> Decision | None:
    """The commit or call that was held, with its rows and arguments. None once it is pruned."""
    query = "select body from statewatch.entries where ref = %s order by seq limit 1"
    row = connection.execute(query, [label(approval_id)]).fetchone()
    attempt = jsontext.loads(row[0])["data"].get("attempt") if row else None
    return decode_decision(attempt) if attempt else None


def decide(
    connection: SyncConnection, approval_id: str, *, approve: bool, by: str, reason: str | None
) -> ApprovalRequest:
    """Answer a pending request. Raises NotFound, or Conflict if it is not pending."""
    if not by.strip():
        raise BadInput("Say who is deciding: the name is empty.")
    why = (reason or "").encode(errors="backslashreplace").decode().replace("\0", "\\x00").strip()
    [(decided,)] = connection.execute(
        "select statewatch.decide_approval(%s, %s, %s, %s)",
        [label(approval_id), approve, label(by), why or None],
    )
    request = get_approval(connection, approval_id)
    if not decided and request.state == "expired":
        raise Conflict(f"Approval {request.id} has expired. A retry by the agent asks anew.")
    if not decided:
        answer = "denied" if request.state == "denied" else "approved"
        raise Conflict(f"Approval {request.id} was already {answer} by {request.decided_by!r}.")
    return request
