"""The shape of a policy file. Each docstring is shown by editors, through the JSON Schema."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from statewatch.core.model import LONGEST_SETTLE_SECONDS
from statewatch.core.records import Op

Mode = Literal["observe", "enforce"]
Commit = Literal["per_transaction", "per_run"]
_Item = TypeVar("_Item")


def _listed(value: Any) -> Any:
    if isinstance(value, str) and "," in value:  # as one name it would silently match nothing
        raise ValueError("put several names in brackets, such as [a, b]")
    return [value] if isinstance(value, str) else value


def _ops(value: Any) -> Any:
    listed = _listed(value)
    if not isinstance(listed, list):
        return listed
    return [op.lower() if isinstance(op, str) else op for op in listed]


def _version(value: Any) -> Any:
    if str(value) not in ("1", "1.0"):
        raise ValueError("this statewatch reads version 1")
    return 1


def _count(value: Any) -> Any:
    return value if isinstance(value, dict) else {"min": value, "max": value}


def _at_most(value: Any) -> Any:
    return value if isinstance(value, dict) else {"max": value}


def _seconds(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number of seconds")
    return value


def _entries(value: Any) -> Any:
    return [] if value is None else value


def _pairs(value: Any) -> Any:
    return {} if value is None else value


Text = Annotated[str, Field(min_length=1)]
NameText = Annotated[str, Field(min_length=1, max_length=200)]
Sql = Annotated[Text, WithJsonSchema({"type": ["string", "boolean", "number"]})]
Names = Annotated[list[Text], BeforeValidator(_listed, json_schema_input_type=Text | list[Text])]
Ops = Annotated[list[Op], BeforeValidator(_ops, json_schema_input_type=Op | list[Op])]
SettleSeconds = Annotated[
    float, Field(ge=0, le=LONGEST_SETTLE_SECONDS, allow_inf_nan=False), BeforeValidator(_seconds)
]
Entries = Annotated[list[_Item], BeforeValidator(_entries)]
Pairs = Annotated[dict[str, _Item], BeforeValidator(_pairs)]


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Count(_Spec):
    min: int = Field(default=0, ge=0)
    """Fewer is `missing`."""
    max: int | None = Field(default=None, ge=0)
    """More is `extra`. Default: no limit."""


# A key that is given must have a value: a blank `where:` must not select everything. Hence the
# defaults below, which stand for "left out" and are not valid input themselves.
class Selection(_Spec):
    table: Names = Field([], min_length=1)
    """Select changes of this table and those that inherit from it. It may be a glob or a list."""
    op: Ops = Field([], min_length=1)
    """Select only `insert`, `update` or `delete`, or a list of them. Default: all."""
    key: Pairs[Any] = {}
    """Select only records with these literal values."""
    tool: Names = Field([], min_length=1)
    """Select calls of this tool, instead of changes. A glob or a list selects several."""
    where: Sql = ""
    """Select only where this SQL is true."""


class ScopeEntry(_Spec):
    table: Names = Field(min_length=1)
    """Changes of this table. A glob or a list names several."""
    op: Ops = Field([], min_length=1)
    """Only these operations. Default: all."""
    key: Pairs[Any] = {}
    """Only records with these literal values."""
    where: Sql = ""
    """Only where this SQL is true. Unless it mentions `old`, a deleted row is `new`."""


class ForEach(Selection):
    query: Sql = ""
    """A SELECT to use instead of a selector; each row is `each`."""


class RuleSpec(Selection):
    name: NameText = ""
    """What findings and metrics call the rule. Default: made from its section and selector."""
    message: Text = ""
    """What to tell the agent or the approver, ahead of the details."""
    when: Sql = ""
    """The rule applies only if this SQL is true."""
    for_each: ForEach | None = None
    """Repeat the rule for each change or call that a selector picks, or row of `{query: SQL}`."""


class Demands(RuleSpec):
    values: Pairs[Any] = {}
    """Literals that columns must equal, compared as the column's type."""
    computed: Pairs[Sql | None] = {}
    """SQL that columns must equal. NULL equals NULL here."""
    check: Sql = ""
    """SQL that must be true. NULL fails, and `false` forbids what the rule selects."""


class Expect(Demands):
    columns: Names = []
    """Columns that an update may change, besides those in `values` and `computed`."""
    count: Annotated[Count, BeforeValidator(_count, json_schema_input_type=int | Count)] = Count(
        min=1, max=1
    )
    """How many changes or calls the rule must select: a number, or `min` and `max`. Default: 1."""


class Allow(Demands):
    columns: Names = []
    """Columns that an update may change, besides those in `values` and `computed`."""
    count: Annotated[Count, BeforeValidator(_at_most, json_schema_input_type=int | Count)] = Count()
    """How many changes or calls the rule may select at most. Default: any number."""


class Require(Demands):
    at: Literal["commit", "end"] = "commit"
    """Judge each commit or call as it comes, or the net changes when the run ends."""
    lock: Sql = ""
    """Commits for which this SQL has equal values are judged and committed one at a time."""


class PolicySpec(_Spec):
    """A statewatch policy."""

    model_config = ConfigDict(title="statewatch policy")

    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    """The version of the policy language."""
    name: NameText
    """Required, and unique. `request` and `run.intents` are taken."""
    description: str = ""
    """For readers; it has no effect."""
    workflows: Names = Field([], min_length=1)
    """The workflows that it applies to. Default: every run."""
    mode: Mode = "observe"
    """`observe` records and flags; `enforce` also refuses."""
    commit: Commit = "per_transaction"
    """`per_run` holds the whole run in one transaction, if the policy enforces."""
    settle_seconds: SettleSeconds = 0
    """How long writes still count after `finish`, so that background jobs can land."""
    params: Pairs[Text] = {}
    """The run's params that SQL uses as `:name`, each with its PostgreSQL type."""
    ignore: Names = []
    """Globs of `table.column` that `expect`, `allow` and approvals do not look at."""
    unordered: Names = []
    """Globs of `table.column` in whose lists the order does not matter."""
    define: Pairs[Sql] = {}
    """Named SQL for the rules. A name may take arguments: `legs(flights)`."""
    scope: Entries[ScopeEntry] = []
    """With `capture: wal`, the changes without a tag that count as an open run's own."""
    expect: Entries[Expect] = []
    """What must be so when the run ends. Whatever no rule here or in `allow` selects is extra."""
    allow: Entries[Allow] = []
    """What may happen. Whatever no rule here or in `expect` selects is extra."""
    require: Entries[Require] = []
    """What must hold at every commit or call."""
    approve: Entries[RuleSpec] = []
    """What needs a person's yes."""
    tools: Names = []
    """Globs of the tools that the agent may see and call. Default: all."""


class Effect(_Spec):
    """One entry of the `expect` that comes with a run."""

    table: Text
    op: Ops | None = Field(None, min_length=1)
    key: Pairs[Any] = {}
    values: Pairs[Any] = {}


class RequestSpec(_Spec):
    expect: list[Effect]
    ignore: Names = []
    mode: Mode = "observe"
    commit: Commit = "per_transaction"


def json_schema() -> dict[str, Any]:
    schema = PolicySpec.model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        for spec in model["properties"].values():
            spec.pop("title", None)
            if not spec.get("default"):
                spec.pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
