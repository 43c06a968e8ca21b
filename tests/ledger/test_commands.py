from datetime import UTC, datetime, timedelta

import pytest

from statewatch.core.errors import BadInput
from statewatch.core.model import now
from statewatch.ledger import reading
from statewatch.ledger.status import chain_status
from statewatch.ledger.times import parse_time
from tests.ledger.recording import WRONG, decide, end, new_call, new_run, update
from tests.support.sidecar import statewatch


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ((), ["waiting", "stopped", "silent", "good"]),
        (("--silent",), ["silent"]),
        (("--rule", "stay-open"), ["stopped", "silent"]),
        (("--rule", "large-refund"), ["waiting"]),
        (("--workflow", "refund"), ["stopped"]),
        (("--verdict", "pass", "--since", "1h"), ["stopped", "good"]),
        (("--since", "2999-01-01"), []),
        (("--agent", "'; drop table x; --"), []),
        (("--limit", "2"), ["waiting", "stopped"]),
    ],
)
def test_runs_list(filled, command, options, ids):
    listing = ("runs", "list", "--ledger", filled.ledger_url, *options)
    assert [run["id"] for run in command(*listing, "--json").json()] == ids
    assert [line.split()[0] for line in command(*listing).out.splitlines()[1:]] == ids


def test_runs_show(filled):
    shown = statewatch("runs", "show", "silent", env={"STATEWATCH_LEDGER": filled.ledger_url})
    assert shown.stdout.startswith("Run silent: fail (silent)\n")
    assert "wrong support/stay-open: The ticket must stay open." in shown.stdout
    assert '  update tickets id=20\n    status  "open" -> "solved"\n' in shown.stdout
    assert "email" not in shown.stdout


def test_pages_follow_each_other(filled):
    with reading.connect(filled.ledger_url) as connection:
        first = reading.list_runs(connection, limit=2)
        rest = reading.list_runs(connection, before=(first[-1].ended_at, first[-1].seq))
        assert rest and first + rest == reading.list_runs(connection)
        assert (first[1].broken, first[1].records, first[1].calls) == (["support/stay-open"], 1, 1)
        status = chain_status(connection)
        assert (status.signed_seq, status.unsealed) == (status.seq - 1, 0)


def test_the_agents_text_cannot_steer_the_terminal(app, store, command):
    text = "\x1b[2J\x9b\n\u202e[bold]"
    run = new_run(text, text, task=text, params={text: text})
    store.open_run(run)
    store.note_call(run, new_call(run, text, {text: text}))
    store.note_decision(run, decide(run, "blocked", [update(new=text)], findings=[WRONG]))
    store.note_end(end(run))
    store.flush()
    for arguments in (["list"], ["show", text]):
        out = command("runs", *arguments, "--ledger", app.ledger_url).out
        assert "\\x1b[2J\\x9b\\n\\u202e[bold]" in out
        assert out.replace("\n", "").isprintable()


def test_bad_input_gets_one_message(filled, make_app, command):
    for arguments, words in [
        (("show", "absent", "--ledger", filled.ledger_url), "no run 'absent'"),
        (("list", "--since", "01/02/2026", "--ledger", filled.ledger_url), "Cannot read the time"),
        (("list", "--ledger", make_app(install=False).owner_url), "statewatch init"),
        (("list", "--ledger", filled.agent_url), "URL of statewatch_ledger"),
        (("list", "--ledger", filled.ledger_url.replace("test-", "s3cret")), "Cannot connect"),
    ]:
        result = command("runs", *arguments)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert words in result.err
        assert "s3cret" not in result.err


def test_times():
    assert abs(now() - parse_time("1.5 days") - timedelta(hours=36)) < timedelta(minutes=1)
    for text in ("2026-03-01", "2026-03-01 01:00+01:00", "2026-03-01t00:00:00z"):
        assert parse_time(text) == datetime(2026, 3, 1, tzinfo=UTC)
    for text in ("", "30", "3M", "1y", "9" * 30 + "d", "-1h"):
        with pytest.raises(BadInput):
            parse_time(text)
