"""Which closed policies are judged together: a change is extra if none of them selects it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from statewatch.policy.rulebook import Rulebook
from statewatch.policy.rules import Policy


class Member(NamedTuple):
    book: Rulebook
    policy: Policy
    intent: int | None = None  # the members that one intent brought have the same number


@dataclass(frozen=True, eq=False)
class Coalition:
    """Without intents, each closed policy is one by itself."""

    # One that is not closed selects nothing, but what it ignores is ignored.
    members: Sequence[Member]
    # The members whose own rules must hold. The others only account for changes.
    binding: frozenset[Policy]
    # The policy that objects to a stray change, so its mode decides what comes of one.
    speaker: Policy
    # Those of `binding` that are held to their limits alone, and owe nothing.
    released: frozenset[Policy] = frozenset()

    @classmethod
    def alone(cls, book: Rulebook, policy: Policy) -> "Coalition":
        return cls([Member(book, policy)], frozenset([policy]), policy)


def speaker_among(policies: Sequence[Policy]) -> Policy:
    """The one that would refuse a stray change soonest."""
    return min(policies, key=lambda policy: (policy.mode != "enforce", policy.holds_runs))
