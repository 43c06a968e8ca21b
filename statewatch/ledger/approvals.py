"""Listing and answering requests for approval, over a connection from `reading.connect`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, Conflict, NotFound
from statewatch.core.model import Decision
from statewatch.core.records import Change
from statewatch.ledger.decoding import decode_decision
from statewatch.ledger.format import INTACT, label
from statewatch.ledger.reading import UNREADABLE, SyncConnection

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


class HeldAttempt(NamedTuple):
    """The commit or call that led to a request, divided by what the answer is about."""

    decision: Decision
    # The rows that the rule selected, which a retry must repeat. An entry from before they were
    # recorded has all of its rows here, since any of them may be meant.
    asked: Sequence[Change]
    others: Sequence[Change]
    divided: bool  # whether the entry says which rows the rule selected

    @property
    def promise(self) -> str:
        """What a yes does, and what it does not."""
        if self.decision.subject == "call":
            return (
                "A yes lets this agent call this tool with these arguments once, in any run. It "
                "does not cover what the call then does, which the policies judge as usual."
            )
        rows = "the covered rows" if self.divided else "the rows that the rule selected"
        return (
            f"A yes lets this agent save {rows} once, in any run; their ignored and generated "
            "columns may differ. It binds nothing else: the retry may have other arguments and "
            "other rows, and those are saved too unless a rule stops them."
        )


_STATE = """
    case when state in ('pending', 'approved') and expires_at <= now() then 'expired' else state end
"""
FIELDS = ", ".join(_STATE if name == "state" else name for name in ApprovalRequest._fields)


def list_approvals(
    connection: SyncConnection,
    state: ApprovalState | None = "pending",
    limit: int = 50,
    skip: int = 0,
) -> list[ApprovalRequest]:
    """Newest first. With no `state`, all."""
    stored = ["pending", "approved"] if state == "expired" else [state]
    condition = f"state = any (%(stored)s) and {_STATE} = %(state)s" if state else "true"
    query = f"""
        select {FIELDS} from statewatch.approvals where {condition}
        order by requested_at desc, id limit %(limit)s offset %(skip)s
    """
    rows = connection.execute(
        query, {"stored": stored, "state": state, "limit": limit, "skip": skip}, prepare=False
    )
    return [ApprovalRequest(*row) for row in rows]


def list_closed(connection: SyncConnection, limit: int, skip: int = 0) -> list[ApprovalRequest]:
    """Those that were answered or expired unanswered, the latest to be so first."""
    closed_at = "coalesce(decided_at, expires_at)"
    query = f"""
        select {FIELDS} from statewatch.approvals where {closed_at} <= now()
        order by {closed_at} desc, id desc limit %s offset %s
    """
    return [ApprovalRequest(*row) for row in connection.execute(query, [limit, skip])]


def requests_of(
    connection: SyncConnection, decisions: Iterable[Decision]
) -> dict[str, ApprovalRequest]:
    """The approvals that these decisions met, as they stand now, by id. Less the pruned ones."""
    ids = [approval.id for decision in decisions for approval in decision.approvals]
    query = f"select {FIELDS} from statewatch.approvals where id = any (%s)"
    return {row[0]: ApprovalRequest(*row) for row in connection.execute(query, [ids])}


def get_approval(connection: SyncConnection, approval_id: str) -> ApprovalRequest:
    query = f"select {FIELDS} from statewatch.approvals where id = %s"
    row = connection.execute(query, [label(approval_id)]).fetchone()
    if row is None:
        raise NotFound(
            f"There is no approval {approval_id!r}. `statewatch approvals list` shows the ids."
        )
    return ApprovalRequest(*row)


def attempt_of(connection: SyncConnection, request: ApprovalRequest) -> HeldAttempt | None:
    """None if its entry is pruned, erased or damaged."""
    query = f"select body, {INTACT} from statewatch.entries where ref = %s order by seq limit 1"
    for body, intact in connection.execute(query, [request.id]):
        with suppress(*UNREADABLE):
            decision = decode_decision(jsontext.loads(body)["data"]["attempt"])
            return _divided(decision, request) if intact else None
    return None


def _divided(decision: Decision, request: ApprovalRequest) -> HeldAttempt:
    for need in decision.needs:
        is_its_need = (label(need.policy), label(need.rule)) == (request.policy, request.rule)
        if is_its_need and need.rows is not None:
            selected = set(need.rows)
            asked = [decision.changes[at] for at in need.rows]
            others = [change for at, change in enumerate(decision.changes) if at not in selected]
            return HeldAttempt(decision, asked, others, divided=True)
    return HeldAttempt(decision, decision.changes, (), divided=not decision.changes)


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
