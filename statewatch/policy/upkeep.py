"""What the database changes by itself, which is no fault of the agent's."""

from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal

from statewatch.core import values
from statewatch.core.model import Run, now
from statewatch.core.records import Catalog, Change, Table
from statewatch.policy.rulebook import Rulebook
from statewatch.policy.sets import PolicySet

_ANY_ZONE = timedelta(days=1)


def is_upkeep(table: Table, change: Change, position: int, run: Run) -> bool:
    """Whether the database, and not the writer, gave a column its value in an update.

    A delete and an insert add up to an update that no update trigger has seen. So a time or a
    count must also be one that the trigger could have given.
    """
    column = table.columns[position]
    before, after = (change.before or change.row)[position], change.row[position]
    if column.upkeep == "clock":
        first, last = run.started_at - _ANY_ZONE, now() + _ANY_ZONE
        return f"{first:%Y-%m-%d}" <= (after or "")[:10] <= f"{last:%Y-%m-%d}"
    if column.upkeep == "counter":
        old, new = values.to_json(column.base, before), values.to_json(column.base, after)
        return isinstance(old, int | Decimal) and isinstance(new, int | Decimal) and new > old
    return column.upkeep == "formula"


def column_advice(table: Table, position: int) -> str:
    """A sentence to follow a finding about a column that a trigger may have set, or nothing."""
    column = table.columns[position]
    return _advice(column.trigger or table.trigger, [f"{table.name}.{column.name}"])


def record_advice(change: Change) -> str:
    """A sentence to follow a finding about a record that a trigger may have written, or nothing."""
    table = change.table
    if not table.trigger:
        return ""
    columns = change.changed_columns() if change.op == "update" else ["*"]
    return _advice(table.trigger, [f"{table.name}.{column}" for column in columns])


def _advice(trigger: str, patterns: list[str]) -> str:
    listed = ", ".join(f"`{pattern}`" for pattern in patterns)
    return f" If the trigger {trigger} did that, add {listed} to `ignore`." if trigger else ""


def trigger_warnings(policies: PolicySet, catalog: Catalog) -> Iterator[str]:
    """As `file:line: text`, the columns that a trigger may set against a rule's list of columns."""
    for policy in policies.policies:
        binding = Rulebook([policy]).bind(catalog)
        warned: set[str] = set()
        for rule in policy.rules:
            selector = rule.selector
            if rule.section not in ("expect", "allow") or not selector:
                continue
            updates = not selector.ops or "update" in selector.ops
            for table in binding.all_tables(selector) if updates else ():
                allowed, ignored = (
                    binding.rule(rule, table).columns,
                    binding.view(policy, table).ignored,
                )
                for at, column in enumerate(table.columns):
                    pattern = f"{table.name}.{column.name}"
                    judged = allowed is not None and at not in allowed and at not in ignored
                    if judged and column.trigger and not column.upkeep and pattern not in warned:
                        warned.add(pattern)
                        yield (
                            f"{policy.document.where(*rule.location)}: the trigger "
                            f"{column.trigger} may set {pattern}, which would be `extra`; if the "
                            f"agent has no say in it, add `{pattern}` to `ignore`"
                        )
