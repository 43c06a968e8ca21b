import pytest

from statewatch.core.errors import BadInput
from statewatch.dialogue.formats import read_messages

IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
TEXT = {"type": "text", "text": "See"}


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ({"role": "developer", "content": "Hi"}, [("system", "Hi")]),
        (
            {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": "x"}}]},
            [("user", "See\n[image]")],
        ),
        (
            {"role": "user", "content": [{"type": "input_file", "file_data": "x"}]},
            [("user", "[file]")],
        ),
        ({"role": "user", "content": "a\0\ud800"}, [("user", "a\ufffd\ufffd")]),
        ({"role": "assistant", "content": None, "refusal": "No"}, [("assistant", "No")]),
        ({"role": "assistant", "audio": {"data": "x", "transcript": "Hi"}}, [("assistant", "Hi")]),
        (
            {"role": "assistant", "function_call": {"name": "f", "arguments": "{broken"}},
            [("assistant", "[call f] {broken")],
        ),
        ({"type": "custom_tool_call", "name": "f", "input": "go"}, [("assistant", "[call f] go")]),
        (
            {"type": "mcp_call", "name": "f", "arguments": '{"b": 1.50, "a": 2}', "output": "ok"},
            [("assistant", '[call f] {"a":2,"b":1.50}'), ("tool", "ok")],
        ),
        (
            {"type": "computer_call_output", "output": {"type": "computer_screenshot"}},
            [("tool", "[computer_screenshot]")],
        ),
        ({"type": "reasoning", "summary": []}, []),
        (
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "is_error": True, "content": [TEXT, IMAGE]},
                    TEXT,
                ],
            },
            [("tool", "[error] See\n[image]"), ("user", "See")],
        ),
        (
            {"role": "tool", "content": {"type": "refund", "id": 1}},
            [("tool", '{"type":"refund","id":1}')],
        ),
        ({"role": "tool", "content": ""}, [("tool", "")]),
    ],
)
def test_a_message_is_rendered_as_the_docs_say(message, said):
    assert read_messages([message]) == said


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Hi"},
        {"role": "customer", "content": "Hi"},
        {"role": "user", "contents": "Hi"},
        {"role": "user", "content": 7},
        {"role": "user", "content": [{"type": "text"}]},
        {"role": "assistant", "tool_calls": ["f"]},
    ],
)
def test_a_message_that_cannot_be_read_is_named(message):
    with pytest.raises(BadInput, match=r"`messages\.1`"):
        read_messages([{"role": "user", "content": "Hi"}, message])
