"""Where two texts differ, for a reader who could not tell them apart by looking."""

import re
import unicodedata
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

_LONGEST_WORD = 40  # characters
_WORD = rf"[\w.@-]{{1,{_LONGEST_WORD}}}"
_TOKEN = re.compile(rf"{_WORD}|.", re.DOTALL)
_MOST_TOKENS = 3000  # matching takes time that grows with their square
_CONTEXT = 50  # characters that are kept at each end of a long equal stretch
_SIGNS = {" ": "·", "\t": "→", "\n": "↵\n"}


class Passage(NamedTuple):
    """A stretch of one of the texts. One that is `folded` is equal, and too long to show."""

    kind: Literal["equal", "changed", "folded"]
    text: str


def compare(before: str, after: str) -> tuple[list[Passage], list[Passage]]:
    """Both texts as passages. What only one has is an empty `changed` passage of the other."""
    old: list[Passage] = []
    new: list[Passage] = []
    for one, other in _aligned(before, after):
        if one == other:
            old += _folded(one)
            new += _folded(other)
        else:
            old.append(Passage("changed", _visible(one, other)))
            new.append(Passage("changed", _visible(other, one)))
    return old, new


def _aligned(before: str, after: str) -> Iterator[tuple[str, str]]:
    """Pairs of stretches that are equal or replace each other, in order."""
    start = _shared_words(before, after)
    end = _shared_words(before[start:][::-1], after[start:][::-1])
    old, new = before[start : len(before) - end], after[start : len(after) - end]
    yield before[:start], after[:start]
    yield from _matched(old, new)
    yield before[len(before) - end :], after[len(after) - end :]


def _shared_words(one: str, other: str) -> int:
    """The length of their common start, less the word in which they part."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    if not (re.match(_WORD, one[low : low + 1]) or re.match(_WORD, other[low : low + 1])):
        return low
    begun = re.search(rf"{_WORD}\Z", one[max(low - _LONGEST_WORD, 0) : low])
    return low - len(begun[0]) if begun else low


def _matched(old: str, new: str) -> Iterator[tuple[str, str]]:
    if max(len(old), len(new)) > _MOST_TOKENS * _LONGEST_WORD:
        yield old, new
        return
    ones, others = _TOKEN.findall(old), _TOKEN.findall(new)
    if max(len(ones), len(others)) > _MOST_TOKENS:
        yield old, new
        return
    for _, old_start, old_end, start, end in SequenceMatcher(None, ones, others).get_opcodes():
        yield "".join(ones[old_start:old_end]), "".join(others[start:end])


def _folded(text: str) -> list[Passage]:
    if len(text) <= 6 * _CONTEXT:
        return [Passage("equal", text)] if text else []
    return [
        Passage("equal", text[:_CONTEXT]),
        Passage("folded", text[_CONTEXT:-_CONTEXT]),
        Passage("equal", text[-_CONTEXT:]),
    ]


def _visible(text: str, counterpart: str) -> str:
    """With signs for blanks at its ends, and escapes for accents that differ only in encoding."""
    if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", counterpart):
        return text.encode("ascii", "backslashreplace").decode()
    inner = text.strip()
    start = len(text) - len(text.lstrip())
    return _signs(text[:start]) + inner + _signs(text[start + len(inner) :])


def _signs(blanks: str) -> str:
    return "".join(_SIGNS.get(blank) or ascii(blank)[1:-1] for blank in blanks)
