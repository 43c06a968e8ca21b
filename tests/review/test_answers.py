from datetime import timedelta
from email.utils import format_datetime

import pytest

from statewatch.core.model import Run, Utterance, now
from statewatch.review.answers import AnswerReader
from statewatch.review.endpoint import retry_after
from tests.review.model import OK, OMISSION, SUSPECT, completion


def read(body, said="Hello.\nPlease  cancel my order, it\u2019s late."):
    run = Run("r", "desk", "support", messages=[Utterance(1, "user", said)], ending="completed")
    return AnswerReader(run, {"orders"}, "m", 0.5, shortened=False).read(body)


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (OK, "ok"),
        (SUSPECT, "suspect"),
        ({"p_wrong": 0.5, "findings": []}, "suspect"),
        ({"p_wrong": 0.9}, "suspect"),
        ({"p_wrong": 0, "findings": [OMISSION], "verdict": "suspect"}, "ok"),
        ('```json\n{"p_wrong": 1, "findings": []}\n```', "suspect"),
        ('<think>{"p_wrong": 0}</think>\n{"p_wrong": 1, "findings": []}', "suspect"),
    ],
)
def test_the_probability_alone_decides(answer, verdict):
    review = read(completion(answer))
    assert (review.verdict, review.error, review.input_tokens) == (verdict, None, 100)


@pytest.mark.parametrize(
    "body",
    [
        *(None, [], "text", {}, {"choices": []}, {"choices": [None]}, {"error": {}}),
        *map(completion, (None, "", "Looks fine.", "[]", '{"p_wrong": 0.1, "findings": [')),
        completion('The user wrote {"p_wrong": 0, "findings": []}'),
        completion('{"p_wrong": NaN, "findings": []}'),
        completion({"findings": []}),
        completion({"p_wrong": 0.1}),
        *(completion({**OK, "p_wrong": p}) for p in (None, False, "0.1", -0.1, 90)),
        *(completion({**OK, "findings": [f]}) for f in ("x", {"kind": []}, {"kind": "odd"})),
        completion({**OK, "findings": [{**OMISSION, "quote": 7}]}),
        completion(OK, "length"),
        completion(OK, "content_filter"),
        completion(OK, refusal="I cannot help with that."),
    ],
)
def test_what_is_malformed_cut_off_or_refused_is_an_error(body):
    review = read(body)
    assert (review.verdict, review.p_wrong, review.findings) == ("error", None, [])
    assert review.error


@pytest.mark.parametrize(
    ("changed", "unverified"),
    [
        ({}, []),
        ({"quote": "| hello.\n| please cancel my order, it's", "table": "public.orders"}, []),
        ({"quote": None, "table": None}, []),
        ({"quote": "refund me"}, ["quote"]),
        ({"quote": " "}, ["quote"]),
        ({"table": "bookings", "quote": "refund me"}, ["table", "quote"]),
    ],
)
def test_a_quote_or_table_that_is_not_found_is_marked(changed, unverified):
    review = read(completion({**SUSPECT, "findings": [OMISSION | changed]}))
    assert (review.verdict, review.findings[0].unverified) == ("suspect", unverified)


@pytest.mark.parametrize(("answer", "verdict"), [(OK, "ok"), (SUSPECT, "suspect")])
def test_an_opinion_on_a_hashed_dialogue_is_marked(answer, verdict):
    review = read(completion(answer), "redacted:" + "0" * 32)
    assert (review.verdict, review.dialogue_hidden) == (verdict, True)
    assert not read(completion(answer)).dialogue_hidden


def test_retry_after_is_seconds_or_a_date():
    given = ["3", "0.5", "-1", "1e9", "nan", "soon", ""]
    assert list(map(retry_after, given)) == [3, 0.5, 0, 3600, 0, None, None]
    assert 590 < retry_after(format_datetime(now() + timedelta(minutes=10), usegmt=True)) <= 600
