"""A readable copy of an ended run's dialogue, with hashes for the values that are redacted.

It is made at the end, since a value that the customer says first may reach a row only later, and
the ledger cannot take anything back.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from statewatch.core.model import Mask, Run, Utterance
from statewatch.core.redaction import Redaction, is_redacted, leaves
from statewatch.dialogue.secrets import secrets_of

_SHORT = 3  # letters and digits. So short a value is part of too many words, and must stand alone
# Commits wait while this runs, so these bound its work.
_MOST_VALUES = 20_000
_MOST_COMPARED = 200_000_000  # spellings times characters
_MOST_CANDIDATES = 100_000  # places that have a spelling, if only within a word
_MOST_PLACES = 200  # in one message


class CannotMask(Exception):
    """Says why the dialogue stays hashed."""


class _Place(NamedTuple):
    start: int
    end: int
    secret: str


def masked(run: Run, redaction: Redaction) -> list[Utterance]:
    """The dialogue, with a mask on each utterance that had none."""
    bare = [each for each in run.messages if each.mask is None and not each.is_hashed]
    spellings = _sought(run, redaction, [each.text for each in bare])
    masks = {}
    for each in bare:
        digest = redaction.digest(each.text) or ""
        # The limit may have cut it in the middle of a value.
        may_be_cut = run.dialogue_cut and each is run.messages[-1]
        text = None if may_be_cut else _masked_text(each.text, spellings, redaction)
        masks[each.seq] = Mask(digest if text is None else text, digest)
    return [replace(u, mask=masks[u.seq]) if u.seq in masks else u for u in run.messages]


def stored_reply(run: Run, redaction: Redaction) -> str | None:
    """Masked if the config allows that and it can be done, or else as any free text."""
    if run.reply and redaction and redaction.masks and not is_redacted(run.reply):
        with suppress(CannotMask):
            text = _masked_text(run.reply, _sought(run, redaction, [run.reply]), redaction)
            if text is not None:
                return text
    return redaction.free_text(run.reply)


def _sought(run: Run, redaction: Redaction, texts: Sequence[str]) -> dict[str, str]:
    try:
        return _occurring(_spellings(secrets_of(run, redaction)), texts)
    except RecursionError:
        raise CannotMask("a value is nested too deeply") from None


def _spellings(secrets: Iterable[Any]) -> dict[str, str]:
    """Each secret, by the letters and digits of each way to write it."""
    found: dict[str, str] = {}
    for count, leaf in enumerate(leaf for secret in secrets for leaf in leaves(secret)):
        text = str(leaf)
        if is_redacted(text):
            raise CannotMask("its redacted values are known only as hashes")
        if count == _MOST_VALUES:
            raise CannotMask(f"the run has over {_MOST_VALUES} redacted values")
        ways = [text, json.dumps(text), json.dumps(text, ensure_ascii=False)]
        if isinstance(leaf, Decimal) and "." in text:
            ways.append(text.rstrip("0"))
        for way in ways:
            found.setdefault(_essence(way), text)
    found.pop("", None)
    return found


def _occurring(spellings: Mapping[str, str], texts: Sequence[str]) -> dict[str, str]:
    """Those that are worth looking for in each text."""
    essence = " ".join(map(_essence, texts))
    if len(spellings) * len(essence) <= _MOST_COMPARED:
        counts = {spelling: count for spelling in spellings if (count := essence.count(spelling))}
        if sum(counts.values()) <= _MOST_CANDIDATES:
            return {spelling: spellings[spelling] for spelling in counts}
    raise CannotMask("it is too long for these redacted values")


def _essence(text: str) -> str:
    """Case, spaces and punctuation do not make it another value."""
    return "".join(filter(str.isalnum, text.casefold()))


def _masked_text(text: str, spellings: Mapping[str, str], redaction: Redaction) -> str | None:
    """None if there is too much to mask."""
    places = []
    for place in _places(text, spellings):
        places.append(place)
        if len(places) > _MOST_PLACES:
            return None
    pieces, done = [], 0
    for start, end, secret in sorted(places, key=lambda place: (place.start, -place.end)):
        if end > done:
            pieces += [text[done:start], redaction.digest(secret) or ""]
            done = end
    return "".join([*pieces, text[done:]])


def _places(text: str, spellings: Mapping[str, str]) -> Iterator[_Place]:
    essence = _essence(text)
    present = [spelling for spelling in spellings if spelling in essence]
    if not present:
        return
    # For each character of the essence, where it stands in the text.
    origins = [at for at, one in enumerate(text) for part in one.casefold() if part.isalnum()]
    for spelling in present:
        at = essence.find(spelling)
        while at >= 0:
            start, end = origins[at], origins[at + len(spelling) - 1] + 1
            if len(spelling) > _SHORT or _stands_alone(text, start, end):
                yield _Place(start, end, spellings[spelling])
            at = essence.find(spelling, at + 1)


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Whether no digit goes on from its digits, and no letter from its letters."""
    before, after = text[max(start - 1, 0) : start], text[end : end + 1]
    if text[max(start - 2, 0) : start] in ("\\n", "\\r", "\\t"):  # white space, in JSON
        before = ""
    return not (_continues(before, text[start]) or _continues(after, text[end - 1]))


def _continues(neighbour: str, edge: str) -> bool:
    # Many scripts put no space between words.
    return neighbour.isascii() and neighbour.isalnum() and neighbour.isdigit() == edge.isdigit()
