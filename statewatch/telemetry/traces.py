"""Switching traces on from the standard OTEL_* variables. The SDK is imported only then."""

import os
import sys
from typing import TYPE_CHECKING

import structlog

from statewatch.config.settings import Settings
from statewatch.core.redaction import Redaction

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

    from statewatch.telemetry.spans import TraceListener


def trace_listener(settings: Settings, redaction: Redaction) -> "TraceListener | None":
    """None unless export is asked for.

    A mistake in OTEL_* is logged and costs only the traces: such variables are often injected
    across a cluster, and must not keep an agent from its database.
    """
    names = _exporter_names()
    if not names:
        return None
    from statewatch.telemetry.spans import TraceListener

    try:
        return TraceListener(settings, redaction, [_exporter(name) for name in names])
    except (ValueError, RuntimeError) as error:
        structlog.get_logger().error("traces are off: check the OTEL_* variables", cause=str(error))
        return None


def _variable(*names: str) -> str:
    """The first of these that is set."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")


def _exporter_names() -> list[str]:
    if _variable("OTEL_SDK_DISABLED") == "true":
        return []
    if named := _variable("OTEL_TRACES_EXPORTER"):
        return [name for name in named.replace(",", " ").split() if name != "none"]
    endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    return ["otlp"] if endpoint else []


def _exporter(name: str) -> "SpanExporter":
    from importlib.metadata import entry_points

    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    if name == "console":  # stdout is the MCP stream under `wrap`
        return ConsoleSpanExporter(
            out=sys.stderr, formatter=lambda span: span.to_json(indent=None) + "\n"
        )
    if name == "otlp":
        protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ValueError(
        f"the exporter {name} is not installed; install its package, or set "
        "OTEL_TRACES_EXPORTER=otlp and OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
    )
