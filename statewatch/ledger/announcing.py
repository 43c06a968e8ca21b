"""Telling `alarms.webhook` of each run that joins the queue.

The work is found in the ledger, so that a run's ending waits for nothing, an agent's sidecars share
it, and the death of one loses none.
"""

import asyncio
from contextlib import suppress
from functools import partial
from urllib.parse import quote, urlsplit

from statewatch.config.settings import Alarms
from statewatch.config.units import is_http_url
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput, Unavailable
from statewatch.ledger.filters import IS_UNRESOLVED
from statewatch.ledger.format import label
from statewatch.ledger.link import LedgerLink
from statewatch.ledger.webhook import Webhook

_POLL_SECONDS = 1
_WORDS = {
    "silent_failure": "a run failed silently",
    "abandoned_failure": "an abandoned run failed",
    "suspect_run": "a run is suspect",
}
_FIELDS = ("event", "raised_by", "run", "agent", "workflow", "verdict", "kinds", "ended_at")
# A claim outlasts all the tries of one sending. If they fail, its end brings the next round. The
# hour ends those rounds, and keeps a webhook that is new from being told the whole past.
_CLAIM = f"""
    with due as materialized (
        select run from statewatch.alarms
        where {IS_UNRESOLVED} and agent = %s and announce_at <= now()
            and raised_at > now() - interval '1 hour'
        order by raised_at limit %s for update skip locked
    ), claimed as (
        update statewatch.alarms set announce_at = now() + interval '1 minute'
        where run = any (array(select run from due)) returning seq, cause, raised_by
    )
    select cause, raised_by, run, agent, workflow, verdict, coalesce(kinds, '{{}}'), at
    from claimed join statewatch.entries using (seq) order by seq
"""
_TOLD = "update statewatch.alarms set announce_at = null where run = %s"


class Announcer:
    def __init__(self, settings: Alarms, link: LedgerLink, agent: str) -> None:
        """Raises BadInput."""
        self._link, self._agent = link, label(agent)
        self._console = settings.console_url and _checked_console(settings.console_url)
        url = settings.webhook
        self._webhook = Webhook(url.get_secret_value(), "alarms.webhook") if url else None

    @property
    def is_on(self) -> bool:
        return self._webhook is not None

    async def keep_announcing(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(Unavailable):  # the store reports an outage
                await self._announce_due()

    async def close(self) -> None:
        """Announces the runs that ended last, since this may be the agent's last sidecar."""
        if self._webhook:
            with suppress(Unavailable):
                await self._announce_due()
            await self._webhook.close()

    async def _announce_due(self) -> None:
        assert self._webhook, "nothing is announced without one"
        for row in await self._link.rows(_CLAIM, [self._agent, self._webhook.room]):
            facts = dict(zip(_FIELDS, row, strict=True))
            run_id = facts["run"]
            self._webhook.announce(self._event(facts), partial(self._mark_told, run_id), run=run_id)

    def _event(self, facts: Document) -> Document:
        """It names the rules, and leaves out the findings' messages, which quote rows."""
        run_id = quote(facts["run"], safe="")
        url = f"{self._console}/runs/{run_id}" if self._console else None
        text = f"statewatch: {_WORDS[facts['event']]}: {url or run_id}"
        return {**facts, "text": text, "url": url}

    async def _mark_told(self, run_id: str) -> None:
        while True:  # or it would be sent again once the ledger is back
            try:
                await self._link.rows(_TOLD, [run_id])
                return
            except Unavailable:
                await asyncio.sleep(_POLL_SECONDS)


def _checked_console(url: str) -> str:
    if not is_http_url(url) or "@" in urlsplit(url).netloc or not set(url).isdisjoint("?# "):
        raise BadInput(
            "alarms.console_url must be the console's address, such as https://statewatch.example, "
            "without a login or a query."
        )
    return url.rstrip("/")
