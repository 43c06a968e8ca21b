import json

import pytest

from statewatch.core.errors import BadInput
from statewatch.review.batch import read_answers
from tests.review.model import OK, SCHEMA, SUSPECT, completion, dialogue
from tests.support.sidecar import eventually, statewatch


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA))


def answer(run, body, status=200):
    return json.dumps({"custom_id": run, "response": {"status_code": status, "body": body}})


def test_a_batch_from_export_to_pruning(sidecar, tmp_path):
    def command(*words):
        return statewatch(*words, "--ledger", sidecar.app.ledger_url)

    def exported(*flags):
        printed = command("review", "export", "--model=m", f"--instructions={rules}", *flags).stdout
        return {each["custom_id"]: each for each in map(json.loads, printed.splitlines())}

    def imported(*lines):
        (tmp_path / "answers.jsonl").write_text("\n".join(lines))
        done = command("review", "import", tmp_path / "answers.jsonl", "--json")
        return done.returncode, json.loads(done.stdout)

    def listed(review):
        printed = command("runs", "list", "--review", review, "--json").stdout
        return {run["id"] for run in json.loads(printed)}

    rules = tmp_path / "rules.md"
    rules.write_text("Cancel only pending orders.")
    sidecar.post(f"/v1/runs/{sidecar.open(id='open')}/messages", messages=dialogue())
    sidecar.finish(sidecar.open(id="mute"))
    for number, run in enumerate(("right", "wrong", "failed", "expired"), 1):
        with sidecar.connect(sidecar.open(id=run)) as tool:
            tool.execute("update orders set status = 'cancelled' where id = %s", [number])
        sidecar.finish(run, messages=dialogue())

    requests = eventually(lambda: (found := exported()) and "expired" in found and found)
    assert set(requests) == {"right", "wrong", "failed", "expired"}
    request = requests["right"]
    system, user = (message["content"] for message in request["body"]["messages"])
    assert (request["method"], request["url"]) == ("POST", "/v1/chat/completions")
    assert system.endswith("Cancel only pending orders.") and "| orders, refunds\n" in user
    assert 'status: "pending" -> "cancelled"' in user and "| Please cancel my order." in user

    lines = [
        answer("right", completion(OK)),
        answer("wrong", completion(SUSPECT)),
        answer("failed", completion(OK), 500),
        json.dumps({"custom_id": "expired", "response": None, "error": {"code": "batch_expired"}}),
    ]
    status, report = imported(*lines, "{", answer("unheard-of", completion(OK)))
    assert (status, report["ok"], report["suspect"], report["error"]) == (1, 1, 1, 2)
    assert [problem[:6] for problem in report["problems"]] == ["Line 5", "Line 6"]
    status, report = imported(*lines, answer("wrong", None, 500))
    assert (status, report["unchanged"]) == (0, 5)

    shown = json.loads(command("runs", "show", "wrong", "--json").stdout)
    assert shown["review"] == sidecar.get("wrong")["review"]
    assert shown["verdict"] == "unchecked"
    expected = {"verdict": "suspect", "p_wrong": 0.9, "model": "judge-1", "prompt_version": 2}
    assert expected.items() <= shown["review"].items()
    assert "missing orders: The order" in command("runs", "show", "wrong").stdout
    assert (exported(), set(exported("--again"))) == ({}, {"failed", "expired"})

    imported(answer("failed", completion(SUSPECT)))
    assert (listed("suspect"), listed("error")) == ({"wrong", "failed"}, {"expired"})
    assert listed("none") == {"open", "mute"}
    assert command("audit", "verify").returncode == 0

    sidecar.finish("open")
    eventually(lambda: "open" in exported())
    sidecar.app.sql("select statewatch.prune(now(), false)")
    assert sidecar.app.sql("select from statewatch.entries where kind = 'review'") == []


def test_review_is_off_unless_it_is_configured(sidecar):
    run = sidecar.finish(sidecar.open(), messages=dialogue())
    refused = sidecar.http.post(f"/v1/runs/{run['id']}/review")
    assert (run["review"], refused.status_code) == (None, 409) and "review.url" in refused.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_answers_are_read_as_shells_save_them(encoding):
    text = answer("a", "SEP").replace("SEP", "\u2028") + "\r\n\r\n" + answer("b", None) + "\r\n"
    answers, problems = read_answers(text.encode(encoding), "file")
    assert ([(each.line, each.run_id) for each in answers], problems) == ([(1, "a"), (3, "b")], [])


@pytest.mark.parametrize("status", [200, 200.0, "200"])
def test_a_status_is_read_however_it_is_spelt(status):
    assert read_answers(answer("a", None, status).encode(), "file")[0][0].status == 200


def test_an_empty_file_is_named_as_such():
    with pytest.raises(BadInput, match="It is empty"):
        read_answers(b"\n", "file")


def test_the_requests_are_not_taken_for_the_answers():
    with pytest.raises(BadInput, match="Line 1 is a request"):
        read_answers(b'{"custom_id": "a", "method": "POST", "body": {}}', "file")
