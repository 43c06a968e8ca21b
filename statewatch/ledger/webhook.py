"""Telling an outside system of something, by a POST that nothing waits for."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable

import structlog

from statewatch.config.units import is_http_url
from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput
from statewatch.ledger.approvals import ApprovalRequest

log = structlog.get_logger()

_MOST_AT_ONCE, _TRY_SECONDS, _PAUSES = 100, 5, (0, 1, 5)
OnTold = Callable[[], Awaitable[None]]


def approval_event(request: ApprovalRequest) -> Document:
    text = f"statewatch: {request.policy}/{request.rule} is waiting for approval {request.id}"
    return {"event": "approval_requested", "text": text, **request._asdict()}


class Webhook:
    """The URL is a secret, so neither it nor an error's text, which may quote it, is logged."""

    def __init__(self, url: str, setting: str) -> None:
        if not is_http_url(url):
            raise BadInput(f"{setting} must be a URL that starts with http:// or https://.")
        self._url, self._tls = url, ssl.create_default_context()
        for library in ("httpx", "httpcore"):  # they log each request's URL
            logging.getLogger(library).setLevel(logging.WARNING)
        self._sending: set[asyncio.Task[None]] = set()

    @property
    def room(self) -> int:
        """How many more events it takes now."""
        return _MOST_AT_ONCE - len(self._sending)

    def announce(self, event: Document, on_told: OnTold | None = None, **about: str) -> None:
        """Chat services show an event's `text` as markup, so it holds nothing of the agent's.

        `about` names it in the log.
        """
        if not self.room:
            log.warning("the webhook was not told", **about, reason="it is too slow")
            return
        task = asyncio.create_task(self._send(event, on_told, about))
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    async def close(self) -> None:
        if self._sending:
            for late in (await asyncio.wait(self._sending, timeout=1))[1]:
                late.cancel()

    async def _send(self, event: Document, on_told: OnTold | None, about: dict[str, str]) -> None:
        if reason := await self._post(jsontext.dumps(event)):
            log.warning("the webhook was not told", **about, reason=reason)
        elif on_told:
            await on_told()

    async def _post(self, body: bytes) -> str | None:
        """Why the last try failed, if all did."""
        import httpx  # here, since most sidecars have no webhook

        headers = {"Content-Type": "application/json"}
        async with httpx.AsyncClient(
            timeout=_TRY_SECONDS, verify=self._tls, trust_env=False
        ) as client:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                try:
                    async with (
                        asyncio.timeout(2 * _TRY_SECONDS),  # for an answer that trickles in
                        client.stream("POST", self._url, content=body, headers=headers) as response,
                    ):
                        if response.is_success:
                            return None
                        reason = f"it answered {response.status_code}"
                except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
                    reason = type(error).__name__
        return reason
