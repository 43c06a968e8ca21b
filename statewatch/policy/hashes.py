"""Which rules would go wrong on a run from the ledger, since they read what is redacted."""

from collections.abc import Iterable, Iterator

from statewatch.core.model import Run
from statewatch.core.redaction import has_hash, is_redacted, quotes_hash
from statewatch.policy.expressions import WHOLE_ROW
from statewatch.policy.rules import Rule, matches


def reading_hashes(rules: Iterable[Rule], run: Run) -> Iterator[Rule]:
    hidden = {
        (change.table, column.name)
        for decision in run.decisions
        for change in decision.changes
        for row in filter(None, (change.before, change.after))
        for column, text in zip(change.table.columns, row, strict=True)
        if is_redacted(text)
    }
    given = [run.params, *(i.get("params", {}) for i in run.stated_intents)]
    params = {name for each in given for name, value in each.items() if has_hash(value)}
    if run.reply and quotes_hash(run.reply):  # hashed whole, or masked
        params.add("reply")
    in_arguments = any(has_hash([call.arguments, call.result]) for call in run.calls)
    for rule in rules:
        tables = [
            t for selector in (rule.selector, rule.for_each) if selector for t in selector.tables
        ]
        columns = {
            column
            for table, column in hidden
            if rule.reads_changes
            or any(
                matches(name, tables) for name in (table.name, f"{table.schema}.{table.relation}")
            )
        }
        reads_column = columns and (WHOLE_ROW in rule.column_names or columns & rule.column_names)
        if reads_column or params & rule.params or (in_arguments and rule.reads_calls):
            yield rule
