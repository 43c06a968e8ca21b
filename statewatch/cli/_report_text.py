"""The report as tables in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from statewatch.cli._terminal import plain
from statewatch.core.documents import Document
from statewatch.reliability import figures
from statewatch.reliability.summary import counted


def printable(text: str, style: str = "") -> Text:
    """With no markup, and escape codes spelt out."""
    return Text(plain(text), style)


def print_report(report: Document) -> None:
    console = Console(highlight=False)
    for group in report["groups"]:
        size = f"{counted(group['tasks'], 'task')}, {counted(group['runs'], 'attempt')}"
        console.print(printable(f"{figures.group_title(report, group)}: {size}", "bold"))
        if group["tasks"]:
            _print_figures(console, group)
        for note in group["notes"]:
            console.print(printable(note, "yellow"))
        console.print()
    for note in report["notes"]:
        console.print(printable(note, "yellow"))
    console.print(Text(" ".join(report["method"].values()), "dim"))


def _print_figures(console: Console, group: Document) -> None:
    console.print(
        f"pass@1 [bold]{group['pass_at_1']:.4f}[/]. Tasks that pass [green]always {group['always']}"
        f"[/], [yellow]sometimes {group['sometimes']}[/], [red]never {group['never']}[/]."
    )
    if group["cost_usd"] is not None:
        console.print(
            f"Cost {figures.dollars(group['cost_usd'])} in all; per successful attempt "
            f"{figures.dollars(group['cost_per_success'])}; per dependable task "
            f"{figures.dollars(group['cost_per_dependable_task'])}."
        )
    k_rows = figures.k_rows(group)
    k_rows[0] = ["\n".join(name.rsplit(" ", 1)) for name in k_rows[0]]  # to fit 80 columns
    _print_table(console, k_rows)
    _print_table(console, figures.worst_rows(group))
    if (failures := group["failures"]) and failures["count"]:
        console.print(
            f"\n[bold]{counted(failures['count'], 'failure')}[/], {failures['silent']:,} silent "
            f"({figures.percent(failures['silent_share'])})"
        )
        for rows in figures.failure_tables(failures):
            _print_table(console, rows)


def _print_table(console: Console, rows: figures.TableRows) -> None:
    head, *body = rows
    if not body:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(head[0], overflow="fold")
    for name in head[1:]:
        table.add_column(name, justify="right", no_wrap=True)
    for row in body:
        table.add_row(*map(printable, row))
    console.print("", table, sep="")
