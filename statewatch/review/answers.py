"""Reading a model's answer. Whatever is not a whole, well-formed answer is `error`, never `ok`."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, get_args

from statewatch.core import jsontext
from statewatch.core.model import Kind, Review, Run, Suspicion
from statewatch.review.prompt import PROMPT_VERSION
from statewatch.review.shortening import FENCE

# What servers give as `finish_reason` when the model came to its own end.
_WHOLE = (None, "stop", "eos", "end_turn")
_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_CODE_BLOCK = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_MOST_FINDINGS, _LONGEST_TEXT = 50, 2000
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


class _Unusable(Exception):
    """Says why, and never quotes the answer."""


@dataclass(frozen=True)
class AnswerReader:
    """Turns what came back about one run into its review."""

    run: Run
    tables: Collection[str]  # those that are watched
    model: str
    threshold: float
    shortened: bool

    def failed(self, why: str) -> Review:
        return Review(
            verdict="error",
            model=self.model,
            prompt_version=PROMPT_VERSION,
            findings=[],
            error=why,
            shortened=self.shortened,
            dialogue_hidden=self.run.dialogue_hidden,
            messages=len(self.run.messages),
            run_had_ended=self.run.ending is not None,
        )

    def read(self, completion: Any) -> Review:
        """`completion` is the body of a Chat Completions response."""
        input_tokens, output_tokens = _usage(completion)
        spent = replace(self.failed(""), input_tokens=input_tokens, output_tokens=output_tokens)
        try:
            answer = _answer(_content(completion))
            p_wrong = _probability(answer.get("p_wrong"))
            suspect = p_wrong >= self.threshold
            findings = [self._finding(each) for each in _listed_findings(answer, suspect)]
        except _Unusable as why:
            return replace(spent, error=str(why))
        return replace(
            spent,
            verdict="suspect" if suspect else "ok",
            p_wrong=p_wrong,
            findings=findings,
            error=None,
        )

    def _finding(self, item: Any) -> Suspicion:
        if not isinstance(item, dict) or item.get("kind") not in get_args(Kind):
            raise _Unusable("A finding of the answer is not of the kind wrong, missing or extra.")
        table, message, quote = (_text(item, key) for key in ("table", "message", "quote"))
        unverified = []
        if table and not self._is_known(table):
            unverified.append("table")
        if quote and not self._was_said(quote):
            unverified.append("quote")
        return Suspicion(item["kind"], message or "", table, quote, unverified)

    def _is_known(self, table: str) -> bool:
        name = table.removeprefix("public.")
        return name in self.tables or any(name == each.table.name for each in self.run.changes)

    def _was_said(self, quote: str) -> bool:
        wanted = _comparable(quote.removeprefix(FENCE).replace(f"\n{FENCE}", "\n"))
        return bool(wanted) and any(wanted in text for text in self._said)

    @cached_property
    def _said(self) -> list[str]:
        texts = [*(message.text for message in self.run.messages), self.run.reply or ""]
        return [_comparable(text) for text in texts]


def _content(completion: Any) -> str:
    try:
        choice = completion["choices"][0]
        reason, message = choice.get("finish_reason"), choice["message"]
        refusal, content = message.get("refusal"), message.get("content")
    except (LookupError, TypeError, AttributeError):
        raise _Unusable("The answer is no Chat Completions response.") from None
    if refusal or reason == "content_filter":
        raise _Unusable("The model refused to answer.")
    if reason not in _WHOLE:
        raise _Unusable("The answer was cut off.")
    if isinstance(content, list):
        parts = [part.get("text") for part in content if isinstance(part, dict)]
        content = "".join(part for part in parts if isinstance(part, str))
    if not isinstance(content, str) or not content.strip():
        raise _Unusable("The answer is empty.")
    return content


def _answer(content: str) -> dict[str, Any]:
    """JSON amid prose is not looked for: it may be a quotation from the dialogue."""
    text = _THOUGHTS.sub("", content).strip()
    if block := _CODE_BLOCK.fullmatch(text):
        text = block[1]
    try:
        answer = jsontext.loads(text)
    except ValueError:
        raise _Unusable("The answer is not JSON.") from None
    if not isinstance(answer, dict):
        raise _Unusable("The answer is no JSON object.")
    return answer


def _listed_findings(answer: dict[str, Any], suspect: bool) -> list[Any]:
    """Half an answer is enough for a flag, but not for `ok`."""
    findings = answer.get("findings")
    if findings is None and suspect:
        return []
    if not isinstance(findings, list):
        raise _Unusable("The answer has no list of `findings`.")
    return findings[:_MOST_FINDINGS]


def _probability(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | Decimal) or not 0 <= value <= 1:
        raise _Unusable("The answer's `p_wrong` is no number from 0 to 1.")
    return float(value)


def _text(finding: dict[str, Any], key: str) -> str | None:
    value = finding.get(key)
    if value is not None and not isinstance(value, str):
        raise _Unusable(f"The `{key}` of a finding of the answer is no text.")
    return value[:_LONGEST_TEXT].encode(errors="replace").decode() if value else None


def _comparable(text: str) -> str:
    """Case, spacing and the shape of quotation marks do not make a quote a false one."""
    plain = unicodedata.normalize("NFKC", text).translate(_PLAIN_QUOTES)
    return " ".join(plain.casefold().split())


def _usage(completion: Any) -> tuple[int, int]:
    usage = completion.get("usage") if isinstance(completion, dict) else None

    def count(key: str) -> int:
        value = usage.get(key) if isinstance(usage, dict) else None
        return value if type(value) is int and 0 <= value < 10**9 else 0

    return count("prompt_tokens"), count("completion_tokens")
