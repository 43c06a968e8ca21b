"""A record's history as lines for a terminal."""

from collections.abc import Iterator
from itertools import groupby

from statewatch.cli._ledger_text import _diff, _indented, _named_values, _time, _word, plain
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
    yield f"{_time(first.decision.at)} {_word(first.outcome.replace('_', ' '))} in {about}"
    lines = [f"call {plain(call.tool)} {_named_values(call.arguments, full)}"] if call else []
    rules = {name: why for event in events for name, why in event.rules.items()}
    lines += [plain(f"rule {name}: {why}") for name, why in rules.items()]
    for event in events:
        title, *cells = _diff([event.change], full)
        lines += [f"{title} (related)" if event.related else title, *cells]
    yield from _indented(lines)
