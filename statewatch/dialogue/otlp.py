"""The spans and log records of an OTLP request, in protobuf or JSON, as plain values."""

import base64
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, Literal, NamedTuple

from statewatch.core import jsontext
from statewatch.core.errors import BadInput

Signal = Literal["traces", "logs"]

# The keys that lead from a request to its records.
_PATHS = {
    "traces": ("resourceSpans", "scopeSpans", "spans"),
    "logs": ("resourceLogs", "scopeLogs", "logRecords"),
}
_PROTOBUF = {
    "traces": ("trace.v1.trace_service_pb2", "ExportTraceServiceRequest"),
    "logs": ("logs.v1.logs_service_pb2", "ExportLogsServiceRequest"),
}
_TIMES = ("startTimeUnixNano", "timeUnixNano", "observedTimeUnixNano")


class Emitted(NamedTuple):
    """A span, an event of one, or a log record."""

    trace: str
    span: str
    at: int  # nanoseconds since 1970
    event: str  # its name, if it is an event
    attributes: Mapping[str, Any]
    body: Any
    lacks_attributes: bool  # its sender dropped some


def read_request(body: bytes, signal: Signal, *, protobuf: bool) -> list[Emitted]:
    try:
        request = _from_protobuf(body, signal) if protobuf else jsontext.loads(body)
        return list(_records(request, signal, _base64_id if protobuf else str.lower))
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        encoding = "protobuf" if protobuf else "JSON"
        raise BadInput(f"The body is no OTLP request of {signal} in {encoding}.") from None


def _from_protobuf(body: bytes, signal: Signal) -> Any:
    # Imported late, since most sidecars are never sent a span.
    module, name = _PROTOBUF[signal]
    request = getattr(import_module(f"opentelemetry.proto.collector.{module}"), name)()
    try:
        request.ParseFromString(body)
    except import_module("google.protobuf.message").DecodeError:
        raise ValueError from None
    return import_module("google.protobuf.json_format").MessageToDict(request)


def _base64_id(text: str) -> str:
    """OTLP's own JSON has ids in hex, but protobuf's has them as it has all bytes."""
    return base64.b64decode(text).hex()


def _records(request: Any, signal: Signal, read_id: Callable[[str], str]) -> Iterator[Emitted]:
    records = [request]
    for key in _PATHS[signal]:
        records = [inner for outer in records for inner in outer.get(key) or ()]
    for record in records:
        trace, span = read_id(record.get("traceId") or ""), read_id(record.get("spanId") or "")
        if not (trace and span):
            continue
        if len(bytes.fromhex(trace)) > 16 or len(bytes.fromhex(span)) > 8:
            raise ValueError
        at = next(filter(None, (int(record.get(key) or 0) for key in _TIMES)), 0)
        yield _emitted(record, trace, span, at, record.get("eventName"))
        for event in record.get("events") or ():
            yield _emitted(event, trace, span, at, event.get("name"))


def _emitted(record: Any, trace: str, span: str, at: int, name: str | None) -> Emitted:
    attributes = _pairs(record.get("attributes"))
    event = str(name or attributes.get("event.name") or "")
    dropped = int(record.get("droppedAttributesCount") or 0)
    return Emitted(trace, span, at, event, attributes, _value(record.get("body")), dropped > 0)


def _pairs(pairs: Any) -> dict[str, Any]:
    return {str(pair.get("key")): _value(pair.get("value")) for pair in pairs or ()}


def _value(value: Any) -> Any:
    match value:
        case {"kvlistValue": pairs}:
            return _pairs(pairs.get("values"))
        case {"arrayValue": array}:
            return [_value(item) for item in array.get("values") or ()]
        case {"intValue": digits}:
            return int(digits)
        case {"stringValue": plain} | {"boolValue": plain} | {"doubleValue": plain}:
            return plain
    return None
