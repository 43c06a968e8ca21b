"""Test cases as data: the shape of a `*_test.yaml` file, and finding its policy and schema."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from statewatch.core import yamlfile
from statewatch.core.errors import BadInput
from statewatch.core.model import Kind, Ruling, Verdict
from statewatch.core.records import Op, Upkeep
from statewatch.core.yamlfile import Mistakes, YamlDocument, as_json, suggestion
from statewatch.policy import PolicySet, load_policies, parse_policies
from statewatch.policy.building import policy_from_request
from statewatch.policy.loading import is_test_file, policy_files, survey
from statewatch.policy.rules import CLOSED_WORLD
from statewatch.policy.schema import Entries, Names, Pairs, Text

_LARGEST_SCHEMA, _LARGEST_POLICY = 64 << 20, 1 << 20


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Due(_Shape):
    """A finding that a case must raise. What it leaves out may be anything."""

    rule: str | None = None
    policy: str | None = None
    kind: Kind | None = None
    table: str | None = None
    key: dict[str, Any] | None = None
    column: str | None = None


def _by_rule(value: Any) -> Any:
    return {"rule": value} if isinstance(value, str) else value


def _transactions(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


CaseIntents = list[dict[str, Any]]


class CaseChange(_Shape):
    table: Text
    op: Op
    key: dict[str, Any] = {}  # the whole row, in a table that has none
    values: dict[str, Any] = {}

    @model_validator(mode="after")
    def _is_whole(self) -> "CaseChange":
        if self.op != "insert" and not self.key:
            raise ValueError(f"give the `key` of the row to {self.op}")
        if self.op == "update" and not self.values:
            raise ValueError("give the `values` to set")
        return self


class CaseCommit(_Shape):
    changes: Entries[CaseChange]
    # It is judged and then rolled back if `refused`, and is not the run's if `outside`.
    fate: Literal["kept", "refused", "outside"] = "kept"


class CaseCall(_Shape):
    tool: Text | None = None  # without one, what happens outside any call
    arguments: Any = {}
    sql: Annotated[list[Text], BeforeValidator(_transactions)] = []
    commits: Entries[CaseCommit] = []  # after its `sql`
    refused: bool = False  # if a rule objects, whatever its policy's mode
    is_error: bool = False
    result: Any = None
    messages: Entries[dict[str, Any]] = []  # said before it
    approved: bool = False
    intents: CaseIntents | None = None  # stated just before the call
    decision: Ruling | None = None

    @model_validator(mode="after")
    def _has_its_tool(self) -> "CaseCall":
        if self.tool is None and self.model_fields_set - {"commits", "messages"}:
            raise ValueError("`tool` is missing")
        return self


class Start(_Shape):
    """What a run begins with. A case adds its own to the file's."""

    workflow: str | None = None
    params: Pairs[Any] = {}
    given: Pairs[Entries[dict[str, Any]]] = {}
    setup: str = ""


class Case(Start):
    name: Text
    # When the run began. Its history stands: policies observe, and rows are written as they were.
    recorded: AwareDatetime | None = None
    expect: list[dict[str, Any]] | None = None  # this and `ignore` come with the run
    ignore: Names = []
    calls: Entries[CaseCall] = []
    intents: CaseIntents | None = None  # stated when the run is finished
    messages: Entries[dict[str, Any]] = []  # there from the start
    reply: str | None = None
    findings: Entries[Annotated[Due, BeforeValidator(_by_rule)]] = []
    approvals: Names = []
    unsure: Names = []  # each `policy/rule` that may or may not object
    verdict: Verdict | None = None

    @property
    def request(self) -> dict[str, Any] | None:
        if self.expect is None:
            return None
        return {"expect": as_json(self.expect), "ignore": [*map(str, self.ignore)]}

    @property
    def intent_lists(self) -> list[CaseIntents]:
        stated = [*(call.intents for call in self.calls), self.intents]
        return [intents for intents in stated if intents is not None]


class RecordedTable(_Shape):
    name: Text
    in_schema: Text = Field("public", alias="schema")
    columns: Pairs[Text] = {}  # each one's type, as `pg_type` names it
    key: Names = []
    generated: Names = []
    upkeep: Pairs[Upkeep] = {}


class CaseFile(Start):
    policy: Names = []
    judged_by: Names | None = None  # the names of policies in this file's folder
    schema_file: str | None = Field(None, alias="schema")
    schemas: Names = ["public"]
    probed: Names = []  # tables of the schema that stand for those of a probe
    cases: list[Case] = Field(min_length=1)
    # These stand in where the folder has no policy, and where there is no table.
    recorded_policies: Entries[Text] = []
    recorded_tables: list[RecordedTable] | None = None


@dataclass(frozen=True)
class Suite:
    document: YamlDocument
    spec: CaseFile
    policies: PolicySet
    schema_path: Path | None
    has_recorded_policies: bool = False  # in the place of files

    def workflow_of(self, case: Case) -> str:
        if not (case.workflow or self.spec.workflow) and case.intent_lists:
            return "chat"
        named = (name for policy in self.policies.policies for name in policy.workflows)
        return case.workflow or self.spec.workflow or next(named, "test")

    def schema_sql(self) -> str:
        if self.schema_path is None:
            return ""
        content = yamlfile.read_bytes(self.schema_path, _LARGEST_SCHEMA)
        text = yamlfile.decode(content, str(self.schema_path))
        # pg_dump wraps its output in two commands that only psql knows.
        return re.sub(r"(?m)^\\(un)?restrict .*$", "", text.removeprefix("\ufeff"))


