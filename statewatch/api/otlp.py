"""OTLP over HTTP: the spans and log events from which runs get their dialogue."""

import asyncio
import gzip
import io
import zlib

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from statewatch.api.answers import answer, refusal
from statewatch.api.bodies import BodyTooLarge, read_bytes
from statewatch.core.errors import BadInput
from statewatch.dialogue.conventions import ModelCallFinder
from statewatch.dialogue.otlp import Signal, read_request
from statewatch.dialogue.weaving import ModelCall
from statewatch.runs.service import Runs

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_LIMIT = "limits.otlp_bytes"


class OtlpApi:
    def __init__(self, runs: Runs) -> None:
        self._runs, self._limit = runs, runs.context.settings.limits.otlp_bytes
        self._finder = ModelCallFinder()
        # One request at a time: the finder has state, and a run that has ended is read and written.
        self._turn = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("/v1/traces", self._receive, methods=["POST"]),
            Route("/v1/logs", self._receive, methods=["POST"]),
        ]

    async def _receive(self, request: Request) -> Response:
        signal: Signal = "logs" if request.url.path.endswith("/logs") else "traces"
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        if kind not in (_PROTOBUF, _JSON) or encoding not in ("identity", "gzip"):
            message = f"Send OTLP as {_PROTOBUF} or {_JSON}, plain or with gzip."
            return refusal(415, "unsupported_media_type", message)
        body = await read_bytes(request, self._limit, _LIMIT)

        def read() -> list[ModelCall]:
            plain = self._unzipped(body) if encoding == "gzip" else body
            return list(self._finder.find(read_request(plain, signal, protobuf=kind == _PROTOBUF)))

        async with self._turn:
            # In a thread, so that commits do not wait for a large batch.
            await self._runs.traces.take(await asyncio.to_thread(read))
        return Response(b"", media_type=_PROTOBUF) if kind == _PROTOBUF else answer({})

    def _unzipped(self, body: bytes) -> bytes:
        try:
            plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(self._limit + 1)
        except (OSError, EOFError, zlib.error):
            raise BadInput("The body is not the gzip that its Content-Encoding says.") from None
        if len(plain) > self._limit:
            raise BodyTooLarge(f"Unzipped, the body is larger than {self._limit} bytes ({_LIMIT}).")
        return plain
