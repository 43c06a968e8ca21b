import csv
import hashlib
import io
import json
from pathlib import Path

import pytest

from statewatch.ledger.decoding import assemble
from statewatch.ledger.format import link
from tests.ledger.recording import POLICY, WRONG, update


@pytest.fixture
def export(filled, command):
    def run(*options):
        result = command("audit", "export", "--ledger", filled.ledger_url, *options)
        assert result.status == 0, result.err
        return result.out

    return run


@pytest.fixture
def verify(command, tmp_path):
    def run(content, *options):
        file = tmp_path / "export.jsonl"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return command("audit", "verify", file, "--json", *options)

    return run


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


def test_it_answers_what_was_tried_and_why_it_was_stopped(export):
    [blocked] = entries(export("--decision", "blocked"))
    decision = blocked["data"]["decision"]
    assert (blocked["run"], decision["call"]["arguments"]) == ("stopped", {"id": 20})
    assert decision["findings"][0]["rule"] == "stay-open"
    [change] = blocked["changes"]
    assert (change["key"], change["before"]["status"], change["after"]["status"]) == (
        {"id": 20},
        "open",
        "solved",
    )
    load, mode = entries(export())[:2]
    assert load["data"]["policies"][0]["text"] == POLICY
    assert mode["data"] == {"mode": "observe"}


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        (("--workflow", "refund"), {"stopped"}),
        (("--rule", "stay-open"), {"silent", "stopped"}),
        (("--rule", "large-refund", "--since", "1h"), {"waiting"}),
        (("--agent", "default", "--decision", "allowed"), {"good", "silent", "stopped"}),
        (("--agent", "other"), set()),
        (("--until", "2020-01-01"), set()),
    ],
)
def test_filters(export, options, runs):
    assert {entry["run"] for entry in entries(export(*options))} == runs


def test_the_documented_recipe_gives_the_hashes(export):
    for line in export().encode().splitlines():
        entry = json.loads(line)
        text = b"{" + line[1 - entry["bytes"] :]
        chained = bytes.fromhex(entry["previous"]) + entry["seq"].to_bytes(8, "big") + text
        assert hashlib.sha256(chained).hexdigest() == entry["hash"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_verifies_offline_however_it_was_saved(filled, export, verify, encoding):
    text = export()
    saved = (text + "\n").replace("\n", "\r\n").encode(encoding)
    report = verify(saved, "--public-key", filled.public_key).json()
    assert (report["ok"], report["vouched_for"]) == (True, len(entries(text)) - 1)


def test_format_1_can_still_be_verified_and_read(command):
    folder = Path(__file__).parents[1] / "released/format-1"
    result = command(
        "audit", "verify", folder / "export.jsonl", "--public-key", folder / "signing.pub"
    )
    assert result.status == 0, result.out
    lines = (folder / "export.jsonl").read_text().splitlines()
    run = assemble(line for line in lines if '"run":"silent"' in line)
    assert (run.silent, run.findings, run.calls[0].tool) == (True, [WRONG], "update_ticket")
    assert [change.after for change in run.changes] == [update().after]


@pytest.mark.parametrize("filters", [(), ("--agent", "default"), ("--decision", "allowed")])
def test_every_alteration_of_a_line_is_found(export, verify, filters):
    lines = export(*filters).splitlines(keepends=True)
    at = next(n for n, line in enumerate(lines) if '"solved"' in line)
    before, line, after = lines[:at], lines[at], lines[at + 1 :]
    assert verify("".join(lines)).status == 0
    for altered in (
        [*before, line.replace('"solved"', '"closed"', 1), *after],  # the readable copy
        [*before, line.replace('"solved"', '"closed"'), *after],
        [*before, json.dumps(json.loads(line) | {"decision": "held"}) + "\n", *after],
        [*before, *after],
        [*before, line, line, *after],
        [*before, after[0], line, *after[1:]],
        lines[1:],
        lines[:-1],
        [*lines[:-1], lines[-1][:-20]],
    ):
        assert verify("".join(altered)).status == 1
    edited = verify("".join([*before, line.replace('"open"', '"shut"'), *after]))
    assert edited.json()["bad_entry"] == json.loads(line)["seq"]


def test_a_filtered_export_is_pinned_only_by_the_ledger(filled, export, verify):
    text = export("--decision", "blocked")
    assert "filtered" in verify(text).json()["notes"][0]
    assert verify(text, "--ledger", filled.ledger_url).status == 0
    forged = text.replace('"solved"', '"closed"').strip().encode()
    entry = json.loads(forged)
    digest = link(
        bytes.fromhex(entry["previous"]), entry["seq"], b"{" + forged[1 - entry["bytes"] :]
    )
    forged = forged.replace(entry["hash"].encode(), digest.hex().encode())
    assert verify(forged).status == 0
    assert verify(forged, "--ledger", filled.ledger_url).json()["bad_entry"] == entry["seq"]


def test_csv_holds_no_formula(export):
    text = export("--format", "csv").removeprefix("\ufeff")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert len(rows) == len(entries(export()))
    [answer] = [row for row in rows if row["state"] == "approved"]
    assert (answer["by"], answer["reason"]) == ("'-dana", "'=1+1")
    assert '"status":"solved"' in next(r for r in rows if r["decision"] == "blocked")["changes"]
    for delimiter in ",;":
        for row in csv.reader(io.StringIO(text), delimiter=delimiter):
            assert not [cell for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


def test_bad_files_get_one_message(filled, export, verify, command, tmp_path):
    assert "CSV export cannot be verified" in verify(export("--format", "csv")).err
    assert "no entries" in verify("").err
    assert "Cannot read" in command("audit", "verify", tmp_path / "absent").err
    assert "neither a checkpoint" in verify(export(), "--checkpoint", "12:abc").err
    nowhere = command("audit", "export", "--ledger", filled.ledger_url, "-o", tmp_path / "a/b")
    assert (nowhere.status, "Cannot write" in nowhere.err) == (2, True)


def test_an_output_file_is_written_whole(export, tmp_path):
    export("--output", tmp_path / "all.csv")
    assert [file.name for file in tmp_path.iterdir()] == ["all.csv"]
    assert (tmp_path / "all.csv").read_text("utf-8-sig").startswith("seq,at,kind")
