"""Making one dialogue of messages and model calls, which repeat each other and come in any order.

A dialogue is kept in the order of `Utterance.at`. That is all the state there is, so a run that
was read from the ledger can take a late span as an open one does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from statewatch.core.model import Utterance
from statewatch.dialogue.formats import Said

_OVERHEAD_BYTES = 64  # of an utterance, so that empty ones fill a dialogue too

# Gives texts that are the same one spelling, although the ledger may have one of them as a hash.
Spelling = Callable[[str], str]


class ModelCall(NamedTuple):
    trace: str
    span: str
    at: int  # when it began, in nanoseconds since 1970
    given: Sequence[Said]  # the history, and what is new
    answered: Sequence[Said]
    run: str | None = None  # if its span names one
    whole: bool = True  # False if some of its messages were dropped, hidden or cut on the way


def with_messages(dialogue: Sequence[Utterance], said: Sequence[Said], at: int) -> list[Utterance]:
    """Append. Only what spans have told already is not repeated."""
    if dialogue and all(each.span for each in dialogue):
        said = _unheard(_said(dialogue, str), said)
    at = max(at, dialogue[-1].at) if dialogue else at
    return _numbered([*dialogue, *(Utterance(0, role, text, at) for role, text in said)])


def with_model_call(
    dialogue: Sequence[Utterance], call: ModelCall, spell: Spelling = str
) -> list[Utterance]:
    if any(each.span == call.span for each in dialogue):
        return list(dialogue)
    earlier = [each for each in dialogue if each.at <= call.at]
    later = dialogue[len(earlier) :]
    originals = {Said(role, spell(text)): text for role, text in [*call.given, *call.answered]}
    given, answered = _said(call.given, spell), _said(call.answered, spell)
    new = _news(_said(earlier, spell), given, answered)
    own = [Utterance(0, said.role, originals[said], call.at, call.span) for said in new]
    return _numbered([*earlier, *own, *_without_repeats(later, new, answered, spell)])


def within(dialogue: Sequence[Utterance], most_bytes: int) -> list[Utterance]:
    """The beginning that fits. The utterance that crosses the limit is cut short."""
    kept: list[Utterance] = []
    room = most_bytes
    for each in dialogue:
        text = each.text.encode()
        room -= _OVERHEAD_BYTES
        if len(text) > room:
            if room > 0:
                kept.append(replace(each, text=text[:room].decode(errors="ignore")))
            break
        kept.append(each)
        room -= len(text)
    return kept


def _news(heard: list[Said], given: list[Said], answered: list[Said]) -> list[Said]:
    """What a model call adds to the dialogue before it."""
    prompts = [said for said in given if said.role == "system" and said not in heard]
    turns, history = _turns(heard), _turns(given)
    if not prompts and turns == [*history, *answered]:
        return []  # two instrumentations saw the one call
    if shared := _overlap(turns, history):
        new = history[shared:]
    elif any(said.role == "assistant" for said in history) or (
        prompts and history[:1] == turns[:1]
    ):
        new = _unheard(turns, history)  # a history that was edited, or is shown to a second agent
    else:
        new = history  # the provider keeps the history, so a second "yes" is no repeat
    return [*prompts, *new, *answered]


def _turns(said: Sequence[Said]) -> list[Said]:
    return [each for each in said if each.role != "system"]


def _overlap(heard: list[Said], history: list[Said]) -> int:
    """How much of the dialogue's end a history begins with."""
    for size in range(min(len(heard), len(history)), 0, -1):
        if heard[-size] == history[0] and heard[-size:] == history[:size]:
            return size
    return 0


def _unheard(heard: list[Said], history: Sequence[Said]) -> list[Said]:
    """What of a history is not among `heard` in that order."""
    new: list[Said] = []
    reached = 0
    last_answer = max(
        (at for at, said in enumerate(history) if said.role == "assistant"), default=-1
    )
    for at, said in enumerate(history):
        # A system prompt leads each history, wherever it was first heard.
        if said.role == "system" and said in heard:
            continue
        try:
            reached = heard.index(said, reached) + 1
        except ValueError:
            if at == last_answer:  # what replies to an unheard answer is unheard too
                return [*new, *history[at:]]
            new.append(said)
    return new


def _without_repeats(
    later: Sequence[Utterance], new: list[Said], answered: list[Said], spell: Spelling
) -> list[Utterance]:
    """A later call that came first has told, in its history, what belongs to this one."""
    kept: list[Utterance] = []
    prompts = {said for said in new if said.role == "system"}
    owed = _turns(new)
    for _, utterances in groupby(later, lambda each: (each.at, each.span)):
        group = list(utterances)
        told = _said(group, spell)
        repeats: set[int] = set()
        # A group's last utterance is its own answer, unless it tells of the very same call.
        if owed and ((answered or owed)[-1] in told[:-1] or _turns(told) == owed):
            reached = 0
            for said in owed:
                if said in told[reached:]:
                    reached = told.index(said, reached) + 1
                    repeats.add(reached - 1)
            owed = []
        kept += [u for at, u in enumerate(group) if at not in repeats and told[at] not in prompts]
    return kept


def _said(utterances: Sequence[Utterance | Said], spell: Spelling) -> list[Said]:
    return [Said(each.role, spell(each.text)) for each in utterances]


def _numbered(dialogue: Sequence[Utterance]) -> list[Utterance]:
    return [u if u.seq == seq else replace(u, seq=seq) for seq, u in enumerate(dialogue, 1)]
