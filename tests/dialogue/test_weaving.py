from itertools import permutations

import pytest

from statewatch.dialogue.formats import Said
from statewatch.dialogue.weaving import ModelCall, with_messages, with_model_call

PROMPT = Said("system", "Be brief.")
TURNS = [
    Said(role, text)
    for pair in [("yes", "Which?"), ("7", "Sure?"), ("yes", "Sure?"), ("yes", "Done.")]
    for role, text in zip(("user", "assistant"), pair, strict=True)
]


def calls(window):
    """Each is given the prompt, and so many of the latest messages."""
    return [
        ModelCall("t", str(at), at, [PROMPT, *TURNS[:at][-window:]], [TURNS[at]])
        for at in range(1, len(TURNS), 2)
    ]


def woven(model_calls):
    dialogue = []
    for call in model_calls:
        dialogue = with_model_call(dialogue, call)
    assert [each.seq for each in dialogue] == list(range(1, len(dialogue) + 1))
    return dialogue


def said(dialogue):
    return [(each.role, each.text) for each in dialogue]


@pytest.mark.parametrize("window", [99, 1])
def test_calls_in_any_order_and_twice_make_the_same_dialogue(window):
    for order in permutations(calls(window)):
        assert said(woven([*order, *order])) == [PROMPT, *TURNS], [call.at for call in order]


def test_a_history_that_is_shortened_is_not_repeated():
    assert said(woven(calls(3))) == [PROMPT, *TURNS]


def test_a_second_agent_that_is_shown_the_question_adds_only_its_own():
    guard, safe = Said("system", "Is it safe?"), Said("assistant", "Safe.")
    check = ModelCall("t", "guard", 0, [guard, TURNS[0]], [safe])
    assert said(woven([check, *calls(99)])) == [guard, TURNS[0], safe, PROMPT, *TURNS[1:]]


def test_a_retry_and_a_second_instrumentation_add_nothing():
    first, second, *rest = calls(99)
    failed = second._replace(span="failed", at=2, answered=[])
    echo = second._replace(span="echo", at=4)
    assert said(woven([first, failed, second, echo, *rest])) == [PROMPT, *TURNS]


def test_posted_messages_repeat_each_other_but_not_the_spans():
    assert said(with_messages(woven(calls(99)[:2]), TURNS, 50)) == [PROMPT, *TURNS]
    assert said(with_messages(with_messages([], TURNS, 1), TURNS, 2)) == TURNS * 2
