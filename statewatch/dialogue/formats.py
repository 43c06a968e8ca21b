"""Messages of Chat Completions, Responses, Anthropic and OpenTelemetry, as roles and texts.

The formats do not contradict each other, so one reader takes them all, even mixed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from statewatch.core import jsontext
from statewatch.core.errors import BadInput
from statewatch.core.model import CALL_MARK, Speaker

_SPEAKERS: dict[str, Speaker] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
}
_WORDS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking", "compaction")
_CALL_ENDINGS = ("_call", "tool_use", "_approval_request")
_RESULT_ENDINGS = ("_output", "tool_result", "_call_response", "_approval_response")
_ARGUMENT_KEYS = ("arguments", "input", "action", "queries", "code", "operation")
_RESULT_KEYS = ("output", "content", "response", "result", "approve")
_LONGEST_PLACEHOLDER = 40


class Said(NamedTuple):
    role: Speaker
    text: str


def read_messages(messages: Sequence[Any]) -> list[Said]:
    """Raises BadInput, naming the first message that cannot be read."""
    said: list[Said] = []
    for position, message in enumerate(messages):
        try:
            said += _message(message)
        except ValueError as error:
            raise BadInput(f"`messages.{position}`: {error}.") from None
    return [Said(role, _storable(text)) for role, text in said if text or role == "tool"]


def _message(message: Any) -> Iterator[Said]:
    if not isinstance(message, Mapping):
        raise ValueError("a message must be an object")
    if message.get("role") is None:
        yield from _item(message)
        return
    role = _SPEAKERS.get(str(message["role"]).lower())
    if role is None:
        raise ValueError("`role` must be system, developer, user, assistant or tool")
    contents = [message[key] for key in ("content", "parts", "text") if key in message]
    extras = list(_beside_the_content(message))
    if not contents and not extras and role != "assistant":
        raise ValueError("it has no `content`")
    content = next((each for each in contents if each is not None), None)
    if role == "tool" and not any(map(_is_result, _listed(content))):
        yield Said("tool", _result_text(content))
    else:
        yield from _parts(role, [*_listed(content), *extras])


def _item(item: Mapping[str, Any]) -> Iterator[Said]:
    """An item of the Responses API that is no message."""
    kind = _kind(item)
    if not kind or kind == "message" or kind in _WORDS:
        raise ValueError("it has no `role`")
    yield from _parts("assistant" if _is_call(item) else "system", [item])


def _beside_the_content(message: Mapping[str, Any]) -> Iterator[Any]:
    """What Chat Completions keeps in keys of their own, as parts."""
    if message.get("refusal"):
        yield message["refusal"]
    if isinstance(audio := message.get("audio"), Mapping):
        yield audio.get("transcript") or {"type": "audio"}
    for call in [*_listed(message.get("tool_calls")), *_listed(message.get("function_call"))]:
        if not isinstance(call, Mapping):
            raise ValueError("a tool call must be an object")
        inner = call.get("function") or call.get("custom")
        yield {**(inner if isinstance(inner, Mapping) else call), "type": "tool_call"}


def _parts(role: Speaker, parts: Sequence[Any]) -> Iterator[Said]:
    """Each call and result stands alone, so that a rule can tell it from what was said."""
    if not any(map(_is_result, parts)):
        parts = sorted(parts, key=_is_call)  # instrumentation puts calls first or last
    words: list[str] = []
    for part in parts:
        if _is_call(part) or _is_result(part):
            if words:
                yield Said(role, "\n".join(words))
                words = []
            yield from _tool_use(part)
        elif text := _words(part):
            words.append(text)
    if words:
        yield Said(role, "\n".join(words))


def _tool_use(part: Mapping[str, Any]) -> Iterator[Said]:
    if _is_result(part):
        mark = "[error] " if part.get("is_error") is True else ""
        yield Said("tool", mark + _result_text(_first(part, _RESULT_KEYS)))
        return
    name = part.get("name") or _kind(part).removesuffix("_call")
    yield Said("assistant", f"{CALL_MARK}{name}] {_arguments(_first(part, _ARGUMENT_KEYS))}")
    if (output := _first(part, ("output", "error"))) is not None:  # a tool that the provider ran
        yield Said("tool", _result_text(output))


def _words(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise ValueError("`content` must be text or a list of parts")
    kind = _kind(part) or "text"
    if kind in _THOUGHTS:
        return ""
    if kind not in _WORDS:
        name = str(part.get("modality") or kind).removeprefix("input_").removesuffix("_url")
        return f"[{name[:_LONGEST_PLACEHOLDER]}]"
    text = _first(part, ("text", "content", "refusal"))
    if not isinstance(text, str):
        raise ValueError("a text part has no `text`")
    return text


def _result_text(result: Any) -> str:
    """A result is text, parts, or data of the tool's own."""
    if result is None or isinstance(result, str):
        return result or ""
    parts = _listed(result)
    if parts and all(map(_is_content, parts)):
        with suppress(ValueError):
            return "\n".join(map(_words, parts))
    return jsontext.dumps(result).decode()


def _is_content(part: Any) -> bool:
    media = ("image", "audio", "file", "document", "screenshot")
    kind = _kind(part)
    return kind in _WORDS or kind.removesuffix("_url").rpartition("_")[2] in media


def _arguments(arguments: Any) -> str:
    """One spelling, since a call comes back in the history as text or as an object."""
    if isinstance(arguments, str):
        try:
            arguments = jsontext.loads(arguments or "{}")
        except ValueError:
            return str(arguments)
    return jsontext.dumps({} if arguments is None else arguments, sort_keys=True).decode()


def _is_call(part: Any) -> bool:
    return _kind(part).endswith(_CALL_ENDINGS)


def _is_result(part: Any) -> bool:
    return _kind(part).endswith(_RESULT_ENDINGS)


def _kind(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return kind if isinstance(kind, str) else ""


def _first(part: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _storable(text: str) -> str:
    """PostgreSQL's text holds neither NUL nor half a surrogate pair."""
    return (
        text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "\ufffd")
    )
