"""`policy test`: playing cases, and comparing what the engine found with what was due."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg

from statewatch.authoring.cases import Case, Due, Suite, find_suites, untested_files
from statewatch.authoring.playing import play
from statewatch.authoring.workbench import Workbench, open_workbench, reason
from statewatch.core import jsontext, values
from statewatch.core.documents import Document, finding_document
from statewatch.core.errors import Unavailable
from statewatch.core.model import ApprovalNeed, Finding, Run, Unjudged
from statewatch.core.yamlfile import as_json
from statewatch.database.cluster import Cluster
from statewatch.database.connections import connect_async
from statewatch.policy import Policy, load_policies


def run_cases(paths: Sequence[Path], database: str | None = None) -> Document:
    suites = find_suites(paths)
    untested = [load_policies([file]) for file in untested_files(paths, suites)]
    with ExitStack() as stack:
        url = database or stack.enter_context(Cluster()).url()
        results = asyncio.run(_run_suites(url, suites))
    # By file too, since two folders may each hold a policy of one name.
    untriggered: dict[tuple[Path, str], list[str]] = {}
    for policies in [*(suite.policies for suite in suites), *untested]:
        untriggered |= {_identity(policy): _triggerable(policy) for policy in policies.policies}
    for suite, cases in zip(suites, results, strict=True):
        fired = {
            (f["policy"], f["rule"]) for case in cases for f in case["findings"] + case["approvals"]
        }
        for policy in suite.policies.policies:
            rules = untriggered[_identity(policy)]
            rules[:] = [rule for rule in rules if (policy.name, rule) not in fired]
    cases = [case for of_suite in results for case in of_suite]
    return {
        "passed": sum(not case["problems"] for case in cases),
        "failed": sum(bool(case["problems"]) for case in cases),
        "cases": cases,
        "untriggered": [
            {"policy": name, "rule": rule}
            for (_, name), rules in untriggered.items()
            for rule in rules
        ],
    }


def _identity(policy: Policy) -> tuple[Path, str]:
    return Path(policy.document.source).resolve(), policy.name


def _triggerable(policy: Policy) -> list[str]:
    """Its rules, but for those that only permit."""
    permits = {
        rule.name
        for rule in policy.rules
        if rule.section == "allow" and rule.most is None
        if not (rule.values or rule.computed or rule.check)
    }
    return [name for name in policy.rule_names if name not in permits]


async def _run_suites(url: str, suites: Sequence[Suite]) -> list[list[Document]]:
    results = []
    async with await connect_async(url) as connection:
        connection.prepare_threshold = None  # the tables come and go
        try:
            for suite in suites:
                async with open_workbench(connection, suite) as bench:
                    numbers = range(len(suite.spec.cases))
                    results.append([await _run_case(bench, suite, number) for number in numbers])
        except psycopg.Error as error:
            raise Unavailable(f"The test database failed: {reason(error)}") from None
    return results


async def _run_case(bench: Workbench, suite: Suite, number: int) -> Document:
    case, where = suite.spec.cases[number], suite.document.where("cases", number)
    run, problems = await play(bench, suite, number)
    needs = [need for decision in run.decisions for need in decision.needs]
    refused = [decision for decision in run.decisions if not decision.kept]
    findings = [*(finding for decision in refused for finding in decision.findings), *run.findings]
    errors = [*(error for decision in refused for error in decision.errors), *run.errors]
    if case.verdict != "error" and all(step.decision != "error" for step in case.calls):
        problems += [
            error.message + (f" ({error.detail})" if error.detail else "")
            for error in dict.fromkeys(errors)
            if _counts(case, error)
        ]
    asked = {need.rule for need in needs if _counts(case, need)}
    problems += _differences(case, findings, asked)
    if case.verdict not in (None, run.verdict, _verdict_of_the_sure(case, run)):
        problems.append(f"the verdict is {run.verdict}, not {case.verdict}")
    return {
        "name": case.name,
        "where": where,
        "verdict": run.verdict,
        "decisions": [decision.decision for decision in run.decisions],
        "stand_ins": ["policies"] * suite.has_recorded_policies + ["tables"] * bench.has_stand_ins,
        "problems": list(dict.fromkeys(problems)),
        "findings": [finding_document(finding) for finding in findings],
        "approvals": [{"policy": need.policy, "rule": need.rule} for need in needs],
    }


def _counts(case: Case, said: Finding | Unjudged | ApprovalNeed) -> bool:
    return f"{said.policy}/{said.rule}" not in case.unsure


def _verdict_of_the_sure(case: Case, run: Run) -> str | None:
    objections: list[Finding | Unjudged] = [*run.findings, *run.errors]
    only_unsure = objections and not any(_counts(case, each) for each in objections)
    return "pass" if only_unsure else run.verdict


def _differences(case: Case, findings: Sequence[Finding], asked: set[str]) -> Iterator[str]:
    for due in case.findings:
        if not any(_fits(finding, due) for finding in findings):
            shown = jsontext.dumps(as_json(due.model_dump(exclude_none=True))).decode()
            yield f"due, but not found: {shown}"
    for finding in findings:
        if _counts(case, finding) and not any(_fits(finding, due) for due in case.findings):
            yield f"found, but not due: {finding.rule} ({finding.kind}): {finding.message}"
    for rule in sorted(set(case.approvals) - asked):
        yield f"due, but not asked for: an approval by {rule}"
    for rule in sorted(asked - set(case.approvals)):
        yield f"asked for, but not due: an approval by {rule}"


def _fits(finding: Finding, due: Due) -> bool:
    names = ("rule", "policy", "kind", "table", "column")
    key = finding.key or {}
    return all(getattr(due, name) in (None, getattr(finding, name)) for name in names) and all(
        name in key and _equal(key[name], value) for name, value in (due.key or {}).items()
    )


def _equal(found: Any, written: Any) -> bool:
    return bool(found == written) or values.frozen(found) == values.frozen(as_json(written))
