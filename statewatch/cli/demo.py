"""`statewatch demo`."""

from typing import Annotated

import typer

from statewatch.cli._shared import Capture


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave it serving, with the console, until Ctrl-C.")
    ] = False,
    capture: Annotated[
        Capture, typer.Option(help="With wal, it watches a backend that it is not in front of.")
    ] = Capture.GATE,
) -> None:
    """Watch statewatch judge a scripted agent, on a private, temporary PostgreSQL."""
    from statewatch.demo.story import Demo, run_demo
    from statewatch.demo.wal_story import WalDemo

    run_demo(WalDemo if capture == Capture.WAL else Demo, keep)
