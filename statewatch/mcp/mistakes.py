"""Telling an agent's mistyped argument, which fails a call and its probe's read alike, from an
outage that hides what a failed call has done."""

import enum
import re
from typing import NamedTuple

from statewatch.mcp.messages import Message
from statewatch.mcp.outcomes import Failure


class Rejection(NamedTuple):
    """A probe's read that was answered with an error."""

    tool: str
    arguments: Message  # None for one that the call lacks
    failure: Failure


class Mistake(enum.Enum):
    CERTAIN = enum.auto()  # both errors are of a class that blames the arguments
    PRESUMED = enum.auto()  # only their words do


def mistake_in(read: Rejection, tool: str, failed: Failure) -> Mistake | None:
    """Whether the read names no record, and the call of `tool` failed for that very reason."""
    given = read.arguments.values()
    if not given or any(isinstance(value, list | dict) for value in given):
        return None  # a batch may have been carried out up to its bad item
    if _blames_arguments(read.failure) and _blames_arguments(failed):
        return Mistake.CERTAIN
    if not all(_blames_arguments(one) or one.outcome is None for one in (read.failure, failed)):
        return None
    quotes_a_value = any(_mentions(failed.text, str(value)) for value in given if value is not None)
    if _blames_arguments(read.failure):
        return Mistake.PRESUMED if quotes_a_value else None
    same_words = failed.text.replace(tool, "") == read.failure.text.replace(read.tool, "")
    names_an_argument = any(_mentions(failed.text, name) for name in read.arguments)
    return Mistake.PRESUMED if same_words and (quotes_a_value or names_an_argument) else None


def _blames_arguments(failure: Failure) -> bool:
    """A `not_found` that never ran is about the tool."""
    return failure.outcome == "invalid_arguments" or (
        failure.outcome == "not_found" and failure.ran
    )


def _mentions(text: str, word: str) -> bool:
    if not word or word not in text:
        return False
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) is not None
