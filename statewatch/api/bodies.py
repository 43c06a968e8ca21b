"""What each request of the run API may hold, and reading it."""

import re
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from starlette.requests import Request

from statewatch.core import jsontext
from statewatch.core.errors import BadInput, LimitExceeded
from statewatch.policy.schema import SettleSeconds
from statewatch.runs.intents import LONGEST_VALUE, MOST_KEYS
from statewatch.runs.opening import RUN_ID

DEEPEST = 100


class BodyTooLarge(LimitExceeded):
    status = 413


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text) or not text.strip():
        raise ValueError("write a name on one line, without control characters")
    return text


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


RunId = Annotated[str, WithJsonSchema({"type": "string", "pattern": f"^{RUN_ID.pattern}$"})]
NameField = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_one_line)]
TaskField = Annotated[
    str,
    Field(min_length=1, max_length=2000, pattern=r"^[^\x00]*$"),
    BeforeValidator(_number_as_text),
]
# The policy language checks an effect, so that a request and a file get the same messages.
_EFFECT = {
    "type": "object",
    "required": ["table"],
    "properties": {
        "table": {"type": "string"},
        "op": {"enum": ["insert", "update", "delete"]},
        "key": {"type": "object"},
        "values": {"type": "object"},
    },
}
EffectField = Annotated[dict[str, Any], WithJsonSchema(_EFFECT)]
# The engine checks these two, for every way in.
_WORKFLOW_INTENT = {"workflow": {"type": "string"}, "params": {"type": "object"}}
_EXPECT_INTENT = {
    "expect": {"type": "array", "items": _EFFECT},
    "ignore": {"type": "array", "items": {"type": "string"}},
}
IntentField = Annotated[
    Any,
    WithJsonSchema(
        {
            "oneOf": [
                {"type": "object", "required": ["workflow"], "properties": _WORKFLOW_INTENT},
                {"type": "object", "required": ["expect"], "properties": _EXPECT_INTENT},
            ]
        }
    ),
]
MetadataField = Annotated[
    dict[str, Any],
    WithJsonSchema(
        {
            "type": "object",
            "maxProperties": MOST_KEYS,
            "additionalProperties": {"type": ["string", "null"], "maxLength": LONGEST_VALUE},
        }
    ),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: dict[str, Any]) -> dict[str, Any]:
        known = cls.model_fields
        return {key: value for key, value in given.items() if value is not None or key not in known}


class OpenRun(Body):
    workflow: NameField
    """Selects the policies."""
    id: RunId | None = None
    """Made up when left out."""
    params: dict[str, Any] = {}
    """Values for the policies' `:params`."""
    intents: list[IntentField] | None = None
    """What the customer wants, as far as is known. `[]` says that nothing should change."""
    metadata: MetadataField | None = None
    """Texts to find the run by, such as a conversation id."""
    task: TaskField | None = None
    """Runs that share a task are attempts at it."""
    model: NameField | None = None
    """The `model` label."""
    rehearse: StrictBool = False
    """Hold the run in one transaction, judge it and roll it back."""
    settle_seconds: SettleSeconds = 0
    """How long writes still count after `finish`, unless a policy asks for longer."""
    outside_tools: list[NameField] | None = None
    """Globs. When given, other tools that act outside the database are refused."""
    expect: list[EffectField] | None = None
    """The run's net changes, as literals: one more policy, named `request`."""
    ignore: list[str] = []
    """Globs of `table.column` that `expect` leaves out."""
    mode: Literal["observe", "enforce"] = "observe"
    """The mode of `expect`."""
    commit: Literal["per_transaction", "per_run"] = "per_transaction"
    """With `enforce`, `per_run` commits the run as a whole or not at all."""

    @model_validator(mode="after")
    def _options_need_expect(self) -> Self:
        if self.expect is None and (
            self.ignore or self.mode != "observe" or self.commit != "per_transaction"
        ):
            raise ValueError(
                "`ignore`, `mode` and `commit` belong to `expect`, which is absent; give it too, "
                "or set them in a policy"
            )
        return self

    def policy(self) -> dict[str, Any] | None:
        if self.expect is None:
            return None
        given = self.model_fields_set & {"expect", "ignore", "mode", "commit"}
        return {key: getattr(self, key) for key in sorted(given)}


