import pytest

from tests.dialogue.support import POLICY, SCHEMA, assistant, export, open_in_trace, span, user

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


def test_the_run_page_has_the_dialogue_as_text_and_marks_what_came_late(app, serve_module, reader):
    sidecar = serve_module(app, POLICY, record_results=True)
    run, trace = open_in_trace(sidecar)
    said = [
        {"role": "system", "content": "Refund what is owed. " * 30},
        user(f"My lamp came broken.\n{MARKUP} {'w' * 120}"),
        {"type": "function_call", "name": "refund", "arguments": '{"amount": 40}'},
        {"role": "tool", "content": '{"refunded": 40}'},
        assistant("I refunded $45."),
    ]
    sidecar.post(f"/v1/runs/{run}/calls", tool="refund", arguments={"amount": 40})
    with sidecar.connect(run) as connection:
        connection.execute("insert into refunds (amount) values (40)")
    sidecar.post(f"/v1/runs/{run}/calls/c-1/finish", is_error=False, result={"note": MARKUP})
    export(sidecar, span(trace, 1, said[:-1], said[-1:]))
    sidecar.finish(run)
    export(sidecar, span(trace, 2, [*said, user("Thanks.")], [assistant("Bye.")]))
    sidecar.stop()

    words = reader.read(f"/runs/{run}")
    assert words.count(MARKUP) == 2
    assert "<img src=x" not in reader.get(f"/runs/{run}").text
    assert "assistant I refunded $45. user late Thanks. assistant late Bye." in words
    assert "came after the verdict" in words