def find_suites(paths: Sequence[Path]) -> list[Suite]:
    """The suites that were named, lie in a folder that was, or stand beside a policy that was."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist.")
        for file in _below(path) if path.is_dir() else _with_stem(path.parent, _stem(path)):
            if is_test_file(file):
                files.setdefault(file.resolve(), file)
    if not files:
        raise BadInput(
            f"Found no test cases for {', '.join(map(str, paths))}. "
            "Those of NAME.yaml go in NAME_test.yaml, beside it."
        )
    return [suite for file in files.values() for suite in _read_suites(file)]


def untested_files(paths: Sequence[Path], suites: Sequence[Suite]) -> list[Path]:
    tested = {Path(p.document.source).resolve() for s in suites for p in s.policies.policies}
    files = policy_files(paths)
    return [file for file in files if not is_test_file(file) and file.resolve() not in tested]


def _below(folder: Path) -> list[Path]:
    found = sorted(folder.rglob("*"))
    return [f for f in found if not any(part[0] == "." for part in f.relative_to(folder).parts)]


def _stem(path: Path) -> str:
    return path.stem[: -len("_test")] if is_test_file(path) else path.stem


def _with_stem(folder: Path, stem: str) -> list[Path]:
    found = (file for file in folder.iterdir() if file.suffix.lower() in (".yaml", ".yml"))
    return sorted(file for file in found if _stem(file) == stem)


def _read_suites(path: Path) -> Iterator[Suite]:
    documents = yamlfile.read_documents(path)
    if not documents:
        raise Mistakes([f"{path}:1: the file is empty; write `cases` in it or remove it"])
    for document in documents:
        spec = document.validate(CaseFile)
        beside = [file for file in _with_stem(path.parent, _stem(path)) if not is_test_file(file)]
        policy_paths = [path.parent / name for name in spec.policy] or beside
        is_alone = bool(spec.recorded_policies) and not policy_files([*policy_paths, path.parent])
        if spec.judged_by and not (spec.policy or is_alone):
            policy_paths = _files_with(spec.judged_by, beside, path.parent, document)
        if not policy_paths and spec.judged_by is None:
            problem = f"there is no {_stem(path)}.yaml beside it; name its policy with `policy:`"
            raise Mistakes([f"{document.where()}: {problem}"])
        schema_path = path.parent / (spec.schema_file or "schema.sql")
        has_schema = spec.schema_file or schema_path.exists()
        policies = _recorded_policies(spec, document) if is_alone else load_policies(policy_paths)
        suite = Suite(document, spec, policies, schema_path if has_schema else None, is_alone)
        if mistakes := list(_mistakes(suite)):
            raise Mistakes(mistakes)
        yield suite


def _recorded_policies(spec: CaseFile, document: YamlDocument) -> PolicySet:
    try:
        return parse_policies(spec.recorded_policies)
    except Mistakes as error:
        where = document.where("recorded_policies")
        raise Mistakes([f"{where}: {line}" for line in error.lines]) from None


def _files_with(
    names: Sequence[str], beside: list[Path], folder: Path, document: YamlDocument
) -> list[Path]:
    """Those `beside` the cases, and the folder's others that have a policy still wanted."""
    files = list(beside)
    wanted = set(names) - {policy.name for policy in load_policies(beside).policies}
    for file in policy_files([folder]) if wanted else ():
        found = {policy.name for policy in survey([file], _LARGEST_POLICY)[0].policies}
        if found & wanted:
            files.append(file)
            wanted -= found
    if wanted:
        problem = (
            f"no file in {folder} has the policy `{min(wanted)}`; name its file with `policy:`"
        )
        raise Mistakes([f"{document.where('judged_by')}: {problem}"])
    return files


def _own_rule_names(case: Case) -> set[str]:
    """The names of the rules that it and its intents bring without any policy file."""
    names = {CLOSED_WORLD} if case.intent_lists else set()
    for intent in chain(*case.intent_lists, filter(None, [case.request])):
        with suppress(BadInput):  # it is reported when the case is played
            names.update(policy_from_request(as_json(intent)).rule_names)
    return names


def _mistakes(suite: Suite) -> Iterator[str]:
    """Slips that would let a case pass, or fail, for the wrong reason."""
    known = {name for policy in suite.policies.policies for name in policy.rule_names}
    for number, case in enumerate(suite.spec.cases):
        rules = known | _own_rule_names(case)
        workflow = suite.workflow_of(case)
        if not (
            case.intent_lists or case.request or suite.policies.for_workflow(workflow).policies
        ):
            hint = suggestion(workflow, suite.policies.workflows)
            where = suite.document.where("cases", number, "workflow")
            yield f"{where}: no policy applies to workflow `{workflow}`{hint}"
        raised = [due.rule for due in case.findings]
        for key, names in (("findings", raised), ("approvals", [*case.approvals])):
            for index, name in enumerate(names):
                if name is not None and name not in rules:
                    where = suite.document.where("cases", number, key, index)
                    yield f"{where}: the policy has no rule `{name}`{suggestion(name, rules)}"
