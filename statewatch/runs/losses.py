"""Noticing that PostgreSQL has forgotten commits which it had confirmed.

A failover to a standby that lags, a restore, or a crash without `synchronous_commit` can do that.
Each of them breaks every connection, so nothing is lost while one from before a run still answers.
And a commit is one with its ledger entry, so otherwise the entries tell what is left.
"""

from statewatch.core.errors import Unavailable
from statewatch.core.model import Unjudged
from statewatch.core.sqlstates import CONNECTION_FAILURE
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun

_SOME_COMMITS_LOST = Unjudged("PostgreSQL has lost commits of this run in a failover or a restore")
ALL_COMMITS_LOST = Unjudged(f"{_SOME_COMMITS_LOST.message}, and none is left")
_UNCONFIRMED = Unjudged(
    "PostgreSQL is out of reach, so nobody knows whether it still has this run's commits",
    sqlstate=CONNECTION_FAILURE,
)


async def lost_commits(context: Context, live: LiveRun) -> Unjudged | None:
    """Why the run cannot be judged by the commits that this sidecar remembers."""
    made = sum(each.committed and each.subject == "commit" for each in live.run.decisions)
    if not made or live.is_orphan:  # which is known from the ledger alone
        return None
    if await context.database.has_been_up_since(live.began):
        return None
    try:
        left = await context.store.count_commits(live.run.id)
    except Unavailable:
        return _UNCONFIRMED
    if not left:
        return ALL_COMMITS_LOST
    return _SOME_COMMITS_LOST if left < made else None
