"""`statewatch report`"""

import gc
from pathlib import Path
from typing import Annotated

import typer

from statewatch.cli import _ledger, _reports
from statewatch.cli._shared import JsonOption
from statewatch.core.errors import BadInput

_DETAILS = """
FILE may be UTF-8, UTF-16 or Windows-1252, with commas, semicolons, tabs or bars. Title rows and
repeated headers are skipped, and a field's name may have any case and punctuation. `passed` is
true, yes, 1, pass or an opposite. An amount such as 1,234 is refused if the file leaves its
meaning open. The whole file is held in memory.

Results of tau-bench, tau2-bench (a file, or a folder's results.json) and Inspect (.eval or .json)
are known by their content. Only full marks pass, and an attempt with an error fails. One that
never ran, met an infrastructure error or was invalidated has no result. --scorer takes NAME.KEY
for one value of a scorer that gives several.

--json prints {by, groups, method, notes}. Shares run from 0 to 1, or are null. Each group has:

\b
tasks, runs, passed      and `unchecked` and `tasks_without_result`
pass_at_1                and, by k, `pass_at_1_of_same_tasks`
pass_at_k, pass_hat_k    by k; `pass_at_k_interval`, `pass_hat_k_interval`
pass_hat_k_plugin        by k
all_k                    by k, and `all_k_share_of_pass_at_1`
tasks_left_out           by k: those with fewer attempts
always, sometimes, never tasks by how they did; `worst` lists ten
per_task                 each with its `interval`
cost_per_success         all `cost_usd` over the attempts that passed
cost_per_dependable_task the same over the tasks that always passed
failures                 from the ledger: `count`, `silent`, `silent_share`,
                         `kind_shares`, `silent_kind_shares`, `rules`,
                         `signatures` and `runs`

A failure's signature is the first of these that fits:

\b
unfinished                it ended truncated, error or abandoned
unrecovered_tool_error    its last call failed or was refused
not_judged                its verdict is error
no_state_changing_action  it has no net change
wrong_state_update        it changed something, wrongly
"""


def register(app: typer.Typer) -> None:
    app.command(short_help="Report reliability over repeated runs.", epilog=_DETAILS)(report)


def report(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]",
            help="JSON Lines or CSV with task and passed, and optionally model, workflow and "
            "cost_usd; or results of tau-bench, tau2-bench or Inspect. - is standard input.",
        ),
    ] = None,
    ledger: Annotated[
        str | None,
        typer.Option(envvar="STATEWATCH_LEDGER", metavar="URL", help="Read when there is no FILE."),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=NAME",
            help="Read FIELD from FILE's column NAME, such as passed=Outcome. Repeatable.",
        ),
    ] = None,
    scorer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="The scorer of an Inspect log that must pass. Repeatable."
        ),
    ] = None,
    by: _reports.GroupByOption = None,
    workflow: _ledger.WorkflowOption = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only of this model.")] = None,
    agent: _ledger.AgentOption = None,
    since: _ledger.SinceOption = None,
    until: _ledger.UntilOption = None,
    min_pass_hat: _reports.BarsOption = None,
    html: _reports.HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report how often every attempt at a task passes, from FILE or from the ledger.

    In the ledger, the runs that share a `task` are its attempts.
    """
    from statewatch.reliability.bars import parse_bars
    from statewatch.reliability.summary import summarize

    gc.disable()  # a million attempts hold no cycles, and looking for some doubles the time
    grouping, bars = _reports.parse_grouping(by), parse_bars(min_pass_hat or [])
    _reports.check_page_path(html, file)
    if file:
        from statewatch.reliability.results import read_results

        if agent or since or until:
            raise BadInput("--agent, --since and --until select runs of the ledger, not of a file.")
        attempts = [
            attempt
            for attempt in read_results(file, column or [], scorer or [])
            if workflow in (None, attempt.workflow) and model in (None, attempt.model)
        ]
        nothing = f"No attempt in {file} has that --workflow and --model."
    elif ledger:
        from statewatch.ledger import reading
        from statewatch.reliability.recorded import read_ledger

        if column or scorer:
            raise BadInput("--column and --scorer say how to read a FILE, and none is given.")
        which = reading.Filter(_ledger.moment(since), _ledger.moment(until), agent, workflow)
        with reading.connect(ledger) as connection:
            attempts = read_ledger(connection, which, model)
        nothing = "No ended run that was selected has a `task`. Give one when you open a run."
    else:
        raise BadInput("Give a FILE of attempts, or --ledger URL.")
    if not attempts:
        raise BadInput(nothing)
    if not _reports.show(summarize(attempts, grouping, bars), bars, as_json, html):
        raise typer.Exit(1)
