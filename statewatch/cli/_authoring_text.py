"""The results of `policy test` and `policy backtest` as lines for a terminal."""

from collections.abc import Iterator, Sequence

from statewatch.core import sqlstates
from statewatch.core.documents import Document

_RUNS_SHOWN = 30
_FINDINGS_SHOWN = 3
_STAND_INS = {
    "policies": "the folder has no policy, so this tests the recorded ones, and not yours",
    "tables": "there is no schema.sql, so its tables are bare copies, without types or functions",
}


def test_lines(report: Document) -> Iterator[str]:
    for case in report["cases"]:
        if case["problems"]:
            yield f"FAIL  {case['where']}: {case['name']}"
            yield from (f"      {problem}" for problem in case["problems"])
        for kind in case["stand_ins"]:
            yield f"NOTE  {case['where']}: {_STAND_INS[kind]}"
    if report["untriggered"]:
        yield "No case triggered these rules:"
        yield from (f"  {each['policy']}: {each['rule']}" for each in report["untriggered"])
    covered = "" if report["untriggered"] else "; every rule was triggered"
    yield f"{report['passed']} passed, {report['failed']} failed{covered}"


def backtest_lines(report: Document) -> Iterator[str]:
    runs = report["runs"]
    flagged = [run for run in runs if run["findings"] or run["refused"] or run["approvals"]]
    yield f"The candidate flags {len(flagged)} of {len(runs)} recorded runs."
    if unjudged := sum(bool(run["errors"]) for run in runs):
        yield f"It could not judge {unjudged} of the {len(runs)} in full: see the end."
    yield ""
    moves = [(str(m["runs"]), m["recorded_verdict"], m["verdict"]) for m in report["verdicts"]]
    yield from _table([("runs", "verdict then", "verdict now"), *moves])
    yield ""
    rules = [(str(r["runs"]), f"{r['policy']}: {r['rule']}", _caveat(r)) for r in report["rules"]]
    yield from _table([("runs", "rule", ""), *rules])
    cleared = [r for r in runs if r["recorded_verdict"] == "fail" and r["verdict"] == "pass"]
    listed = flagged + [run for run in cleared if not (run["refused"] or run["approvals"])]
    for run in listed[:_RUNS_SHOWN]:
        yield ""
        yield f"{run['id']}: {run['recorded_verdict']} then, {run['verdict']} now"
        notes = [_note(finding, finding["message"]) for finding in run["findings"]]
        notes += [_note(f, f"(refused then) {f['message']}") for f in run["refused"]]
        notes += [_note(need, "It would need an approval.") for need in run["approvals"]]
        yield from notes[:_FINDINGS_SHOWN]
        if len(notes) > _FINDINGS_SHOWN:
            yield f"  and {len(notes) - _FINDINGS_SHOWN} more"
    if len(listed) > _RUNS_SHOWN:
        yield ""
        yield f"and {len(listed) - _RUNS_SHOWN} more runs; --json has them all"
    errors = {(e["policy"], e["rule"]): e for run in runs for e in run["errors"]}.values()
    if errors:
        yield ""
    for error in errors:
        if error["sqlstate"] != sqlstates.INSUFFICIENT_PRIVILEGE:
            detail = f" ({error['detail']})" if error["detail"] else ""
            yield error["message"] + detail
    if any(error["sqlstate"] == sqlstates.INSUFFICIENT_PRIVILEGE for error in errors):
        yield "To judge rules that read live tables, give --database a login that can read them."


def _caveat(rule: Document) -> str:
    notes = [f"not exact: {reason}" for reason in rule["inexact"]]
    if rule["unjudged_runs"]:
        notes.append(f"not judged in {rule['unjudged_runs']} of the runs")
    return "; ".join(notes)


def _note(item: Document, text: str) -> str:
    return f"  {item['rule']}{'' if item['exact'] else ' (not exact)'}: {text}"


def _table(rows: Sequence[tuple[str, str, str]]) -> Iterator[str]:
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    return (f"{count:>{first}}  {name:<{second}}  {rest}".rstrip() for count, name, rest in rows)
