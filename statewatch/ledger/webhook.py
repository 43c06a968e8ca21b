"""Telling an outside system of each new request for approval."""

import asyncio
import logging
import ssl

import structlog

from statewatch.config.units import is_http_url
from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.ledger.approvals import ApprovalRequest

log = structlog.get_logger()

_MOST_AT_ONCE, _TRY_SECONDS, _PAUSES = 100, 5, (0, 1, 5)


class Webhook:
    """The URL is a secret, so neither it nor an error's text, which may quote it, is logged."""

    def __init__(self, url: str) -> None:
        if not is_http_url(url):
            raise BadInput("approvals.webhook must be a URL that starts with http:// or https://.")
        self._url, self._tls = url, ssl.create_default_context()
        for library in ("httpx", "httpcore"):  # they log each request's URL
            logging.getLogger(library).setLevel(logging.WARNING)
        self._sending: set[asyncio.Task[None]] = set()

    def announce(self, request: ApprovalRequest) -> None:
        if len(self._sending) >= _MOST_AT_ONCE:
            log.warning("the webhook was not told", approval=request.id, reason="it is too slow")
            return
        task = asyncio.create_task(self._send(request))
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    async def close(self) -> None:
        if self._sending:
            for late in (await asyncio.wait(self._sending, timeout=1))[1]:
                late.cancel()

    async def _send(self, request: ApprovalRequest) -> None:
        import httpx  # here, since most sidecars have no webhook

        # Chat services show `text` as markup, so it holds nothing that the agent wrote.
        text = f"statewatch: {request.policy}/{request.rule} is waiting for approval {request.id}"
        body = jsontext.dumps({"event": "approval_requested", "text": text, **request._asdict()})
        headers = {"Content-Type": "application/json"}
        async with httpx.AsyncClient(
            timeout=_TRY_SECONDS, verify=self._tls, trust_env=False
        ) as client:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                try:
                    async with client.stream(
                        "POST", self._url, content=body, headers=headers
                    ) as response:
                        if response.is_success:
                            return
                        reason = f"it answered {response.status_code}"
                except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
                    reason = type(error).__name__
        log.warning("the webhook was not told", approval=request.id, run=request.run, reason=reason)
