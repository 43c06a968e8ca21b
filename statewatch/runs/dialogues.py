"""Keeping what was said in a run, and what its tools answered."""

import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from statewatch.core import jsontext
from statewatch.core.model import Call, Run, Utterance
from statewatch.core.weights import weight_of
from statewatch.dialogue import weaving
from statewatch.dialogue.formats import Said
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun


def add_messages(context: Context, live: LiveRun, said: Sequence[Said]) -> None:
    if said:
        live.last_active = time.monotonic()
        keep(context, live.run, weaving.with_messages(live.run.messages, said, time.time_ns()))


def keep(context: Context, run: Run, dialogue: list[Utterance], *, whole: bool = True) -> None:
    """Make this the run's dialogue, as far as it fits, and record what has changed."""
    fitting = weaving.within(dialogue, context.settings.limits.dialogue_bytes)
    if not context.sizes.make_room(run, _weight(fitting) - _weight(run.messages)):
        fitting = run.messages
    cut = run.dialogue_cut or not whole or fitting != dialogue
    pairs = zip(run.messages, fitting, strict=False)
    unchanged = len(list(takewhile(lambda pair: pair[0] is pair[1], pairs)))
    if unchanged < max(len(fitting), len(run.messages)) or cut != run.dialogue_cut:
        run.messages, run.dialogue_cut = fitting, cut
        context.store.note_messages(run, unchanged)


def keep_result(context: Context, live: LiveRun, call: Call, result: Any) -> None:
    """A result that does not fit is not kept at all, since half a JSON value is none."""
    if context.settings.record_results:
        size = live.result_bytes + len(jsontext.dumps(result))
        fits = size <= context.settings.limits.result_bytes
        if fits and context.sizes.make_room(live.run, weight_of([result])):
            call.result, call.result_kept, live.result_bytes = result, True, size


def _weight(dialogue: Sequence[Utterance]) -> int:
    return weight_of([utterance.text for utterance in dialogue])
