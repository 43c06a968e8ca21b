"""A trial's progress bar, on standard error."""

from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from statewatch.cli._report_text import printable


class TrialProgress:
    def __init__(self, attempts: int) -> None:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._progress = Progress(*columns, console=Console(stderr=True))
        self._bar = self._progress.add_task("Attempts", total=attempts)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def attempted(self, failed: int) -> None:
        self._progress.update(self._bar, advance=1, description=f"Attempts ({failed} failed)")

    def warn(self, line: str) -> None:
        self._progress.console.print(printable(line), soft_wrap=True)
