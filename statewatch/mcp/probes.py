"""Watching state behind an API, by reading it before and after a call."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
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
from statewatch.mcp.exchange import Exchange
from statewatch.mcp.messages import (
    RESERVED_META,
    ClientMessage,
    Message,
    Reply,
    member,
    own_id,
)
from statewatch.mcp.mistakes import Mistake, Rejection, mistake_in
from statewatch.mcp.outcomes import Classifier, Failure, texts_of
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


class _Rejected(Unreadable):
    """The read tool answered with an error."""

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(f"it answered with an error ({rejection.failure.outcome or 'other'})")
        self.rejection = rejection


@dataclass(eq=False)
class Sighting:
    """What the probes of one call have seen so far."""

    # Each probe with its rows before the call; None if only the result says which to read.
    before: list[tuple[Probe, list[Row] | None]] = field(default_factory=list)
    # Each probe whose read tool answered with an error before the call.
    rejected: list[tuple[Probe, _Rejected]] = field(default_factory=list)
    # Of earlier calls that the server may still have been working on.
    rivals: list["Sighting"] = field(default_factory=list)
    failure: str | None = None
    # The call failed and nothing could be read, but the words of the errors blame an argument.
    is_presumed_harmless: bool = False


class Prober:
    def __init__(self, server: ServerSettings, classifier: Classifier) -> None:
        self._probes, self._tables, self._classifier = server.probes, tables_of(server), classifier
        # Between one call's two readings no other call may write, or it would get the blame.
        self.exclusive = asyncio.Lock()
        self._unanswered: set[Sighting] = set()  # of the calls that may do so all the same

    def names(self, tool: str) -> bool:
        return any(_names(probe, tool) for probe in self._probes)

    def probes_for(self, call: ClientMessage) -> list[Probe]:
        named = (probe for probe in self._probes if _names(probe, call.params["name"]))
        return [probe for probe in named if _applies(probe, call)]

    def beware_of(self, seen: Sighting, until: asyncio.Future[Any]) -> None:
        """Its call was given up, and may yet change what it was meant to."""
        self._unanswered.add(seen)
        until.add_done_callback(lambda _: self._unanswered.remove(seen))

    async def before(self, probes: list[Probe], exchange: Exchange) -> Sighting:
        seen = Sighting(rivals=list(self._unanswered))
        context = _context_of(exchange.request)
        for probe in probes:
            try:
                seen.before.append((probe, await self._read(probe, context, exchange)))
            except _Rejected as error:
                seen.rejected.append((probe, error))
            except Unreadable as error:
                seen.failure = _failed(probe, "before", error)
        return seen

    async def after(
        self, seen: Sighting, exchange: Exchange, reply: Reply | None, failed: Failure | None
    ) -> list[Change]:
        """`reply` is None if the call gave no result. Adds to `seen.failure`."""
        context = _context_of(exchange.request)
        for probe, error in seen.rejected:
            mistake = failed and await self._mistake(probe, error.rejection, exchange, failed)
            if not mistake:
                seen.failure = _failed(probe, "before", error)
            seen.is_presumed_harmless |= mistake is Mistake.PRESUMED
        if reply:
            context = {**context, "result": _value_of(member(reply.message, "result"))}
        changes: dict[Any, Change] = {}  # two probes may see the same record
        for probe, before in seen.before:
            try:
                after = await self._read(probe, context, exchange)
            except Unreadable as error:
                seen.failure = _failed(probe, "after", error)
                continue
            for change in changes_between(self._tables[probe.table], before or [], after or []):
                if before is not None or change.identity not in changes:
                    changes[change.identity] = change
        found = [change for change in changes.values() if change.changed_columns()]
        if any(self._may_be_of(rival, change) for rival in seen.rivals for change in found):
            seen.failure = "the probes cannot tell this call's changes from an unanswered call's"
        return found

    async def _mistake(
        self, probe: Probe, before: Rejection, exchange: Exchange, failed: Failure
    ) -> Mistake | None:
        mistake = mistake_in(before, exchange.request.params["name"], failed)
        try:
            if mistake:  # a record that the call has made would be there now
                await self._read(probe, _context_of(exchange.request), exchange)
        except _Rejected as error:
            return mistake if error.rejection == before else None
        except Unreadable:
            pass
        return None

    def _may_be_of(self, rival: Sighting, change: Change) -> bool:
        table = change.table
        for probe, rows in rival.before:
            if self._tables[probe.table] is not table:
                continue
            if change.before is None:
                return True
            if table.identity(change.before) in map(table.identity, rows or ()):
                return True
        return False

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
            raise _Rejected(Rejection(probe.read, found, failure))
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


def _names(probe: Probe, tool: str) -> bool:
    return any(fnmatchcase(tool, glob) for glob in probe.tool)


def _applies(probe: Probe, call: ClientMessage) -> bool:
    """A condition that cannot be told covers nothing, which is then reported."""
    if probe.when is None:
        return True
    try:
        return _search(f"!({probe.when})", _context_of(call)) is False
    except (Unreadable, _NoResult):
        return False


def _context_of(call: ClientMessage) -> Message:
    return _WithoutResult(arguments=member(call.params, "arguments"))


def _failed(probe: Probe, when: str, error: Unreadable) -> str:
    return f"the probe of {probe.table} could not read {probe.read} {when} the call: {error}"


def _read_request(call: ClientMessage, tool: str, arguments: Message) -> ClientMessage:
    origin = ("traceparent", "tracestate", "statewatch/run")
    meta = {k: v for k, v in call.meta.items() if k.startswith(RESERVED_META) or k in origin}
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    return call.sibling("tools/call", params, own_id()).routed(tool)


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
