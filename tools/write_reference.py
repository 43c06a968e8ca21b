"""Fill the parts of docs/reference that the code can say itself: `make reference`.

A part stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from statewatch.cli import build_app
from statewatch.config.review import ReviewSettings
from statewatch.config.servers import Probe, ServerSettings
from statewatch.config.settings import Address, Limits, Settings
from statewatch.core.model import Call, Run, RunWarning
from statewatch.policy import parse_policies, schema
from statewatch.runs.turns import Turns
from statewatch.telemetry.health import HealthMetrics
from statewatch.telemetry.metrics import GAUGES, Metrics
from statewatch.telemetry.queues import QueueMetrics

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_PART = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_LISTENER = re.compile(r"(pg|http|metrics)_|allowed_origins")
_SECTIONS = {
    "expect": schema.Expect,
    "allow": schema.Allow,
    "require": schema.Require,
    "approve": schema.RuleSpec,
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in [head, *rows]]
    lines = [f"| {' | '.join(row)} |\n" for row in cells]
    return "".join([lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def fields_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields_of(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def default_of(key: str, field: FieldInfo) -> str:
    """As it would be written in YAML; empty if there is none."""
    value = field.default
    if field.is_required() or value in (None, "", [], {}):
        return ""
    if key.endswith("_bytes") and value % (1 << 20) == 0:
        return f"{value >> 20}MiB"
    if isinstance(value, Address):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(value)}]"
    return str(value).lower()


def keys(fields: Iterable[tuple[str, FieldInfo]]) -> str:
    rows = []
    for key, field in fields:
        assert field.description, f"{key} needs a docstring"
        default = default_of(key, field)
        setting = f"`{key}: {default}`" if default else f"`{key}`"
        rows.append([setting, " ".join(field.description.split())])
    return table(["Key, with its default", "Meaning"], rows)


def settings(*, listeners: bool) -> str:
    return keys(
        (key, field)
        for key, field in fields_of(Settings)
        if not key.startswith(("review.", "limits.")) and bool(_LISTENER.match(key)) == listeners
    )


def rule_keys() -> str:
    sections_by_meaning: dict[tuple[str, str], list[str]] = {}
    for section, model in _SECTIONS.items():
        for key, field in model.model_fields.items():
            meaning = " ".join((field.description or "").split())
            sections_by_meaning.setdefault((key, meaning), []).append(section)
    rows = [
        [
            f"`{key}`" + ("" if len(sections) == len(_SECTIONS) else f" ({', '.join(sections)})"),
            text,
        ]
        for (key, text), sections in sections_by_meaning.items()
    ]
    return table(["Key", "Meaning"], rows)


def metrics() -> str:
    """From a scrape, once every metric has a series."""
    exposed = Metrics(Settings(ledger=""), dict.fromkeys(GAUGES, lambda: 0))
    vitals = SimpleNamespace(unsealed_seconds=0, leases_lost=0, failed_commits=0, troubles=dict)
    exposed.add(HealthMetrics("agent", vitals))
    exposed.add(QueueMetrics("agent", [Turns("queue", [], bool)]))
    exposed.policies_loaded(parse_policies(["{name: p, workflows: [w], expect: []}"]))
    run = Run("r", "agent", "w", warnings=[RunWarning("gate_unused", "", "server")])
    exposed.call_finished(run, Call("c", 1, "tool", {}, outcome="ok"))
    exposed.run_ended(run)
    rows = []
    for family in text_string_to_metric_families(exposed.render()[0].decode()):
        if family.name.startswith("statewatch_"):
            name = family.name + "_total" * (family.type == "counter")
            labels = sorted(family.samples[0].labels.keys() - {"agent", "le"})
            series = f"{name}{{{','.join(labels)}}}" if labels else name
            kind = " A histogram." * (family.type == "histogram")
            rows.append([f"`{series}`", family.documentation + kind])
    return table(["Metric", "Meaning"], rows)


def commands_under(command: Any, path: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    for name, each in sorted(command.commands.items()):
        if hasattr(each, "commands"):
            yield from commands_under(each, [*path, name])
        else:
            yield " ".join([*path, name]), each


def commands() -> str:
    entries = []
    for name, command in commands_under(typer.main.get_command(build_app())):
        given = [each for each in command.params if not getattr(each, "hidden", False)]
        arguments = [p.metavar or p.name.upper() for p in given if p.param_type_name == "argument"]
        flags = [p.opts[0] for p in given if p.param_type_name == "option"]
        flags = [flag for flag in flags if flag != "--json"]
        summary = " ".join(command.help.split("\n\n")[0].split())
        entry = f"- **`{' '.join([name, *arguments])}`** {summary}"
        entries.append(entry + f"\n  `{' '.join(flags)}`" * bool(flags))
    return "\n".join(entries) + "\n"


PARTS: dict[str, Callable[[], str]] = {
    "main settings": partial(settings, listeners=False),
    "listeners": partial(settings, listeners=True),
    "tool servers": lambda: keys(fields_of(ServerSettings)),
    "probes": lambda: keys(fields_of(Probe)),
    "review": lambda: keys(fields_of(ReviewSettings)),
    "limits": lambda: keys(fields_of(Limits)),
    "policy keys": lambda: keys(fields_of(schema.PolicySpec)),
    "rule keys": rule_keys,
    "metrics": metrics,
    "commands": commands,
}


def filled(page: str) -> str:
    return _PART.sub(lambda found: found[1] + PARTS[found[2]]() + found[3], page)


if __name__ == "__main__":
    for path in FOLDER.glob("*.md"):
        path.write_text(filled(path.read_text()))
