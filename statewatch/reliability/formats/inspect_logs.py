"""The logs of Inspect, as `.json` or `.eval`. A sample is a task, and each epoch an attempt."""

import math
from collections.abc import Sequence
from typing import Any

from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt
from statewatch.reliability.formats.shared import (
    Dollars,
    OptionalName,
    PlannedAttempts,
    ResultPart,
    TaskName,
    is_full_marks,
    is_unknown,
    not_run,
    parse_part,
)

# Correct, incorrect, partial and no answer, and the words that Inspect takes for 1 and 0.
_MARKS = {"c": 1.0, "i": 0.0, "p": 0.5, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


class _Score(ResultPart):
    value: Any = None


class _ModelUsage(ResultPart):
    total_cost: Dollars = None


class _Sample(ResultPart):
    id: TaskName
    epoch: int
    scores: dict[str, _Score] | None = None
    error: Any = None
    invalidation: Any = None
    model_usage: dict[str, _ModelUsage] | None = None

    def score_values(self) -> dict[str, Any]:
        """By scorer, or by `scorer.key` where a scorer gives several."""
        values: dict[str, Any] = {}
        for scorer, score in (self.scores or {}).items():
            if isinstance(score.value, dict):
                values |= {f"{scorer}.{key}": value for key, value in score.value.items()}
            elif not is_unknown(score.value):
                values[scorer] = score.value
        return values

    def cost(self) -> float | None:
        usages = (self.model_usage or {}).values()
        costs = [usage.total_cost for usage in usages if usage.total_cost is not None]
        return math.fsum(costs) if costs else None


class _Dataset(ResultPart):
    sample_ids: list[TaskName] | None = None


class _EvalConfig(ResultPart):
    epochs: PlannedAttempts | None = None


class _EvalSpec(ResultPart):
    task: OptionalName = None
    model: OptionalName = None
    dataset: _Dataset | None = None
    config: _EvalConfig | None = None


class _EvalLog(ResultPart):
    eval: _EvalSpec
    samples: list[_Sample] | None = None


def is_log(record: dict[str, Any]) -> bool:
    return isinstance(record.get("eval"), dict)


def read(name: str, document: dict[str, Any], scorers: Sequence[str]) -> list[Attempt]:
    log = parse_part(_EvalLog, document, f"{name}: not a log of Inspect")
    if not log.samples:
        raise BadInput(f"{name} holds no samples; was it written with --no-log-samples?")
    # A sample that was run again replaces its earlier record.
    latest = {(sample.id, sample.epoch): sample for sample in log.samples}
    samples = sorted(latest.values(), key=lambda sample: sample.epoch)
    deciding = _deciding_scores(name, samples, scorers)
    spec, attempts = log.eval, []
    for sample in samples:
        if sample.invalidation:
            attempts.append(Attempt(sample.id, None, spec.model, spec.task))
            continue
        values = sample.score_values()
        errored = bool(sample.error) or any(is_unknown(values.get(key)) for key in deciding)
        place = f"{name}: sample {sample.id}, epoch {sample.epoch}"
        marks = [] if errored else [_mark(place, key, values[key]) for key in deciding]
        passed = bool(marks) and all(map(is_full_marks, marks))
        attempts.append(
            Attempt(sample.id, passed, spec.model, spec.task, sample.cost(), errored=errored)
        )
    tasks = spec.dataset.sample_ids if spec.dataset else None
    epochs = spec.config.epochs if spec.config else None
    return attempts + not_run(attempts, tasks or [], epochs or 1, spec.model, spec.task)


def _deciding_scores(name: str, samples: Sequence[_Sample], scorers: Sequence[str]) -> list[str]:
    """The scores that must all pass: the log's only one, or those that were asked for."""
    known = sorted({key for sample in samples for key in sample.score_values()})
    if not known and not all(sample.error for sample in samples):
        raise BadInput(f"{name} holds no scores; run `inspect score` on it first.")
    if not known or (len(known) == 1 and not scorers):
        return known
    choices = ", ".join(known)
    if not scorers:
        raise BadInput(f"{name} has several scores. Say which must pass with --scorer: {choices}.")
    deciding = []
    for scorer in scorers:
        matching = [key for key in known if key == scorer or key.startswith(f"{scorer}.")]
        if not matching:
            raise BadInput(f"{name} has no score {scorer!r}; it has {choices}.")
        deciding += matching
    return deciding


def _mark(place: str, scorer: str, value: Any) -> float:
    """From 0 to 1. On another scale, such as 1 to 5, nothing says what passes."""
    text = str(value).strip().lower()
    try:
        mark = _MARKS[text] if text in _MARKS else float(text)
    except ValueError:
        mark = math.nan
    if not (0 <= mark <= 1 or is_full_marks(mark)):
        raise BadInput(
            f"{place}: the score {scorer!r} is {str(value)[:40]!r}; a report needs C, I, P or N, "
            "true or false, or a number from 0 to 1."
        )
    return mark
