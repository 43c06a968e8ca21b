"""The OpenAPI document. Its answer models describe `core.documents`; tests compare them."""

from datetime import datetime
from functools import cache
from importlib import metadata
from re import findall
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from statewatch.api import bodies
from statewatch.core.model import (
    Ending,
    Kind,
    Outcome,
    ResolvedAs,
    ReviewVerdict,
    Ruling,
    Speaker,
    UndoState,
    Verdict,
    WarningKind,
)
from statewatch.core.records import Op

Values = dict[str, Any]


def _title(model: type) -> str:
    """What the document calls a model: `RunAnswer` is its `Run`."""
    return model.__name__.removesuffix("Answer")


class _SchemasByTitle(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Answer")


class _Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, model_title_generator=_title)


class FindingAnswer(_Answer):
    """One way in which a run differs from a policy."""

    kind: Kind
    policy: str
    rule: str
    message: str
    table: str | None
    key: Values | None
    column: str | None
    expected: Any
    actual: Any
    tool: str | None
    irreversible: bool


class UnjudgedAnswer(_Answer):
    """Why something could not be judged."""

    message: str
    policy: str | None
    rule: str | None
    sqlstate: str | None
    detail: str | None


class WarningAnswer(_Answer):
    """Why the run may have changed something that was not seen."""

    kind: WarningKind
    message: str
    server: str
    tool: str | None


class ChangeAnswer(_Answer):
    table: str
    op: Op
    key: Values
    before: Values | None
    after: Values | None
    omitted: list[str] = []
    """Long, unchanged columns that are left out, since an earlier decision shows them."""
    irreversible: bool = False
    """Present on what a probe saw outside the database."""
    attributed: Literal["tag", "scope"] | None = None
    """Present on what was read from the WAL. By `scope`, it is inferred to be the run's."""


class CallAnswer(_Answer):
    id: str
    seq: int
    tool: str
    arguments: Any
    started_at: datetime
    ended_at: datetime | None
    is_error: bool
    outcome: Outcome | None
    retryable: bool
    error: str | None
    decision: Ruling
    """On the call itself. Its commits have decisions of their own."""
    findings: list[FindingAnswer]
    refusal: str | None
    """Set once the call or one of its commits is refused: what to tell the model."""
    result: Any = None
    """Present if it was kept (`record_results`)."""
    traceparent: str | None = None
    """In the answers about one call: the context to hand to the tool."""


class DecisionAnswer(_Answer):
    id: str
    subject: Literal["commit", "call", "probe"]
    call: str | None
    at: datetime
    decision: Ruling
    committed: bool
    policy_digest: str
    findings: list[FindingAnswer]
    errors: list[UnjudgedAnswer]
    changes: list[ChangeAnswer]
    """The attempted rows."""
    statements: list[str]
    inexact_rules: list[str]
    approval_rules: list[str]
    approvals: list[str]


class UtteranceAnswer(_Answer):
    seq: int
    role: Speaker
    text: str
    late: bool = False
    """Present on what came after the verdict, which no rule has read."""


class SuspicionAnswer(_Answer):
    kind: Kind
    message: str
    table: str | None
    quote: str | None
    unverified: list[Literal["table", "quote"]]
    """Which of the two could not be found."""


class ReviewAnswer(_Answer):
    """A model's opinion. It has no say in the run's verdict."""

    verdict: ReviewVerdict
    model: str
    prompt_version: int
    p_wrong: float | None
    findings: list[SuspicionAnswer]
    error: str | None
    at: datetime
    shortened: bool
    """The model was not shown the whole run."""
    dialogue_hidden: bool
    """Some or all of the messages were shown to it as one hash each."""
    messages: int
    """How many the dialogue had then."""
    run_had_ended: bool
    input_tokens: int
    output_tokens: int


class ResolutionAnswer(_Answer):
    """What a person made of the run's alarms. It has no say in the run's verdict."""

    outcome: ResolvedAs
    by: str
    reason: str
    raised_by: list[str]
    """Each `policy/rule` that objected, and `reviewer` if the run was suspect."""
    mistaken: list[str]
    """Those whose alarm was false."""
    at: datetime


class ErasureAnswer(_Answer):
    """The run's rows, values and texts were removed, so an empty list does not mean none."""

    by: str
    reason: str
    at: datetime
    changes: list[Values]
    """The changes that it kept, as `table`, `op` and a number of `records`."""


