"""What each page shows, read from the ledger."""

import shlex
import time
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple, get_args

from statewatch.console.query import PageQuery
from statewatch.console.rules import RuleTexts
from statewatch.core.documents import Document
from statewatch.core.errors import NotFound
from statewatch.core.model import Call, Decision, Run, Verdict
from statewatch.ledger import approvals, damage, index, reading, reviews, run_lists, verifying
from statewatch.ledger.reading import DecisionSummary, RunSummary, SyncConnection
from statewatch.ledger.status import chain_status
from statewatch.reliability.recorded import read_ledger
from statewatch.reliability.summary import GROUPINGS, summarize

ROWS = 50  # of a list
ATTEMPTS = 5000
VERIFIED = 1000
_INDEXING_SECONDS = 5
VERDICTS = get_args(Verdict)
REVIEW_VERDICTS = ("suspect", "error", "ok")  # the first is what the list opens with
REFUSALS = ("blocked", "would_block", "held", "error", "rolled_back")


class TimelineStep(NamedTuple):
    """A call with what was decided in it, or one decision outside any call."""

    call: Call | None
    decisions: list[Decision]


class BlockedRow(NamedTuple):
    """A decision, or else a held run that was rolled back."""

    at: datetime
    seq: int
    refusal: DecisionSummary | None = None
    rollback: RunSummary | None = None


def briefly() -> index.GoOn:
    """For indexing what is new: a page does not wait for all of it."""
    deadline = time.monotonic() + _INDEXING_SECONDS
    return lambda *_: time.monotonic() < deadline


def runs_filter(query: PageQuery) -> reading.Filter:
    return query.filter(
        silent=query.flag("silent"),
        passed=query.flag("passed"),
        unresolved=query.flag("unresolved"),
        verdict=query.choice("verdict", VERDICTS),
        rule=query.get("rule"),
        broken=query.flag("broken"),
        task=query.get("task"),
        metadata=list(filter(None, [query.get("metadata")])),
        params=list(filter(None, [query.get("param")])),
    )


def runs(connection: SyncConnection, query: PageQuery) -> Document:
    which = runs_filter(query)
    blind_spots = run_lists.blind_spots(connection, which, briefly())
    # Each of the two lists is left out while the reader pages through the other.
    before = query.before()
    only_ended = (
        before or which.unresolved or which.silent or which.passed or which.verdict or which.task
    )
    fetch_open = partial(reading.open_runs, connection, which)
    still_open = None if only_ended else query.fetched_part(fetch_open, "open", ROWS)
    only_open = still_open and still_open.earlier
    ended = [] if only_open else reading.list_runs(connection, which, ROWS + 1, before)
    last = ended[ROWS - 1] if len(ended) > ROWS else None
    return {
        "blind_spots": blind_spots,
        "still_open": still_open,
        "runs": ended[:ROWS],
        "older": last and last.ended_at and query.link_before(last.ended_at, last.seq),
    }


def run(connection: SyncConnection, query: PageQuery) -> Document:
    found, doubts = load(connection, query.id)
    return {
        "run": found,
        "doubts": doubts,
        "undo_command": _undo_command(found.id),
        "rules": RuleTexts(reading.policy_texts(connection, found), found.request),
        "requests": approvals.requests_of(connection, found.decisions),
        "findings": query.part(found.findings, "findings", ROWS),
        "changes": query.part(list(found.changes), "changes", ROWS),
        "said": query.part(found.messages, "dialogue", 2 * ROWS),
        "steps": query.part(_steps(found), "steps", ROWS),
    }


def _undo_command(run_id: str) -> str:
    urls = '--ledger "$LEDGER_URL" --database "$OWNER_URL"'
    return f"statewatch runs undo {shlex.quote(run_id)} {urls}"


def reviewed(connection: SyncConnection, query: PageQuery) -> Document:
    which = query.filter(review=query.choice("review", REVIEW_VERDICTS) or REVIEW_VERDICTS[0])
    found = reading.list_runs(connection, which, ROWS + 1, query.before())
    last = found[ROWS - 1] if len(found) > ROWS else None
    return {
        "rows": [(each, reviews.latest(connection, each.id)) for each in found[:ROWS]],
        "older": last and last.ended_at and query.link_before(last.ended_at, last.seq),
    }


def blocked(connection: SyncConnection, query: PageQuery) -> Document:
    which = query.filter(rule=query.get("rule"))
    chosen, before = query.choice("decision", REFUSALS), query.before()
    rows = []
    if chosen != "rolled_back":
        refusals = reading.list_refusals(
            connection, replace(which, decision=chosen), ROWS + 1, before
        )
        rows += [BlockedRow(each.at, each.seq, refusal=each) for each in refusals]
    if chosen in (None, "rolled_back"):
        undone = reading.list_runs(connection, replace(which, rolled_back=True), ROWS + 1, before)
        rows += [BlockedRow(e.ended_at or e.started_at, e.seq, rollback=e) for e in undone]
    rows.sort(key=lambda row: (row.at, row.seq), reverse=True)
    last = rows[ROWS - 1] if len(rows) > ROWS else None
    return {"rows": rows[:ROWS], "older": last and query.link_before(last.at, last.seq)}


def decision(connection: SyncConnection, query: PageQuery) -> Document:
    owner, doubts = load(connection, query.get("run") or "")
    found = next((each for each in owner.decisions if each.id == query.id), None)
    if not found:
        raise NotFound(" ".join([f"Run {owner.id!r} has no decision {query.id!r}.", *doubts]))
    return {
        "run": owner,
        "doubts": doubts,
        "decision": found,
        "rules": RuleTexts(reading.policy_texts(connection, owner), owner.request),
        "requests": approvals.requests_of(connection, [found]),
        "findings": query.part(found.findings, "findings", ROWS),
        "changes": query.part(found.changes, "changes", ROWS),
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
    return {"report": report}


def chain(connection: SyncConnection, query: PageQuery) -> Document:
    return {
        "status": chain_status(connection),
        "verified": VERIFIED,
        "losses": query.fetched_part(partial(damage.list_losses, connection), "losses", ROWS),
        "check": verifying.verify_ledger(connection, last=VERIFIED),
    }


def load(connection: SyncConnection, run_id: str) -> damage.SalvagedRun:
    if found := damage.salvage_run(connection, run_id):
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
