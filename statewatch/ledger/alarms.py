"""The queue of runs that wait for a person, and how often each rule's alarm was false.

Both read `statewatch.alarms`, which the ledger keeps up to date as entries are sealed.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Literal, NamedTuple

from statewatch.core.model import Finding
from statewatch.ledger import decoding
from statewatch.ledger.filters import IS_UNRESOLVED
from statewatch.ledger.format import INTACT
from statewatch.ledger.reading import SUMMARY, UNREADABLE, Place, RunSummary, SyncConnection

# An abandoned failure is not silent, but nobody was there to be told of it.
AlarmCause = Literal["silent_failure", "abandoned_failure", "suspect_run"]

_LARGEST_ENDING = 256 << 10  # bytes; the findings of a larger one are left to the run's own page
# The page is chosen first, and OFFSET keeps the planner from joining in any other way.
_QUEUE = f"""
    select cause, raised_by, ending.*
    from (
        select at, seq, cause, raised_by from statewatch.alarms
        where {IS_UNRESOLVED} and (at, seq) < (%s, %s)
        order by at desc, seq desc limit %s
    ) as page, lateral (
        select case when octet_length(body) < {_LARGEST_ENDING} and {INTACT} then body end,
            {SUMMARY}
        from statewatch.entries where seq = page.seq offset 0
    ) as ending
    order by page.at desc, page.seq desc
"""
_TALLIES = """
    select raised_by, mistaken, cause, resolution, count(*) from statewatch.alarms
    where cause is not null or resolution is not null group by 1, 2, 3, 4
"""


class Alarm(NamedTuple):
    run: RunSummary
    cause: AlarmCause
    raised_by: list[str]
    findings: list[Finding]  # empty also if its entry is damaged or large


class AlarmCounts(NamedTuple):
    """Of the runs about which one rule, or the reviewer, raised an alarm."""

    name: str
    unresolved: int  # in the queue
    fixed: int
    accepted: int
    false_alarms: int

    @property
    def resolved(self) -> int:
        return self.fixed + self.accepted + self.false_alarms


class AlarmTally(NamedTuple):
    unresolved: Counter[AlarmCause]  # runs
    by_name: list[AlarmCounts]  # most false alarms first


def list_unresolved(
    connection: SyncConnection, limit: int, before: Place | None = None
) -> list[Alarm]:
    """Newest first."""
    rows = connection.execute(_QUEUE, [*(before or ("infinity", 0)), limit])
    return [
        Alarm(RunSummary(*summary), cause, raised_by, _findings(body))
        for cause, raised_by, body, *summary in rows
    ]


def tally(connection: SyncConnection) -> AlarmTally:
    """A run counts once for each rule that objected to it, and once for the reviewer."""
    unresolved: Counter[AlarmCause] = Counter()
    outcomes: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    for raised_by, mistaken, cause, resolution, runs in connection.execute(_TALLIES):
        if resolution is None:
            unresolved[cause] += runs
        for name in raised_by:
            outcomes[name]["false-alarm" if name in mistaken else resolution] += runs
    counts = [
        AlarmCounts(name, runs[None], runs["fixed"], runs["accepted"], runs["false-alarm"])
        for name, runs in outcomes.items()
    ]
    counts.sort(key=lambda each: (-each.false_alarms, -each.resolved, -each.unresolved, each.name))
    return AlarmTally(unresolved, counts)


def _findings(ending: str | None) -> list[Finding]:
    with suppress(*UNREADABLE):
        if run := decoding.assemble([ending] if ending else []):
            return list(run.findings)
    return []
