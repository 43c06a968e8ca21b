"""Finding model calls in what OpenTelemetry's GenAI and OpenInference instrumentation emit."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.dialogue.formats import read_messages
from statewatch.dialogue.otlp import Emitted
from statewatch.dialogue.weaving import ModelCall

RUN_ATTRIBUTE = "statewatch.run"
# The span of an agent or a tool repeats or sums up those of its model calls.
_MODEL_OPERATIONS = (None, "chat", "text_completion", "generate_content")
_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE = "gen_ai.choice"
_HIDDEN = "__REDACTED__"  # what OpenInference puts for a text that it was told to hide
_MOST_WAITING_BYTES = 16 << 20

# What a model was given and what it answered, in a form that `read_messages` takes.
Histories = tuple[list[Any], list[Any]]


class ModelCallFinder:
    """Older instrumentation emits an event for each message, and an exporter may part them."""

    def __init__(self) -> None:
        # By trace and span, the messages of calls whose answer is still to come, as JSON.
        self._waiting: OrderedDict[tuple[str, str], list[bytes]] = OrderedDict()
        self._waiting_bytes = 0

    def find(self, emitted: Iterable[Emitted]) -> Iterator[ModelCall]:
        for each in emitted:
            try:
                if call := self._model_call(each):
                    yield call
            except (BadInput, ValueError, TypeError, AttributeError, RecursionError):
                yield ModelCall(each.trace, each.span, each.at, (), (), _run(each), whole=False)

    def _model_call(self, emitted: Emitted) -> ModelCall | None:
        if emitted.event in _EVENT_ROLES:
            self._keep_waiting(emitted)
            return None
        if emitted.event == _CHOICE:
            given, answered = self._answered(emitted)
        else:
            given, answered = _in_attributes(emitted.attributes)
        if not (given or answered):
            return None
        given, answered = read_messages(given), read_messages(answered)
        is_hidden = any(said.text == _HIDDEN for said in [*given, *answered])
        whole = not (emitted.lacks_attributes or is_hidden)
        place = (emitted.trace, emitted.span, emitted.at)
        return ModelCall(*place, given, answered, _run(emitted), whole)

    def _keep_waiting(self, event: Emitted) -> None:
        message = jsontext.dumps({**_fields(event), "role": _EVENT_ROLES[event.event]})
        self._waiting.setdefault((event.trace, event.span), []).append(message)
        self._waiting_bytes += len(message)
        while self._waiting_bytes > _MOST_WAITING_BYTES:  # a call that failed is never answered
            self._waiting_bytes -= sum(map(len, self._waiting.popitem(last=False)[1]))

    def _answered(self, choice: Emitted) -> Histories:
        waiting = self._waiting.pop((choice.trace, choice.span), [])
        self._waiting_bytes -= sum(map(len, waiting))
        given = [jsontext.loads(message) for message in waiting]
        answer = {**(_fields(choice).get("message") or {}), "role": "assistant"}
        if not any(message.get("content") for message in [*given, answer]):
            return [], []  # the events are emitted also while their content is switched off
        return [{"content": None, **message} for message in given], [answer]


def _run(emitted: Emitted) -> str | None:
    named = emitted.attributes.get(RUN_ATTRIBUTE)
    return named if isinstance(named, str) else None


def _fields(event: Emitted) -> dict[str, Any]:
    return dict(_structured(event.body) or event.attributes)


def _structured(value: Any) -> Any:
    """A span's attributes hold as JSON text what an event's hold as they are."""
    return jsontext.loads(value) if isinstance(value, str) else value


def _in_attributes(attributes: Mapping[str, Any]) -> Histories:
    if attributes.get("gen_ai.operation.name") not in _MODEL_OPERATIONS:
        return [], []
    if attributes.get("openinference.span.kind", "LLM") != "LLM":
        return [], []
    given = list(_structured(attributes.get("gen_ai.input.messages")) or ())
    answered = list(_structured(attributes.get("gen_ai.output.messages")) or ())
    if given or answered:
        return [*_instructions(attributes.get("gen_ai.system_instructions")), *given], answered
    given = _flattened(attributes, "llm.input_messages.", "gen_ai.prompt.")
    answered = _flattened(attributes, "llm.output_messages.", "gen_ai.completion.")
    return given, answered


def _instructions(instructions: Any) -> list[Any]:
    is_text = isinstance(instructions, str) and not instructions.startswith("[{")
    parts = instructions if is_text else _structured(instructions)
    return [{"role": "system", "parts": parts}] if parts else []


def _flattened(attributes: Mapping[str, Any], *prefixes: str) -> list[Any]:
    """Messages that are spread over attributes such as `llm.input_messages.0.message.role`."""
    for prefix in prefixes:
        tree: dict[str, Any] = {}
        for name, value in attributes.items():
            if name.startswith(prefix):
                *path, leaf = name.removeprefix(prefix).split(".")
                branch = tree
                for key in path:
                    branch = branch.setdefault(key, {})
                branch[leaf] = value
        if messages := _numbered(tree, "message"):
            return [_unflattened(message) for message in messages]
    return []


def _unflattened(message: Mapping[str, Any]) -> dict[str, Any]:
    calls = _numbered(message.get("tool_calls"), "tool_call")
    if name := message.get("function_call_name"):
        calls.append({"name": name, "arguments": message.get("function_call_arguments_json")})
    # A call that is among the parts is in `tool_calls` too.
    parts = [
        part
        for part in _numbered(message.get("contents"), "message_content")
        if part.get("type") != "tool_use"
    ]
    content = parts or message.get("content")
    return {"role": message.get("role", "assistant"), "content": content, "tool_calls": calls}


def _numbered(tree: Mapping[str, Any] | None, wrapper: str) -> list[Any]:
    """A list from keys 0, 1 and so on. OpenInference wraps each item in one more key."""
    items = sorted((int(key), item) for key, item in (tree or {}).items() if key.isdecimal())
    return [item.get(wrapper, item) for _, item in items]
