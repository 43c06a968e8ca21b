"""Reading a corpus of recorded runs: a folder of these files, or a folder of such folders.

    schema.sql    the tables, each with a primary key
    base.json     `{table: [row]}`: where every run starts
    tasks.jsonl   a task a line: `task`, `expect`, `runs`, and optionally `ignore`, `params` and
                  `setup` (tables that replace the base's)

A run is `{id, origin, ending, calls, label: {state_ok, kinds}}`, and a call is
`{tool, arguments, is_error, writes}`. A write, like an entry of `expect`, is
`{table, op, key, values}`. `origin` becomes the run's `model`. A file may be gzipped.
Tests look for the retail runs in `corpus-retail`, beside the corpus.
"""

import gzip
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from statewatch.core import jsontext
from statewatch.core.errors import BadInput

Document = dict[str, Any]


@dataclass(frozen=True)
class Domain:
    """One database and the tasks that start from it."""

    name: str
    group: str  # the row of the results that it counts in: its topmost folder in the corpus
    schema: str
    base: Mapping[str, list[Document]]
    tasks: list[Document]

    @property
    def run_count(self) -> int:
        return sum(len(task["runs"]) for task in self.tasks)


def read_corpus(folder: Path, skip: Collection[str] = ()) -> list[Domain]:
    """Every domain in the folder, at any depth, the folder itself included. `skip` names tasks."""
    folder = folder.resolve()
    found = sorted({path.parent for path in folder.rglob("tasks.jsonl*")})
    if not found:
        raise BadInput(
            f"{folder} holds no recorded runs. Give a folder with schema.sql, base.json.gz and "
            "tasks.jsonl.gz, or one above such folders."
        )
    domains = [_read_domain(at, (*at.relative_to(folder).parts, at.name)[0]) for at in found]
    if unknown := set(skip) - {str(task["task"]) for each in domains for task in each.tasks}:
        raise BadInput(f"{folder} has no task {min(unknown)} to skip.")
    return [
        replace(each, tasks=[task for task in each.tasks if str(task["task"]) not in skip])
        for each in domains
    ]


def _read_domain(folder: Path, group: str) -> Domain:
    base = _parse(_read(folder / "base.json"), f"{folder}/base.json")
    if not isinstance(base, dict):
        raise BadInput(f"{folder}/base.json must be an object of tables, each a list of rows.")
    tasks = []
    for number, line in enumerate(_read(folder / "tasks.jsonl").split("\n"), 1):
        if line.strip():
            where = f"{folder}/tasks.jsonl, line {number}"
            tasks.append(_checked(_parse(line, where), where))
    if not tasks:
        raise BadInput(f"{folder}/tasks.jsonl holds no tasks.")
    return Domain(folder.name, group, _read(folder / "schema.sql"), base, tasks)


def _read(path: Path) -> str:
    """The file, or else its gzipped form."""
    try:
        if path.exists():
            return path.read_text(encoding="utf-8-sig")
        return gzip.decompress(Path(f"{path}.gz").read_bytes()).decode("utf-8-sig")
    except FileNotFoundError:
        raise BadInput(f"{path.parent} has neither {path.name} nor {path.name}.gz.") from None
    except (OSError, EOFError, UnicodeDecodeError) as error:
        raise BadInput(f"Cannot read {path}: {error}.") from None


def _parse(text: str, where: str) -> Any:
    try:
        return jsontext.loads(text)
    except ValueError as error:
        raise BadInput(f"{where} is not JSON: {error}.") from None


def _checked(task: Any, where: str) -> Document:
    def need(item: Any, what: str, **kinds: type | tuple[type, ...]) -> None:
        for key, kind in kinds.items():
            if not isinstance(item, dict) or not isinstance(item.get(key), kind):
                raise BadInput(f"{where}: {what} has no valid `{key}`.")

    need(task, "the task", task=(str, int), expect=list, runs=list)
    for run in task["runs"]:
        need(run, "a run", id=(str, int), ending=str, calls=list, label=dict)
        need(run["label"], "a label", state_ok=bool, kinds=list)
        for call in run["calls"]:
            need(call, "a call", tool=str, is_error=bool, writes=list)
            for write in call["writes"]:
                need(write, "a write", table=str, op=str, key=dict)
                if write["op"] not in ("insert", "update", "delete"):
                    raise BadInput(f"{where}: a write's `op` must be insert, update or delete.")
    return {**task, "setup": task.get("setup") or {}, "ignore": task.get("ignore") or []}
