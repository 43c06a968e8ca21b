"""How the demo looks in a terminal."""

from collections.abc import Mapping
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table
from rich.text import Text

from statewatch.demo.agent import Answer

SHOWN_METRICS = (
    "statewatch_silent_failures_total",
    "statewatch_silent_effects_total",
    "statewatch_blocks_total",
)


class Screen:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._console.width = min(self._console.width, 100)

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(text, style=style)

    def verbatim(self, text: str) -> None:
        """A line to copy, so never wrapped."""
        self._console.print(text, soft_wrap=True, style="cyan")

    def part(self, title: str) -> None:
        self.say()
        self._console.rule(Text(title, "bold"), align="left", style="dim")

    def scene(self, title: str) -> None:
        self.say(f"\n{title}", "bold")

    def call(self, tool: str, arguments: Mapping[str, Any], answer: Answer) -> None:
        written = f"{tool}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"
        if answer.is_error:
            self._line("call", Text.assemble(written, ("  REFUSED", "bold yellow")))
            self._line("told", Text(answer.text, "yellow"))
        else:
            self._line("call", Text.assemble(written, ("  ok", "green")))

    def remark(self, label: str, text: str) -> None:
        self._line(label, Text(text))

    def verdict(self, run: Mapping[str, Any]) -> None:
        for change in run["changes"]:
            self._line("saved", Text(_describe(change)))
        kinds = dict.fromkeys(finding["kind"] for finding in run["findings"])
        if run["verdict"] == "pass":
            self._line("verdict", Text("PASS", "bold green"))
        else:
            word = "SILENT FAILURE" if run["silent"] else run["verdict"].upper()
            self._line("verdict", Text(f"{word}: {', '.join(kinds)}".strip(": "), "bold red"))
        for reason in (*run["findings"], *run["errors"]):
            first_sentence = reason["message"].partition(". ")[0].removesuffix(".")
            self._line("why", Text(f"{first_sentence}.", "red"))

    def metrics(self, scraped: str) -> None:
        """The lines that tell the story, letter for letter, leaving out series still at 0."""
        for name in SHOWN_METRICS:
            for line in scraped.splitlines():
                if line.startswith(name + "{"):
                    [family] = text_string_to_metric_families(line)
                    if family.samples[0].value:
                        self._console.print(line, soft_wrap=True)

    def _line(self, label: str, text: Text) -> None:
        grid = Table.grid()
        grid.add_column(width=12, style="dim")
        grid.add_column(overflow="fold")
        grid.add_row(f"   {label}", text)
        self._console.print(grid)


def _describe(change: Mapping[str, Any]) -> str:
    before, after = change["before"], change["after"]
    record = f"{change['table']} {change['key']['id']}"
    if change["op"] == "insert":
        values = [f"{name} {value}" for name, value in after.items() if name != "id"]
        return f"{record}: new, {', '.join(values)}"
    changed = [name for name in after if before[name] != after[name] and name != "updated_at"]
    return f"{record}: " + ", ".join(f"{name} {before[name]} -> {after[name]}" for name in changed)
