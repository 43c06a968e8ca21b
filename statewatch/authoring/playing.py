"""Playing a test case through the engine, as an agent and its tool server would."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

import psycopg

from statewatch.authoring.cases import CaseCall, Suite
from statewatch.authoring.workbench import Workbench, reason
from statewatch.core.errors import BadInput
from statewatch.core.model import Call, Run
from statewatch.core.netting import NetChanges
from statewatch.core.yamlfile import as_json
from statewatch.dialogue.formats import read_messages
from statewatch.runs.attribution import Claim
from statewatch.runs.memory import FixedDatabase, MemoryStore, PlayedCommit, engine_in_memory
from statewatch.runs.ports import Captured
from statewatch.runs.service import RunRequest, Runs


class _PlayedSql(NamedTuple):
    sql: str
    fate: Literal["kept", "refused", "outside"] = "kept"


async def play(bench: Workbench, suite: Suite, number: int) -> tuple[Run, list[str]]:
    """The judged run of a case, and what went otherwise than its calls say."""
    case, store = suite.spec.cases[number], MemoryStore()
    workflow, params = suite.workflow_of(case), as_json(suite.spec.params | case.params)
    database = FixedDatabase(bench.catalog, bench.reader)
    runs = engine_in_memory(
        suite.policies,
        database,
        workflow=workflow,
        store=store,
        mode="observe" if case.recorded else "enforce",
    )
    where = partial(suite.document.where, "cases", number)
    with _located(where()):
        run = await runs.open(
            RunRequest(workflow, f"case-{number + 1}", params, request=case.request)
        )
    run.started_at = case.recorded or run.started_at
    with _located(where("messages")):
        await runs.add_messages(run.id, read_messages(as_json(case.messages)))
    problems = []
    async with bench.undone():
        await bench.prepare(case, ("cases", number))
        for seq, written in enumerate(case.calls, 1):
            store.approving = written.approved
            with _located(where("calls", seq - 1, "intents")):
                await runs.amend(run.id, {}, intents=as_json(written.intents))
            with _located(where("calls", seq - 1, "messages")):
                await runs.add_messages(run.id, read_messages(as_json(written.messages)))
            transactions = [*map(_PlayedSql, written.sql)] + [
                _PlayedSql(bench.sql_of(each.changes, where("calls", seq - 1)), each.fate)
                for each in written.commits
            ]
            if problem := await _play_call(bench, runs, run, written, transactions):
                problems.append(f"call {seq} ({written.tool or 'no tool'}) {problem}")
        with _located(where("intents")):
            await runs.amend(run.id, {}, intents=as_json(case.intents))
        await runs.finish(run.id, "completed", case.reply)
    return run, problems


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None


async def _play_call(
    bench: Workbench, runs: Runs, run: Run, written: CaseCall, transactions: list[_PlayedSql]
) -> str | None:
    if written.tool is None:
        failure = await _run_tool(bench, runs, Claim(run_id=run.id), transactions)
        return failure and f"failed: {failure}"
    arguments = as_json(written.arguments)
    call = await runs.start_call(run, written.tool, arguments, vetoed=written.refused)
    failure = None
    if not call.refusal:
        failure = await _run_tool(bench, runs, Claim(run_id=run.id, call=call), transactions)
        runs.keep_result(call, as_json(written.result))
        runs.finish_call(call, is_error=written.is_error or failure is not None)
    if failure and (written.commits or not written.is_error):
        return f"failed: {failure}"
    ruling = _gravest_ruling(run, call)
    return None if written.decision in (None, ruling) else f"is {ruling}, not {written.decision}"


async def _run_tool(
    bench: Workbench, runs: Runs, claim: Claim, transactions: list[_PlayedSql]
) -> str | None:
    """It stops at an unforeseen refusal, or a failure. Gives PostgreSQL's words for the latter."""
    probed, failure = NetChanges(), None
    try:
        for each in transactions:
            if not await _transact(bench, runs, claim, each, probed) and each.fate == "kept":
                break
    except psycopg.Error as error:
        failure = reason(error)
    if probed:  # a probe reads before and after the whole call
        await runs.observe(claim, Captured(list(probed)), "probe")
    return failure


async def _transact(
    bench: Workbench, runs: Runs, claim: Claim, written: _PlayedSql, probed: NetChanges
) -> bool:
    """Whether it went through. What it did to probed tables is added to `probed`."""
    async with bench.transaction(written.sql) as changes:
        if written.fate == "outside":
            return True
        gated = [change for change in changes if not change.table.virtual]
        pending = PlayedCommit(Captured(gated), bench.reader)
        if gated and await runs.propose(claim, pending, vetoed=written.fate == "refused"):
            raise psycopg.Rollback
        probed.add([change for change in changes if change.table.virtual])
        return True
    return False


def _gravest_ruling(run: Run, call: Call) -> str:
    """A refusal if there was one, or else the last decision that had something to say."""
    decisions = [decision for decision in run.decisions if decision.call is call]
    refusals = [decision.decision for decision in decisions if not decision.kept]
    remarks = [decision.decision for decision in decisions if decision.decision != "allowed"]
    return (refusals or remarks or ["allowed"])[-1]
