"""The report as one HTML page. The console shows the same template inside its own frame."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined

from statewatch.core.documents import Document
from statewatch.core.model import now
from statewatch.reliability import figures
from statewatch.reliability.summary import counted

# The plot's area inside the chart's 520 x 270 box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 505, 10, 232
# Characters that show nothing, reorder the text around them, or cannot be encoded.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff"
    r"\ud800-\udfff\U000e0000-\U000e007f]"
)


@dataclass(frozen=True)
class Curves:
    """Coordinates for one group's chart. It ends with the last k that every task reaches."""

    group: Document

    @cached_property
    def ks(self) -> list[str]:
        return figures.common_ks(self.group)

    def x(self, k: str) -> float:
        most = int(self.ks[-1])
        return round(_LEFT + (_RIGHT - _LEFT) * ((int(k) - 1) / (most - 1) if most > 1 else 0.5), 1)

    def y(self, share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    def line(self, figure: str) -> str:
        return " ".join(f"{self.x(k)},{self.y(self.group[figure][k])}" for k in self.ks)

    def band(self) -> str:
        known = [(k, ends) for k in self.ks if (ends := self.group["pass_hat_k_interval"][k])]
        outline = [(k, high) for k, (_, high) in known] + [(k, low) for k, (low, _) in known[::-1]]
        return " ".join(f"{self.x(k)},{self.y(value)}" for k, value in outline)

    def ticks(self) -> list[str]:
        ticks: list[str] = []
        for k in reversed(self.ks):
            if not ticks or k == "1" or min(self.x(ticks[-1]) - self.x(k), self.x(k) - _LEFT) > 36:
                ticks.append(k)
        return ticks


def environment(loaders: Sequence[BaseLoader] = ()) -> Environment:
    templates = Environment(
        loader=ChoiceLoader([*loaders, PackageLoader("statewatch.reliability")]),
        autoescape=True,
        finalize=_spell_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(figures=figures, Curves=Curves)
    templates.filters.update(counted=counted, percent=figures.percent, commas="{:,}".format)
    return templates


def _spell_out(value: Any) -> Any:
    if type(value) is str and not value.isprintable():
        return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], value)
    return value


def report_page(report: Document) -> str:
    return environment().get_template("report_page.html").render(report=report, made=now())
