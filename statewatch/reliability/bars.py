"""`--min-pass-hat K=VALUE`: the bar that a release has to clear."""

import re
from collections.abc import Iterable, Mapping

from statewatch.core.documents import Document
from statewatch.core.errors import BadInput
from statewatch.reliability.figures import group_title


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
            value, title = group["pass_hat_k"].get(str(k)), group_title(report, group)
            if value is None:
                missed.append(
                    f"{title}: no task has {k} judged attempts, so pass^{k} is not known."
                )
            elif value < bar:
                missed.append(f"{title}: pass^{k} is {value:.6g}, below {bar:g}.")
    return missed
