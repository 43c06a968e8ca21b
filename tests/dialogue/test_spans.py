import gzip
import os
import subprocess
import time

import pytest

from tests.dialogue.support import (
    ROOT,
    assistant,
    export,
    open_in_trace,
    recorded,
    span,
    texts,
    user,
)
from tests.support.sidecar import eventually

FIRST = ([user("Refund me.")], [assistant("Sure?")])
SECOND = ([*FIRST[0], *FIRST[1], user("Yes.")], [assistant("You get $5.")])
WHOLE = ["Refund me.", "Sure?", "Yes.", "You get $5."]


def test_spans_out_of_order_and_twice_are_judged_and_recorded_once(desk):
    run, trace = open_in_trace(desk)
    export(desk, span(trace, 2, *SECOND), span("f" * 32, 3, [user("Not ours")], []))
    export(desk, span(trace, 1, *FIRST), span(trace, 2, *SECOND))
    ended = desk.finish(run)
    assert (texts(ended), ended["verdict"]) == (WHOLE, "fail")
    assert [each.text for each in recorded(desk.app, run).messages] == WHOLE


def test_late_spans_are_kept_but_their_absence_was_no_pass(desk):
    run, trace = open_in_trace(desk)
    ended = desk.finish(run)
    assert ended["verdict"] == "error"
    assert "no dialogue has come" in ended["errors"][0]["message"]
    export(desk, span(trace, 2, *SECOND))
    export(desk, span(trace, 1, *FIRST))
    assert texts(desk.get(run)) == WHOLE
    eventually(lambda: len({each.span for each in recorded(desk.app, run).messages}) == 2)
    stored = recorded(desk.app, run)
    assert [(each.text, each.late) for each in stored.messages] == [(text, True) for text in WHOLE]
    assert stored.verdict == "error"


@pytest.mark.parametrize(
    "flaw",
    [
        {"droppedAttributesCount": 3},
        {"attributes": {"gen_ai.output.messages": '[{"role": "assis'}},
    ],
)
def test_an_incomplete_span_is_no_pass(desk, flaw):
    run, trace = open_in_trace(desk)
    export(desk, span(trace, 1, *FIRST), span(trace, 2, *FIRST, **flaw))
    ended = desk.finish(run)
    assert (ended["verdict"], ended["dialogue_cut"]) == ("error", True)


def test_spans_that_stop_at_a_call_are_no_pass(desk):
    run, trace = open_in_trace(desk)
    export(desk, span(trace, 1, FIRST[0], [{"type": "function_call", "name": "refund"}]))
    desk.post(f"/v1/runs/{run}/calls", tool="refund")
    desk.post(f"/v1/runs/{run}/calls/c-1/finish", is_error=False)
    assert "flush the spans" in desk.finish(run)["errors"][0]["message"]


def test_runs_of_one_trace_get_their_own_spans(desk):
    earlier, trace = open_in_trace(desk)
    during_earlier = time.time_ns()
    desk.finish(earlier)
    later, _ = open_in_trace(desk, trace)
    export(
        desk,
        span(trace, during_earlier, [user("A")], []),
        span(trace, time.time_ns(), [user("B")], []),
    )
    beside, _ = open_in_trace(desk, trace)
    export(desk, span(trace, time.time_ns(), [user("C")], [], {"statewatch.run": beside}))
    export(desk, span(trace, time.time_ns(), [user("Whose?")], []))
    assert [texts(desk.get(run)) for run in (earlier, later, beside)] == [["A"], ["B"], ["C"]]
    assert desk.finish(later)["verdict"] == "error"


@pytest.mark.parametrize(
    ("kind", "encoding", "body", "status"),
    [
        ("application/x-protobuf", "identity", b"", 200),
        ("application/json; charset=utf-8", "gzip", gzip.compress(b"{}"), 200),
        ("application/x-protobuf", "identity", b"\xff\xff", 400),
        ("application/json", "identity", b'{"resourceSpans": [1]}', 400),
        ("application/json", "gzip", b"{}", 400),
        ("application/json", "gzip", gzip.compress(b" " * 100_000), 413),
        ("text/plain", "identity", b"{}", 415),
    ],
    ids=range(7),
)
def test_each_body_gets_its_status(desk, kind, encoding, body, status):
    headers = {"Content-Type": kind, "Content-Encoding": encoding}
    assert desk.http.post("/v1/traces", content=body, headers=headers).status_code == status


@pytest.mark.programs
@pytest.mark.parametrize(
    ("instrumentation", "capture", "apis"),
    [
        ("none", "", "chat responses anthropic"),
        ("genai", "span_only", "chat responses anthropic"),
        ("openinference", "", "chat responses anthropic"),
        ("openai-v2", "true", "chat"),
        ("genai", "event_only", "chat responses anthropic"),
        ("genai", "span_and_event", "chat"),
        ("openai-v2", "false", "chat"),
    ],
)
@pytest.mark.long
def test_the_real_sdks_and_instrumentation_give_one_dialogue(desk, instrumentation, capture, apis):
    python = ROOT / ".tools/genai/bin/python"
    subprocess.run(["bash", "tools/install-genai.sh"], cwd=ROOT, check=True)
    command = [python, ROOT / "tests/dialogue/traced_agent.py", desk.url, instrumentation]
    env = os.environ | {
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": capture,
        "no_proxy": "*",
        "PYTHONDONTWRITEBYTECODE": "",  # the SDKs take many seconds to compile
    }
    done = subprocess.run([*command, *apis.split()], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = [
        ("system", "Be brief."),
        ("user", "Refund order 7."),
        ("assistant", "Let me look."),
        ("assistant", '[call find] {"id":7}'),
        ("tool", '{"total": 12.50}'),
        ("assistant", "I refunded $12.50."),
        ("user", "Thanks!"),
        ("assistant", "Bye."),
    ]
    for api, run in zip(apis.split(), map(desk.get, done.stdout.split()), strict=True):
        found = ([(each["role"], each["text"]) for each in run["messages"]], run["verdict"])
        assert found == (([], "error") if capture == "false" else (said, "fail")), api
