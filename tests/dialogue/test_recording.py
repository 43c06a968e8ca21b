"""What of a dialogue reaches the ledger."""

from statewatch.core.model import Utterance
from statewatch.core.redaction import is_redacted
from tests.dialogue.support import (
    POLICY,
    SCHEMA,
    assistant,
    export,
    open_in_trace,
    recorded,
    span,
    user,
)
from tests.support.sidecar import eventually, statewatch

CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
CHAT = [
    {"role": "user", "content": "redacted: I am ada@example.org"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "ada@example.org"},
    {"role": "assistant", "content": "Done."},
]


def test_messages_are_appended_and_come_back_from_the_ledger(desk):
    run = desk.open()
    desk.post(f"/v1/runs/{run}/messages", messages=CHAT[:2])
    desk.finish(run, messages=CHAT[2:])
    assert len(desk.finish(run, messages=CHAT[2:])["messages"]) == 4  # a retry adds nothing
    assert recorded(desk.app, run).messages == [
        Utterance(1, "user", "redacted: I am ada@example.org"),
        Utterance(2, "assistant", '[call find] {"id":7}'),
        Utterance(3, "tool", "ada@example.org"),
        Utterance(4, "assistant", "Done."),
    ]
    assert desk.http.post(f"/v1/runs/{run}/messages", json={"messages": CHAT}).status_code == 409


def test_commands_show_and_export_the_dialogue_and_prune_it(desk):
    run, ledger = desk.open(), ("--ledger", desk.app.ledger_url)
    desk.finish(run, messages=[user("Hello\n\x1b[31mthere")])
    shown = statewatch("runs", "show", run, *ledger, check=True).stdout
    assert "Dialogue\n  user      Hello\\n\\x1b[31mthere" in shown
    for form in ("jsonl", "csv"):
        assert "Hello" in statewatch("audit", "export", "--format", form, *ledger).stdout
    desk.app.sql("select statewatch.prune(now(), false)")
    assert "Hello" not in str(desk.app.sql("select body from statewatch.entries"))
    statewatch("audit", "verify", *ledger, check=True)


def test_a_redacted_value_that_is_quoted_reaches_neither_ledger_nor_answer(make_app, serve):
    app, redact = make_app(SCHEMA), {"key": "k" * 32, "columns": ["customers.email"]}
    quoting = """
version: 1
name: quoting
require:
  - {at: end, for_each: {query: select text from run.messages}, check: "false"}
  - {at: end, check: "exists (select from run.messages where text::int = 1)"}
"""
    sidecar = serve(app, POLICY, quoting, redact=redact, record_results=True)
    run, trace = open_in_trace(sidecar)
    sidecar.post(f"/v1/runs/{run}/calls", tool="find")
    result = {"ada@example.org": "ada@example.org"}
    sidecar.post(f"/v1/runs/{run}/calls/c-1/finish", is_error=False, result=result)
    export(sidecar, span(trace, 1, CHAT[:3], [assistant("You get $5.")]))
    ended = sidecar.finish(run)
    assert ended["verdict"] == "fail"  # the rule read the real text
    assert "ada@" not in str(ended)

    # Another sidecar has only the hashes, and still tells the history from what is new.
    other = serve(app, redact=redact)
    history = [*CHAT[:3], assistant("You get $5."), user("ada@example.org thanks you")]
    export(other, span(trace, 2, history, [assistant("Bye.")], {"statewatch.run": run}))
    eventually(lambda: len(recorded(app, run).messages) > 4)
    stored = recorded(app, run)
    assert [each.late for each in stored.messages] == [False] * 4 + [True] * 2
    assert all(is_redacted(each.text) for each in stored.messages)
    assert is_redacted(stored.calls[0].result)
    assert "ada@" not in str(app.sql("select body from statewatch.entries")) + sidecar.log()


def test_a_dead_sidecars_run_is_judged_with_its_dialogue(make_app, serve):
    app = make_app(SCHEMA)
    dying = serve(app, POLICY, limits={"lease_seconds": 2})
    run, mute = dying.open(), dying.open()
    dying.post(f"/v1/runs/{run}/messages", messages=[assistant("You get $5.")])
    dying.process.kill()
    serve(app, POLICY, limits={"lease_seconds": 2})
    assert eventually(lambda: recorded(app, run).verdict) == "fail"
    assert eventually(lambda: recorded(app, mute).verdict) == "error"
