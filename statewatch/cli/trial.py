"""`statewatch trial`"""

from pathlib import Path
from typing import Annotated

import typer

from statewatch.cli import _reports
from statewatch.cli._shared import JsonOption
from statewatch.core.errors import BadInput, StatewatchError

INTERRUPTED = 130  # as a shell reports Ctrl-C


_DETAILS = """
A task has `task`, and may have `workflow`, `model`, `params`, `expect`, `ignore`, `mode` and
`commit`, which open its run. Other keys are for the agent. A task to which no policy applies stops
the trial. Attempts run one at a time, a round of all tasks after another.

Exit status 0 ends the run `completed`, another status `error`, and the time limit `truncated`.
COMMAND may finish the run itself, to give `handoff`, a reply or a cost. An attempt passes if its
verdict is pass, it ended `completed` or `handoff`, and COMMAND exited 0. Ctrl-C reports on the
finished attempts and exits 130; the stopped one stays in the ledger as a failure.
"""


def register(app: typer.Typer) -> None:
    summary = "Rehearse an agent k times on each task, and report."
    app.command(short_help=summary, epilog=_DETAILS)(trial)


def trial(
    tasks: Annotated[
        Path, typer.Argument(metavar="TASKS", help="JSON Lines, JSON, YAML, CSV, or a name a line.")
    ],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Runs the agent on one task.")
    ],
    k: Annotated[int, typer.Option("-k", "--attempts", min=1, help="Attempts at each task.")] = 20,
    url: Annotated[
        str, typer.Option(envvar="STATEWATCH_URL", help="The sidecar's --http-listen.")
    ] = "http://127.0.0.1:8400",
    token: Annotated[
        str | None, typer.Option(envvar="STATEWATCH_HTTP_TOKEN", help="Its bearer token.")
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The issuer of its certificate, as PEM.")
    ] = None,
    workflow: Annotated[str | None, typer.Option(help="For tasks that name none.")] = None,
    model: Annotated[str | None, typer.Option(help="For tasks that name none.")] = None,
    timeout: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="For one attempt. Keep it under the sidecar's limits.held_seconds."
        ),
    ] = "100s",
    allow_tool: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB",
            help="A tool that may act outside the database, where nothing is undone. Repeatable.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append each attempt as JSON Lines, for `report`."),
    ] = None,
    logs: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the command's output, by run.")
    ] = None,
    by: _reports.GroupByOption = None,
    min_pass_hat: _reports.BarsOption = None,
    html: _reports.HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run COMMAND k times on each task. Every attempt is judged, then rolled back.

    COMMAND finds its open run in STATEWATCH_RUN and must name it on every tool call. It also gets
    STATEWATCH_TASK, STATEWATCH_ATTEMPT, STATEWATCH_WORKFLOW, STATEWATCH_PARAMS (as JSON),
    STATEWATCH_TASK_JSON (the task, less its `expect`), STATEWATCH_URL and STATEWATCH_HTTP_TOKEN.
    """
    from statewatch.cli._trial_text import TrialProgress
    from statewatch.client import Client
    from statewatch.config.units import parse_seconds
    from statewatch.reliability.bars import parse_bars
    from statewatch.reliability.summary import summarize
    from statewatch.reliability.tasks import read_tasks
    from statewatch.reliability.trial import Trial

    grouping, bars = _reports.parse_grouping(by), parse_bars(min_pass_hat or [])
    if max(bars, default=0) > k:
        raise BadInput(f"pass^{max(bars)} needs {max(bars)} attempts at a task, and -k is {k}.")
    try:
        seconds = parse_seconds(timeout)
    except ValueError as error:
        raise BadInput(f"--timeout: {error}.") from None
    if not seconds:
        raise BadInput("--timeout must be more than 0.")
    _reports.check_page_path(html, tasks)
    if out and out.resolve() == tasks.resolve():
        raise BadInput(f"--out {out} would write into the tasks; choose another name.")
    planned = read_tasks(tasks, workflow, model)

    failure = None
    with (
        Client(url, token=token, ca_file=ca_file) as client,
        TrialProgress(k * len(planned)) as progress,
    ):
        running = Trial(progress, client, command, seconds, allow_tool or [], token, logs, out)
        try:
            running.run(planned, k)
        except StatewatchError as error:
            if not running.attempts:
                raise
            failure = error
    report = summarize(running.attempts, grouping, bars)
    report["notes"] += running.notes()
    if len(running.attempts) < k * len(planned):
        report["notes"].append(
            f"The trial stopped after {len(running.attempts)} of {k * len(planned)} attempts."
        )
    cleared = _reports.show(report, bars, as_json, html)
    if failure:
        raise failure
    raise typer.Exit(INTERRUPTED if running.interrupted else 0 if cleared else 1)
