"""Judging, from the ledger, a run whose sidecar died."""

import asyncio
import time
from collections.abc import Sequence
from itertools import chain

import structlog

from statewatch.core import sqlstates
from statewatch.core.credentials import looks_secret
from statewatch.core.errors import BadInput
from statewatch.core.model import Run, Unjudged
from statewatch.core.redaction import has_hash, is_redacted
from statewatch.policy.reader import Judgement
from statewatch.runs import endings
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun
from statewatch.runs.revival import reads_hashes, revived

log = structlog.get_logger()

_PATIENCE_SECONDS = 60
_REDACTED = Unjudged("its sidecar died, and the ledger has it redacted")


async def end_orphan(context: Context, run: Run, policy_texts: Sequence[str]) -> None:
    run.ending = "abandoned"
    judgement = Judgement(errors=list(run.errors))
    if run.per_run or run.rehearse:
        run.committed = False
        judgement.errors.append(Unjudged("its sidecar died, which rolled its transaction back"))
        await endings.return_approvals(context, run)
    elif context.feed:
        judgement.errors.append(Unjudged("its sidecar died, and with it its place in the WAL"))
    elif run.errors:
        pass  # it could not be loaded whole
    elif run.settle_seconds > context.settings.limits.lease_seconds:
        judgement.errors.append(
            Unjudged("its sidecar died, and its jobs may still be on their way")
        )
    elif _has_hashes(run):
        judgement.errors.append(_REDACTED)
    elif run.is_whole_job:
        try:
            if reads_hashes(live := revived(context, run, policy_texts)):
                judgement.errors.append(_REDACTED)
            else:
                judgement = await _judge_patiently(context, live)
        except BadInput as error:
            judgement.errors.append(Unjudged("its policies cannot be read", detail=str(error)))
        except Exception as error:  # left open, it would be the next sidecar's trouble too
            log.exception("an orphaned run could not be judged", run=run.id)
            judgement.errors.append(Unjudged(f"judging it failed ({type(error).__name__})"))
    endings.conclude(run, judgement)
    context.ended(run)


async def _judge_patiently(context: Context, live: LiveRun) -> Judgement:
    """Nobody waits for an orphan's verdict, and what killed its sidecar may not be over."""
    live.is_orphan = True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        judgement = await endings.judge_whole(context, live)
        away = any(sqlstates.is_database_away(error.sqlstate or "") for error in judgement.errors)
        if not away or time.monotonic() > deadline:
            return judgement
        await asyncio.sleep(0.5)


def _has_hashes(run: Run) -> bool:
    """Secrets are hidden unasked, and so stand in the way only of a rule that reads them."""
    cells = (
        value
        for change in run.changes
        for column, value in zip(change.table.columns, change.row, strict=True)
        if is_redacted(value) and not looks_secret(column)
    )
    return any(map(has_hash, chain(run.params.values(), run.stated_intents, cells)))