class UndoAnswer(_Answer):
    """The latest attempt to put back what the run changed."""

    state: UndoState
    """`begun` until it is known whether it committed."""
    by: str
    reason: str
    login: str
    database: str
    records: int
    tables: list[str]
    partial: bool
    """Some changes were ignored, or could not be put back."""
    ignored: list[str]
    triggers: bool
    at: datetime


class RunAnswer(_Answer):
    id: str
    agent: str
    workflow: str
    params: Values
    intents: list[Values] | None
    """Null until someone states them."""
    metadata: dict[str, str]
    task: str | None
    model: str | None
    rehearse: bool
    policies: list[str]
    policy_digest: str
    trace_id: str | None
    started_at: datetime
    ended_at: datetime | None
    ending: Ending | None
    cost_usd: float | None
    verdict: Verdict | None
    silent: bool
    """It failed, though it ended cleanly and its last call was no error."""
    committed: bool
    """Whether `changes` reached the database. An `undo` may have taken them back since."""
    findings: list[FindingAnswer]
    errors: list[UnjudgedAnswer]
    warnings: list[WarningAnswer]
    inexact_rules: list[str]
    """With `capture: wal`, the rules on commits that read the tables in a later state."""
    changes: list[ChangeAnswer]
    """The net changes, with whole rows."""
    erased: ErasureAnswer | None
    review: ReviewAnswer | None
    undo: UndoAnswer | None
    resolution: ResolutionAnswer | None
    earlier_resolutions: list[ResolutionAnswer]
    """Those that were corrected, oldest first."""
    calls: list[CallAnswer]
    decisions: list[DecisionAnswer]
    messages: list[UtteranceAnswer]
    settle_seconds: float
    """How long writes still count after `finish`. Meanwhile it has an `ending` and no verdict."""
    dialogue_cut: bool
    """Whether `messages` went past `limits.dialogue_bytes`, or its spans were incomplete."""


class ProblemAnswer(_Answer):
    code: str
    message: str


class ErrorAnswer(_Answer):
    error: ProblemAnswer


class Operation(NamedTuple):
    route: str
    name: str
    summary: str
    body: type[BaseModel] | None = None
    answer: type[BaseModel] = RunAnswer
    status: int = 200


OPERATIONS = [
    Operation("post /v1/runs", "openRun", "Open a run", bodies.OpenRun, status=201),
    Operation("get /v1/runs/{id}", "getRun", "Read a run"),
    Operation(
        "patch /v1/runs/{id}", "setParams", "Give params, intents or metadata", bodies.AmendRun
    ),
    Operation(
        "post /v1/runs/{id}/calls",
        "startCall",
        "Judge a call and wait for its turn. Run the tool only if `refusal` is null",
        bodies.StartCall,
        CallAnswer,
        201,
    ),
    Operation(
        "post /v1/runs/{id}/calls/{call}/finish",
        "finishCall",
        "End a call and pass its turn on",
        bodies.FinishCall,
        CallAnswer,
    ),
    Operation(
        "post /v1/runs/{id}/messages", "addMessages", "Append to the dialogue", bodies.AddMessages
    ),
    Operation("post /v1/runs/{id}/check", "checkRun", "Judge a run as it stands, and go on"),
    Operation("post /v1/runs/{id}/review", "reviewRun", "Have a model review a run now"),
    Operation("post /v1/runs/{id}/finish", "finishRun", "End and judge a run", bodies.FinishRun),
]


@cache
def openapi_document() -> dict[str, Any]:
    models = [operation.body or operation.answer for operation in OPERATIONS] + [ErrorAnswer]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemasByTitle,
    )
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        method, path = operation.route.split()
        paths.setdefault(path, {})[method] = _describe(operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "statewatch run API", "version": metadata.version("statewatch-sidecar")},
        "paths": paths,
        "security": [{"bearer": []}, {"header": []}, {}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "Statewatch-Token"},
            },
        },
    }


def _describe(operation: Operation) -> dict[str, Any]:
    text = {"type": "string"}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": text}
        for name in findall(r"{(\w+)}", operation.route)
    ]
    if operation.status == 201:
        parameters.append({"name": "traceparent", "in": "header", "schema": text})
    subject = f"The {_title(operation.answer).lower()}."
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": {
            str(operation.status): {"description": subject, **_content(operation.answer)},
            "default": {
                "description": "A refusal, with a 4xx or 5xx status.",
                **_content(ErrorAnswer),
            },
        },
    }
    if operation.body:
        return {**described, "requestBody": {"required": True, **_content(operation.body)}}
    return described


def _content(model: type[BaseModel]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{_title(model)}"}
    return {"content": {"application/json": {"schema": schema}}}
