"""A record's history as lines for a terminal."""

from collections.abc import Iterator
from itertools import groupby

from statewatch.cli._terminal import (
    diff_lines,
    indented,
    named_values,
    plain,
    ruling_word,
    time_text,
)
from statewatch.ledger.history.results import RecordEvent, RecordHistory


def history_lines(history: RecordHistory, *, full: bool) -> Iterator[str]:
    for _, alike in groupby(history.events, lambda event: (event.decision, event.outcome)):
        yield from _commit(list(alike), full)
        yield ""
    if not history.events:
        yield history.nothing
    yield from (f"Not searched: {plain(gap)}" for gap in history.gaps)
    yield from map(plain, history.notes)


def _commit(events: list[RecordEvent], full: bool) -> Iterator[str]:
    first = events[0]
    run, call = first.run, first.decision.call
    about = plain(f"run {run.id} ({run.workflow}, {run.verdict or 'open'})")
    outcome = ruling_word(first.outcome.replace("_", " "))
    yield f"{time_text(first.decision.at)} {outcome} in {about}"
    lines = [f"call {plain(call.tool)} {named_values(call.arguments, full)}"] if call else []
    rules = {name: why for event in events for name, why in event.rules.items()}
    lines += [plain(f"rule {name}: {why}") for name, why in rules.items()]
    for event in events:
        title, *cells = diff_lines([event.change], full)
        lines += [f"{title} (related)" if event.related else title, *cells]
    yield from indented(lines)
