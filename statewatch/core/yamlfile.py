"""Reading YAML as people save it, with each scalar's text as typed and the line of everything.

Nothing here quotes a value in a message, since a config file holds secrets.
"""

import codecs
import difflib
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from statewatch.core import jsontext
from statewatch.core.errors import BadInput

Location = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

_MAX_DEPTH = 64
_MAX_MISTAKES = 50
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_PASTED = {  # what a page or a chat leaves behind
    re.compile(r"^(?: *|[ -]*\w+:)[\u00a0\u2000-\u200b\u3000]", re.MULTILINE): (
        "a non-breaking space is no space to YAML; use plain spaces"
    ),
    re.compile("^```", re.MULTILINE): "this is a Markdown fence; remove the ``` lines",
}
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_QUOTE_IT = "put a value in quotes if it holds ': ' or starts with one of * & ! % @ ` ' \" { ["
_COMPLAINTS = {
    "list_type": "must be a list, such as [a, b]",
    "dict_type": "must be a mapping of `key: value`",
    "model_type": "must be a mapping of `key: value`",
    "string_type": "must be one piece of text",
    "too_short": "must not be empty",
    "string_too_short": "must not be empty",
}


class Plain(str):
    """An unquoted scalar. Whether `1.10` or `true` is text depends on what it is used for."""

    __slots__ = ()


class Mistakes(BadInput):
    """Everything that is wrong with some files, each as `file:line: what and how to fix it`."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = list(dict.fromkeys(lines))
        shown = self.lines[:_MAX_MISTAKES]
        if len(self.lines) > len(shown):
            shown.append(f"and {len(self.lines) - len(shown)} more")
        super().__init__("\n".join(shown))


def as_json(value: Any) -> Any:
    """Read unquoted numbers and booleans as JSON does."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value in ("true", "True", "TRUE", "false", "False", "FALSE") or _NUMBER.fullmatch(value):
        return jsontext.loads(value.lower())
    return str(value)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = {candidate.lower(): candidate for candidate in sorted(known)}
    if close := difflib.get_close_matches(name.lower()[:100], names, n=1):
        return f"; did you mean `{names[close[0]]}`?"
    return f"; known: {', '.join(names.values())}" if 0 < len(names) <= 16 else ""


@dataclass
class YamlDocument:
    source: str
    value: Any = None
    text: str = ""  # this document alone
    _file: str = field(default="", repr=False)
    _spans: dict[Location, tuple[int, int, int]] = field(default_factory=dict, repr=False)

    def where(self, *location: str | int) -> str:
        """`file:line` of a value, or of the nearest thing around it."""
        while location and location not in self._spans:
            location = location[:-1]
        return f"{self.source}:{self._spans.get(location, (1,))[0]}"

    def excerpt(self, *location: str | int) -> str:
        """A value as it was written."""
        if location not in self._spans:
            return ""
        _, start, end = self._spans[location]
        indent = start - self._file.rfind("\n", 0, start) - 1
        return textwrap.dedent(" " * indent + self._file[start:end]).rstrip()

    def validate(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.value)
        except ValidationError as error:
            found = explain(error, model)
            raise Mistakes(f"{self.where(*at)}: {text}" for at, text in found) from None


