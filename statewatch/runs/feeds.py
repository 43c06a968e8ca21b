"""What a sidecar cannot do when it learns of commits from a feed, after they have happened."""

from collections.abc import Iterator

from statewatch.core.errors import BadInput
from statewatch.policy import PolicySet

NEEDS_GATE = "needs the gate: with `capture: wal`, a commit is seen only after it has happened"


def refuse_what_needs_the_gate(policies: PolicySet) -> None:
    """Raises BadInput."""
    if reasons := [f"{what} {NEEDS_GATE}." for what in _gate_features(policies)]:
        raise BadInput("\n".join(reasons))


def _gate_features(policies: PolicySet) -> Iterator[str]:
    for policy in policies.policies:
        if policy.commit == "per_run":
            yield f"Policy {policy.name} has `commit: per_run`. To hold a run"
        for rule in policy.rules:
            if rule.section == "approve" and rule.selector and rule.selector.tables:
                where = policy.document.where(*rule.location)
                yield f"{where}: rule {rule.name} is an `approve` on rows. To approve a commit"
