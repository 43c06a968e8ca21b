"""Checking a request for a run, and choosing its policies."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from statewatch.core.errors import BadInput
from statewatch.core.model import IntentList, Origin, Run, valid_traceparent
from statewatch.policy import PolicySet
from statewatch.runs.context import Context, new_id
from statewatch.runs.feeds import NEEDS_GATE, refuse_what_needs_the_gate
from statewatch.runs.intents import merged_metadata, read_intents
from statewatch.runs.live import LiveRun

DEFAULT_WORKFLOW = "default"
RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}")


@dataclass
class RunRequest:
    workflow: str
    id: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    task: str | None = None
    model: str | None = None
    rehearse: bool = False
    traceparent: str | None = None
    request: Mapping[str, Any] | None = None  # `expect`, with `ignore`, `mode` and `commit`
    outside_tools: Sequence[str] | None = None  # if given, other tools with outside effects fail
    intents: Any = None  # this and `metadata` are as they were given, and yet to be checked
    metadata: Any = None
    settle_seconds: float = 0


def prepare(
    context: Context, request: RunRequest, origin: Origin, *, check_workflow: bool
) -> LiveRun:
    if request.id is not None and not RUN_ID.fullmatch(request.id):
        raise BadInput(
            "A run id has up to 128 letters, digits and ._:@- and begins with a letter or digit."
        )
    if check_workflow and request.request is None:
        _check_workflow(context, request.workflow)
    policies = context.policies.for_workflow(request.workflow)
    if request.request is not None:
        policies = policies.with_request(request.request)
    run = Run(
        request.id or new_id("r"),
        context.settings.agent,
        request.workflow,
        origin,
        dict(request.params),
        request.task,
        request.model,
        request.rehearse,
        request=request.request,
        traceparent=valid_traceparent(request.traceparent),
        settle_seconds=request.settle_seconds,
    )
    if request.metadata is not None:
        run.metadata = merged_metadata({}, request.metadata)
    if request.intents is not None:
        intents = read_intents(request.intents, context, context.policies)
        run.intent_lists.append(IntentList(intents, at_opening=True))
    live = context.bring_to_life(run, policies)
    live.judge.check_params(run.params)
    live.outside_tools = request.outside_tools
    if context.feed:
        if run.rehearse:
            raise BadInput(f"To rehearse a run {NEEDS_GATE}.")
        refuse_what_needs_the_gate(live.policies)
    if context.new_hold:
        holding = holding_policy(live.policies, live.enforcing)
        if holding and origin != "api":
            raise BadInput(
                f"The policy {holding} holds each run in one transaction, so the run must be "
                "opened with POST /v1/runs and named in each call."
            )
        run.per_run = run.rehearse or holding is not None
        run.committed = not run.per_run
    return live


def holding_policy(policies: PolicySet, enforcing: frozenset[str]) -> str | None:
    holding = (p.name for p in policies.policies if p.commit == "per_run" and p.name in enforcing)
    return next(holding, None)


def _check_workflow(context: Context, workflow: str) -> None:
    """A typo must not switch the checks off."""
    named, listed = context.policies.workflows, context.settings.workflows
    if named and workflow not in named and workflow not in listed:
        nearest = get_close_matches(workflow, [*named, *listed], n=1)
        raise BadInput(
            f"No policy names the workflow {workflow[:100]!r}. "
            + (f"Did you mean {nearest[0]!r}? " if nearest else "")
            + "To run it all the same, list it under `workflows` in the config."
        )