def explain(error: ValidationError, model: type[BaseModel]) -> Iterator[tuple[Location, str]]:
    """Pydantic's errors in plain words, each with its place."""
    for item in error.errors(include_url=False):
        at, kind, given = item["loc"], item["type"], item["input"]
        name = next((part for part in reversed(at) if isinstance(part, str)), "")
        subject = f"`{name}`" if name else "the document"
        if at and isinstance(at[-1], int):
            subject = f"each entry of {subject}"
        if kind == "extra_forbidden" and re.fullmatch(r"[\w -]{1,40}", name):
            yield at, f"unknown key `{name}`{suggestion(name, _keys_at(model, at[:-1]))}"
        elif kind == "extra_forbidden":
            yield at, "unknown key; write `key: value`, and inside { } quote a value with a comma"
        elif kind == "missing":
            yield at, f"{subject} is missing"
        elif kind == "literal_error":
            choices = re.findall(r"'(.*?)'", item["ctx"]["expected"])
            close = difflib.get_close_matches(str(given).lower()[:100], choices, n=1)
            hint = f"; did you mean `{close[0]}`?" if close else ""
            yield at, f"{subject} must be {item['ctx']['expected']}{hint}"
        elif kind == "value_error":
            text = item["msg"].removeprefix("Value error, ")
            yield at, f"`{name}`: {text}" if name else text
        elif given is None:
            yield at, f"{subject} has no value; give one or leave it out"
        else:
            fallback = item["msg"].replace("Input should", "must", 1)
            yield at, f"{subject} {_COMPLAINTS.get(kind, fallback)}"


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    for part in location:
        if part in model.model_fields:
            model = _model_in(model.model_fields[str(part)].annotation) or model
    return [spec.alias or name for name, spec in model.model_fields.items()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if not typing.get_args(annotation):
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return annotation if is_model else None
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise Mistakes([f"{path}: cannot be read: {error.strerror}"]) from None
    if len(content) > max_bytes:
        raise Mistakes([f"{path}: the file is {_too_large(max_bytes)}"])
    return content


def read_documents(path: Path, max_bytes: int = 1 << 20) -> list[YamlDocument]:
    return parse_documents(read_bytes(path, max_bytes), str(path), max_bytes)


def parse_documents(
    content: bytes | str, source: str, max_bytes: int = 1 << 20
) -> list[YamlDocument]:
    """The documents of a file, but for empty ones."""
    text = content if isinstance(content, str) else decode(content, source)
    text = re.sub("(?m)^\ufeff", "", re.sub(r"\r\r?\n|\r", "\n", text))
    for pattern, problem in _PASTED.items():
        if found := pattern.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise Mistakes([f"{source}:{line}: {problem}"])
    try:
        return list(_Composer(text, source, max_bytes).documents())
    except YAMLError as error:
        raise Mistakes([_syntax_mistake(error, text, source)]) from None
    except AssertionError:  # how the parser refuses `%YAML 1.3`
        raise Mistakes([f"{source}:1: not YAML 1.2; remove the %YAML line"]) from None


def _too_large(max_bytes: int) -> str:
    size = f"{max_bytes >> 20} MiB" if max_bytes % (1 << 20) == 0 else f"{max_bytes} bytes"
    return f"too large: the size limit is {size} (limits.policy_bytes)"


def decode(content: bytes, source: str) -> str:
    encoding = next((name for mark, name in _ENCODINGS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in content[:2] and any(content[:2]):
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Mistakes([f"{source}:{line}: not UTF-8 text; save the file as UTF-8"]) from None


def _syntax_mistake(error: YAMLError, text: str, source: str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return f"{source}:{line}: not YAML: it holds a control character; remove it"
    line = mark.line + 1
    if "\t" in text.split("\n")[min(mark.line, text.count("\n"))]:
        return f"{source}:{line}: not YAML: this line has a tab; use spaces"
    problem = re.sub(
        r",? but (found|got) .*| ['\"].{2,}['\"]$", "", str(getattr(error, "problem", ""))
    )
    opened = getattr(error, "context_mark", None)
    if opened and opened.line != mark.line and "block" not in getattr(error, "context", ""):
        problem, line = f"what starts here is not finished ({problem})", opened.line + 1
    return f"{source}:{line}: not YAML: {problem}; check the indentation, and {_QUOTE_IT}"


class _Composer:
    """Builds values from the parser's events, counting what each alias stands for."""

    def __init__(self, text: str, source: str, max_bytes: int) -> None:
        self._text, self._source, self._max_bytes = text, source, max_bytes
        self._events = YAML(typ="safe", pure=True).parse(text)
        self._size = 0
        self._end = 0  # of the last thing that was written, as opposed to implied by indentation
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._spans: dict[Location, tuple[int, int, int]] = {}

    def documents(self) -> Iterator[YamlDocument]:
        start = 0
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                self._anchors, self._spans = {}, {}
                start = event.end_mark.index if event.explicit else start
                value = self._value(next(self._events), ())
                end = next(self._events)
                text = self._text[start : end.start_mark.index].strip("\n") + "\n"
                start = end.end_mark.index
                if value is not None:
                    yield YamlDocument(self._source, value, text, self._text, self._spans)

    def _value(self, event: Any, at: Location, key: Any = None) -> Any:
        if len(at) > _MAX_DEPTH:
            raise self._mistake(event, f"nested more than {_MAX_DEPTH} levels deep")
        before = self._size
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._mistake(event, 'an unknown alias; quote a value that starts with "*"')
            value, size = self._anchors[event.anchor]
            self._size, self._end = before + size, event.end_mark.index
        else:
            value = self._node(event, at)
            if event.anchor:
                self._anchors[event.anchor] = value, self._size - before
        if self._size > self._max_bytes:
            raise self._mistake(event, f"its aliases make the file {_too_large(self._max_bytes)}")
        self._spans[at] = (key or event).start_mark.line + 1, event.start_mark.index, self._end
        return value

    def _node(self, event: Any, at: Location) -> Any:
        if event.tag and not re.search(r"2002:(str|map|seq)$", str(event.tag)):
            raise self._mistake(event, 'tags are not read; quote a value that starts with "!"')
        if isinstance(event, events.ScalarEvent):
            self._size += len(event.value) + 1
            self._end = event.end_mark.index
            if event.style or event.tag:  # JSON escapes an emoji as two halves: join them
                return event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            if re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", event.value):
                raise self._mistake(event, "curly quotes do not quote; use straight ones")
            return None if event.value in _NULLS else Plain(event.value)
        self._size += 1
        if isinstance(event, events.SequenceStartEvent):
            return [self._value(item, (*at, n)) for n, item in enumerate(self._entries(event))]
        return self._mapping(event, at)

    def _entries(self, start: Any) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, events.CollectionEndEvent):
                self._end = event.end_mark.index if start.flow_style else self._end
                return
            yield event

    def _mapping(self, start: Any, at: Location) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key in self._entries(start):
            if not isinstance(key, events.ScalarEvent):
                raise self._mistake(key, f"a key must be plain text; {_QUOTE_IT}")
            if key.value in own:
                first = self._spans[(*at, key.value)][0]
                shown = f"`{key.value}`" if re.fullmatch(r"[\w() ,.-]{1,40}", key.value) else ""
                problem = f"duplicate key {shown}: it is given twice, first on line {first}"
                raise self._mistake(key, f"{problem}; keep one")
            self._size += len(key.value)
            own[key.value] = self._value(next(self._events), (*at, key.value), key)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self._mistake(start, "`<<` takes a mapping or a list of mappings")
            own = {**other, **own}
        return own

    def _mistake(self, event: Any, text: str) -> Mistakes:
        return Mistakes([f"{self._source}:{event.start_mark.line + 1}: {text}"])
