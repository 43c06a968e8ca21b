"""JSON-RPC messages: reading them strictly, and writing them back without changing a value."""

import base64
import itertools
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import orjson

from statewatch.core import jsontext

Message = dict[str, Any]
Headers = list[tuple[bytes, bytes]]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022

RESERVED_META = "io.modelcontextprotocol/"
CANCELLED = "notifications/cancelled"

_ENVELOPE = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_CALL_PARAMS = frozenset({"name", "arguments", "_meta"})
_ID = rb'"id"\s*:\s*(-?\d{1,30}|"(?:[^"\\]|\\.)*")'
_PLAIN_MEMBER = rb'"(?:jsonrpc|method)"\s*:\s*"[^"]*"'
_LEADING_ID = re.compile(rb"\s*\{\s*(?:%s\s*,\s*)*%s" % (_PLAIN_MEMBER, _ID))
_LEADING_ANSWER = re.compile(
    rb'\s*\{\s*(?:(?:%s|%s)\s*,\s*)*"(?:result|error)"' % (_PLAIN_MEMBER, _ID)
)
_TRAILING_ID = re.compile(rb"[{,]\s*%s(?:\s*,\s*%s)*\s*\}\s*$" % (_ID, _PLAIN_MEMBER))
_own_ids = (f"statewatch-{n}" for n in itertools.count(secrets.randbelow(1 << 40)))


def own_id() -> str:
    """An id for a request of the relay's, which no client will have in flight."""
    return next(_own_ids)


class Malformed(Exception):
    """A client's message that is answered with an error and never forwarded."""

    def __init__(self, code: int, text: str, id: Any = None, status: int = 400) -> None:
        super().__init__(text)
        self.reply = Reply.error(id, code, f"statewatch: {text}", status)


@dataclass(slots=True, eq=False)
class ClientMessage:
    """Any message from a client, with the HTTP headers that it came with."""

    message: Message
    raw: bytes | None = None  # as it arrived; None once `message` has been edited
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    query: str = ""
    unedited: "ClientMessage | None" = None  # once the relay has put its own names in it

    @property
    def as_sent(self) -> "ClientMessage":
        return self.unedited or self

    @property
    def id(self) -> Any:
        return self.message.get("id")

    @property
    def method(self) -> str | None:
        return self.message.get("method")

    @property
    def expects_answer(self) -> bool:
        return "method" in self.message and "id" in self.message

    @property
    def params(self) -> Message:
        return member(self.message, "params")

    @property
    def meta(self) -> Message:
        return member(self.params, "_meta")

    @property
    def session(self) -> str | None:
        return self.headers.get("mcp-session-id")

    @property
    def is_modern(self) -> bool:
        """Whether it is of revision 2026-07-28 or later, which has no handshake or sessions."""
        return RESERVED_META + "protocolVersion" in self.meta and self.method != "initialize"

    @property
    def body(self) -> bytes:
        return self.raw or encode(self.message)

    def sibling(self, method: str, params: Message, id: str | None = None) -> "ClientMessage":
        """A message of the relay's own, with this one's session and credentials."""
        headers = {
            name: value
            for name, value in self.headers.items()
            if not name.startswith(("mcp-param-", "mcp-name", "mcp-method", "idempotency-key"))
        }
        message = {"jsonrpc": "2.0", "method": method, "params": params}
        return ClientMessage(
            message if id is None else {**message, "id": id}, None, headers, self.query
        )

    def routed(self, name: str) -> "ClientMessage":
        """With the headers that repeat its method and its tool or task, if its era has them."""
        if self.is_modern:
            routing = {"mcp-method": str(self.method), "mcp-name": header_value(name)}
            self.headers = {**self.headers, **routing}
        return self


@dataclass(slots=True)
class Reply:
    """What ends a request. `message` is None if the body is no JSON-RPC answer, as with a 401."""

    body: bytes
    message: Message | None
    status: int = 200
    headers: Headers | None = None  # None if it did not come over HTTP
    event_id: bytes | None = None  # of the event that carried it
    ours: bool = False  # not what the server said

    @classmethod
    def result(cls, id: Any, result: Message) -> "Reply":
        message = {"jsonrpc": "2.0", "id": id, "result": result}
        return cls(encode(message), message, ours=True)

    @classmethod
    def error(cls, id: Any, code: int, text: str, status: int = 200) -> "Reply":
        message = error_message(id, code, text)
        return cls(encode(message), message, status, ours=True)

    @classmethod
    def tool_text(cls, id: Any, text: str, *, is_error: bool) -> "Reply":
        """A tool result that clients of both eras accept, whatever the tool's output schema."""
        content = [{"type": "text", "text": text}]
        return cls.result(id, {"content": content, "isError": is_error, "resultType": "complete"})

    def instead_of(self, original: "Reply") -> "Reply":
        self.event_id = original.event_id
        if original.status == 200 and original.message is not None:
            self.headers = original.headers
        return self


