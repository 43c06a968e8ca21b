"""JSON answers, and the one shape that every error has."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from itertools import chain
from typing import Any

from starlette.responses import Response, StreamingResponse

from statewatch.core import jsontext

_CHUNK_BYTES = 1 << 18


def answer(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(jsontext.dumps(document), status, headers, "application/json")


def answer_in_pieces(pieces: Iterator[bytes]) -> Response:
    """Streamed, unless it is small."""
    chunks = _chunks(pieces)
    first = next(chunks)
    if len(first) < _CHUNK_BYTES:
        return Response(first, media_type="application/json")

    async def streamed() -> AsyncIterator[bytes]:
        for chunk in chain([first], chunks):
            yield chunk
            await asyncio.sleep(0)  # commits must not wait for a fast reader to have it all

    return StreamingResponse(streamed(), media_type="application/json")


def _chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Only the last is shorter than `_CHUNK_BYTES`. The server copies each, so none is huge."""
    chunk = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            chunk += piece[start : start + _CHUNK_BYTES]
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def refusal(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return answer({"error": {"code": code, "message": message}}, status, headers)
