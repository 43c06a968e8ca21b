"""What the benchmarks' formats have in common."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt
from statewatch.reliability.files import plain_label


def is_unknown(value: Any) -> bool:
    """Null, or NaN, as Python writes a missing number."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _without_nan(value: Any) -> Any:
    return None if is_unknown(value) else value


TaskName = Annotated[str, BeforeValidator(plain_label)]
OptionalName = Annotated[str | None, BeforeValidator(plain_label)]
Reward = Annotated[float | None, BeforeValidator(_without_nan)]
Dollars = Annotated[float | None, Field(ge=0, lt=1e15), BeforeValidator(_without_nan)]
PlannedAttempts = Annotated[int, Field(ge=0, le=100_000)]


class ResultPart(BaseModel):
    """The keys that a report needs of one object in a result file. The others are ignored."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)


_Part = TypeVar("_Part", bound=ResultPart)


def parse_part(shape: type[_Part], value: Any, complaint: str) -> _Part:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise BadInput(f"{complaint}: `{place}`: {first['msg']}.") from None


def is_full_marks(score: float | None) -> bool:
    """With the tolerance that tau-bench and tau2-bench allow. Partial credit is no pass."""
    return score is not None and abs(score - 1) <= 1e-6


def not_run(
    attempts: Sequence[Attempt],
    tasks: Iterable[str],
    planned: int,
    model: str | None,
    suite: str | None,
) -> list[Attempt]:
    """What a run that was cut short still owed, so that no task drops out of a release gate."""
    made = Counter(attempt.task for attempt in attempts)
    return [
        Attempt(task, None, model, suite) for task in tasks for _ in range(planned - made[task])
    ]
