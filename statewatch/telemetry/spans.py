"""Spans for runs, tool calls and decisions, named by the GenAI and MCP conventions."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from statewatch.config.settings import Settings
from statewatch.core import jsontext, tracing
from statewatch.core.model import Call, Decision, Finding, Run
from statewatch.core.redaction import Redaction
from statewatch.runs.ports import Listener

_W3C = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 2  # the most that a dead collector adds to shutting down
_MOST_FINDINGS = 32  # events on one span; the ledger has them all
_LONGEST_NAME, _LONGEST_ATTRIBUTE = 128, 4096


@dataclass(slots=True)
class _Open:
    span: Span
    calls: dict[str, Span] = field(default_factory=dict)  # those in flight, by id


class TraceListener(Listener):
    """Ended spans go into a bounded queue that another thread exports."""

    def __init__(
        self, settings: Settings, redaction: Redaction, exporters: Sequence[SpanExporter]
    ) -> None:
        self._content, self._redaction = settings.trace_content, redaction
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "statewatch"}))
        length_is_set = "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT" in os.environ
        self._provider = TracerProvider(
            resource=resource,
            shutdown_on_exit=False,
            span_limits=SpanLimits(
                max_attribute_length=None if length_is_set else _LONGEST_ATTRIBUTE
            ),
        )
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("statewatch")
        self._open: dict[Run, _Open] = {}

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)

    def run_opened(self, run: Run) -> None:
        if not _is_background(run):
            self._spans(run)

    def call_started(self, run: Run, call: Call) -> None:
        spans = self._spans(run)
        # A call that came with its own context hangs under the agent's span, linked to its run.
        own = call.traceparent not in (None, run.traceparent)
        tool = _text(call.tool[:_LONGEST_NAME])
        span = spans.calls[call.id] = self._tracer.start_span(
            f"tools/call {tool}",
            _callers_context(call.traceparent) if own else _under(spans.span),
            SpanKind.CLIENT,
            {
                "mcp.method.name": "tools/call",
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": tool,
                "gen_ai.tool.call.id": call.id,
                "statewatch.run.id": run.id,
            },
            links=[Link(spans.span.get_span_context())] if own else None,
            start_time=_nanoseconds(call.started_at),
        )
        if (request_id := tracing.caller.get().jsonrpc_id) is not None:
            span.set_attribute("jsonrpc.request.id", _text(request_id))
        if self._content:
            arguments = jsontext.dumps(self._redaction.arguments(call.tool, call.arguments))
            span.set_attribute("gen_ai.tool.call.arguments", arguments.decode())
        call.traceparent, call.tracestate = _traceparent(span), _tracestate(span)

    def call_finished(self, run: Run, call: Call) -> None:
        spans = self._open.get(run)
        if spans and (span := spans.calls.pop(call.id, None)):
            span.set_attribute("statewatch.outcome", call.outcome or "other")
            if call.is_error:
                code = None if call.jsonrpc_error is None else str(call.jsonrpc_error)
                _mark_failed(span, code or "tool_error", call.outcome)
                if code:
                    span.set_attribute("rpc.response.status_code", code)
            span.end()

    def decided(self, run: Run, decision: Decision) -> None:
        if decision.decision == "allowed" and (decision.subject == "call" or _is_background(run)):
            return
        if _is_background(run):
            self._spans(run)
        # The call's span may have ended, so its context comes from the traceparent.
        if (call := decision.call) and call.traceparent:
            parent = _extract(call.traceparent, call.tracestate)
        elif spans := self._open.get(run):
            parent = _under(spans.span)
        else:
            parent = _extract(run.traceparent, None)
        ended = time.time_ns()
        span = self._tracer.start_span(
            f"statewatch.{decision.subject}",
            parent,
            attributes={
                "statewatch.run.id": run.id,
                "statewatch.decision": decision.decision,
                "statewatch.changes": len(decision.changes),
                "statewatch.tables": sorted({change.table.name for change in decision.changes}),
            },
            start_time=ended - int(decision.seconds * 1e9),
        )
        self._add_findings(span, decision.findings)
        if decision.decision in ("blocked", "held", "error"):
            _mark_failed(span, decision.decision, decision.decision)
        span.end(ended)

    def run_ended(self, run: Run) -> None:
        if run not in self._open and _is_background(run) and run.verdict in ("pass", "unchecked"):
            return
        span = self._spans(run).span
        span.set_attributes(
            {
                "statewatch.ending": run.ending or "error",
                "statewatch.verdict": run.verdict or "error",
                "statewatch.silent": run.silent,
                "statewatch.committed": run.committed,
            }
        )
        self._add_findings(span, run.findings)
        span.add_event("gen_ai.evaluation.result", _evaluation(run))
        if run.verdict in ("fail", "error"):
            _mark_failed(span, run.verdict, run.verdict)
        self.run_dropped(run)

    def run_dropped(self, run: Run) -> None:
        if spans := self._open.pop(run, None):
            for span in (*spans.calls.values(), spans.span):
                span.end()

    def _spans(self, run: Run) -> _Open:
        """Started late for a background write that turns out badly, and for an orphaned run."""
        if run not in self._open:
            span = self._tracer.start_span(
                f"invoke_agent {run.agent}",
                _callers_context(run.traceparent),
                attributes={
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.provider.name": _provider(run.model),
                    "gen_ai.agent.name": run.agent,
                    "statewatch.run.id": run.id,
                    "statewatch.workflow": _text(run.workflow),
                    "statewatch.rehearse": run.rehearse,
                },
                start_time=_nanoseconds(run.started_at),
            )
            if run.model:
                span.set_attribute("gen_ai.request.model", _text(run.model))
            run.traceparent = _traceparent(span)
            self._open[run] = _Open(span)
        return self._open[run]

    def _add_findings(self, span: Span, findings: Sequence[Finding]) -> None:
        for finding in findings[:_MOST_FINDINGS]:
            fields = {
                "kind": finding.kind,
                "policy": finding.policy,
                "rule": finding.rule,
                "table": finding.table,
                "column": finding.column,
                "message": finding.message if self._content else None,
            }
            attributes = {
                f"statewatch.{name}": _text(text) for name, text in fields.items() if text
            }
            span.add_event("statewatch.finding", attributes)


def _is_background(run: Run) -> bool:
    """A write outside any run or trace. There can be thousands a second: only trouble is traced."""
    return run.origin == "transaction" and run.traceparent is None


def _evaluation(run: Run) -> dict[str, str | float]:
    result: dict[str, str | float] = {
        "gen_ai.evaluation.name": "state_correctness",
        "gen_ai.evaluation.score.label": run.verdict or "error",
    }
    if run.verdict in ("pass", "fail"):
        result["gen_ai.evaluation.score.value"] = float(run.verdict == "pass")
    if run.verdict == "error":
        result["error.type"] = "unjudged"
    if run.findings:
        broken = dict.fromkeys(f"{f.kind}: {f.policy}/{f.rule}" for f in run.findings)
        result["gen_ai.evaluation.explanation"] = "; ".join(broken)
    return result


def _provider(model: str | None) -> str:
    """The conventions demand one, and a run tells it only by a model such as `openai/gpt-4o`."""
    provider, slash, _ = (model or "").partition("/")
    return _text(provider) if provider and slash else "unknown"


def _mark_failed(span: Span, error_type: str, description: str | None) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, description)


def _text(value: str) -> str:
    """Protobuf refuses a lone surrogate, and the whole batch with it."""
    return value.encode(errors="backslashreplace").decode()


def _under(span: Span) -> Context:
    return set_span_in_context(span, Context())


def _callers_context(traceparent: str | None) -> Context:
    return _extract(traceparent, tracing.caller.get().tracestate_in(traceparent))


def _extract(traceparent: str | None, tracestate: str | None) -> Context:
    carrier = {"traceparent": traceparent, "tracestate": tracestate}
    return _W3C.extract({name: text for name, text in carrier.items() if text}, Context())


def _tracestate(span: Span) -> str | None:
    return span.get_span_context().trace_state.to_header() or None


def _traceparent(span: Span) -> str | None:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, _under(span))
    return carrier.get("traceparent")


def _nanoseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1e6) * 1000
