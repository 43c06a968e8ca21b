"""`policy draft`: a first policy as YAML, with the evidence for each line beside it."""

import glob
import re
from collections.abc import Iterator, Sequence
from typing import Any

from statewatch.authoring.habits import Habit, clock_columns, find_habits
from statewatch.authoring.yamltext import escaped
from statewatch.core import jsontext
from statewatch.core.errors import BadInput, NotFound
from statewatch.core.model import Run
from statewatch.ledger import decoding, reading

_PLAIN = re.compile(
    r"(?!(null|true|false|yes|no|on|off|y|n)$)[a-z_][\w.=: -]*(?<![ :])", re.I | re.A
)
_VERBS = {"insert": "inserted", "update": "updated", "delete": "deleted"}
_RUNS_LISTED = 5

Line = tuple[str, str]  # YAML, and its comment


def good_runs(
    connection: reading.SyncConnection, workflow: str, run_ids: Sequence[str]
) -> list[Run]:
    if not run_ids:
        recent = reading.list_runs(connection, reading.Filter(workflow=workflow), _RUNS_LISTED)
        if not recent:
            raise BadInput(f"The ledger holds no finished run of workflow {workflow!r}.")
        raise BadInput(
            "Name the runs that you know to be good, since a draft takes whatever they did as "
            f"right. The latest of {workflow!r} are {', '.join(repr(run.id) for run in recent)}; "
            "`statewatch runs show ID` shows what one changed."
        )
    runs = []
    for run_id in dict.fromkeys(run_ids):
        run = reading.load_run(connection, run_id)
        if run is None:
            raise NotFound(f"The ledger has no run {run_id!r}. `statewatch runs list` shows them.")
        if run.workflow != workflow:
            raise BadInput(f"Run {run_id!r} is of workflow {run.workflow!r}, not {workflow!r}.")
        if run.ending is None or decoding.PRUNED in run.errors:
            raise BadInput(f"Run {run_id!r} is still open, or partly pruned. Leave it out.")
        if run.erased:
            raise BadInput(f"Run {run_id!r} was erased, so its changes are unknown. Leave it out.")
        runs.append(run)
    return runs


def draft(workflow: str, runs: Sequence[Run]) -> str:
    clocks = clock_columns(runs)
    habits = find_habits(runs, list(clocks))
    types: dict[str, str] = {}
    for habit in habits:
        for column, param in (habit.selectors | habit.copies).items():
            types.setdefault(param, _param_type(column.type))

    listed = ", ".join(run.id for run in runs[:_RUNS_LISTED])
    more = ", ..." if len(runs) > _RUNS_LISTED else ""
    lines: list[Line] = [
        ("", f"Drafted from {_count(len(runs), 'good run')}: {listed}{more}"),
        ("", "It says what they did, which may be narrower than what is right. Read every line."),
        ("version: 1", ""),
        (f"name: {_scalar(_slug(workflow))}", ""),
        (f"workflows: {_list([workflow])}", ""),
        ("mode: observe", ""),
    ]
    if types:
        lines.append(("params:", ""))
        lines += [(f"  {_scalar(name)}: {_scalar(types[name])}", "") for name in sorted(types)]
    if clocks:
        lines.append(("ignore:", ""))
    for (table, name), writes in clocks.items():
        pattern = _scalar(glob.escape(f"{table}.{name}"))
        lines.append((f"  - {pattern}", f"the time of the write, in {_count(writes, 'record')}"))

    names: set[str] = set()
    for section, chosen in (
        ("expect", [habit for habit in habits if habit.fewest]),
        ("allow", [habit for habit in habits if not habit.fewest]),
    ):
        if chosen:
            lines += [("", ""), (f"{section}:", "")]
        for habit in chosen:
            lines += _rule(habit, _unused(_slug(f"{habit.op}-{habit.table}"), names), runs, types)
    if not habits:
        lines += [("", ""), ("allow: []", "no run changed anything, so nothing may change")]
    if tools := sorted({call.tool for run in runs for call in run.calls}):
        lines += [
            ("", ""),
            ("", "The tools that these runs called. Uncomment it to refuse the rest."),
        ]
        lines.append(("", f"tools: {_list([glob.escape(tool) for tool in tools])}"))
    return "".join(map(_render, lines))


def _rule(habit: Habit, name: str, runs: Sequence[Run], types: dict[str, str]) -> Iterator[Line]:
    always = "in the one record seen" if habit.records == 1 else f"in all {habit.records} records"
    image = "old" if habit.op == "delete" else "new"

    def param(name: str, column_type: str) -> str:
        wanted = _param_type(column_type)
        return f":{name}" if types[name] == wanted else f"cast(cast(:{name} as text) as {wanted})"

    yield f"  - name: {name}", f"{_VERBS[habit.op]} in {habit.runs} of {_count(len(runs), 'run')}"
    yield f"    table: {_scalar(glob.escape(habit.table))}", ""
    yield f"    op: {habit.op}", ""
    if habit.selectors:
        tests = [
            f"{image}.{_identifier(column.name)} = {param(name, column.type)}"
            for column, name in habit.selectors.items()
        ]
        yield f"    where: {_scalar(' and '.join(tests))}", f"equal {always}"
    if habit.fewest:
        same = habit.fewest == habit.most
        count = habit.most if same else f"{{min: {habit.fewest}, max: {habit.most}}}"
        yield f"    count: {count}", "in every run" if same else "the fewest and the most in a run"
    if habit.constants:
        yield "    values:", ""
    for column_name, value in habit.constants.items():
        yield f"      {_scalar(column_name)}: {_scalar(value)}", always
    if habit.copies:
        yield "    computed:", ""
    for column, name in habit.copies.items():
        yield (
            f"      {_scalar(column.name)}: {_scalar(param(name, column.type))}",
            f"equal {always}",
        )
    if habit.varying:
        yield f"    columns: {_list(habit.varying)}", "changed, to no one value"


def _param_type(column_type: str) -> str:
    """Without a length or a scale, to which a cast would silently cut the param."""
    bare = re.sub(r"\([\d,]+\)", "", column_type)
    return "text" if bare in ("character", "character varying") else bare


def _identifier(name: str) -> str:
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) else '"' + name.replace('"', '""') + '"'


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "draft"


def _unused(name: str, taken: set[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    taken.add(candidate)
    return candidate


def _scalar(value: Any) -> str:
    if isinstance(value, str) and _PLAIN.fullmatch(value) and ": " not in value:
        return value
    return jsontext.dumps(value).decode()  # JSON is YAML


def _list(items: Sequence[str]) -> str:
    quoted = [jsontext.dumps(item).decode() if ":" in item else _scalar(item) for item in items]
    return f"[{', '.join(quoted)}]"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _render(line: Line) -> str:
    code, comment = line
    text = f"{code:<42}  # {comment}" if code and comment else code or (comment and f"# {comment}")
    return escaped(text) + "\n"
