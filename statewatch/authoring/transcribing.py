"""`policy case`: a recorded run as a test case, with what the ledger lacks said in comments."""

import asyncio
import textwrap
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from psycopg.conninfo import make_conninfo

from statewatch.authoring.lacks import tables_read, unsure_rules
from statewatch.authoring.scripting import CaseScript, row_values
from statewatch.authoring.stand_ins import table_document, tables_for
from statewatch.authoring.surroundings import Surroundings, read_surroundings
from statewatch.authoring.yamltext import YamlBlock, YamlLines, block_lines, escaped
from statewatch.core.documents import Document
from statewatch.core.errors import Conflict, NotFound
from statewatch.core.model import Finding, Run
from statewatch.core.records import Table
from statewatch.core.redaction import quotes_hash
from statewatch.ledger import decoding, reading
from statewatch.policy import Rule, parse_policies
from statewatch.policy.building import policy_from_request
from statewatch.policy.rules import INTENTS

_LARGEST_FILE = 1 << 20  # that `policy test` reads


class PrintedCase(NamedTuple):
    file: YamlBlock
    notes: list[str]

    @property
    def yaml(self) -> str:
        comments = (line for note in self.notes for line in textwrap.wrap(escaped(note), 98))
        return "\n".join([*(f"# {line}" for line in comments), *block_lines(self.file), ""])


def transcribe(
    connection: reading.SyncConnection, run_id: str, database: str | None = None
) -> PrintedCase:
    """`database` supplies the rows that rules read."""
    run = reading.load_run(connection, run_id)
    if run is None:
        raise NotFound(f"The ledger has no run {run_id!r}. `statewatch runs list` shows the ids.")
    if run.ending is None or decoding.PRUNED in run.errors:
        raise Conflict(f"Run {run_id!r} is still open, or partly pruned, so it makes no case.")
    if run.erased:
        raise Conflict(f"Run {run_id!r} was erased, so the ledger has no rows to make a case of.")
    texts = reading.policy_texts(connection, run)
    policies = parse_policies(list(texts.values()))
    rules = [rule for policy in policies.policies for rule in policy.rules] + _own_rules(run)
    read = {name for rule in rules for name in tables_read(run, rule)}
    around = Surroundings({}, set())
    if database and read:
        around = asyncio.run(read_surroundings(database, run, read))
    unsure = unsure_rules(run, rules, around.found)
    script = CaseScript(run, policies.workflows, as_right=run.resolved_as == "false-alarm")

    case = _start(run, any("now" in rule.params for rule in rules))
    if given := _given(script, around):
        case["given"] = given
    if script.steps:
        case["calls"] = script.steps
    if run.intent_lists and run.intent_lists[-1].calls >= len(run.calls):
        case["intents"] = script.intents(run.intent_lists[-1])
    if run.reply is not None:
        case["reply"] = run.reply
    case |= _due(run, unsure)
    written = [change.table for decision in run.decisions for change in decision.changes]
    info = connection.info
    url = database or make_conninfo(info.dsn, password=info.password or None)
    tables = asyncio.run(tables_for(url, [*written, *around.rows], rules))
    file = _file(texts, tables, case)
    return PrintedCase(file, list(_notes(run, file, unsure, around)))


def _own_rules(run: Run) -> list[Rule]:
    """Those that came with the run, or with its intents."""
    rules = list(policy_from_request(run.request).rules) if run.request else []
    for intent in run.stated_intents:
        if "expect" in intent:
            rules += policy_from_request(intent, INTENTS).rules
    return rules


def _start(run: Run, reads_the_time: bool) -> YamlBlock:
    began = run.started_at.isoformat()
    case = YamlBlock(name=f"run {run.id}", recorded=began, workflow=run.workflow)
    if params := ({"now": began} if reads_the_time else {}) | run.params:
        case["params"] = params
    case |= {k: v for k, v in (run.request or {}).items() if k in ("expect", "ignore")}
    return case


