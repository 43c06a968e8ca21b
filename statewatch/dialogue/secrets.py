"""The values that a run's redacted columns, arguments and params are known to hold."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from statewatch.core import jsontext, values
from statewatch.core.model import CALL_MARK, Run, Utterance
from statewatch.core.redaction import Redaction, hidden_values


def secrets_of(run: Run, redaction: Redaction) -> Iterator[Any]:
    """As JSON values, with repeats. Those of a run from the ledger are hashes."""
    for params in (run.params, run.metadata):
        yield from hidden_values(params, redaction.params(params))
    intents = run.stated_intents
    yield from hidden_values(intents, redaction.intents(intents))
    if run.request:
        yield from hidden_values(run.request, redaction.request(run.request))
    for call in run.calls:
        yield from hidden_values(call.arguments, redaction.arguments(call.tool, call.arguments))
        yield from _by_name(call.result, redaction)
    for utterance in run.messages:
        yield from _of_tool_use(utterance, redaction)
    yield from _of_rows(run, redaction)


def _of_rows(run: Run, redaction: Redaction) -> Iterator[Any]:
    """Also of rows that were refused, or changed again."""
    for change in chain(run.changes, *(decision.changes for decision in run.decisions)):
        for at in redaction.hidden(change.table):
            for row in filter(None, (change.before, change.after)):
                yield values.to_json(change.table.columns[at].base, row[at])


def _of_tool_use(utterance: Utterance, redaction: Redaction) -> Iterator[Any]:
    """The dialogue may tell of calls that did not pass the sidecar."""
    with suppress(ValueError):  # no JSON
        if utterance.is_call:
            tool, _, text = utterance.text.removeprefix(CALL_MARK).partition("] ")
            arguments = jsontext.loads(text)
            yield from hidden_values(arguments, redaction.arguments(tool, arguments))
            yield from _by_name(arguments, redaction)
        elif utterance.role == "tool":
            yield from _by_name(jsontext.loads(utterance.text.removeprefix("[error] ")), redaction)


def _by_name(value: Any, redaction: Redaction) -> Iterator[Any]:
    """A row that a tool only read is known from its answer alone, where it has no table."""
    if isinstance(value, list):
        for item in value:
            yield from _by_name(item, redaction)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            if redaction.names(name):
                yield item
            else:
                yield from _by_name(item, redaction)
