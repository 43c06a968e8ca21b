"""JSON answers, and the one shape that every error has."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from statewatch.core import jsontext


def answer(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(jsontext.dumps(document), status, headers, "application/json")


def refusal(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return answer({"error": {"code": code, "message": message}}, status, headers)
