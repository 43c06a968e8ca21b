"""What each page shows, read from the ledger."""

from collections import defaultdict
from typing import NamedTuple, get_args

from statewatch.console.query import PageQuery
from statewatch.console.rules import RuleTexts
from statewatch.core.documents import Document
from statewatch.core.errors import NotFound
from statewatch.core.model import Call, Decision, Run, Verdict
from statewatch.ledger import approvals, reading, verifying
from statewatch.ledger.reading import SyncConnection
from statewatch.reliability.recorded import read_ledger
from statewatch.reliability.summary import GROUPINGS, summarize

ROWS = 50  # of a list
REQUESTS = 20  # each with its diff
ATTEMPTS = 5000
VERIFIED = 1000
REFUSALS = ("blocked", "would_block", "held", "error")


class TimelineStep(NamedTuple):
    """A call with what was decided in it, or one decision outside any call."""

    call: Call | None
    decisions: list[Decision]


def runs(connection: SyncConnection, query: PageQuery) -> Document:
    which = query.filter(
        silent=query.get("silent") not in (None, "0", "false"),
        verdict=query.choice("verdict", get_args(Verdict)),
        rule=query.get("rule"),
        task=query.get("task"),
    )
    before = query.before()
    ended = reading.list_runs(connection, which, ROWS + 1, before)
    last = ended[ROWS - 1] if len(ended) > ROWS else None
    may_be_open = not (before or which.silent or which.verdict or which.task)
    return {
        "verdicts": get_args(Verdict),
        "silent": which.silent,
        "open_runs": reading.open_runs(connection, which, ROWS) if may_be_open else [],
        "runs": ended[:ROWS],
        "older": last and last.ended_at and query.link_before(last.ended_at, last.seq),
    }


def run(connection: SyncConnection, query: PageQuery) -> Document:
    found = _load(connection, query.id)
    return {
        "run": found,
        "rules": RuleTexts(reading.policy_texts(connection, found), found.request),
        "findings": query.part(found.findings, "findings", ROWS),
        "changes": query.part(list(found.changes), "changes", ROWS),
        "steps": query.part(_steps(found), "steps", ROWS),
    }


def blocked(connection: SyncConnection, query: PageQuery) -> Document:
    which = query.filter(rule=query.get("rule"), decision=query.choice("decision", REFUSALS))
    rows = reading.list_refusals(connection, which, ROWS + 1, query.before())
    last = rows[ROWS - 1] if len(rows) > ROWS else None
    return {
        "decisions": REFUSALS,
        "refusals": rows[:ROWS],
        "older": last and query.link_before(last.decision.at, last.seq),
    }


def decision(connection: SyncConnection, query: PageQuery) -> Document:
    owner = _load(connection, query.get("run") or "")
    found = next((each for each in owner.decisions if each.id == query.id), None)
    if not found:
        raise NotFound(f"Run {owner.id!r} has no decision {query.id!r}.")
    return {
        "run": owner,
        "decision": found,
        "rules": RuleTexts(reading.policy_texts(connection, owner), owner.request),
        "findings": query.part(found.findings, "findings", ROWS),
        "changes": query.part(found.changes, "changes", ROWS),
    }


def queue(connection: SyncConnection, query: PageQuery) -> Document:
    pending = query.part(approvals.list_approvals(connection, limit=1000), "waiting", REQUESTS)
    recent = approvals.list_approvals(connection, None, pending.total + ROWS)
    return {
        "pending": pending,
        "attempts": {each.id: approvals.attempt_of(connection, each.id) for each in pending.shown},
        "answered": [each for each in recent if each.state != "pending"][:ROWS],
    }


def approval(connection: SyncConnection, query: PageQuery) -> Document:
    request = approvals.get_approval(connection, query.id)
    attempt = approvals.attempt_of(connection, request.id)
    asker = reading.load_run(connection, request.run)
    return {
        "request": request,
        "attempt": attempt,
        "rules": RuleTexts(reading.policy_texts(connection, asker) if asker else {}, None),
        "changes": query.part(attempt.changes if attempt else (), "changes", ROWS),
    }


def reliability(connection: SyncConnection, query: PageQuery) -> Document:
    grouping = GROUPINGS[query.choice("by", GROUPINGS) or "model"]
    attempts = read_ledger(connection, query.filter(), query.get("model"), newest=ATTEMPTS)
    report = summarize(attempts, grouping)
    if len(attempts) == ATTEMPTS:
        report["notes"].append(
            f"This page covers the newest {ATTEMPTS:,} attempts that the filters select. "
            "`statewatch report` covers all."
        )
    return {"report": report, "groupings": GROUPINGS}


def chain(connection: SyncConnection, query: PageQuery) -> Document:
    return {
        "status": reading.chain_status(connection),
        "verified": VERIFIED,
        "check": verifying.verify_ledger(connection, last=VERIFIED),
    }


def _load(connection: SyncConnection, run_id: str) -> Run:
    if found := reading.load_run(connection, run_id):
        return found
    raise NotFound(f"The ledger has no run {run_id!r}. It may have been pruned.")


def _steps(found: Run) -> list[TimelineStep]:
    within: defaultdict[str, list[Decision]] = defaultdict(list)
    steps = []
    for each in found.decisions:
        if each.call:
            within[each.call.id].append(each)
        else:
            steps.append(TimelineStep(None, [each]))
    steps += [TimelineStep(call, within[call.id]) for call in found.calls]
    return sorted(steps, key=lambda s: s.call.started_at if s.call else s.decisions[0].at)
