"""The overview: silent failures over time, by kind and by rule."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from statewatch.console.query import PageQuery
from statewatch.console.silent import SilentCounts
from statewatch.core.documents import Document
from statewatch.core.model import now
from statewatch.ledger import reading
from statewatch.ledger.filters import PASSED

KINDS = ("wrong", "missing", "extra")
_RULES_SHOWN = 8


class Window(NamedTuple):
    title: str
    step: timedelta
    steps: int
    labelled_every: int  # steps
    label: str  # strftime's format

    def starts(self) -> list[datetime]:
        """Of its steps. The last is the one that is under way."""
        moment = now()
        last = moment - (moment - datetime(1970, 1, 1, tzinfo=UTC)) % self.step
        return [last - number * self.step for number in reversed(range(self.steps))]


WINDOWS = {
    "1h": Window("1 hour", timedelta(minutes=2), 30, 5, "%H:%M"),
    "24h": Window("24 hours", timedelta(hours=1), 24, 3, "%H:%M"),
    "7d": Window("7 days", timedelta(hours=6), 28, 4, "%b %d"),
    "30d": Window("30 days", timedelta(days=1), 30, 5, "%b %d"),
}

# Unless it is for rehearsals, each of these reads one partial index, and not the table.
_VERDICTS = """
    select verdict, count(*) from statewatch.entries where ending is not null and {} group by 1
"""
_REFUSALS = """
    select decision, count(*) from statewatch.entries
    where decision <> 'allowed' and kind = 'decision' and {} group by 1
"""
# Of the runs with the verdict `pass`, those that do not count as passed.
_CUT_SHORT = f"""
    select 'cut_short', count(*) from statewatch.entries
    where verdict = 'pass' and ending in ('error', 'abandoned', 'truncated')
        and not {PASSED} and {{}}
"""
_ROLLBACKS = "select 'rolled_back', count(*) from statewatch.entries where {}"
_WAITING = (
    "select count(*) from statewatch.approvals where state = 'pending' and expires_at > now()"
)


def count_silent(connection: reading.SyncConnection) -> dict[str, SilentCounts]:
    """For each window; done at start-up, so that no visitor waits for it."""
    counts = {name: SilentCounts(window.step) for name, window in WINDOWS.items()}
    for name, window in WINDOWS.items():
        counts[name].since(connection, window.starts()[0])
    return counts


def overview(
    silent: dict[str, SilentCounts], connection: reading.SyncConnection, query: PageQuery
) -> Document:
    chosen = query.choice("window", WINDOWS) or "24h"
    starts = WINDOWS[chosen].starts()
    since = starts[0]
    which = reading.Filter(since, rehearse=query.rehearse())

    bars: dict[datetime, Counter[str]] = {start: Counter() for start in starts}
    by_kind: Counter[str] = Counter()
    by_rule: defaultdict[str, Counter[datetime]] = defaultdict(Counter)
    for (start, kinds, rules, rehearse), count in silent[chosen].since(connection, since).items():
        if which.rehearse not in (None, rehearse):
            continue
        start = min(start, starts[-1])  # a sidecar's clock may be ahead
        bars[start][kinds[0] if len(kinds) == 1 else "several"] += count
        by_kind.update(dict.fromkeys(kinds, count))
        for rule in rules:
            by_rule[rule][start] += count

    verdicts = _count(connection, _VERDICTS, which)
    refusals = _count(connection, _REFUSALS, which)
    refusals += _count(connection, _ROLLBACKS, replace(which, rolled_back=True))
    worst = sorted(by_rule.items(), key=lambda item: (-item[1].total(), item[0]))
    rule_counts = [(rule, [counts[start] for start in starts]) for rule, counts in worst]
    return {
        "window": WINDOWS[chosen],
        "since": since,
        "verdicts": verdicts,
        "passed": verdicts["pass"] - _count(connection, _CUT_SHORT, which).total(),
        "silent": sum(bar.total() for bar in bars.values()),
        "refusals": refusals,
        "waiting": connection.execute(_WAITING).fetchall()[0][0],
        "bars": bars,
        "top": _round_up(max(bar.total() for bar in bars.values())),
        "by_kind": {kind: by_kind[kind] for kind in KINDS},
        "by_rule": query.part(rule_counts, "rules", _RULES_SHOWN),
        "latest": reading.list_runs(connection, replace(which, silent=True), 5),
    }


def _count(connection: reading.SyncConnection, query: str, which: reading.Filter) -> Counter[str]:
    if which.rehearse is False:  # by subtraction, since no index holds just the real traffic
        everything = _count(connection, query, replace(which, rehearse=None))
        return everything - _count(connection, query, replace(which, rehearse=True))
    condition, params = which.sql()
    counts = connection.execute(query.format(condition), params, prepare=False)
    return Counter(dict(counts.fetchall()))


def _round_up(count: int) -> int:
    """The top of the axis: round, and even, so that its middle is whole."""
    unit: int = max(2, 10 ** (len(str(count)) - 1))
    return max(1, math.ceil(count / unit)) * unit
