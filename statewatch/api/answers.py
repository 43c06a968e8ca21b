"""JSON answers, and the one shape that every error has."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

from statewatch.core import jsontext

_CHUNK_BYTES = 1 << 20


def answer(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(jsontext.dumps(document), status, headers, "application/json")


def answer_in_pieces(pieces: Iterator[bytes]) -> Response:
    """Streamed, unless it is small."""
    first = _next_chunk(pieces)
    if len(first) < _CHUNK_BYTES:
        return Response(first, media_type="application/json")

    async def chunks(chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            yield chunk
            await asyncio.sleep(0)  # commits must not wait for a fast reader to have it all
            chunk = _next_chunk(pieces)

    return StreamingResponse(chunks(first), media_type="application/json")


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            break
    return b"".join(taken)


def refusal(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return answer({"error": {"code": code, "message": message}}, status, headers)
