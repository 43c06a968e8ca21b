"""Each rule's share of false alarms, and how much that share can be trusted."""

from collections.abc import Iterable

from statewatch.core.documents import Document
from statewatch.ledger.alarms import AlarmCounts
from statewatch.reliability.intervals import clopper_pearson, tidy


def shares(counts: Iterable[AlarmCounts]) -> list[Document]:
    """Among the resolved runs alone. With none, there is neither a share nor an interval."""
    return [
        {
            **each._asdict(),
            "resolved": each.resolved,
            "share": tidy(each.false_alarms / each.resolved) if each.resolved else None,
            "interval": clopper_pearson(each.resolved, each.false_alarms)
            if each.resolved
            else None,
        }
        for each in counts
    ]
