"""Selecting entries and runs, as conditions on `statewatch.entries`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.ledger import index
from statewatch.ledger.format import ascii_json, label, metadata_term, search_term

# The end of a held run whose changes were undone. No column says so, but the text does; with the
# entry's own time (its sixth quoted field) in it, no value of the agent's can pass for that text.
# The index `rollbacks` has the same condition.
ROLLED_BACK = """
    ending is not null and not rehearse and records > 0 and strpos(
        body, '"end":{"at":"' || split_part(body, '"', 6) || '","committed":false'
    ) > 0
"""
# Of an ended run. An agent that crashes or hangs at once breaks no rule, and must not pass by that.
# Outside a rehearsal, `truncated` is a dialogue that was cut short, and its state decides.
PASSED = """(
    verdict = 'pass' and ending not in ('error', 'abandoned')
    and not (ending = 'truncated' and rehearse is true)
)"""
IN_REHEARSAL = """
    exists (select from statewatch.entries as own where own.run = entries.run and own.rehearse)
"""
_HAS_DIALOGUE = """
    (select bool_or(kind = 'messages') from statewatch.entries as own where own.run = entries.run)
"""
_UNREVIEWED = """
    (select bool_and(kind <> 'review') from statewatch.entries as own where own.run = entries.run)
"""
# A review's verdict stands in its head as `review`, since the column `verdict` is the run's own.
# The index `reviews_by_verdict` has the same expression.
_REVIEW_VERDICT = """substring(split_part(body, ',"data":', 1) from '"review":"([a-z]+)"')"""
_REVIEWED_AS = f"""
    run in (
        select run from statewatch.entries as review
        where kind = 'review' and {_REVIEW_VERDICT} = %s and seq = (
            select max(seq) filter (where kind = 'review') from statewatch.entries as own
            where own.run = review.run
        )
    )
"""
# Of a row of `statewatch.alarms`. The index `unresolved_alarms` has the same condition.
IS_UNRESOLVED = "cause is not null and resolution is null"
_IN_QUEUE = f"run in (select run from statewatch.alarms where {IS_UNRESOLVED})"
NO_REVIEW = "none"
_MOST_SLASHES = 8


@dataclass(frozen=True)
class Filter:
    """What is left unset selects everything. A run's time is when it ended."""

    since: datetime | None = None
    until: datetime | None = None  # exclusive
    agent: str | None = None
    workflow: str | None = None
    # `rule` or `policy/rule`, that found or held something; in a run, also at one of its commits.
    rule: str | None = None
    decision: str | None = None  # of entries
    silent: bool = False  # this and the next five are of runs
    verdict: str | None = None
    task: str | None = None
    broken: bool = False  # `rule` is among the run's own findings
    passed: bool = False
    rolled_back: bool = False
    rehearse: bool | None = None  # only rehearsals, or none
    metadata: Sequence[str] = ()  # of runs: each `key=value` is in theirs
    params: Sequence[str] = ()  # of runs: each `name=value` is among theirs, or an intent's
    wanting: str | None = None  # of runs: a workflow that is their own, or an intent's
    review: str | None = None  # the verdict of the run's latest review, or NO_REVIEW
    has_dialogue: bool = False
    unresolved: bool = False  # of runs: they are in the queue

    def sql(self) -> tuple[str, list[Any]]:
        """A condition on `statewatch.entries`, and its parameters."""
        tests = {
            "at >= %s": self.since,
            "at < %s": self.until,
            "agent = %s": self.agent,
            "workflow = %s": self.workflow,
            "decision = %s": self.decision,
            "verdict = %s": self.verdict,
            "task = %s": self.task,
            _REVIEWED_AS: None if self.review == NO_REVIEW else self.review,
        }
        flags = {
            "silent": self.silent,
            PASSED: self.passed,
            _UNREVIEWED: self.review == NO_REVIEW,
            _HAS_DIALOGUE: self.has_dialogue,
            _IN_QUEUE: self.unresolved,
            ROLLED_BACK: self.rolled_back,
            IN_REHEARSAL: self.rehearse is True,
            f"not {IN_REHEARSAL}": self.rehearse is False,
        }
        used = {test: value for test, value in tests.items() if value is not None}
        params = [label(value) if isinstance(value, str) else value for value in used.values()]
        conditions = [*used, *(test for test, wanted in flags.items() if wanted)]
        for part, name, spellings in self.pairs():
            condition, sought = index.of_run_with_pair(part, name, spellings)
            conditions.append(condition)
            params += sought
            if part == "metadata":  # it may have been replaced since
                conditions.append(f"({' or '.join([_in_head(part)] * len(spellings))})")
                params += [
                    term for each in spellings for term in _sought(metadata_term(name, each))
                ]
        if self.wanting is not None:
            conditions.append(f"(workflow = %s or {_in_head('intents')})")
            params += [label(self.wanting), *_sought(search_term(self.wanting))]
        if self.rule is not None:
            condition, names = _broke(self.rule) if self.broken else _names_rule(self.rule)
            conditions.append(condition)
            params += names
        return " and ".join(conditions) or "true", params

    def pairs(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each part and name that is sought, with the ways in which its value may be stored."""
        for part, given in (("params", self.params), ("metadata", self.metadata)):
            for name, value in (split_pair(part, pair) for pair in given):
                hashed = index.hasher()
                yield part, name, [value, hashed(value)] if hashed else [value]


def split_pair(what: str, pair: str, left: str = "KEY") -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not (name and equals):
        raise BadInput(f"Write {what} as {left}=VALUE, not as {pair[:100]!r}.")
    return name, value


def _in_head(name: str) -> str:
    """Whether a list in the entry's head has a term. Only a head that may have it is parsed."""
    return f"""case when strpos(body, %s) > 0 then
        ((split_part(body, ',"data":', 1) || '}}')::json -> '{name}')::jsonb ? %s
    end"""


def _sought(term: str) -> list[str]:
    return [jsontext.dumps(term).decode(), term]


def _broke(rule: str) -> tuple[str, list[Any]]:
    names = [label(rule), *(label(name) for _, name in _qualified(rule))]
    condition = """
        rules && %s::text[] and exists (
            select from unnest(broken) as name where name = %s or right(name, %s) = %s
        )
    """
    return condition, [names, names[0], len(rule) + 1, f"/{names[0]}"]


def _names_rule(rule: str) -> tuple[str, list[Any]]:
    """The column `rules` holds bare names, so the policy is looked for in the entries' text."""
    condition = "rules @> array[%s]"
    params: list[Any] = [label(rule)]
    for policy, name in _qualified(rule):
        pair = jsontext.dumps({"policy": policy, "rule": name})[1:-1]
        for spelling in dict.fromkeys([pair.decode(), ascii_json(pair).decode()]):
            condition += """
                or rules @> array[%s] and (strpos(body, %s) > 0 or ending is not null and (
                    select bool_or(own.rules is not null and strpos(own.body, %s) > 0)
                    from statewatch.entries as own where own.run = entries.run
                ))
            """
            params += [label(name), spelling, spelling]
    return f"({condition})", params


def _qualified(rule: str) -> list[tuple[str, str]]:
    """The ways to read it as `policy/rule`: either name may hold a slash itself."""
    slashes = [at for at, character in enumerate(rule) if character == "/"]
    return [(rule[:at], rule[at + 1 :]) for at in slashes[:_MOST_SLASHES]]
