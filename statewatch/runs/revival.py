"""Making a run that was read from the ledger fit to be judged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from statewatch.core.model import Decision, Run
from statewatch.core.netting import NetChanges
from statewatch.core.records import Catalog, Table
from statewatch.core.redaction import has_hash, is_redacted
from statewatch.policy import PolicySet, parse_policies
from statewatch.policy.hashes import reading_hashes
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun


def revived(
    context: Context, run: Run, policy_texts: Sequence[str], besides: PolicySet | None = None
) -> LiveRun:
    """Under the policies that it began with, and those `besides`. Raises BadInput."""
    loaded = _parsed(tuple(policy_texts))
    policies = loaded.for_workflow(run.workflow)
    names = {policy.name for policy in policies.policies}
    if run.request is not None and "request" not in names:
        policies = policies.with_request(run.request)
    if besides and (more := [each for each in besides.policies if each.name not in names]):
        policies = PolicySet.union([policies, PolicySet(more)])
    run.decisions = [in_catalog(context.database.catalog, each) for each in run.decisions]
    run.changes = NetChanges()
    for decision in run.decisions:
        if decision.kept:
            run.changes.add(decision.changes)
    live = context.bring_to_life(run, policies, loaded)
    live.judge.count_changes()
    live.kept_changes = sum(len(each.changes) for each in run.decisions if each.kept)
    return live


def in_catalog(catalog: Catalog, decision: Decision) -> Decision:
    """The ledger does not keep all that the judge asks of a table, such as its collations."""
    stored = {change.table for change in decision.changes}
    tables = {table: _as_known(catalog, table) for table in stored}
    changes = [replace(each, table=tables[each.table]) for each in decision.changes]
    return replace(decision, changes=changes)


def _as_known(catalog: Catalog, stored: Table) -> Table:
    known = catalog.tables.get(stored.name)
    return known if known and _shape(known) == _shape(stored) else stored


def _shape(table: Table) -> tuple[object, ...]:
    return (table.key, *((column.name, column.type) for column in table.columns))


@lru_cache(maxsize=16)
def _parsed(policy_texts: tuple[str, ...]) -> PolicySet:
    return parse_policies(policy_texts)


def reads_hashes(live: LiveRun) -> bool:
    """Whether its verdict could rest on a value that the ledger has only as a hash."""
    run = live.run
    if has_hash([run.request, [intent.get("expect") for intent in run.stated_intents]]):
        return True
    changes = (change for decision in run.decisions if decision.kept for change in decision.changes)
    if any(is_redacted(each.row[at]) for each in changes for at in each.table.key_positions):
        return True
    rules = [rule for policy in live.policies.policies for rule in policy.rules]
    return any(reading_hashes(rules, run))
