"""Attempts from a file: records with `task` and `passed`, or a benchmark's own results."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import orjson

from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt
from statewatch.reliability.columns import Columns
from statewatch.reliability.files import (
    ZIP_MAGIC,
    RecordFile,
    Records,
    input_name,
    plain_label,
    read_input,
)
from statewatch.reliability.formats import inspect_logs, tau_results

# Spreadsheets write TRUE and FALSE in their own language.
_YES = "true t yes y 1 1.0 1,0 1.00 1,00 pass passed wahr ja vrai oui verdadero vero waar"
_NO = "false f no n 0 0.0 0,0 0.00 0,00 fail failed falsch nein faux non falso onwaar"
_PASSED = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)

_NO_COST = frozenset({"", "-", "n/a", "na", "#n/a", "nan", "null", "none", "\\n"})
_CURRENCY_AND_SPACES = re.compile(r"usd|(?:us)?\$|[\s'\u2019]")
_AMOUNTS = {
    ".": re.compile(r"(?=.*\d)(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?(?:e[+-]?\d{1,2})?"),
    ",": re.compile(r"(?=.*\d)(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?(?:e[+-]?\d{1,2})?"),
}
_PLAIN_AMOUNT = re.compile(r"0\.\d+|\d{1,9}\.(?:\d\d?|\d{4,})")  # no thousands mark fits
_LARGEST_COST = 1e15


def read_results(
    path: Path, mappings: Sequence[str] = (), scorers: Sequence[str] = ()
) -> list[Attempt]:
    """`mappings` are the values of --column, and `scorers` those of --scorer."""
    name, columns, data = input_name(path), Columns(mappings), read_input(path)
    if data.startswith(ZIP_MAGIC) and (log := _unpack(name, data)):
        attempts = inspect_logs.read(name, log, scorers)
    else:
        file = RecordFile(path, data, columns.rename)
        del data  # as large as the text, which is all that is needed from here on
        attempts = _read_text(file, columns, scorers)
    if not attempts:
        raise BadInput(f"{name} holds no attempts.")
    columns.refuse_unused(name)
    return attempts


def _unpack(name: str, data: bytes) -> dict[str, Any] | None:
    from statewatch.reliability.formats import inspect_archive  # only archives need Zstandard

    return inspect_archive.unpack(name, data)


def _read_text(file: RecordFile, columns: Columns, scorers: Sequence[str]) -> list[Attempt]:
    """The first record tells the format."""
    if file.is_json:
        records = file.json_records(orjson.loads)
    else:
        records = file.csv_records(("task", "passed"), columns.advice)
    if not (first := next(records, None)):
        return []
    records = chain([first], records)
    # A record with `passed` is a plain one, whatever else it holds.
    telling = first[1] if file.is_json and "passed" not in first[1] else {}
    if inspect_logs.is_log(telling):
        return [one for _, log in records for one in inspect_logs.read(file.name, log, scorers)]
    if scorers:
        raise BadInput(f"--scorer is for Inspect's logs, and {file.name} is not one.")
    if tau_results.is_tau2(telling):
        return [one for _, run in records for one in tau_results.read_tau2(file.name, run)]
    if tau_results.is_tau(telling):
        return tau_results.read_tau(file.name, records)
    return _read_records(file, records, columns.advice)


def _read_records(file: RecordFile, records: Records, advice: str) -> list[Attempt]:
    names, attempts = _Names(), []
    written_costs: dict[str, int] = {}  # with the line of each, to be read once all are known
    marks: set[str] = set()  # the decimal marks that were seen
    for line, record in records:
        get = record.get
        try:
            task, model, workflow = names[get("task")], names[get("model")], names[get("workflow")]
        except TypeError:
            raise file.error(line, "`task`, `model` and `workflow` must be text.") from None
        if task is None:
            raise file.error(line, f"`task` is missing or empty. {advice}")
        passed = get("passed")
        if not isinstance(passed, bool):
            passed = _PASSED.get(str(passed).strip().lower())
            if passed is None:
                raise file.error(line, f"{_unreadable_passed(get('passed'))} {advice}")
        cost: Any = get("cost_usd")
        if isinstance(cost, str) and _PLAIN_AMOUNT.fullmatch(cost):
            cost = float(cost)
            marks.add(".")
        elif isinstance(cost, str):
            written_costs.setdefault(cost, line)
        elif cost is not None:
            cost = _amount(file, line, cost)
        attempts.append(Attempt(task, passed, model, workflow, cost))
    costs = _read_costs(file, written_costs, marks)
    for at, attempt in enumerate(attempts if costs else ()):
        cost = attempt.cost_usd
        if isinstance(cost, str):
            attempts[at] = attempt._replace(cost_usd=costs[cost])
    return attempts


class _Names(dict[Any, str | None]):
    """Each spelling is cleaned once."""

    def __missing__(self, value: Any) -> str | None:
        name = self[value] = plain_label(value)
        return name


def _unreadable_passed(value: Any) -> str:
    found = "missing or empty" if value in (None, "") else repr(str(value)[:40])
    return f"`passed` is {found}; write true or false, yes or no, 1 or 0."


def _amount(file: RecordFile, line: int, value: Any) -> float | None:
    if type(value) in (float, int, Decimal):
        if value != value:  # NaN, as Python writes a missing number
            return None
        if 0 <= value < _LARGEST_COST:
            return float(value)
    shown = repr(str(value)[:40])
    raise file.error(line, f"`cost_usd` is {shown}; write dollars, such as 0.25, or nothing.")


def _read_costs(
    file: RecordFile, lines: dict[str, int], marks: set[str]
) -> dict[str, float | None]:
    """Whether 1,234 is a thousand or about one is told by the file's other amounts."""
    costs: dict[str, float | None] = {}
    doubtful: dict[str, dict[str, float]] = {}
    for text, line in lines.items():
        digits = _CURRENCY_AND_SPACES.sub("", text.lower())
        if digits in _NO_COST:
            costs[text] = None
            continue
        readings = {
            mark: float(digits.replace(other, "").replace(mark, "."))
            for mark, other in (".,", ",.")
            if _AMOUNTS[mark].fullmatch(digits)
        }
        if len(readings) == 2 and readings["."] != readings[","]:
            doubtful[text] = readings
            continue
        if len(readings) == 1:
            marks.update(readings)
        costs[text] = _amount(file, line, next(iter(readings.values()), text))
    for text, readings in doubtful.items():
        if len(marks) == 1:
            (mark,) = marks
        elif not marks and ("." in text or file.delimiter == ";"):
            mark = "." if "." in text else ","
        else:
            one, other = sorted(readings.values())
            problem = f"`cost_usd` is {text!r}, which may mean {one:g} or {other:g}"
            raise file.error(lines[text], f"{problem}; write amounts like 1234.50.")
        costs[text] = readings[mark]
    return costs
