"""What the benchmarks' formats have in common."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PlannedAttempts = Annotated[int, Field(ge=0, le=100_000)]


class ResultPart(BaseModel):
    """The keys that a report needs of one object in a result file. The others are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True, protected_namespaces=(), defer_build=True)


_Part = TypeVar("_Part", bound=ResultPart)


def parse_part(shape: type[_Part], value: Any, complaint: str) -> _Part:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise BadInput(f"{complaint}: `{place}`: {first['msg']}.") from None


def is_full_marks(score: float) -> bool:
    """With the tolerance that tau-bench and tau2-bench allow. Partial credit is no pass."""
    return abs(score - 1) <= 1e-6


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
