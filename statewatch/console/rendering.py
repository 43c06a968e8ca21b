"""The templates, and how values are spelt in them."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader

from statewatch.core import jsontext
from statewatch.core.records import Change
from statewatch.reliability.page import environment

_LONGEST_VALUE = 20_000  # characters


class Cell(NamedTuple):
    column: str
    before: str | None
    after: str | None


class Diff(NamedTuple):
    key: str
    changed: list[Cell]
    unchanged: list[Cell]


def templates() -> Environment:
    made = environment([PackageLoader("statewatch.console")])
    made.globals.update(diff=diff, link=link, run_url=lambda run_id: link("/runs", run_id))
    made.filters.update(time=time, took=took, json=json, clip=clip)
    for name in made.list_templates(["html"]):
        made.get_template(name)  # compiled now, so that no page waits for it
    return made


def diff(change: Change) -> Diff:
    table, changed = change.table, set(change.changed_columns())
    nothing = (None,) * len(table.columns)
    cells = list(map(Cell, table.positions, change.before or nothing, change.after or nothing))
    return Diff(
        ", ".join(f"{name} = {change.row[table.positions[name]]}" for name in table.key),
        [cell for cell in cells if cell.column in changed],
        [cell for cell in cells if cell.column not in changed],
    )


def link(page: str, item: str | None = None, **parameters: object) -> str:
    path = page if item is None else f"{page}/{quote(item, safe='', errors='replace')}"
    return f"{path}?{urlencode(parameters, errors='replace')}" if parameters else path


def time(moment: datetime | None) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def took(span: timedelta) -> str:
    seconds = span.total_seconds()
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def json(value: Any) -> str:
    """On one line if that is short."""
    spread = jsontext.dumps(value, indent=True).decode()
    joined = " ".join(line.strip() for line in spread.split("\n"))
    return clip(joined if len(joined) <= 100 else spread)


def clip(text: str) -> str:
    if len(text) <= _LONGEST_VALUE:
        return text
    rest = len(text) - _LONGEST_VALUE
    return f"{text[:_LONGEST_VALUE]}\n[{rest:,} more characters: see `statewatch runs show --json`]"
