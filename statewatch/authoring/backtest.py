"""`policy backtest`: what a candidate would have flagged among recorded runs."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import psycopg

from statewatch.authoring.replaying import replay, unknown_workflows
from statewatch.core.documents import Document, finding_document, unjudged_document
from statewatch.core.errors import BadInput
from statewatch.core.model import Run
from statewatch.core.records import Catalog
from statewatch.core.redaction import Redaction, has_hash
from statewatch.database.catalog import read_catalog
from statewatch.database.connections import connect_async, unreachable
from statewatch.database.reader import ConnectionReader
from statewatch.ledger import reading
from statewatch.policy import Policy, PolicySet, Rule
from statewatch.policy.hashes import reading_hashes
from statewatch.policy.rules import CLOSED_WORLD, INTENTS
from statewatch.runs.memory import FixedDatabase

LIVE, REDACTED = "reads live tables", "reads redacted values"
OTHER_INTENTS = "lacks the policies of other intents"

RuleName = tuple[str, str]  # a policy's and a rule's


def recorded_runs(
    connection: reading.SyncConnection, policies: PolicySet, which: reading.Filter, limit: int
) -> list[Run]:
    """The latest runs that the candidate applies to."""
    if len(policies.workflows) == 1 and all(policy.workflows for policy in policies.policies):
        which = replace(which, wanting=next(iter(policies.workflows)))
    covered = (run for run in reading.load_runs(connection, which) if _applying(policies, run))
    runs = list(islice(covered, limit or None))
    if not runs and which.workflow and not policies.for_workflow(which.workflow).policies:
        raise BadInput(f"None of these policies applies to workflow {which.workflow!r}.")
    return runs


def _applying(policies: PolicySet, run: Run) -> list[Policy]:
    wanted = {run.workflow, *(intent.get("workflow") for intent in run.stated_intents)}
    return [p for p in policies.policies if not p.workflows or not wanted.isdisjoint(p.workflows)]


def backtest(
    policies: PolicySet, runs: Sequence[Run], database: str, schemas: Sequence[str]
) -> Document:
    """Policy SQL runs on `database`, read-only, against the tables as they are today."""
    inexact: dict[RuleName, set[str]] = {}
    for policy in policies.policies:
        _mark(inexact, [rule for rule in policy.rules if rule.reads_live], LIVE)
    if not runs:
        raise BadInput("The ledger holds no finished run that these policies and options select.")
    try:
        results = asyncio.run(_replay_all(policies, runs, database, schemas, inexact))
    except psycopg.Error as error:
        raise unreachable(error, "the database") from None

    def runs_by_rule(*keys: str) -> Counter[RuleName]:
        return Counter(
            name
            for run in results
            for name in {(item["policy"], item["rule"]) for key in keys for item in run[key]}
        )

    fired, failed = runs_by_rule("findings", "refused", "approvals"), runs_by_rule("errors")
    moves = Counter((run["recorded_verdict"], run["verdict"]) for run in results)
    return {
        "verdicts": [
            {"recorded_verdict": then, "verdict": now, "runs": count}
            for (then, now), count in sorted(moves.items())
        ],
        "rules": [
            {
                "policy": policy.name,
                "rule": rule,
                "runs": fired[policy.name, rule],
                "unjudged_runs": failed[policy.name, rule],
                "inexact": sorted(inexact.get((policy.name, rule), ())),
            }
            for policy in policies.policies
            for rule in policy.rule_names
        ],
        "runs": results,
    }


async def _replay_all(
    policies: PolicySet,
    runs: Sequence[Run],
    database: str,
    schemas: Sequence[str],
    inexact: dict[RuleName, set[str]],
) -> list[Document]:
    results = []
    # Tables that were dropped since, and those of probes, are in the ledger alone.
    seen = {c.table.name: c.table for run in runs for d in run.decisions for c in d.changes}
    written = sorted({table.schema for table in seen.values() if not table.virtual})
    schemas = schemas or list(dict.fromkeys(["public", *written]))
    async with await connect_async(database) as connection:
        today = await read_catalog(connection, schemas)
        catalog = Catalog({**seen, **today.tables}, today.schemas)
        reader = ConnectionReader(connection, schemas)
        for recorded in runs:
            run = await replay(recorded, policies, FixedDatabase(catalog, reader))
            applying = _applying(policies, recorded)
            rules = [rule for policy in applying for rule in policy.rules]
            blinded: dict[RuleName, set[str]] = {}
            _mark(blinded, reading_hashes(rules, recorded), REDACTED)
            if unknown_workflows(recorded.intents or (), policies):
                for policy in applying:
                    blinded.setdefault((policy.name, CLOSED_WORLD), set()).add(OTHER_INTENTS)
            if has_hash([intent.get("expect") for intent in recorded.intents or ()]):
                for finding in run.findings:
                    if finding.policy == INTENTS:
                        blinded[INTENTS, finding.rule] = {REDACTED}
            for name, reasons in blinded.items():
                inexact.setdefault(name, set()).update(reasons)
            loose = {*blinded, *(name for name in inexact if LIVE in inexact[name])}
            results.append(_result(recorded, run, loose))
    return results


def _result(recorded: Run, run: Run, inexact: set[RuleName]) -> Document:
    needs = [need for decision in run.decisions for need in decision.needs]
    refused = [f for decision in run.decisions if not decision.kept for f in decision.findings]

    def marked(item: Document) -> Document:
        return {**item, "exact": (item["policy"], item["rule"]) not in inexact}

    return {
        "id": run.id,
        "workflow": run.workflow,
        "recorded_verdict": recorded.verdict,
        "verdict": run.verdict,
        "findings": [marked(finding_document(finding)) for finding in run.findings],
        "refused": [marked(finding_document(finding)) for finding in refused],
        "approvals": [marked({"policy": n.policy, "rule": n.rule}) for n in needs],
        "errors": [unjudged_document(error, Redaction()) for error in run.errors],
    }


def _mark(inexact: dict[RuleName, set[str]], rules: Iterable[Rule], reason: str) -> None:
    for rule in rules:
        inexact.setdefault((rule.policy.name, rule.name), set()).add(reason)
        if rule.section in ("expect", "allow"):  # what it fails to select counts as extra
            inexact.setdefault((rule.policy.name, CLOSED_WORLD), set()).add(reason)
