"""What the ledger lacks to play a run again, and which rules may answer otherwise for it."""

import re
from collections.abc import Collection, Iterator, Sequence
from datetime import date, timedelta

from statewatch.core.model import Run
from statewatch.core.records import Column
from statewatch.core.redaction import PREFIX, has_hash, is_redacted
from statewatch.policy import Rule
from statewatch.policy.hashes import reading_hashes
from statewatch.policy.rules import CLOSED_WORLD

_NUMBERS = ("int2", "int4", "int8", "numeric", "float4", "float8", "money")


def unsure_rules(run: Run, rules: Sequence[Rule], at_hand: Collection[str]) -> dict[str, str]:
    """Why, by `policy/rule`. `at_hand` are the tables whose rows the case has."""
    hashed = set(reading_hashes(rules, run))
    unsure = {}
    for rule in rules:
        if why := "reads redacted values" if rule in hashed else _lack(run, rule, at_hand):
            unsure[f"{rule.policy.name}/{rule.name}"] = why
            if rule.section in ("expect", "allow") and (
                rule in hashed or not _selects_alike(rule, at_hand)
            ):
                unsure[f"{rule.policy.name}/{CLOSED_WORLD}"] = f"depends on {rule.name}"
    for error in [*run.errors, *(error for each in run.decisions for error in each.errors)]:
        if error.rule:
            unsure[f"{error.policy}/{error.rule}"] = "could not be judged at the time"
    return unsure


def tables_read(run: Run, rule: Rule) -> set[str]:
    """An `expect` that the run's own changes did not meet also looks for rows that were right."""
    if not (rule.accepts_untouched and rule.selector):
        return set(rule.live_tables)
    changed = {name for each in run.changes for name in (each.table.name, each.table.relation)}
    return {*rule.live_tables, *(set(rule.selector.tables) - changed)}


def stand_in(column: Column, text: str | None) -> str | None:
    """A value of the column's type in the place of a hash. Equal hashes give equal ones."""
    if text is None or not is_redacted(text):
        return text
    digits = text.removeprefix(PREFIX)
    number = int(digits, 16)
    size = re.search(r"\((\d+)(?:,(\d+))?\)", column.type)
    if column.base in _NUMBERS:
        places = min(int(size[1]) - int(size[2] or 0), 4) if size else 4
        return str(number % 10 ** max(places, 0))
    if column.base in ("date", "timestamp", "timestamptz"):
        return str(date(1950, 1, 1) + timedelta(days=number % 20_000))
    if column.base.startswith("_"):
        return "{}"
    by_type = {
        "bool": "ft"[number % 2],
        "uuid": digits,
        "json": f'"{text}"',
        "jsonb": f'"{text}"',
        "inet": f"192.0.2.{number % 256}",
    }
    return by_type.get(column.base, text[-int(size[1]) :] if size else text)


def _lack(run: Run, rule: Rule, at_hand: Collection[str]) -> str | None:
    if not run.is_whole_job and not rule.is_guard:
        return "judges a whole run, and this is a lone call or write"
    if "messages" in rule.run_tables and any(_hidden_dialogue(run)):
        return "reads dialogue that is redacted or cut short"
    if has_hash(dict(rule.values)) or (rule.selector and has_hash(dict(rule.selector.key))):
        return "expects redacted values"
    lacking = tables_read(run, rule) - set(at_hand)
    if not lacking or (_was_unmet(run, rule) and _selects_alike(rule, at_hand)):
        return None
    return f"reads rows of {', '.join(sorted(lacking))}"


def _hidden_dialogue(run: Run) -> Iterator[bool]:
    yield run.dialogue_cut
    yield from (each.is_hashed or each.lacks_values for each in run.messages)


def _was_unmet(run: Run, rule: Rule) -> bool:
    """An `expect` that was not met then is no better met with fewer rows."""
    name = (rule.policy.name, rule.name)
    return rule.section == "expect" and any((f.policy, f.rule) == name for f in run.findings)


def _selects_alike(rule: Rule, at_hand: Collection[str]) -> bool:
    choosing = [rule.when, rule.where]
    if rule.for_each:
        choosing += [rule.for_each.where, rule.for_each.query]
    return all(each.tables.issubset(at_hand) for each in choosing if each)
