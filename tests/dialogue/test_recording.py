"""What of a dialogue reaches the ledger."""

import pytest

from statewatch.core.model import Utterance
from statewatch.core.redaction import is_redacted
from statewatch.ledger import reading

SCHEMA = "create table customers (id int primary key, email text)"
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
CHAT = [
    {"role": "user", "content": "redacted: I am ada@example.org"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "ada@example.org"},
    {"role": "assistant", "content": "Done."},
]


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


def recorded(app, run):
    with reading.connect(app.ledger_url) as connection:
        return reading.load_run(connection, run)


def test_messages_are_appended_and_come_back_from_the_ledger(app, serve):
    sidecar = serve(app)
    run = sidecar.open()
    sidecar.post(f"/v1/runs/{run}/messages", messages=CHAT[:2])
    sidecar.finish(run, messages=CHAT[2:])
    assert len(sidecar.finish(run, messages=CHAT[2:])["messages"]) == 4  # a retry adds nothing
    assert recorded(app, run).messages == [
        Utterance(1, "user", "redacted: I am ada@example.org"),
        Utterance(2, "assistant", '[call find] {"id":7}'),
        Utterance(3, "tool", "ada@example.org"),
        Utterance(4, "assistant", "Done."),
    ]
    assert sidecar.http.post(f"/v1/runs/{run}/messages", json={"messages": CHAT}).status_code == 409


def test_a_redacted_value_that_is_quoted_reaches_neither_ledger_nor_answer(make_app, serve):
    app = make_app(SCHEMA)
    sidecar = serve(app, redact={"key": "k" * 32, "columns": ["customers.email"]})
    run = sidecar.open()
    assert "ada@" not in str(sidecar.finish(run, messages=CHAT))
    assert [is_redacted(each.text) for each in recorded(app, run).messages] == [True] * 4
    assert "ada@" not in str(app.sql("select body from statewatch.entries"))
