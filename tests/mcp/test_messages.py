import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from statewatch.mcp.framing import Events, EventTooLarge, Lines, Overlong, StreamEvent
from statewatch.mcp.messages import (
    Malformed,
    encode,
    find_id,
    header_text,
    header_value,
    read_from_client,
)

ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"])) | st.just("lone \ud800")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(2**70) | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(JSON)
def test_encoding_changes_no_value_and_gives_one_line(value):
    assert json.loads(encode(value)) == value
    assert len(encode(value).splitlines()) == 1


@pytest.mark.parametrize(
    "neighbour", ["1", "123456789012345678901234567890", "[" * 300 + "]" * 300]
)
def test_fractions_keep_their_digits(neighbour):
    raw = f'{{"method":"x","params":[0.10000000000000000000001,25.00,{neighbour}]}}'.encode()
    assert read_from_client(raw)["params"][0] == Decimal("0.10000000000000000000001")
    assert encode(read_from_client(raw)) == raw


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"\xff",
        b"[" * 100_000,
        b'{"id":1,"method":"x","params":NaN}',
        b'{"id":1,"method":"x","params":1e9999999999999999999}',
        '{"id":1,"method":"ping"}'.encode("utf-16"),
        b'{"id":1}',
        b'{"id":true,"method":"ping"}',
        b'{"id":1,"method":["tools/call"]}',
        b'{"id":1,"method":"tools/call"}',
        b'{"id":1,"method":"tools/call","params":{"name":"a","arguments":"{}"}}',
    ],
    ids=lambda raw: repr(raw[:50]),
)
def test_what_is_no_message_is_refused(raw):
    with pytest.raises(Malformed) as refused:
        read_from_client(raw)
    assert refused.value.reply.status == 400


@pytest.mark.parametrize(
    ("line", "id"),
    [
        (b'{"jsonrpc": "2.0", "id": 7, "result": {"id": 8}}', 7),
        (b'{"method":"tools/call","params":{"id":8},"jsonrpc":"2.0","id":"a\\"b"}', 'a"b'),
        (b'{"result":{},"id":7,"jsonrpc":"2.0"}', 7),
        (b'{"method":"notifications/message","params":{"id":8}}', None),
    ],
)
def test_the_id_of_an_overlong_line_is_never_a_nested_one(line, id):
    assert find_id(line, line) == id


@given(st.text())
def test_a_tool_name_survives_its_header(name):
    assert header_value(name).isascii()
    assert header_text(header_value(name)) == name


def fed(parser, stream, size):
    pieces = [stream[at : at + size] for at in range(0, len(stream), size)]
    return [item for piece in pieces for item in parser.feed(piece)]


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_lines_do_not_depend_on_how_the_bytes_arrive(size):
    stream = b"one\r\n\n" + b"a" * 2000 + b"\n<" + b"b" * 3000 + b">\ntwo\n"
    overlong = Overlong(b"<" + b"b" * 1023, b"b" * 1023 + b">")
    assert fed(Lines(2000), stream, size) == [b"one", b"a" * 2000, overlong, b"two"]


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_events_do_not_depend_on_how_the_bytes_arrive(size, end):
    stream = b": hello\n\nid: 4\nretry: 250\ndata: a\ndata:b\n\n".replace(b"\n", end)
    events = [event[1:] for event in fed(Events(100), stream, size)]
    assert events == [(b"", None, None), (b"a\nb", b"4", 0.25)]


def test_an_event_may_be_as_large_as_the_limit():
    assert fed(Events(5000), StreamEvent.of(b"x" * 5000).raw, 100)[0].data == b"x" * 5000
    for stream in (StreamEvent.of(b"x" * 5001).raw, b"data: " + b"x" * 9000):
        with pytest.raises(EventTooLarge):
            fed(Events(5000), stream, 100)
