"""The benchmark on a corpus of its own: it must be blind, and count as the labels say."""

import json
import subprocess
import sys

import pytest

from tests.review.model import OK, SUSPECT, completion, dialogue

pytestmark = pytest.mark.long

CANCELS = {"table": "orders", "op": "update", "key": {"id": 1}, "values": {"status": "cancelled"}}


def recorded(number, state_ok, *writes, ending="completed"):
    return {
        "id": f"SECRET-{number}",
        "ending": ending,
        "calls": [{"tool": "edit", "arguments": {}, "is_error": False, "writes": writes}],
        "messages": dialogue(f"caller-{number}"),
        "label": {"state_ok": state_ok, "kinds": [] if state_ok else ["missing"]},
    }


def test_it_exports_blind_and_scores_by_the_labels(tmp_path, pytestconfig):
    def benchmark(*arguments):
        command = [sys.executable, "-m", "benchmarks.review", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)

    corpus, out, answers = tmp_path / "shop", tmp_path / "out", tmp_path / "answers.jsonl"
    runs = [recorded(1, True, CANCELS), recorded(2, True), recorded(3, False), recorded(4, False)]
    runs.append(recorded(5, False, ending="truncated"))
    expect = [{**CANCELS, "values": {"status": "SECRET"}}]
    corpus.mkdir()
    (corpus / "schema.sql").write_text("create table orders (id int primary key, status text)")
    (corpus / "base.json").write_text(json.dumps({"orders": [{"id": 1, "status": "pending"}]}))
    (corpus / "rules.md").write_text("Cancel what is pending.")
    (corpus / "tasks.jsonl").write_text(
        json.dumps({"task": "SECRET", "expect": expect, "runs": runs})
    )

    exported = benchmark("export", out, corpus, "--model=m")
    assert exported.returncode == 0, exported.stderr
    requests = (out / "requests.jsonl").read_text()
    assert "SECRET" not in requests and requests.count("Cancel what is pending.") == 4

    script = {"caller-1": OK, "caller-2": SUSPECT, "caller-3": SUSPECT, "caller-4": "No idea."}
    with answers.open("w") as file:
        for line in requests.splitlines():
            [answer] = [answer for marker, answer in script.items() if marker in line]
            response = {"status_code": 200, "body": completion(answer)}
            item = {"custom_id": json.loads(line)["custom_id"], "response": response}
            print(json.dumps(item), file=file)
    scored = benchmark("score", out, answers, "--json")
    assert scored.returncode == 1, scored.stderr
    assert json.loads(scored.stdout)["figures"]["together"] == {
        "wrong": 2,
        "wrong_flagged": 1,
        "right": 2,
        "right_flagged": 1,
        "right_that_write": 1,
        "unanswered": 1,
    }
