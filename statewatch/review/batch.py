"""Review without an endpoint: requests and answers as lines of OpenAI's Batch format."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from statewatch.core import jsontext
from statewatch.core.documents import Document
from statewatch.core.errors import BadInput
from statewatch.core.model import Review
from statewatch.ledger import reading, reviews
from statewatch.ledger.filters import NO_REVIEW
from statewatch.ledger.reading import Filter, SyncConnection
from statewatch.review.answers import AnswerReader
from statewatch.review.prompt import Prompt
from statewatch.review.shortening import fit
from statewatch.review.transcript import parts

_STATUS = re.compile(r"([0-9]{3})(?:\.0)?")  # a data frame on the way may have made it a float


class BatchAnswer(NamedTuple):
    line: int
    run_id: str
    status: int | None  # None if the request was never answered, as when its batch expired
    completion: Any


@dataclass
class Imported:
    verdicts: Counter[str] = field(default_factory=Counter)  # of the reviews that were recorded
    unchanged: int = 0  # answers that added nothing
    problems: list[str] = field(default_factory=list)  # one for each line that was left out


def requests(
    connection: SyncConnection, prompt: Prompt, which: Filter, *, again: bool
) -> Iterator[Document]:
    """With `again`, also for runs whose review failed or has not read all of the run."""
    tables = reviews.watched_tables(connection)
    which = replace(which, has_dialogue=True, review=None if again else NO_REVIEW)
    for run in reading.load_runs(connection, which):
        if run.messages and not run.has_settled_review:
            body = prompt.ask(run, tables).body
            yield {
                "custom_id": run.id,
                "method": "POST",
                "url": "/v1/chat/completions",
                "body": body,
            }


def read_answers(content: bytes, name: str) -> tuple[list[BatchAnswer], list[str]]:
    """The answers of a file, and what is wrong with each of its other lines."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise BadInput(f"{name} is not text. Give the batch's output, in UTF-8.") from None
    answers, problems = [], []
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                answers.append(_answer(number, line))
            except BadInput as problem:
                problems.append(f"Line {number} {problem}")
    if not answers:
        cause = problems[0] if problems else "It is empty."
        raise BadInput(f"{name} holds no answers in the Batch format, one a line. {cause}")
    return answers, problems


def _answer(number: int, line: str) -> BatchAnswer:
    try:
        item = jsontext.loads(line)
    except ValueError:
        raise BadInput("is not JSON.") from None
    if not isinstance(item, dict) or not isinstance(item.get("custom_id"), str):
        raise BadInput("has no `custom_id`.")
    response = item.get("response")
    if item.get("error") or ("response" in item and response is None):
        return BatchAnswer(number, item["custom_id"], None, None)
    written = response.get("status_code") if isinstance(response, dict) else None
    if not (response and (status := _STATUS.fullmatch(str(written)))):
        is_request = "body" in item and "response" not in item
        raise BadInput("is a request." if is_request else "has no `response.status_code`.")
    return BatchAnswer(number, item["custom_id"], int(status[1]), response.get("body"))


def record_answers(
    connection: SyncConnection,
    answers: Sequence[BatchAnswer],
    *,
    threshold: float,
    max_characters: int,
) -> Imported:
    imported, tables = Imported(), reviews.watched_tables(connection)
    for answer in answers:
        run = reading.load_run(connection, answer.run_id)
        if run is None or run.erased:  # an answer would bring its quotes back
            why = "was erased" if run else "is not in the ledger"
            unknown = f"names the run {answer.run_id[:130]!r}, which {why}."
            imported.problems.append(f"Line {answer.line} {unknown}")
            continue
        _, shortened = fit(parts(run, tables), max_characters)
        review = _review(answer, AnswerReader(run, tables, _model(answer), threshold, shortened))
        if run.review and _adds_nothing(review, run.review):
            imported.unchanged += 1
            continue
        reviews.record(connection, run.id, review)
        reading.catch_up(connection)  # so that a repeated line finds it
        imported.verdicts[review.verdict] += 1
    return imported


def _model(answer: BatchAnswer) -> str:
    name = answer.completion.get("model") if isinstance(answer.completion, dict) else None
    return name[:200] if isinstance(name, str) and name else "unknown"


def _review(answer: BatchAnswer, reader: AnswerReader) -> Review:
    if answer.status is None:
        return reader.failed("The batch did not answer this request.")
    if answer.status != 200:
        return reader.failed(f"The endpoint answered with status {answer.status}.")
    return reader.read(answer.completion)


def _adds_nothing(new: Review, old: Review) -> bool:
    """A file may be imported twice."""
    return replace(new, at=old.at) == old or not new.may_replace(old)