class AmendRun(Body):
    params: dict[str, Any] = {}
    """Params that are still unset."""
    intents: list[IntentField] | None = None
    """They replace the run's."""
    metadata: MetadataField | None = None
    """Added to the run's. A null removes its key."""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("`params` is required, unless `intents` or `metadata` is given")
        return self


class AddMessages(Body):
    messages: list[dict[str, Any]]
    """Messages of Chat Completions, Responses or Anthropic, to append to the dialogue."""


class StartCall(Body):
    tool: NameField
    arguments: dict[str, Any] = {}
    uses_database: StrictBool = True
    """False for a tool that acts outside the database: its call takes no turn."""


class FinishCall(Body):
    is_error: StrictBool
    error: str | None = None
    """What the tool said."""
    result: Any = None
    """What the tool answered, as any JSON. It is kept under `record_results`."""
    result_too_large: StrictBool = False
    """In place of a result that cannot be sent, so that no rule takes it for null."""
    outcome: (
        Literal["ok", "transient", "precondition", "not_found", "invalid_arguments", "other"] | None
    ) = None
    """Left out, it follows from the SQLSTATEs that the call met."""

    @model_validator(mode="after")
    def _outcome_agrees(self) -> Self:
        if self.outcome and self.is_error == (self.outcome == "ok"):
            raise ValueError(f"the outcome `{self.outcome}` contradicts `is_error`")
        return self


class FinishRun(Body):
    ending: Literal["completed", "handoff", "truncated", "error"]
    reply: str | None = None
    """The agent's last words, for the policies' `:reply`."""
    intents: list[IntentField] | None = None
    """They replace the run's before it is judged."""
    messages: list[dict[str, Any]] = []
    """Appended to the dialogue before the run is judged."""
    wait: StrictBool = True
    """False answers at once if the run has `settle_seconds`; `GET` has the verdict later."""
    cost_usd: Annotated[Decimal, Field(ge=0, le=10**12, decimal_places=100)] | None = None


BodyType = TypeVar("BodyType", bound=Body)


async def read_body(request: Request, model: type[BodyType], limit: int) -> BodyType:
    text = await read_bytes(request, limit, "limits.api_body_bytes")
    try:
        given = jsontext.loads(text) if text.strip() else {}
    except ValueError as error:
        raise BadInput(f"The body is not JSON: {error}.") from None
    except ArithmeticError:
        raise BadInput("The body holds a number that is out of range.") from None
    if not isinstance(given, dict):
        raise BadInput("The body must be a JSON object.")
    if _nested_too_deeply(given):
        raise BadInput(f"The body is nested more than {DEEPEST} levels deep.")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = [_describe(problem, model) for problem in error.errors()[:5]]
        raise BadInput(" ".join(problems)) from None


async def read_bytes(request: Request, limit: int, setting: str) -> bytes:
    text = bytearray()
    if int(request.headers.get("content-length", 0)) <= limit:
        async for piece in request.stream():
            text += piece
            if len(text) > limit:
                break
        else:
            return bytes(text)
    raise BodyTooLarge(f"The body is larger than {limit} bytes ({setting}).")


def _nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        level = [
            item
            for holder in level
            for item in (holder.values() if isinstance(holder, dict) else holder)
            if isinstance(item, dict | list)
        ]
        if not level:
            return False
    return True


def _describe(problem: Any, model: type[Body]) -> str:
    where = ".".join(map(str, problem["loc"]))[:100]
    if problem["type"] == "missing":
        return f"`{where}` is required."
    if problem["type"] == "extra_forbidden":
        if nearest := get_close_matches(where, model.model_fields, 1):
            return f"Unknown key `{where}`; did you mean `{nearest[0]}`?"
        return f"Unknown key `{where}`; the keys are {', '.join(model.model_fields)}."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"`{where}`: {reason}." if where else f"{reason[0].upper()}{reason[1:]}."
