"""Reading the run from each request. One that names none is no run's, whatever came before it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any

from statewatch.instrument.hooking import Function, Hook, around
from statewatch.instrument.origins import RunOrigin, origin_from, working_for


def _origin_in(headers: Iterable[tuple[Any, Any]]) -> RunOrigin | None:
    found: dict[str, list[str]] = {"statewatch-run": [], "traceparent": []}
    for name, value in headers:
        if (values := found.get(_text(name).lower())) is not None:
            values.append(_text(value).strip())
    # A header that is given twice joins to something invalid, as it does under WSGI.
    return origin_from(",".join(found["statewatch-run"]), ",".join(found["traceparent"]))


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


# MCP.


def _origin_of_mcp(meta: object, metadata: object) -> RunOrigin | None:
    if isinstance(meta, Mapping) and meta.get("statewatch/run"):
        return origin_from(meta["statewatch/run"], meta.get("traceparent"))
    headers = getattr(getattr(metadata, "request_context", None), "headers", None)
    return _origin_in(headers.items()) if headers else None


def _hook_mcp_1(module: Any) -> None:
    if not hasattr(module, "request_ctx"):  # 2.x
        return

    @around(module.Server, "_handle_request")
    async def handle(original: Function, server: Any, message: Any, *args: Any, **kw: Any) -> Any:
        meta = getattr(message.request_meta, "model_extra", None)
        with working_for(_origin_of_mcp(meta, getattr(message, "message_metadata", None))):
            return await original(server, message, *args, **kw)


def _hook_mcp_2(module: Any) -> None:
    @around(module.ServerRunner, "_on_request")
    async def handle(
        original: Function, runner: Any, context: Any, method: str, params: Any
    ) -> Any:
        meta = params.get("_meta") if isinstance(params, Mapping) else None
        with working_for(_origin_of_mcp(meta, context.message_metadata)):
            return await original(runner, context, method, params)


# Frameworks, under any server.


def _hook_asgi(framework: Any) -> None:
    original = framework.__call__

    # With these very parameters: servers try an application's to learn what kind it is.
    @wraps(original)
    async def serve(app: Any, scope: Any, receive: Any, send: Any) -> Any:
        if scope["type"] == "lifespan":
            return await original(app, scope, receive, send)
        # A WebSocket outlasts the run that its first request named.
        with working_for(_origin_in(scope["headers"]) if scope["type"] == "http" else None):
            return await original(app, scope, receive, send)

    framework.__call__ = serve


def _serve_wsgi(original: Function, app: Any, environ: Any, start_response: Any) -> Any:
    origin = origin_from(environ.get("HTTP_STATEWATCH_RUN"), environ.get("HTTP_TRACEPARENT"))
    with working_for(origin):
        body = original(app, environ, start_response)
    return _WsgiBody(body, origin) if origin else body


class _WsgiBody:
    """A WSGI response, which may run SQL while it is streamed and when it is closed."""

    def __init__(self, body: Iterable[bytes], origin: RunOrigin) -> None:
        self._body, self._origin = body, origin

    def __iter__(self) -> Iterator[bytes]:
        with working_for(self._origin):
            parts = iter(self._body)
        while True:
            with working_for(self._origin):
                part = next(parts, None)
            if part is None:
                return
            yield part

    def close(self) -> None:
        with working_for(self._origin):
            getattr(self._body, "close", lambda: None)()


# Servers, around any framework.


def _hook_uvicorn(module: Any) -> None:
    @around(module.RequestResponseCycle, "run_asgi")
    async def run_asgi(original: Function, cycle: Any, app: Any) -> Any:
        with working_for(_origin_in(cycle.scope["headers"])):
            return await original(cycle, app)


def _hook_gunicorn(worker: type, position: int) -> None:
    @around(worker, "handle_request")
    def handle_request(original: Function, *args: Any) -> Any:
        with working_for(_origin_in(args[position].headers)):
            return original(*args)


def _hook_http_server(module: Any) -> None:
    @around(module.BaseHTTPRequestHandler, "handle_one_request")
    def handle_one_request(original: Function, handler: Any) -> Any:
        with ExitStack() as handler._statewatch_request:
            return original(handler)

    @around(module.BaseHTTPRequestHandler, "parse_request")
    def parse_request(original: Function, handler: Any) -> Any:
        is_valid = original(handler)
        if is_valid and (request := vars(handler).pop("_statewatch_request", None)):
            request.enter_context(working_for(_origin_in(handler.headers.items())))
        return is_valid


def _call(app: Function, *args: Any) -> Any:
    return app(*args)


def _hook_wsgiref(module: Any) -> None:
    @around(module.BaseHandler, "run")
    def run(original: Function, handler: Any, app: Any) -> Any:
        return original(handler, lambda *args: _serve_wsgi(_call, app, *args))


HOOKS: dict[str, Hook] = {
    "mcp.server.lowlevel.server": _hook_mcp_1,
    "mcp.server.runner": _hook_mcp_2,
    "django.core.handlers.wsgi": lambda m: around(m.WSGIHandler, "__call__")(_serve_wsgi),
    "django.core.handlers.asgi": lambda m: _hook_asgi(m.ASGIHandler),
    "flask.app": lambda m: around(m.Flask, "__call__")(_serve_wsgi),
    "starlette.applications": lambda m: _hook_asgi(m.Starlette),
    "uvicorn.protocols.http.h11_impl": _hook_uvicorn,
    "uvicorn.protocols.http.httptools_impl": _hook_uvicorn,
    "gunicorn.workers.sync": lambda m: _hook_gunicorn(m.SyncWorker, 2),
    "gunicorn.workers.gthread": lambda m: _hook_gunicorn(m.ThreadWorker, 1),
    "gunicorn.workers.base_async": lambda m: _hook_gunicorn(m.AsyncWorker, 2),
    "http.server": _hook_http_server,
    "wsgiref.handlers": _hook_wsgiref,
}
