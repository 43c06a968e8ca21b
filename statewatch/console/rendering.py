"""The templates, and how values are spelt in them."""

import re
import shlex
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader

from statewatch.console.overview import WINDOWS
from statewatch.console.pages import REFUSALS, REVIEW_VERDICTS, VERDICTS
from statewatch.console.query import REHEARSALS
from statewatch.core import jsontext
from statewatch.core.differences import compare
from statewatch.core.model import AWAITING_APPROVAL, REVIEWER
from statewatch.core.records import Change
from statewatch.reliability.page import environment
from statewatch.reliability.summary import GROUPINGS

_LONGEST_VALUE = 20_000  # characters
_LONGEST_LINKED_KEY = 300
_LONGEST_LIST = 1000  # items
_SEE_ALL = "see `statewatch runs show --json`"

# A phrase in Hebrew, Arabic or the like, in a page's markup. It ends at a Latin letter, at an
# escaped character such as a quote, and at what separates the values of a list.
_RIGHT_TO_LEFT = r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff]"
_LETTER = rf"(?:{_RIGHT_TO_LEFT}|<mark>{_RIGHT_TO_LEFT}[^<&]*</mark>)"
_BETWEEN_LETTERS = r"(?:[ 0-9.!?:;()%/-]|, |&#39;|<mark>[^<&]*</mark>)"
_PHRASE = re.compile(
    rf"(?P<phrase>{_LETTER}(?:{_BETWEEN_LETTERS}*?{_LETTER})*+)"
    r"|<(?P<plain>title|option|textarea)\b.*?</(?P=plain)>|<[^>]*>",
    re.DOTALL,
)


class Cell(NamedTuple):
    column: str
    before: str | None
    after: str | None


class Diff(NamedTuple):
    key: str
    sought: str  # the key as the history page takes it; empty if there is none, or it is too long
    changed: list[Cell]
    unchanged: list[Cell]


def templates() -> Environment:
    made = environment([PackageLoader("statewatch.console")])
    made.globals.update(diff=diff, compare=compare, link=link)
    made.globals.update(run_url=lambda run_id: link("/runs", run_id))
    # The choices of the filters, which are shown even when a page cannot be filled.
    made.globals.update(VERDICTS=VERDICTS, REFUSALS=REFUSALS, REVIEW_VERDICTS=REVIEW_VERDICTS)
    made.globals.update(WINDOW_TITLES={name: window.title for name, window in WINDOWS.items()})
    made.globals.update(GROUPINGS=GROUPINGS, REHEARSALS=REHEARSALS, REVIEWER=REVIEWER)
    made.filters.update(time=time, took=took, json=json, clip=clip, spoken=spoken)
    made.tests.update(amount=lambda text: re.fullmatch(r"-?\$?[0-9][0-9.,]{0,40}", text))
    for name in made.list_templates(["html"]):
        made.get_template(name)  # compiled now, so that no page waits for it
    return made


def isolate_directions(page: str) -> str:
    """Keep each right-to-left phrase from reordering the numbers and values around it."""
    if page.isascii() or not re.search(_RIGHT_TO_LEFT, page):
        return page
    return _PHRASE.sub(
        lambda found: f"<bdi>{found[0]}</bdi>" if found["phrase"] else found[0], page
    )


def diff(change: Change) -> Diff:
    table, changed = change.table, set(change.changed_columns())
    nothing = (None,) * len(table.columns)
    cells = list(map(Cell, table.positions, change.before or nothing, change.after or nothing))
    key = {name: change.row[table.positions[name]] for name in table.key}
    sought = shlex.join(f"{name}={text}" for name, text in key.items())
    return Diff(
        ", ".join(f"{name} = {text}" for name, text in key.items()),
        sought if len(sought) <= _LONGEST_LINKED_KEY else "",
        [cell for cell in cells if cell.column in changed],
        [cell for cell in cells if cell.column not in changed],
    )


def link(page: str, item: str | None = None, **parameters: object) -> str:
    """A parameter that is None is left out."""
    path = page if item is None else f"{page}/{quote(item, safe='', errors='replace')}"
    given = {name: value for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def spoken(name: str) -> str:
    """A decision, an outcome or the like, in words."""
    return "awaiting approval" if name == AWAITING_APPROVAL else re.sub("[_-]", " ", name)


def time(moment: datetime | None) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def took(span: timedelta) -> str:
    seconds = span.total_seconds()
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def json(value: Any, whole: bool = False) -> str:
    """On one line if that is short. Each value is cut on its own, so that none hides another."""
    spread = jsontext.dumps(value if whole else _clipped(value), indent=True).decode()
    joined = " ".join(line.strip() for line in spread.split("\n"))
    return joined if len(joined) <= 100 else spread


def clip(text: str, whole: bool = False) -> str:
    """The end is kept too: it is where a long text is most often added to."""
    left_out = len(text) - _LONGEST_VALUE
    if whole or left_out <= 0:
        return text
    half = _LONGEST_VALUE // 2
    return f"{text[:half]} [{left_out:,} more characters: {_SEE_ALL}] {text[-half:]}"


def _clipped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _clipped(item) for name, item in value.items()}
    if isinstance(value, list):
        left_out = len(value) - _LONGEST_LIST
        note = [f"[{left_out:,} more items: {_SEE_ALL}]"] if left_out > 0 else []
        return [*map(_clipped, value[:_LONGEST_LIST]), *note]
    return clip(value) if isinstance(value, str) else value
