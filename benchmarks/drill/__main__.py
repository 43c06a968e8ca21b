"""Break a loaded deployment over and over, then check that nothing was lost.

python -m benchmarks.drill [--faults N] [--seed S] [--logs FOLDER]
"""

import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from benchmarks.drill.aftermath import Aftermath, drill
from benchmarks.drill.checks import CHECKS, Witnesses
from benchmarks.drill.deployment import LEASE_SECONDS
from benchmarks.drill.outsider import Blocked
from statewatch.core.errors import StatewatchError
from statewatch.demo.stack import own_the_process

_BREACHES_SHOWN = 5


def summarize(aftermath: Aftermath, console: Console) -> int:
    """Print the result, and return the exit status."""
    table, faults = Table("fault", "times", "mean seconds"), aftermath.faults
    for fault, times in sorted(Counter(name for name, _ in faults.struck).items()):
        seconds = sum(seconds for name, seconds in faults.struck if name == fault)
        table.add_row(fault, str(times), f"{seconds / times:.1f}")
    console.print(table)

    seen = Witnesses(aftermath)
    writes = [write for job in aftermath.jobs for write in job.writes]
    unsure = [write.payment["receipt"] for write in writes if write.told == "unknown"]
    orphans = Counter(end["verdict"] for _, end in seen.ended_jobs() if seen.is_orphan(end))
    console.print(
        f"{len(seen.runs):,} runs, {len(seen.changes):,} committed changes, "
        f"{len(aftermath.chain):,} ledger entries.\n"
        f"{len(writes):,} writes, of which {sum(write.forbidden for write in writes):,} were "
        f"forbidden. {len(unsure):,} got no clear answer; "
        f"{len(seen.saved.intersection(unsure)):,} of those are in the tables.\n"
        f"{orphans.total():,} orphans, by verdict: {dict(sorted(orphans.items()))}\n"
        f"{_of_losses(seen)}\n{_of_waits(faults.blocked)}\n"
    )
    status = 0
    for name, check in CHECKS.items():
        breaches = list(check(seen))
        console.print(f"BREACH  {name} ({len(breaches)})" if breaches else f"holds   {name}")
        for breach in breaches[:_BREACHES_SHOWN]:
            console.print(f"          {breach}")
            status = 1
    return status


def _of_losses(seen: Witnesses) -> str:
    lost = {job.id: len(seen.lost_writes(job)) for job in seen.aftermath.jobs}
    verdicts = Counter(
        job.answer["verdict"]
        for job in seen.aftermath.jobs
        if lost[job.id] and job.answer and not seen.may_be_lost(job.finishing)
    )
    return (
        f"{len(seen.aftermath.faults.losses)} lossy failovers took {sum(lost.values()):,} "
        f"confirmed writes. Their runs that were finished afterwards, by verdict: {dict(verdicts)}"
    )


def _of_waits(waits: Sequence[Blocked]) -> str:
    seconds = [wait.seconds for wait in waits] or [0]
    return (
        f"The outside writer met {len(waits):,} locked rows, and waited {median(seconds):.2f} s in "
        f"the median and {max(seconds):.2f} s at most. The lease is {LEASE_SECONDS} s; "
        f"{sum(each > LEASE_SECONDS for each in seconds)} waits were longer, and the machine "
        f"lagged by up to {max((wait.lag_seconds for wait in waits), default=0):.2f} s."
    )


def main(
    faults: Annotated[int, typer.Option(min=1, help="How many faults to cause.")] = 200,
    seed: Annotated[int, typer.Option(help="Chooses the faults and the agents' work.")] = 1,
    logs: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder in which to keep the logs."),
    ] = None,
) -> None:
    """Exit 1 if a guarantee was breached."""
    own_the_process()
    began, errors = time.monotonic(), Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    try:
        with Progress(
            *columns, console=errors, transient=True, disable=not errors.is_terminal
        ) as bar:
            task = bar.add_task("faults", total=faults)
            aftermath = drill(faults, seed, logs, lambda: bar.advance(task))
    except StatewatchError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(
        f"{len(aftermath.faults.struck)} faults in {time.monotonic() - began:.0f} s, seed {seed}"
    )
    raise typer.Exit(summarize(aftermath, console))


if __name__ == "__main__":
    typer.run(main)
