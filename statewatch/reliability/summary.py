"""From attempts to the report: the document that `--json` prints and the other forms show."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import accumulate
from operator import attrgetter
from typing import Any

from statewatch.core.documents import Document
from statewatch.reliability import estimators
from statewatch.reliability.attempts import SIGNATURES, UNFINISHED, Attempt
from statewatch.reliability.intervals import clopper_pearson, tidy

GROUPINGS = {
    "model": ("model",),
    "workflow": ("workflow",),
    "both": ("model", "workflow"),
    "none": (),
}
EVERY_K_UP_TO = 100
LISTED = 10  # worst tasks, and rules

METHOD = {
    "pass_at_k": "pass@k is the chance that at least one of k attempts passes: "
    "1 - C(n-c,k)/C(n,k) for a task with n attempts and c passes, averaged over tasks.",
    "pass_hat_k": "pass^k is the chance that all k pass, by the unbiased estimator "
    "C(c,k)/C(n,k), which tau-bench uses.",
    "pass_hat_k_plugin": "Plug-in pass^k is (c/n)^k, which ThinkingBox uses. It is never lower.",
    "all_k": "All-k counts the tasks whose first k attempts all passed. Its share of pass@1 is "
    "that fraction of the tasks, divided by their pass@1 over those same k attempts.",
    "task_interval": "A task's interval is two-sided 95% Clopper-Pearson. It assumes that the "
    "task's attempts are independent and have the same chance to pass.",
    "interval": "A 95% interval across tasks treats them as a sample of tasks like them. It "
    "allows for one more task that always fails, or always passes, so few tasks make it wide.",
}


def summarize(
    attempts: Iterable[Attempt], by: Sequence[str] = ("model",), ks: Collection[int] = ()
) -> Document:
    """`by` names fields of Attempt; `ks` are values of k wanted besides the usual ones."""
    groups: defaultdict[Any, list[Attempt]] = defaultdict(list)
    label: Callable[[Attempt], Any] = attrgetter(*by) if by else lambda _: None
    for attempt in attempts:
        groups[label(attempt)].append(attempt)
    documents = [
        {name: getattr(members[0], name) for name in by} | _group(members, ks)
        for members in groups.values()
    ]
    documents.sort(key=lambda group: [(not group[name], group[name] or "") for name in by])
    return {"by": list(by), "groups": documents, "method": METHOD, "notes": []}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _group(members: Sequence[Attempt], wanted_ks: Collection[int]) -> Document:
    attempts = [attempt for attempt in members if attempt.passed is not None]
    by_task: defaultdict[str, list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        by_task[attempt.task].append(attempt)
    tasks = _tasks(by_task)
    without_result = {attempt.task for attempt in members if attempt.passed is None}
    passed = sum(task["passed"] for task in tasks)
    always = sum(task["passed"] == task["attempts"] for task in tasks)
    never = sum(task["passed"] == 0 for task in tasks)
    costs = [attempt.cost_usd for attempt in attempts if attempt.cost_usd is not None]
    cost = tidy(math.fsum(costs)) if costs else None
    return {
        "tasks": len(tasks),
        "runs": len(attempts),
        "passed": passed,
        "unchecked": len(members) - len(attempts),
        "tasks_without_result": len(without_result - by_task.keys()),
        **_curves(tasks, wanted_ks),
        "always": always,
        "sometimes": len(tasks) - always - never,
        "never": never,
        "cost_usd": cost,
        "cost_per_success": _ratio(cost, passed),
        "cost_per_dependable_task": _ratio(cost, always),
        "failures": _failures(attempts) if members[0].run else None,
        "notes": _notes(members, attempts, tasks, len(costs)),
        "worst": [task for task in tasks[:LISTED] if task["passed"] < task["attempts"]],
        "per_task": tasks,
    }


def _tasks(by_task: dict[str, list[Attempt]]) -> list[Document]:
    """Worst first; of two equal rates, the one with more failures behind it."""
    interval = cache(clopper_pearson)
    tasks: list[Document] = []
    for name, attempts in by_task.items():
        outcomes = [attempt.passed for attempt in attempts]
        n, c = len(outcomes), outcomes.count(True)
        task = {"task": name, "attempts": n, "passed": c, "rate": c / n}
        task |= {"interval": interval(n, c), "outcomes": outcomes}
        if attempts[0].run:
            task["run_ids"] = [attempt.run.id for attempt in attempts if attempt.run]
        tasks.append(task)
    tasks.sort(key=lambda task: (task["rate"], task["passed"] - task["attempts"], task["task"]))
    return tasks


def _curves(tasks: Sequence[Document], wanted_ks: Collection[int]) -> Document:
    most = max((task["attempts"] for task in tasks), default=0)
    round_ks = (digit * 10**power for digit in (1, 2, 5) for power in range(len(str(most))))
    ks = sorted(k for k in {*range(EVERY_K_UP_TO), *round_ks, most, *wanted_ks} if 0 < k <= most)
    counts = [(task["attempts"], task["passed"]) for task in tasks]
    estimates = {str(one.k): one for one in estimators.estimate(counts, ks)} if tasks else {}
    all_k, passes = _first_attempts(tasks, ks)
    figures = ("pass_at_k", "pass_hat_k", "pass_hat_k_plugin")
    return {
        "pass_at_1": estimates["1"].pass_at_1 if tasks else None,
        **{
            name: {k: getattr(one, name) for k, one in estimates.items()}
            for name in (*figures, "pass_at_k_interval", "pass_hat_k_interval")
        },
        "pass_at_1_of_same_tasks": {k: one.pass_at_1 for k, one in estimates.items()},
        "all_k": {str(k): all_k[k] for k in ks},
        "all_k_share_of_pass_at_1": {str(k): _ratio(k * all_k[k], passes[k]) for k in ks},
        "tasks_left_out": {k: len(tasks) - one.tasks for k, one in estimates.items()},
    }


def _first_attempts(
    tasks: Sequence[Document], ks: Sequence[int]
) -> tuple[Counter[int], Counter[int]]:
    """By k, of each task's first k attempts: the tasks that passed all, and the passes in all."""
    all_k: Counter[int] = Counter()
    passes: Counter[int] = Counter()
    for outcomes, alike in Counter(tuple(task["outcomes"]) for task in tasks).items():
        passed_by = list(accumulate(outcomes, initial=0))
        for k in ks:
            if k > len(outcomes):
                break
            passes[k] += alike * passed_by[k]
            if passed_by[k] == k:
                all_k[k] += alike
    return all_k, passes


