"""Watching state behind an API, by reading it before and after a call."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import jmespath

from statewatch.config.servers import COLUMN_TYPES, Probe, ServerSettings
from statewatch.config.settings import Settings
from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.core.netting import changes_between
from statewatch.core.records import Change, Column, Row, Table
from statewatch.mcp.channel import own_id
from statewatch.mcp.exchange import Exchange
from statewatch.mcp.messages import (
    RESERVED_META,
    ClientMessage,
    Message,
    Reply,
    header_value,
    member,
)
from statewatch.mcp.outcomes import Classifier, texts_of
from statewatch.mcp.peers import NOBODY, ServerFailed
from statewatch.mcp.rows import Unreadable, rows_of


def virtual_tables(settings: Settings) -> list[Table]:
    tables: dict[str, Table] = {}
    for server in settings.mcp.values():
        for name, table in tables_of(server).items():
            if tables.setdefault(name, table) is not table:
                raise BadInput(f"two tool servers define the table {name} differently; rename one")
    return list(tables.values())


def tables_of(server: ServerSettings) -> dict[str, Table]:
    return {
        name: _table(name, tuple(table.columns.items()), tuple(table.key))
        for name, table in server.tables.items()
    }


@cache  # tables are compared by identity
def _table(name: str, types: tuple[tuple[str, str], ...], key: tuple[str, ...]) -> Table:
    columns = tuple(Column(column, type, COLUMN_TYPES[type]) for column, type in types)
    return Table("public", name, columns, key, virtual=True)


class _NoResult(Exception):
    """An expression asked for the call's result, and there is none."""


class _WithoutResult(dict[str, Any]):
    def get(self, name: str, default: Any = None) -> Any:
        if name == "result":
            raise _NoResult
        return super().get(name, default)


@dataclass
class Sighting:
    """What the probes of one call have seen so far."""

    probes: list[Probe]
    before: list[list[Row] | None]  # None if only the result says which records to read
    failure: str | None = None


class Prober:
    def __init__(self, server: ServerSettings, classifier: Classifier) -> None:
        self._probes, self._tables, self._classifier = server.probes, tables_of(server), classifier
        # Between one call's two readings no other call may write, or it would get the blame.
        self.exclusive = asyncio.Lock()

    def probes_for(self, tool: str) -> list[Probe]:
        return [p for p in self._probes if any(fnmatchcase(tool, glob) for glob in p.tool)]

    async def before(self, probes: list[Probe], exchange: Exchange) -> Sighting:
        seen = Sighting([], [])
        context = _WithoutResult(arguments=member(exchange.request.params, "arguments"))
        for probe in probes:
            try:
                seen.before.append(await self._read(probe, context, exchange))
                seen.probes.append(probe)
            except Unreadable as error:
                seen.failure = _failed(probe, "before", error)
        return seen

    async def after(self, seen: Sighting, exchange: Exchange, reply: Reply | None) -> list[Change]:
        """`reply` is None if the call gave no result. Adds to `seen.failure`."""
        context: Message = _WithoutResult(arguments=member(exchange.request.params, "arguments"))
        if reply:
            context = {**context, "result": _value_of(member(reply.message, "result"))}
        changes: dict[Any, Change] = {}  # two probes may see the same record
        for probe, before in zip(seen.probes, seen.before, strict=True):
            try:
                after = await self._read(probe, context, exchange)
            except Unreadable as error:
                seen.failure = _failed(probe, "after", error)
                continue
            for change in changes_between(self._tables[probe.table], before or [], after or []):
                if before is not None or change.identity not in changes:
                    changes[change.identity] = change
        return [c for c in changes.values() if c.changed_columns()]

    async def _read(
        self, probe: Probe, context: Mapping[str, Any], exchange: Exchange
    ) -> list[Row] | None:
        try:
            found = {name: _search(path, context) for name, path in probe.arguments.items()}
        except _NoResult:
            return None
        arguments = {name: value for name, value in found.items() if value is not None}
        request = _read_request(exchange.request, probe.read, arguments)
        try:
            async with asyncio.timeout(exchange.limits.call_seconds):
                reply = await exchange.upstream.ask(request, NOBODY)
        except TimeoutError:
            raise Unreadable("it did not answer in time (limits.call_seconds)") from None
        except ServerFailed as error:
            raise Unreadable(str(error)) from None
        if failure := self._classifier.failure(reply, in_session=request.session is not None):
            if failure.outcome == "not_found" and failure.ran and arguments == found:
                return []
            raise Unreadable(f"it answered with an error ({failure.outcome or 'other'})")
        result = member(reply.message, "result")
        if result.get("resultType", "complete") != "complete":
            raise Unreadable("it asked for input")
        value = _value_of(result)
        if isinstance(value, str):
            raise Unreadable("its answer is no JSON object or list")
        records = _search(probe.records, value)
        if records is None and _is_misspelt(probe.records, value):
            raise Unreadable(f"its answer has nothing at `records` ({probe.records})")
        return rows_of(self._tables[probe.table], records)


def _failed(probe: Probe, when: str, error: Unreadable) -> str:
    return f"the probe of {probe.table} could not read {probe.read} {when} the call: {error}"


def _read_request(call: ClientMessage, tool: str, arguments: Message) -> ClientMessage:
    trace_context = ("traceparent", "tracestate")
    meta = {k: v for k, v in call.meta.items() if k.startswith(RESERVED_META) or k in trace_context}
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    request = call.sibling("tools/call", params, own_id())
    if call.is_modern:
        routing = {"mcp-method": "tools/call", "mcp-name": header_value(tool)}
        request.headers = {**request.headers, **routing}
    return request


def _value_of(result: Message) -> Any:
    """A result's structured content, or else its text, as JSON if it is that."""
    value = result.get("structuredContent")
    if isinstance(value, dict) and value.keys() == {"result"}:
        value = value["result"]  # how Python servers wrap whatever is no object
        return _parsed(value) if isinstance(value, str) else value
    if value is not None:
        return value
    parts = [_parsed(text) for text in texts_of(result)]
    return parts[0] if len(parts) == 1 else parts or None


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, ArithmeticError):
        return jsontext.loads(text)
    return text


def _search(expression: str, value: Any) -> Any:
    try:
        return jmespath.search(expression, value)
    except (ValueError, TypeError):
        raise Unreadable(f"{expression} does not fit the values that it was given") from None


def _is_misspelt(expression: str, value: Any) -> bool:
    """Whether the expression found null for want of a field, which would hide every change."""
    node = jmespath.compile(expression).parsed
    while node["type"] != "field" and node["children"] and isinstance(node["children"][0], dict):
        node = node["children"][0]
    if node["type"] != "field" or not value:
        return False
    return not isinstance(value, dict) or node["value"] not in value
