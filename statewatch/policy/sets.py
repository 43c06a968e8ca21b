"""The policies that are in force, and those of them that apply to a run."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from statewatch.policy.building import policy_from_request
from statewatch.policy.coalitions import Coalition
from statewatch.policy.rulebook import Rulebook
from statewatch.policy.rules import Policy, matches

_KEPT_COPIES = 16  # of a workflow's policies, so that most runs compile nothing


class PolicySet:
    """Immutable, so a run can keep the set that it began with."""

    def __init__(self, policies: Iterable[Policy] = ()) -> None:
        self.policies = tuple(policies)
        self._by_workflow: dict[str | None, PolicySet] = {}
        self._by_intent: dict[tuple[str, int, bool], PolicySet] = {}

    @classmethod
    def union(cls, parts: Sequence["PolicySet"]) -> "PolicySet":
        joined = cls(policy for part in parts for policy in part.policies)
        joined.rulebooks = tuple(book for part in parts for book in part.rulebooks)  # as compiled
        return joined

    @cached_property
    def digest(self) -> str:
        digests = sorted(policy.digest for policy in self.policies)
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    @cached_property
    def workflows(self) -> frozenset[str]:
        return frozenset(name for policy in self.policies for name in policy.workflows)

    @cached_property
    def settle_seconds(self) -> float:
        return max((policy.settle_seconds for policy in self.policies), default=0)

    @cached_property
    def relates_changes_to_talk(self) -> bool:
        """Whether a rule's answer can depend on which came first: a change, or a call or word."""
        return any(
            rule.is_guard and (rule.run_tables or rule.reads_calls or rule.for_each)
            for policy in self.policies
            for rule in policy.rules
            if rule.reads_changes or rule.for_each or not (rule.selector and rule.selector.tools)
        )

    @cached_property
    def rulebooks(self) -> tuple[Rulebook, ...]:
        return (Rulebook(self.policies),) if self.policies else ()

    @cached_property
    def coalitions(self) -> list[Coalition]:
        return [Coalition.alone(book, policy) for book in self.rulebooks for policy in book.closed]

    def for_workflow(self, name: str) -> "PolicySet":
        named = name if name in self.workflows else None
        if named not in self._by_workflow:
            self._by_workflow[named] = PolicySet(
                policy
                for policy in self.policies
                if not policy.workflows or named in policy.workflows
            )
        return self._by_workflow[named]

    def for_intent(self, workflow: str, number: int, *, may_hold: bool) -> "PolicySet":
        """Copies of the policies that name the workflow, for a run's intent of this number.

        Where the run cannot be held any more, a `per_run` policy enforces at each commit.
        """
        key = (workflow, number, may_hold)
        copies = self._by_intent.get(key) or PolicySet(
            policy.copy(policy.commit if may_hold else "per_transaction")
            for policy in self.policies
            if workflow in policy.workflows
        )
        if number < _KEPT_COPIES:
            self._by_intent[key] = copies
        return copies

    def with_request(self, request: Mapping[str, Any]) -> "PolicySet":
        """This set and the `expect` that came with a run. Raises BadInput."""
        return PolicySet.union([self, PolicySet([policy_from_request(request)])])

    def refusing_tool(self, tool: str) -> list[Policy]:
        return [policy for policy in self._listing_tools if not matches(tool, policy.tools or ())]

    @cached_property
    def _listing_tools(self) -> list[Policy]:
        return [policy for policy in self.policies if policy.tools is not None]
