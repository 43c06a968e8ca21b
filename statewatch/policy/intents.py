"""What a run's intents make of its policies.

Each intent brings its own copy of its workflow's policies, so that two intents of one workflow
differ in their params and counts. docs/runs.md says what an intent can and cannot change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from statewatch.core import values
from statewatch.core.model import IntentList, Run
from statewatch.policy.building import policy_from_request
from statewatch.policy.coalitions import Coalition, Member, speaker_among
from statewatch.policy.rules import INTENTS, Policy
from statewatch.policy.sets import PolicySet

_NOTHING_CHANGES = PolicySet([policy_from_request({"expect": []}, INTENTS)])


@dataclass(frozen=True, eq=False)
class Intent:
    document: Mapping[str, Any]  # `workflow` and `params`, or `expect` and `ignore`
    policies: PolicySet
    stated: IntentList  # the first list that had it

    @property
    def workflow(self) -> str | None:
        return self.document.get("workflow")

    @property
    def params(self) -> Mapping[str, Any]:
        return self.document.get("params") or {}

    def successor_in(self, intents: Sequence["Intent"], run: Run) -> "Intent | None":
        """Itself, or one that is the same but for params that this one had no value for."""
        if self in intents:
            return self
        return next((other for other in intents if self._is_completed_by(other, run)), None)

    def _is_completed_by(self, other: "Intent", run: Run) -> bool:
        mine, theirs = {**run.params, **self.params}, {**run.params, **other.params}
        if self.workflow is None or self.workflow != other.workflow:
            return False
        # `now` has a value even if none is given.
        return mine.get("now") == theirs.get("now") and all(
            value is None or values.frozen(value) == values.frozen(theirs.get(name))
            for name, value in mine.items()
        )


@dataclass(frozen=True, eq=False)
class Intents:
    """A run's policies, as its lists of intents so far have left them."""

    own: PolicySet  # those that it has without any intent
    current: Sequence[Intent] | None = None  # None until a list is given
    opening: Sequence[Intent] = ()  # those that it was opened with, if one of them enforces
    replaced: Sequence[Intent] = ()  # their `require`, `approve` and `tools` still hold
    copies: int = 0  # how many intents have been given policies

    @classmethod
    def guarding(cls, intent: Intent) -> "Intents":
        """Nothing but the `require`, `approve` and `tools` of one intent."""
        return cls(PolicySet(), replaced=[intent])

    def after(self, stated: IntentList, loaded: PolicySet, run: Run) -> "Intents":
        """With a new list in place of the old. Raises BadInput."""
        known = {values.frozen(intent.document): intent for intent in self.every}
        current, copies = [], self.copies
        for same, document in {values.frozen(each): each for each in stated.intents}.items():
            if same in known:
                current.append(known[same])
                continue
            if "workflow" in document:
                may_hold = run.per_run or (stated.at_opening and run.origin == "api")
                policies = loaded.for_intent(document["workflow"], copies, may_hold=may_hold)
            else:
                policies = PolicySet([policy_from_request(document, INTENTS)])
            current.append(Intent(document, policies, stated))
            copies += 1
        replaced = [
            old for old in self.every if old.workflow and not old.successor_in(current, run)
        ]
        opening = list(dict.fromkeys(old.successor_in(current, run) or old for old in self.opening))
        if stated.at_opening and _enforcing(current):
            opening = current
        return replace(self, current=current, opening=opening, replaced=replaced, copies=copies)

    @cached_property
    def every(self) -> list[Intent]:
        """All that have a say in the run."""
        return list(dict.fromkeys([*(self.current or ()), *self.opening, *self.replaced]))

    @cached_property
    def policies(self) -> PolicySet:
        brought = [intent.policies for intent in self.every]
        if self._wants_nothing:
            brought.append(_NOTHING_CHANGES)
        return PolicySet.union([self.own, *brought]) if brought else self.own

    @cached_property
    def by_policy(self) -> Mapping[Policy, Mapping[str, Any]]:
        """The intent that brought each policy, as it was given."""
        return {policy: each.document for each in self.every for policy in each.policies.policies}

    @cached_property
    def coalitions(self) -> Sequence[Coalition]:
        """The strictest first, since a stray change is reported by the first that finds it."""
        if self.current is None:
            return self.own.coalitions
        found = [alone for alone in self.own.coalitions if alone.speaker.mode == "enforce"]
        if self.opening and set(self.opening) != set(self.current):
            enforced = _enforcing(self.opening)
            released = frozenset(policy for policy in enforced if not policy.holds_runs)
            members = self._members([intent.policies for intent in self.opening])
            found.append(Coalition(members, frozenset(enforced), speaker_among(enforced), released))
        brought = [intent.policies for intent in self.current]
        members = self._members([_NOTHING_CHANGES] if self._wants_nothing else brought)
        # An enforcing policy of the run's own stands above, by itself.
        binding = [
            policy
            for _, policy, intent in members
            if policy.closed and (intent is not None or policy.mode != "enforce")
        ]
        if binding:
            found.append(Coalition(members, frozenset(binding), speaker_among(binding)))
        return found

    @property
    def _wants_nothing(self) -> bool:
        """The list is empty, or has only workflows that no policy names."""
        return self.current is not None and not any(i.policies.policies for i in self.current)

    def _members(self, brought: Sequence[PolicySet]) -> list[Member]:
        return [
            Member(book, policy, number)
            for number, policies in [*enumerate(brought), (None, self.own)]
            for book in policies.rulebooks
            for policy in book.policies
        ]


def _enforcing(intents: Sequence[Intent]) -> list[Policy]:
    policies = (policy for intent in intents for policy in intent.policies.policies)
    return [policy for policy in policies if policy.closed and policy.mode == "enforce"]
