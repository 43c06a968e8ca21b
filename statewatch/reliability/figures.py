"""The report's figures as words and table rows, the same in the terminal and on the page."""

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


def headline_k(group: Document) -> str:
    """The largest k that at least half of the tasks reach."""
    return str([k for k, out in group["tasks_left_out"].items() if 2 * out <= group["tasks"]][-1])


def k_rows(group: Document) -> TableRows:
    ks = list(group["pass_hat_k"])
    if len(ks) > 10:
        ks = [k for k in ks if int(k) < 5 or k.rstrip("0") in ("1", "2", "5") or k == ks[-1]]
    head = ["k", "pass@k", "pass^k unbiased", "95% interval", "pass^k plug-in", "all-k tasks"]
    return [[*head, "share of pass@1", "tasks left out"]] + [
        [
            k,
            f"{group['pass_at_k'][k]:.4f}",
            f"{group['pass_hat_k'][k]:.4f}",
            span(group["pass_hat_k_interval"][k]),
            f"{group['pass_hat_k_plugin'][k]:.4f}",
            f"{group['all_k'][k]:,}",
            percent(group["all_k_share_of_pass_at_1"][k]),
            f"{group['tasks_left_out'][k]:,}",
        ]
        for k in ks
    ]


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
