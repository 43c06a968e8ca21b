"""Asking an OpenAI-compatible endpoint, patiently and within its limits.

The URL and the key are secrets. So no message here has the text of an error or of a response,
which may quote either.
"""

import asyncio
import logging
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from statewatch.config.review import ReviewSettings
from statewatch.config.settings import Address
from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.model import now

_PAUSES_AFTER_FAILURE = (1, 4)  # seconds, before the second try and the third
_PAUSES_WHEN_LIMITED = (1, 2, 4, 8, 16, 32, 60, 60, 60)  # where a 429 does not say how long
_LONGEST_PAUSE = 3600
_MOST_BYTES = 4 << 20
_ADVICE = {
    400: "Check review.model, review.options and review.max_characters.",
    401: "Check STATEWATCH_REVIEW_API_KEY.",
    403: "Check STATEWATCH_REVIEW_API_KEY.",
    404: "Check review.url and review.model.",
    413: "Lower review.max_characters.",
}


class NoAnswer(Exception):
    """Its message is safe to log and to record."""

    def __init__(self, message: str, status: int | None = None, pause: float | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if there was no response
        self.pause = pause  # what `Retry-After` asked for


class ModelEndpoint:
    def __init__(self, url: str, settings: ReviewSettings) -> None:
        for library in ("httpx", "httpcore"):  # they log each request's URL
            logging.getLogger(library).setLevel(logging.WARNING)
        base = httpx.URL(url)
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base.copy_with(path=f"{path}/chat/completions")
        headers = {"Content-Type": "application/json"}
        if settings.api_key:
            headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        self._http = httpx.AsyncClient(
            headers=headers,
            timeout=None,  # httpx's is for each read, so a trickle would never meet it
            verify=ssl.create_default_context(),
            trust_env=not Address(base.host, 0).is_loopback,  # for a proxy
        )
        self._seconds = settings.timeout_seconds
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._not_before = 0.0  # by `time.monotonic`; a 429 holds back every request

    async def close(self) -> None:
        await self._http.aclose()

    async def complete(self, request: Document) -> Any:
        """The response's JSON. Raises NoAnswer when the tries are used up."""
        content = jsontext.dumps(request)
        after_failure, when_limited = iter(_PAUSES_AFTER_FAILURE), iter(_PAUSES_WHEN_LIMITED)
        while True:
            try:
                return await self._try(content)
            except NoAnswer as failure:
                is_limited = failure.status == 429
                may_pass = (
                    is_limited or failure.status in (None, 408) or (failure.status or 0) >= 500
                )
                pause: float | None = next(when_limited if is_limited else after_failure, None)
                if not may_pass or pause is None:
                    raise
                pause = pause if failure.pause is None else failure.pause
            if is_limited:
                self._not_before = max(self._not_before, time.monotonic() + pause)
            else:
                await asyncio.sleep(pause)

    async def _try(self, content: bytes) -> Any:
        async with self._slots:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            try:
                async with asyncio.timeout(self._seconds):
                    body = await self._post(content)
            except TimeoutError:
                limit = f"{self._seconds:g} s (review.timeout_seconds)"
                raise NoAnswer(f"The endpoint did not answer within {limit}.") from None
            except (httpx.HTTPError, OSError) as error:
                cause = type(error).__name__
                raise NoAnswer(f"The endpoint cannot be reached ({cause}).") from None
        try:
            return jsontext.loads(body)
        except ValueError:
            raise NoAnswer("The endpoint's response is not JSON. Check review.url.", 200) from None

    async def _post(self, content: bytes) -> bytes:
        async with self._http.stream("POST", self._url, content=content) as response:
            if (status := response.status_code) != 200:
                message = f"The endpoint answered with status {status}. {_ADVICE.get(status, '')}"
                pause = retry_after(response.headers.get("retry-after", ""))
                raise NoAnswer(message.strip(), status, pause)
            body = bytearray()
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise NoAnswer("The endpoint's response is over 4 MiB.", status)
            return bytes(body)


def retry_after(header: str) -> float | None:
    """In seconds. The header holds those, or a date."""
    for read in (float, lambda text: (parsedate_to_datetime(text) - now()).total_seconds()):
        with suppress(ValueError, TypeError):
            return min(max(0.0, float(read(header))), _LONGEST_PAUSE)
    return None
