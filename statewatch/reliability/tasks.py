"""The tasks of a trial: JSON Lines, a JSON or YAML list, CSV, or one name a line."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from statewatch.core import jsontext, yamlfile
from statewatch.core.errors import BadInput
from statewatch.reliability.files import RecordFile, Records, read_input

_SHAPES: dict[str, type] = {"params": dict, "expect": list, "ignore": list}
_KEYS = ("task", "workflow", "model", "mode", "commit", *_SHAPES)
_LARGEST_YAML = 64 << 20  # with its aliases expanded


@dataclass(frozen=True)
class Task:
    name: str
    place: str  # file:line
    opening: dict[str, Any]  # what its runs are opened with
    entry: dict[str, Any]  # all of it, with the keys that are for the agent alone


def read_tasks(path: Path, workflow: str | None, model: str | None) -> list[Task]:
    """`workflow` and `model` serve the tasks that name none."""
    file = RecordFile(path, read_input(path))
    tasks: dict[str, Task] = {}
    for line, entry in _entries(file, path):
        task = _task(file, line, entry, {"workflow": workflow, "model": model})
        if task.name in tasks:
            raise file.error(line, f"task {task.name!r} is also at {tasks[task.name].place}.")
        tasks[task.name] = task
    if not tasks:
        raise BadInput(f"{file.name} holds no tasks.")
    return list(tasks.values())


def _entries(file: RecordFile, path: Path) -> Records:
    if path.suffix.lower() in (".yaml", ".yml"):
        return _yaml_entries(file)
    if file.is_json:
        return file.json_records(jsontext.loads)
    if path.suffix.lower() in (".csv", ".tsv") or file.find_header(["task"]):
        return _csv_entries(file)
    lines = enumerate(map(str.strip, file.text.split("\n")), 1)
    return ((line, {"task": text}) for line, text in lines if text and text[0] != "#")


def _yaml_entries(file: RecordFile) -> Records:
    for document in yamlfile.parse_documents(file.text, file.name, _LARGEST_YAML):
        value = yamlfile.as_json(document.value)
        for at, entry in enumerate(value if isinstance(value, list) else [value]):
            line = int(document.where(at).rpartition(":")[2])
            yield line, file.plain(line, entry) if isinstance(entry, dict) else {"task": entry}


def _csv_entries(file: RecordFile) -> Records:
    for line, row in file.csv_records(["task"]):
        entry = {name: text.strip() for name, text in row.items() if name and text.strip()}
        for name in entry.keys() & _SHAPES.keys():
            try:
                entry[name] = jsontext.loads(entry[name])
            except ValueError:
                raise file.error(line, f"`{name}` must hold JSON.") from None
        yield line, entry


def _task(file: RecordFile, line: int, entry: dict[str, Any], defaults: dict[str, Any]) -> Task:
    # Other keys are passed on to the agent, so a misspelt `expect` would switch a check off.
    absent = [key for key in _KEYS if key not in entry]
    for key in entry.keys() - set(_KEYS):
        if nearest := get_close_matches(key, absent, 1, cutoff=0.82):
            raise file.error(line, f"unknown key `{key}`; did you mean `{nearest[0]}`?")
    opening = defaults | {key: entry[key] for key in _KEYS if entry.get(key) is not None}
    name = opening.get("task", entry.get("id"))
    if not isinstance(name, str | int) or not str(name).strip():
        raise file.error(line, "`task`, the task's name, is missing or is not text.")
    if not opening["workflow"]:
        raise file.error(line, "the task has no `workflow`; give it one, or pass --workflow.")
    for key, shape in _SHAPES.items():
        if not isinstance(opening.get(key, shape()), shape):
            raise file.error(line, f"`{key}` must be {'a list' if shape is list else 'an object'}.")
    opening["task"] = str(name).strip()
    return Task(opening["task"], f"{file.name}:{line}", opening, entry)