def _failures(attempts: Sequence[Attempt]) -> Document:
    failed = [(attempt.task, attempt.run) for attempt in attempts if not attempt.passed]
    runs = [run for _, run in failed if run]
    kinds = Counter(kind for run in runs for kind in run.kinds)
    silent_kinds = Counter(kind for run in runs if run.silent for kind in run.kinds)
    signatures = Counter(run.signature for run in runs)
    rules = Counter(rule for run in runs for rule in run.rules)
    silent = sum(run.silent for run in runs)
    names = ("wrong", "missing", "extra")
    return {
        "count": len(runs),
        "silent": silent,
        "silent_share": _ratio(silent, len(runs)),
        "silent_kind_shares": {kind: _ratio(silent_kinds[kind], silent) for kind in names},
        "kind_shares": {kind: _ratio(kinds[kind], len(runs)) for kind in names},
        "signatures": {name: signatures[name] for name in SIGNATURES},
        "rules": [
            {"rule": rule, "runs": count}
            for rule, count in sorted(rules.items(), key=lambda item: (-item[1], item[0]))[:LISTED]
        ],
        "runs": [
            {"run": run.id, "task": task, "signature": run.signature} for task, run in failed if run
        ],
    }


def _notes(
    members: Sequence[Attempt], attempts: Sequence[Attempt], tasks: Sequence[Document], priced: int
) -> list[str]:
    """What a reader should know before trusting the figures."""
    notes = []
    left_out = len(members) - len(attempts)
    if left_out and members[0].run:
        notes.append(f"Left out: {counted(left_out, 'unchecked run')}; no policy applied.")
    elif left_out:
        notes.append(
            f"Left out: {counted(left_out, 'attempt')} without a result (not run, or void)."
        )
    if errored := sum(attempt.errored for attempt in attempts):
        notes.append(f"Counted as failed: {counted(errored, 'attempt')} with an error or no score.")
    if len(sizes := {task["attempts"] for task in tasks}) > 1:
        notes.append(
            f"Tasks have {min(sizes):,} to {max(sizes):,} attempts. Those with fewer than k are "
            f"left out of that k, so each row past k = {min(sizes):,} has a pass@1 of its own."
        )
    if len({task["task"].casefold() for task in tasks}) < len(tasks):
        notes.append("Some tasks' names differ only in letter case. They count as separate tasks.")
    if 0 < priced < len(attempts):
        unpriced = counted(len(attempts) - priced, "attempt")
        notes.append(f"No cost is known for {unpriced}, so the cost figures are lower bounds.")
    unfinished = Counter(
        one.passed
        for one in attempts
        if one.run and one.run.verdict == "pass" and one.run.ending in UNFINISHED
    )
    if failed := unfinished[False]:
        notes.append(f"Counted as failed: {counted(failed, 'unfinished run')} that broke no rule.")
    if passed := unfinished[True]:
        notes.append(f"Counted as passed: {counted(passed, 'unfinished run')} with a right state.")
    for name in ("model", "workflow"):
        mixed = len(set(map(attrgetter(name), attempts))) > 1
        if mixed and len(set(map(attrgetter(name, "task"), attempts))) > len(tasks):
            notes.append(
                f"Some tasks pool attempts of several {name}s; group by both to part them."
            )
    return notes


def _ratio(part: float | None, whole: float) -> float | None:
    return tidy(part / whole) if part is not None and whole else None
