"""`--min-pass-hat K=VALUE`: the bar that a release has to clear."""

import re
from collections.abc import Iterable, Mapping

from statewatch.core.documents import Document
from statewatch.core.errors import BadInput
from statewatch.reliability.figures import group_title

_ROUNDING = 1e-12  # the report's figures have twelve decimals


def parse_bars(texts: Iterable[str]) -> dict[int, float]:
    bars: dict[int, float] = {}
    for text in texts:
        match = re.fullmatch(r"\s*(\d{1,9})\s*=\s*(\d+[.,]?\d*|\.\d+)\s*(%?)\s*", text)
        if match:
            k, value = int(match[1]), float(match[2].replace(",", ".") + ("e-2" * len(match[3])))
        if not match or k < 1 or value > 1:
            raise BadInput(
                f"Cannot read --min-pass-hat {text!r}. Write K=VALUE with K of 1 or more and a "
                "value from 0 to 1, such as 4=0.9."
            )
        bars[k] = max(value, bars.get(k, 0))
    return bars


def missed_bars(report: Document, bars: Mapping[int, float]) -> list[str]:
    """Every group must clear every bar, and too few attempts clear none."""
    missed = []
    for k, bar in bars.items():
        if not report["groups"]:
            missed.append(f"No attempt finished, so pass^{k} is not known.")
        for group in report["groups"]:
            if reason := _why_missed(group, k, bar):
                missed.append(f"{group_title(report, group)}: {reason}.")
    return missed


def _why_missed(group: Document, k: int, bar: float) -> str | None:
    """A task that pass^k leaves out counts as 0, so that leaving one out never helps."""
    if str(k) not in group["pass_hat_k"]:
        return f"no task has {k} judged attempts, so pass^{k} is not known"
    tasks = group["tasks"] + group["tasks_without_result"]
    short = group["tasks_left_out"][str(k)] + group["tasks_without_result"]
    value = group["pass_hat_k"][str(k)] * (tasks - short) / tasks
    if value >= bar - _ROUNDING:
        return None
    reason = f"pass^{k} is {value:.6g}, below {bar:g}"
    if short:
        reason += f", counting as 0 the {short:,} of {tasks:,} tasks with too few judged attempts"
    return reason
