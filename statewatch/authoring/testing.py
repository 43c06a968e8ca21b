"""`policy test`: running cases through the judge, and comparing what it found with what was due."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg

from statewatch.authoring.cases import Case, Due, Step, Suite, find_suites, untested_files
from statewatch.authoring.playback import Playback
from statewatch.authoring.workbench import Workbench, open_workbench, reason
from statewatch.core import jsontext, values
from statewatch.core.documents import Document, finding_document
from statewatch.core.errors import BadInput, Unavailable
from statewatch.core.model import Call, Finding, Run, now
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
    params = as_json(suite.spec.params | case.params)
    run = Run(f"case-{number + 1}", "test", suite.workflow_of(case), params=params)
    policies = suite.policies.for_workflow(run.workflow)
    enforcing = [policy for policy in policies.policies if policy.mode == "enforce"]
    run.per_run = any(policy.commit == "per_run" for policy in enforcing)
    names = {policy.name for policy in enforcing}
    playback = Playback(policies, run, bench.catalog, bench.reader, names)
    try:
        playback.judge.check_params(params)
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None
    problems = []
    async with bench.undone():
        await bench.prepare(case, ("cases", number))
        for seq, step in enumerate(case.calls, 1):
            if problem := await _play(bench, playback, step, seq):
                problems.append(f"call {seq} ({step.tool}) {problem}")
        run.ending, run.reply = "completed", case.reply
        await playback.end()
    refused = [decision for decision in run.decisions if not decision.kept]
    findings = [*(finding for decision in refused for finding in decision.findings), *run.findings]
    errors = [*(error for decision in refused for error in decision.errors), *run.errors]
    if case.verdict != "error" and all(step.decision != "error" for step in case.calls):
        problems += [
            error.message + (f" ({error.detail})" if error.detail else "")
            for error in dict.fromkeys(errors)
        ]
    problems += _differences(case, findings, {need.rule for need in playback.needs})
    if case.verdict not in (None, run.verdict):
        problems.append(f"the verdict is {run.verdict}, not {case.verdict}")
    return {
        "name": case.name,
        "where": where,
        "verdict": run.verdict,
        "problems": list(dict.fromkeys(problems)),
        "findings": [finding_document(finding) for finding in findings],
        "approvals": [{"policy": need.policy, "rule": need.rule} for need in playback.needs],
    }


async def _play(bench: Workbench, playback: Playback, step: Step, seq: int) -> str | None:
    """Returns what went otherwise than the step says."""
    call = Call(f"c-{seq}", seq, step.tool, as_json(step.arguments))
    decisions = [await playback.call(call, approved=step.approved)]
    failure = None
    try:
        for text in step.sql:
            if not decisions[-1].kept:
                break
            async with bench.transaction(text) as changes:
                if changes:
                    decisions.append(await playback.commit(changes, call, approved=step.approved))
                if not decisions[-1].kept:
                    raise psycopg.Rollback
    except psycopg.Error as error:
        failure = reason(error)
    call.ended_at, call.is_error = now(), step.is_error or bool(failure) or not decisions[-1].kept
    if failure and not step.is_error:
        return f"failed: {failure}"
    ruling = next((d.decision for d in reversed(decisions) if d.decision != "allowed"), "allowed")
    return None if step.decision in (None, ruling) else f"is {ruling}, not {step.decision}"


def _differences(case: Case, findings: Sequence[Finding], asked: set[str]) -> Iterator[str]:
    for due in case.findings:
        if not any(_fits(finding, due) for finding in findings):
            shown = jsontext.dumps(as_json(due.model_dump(exclude_none=True))).decode()
            yield f"due, but not found: {shown}"
    for finding in findings:
        if not any(_fits(finding, due) for due in case.findings):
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
