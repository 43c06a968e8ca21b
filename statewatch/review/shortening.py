"""Laying a run out as text, with all that others wrote fenced, within a number of characters."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

FENCE = "| "
_SHORTEST_CUT = 400  # characters; below this, leaving whole excerpts out loses less
_NOTICE = "This run is too long to show whole. Each place where something is left out is marked."


class Excerpt(NamedTuple):
    heading: str  # statewatch's own words
    text: str  # anyone's


class RunPart(NamedTuple):
    title: str
    excerpts: Sequence[Excerpt]


def fit(parts: Sequence[RunPart], limit: int) -> tuple[str, bool]:
    """The text, and whether it had to be shortened.

    First the longest excerpts lose their middle, all to one length. If that is not enough, the
    parts with the most excerpts lose their middle ones, all to one number.
    """
    most = max(len(part.excerpts) for part in parts)
    whole = _laid_out(parts, length=limit, count=min(most, limit))
    if len(whole) <= limit:
        return whole, False

    def shortened(length: int, count: int) -> str:
        return f"{_NOTICE}\n\n{_laid_out(parts, length, count)}"

    count = _largest(1, min(most, limit), lambda count: shortened(_SHORTEST_CUT, count), limit)
    length = _largest(_SHORTEST_CUT, limit, lambda length: shortened(length, count), limit)
    return shortened(length, count), True


def _largest(low: int, high: int, text_at: Callable[[int], str], limit: int) -> int:
    """The largest number in the range whose text fits, or else the lowest."""
    fitting = bisect_right(range(low, high + 1), limit, key=lambda number: len(text_at(number)))
    return low + max(fitting - 1, 0)


def _laid_out(parts: Sequence[RunPart], length: int, count: int) -> str:
    blocks = []
    for title, excerpts in parts:
        blocks.append(f"# {title}")
        left_out = max(len(excerpts) - count, 0)
        first = count // 2
        blocks += [_excerpt(each, length) for each in excerpts[:first]]
        if left_out:
            blocks.append(f"[{left_out} of these {len(excerpts)} are left out here]")
        blocks += [_excerpt(each, length) for each in excerpts[first + left_out :]]
    return "\n\n".join(blocks)


def _excerpt(excerpt: Excerpt, length: int) -> str:
    heading, text = excerpt
    if len(text) <= length:
        return "\n".join([heading, *_fenced(text)])
    half = length // 2
    gap = f"[{len(text) - 2 * half} characters are left out here]"
    return "\n".join([heading, *_fenced(text[:half]), gap, *_fenced(text[-half:])])


def _fenced(text: str) -> list[str]:
    """A mark on every line has no end that the text could forge, as a closing tag has."""
    return [FENCE + line for line in text.splitlines()]
