"""The text of the rule behind a finding, as it stood when the run began."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.policy import Policy, parse_policies


class RuleTexts:
    def __init__(self, policies: Mapping[str, str], request: Mapping[str, Any] | None) -> None:
        self.policies = dict(policies)  # YAML by name
        if request is not None:
            self.policies["request"] = jsontext.dumps(request, indent=True).decode()

    def text(self, policy: str, rule: str) -> str | None:
        """The rule's own lines; the whole policy where they cannot be told apart."""
        whole = self.policies.get(policy)
        parsed = _parse(whole) if whole else None
        return parsed.rule_text(rule) if parsed and rule in parsed.rule_names else whole


@lru_cache(maxsize=64)
def _parse(text: str) -> Policy | None:
    try:
        return parse_policies([text]).policies[0]
    except BadInput:  # a request's JSON, or a policy of another version of statewatch
        return None
