"""Reading a tool server's answer: did the call fail, and in what way?"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from statewatch.config.servers import ErrorClass
from statewatch.core.model import Outcome
from statewatch.mcp.messages import INVALID_PARAMS, METHOD_NOT_FOUND, Message, Reply, member

_READ_CHARACTERS = 2000  # of an answer's text: matched against patterns, and kept as its error
_BY_CODE: dict[int, Outcome] = {INVALID_PARAMS: "invalid_arguments", METHOD_NOT_FOUND: "not_found"}
_BY_STATUS: dict[int, Outcome] = {401: "precondition", 403: "precondition"}
_BY_STATUS |= dict.fromkeys((408, 429, 500, 502, 503, 504), "transient")
# What the official SDKs answer, as a failed result, when a tool never ran.
_SDK_REJECTIONS: dict[Outcome, re.Pattern[str]] = {
    "not_found": re.compile(r"Unknown tool\b|(MCP error -32602: )?Tool \S+ not found"),
    "invalid_arguments": re.compile(
        r"Input validation error|MCP error -32602|.*\d validation errors? for \w+Arguments"
    ),
}


class Failure(NamedTuple):
    text: str
    outcome: Outcome | None = None  # None leaves it to the SQLSTATEs that the gate saw
    ran: bool = True  # False if the server turned the call away before it could do anything

    @property
    def may_have_written(self) -> bool:
        """A tool can fail after its commit. One that objects to the request does so before."""
        return self.ran and self.outcome not in ("invalid_arguments", "not_found", "precondition")


class Classifier:
    def __init__(self, patterns: Mapping[ErrorClass, Sequence[str]]) -> None:
        self._patterns = [
            (outcome, re.compile(text)) for outcome, texts in patterns.items() for text in texts
        ]

    def failure(self, reply: Reply, *, in_session: bool) -> Failure | None:
        error = member(reply.message, "error")
        result = member(reply.message, "result")
        if reply.status != 200 or reply.message is None:
            text = str(error.get("message") or "no JSON-RPC answer")[:_READ_CHARACTERS]
            session_lost = reply.status == 404 and in_session
            outcome = "transient" if session_lost else _BY_STATUS.get(reply.status)
            ran = not 400 <= reply.status < 500
            return Failure(f"HTTP {reply.status}: {text}", outcome or _by_code(error), ran)
        if not (error or result.get("isError") or self._patterns):
            return None
        text = (str(error.get("message")) if error else text_of(result))[:_READ_CHARACTERS]
        if outcome := _by_code(error):
            return Failure(text, self._matched(text) or outcome, ran=False)
        if result.get("isError"):
            for rejection, pattern in _SDK_REJECTIONS.items():
                if pattern.match(text):
                    return Failure(text, rejection, ran=False)
        if outcome := self._matched(text):
            return Failure(text, None if outcome == "other" else outcome)
        return Failure(text) if error or result.get("isError") else None

    def _matched(self, text: str) -> Outcome | None:
        return next((outcome for outcome, pattern in self._patterns if pattern.search(text)), None)


def _by_code(error: Message) -> Outcome | None:
    code = error.get("code")
    return _BY_CODE.get(code) if isinstance(code, int) else None


def texts_of(result: Message) -> list[str]:
    content: Any = result.get("content")
    blocks = content if isinstance(content, list) else []
    return [b["text"] for b in blocks if isinstance(b, dict) and isinstance(b.get("text"), str)]


def text_of(result: Message) -> str:
    return "\n".join(texts_of(result))


def leaves_open(reply: Reply) -> bool:
    """Whether the server may still be at work: this is a gateway's timeout, say, and no answer."""
    if reply.status in (408, 502, 503, 504):
        return True
    return reply.message is None and not 400 <= reply.status < 500


def wants_input(reply: Reply) -> bool:
    """Whether the client is to answer a question and then repeat the request."""
    return member(reply.message, "result").get("resultType") == "input_required"
