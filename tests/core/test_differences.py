import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from statewatch.core.differences import compare

KEYS = {f"key{number}": number for number in range(200)}


def changed(before, after):
    return [[text for kind, text in side if kind == "changed"] for side in compare(before, after)]


@pytest.mark.parametrize(
    ("before", "after", "old", "new"),
    [
        ("open", "solved", ["open"], ["solved"]),
        ("25.50", "26.50", ["25.50"], ["26.50"]),
        ("Ann", "Ann ", [""], ["·"]),
        ("a\nb", "a\r\nb", [""], ["\\r"]),
        ("a", "a\n", [""], ["↵\n"]),
        ("a b", "a\u00a0b", ["·"], ["\\xa0"]),
        ("caf\u00e9", "cafe\u0301", ["caf\\xe9"], ["cafe\\u0301"]),
        (json.dumps(KEYS), json.dumps(KEYS | {"key7": 8, "key150": 0}), ["7", "150"], ["8", "0"]),
        ("word " * 9000 + "yes", "word " * 9000 + "no", ["yes"], ["no"]),
    ],
    ids=range(9),
)
def test_just_the_difference_is_marked(before, after, old, new):
    assert changed(before, after) == [old, new]


@given(*[st.text("ab,", max_size=30)] * 2, st.sampled_from(["", "x," * 200]))
def test_no_text_is_lost_and_no_difference_is_missed(one, other, shared):
    texts = (one + shared + other, other + shared + one)
    assert tuple("".join(text for _, text in side) for side in compare(*texts)) == texts
    old, new = changed(*texts)
    assert (old == new) == (texts[0] == texts[1])
