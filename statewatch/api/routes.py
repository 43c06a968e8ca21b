"""The run API: each route reads its body, asks `Runs` and answers with a document."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from statewatch.api.answers import answer, answer_in_pieces, refusal
from statewatch.api.bodies import (
    AddMessages,
    AmendRun,
    BodyType,
    FinishCall,
    FinishRun,
    OpenRun,
    StartCall,
    read_body,
)
from statewatch.api.otlp import OtlpApi
from statewatch.core import tracing
from statewatch.core.documents import call_document, run_document, run_json
from statewatch.core.errors import NotFound, StatewatchError, Unavailable
from statewatch.core.model import Call, Run
from statewatch.dialogue.formats import read_messages
from statewatch.review.reviewer import Reviewer
from statewatch.runs.service import RunRequest, Runs


@dataclass
class RunApi:
    runs: Runs
    reviewer: Reviewer
    body_limit: int

    def application(self) -> Starlette:
        routes = [
            Route("/v1/runs", self.open_run, methods=["POST"]),
            Route("/v1/runs/{id}/calls", self.start_call, methods=["POST"]),
            Route("/v1/runs/{id}/calls/{call}/finish", self.finish_call, methods=["POST"]),
            Route("/v1/runs/{id}/finish", self.finish_run, methods=["POST"]),
            Route("/v1/runs/{id}/messages", self.add_messages, methods=["POST"]),
            Route("/v1/runs/{id}/check", self.check_run, methods=["POST"]),
            Route("/v1/runs/{id}/review", self.review_run, methods=["POST"]),
            Route("/v1/runs/{id}", self.get_or_patch_run, methods=["GET", "PATCH"]),
            *OtlpApi(self.runs).routes(),
            Route("/openapi.json", _openapi),
        ]
        handlers: dict[Any, Callable[[Request, Any], Awaitable[Response]]] = {
            StatewatchError: _user_error,
            HTTPException: _no_route,
            ClientDisconnect: _cut_short,
            Exception: _fault,
        }
        application = Starlette(routes=routes, exception_handlers=handlers)
        application.router.redirect_slashes = False
        return application

    async def open_run(self, request: Request) -> Response:
        body = await self._read(request, OpenRun)
        wanted = RunRequest(
            workflow=body.workflow,
            id=body.id,
            params=body.params,
            task=body.task,
            model=body.model,
            rehearse=body.rehearse,
            traceparent=_enter_trace(request),
            request=body.policy(),
            outside_tools=body.outside_tools,
            intents=body.intents,
            metadata=body.metadata,
            settle_seconds=body.settle_seconds,
        )
        run = await self.runs.open(wanted)
        document = run_document(run, self.runs.redaction)
        return answer(document, 201, {"Location": f"/v1/runs/{run.id}"})

    async def get_or_patch_run(self, request: Request) -> Response:
        if request.method != "PATCH":
            run = await self.runs.get(_run_id(request))
            await self.reviewer.refresh(run)
            await self._refresh_resolutions(run)
            await self._refresh_undo(run)
            return self._run(run)
        body = await self._read(request, AmendRun)
        run = await self.runs.amend(
            _run_id(request), body.params, intents=body.intents, metadata=body.metadata
        )
        return self._run(run)

    async def add_messages(self, request: Request) -> Response:
        said = read_messages((await self._read(request, AddMessages)).messages)
        return self._run(await self.runs.add_messages(_run_id(request), said))

    async def check_run(self, request: Request) -> Response:
        return self._run(await self.runs.check(_run_id(request)))

    async def review_run(self, request: Request) -> Response:
        run = await self.runs.get(_run_id(request))
        run.review = await self.reviewer.review_now(run.id)
        return self._run(run)

    async def finish_run(self, request: Request) -> Response:
        body = await self._read(request, FinishRun)
        run = await self.runs.finish(
            _run_id(request),
            body.ending,
            body.reply,
            body.cost_usd,
            said=read_messages(body.messages),
            intents=body.intents,
            wait=body.wait,
        )
        return self._run(run)

    async def start_call(self, request: Request) -> Response:
        body = await self._read(request, StartCall)
        run = await self.runs.live(_run_id(request))
        call = await self.runs.start_call(
            run,
            body.tool,
            body.arguments,
            uses_database=body.uses_database,
            outside=not body.uses_database,
            traceparent=_enter_trace(request),
        )
        if await request.is_disconnected():
            # Nobody will learn this call's id, so nobody else would ever pass its turn on.
            error = "The caller left while the call waited for its turn."
            self.runs.finish_call(call, is_error=True, error=error, outcome="transient")
        return self._call(call, 201)

    async def finish_call(self, request: Request) -> Response:
        body = await self._read(request, FinishCall)
        run, call_id = await self.runs.get(_run_id(request)), request.path_params["call"]
        call = next((call for call in reversed(run.calls) if call.id == call_id), None)
        if call is None:
            raise NotFound(f"Run {run.id} has no call {call_id[:130]!r}.")
        async with self.runs.calls.answered(call):
            if not body.result_too_large:
                self.runs.keep_result(call, body.result)
            self.runs.finish_call(
                call, is_error=body.is_error, error=body.error, outcome=body.outcome
            )
        return self._call(call, 200)

    async def _refresh_resolutions(self, run: Run) -> None:
        """People resolve a run in other processes, while this one may still have it in memory."""
        if run.ending and (run.is_resolvable or run.review):
            with suppress(Unavailable):
                run.resolutions = await self.runs.context.store.resolutions_of(run.id)

    async def _refresh_undo(self, run: Run) -> None:
        if run.is_undoable:
            with suppress(Unavailable):
                run.undo = await self.runs.context.store.undo_of(run.id)

    async def _read(self, request: Request, model: type[BodyType]) -> BodyType:
        return await read_body(request, model, self.body_limit)

    def _run(self, run: Run) -> Response:
        return answer_in_pieces(run_json(run, self.runs.redaction))

    def _call(self, call: Call, status: int) -> Response:
        document = call_document(call, self.runs.redaction)
        return answer({**document, "traceparent": call.traceparent}, status)


def _enter_trace(request: Request) -> str | None:
    """Make the caller's trace context known to the spans, and return its `traceparent`."""
    traceparent = request.headers.get("traceparent")
    tracing.caller.set(tracing.Caller(traceparent, ",".join(request.headers.getlist("tracestate"))))
    return traceparent


def _run_id(request: Request) -> str:
    run_id: str = request.path_params["id"]
    if not run_id.isprintable() or len(run_id) > 256:
        raise NotFound(f"There is no run {run_id[:130]!r}.")
    return run_id


async def _openapi(request: Request) -> Response:
    from statewatch.api.openapi import openapi_document  # slow to build, and rarely asked for

    return answer(openapi_document())


async def _user_error(request: Request, error: StatewatchError) -> Response:
    return refusal(error.status, error.code, str(error))


async def _no_route(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405 and error.headers:
        message = f"This path takes {error.headers['Allow']}, not {request.method}."
        return refusal(405, "method_not_allowed", message, error.headers)
    message = "No such path. /openapi.json lists the run API; tool servers are at /mcp/NAME."
    return refusal(404, NotFound.code, message)


async def _cut_short(request: Request, error: ClientDisconnect) -> Response:
    return refusal(400, "bad_request", "The connection closed before the body ended.")


async def _fault(request: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, so uvicorn logs it and hangs up."""
    message = "statewatch failed on this request; its log has the cause."
    return refusal(500, "internal", message, {"Connection": "close"})
