"""The report's figures as words and table rows, the same in the terminal and on the page."""

from collections.abc import Callable
from typing import Any

from statewatch.core.documents import Document
from statewatch.reliability.attempts import SIGNATURES

TableRows = list[list[str]]  # the first is the head


def group_title(report: Document, group: Document) -> str:
    named = [name for name in report["by"] if group[name] or len(report["groups"]) > 1]
    return ", ".join(f"{name} {group[name] or '(none)'}" for name in named) or "All runs"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    if 0 < share < 0.001 or 0.999 < share < 1:  # rounding must not turn "nearly all" into "all"
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def dollars(amount: float | None) -> str:
    if amount is None:
        return "-"
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def span(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.3f}-{interval[1]:.3f}" if interval else "-"


def common_ks(group: Document) -> list[str]:
    """The ks that every task reaches. Only their figures can stand beside the group's pass@1."""
    return [k for k, left_out in group["tasks_left_out"].items() if not left_out]


def k_rows(group: Document) -> TableRows:
    """Each row is on one set of tasks, and gives their pass@1 if the sets differ."""
    ks, common = list(group["pass_hat_k"]), common_ks(group)
    if len(ks) > 10:
        ends = (common[-1], ks[-1])
        ks = [k for k in ks if int(k) < 5 or k.rstrip("0") in ("1", "2", "5") or k in ends]
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "their pass@1": ("pass_at_1_of_same_tasks", "{:.4f}".format),
        "pass@k": ("pass_at_k", "{:.4f}".format),
        "pass^k unbiased": ("pass_hat_k", "{:.4f}".format),
        "95% interval": ("pass_hat_k_interval", span),
        "pass^k plug-in": ("pass_hat_k_plugin", "{:.4f}".format),
        "all-k tasks": ("all_k", "{:,}".format),
        "share of pass@1": ("all_k_share_of_pass_at_1", percent),
        "tasks left out": ("tasks_left_out", "{:,}".format),
    }
    if ks[-1] in common:
        del columns["their pass@1"]
    rows = [[k, *(show(group[key][k]) for key, show in columns.values())] for k in ks]
    return [["k", *columns], *rows]


def worst_rows(group: Document) -> TableRows:
    return [["Worst tasks", "passed", "95% interval"]] + [
        [task["task"], f"{task['passed']}/{task['attempts']}", span(task["interval"])]
        for task in group["worst"]
    ]


def signature_rows(failures: Document) -> TableRows:
    return [["Signature", "failures", "share"]] + [
        [SIGNATURES[name], f"{count:,}", percent(count / failures["count"])]
        for name, count in sorted(failures["signatures"].items(), key=lambda item: -item[1])
        if count
    ]


def kind_rows(failures: Document) -> TableRows:
    return [["Kind", "of silent failures", "of all failures"]] + [
        [kind, percent(failures["silent_kind_shares"][kind]), percent(share)]
        for kind, share in failures["kind_shares"].items()
    ]


def rule_rows(failures: Document) -> TableRows:
    return [["Rules most often broken", "runs"]] + [
        [rule["rule"], f"{rule['runs']:,}"] for rule in failures["rules"]
    ]


def failure_tables(failures: Document) -> list[TableRows]:
    return [signature_rows(failures), kind_rows(failures), rule_rows(failures)]