def error_message(id: Any, code: int, text: str) -> Message:
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": text}}


def member(value: Any, name: str) -> Message:
    """The object under `name`, or an empty one if anything is of another shape."""
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, dict) else {}


def is_id(value: Any) -> bool:
    return isinstance(value, str | int | Decimal) and not isinstance(value, bool)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Message:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_STRICT = json.JSONDecoder(
    parse_float=Decimal, parse_constant=_no_constant, object_pairs_hook=_without_duplicates
)
_LENIENT = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal)


def read_from_client(raw: bytes) -> Message:
    """Refuses whatever the tool server's parser might read otherwise than the policies do."""
    try:
        message = _STRICT.decode(raw.decode("utf-8-sig"))
    except (ValueError, ArithmeticError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it is too deep or a number too large"
        raise Malformed(PARSE_ERROR, f"cannot read the JSON: {cause}", find_id(raw, raw)) from None
    if not isinstance(message, dict):
        raise Malformed(INVALID_REQUEST, "send one JSON-RPC object at a time, not a batch")
    id = message["id"] if is_id(message.get("id")) else None
    _check_spelling(message, _ENVELOPE, id)
    if "method" not in message:
        if "result" not in message and "error" not in message:
            raise Malformed(INVALID_REQUEST, "the message has no method, result or error", id)
    elif not isinstance(message["method"], str):
        raise Malformed(INVALID_REQUEST, "`method` must be a string", id)
    elif id is None and ("id" in message or message["method"] == "tools/call"):
        raise Malformed(INVALID_REQUEST, "the request needs an `id`, a string or a number")
    elif message["method"] == "tools/call":
        _check_call(member(message, "params"), id)
    return message


def _check_call(params: Message, id: Any) -> None:
    _check_spelling(params, _CALL_PARAMS, id)
    if not isinstance(params.get("name"), str):
        raise Malformed(INVALID_PARAMS, "tools/call needs the tool's `name`, a string", id)
    for name in ("arguments", "_meta"):
        if not isinstance(params.get(name), dict | None):
            raise Malformed(INVALID_PARAMS, f"`{name}` must be an object", id)


def _check_spelling(members: Message, known: frozenset[str], id: Any) -> None:
    # Go's and .NET's parsers match keys in any case, so `Name` could overrule `name`.
    for name in members.keys() - known:
        if name.casefold() in known:
            raise Malformed(INVALID_REQUEST, f"write the key `{name.casefold()}` in lower case", id)


def read_from_server(raw: bytes) -> Message | None:
    """The JSON-RPC message in `raw`, or None if it is anything else."""
    try:
        message = _LENIENT.decode(raw.decode("utf-8-sig", errors="replace"))
    except (ValueError, ArithmeticError, RecursionError):
        return None
    if not isinstance(message, dict) or "jsonrpc" not in message:
        return None
    return message if isinstance(message.get("method"), str) or is_answer(message) else None


def is_answer(message: Message) -> bool:
    return "method" not in message and ("result" in message or "error" in message)


def find_id(head: bytes, tail: bytes) -> Any:
    """The id of a message that cannot be parsed whole. SDKs write it first or last."""
    match = _LEADING_ID.match(head) or _TRAILING_ID.search(tail[-1024:])
    try:
        return json.loads(match[1]) if match else None
    except ValueError:
        return None


def starts_as_answer(head: bytes) -> bool:
    return _LEADING_ANSWER.match(head) is not None


def encode(value: Any) -> bytes:
    """One line of JSON."""
    try:
        return jsontext.trimmed(
            orjson.dumps(value, default=lambda number: orjson.Fragment(str(number)))
        )
    except orjson.JSONEncodeError:
        return _encode_slowly(value).encode()


def _encode_slowly(value: Any) -> str:
    """For what orjson refuses: integers past 64 bits, lone surrogates, deep nesting."""
    written: list[str] = []
    stack: list[Any] = [value]  # values still to write; punctuation is bytes
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            parts = [part for key in item for part in (b",", key, b":", item[key])]
            stack += [b"}", *parts[:0:-1], b"{"]
        elif isinstance(item, list):
            parts = [part for element in item for part in (b",", element)]
            stack += [b"]", *parts[:0:-1], b"["]
        elif isinstance(item, bytes):
            written.append(item.decode())
        else:
            written.append(str(item) if isinstance(item, Decimal) else json.dumps(item))
    return "".join(written)


def too_large(what: str, limit: int) -> str:
    return f"{what} is larger than {limit} bytes (limits.mcp_message_bytes)"


def header_value(text: str) -> str:
    """As `Mcp-Name` carries it: in base64 unless it is plain ASCII."""
    plain = text.isascii() and text.isprintable() and text == text.strip()
    if plain and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def header_text(value: str) -> str | None:
    """The inverse of `header_value`; None if the base64 is broken."""
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None
