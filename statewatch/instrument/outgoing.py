"""Naming the run in the HTTP requests that are made for it."""

from __future__ import annotations

from typing import Any

from statewatch.instrument.hooking import Function, Hook, around
from statewatch.instrument.origins import current_origin


def _lacking(present: Any) -> dict[str, str]:
    """The headers to add to those whose lower-case names are `present`, which stay as they are."""
    origin = current_origin()
    if origin is None or "statewatch-run" in present:
        return {}
    headers = {"Statewatch-Run": origin.run_id}
    if origin.traceparent and "traceparent" not in present:
        headers["traceparent"] = origin.traceparent
    return headers


def _hook_http_client(module: Any) -> None:
    """It is beneath urllib, urllib3 and requests."""

    @around(module.HTTPConnection, "endheaders")
    def endheaders(original: Function, connection: Any, *args: Any, **kwargs: Any) -> Any:
        if lines := connection._buffer:
            present = {line.partition(b":")[0].lower().decode("latin-1") for line in lines}
            for name, value in _lacking(present).items():
                connection.putheader(name, value)
        return original(connection, *args, **kwargs)


def _hook_httpx(module: Any) -> None:
    def named(request: Any) -> Any:
        """A copy, since the application may send its own again for somebody else."""
        if not (added := _lacking(request.headers)):
            return request
        import copy

        request = copy.copy(original := request)
        vars(request).update(vars(original), headers=original.headers.copy())
        request.headers.update(added)
        return request

    @around(module.HTTPTransport, "handle_request")
    def send(original: Function, transport: Any, request: Any) -> Any:
        return original(transport, named(request))

    @around(module.AsyncHTTPTransport, "handle_async_request")
    async def send_async(original: Function, transport: Any, request: Any) -> Any:
        return await original(transport, named(request))


def _hook_aiohttp(module: Any) -> None:
    @around(module.ClientRequest, "__init__")
    def init(original: Function, request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        request.headers.update(_lacking(request.headers))


HOOKS: dict[str, Hook] = {
    "http.client": _hook_http_client,
    "httpx": _hook_httpx,
    "httpx2": _hook_httpx,
    "aiohttp.client_reqrep": _hook_aiohttp,
}