def _given(script: CaseScript, around: Surroundings) -> YamlBlock:
    given = YamlBlock()
    for table, rows in script.given.items():
        given.setdefault(table.name, []).extend(row_values(table, row) for row in rows)
    for table, rows in around.rows.items():
        for row in rows:
            if table.identity(row) not in script.touched:
                given.setdefault(table.name, []).append(row_values(table, row))
    return given


def _due(run: Run, unsure: Mapping[str, str]) -> YamlBlock:
    """What was found then, less what a person has called a false alarm, which must now not be."""
    mistaken = run.resolution.mistaken if run.resolution else ()

    def is_due(finding: Finding) -> bool:
        name = f"{finding.policy}/{finding.rule}"
        return name not in mistaken and name not in unsure

    refused = (finding for each in run.decisions if not each.kept for finding in each.findings)
    names = {(f.policy, f.rule): None for f in chain(refused, run.findings) if is_due(f)}
    needs = (need for decision in run.decisions for need in decision.needs)
    lists: Document = {
        "findings": [{"policy": policy, "rule": rule} for policy, rule in names],
        "approvals": sorted({n.rule for n in needs if f"{n.policy}/{n.rule}" not in unsure}),
        "unsure": [name for name in unsure if name not in mistaken],
    }
    due = YamlBlock({key: items for key, items in lists.items() if items})
    if any(map(is_due, run.findings)):
        due["verdict"] = "fail"
    elif run.verdict == "pass" or run.resolved_as == "false-alarm":
        due["verdict"] = "pass"
    return due


def _file(policies: Mapping[str, str], tables: list[Table], case: YamlBlock) -> YamlBlock:
    file = YamlBlock(judged_by=list(policies))
    if schemas := {table.schema for table in tables if not table.virtual} - {"public"}:
        file["schemas"] = ["public", *sorted(schemas)]
    if probed := {table.name for table in tables if table.virtual}:
        file["probed"] = sorted(probed)
    file["cases"] = [case]
    file["recorded_tables"] = [table_document(table) for table in tables]
    file["recorded_policies"] = [*map(YamlLines, policies.values())]
    return file


def _notes(
    run: Run, file: YamlBlock, unsure: Mapping[str, str], around: Surroundings
) -> Iterator[str]:
    yield (
        f"Run {run.id} as the ledger has it; its verdict was {run.verdict}. Save this as "
        "NAME_test.yaml in the folder with its policies and schema.sql. Where those are missing, "
        "the copies at its end stand in."
    )
    mistaken = run.resolution.mistaken if run.resolution else ()
    if mistaken:
        yield f"These raised a false alarm, and must not object: {', '.join(mistaken)}."
    elif run.verdict == "pass" and run.resolution:
        yield "It passed, yet a person found it wrong: write a rule, and put it under `findings`."
    if around.rows:
        tables = ", ".join(table.name for table in around.rows)
        yield f"Rows of {tables} that the run did not change are as they stand today, unredacted."
    if unsure:
        yield (
            "The ledger lacks what these rules need, so the case does not check those under "
            "`unsure`. Add it (`policy case --database URL` fetches rows), and take them out:"
        )
        yield from (f"- {name} {why}" for name, why in unsure.items())
    for error in run.errors:
        if error.policy is None:
            yield f"Changes may be missing, since the run could not be judged: {error.message}"
    if "probed" in file:
        yield "schema.sql needs a table for each of `probed`, with the probe's key."
    text = "\n".join(block_lines(file))
    cells = (cell for each in run.decisions for change in each.changes for cell in change.row)
    if quotes_hash(text) or any(cell and quotes_hash(cell) for cell in cells):
        yield "Redacted values are hashes, or made-up values of their column's type."
    if len(text.encode()) > _LARGEST_FILE:
        yield "This is more than the 1 MiB that a file of cases may have. Leave some rows out."
