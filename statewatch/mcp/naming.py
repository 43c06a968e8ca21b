"""Which run a request belongs to."""

import contextlib
import re
import secrets
from dataclasses import replace
from typing import Any, NamedTuple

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


def pass_origin_on(request: ClientMessage, run: Run, call: Call) -> None:
    """Tell the tool server the call's run and trace, with which it can tag its SQL."""
    trace = {}
    if call.traceparent:
        trace["traceparent"] = call.traceparent
        if state := call.tracestate or tracing.caller.get().tracestate_in(call.traceparent):
            trace["tracestate"] = state
    request.unedited = replace(request, message=dict(request.message))
    meta = {**request.meta, **trace, "statewatch/run": run.id}
    request.message["params"] = {**request.params, "_meta": meta}
    request.headers = {**request.headers, **trace, "statewatch-run": run.id}
    request.raw = None


def _named(request: ClientMessage, what: str) -> str | None:
    value = request.meta.get(f"statewatch/{what}")
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str | None):
        raise BadInput(f'_meta["statewatch/{what}"] must be a string')
    return value or request.headers.get(f"statewatch-{what}") or None


def _stated(request: ClientMessage, what: str, kind: type, shape: str) -> Any:
    """The JSON value of a key of `_meta` or of its header; None if there is neither."""
    value = request.meta.get(f"statewatch/{what}")
    if value is None:
        value = request.headers.get(f"statewatch-{what}")
    if value is None:
        return None
    if isinstance(value, str):
        with contextlib.suppress(ValueError, ArithmeticError):
            value = jsontext.loads(value)
    if not isinstance(value, kind):
        raise BadInput(f"statewatch/{what} and Statewatch-{what.title()} must hold a JSON {shape}")
    return value


class _Amendment(NamedTuple):
    """What a request says of its run."""

    params: dict[str, Any]
    intents: list[Any] | None
    metadata: dict[str, Any] | None

    @classmethod
    def of(cls, request: ClientMessage) -> "_Amendment":
        return cls(
            _stated(request, "params", dict, "object") or {},
            _stated(request, "intents", list, "array"),
            _stated(request, "metadata", dict, "object"),
        )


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
        run_id, amendment = self.run_id(request), _Amendment.of(request)
        if run_id is None and amendment.intents is not None:
            raise BadInput("statewatch/intents are those of a run, so give statewatch/run too")
        run = await self._runs.join(run_id, self.workflow(request), traceparent_of(request))
        if run_id is not None and run_id == self._process_id:
            if run.id != run_id:  # it was just ending
                self.stand_for_a_run()
                return await self.join(request)
            self._process_run = run
        if run.id == run_id:
            await self._amend(run, amendment)
        return run

    async def amend(self, run: Run, request: ClientMessage) -> None:
        await self._amend(run, _Amendment.of(request))

    async def _amend(self, run: Run, given: _Amendment) -> None:
        unset = {name: value for name, value in given.params.items() if name not in run.params}
        if unset or given.intents is not None or given.metadata:
            await self._runs.amend(run.id, unset, intents=given.intents, metadata=given.metadata)
