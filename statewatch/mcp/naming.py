"""Which run a request belongs to."""

import contextlib
import re
import secrets
from typing import Any

from statewatch.core import jsontext, tracing
from statewatch.core.errors import BadInput, Conflict, NotFound
from statewatch.core.model import Call, Run
from statewatch.core.tracing import Caller
from statewatch.mcp.messages import ClientMessage
from statewatch.runs.service import Runs

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def traceparent_of(request: ClientMessage) -> str | None:
    for value in (request.meta.get("traceparent"), request.headers.get("traceparent")):
        if isinstance(value, str) and _TRACEPARENT.fullmatch(value):
            return value
    return None


def caller_of(request: ClientMessage) -> Caller:
    traceparent = traceparent_of(request)
    carrier = request.meta if request.meta.get("traceparent") == traceparent else request.headers
    return Caller(traceparent, carrier.get("tracestate"), str(request.id))


def pass_trace_on(request: ClientMessage, call: Call) -> None:
    if call.traceparent:
        context = {"traceparent": call.traceparent}
        if state := call.tracestate or tracing.caller.get().tracestate_in(call.traceparent):
            context["tracestate"] = state
        request.message["params"] = {**request.params, "_meta": {**request.meta, **context}}
        request.headers = {**request.headers, **context}
        request.raw = None


def _named(request: ClientMessage, what: str) -> str | None:
    value = request.meta.get(f"statewatch/{what}")
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str | None):
        raise BadInput(f'_meta["statewatch/{what}"] must be a string')
    return value or request.headers.get(f"statewatch-{what}") or None


def _params(request: ClientMessage) -> dict[str, Any]:
    params = request.meta.get("statewatch/params")
    if params is None:
        params = request.headers.get("statewatch-params", {})
    if isinstance(params, str):
        with contextlib.suppress(ValueError, ArithmeticError):
            params = jsontext.loads(params)
    if not isinstance(params, dict):
        raise BadInput("statewatch/params and Statewatch-Params must hold a JSON object")
    return params


class Naming:
    def __init__(self, runs: Runs, workflow: str | None, by_trace: bool) -> None:
        self._runs, self._workflow, self._by_trace = runs, workflow, by_trace
        self._process_id: str | None = None  # under `wrap`, the run of requests that name none
        self._process_run: Run | None = None

    def stand_for_a_run(self) -> None:
        self._process_id, self._process_run = f"wrap-{secrets.token_hex(8)}", None

    async def end_process_run(self) -> None:
        if self._process_run:
            with contextlib.suppress(NotFound, Conflict):
                await self._runs.finish(self._process_run.id, "idle")

    def run_id(self, request: ClientMessage) -> str | None:
        if named := _named(request, "run"):
            return named
        if self._process_run and self._process_run.ending:
            self.stand_for_a_run()
        if self._process_id:
            return self._process_id
        traceparent = traceparent_of(request) if self._by_trace else None
        return traceparent and traceparent[3:35]

    def is_explicit(self, request: ClientMessage) -> bool:
        """Whether it names its run itself, and not by its process or its trace."""
        return _named(request, "run") is not None

    def workflow(self, request: ClientMessage) -> str | None:
        return _named(request, "workflow") or self._workflow

    async def join(self, request: ClientMessage) -> Run:
        run_id, params = self.run_id(request), _params(request)
        run = await self._runs.join(run_id, self.workflow(request), traceparent_of(request))
        if run_id is not None and run_id == self._process_id:
            if run.id != run_id:  # it was just ending
                self.stand_for_a_run()
                return await self.join(request)
            self._process_run = run
        unset = {name: value for name, value in params.items() if name not in run.params}
        if unset and run.id == run_id:
            await self._runs.set_params(run.id, unset)
        return run
