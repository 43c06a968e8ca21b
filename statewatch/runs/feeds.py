"""What a sidecar cannot do when it learns of commits from a feed, after they have happened."""

from collections.abc import Iterator

from statewatch.core.errors import BadInput
from statewatch.policy import PolicySet
from statewatch.policy.scopes import picks_everybodys

NEEDS_GATE = "needs the gate: with `capture: wal`, a commit is seen only after it has happened"


def refuse_what_needs_the_gate(policies: PolicySet) -> None:
    """Raises BadInput."""
    if reasons := [f"{what} {NEEDS_GATE}." for what in _gate_features(policies)]:
        raise BadInput("\n".join(reasons))


def scope_warnings(policies: PolicySet) -> list[str]:
    """Of `expect` rules that would take other people's changes for a run's."""
    scoped = {
        table
        for policy in policies.policies
        for entry in policy.scope
        if entry.selector
        for table in entry.selector.tables
    }
    return [
        f"{policy.document.where(*rule.location)}: rule {rule.name} has no key and no param in its "
        "selector, so anybody's change can meet or break it. Give its table a `scope`, or set "
        "`attribution: tagged` if the backend tags its writes."
        for policy in policies.policies
        for rule in policy.rules
        if rule.selector and picks_everybodys(rule) and not scoped.issuperset(rule.selector.tables)
    ]


def _gate_features(policies: PolicySet) -> Iterator[str]:
    for policy in policies.policies:
        if policy.commit == "per_run":
            yield f"Policy {policy.name} has `commit: per_run`. To hold a run"
        for rule in policy.rules:
            if rule.section == "approve" and rule.selector and rule.selector.tables:
                where = policy.document.where(*rule.location)
                yield f"{where}: rule {rule.name} is an `approve` on rows. To approve a commit"
