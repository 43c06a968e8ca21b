"""Checking what is said of a run from outside it: its intents and its metadata."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from statewatch.core import values
from statewatch.core.errors import BadInput, LimitExceeded
from statewatch.core.model import IntentList
from statewatch.core.yamlfile import suggestion
from statewatch.policy import PolicySet
from statewatch.policy.building import policy_from_request
from statewatch.runs.context import Context
from statewatch.runs.live import LiveRun

MOST_INTENTS = 100  # in one list
_MOST_STATED = 1000  # lists, and intents in them, in a run's life
MOST_KEYS, LONGEST_VALUE = 32, 512
METADATA_KEY = re.compile(r"[\w.:/-]{1,64}")

# The keys of each form of intent, the one that it needs first.
_FORMS = (("workflow", "params"), ("expect", "ignore"))


def read_intents(given: Any, context: Context, loaded: PolicySet) -> list[Mapping[str, Any]]:
    """The intents as they are kept. A typo must not switch the checks off, so it is BadInput."""
    if not isinstance(given, list):
        raise BadInput("`intents` must be a list, each with a `workflow` or an `expect`.")
    if len(given) > MOST_INTENTS:
        raise BadInput(f"`intents` has {len(given)} entries, and may have {MOST_INTENTS}.")
    workflows = loaded.workflows.union(context.settings.workflows)
    intents = []
    for number, intent in enumerate(given):
        try:
            intents.append(_read_intent(intent, workflows))
        except BadInput as error:
            raise BadInput(f"`intents.{number}`: {error}") from None
    return intents


def _read_intent(given: Any, workflows: frozenset[str]) -> Mapping[str, Any]:
    if not isinstance(given, dict):
        raise BadInput("write an object with a `workflow` or an `expect`.")
    intent = {key: value for key, value in given.items() if value is not None}
    forms = [keys for keys in _FORMS if keys[0] in intent]
    if len(forms) != 1:
        raise BadInput("give either a `workflow` or an `expect`.")
    if unknown := sorted(map(str, set(intent) - set(forms[0]))):
        needed, optional = forms[0]
        raise BadInput(f"`{needed}` goes with `{optional}` alone, not with `{unknown[0][:100]}`.")
    if "expect" in intent:
        policy_from_request(intent)
        return intent
    workflow, params = intent["workflow"], intent.get("params", {})
    if not isinstance(workflow, str) or not isinstance(params, dict):
        raise BadInput("`workflow` must be a name, and `params` an object.")
    if workflow not in workflows:
        hint = suggestion(workflow[:100], workflows)
        hint = hint if hint.endswith("?") else "."
        raise BadInput(
            f"no policy names the workflow {workflow[:100]!r}{hint} "
            "If it is to change nothing, list it under `workflows` in the config."
        )
    return {"workflow": workflow, "params": params}


def state_intents(context: Context, live: LiveRun, given: Any) -> bool:
    """Whether the list is news. If it is refused, the run stays as it was."""
    run, intents = live.run, read_intents(given, context, live.loaded)
    if run.intents is not None and values.frozen(list(run.intents)) == values.frozen(intents):
        return False
    if len(run.intent_lists) + len(run.stated_intents) + len(intents) >= _MOST_STATED:
        raise LimitExceeded(f"Run {run.id} has been given too many intents. Open a new run.")
    context.sizes.add_params(run, intents)
    # An implicit run is opened by the request that states them.
    opens = run.origin == "implicit" and not (run.calls or run.decisions or run.intent_lists)
    put_in_force(context, live, intents, at_opening=opens)
    return True


def put_in_force(
    context: Context, live: LiveRun, intents: Sequence[Mapping[str, Any]], *, at_opening: bool
) -> None:
    run = live.run
    calls = run.calls[-1].seq if run.calls else 0
    stated = IntentList(intents, at_opening, calls, sum(made.kept for made in run.decisions))
    context.follow(live, stated)
    run.intent_lists.append(stated)


def merged_metadata(known: Mapping[str, str], given: Any) -> dict[str, str]:
    """A key that is given takes its new value, or goes if that is null."""
    if not isinstance(given, dict):
        raise BadInput("`metadata` must be an object of texts.")
    merged = dict(known)
    for key, value in given.items():
        if not METADATA_KEY.fullmatch(key):
            raise BadInput(
                f"`metadata`: a key has 1 to 64 letters, digits and _.:/- unlike {key[:100]!r}."
            )
        text = str(value) if type(value) is int else value
        if text is None:
            merged.pop(key, None)
        elif isinstance(text, str) and len(text) <= LONGEST_VALUE:
            merged[key] = text
        else:
            raise BadInput(f"`metadata.{key}` must be a text of up to {LONGEST_VALUE} characters.")
    if len(merged) > MOST_KEYS:
        raise BadInput(f"A run's `metadata` may have {MOST_KEYS} keys.")
    return merged
