"""What the application's own triggers write, as far as their source shows it.

A wrong guess at what a trigger *may* write costs a needless hint in a finding. A wrong claim that
it *maintains* a column would be a false pass, so that is made only for a function that consists of
plain assignments, and that runs for every updated row.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from statewatch.core.records import Upkeep

# Statewatch's own triggers, and those of foreign keys, are left out.
TRIGGERS = """
select t.tgrelid::bigint, t.tgname::text, p.proname::text, p.prosrc,
    string_to_array(encode(t.tgargs, 'escape'), chr(92) || '000'),
    t.tgtype & 19 = 19,  -- for each row, before, update
    t.tgtype & 4 = 4,  -- insert
    t.tgqual is null and t.tgattr = ''::int2vector and t.tgenabled in ('O', 'A')
from pg_trigger t join pg_proc p on p.oid = t.tgfoid
where not t.tgisinternal and t.tgenabled <> 'D' and t.tgname !~ '^statewatch_'
    and p.pronamespace::regnamespace::text <> 'statewatch'
order by t.tgname
"""

_NAME = r'(?:"(?:[^"]|"")+"|[^\W\d][\w$]*)'
_STRING_OR_COMMENT = re.compile(r"('(?:[^']|'')*')|--[^\n]*|/\*.*?\*/", re.DOTALL)
_PLAIN_BODY = re.compile(r"\s*begin\b(.*?)\breturn\s+new\s*;\s*end\s*;?\s*", re.I | re.DOTALL)
_ASSIGNMENT = re.compile(rf"\s*new\.({_NAME})\s*:?=(.+)", re.I | re.DOTALL)
_ANY_ASSIGNMENT = re.compile(
    rf"(?:;|\b(?:begin|then|else|loop)\b)\s*\w+\.({_NAME})\s*:?=|\binto\s+new\.({_NAME})", re.I
)
_USE_OF_NEW = re.compile(rf"\bnew\b(?:\.({_NAME}))?", re.I)
_NOT_FROM_THE_ROW = re.compile(r"\b(?:old|tg_op|current_setting)\b", re.I)
_NOW = r"(?:(?:now|(?:clock|statement|transaction)_timestamp)\(\)|(?:current_|local)timestamp)"
_CLOCK = re.compile(
    rf"\(?(?:{_NOW}(?:attimezone''(?:::text)?)?|timezone\(''(?:::text)?,{_NOW}\))\)?"
)
_COUNTER = re.compile(rf"\s*old\.({_NAME})\s*\+\s*1\s*", re.I)
_WRITE = re.compile(
    rf"\b(?:insert\s+into|merge\s+into|update|delete\s+from)\s+(?:only\s+)?(?:{_NAME}\.)?({_NAME})",
    re.I,
)
# Functions that come with PostgreSQL, and set the column that their first argument names.
_SETTING_AN_ARGUMENT = ("moddatetime", "insert_username", "autoinc", "tsvector_update_trigger")


class Trigger(NamedTuple):
    relation: int
    name: str
    function: str
    source: str
    arguments: list[str]
    before_update: bool  # so it can change the row that is being written
    on_insert: bool
    unconditional: bool


class TriggerEffect(NamedTuple):
    """What a table's triggers do to one of its columns in an update."""

    trigger: str
    upkeep: Upkeep | None  # None if the writer may have had a say in the value


def column_effects(triggers: Sequence[Trigger]) -> dict[str, TriggerEffect]:
    """By column, for the triggers of one table."""
    setters: dict[str, list[Trigger]] = {}
    for trigger in triggers:
        for column in _columns_set(trigger) if trigger.before_update else ():
            setters.setdefault(column, []).append(trigger)
    return {
        column: TriggerEffect(first.name, None if others else _upkeep(first, column, {*setters}))
        for column, (first, *others) in setters.items()
    }


def tables_written(trigger: Trigger) -> set[str]:
    """Their names, without a schema."""
    return {_identifier(name) for name in _WRITE.findall(trigger.source)}


def _columns_set(trigger: Trigger) -> Iterator[str]:
    """Once for each assignment."""
    if trigger.function.startswith(_SETTING_AN_ARGUMENT):
        yield from trigger.arguments[:1]
    for assigned, selected_into in _ANY_ASSIGNMENT.findall(_code(trigger)):
        yield _identifier(assigned or selected_into)


def _upkeep(trigger: Trigger, column: str, set_columns: set[str]) -> Upkeep | None:
    if not trigger.unconditional:
        return None
    if trigger.function == "moddatetime":
        return "clock"
    value = _plain_assignments(trigger).get(column)
    if value is None:
        return None
    if _CLOCK.fullmatch("".join(value.lower().split())):
        return "clock"
    if (counter := _COUNTER.fullmatch(value)) and _identifier(counter[1]) == column:
        return "counter"
    # The columns that it is made from must be ones that are judged themselves. And a delete and an
    # insert add up to an update, so an insert must not escape the trigger.
    inputs = [_identifier(name) for name in _USE_OF_NEW.findall(value)]
    judged = all(name and name not in set_columns for name in inputs)
    return (
        "formula" if judged and trigger.on_insert and not _NOT_FROM_THE_ROW.search(value) else None
    )


def _plain_assignments(trigger: Trigger) -> dict[str, str]:
    """The SQL that it gives each column; nothing if the function does anything else too."""
    body = _PLAIN_BODY.fullmatch(_code(trigger))
    statements = body[1].split(";")[:-1] if body else []
    matches = [match for match in map(_ASSIGNMENT.fullmatch, statements) if match]
    if len(matches) < len(statements):
        return {}
    return {_identifier(match[1]): match[2] for match in matches}


def _code(trigger: Trigger) -> str:
    """Its source without comments, and with every string emptied."""
    return _STRING_OR_COMMENT.sub(lambda match: "''" if match[1] else " ", trigger.source)


def _identifier(text: str) -> str:
    return text[1:-1].replace('""', '"') if text.startswith('"') else text.lower()
