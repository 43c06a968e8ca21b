"""The replay on a corpus of its own: it must be able to fail."""

import gzip
import json
import subprocess
import sys

import psycopg
import pytest

from benchmarks.corpus import read_corpus
from benchmarks.tables import Tables
from statewatch.core.errors import BadInput

SCHEMA = (
    'create table "Odd 100%" (id int primary key, "order" text, seen text not null, tags text[])'
)
BASE = {"Odd 100%": [{"id": 1, "order": "open", "seen": "once", "tags": ["a"]}]}


def effect(op, key, **values):
    return {"table": "Odd 100%", "op": op, "key": {"id": key}, "values": values}


def recorded(name, kinds, *writes):
    call = {"tool": "edit", "arguments": {}, "is_error": False, "writes": writes}
    label = {"state_ok": not kinds, "kinds": kinds}
    return {"id": name, "ending": "completed", "calls": [call], "label": label}


UPSERTS = {"task": "t", "expect": [], "runs": [recorded("r", [], effect("upsert", 1))]}


@pytest.fixture
def folder(tmp_path):
    runs = [
        recorded("right one", [], effect("update", 1, order="shut", seen="now")),
        recorded("deletes", ["extra", "missing"], effect("delete", 1)),
        recorded(
            "mislabelled",
            [],
            effect("update", 1, order="lost"),
            effect("insert", 2, tags=[], seen=""),
        ),
    ]
    task = {"task": "t", "ignore": ["Odd 100%.seen"], "runs": runs}
    task["expect"] = [effect("update", 1, order="shut")]
    (tmp_path / "schema.sql").write_text(SCHEMA)
    (tmp_path / "base.json.gz").write_bytes(gzip.compress(json.dumps(BASE).encode()))
    (tmp_path / "tasks.jsonl").write_text("\ufeff" + json.dumps(task) + "\r\n\r\n")
    return tmp_path


@pytest.mark.long
def test_it_reports_the_run_that_differs_from_its_label(folder, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.replay", folder, "--per-run"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.returncode == 1, done.stderr
    said = " ".join(done.stdout.split())
    assert "mislabelled: judged ('fail', ['extra', 'wrong']), labelled ('pass', [])" in said
    assert "mislabelled: left the wrong rows in Odd 100%" in said
    assert "/metrics shows" in said
    assert "2 of 3 runs" in said
    assert "3/3" in done.stderr


def test_the_table_check_sees_any_difference(folder, make_app):
    app = make_app(SCHEMA, install=False)
    with psycopg.connect(app.superuser_url, autocommit=True) as admin:
        tables = Tables(admin, *read_corpus(folder))
        app.sql("""update "Odd 100%" set "order" = 'shut', seen = 'now'""")
        shut = [effect("update", 1, order="shut")]
        assert tables.differing(shut, ["*.seen"]) == []
        assert tables.differing(shut) == tables.differing() == ["Odd 100%"]
        tables.undo(shut)
        assert tables.differing() == []
        assert tables.differing([effect("insert", 2, order="new")], ["*.seen"]) == ["Odd 100%"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tasks.jsonl", b"\n{", "line 2 is not JSON"),
        ("tasks.jsonl", b'{"task": "t", "expect": []}', "no valid `runs`"),
        ("tasks.jsonl", b"\n", "holds no tasks"),
        ("tasks.jsonl", json.dumps(UPSERTS).encode(), "must be insert, update or delete"),
        ("base.json.gz", b"plain", "Cannot read"),
        ("base.json.gz", None, "neither base.json nor base.json.gz"),
        ("tasks.jsonl", None, "holds no recorded runs"),
    ],
)
def test_a_broken_corpus_gets_one_message(folder, name, content, words):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(BadInput, match=words):
        read_corpus(folder)


@pytest.mark.long
def test_standing_policies_are_counted_by_label(folder, pytestconfig):
    policy = {"version": 1, "name": "kept", "mode": "enforce"}
    policy["require"] = [{"name": "stays", "table": "*", "op": "delete", "check": "false"}]
    (folder / "policy.yaml").write_text(json.dumps(policy))
    command = [sys.executable, "benchmarks/replay.py", folder, "--policies", folder / "policy.yaml"]
    said = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert "Of 1 runs labelled wrong, 1 were blocked or flagged and 0 could" in said
    assert "Of 2 runs labelled right, 0 were blocked or flagged and 0 could" in said


def test_tasks_can_be_skipped(folder):
    assert read_corpus(folder, ["t"])[0].run_count == 0
    with pytest.raises(BadInput, match="no task u"):
        read_corpus(folder, ["u"])
