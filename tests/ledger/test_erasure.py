import json
import re
from dataclasses import replace

import psycopg
import pytest

from statewatch.core.model import (
    Approval,
    ApprovalNeed,
    Finding,
    IntentList,
    Review,
    RunWarning,
    Suspicion,
    Unjudged,
    Utterance,
    now,
)
from statewatch.ledger import approvals, reading, resolutions, reviews
from statewatch.ledger.checkpoints import write_key_pair
from statewatch.ledger.format import head_of, link
from statewatch.policy import parse_policies
from tests.ledger.recording import (
    POLICY,
    decide,
    end,
    new_call,
    new_run,
    update,
)
from tests.released.shop import dump

MARK = "Zelda"
ODD = 'd\\u0041 "na", "tables": \x7fu \x7fdel \\\\ \x01\n é😀'
ADDED_BY_ERASING = {"format", "erased", "erasure", "counts"}
SAMPLED = "select 1 from pg_stats where concat(histogram_bounds, most_common_vals) ~ %s"
FOUND = Finding(
    "wrong", "support", "stay-open", MARK, "tickets", {"id": MARK}, "status", MARK, MARK
)
UNJUDGED = Unjudged(MARK, "support", "stay-open", "22P02", MARK)


def record_marked_run(store):
    """With the marker wherever a run can hold anything of a person's."""
    run = new_run("marked", params={MARK: MARK}, metadata={MARK: MARK}, task="t", per_run=True)
    run.request, run.policies = {"expect": [{"values": {"status": MARK}}]}, ["support"]
    store.open_run(run)
    run.intent_lists = [IntentList([{"workflow": "support", "params": {"who": MARK}}])]
    store.note_params(run)
    run.messages = [Utterance(1, "user", MARK)]
    store.note_messages(run, 0)
    said = {"error": MARK, "refusal": MARK, "result": MARK, "result_kept": True}
    call = new_call(run, arguments={MARK: MARK}, findings=[FOUND], **said)
    long = replace(update(), before=("7", "a", "1", MARK * 999), after=("7", "b", "1", MARK * 999))
    rows = [update(MARK, f"{MARK}2", key=MARK), long]
    needs = [ApprovalNeed("support", rule, MARK, MARK) for rule in ("answered", "waiting")]
    held = decide(run, "held", rows, findings=[FOUND], errors=[UNJUDGED], needs=needs, told=MARK)
    answered, _ = store.claim_approvals(run, held, needs)
    met = [Approval(answered.id, "support", "answered", "denied", MARK)]
    store.note_decision(run, replace(held, approvals=met, statements=[f"select {MARK}"]))
    store.note_decision(run, kept := decide(run, changes=rows))
    store.note_call(run, call)
    run.reply, run.errors, run.committed = MARK, [UNJUDGED], True
    run.warnings = [RunWarning("gate_unused", MARK, "desk")]
    store.flush()
    store.commit(end(run, [FOUND]), kept, ended=True)
    with reading.connect(store.app.ledger_url) as connection:
        approvals.decide(connection, answered.id, approve=True, by=ODD, reason=MARK)
        suspicion = Suspicion("wrong", MARK, MARK, MARK)
        reviews.record(connection, run.id, Review("suspect", "m", 1, 0.9, [suspicion], MARK))
        resolutions.resolve(connection, run.id, "fixed", by="dana", reason=MARK)
    spender = new_run("spender")
    store.open_run(spender)
    store.claim_approvals(spender, decide(spender, "held"), needs[:1])
    store.note_end(end(spender))
    for junk in (f'"run":"marked" {MARK}', json.dumps(newer_entry(), separators=(",", ":"))):
        store.app.sql("select statewatch.append_evidence(%s)", [junk.encode()])


def newer_entry():
    head = {"format": 1, "at": now().isoformat(), "kind": "novel", "run": "marked", "new": MARK}
    return head | {"data": {"new": MARK}}


@pytest.fixture
def marked(app, tmp_path, start):
    """A signed ledger with that run between two others."""
    app.public_key = write_key_pair(tmp_path / "key")
    store = start(app, signing_key=tmp_path / "key")
    store.note_policies(parse_policies([POLICY]))
    store.record(new_run("earlier"))
    record_marked_run(store)
    store.record(new_run("later"))
    store.close()
    return app


@pytest.fixture
def ask(command):
    return lambda app, *arguments: command(*arguments, "--ledger", app.ledger_url, "--json").json()


@pytest.fixture
def erase(command):
    def run(app, *what, url=None):
        who = ("--by", "dana", "--reason", "Request 17")
        return command("audit", "erase", *what, *who, "--ledger", url or app.ledger_url)

    return run


def marks_in(app):
    return len(re.findall(f"(?i){MARK}|{MARK.encode().hex()}", dump(app)))


@pytest.mark.by_version
def test_nothing_of_the_person_is_left_and_everything_verifies(
    marked, ask, erase, command, tmp_path
):
    app, ledger = marked, ("--ledger", marked.ledger_url)
    trust = (
        "--public-key",
        app.public_key,
        "--checkpoint",
        ask(app, "audit", "verify")["checkpoint"],
    )
    command("audit", "export", *ledger, "-o", tmp_path / "old")
    before, other = (ask(app, "runs", "show", run) for run in ("marked", "later"))
    report, record = ask(app, "report"), ("--record", "tickets", f"status={MARK}")
    assert ask(app, "history", "tickets", f"status={MARK}")["changes"] and marks_in(app) > 1000

    app.sql("analyze statewatch.entries")
    assert app.sql(SAMPLED, [MARK])
    assert "Would erase run marked" in erase(app, *record, "--dry-run").out
    assert marks_in(app) > 1000
    assert "Erased run marked" in erase(app, *record).out
    assert marks_in(app) == 0
    assert app.sql("select from statewatch.entry_terms where run = 'marked'") == []
    assert not app.sql(SAMPLED, [MARK])

    verified = ask(app, "audit", "verify", *trust)
    assert verified["ok"] and verified["erased"] > 10
    assert verified["vouched_for"] == int(trust[-1].split(":")[0])
    short = ask(app, "audit", "verify", *trust[2:])
    assert short["ok"] and short["vouched_for"] < short["entries"] - short["erased"]
    assert "Nothing given vouches for entries 1 to" in short["notes"][1]
    anew = ask(app, "audit", "verify", "--checkpoint", verified["checkpoint"])
    assert anew["vouched_for"] == anew["entries"]
    assert ask(app, "audit", "verify", tmp_path / "old", *trust)["ok"]
    for only in ((), ("--decision", "held")):
        command("audit", "export", *ledger, *only, "-o", tmp_path / "new")
        exported = command("audit", "verify", tmp_path / "new", *trust, "--json").json()
        assert exported["ok"] and exported["erased"]

    after = ask(app, "runs", "show", "marked")
    for fact in ("started_at", "ended_at", "workflow", "verdict", "silent", "committed"):
        assert after[fact] == before[fact]
    assert after["erased"]["changes"] == [{"table": "tickets", "op": "update", "records": 2}]
    assert (after["findings"][0]["rule"], after["resolution"]["by"]) == ("stay-open", "dana")
    assert "doubts" not in after and ask(app, "runs", "show", "later") == other
    assert ask(app, "report") == report
    text = command("runs", "show", "marked", *ledger).out
    assert "Erased by dana" in text and "Request 17" in text and "tickets: 2 erased" in text
    assert "(erased)" in command("runs", "list", *ledger).out
    assert {each["state"] for each in ask(app, "approvals", "list", "--all")} == {"used", "denied"}
    assert "erased already" in erase(app, "--run", "marked").out

    (tmp_path / "policy.yaml").write_text(POLICY)
    backtest = command("policy", "backtest", tmp_path / "policy.yaml", *ledger, "--json")
    assert "marked" not in backtest.out and "1 are left out" in backtest.err
    assert "was erased" in command("policy", "case", "marked", *ledger).err
    assert command("review", "export", *ledger, "--model", "m").out == ""
    assert "was erased" in command("policy", "draft", "--workflow=support", "marked", *ledger).err

    assert ask(app, "audit", "prune", "--before", now().isoformat())["pruned"]
    assert ask(app, "audit", "verify")["ok"]


def test_an_edit_does_not_pass_for_an_erasure(marked, ask, erase, command, tmp_path):
    erase(marked, "--run", "marked")
    endings = "select seq, body from statewatch.entries where ending is not null order by seq"
    (sound, whole), (erased, left), *_ = marked.sql(endings)
    [(erasure, record)] = marked.sql(
        "select seq, body from statewatch.entries where kind = 'erasure'"
    )

    def looking_erased(by):
        query = "select statewatch.remains(%s, statewatch.erasure_plan(), '{}', %s)"
        return marked.sql(query, [whole, by])[0][0]

    edited = left.replace('"kind":"wrong"', '"kind":"extra"')
    for seq, was, body in [
        (sound, whole, looking_erased(erasure)),
        (sound, whole, looking_erased(erasure - 1)),
        (sound, whole, looking_erased(erasure + 1)),
        (erased, left, edited),
        (erasure, record, record.replace("dana", "eve")),
    ]:
        assert body != was
        marked.sql("update statewatch.entries set body = %s where seq = %s", [body, seq])
        assert ask(marked, "audit", "verify")["bad_entry"] == seq
        command("audit", "export", "--ledger", marked.ledger_url, "-o", tmp_path / "export")
        assert command("audit", "verify", tmp_path / "export", "--json").json()["bad_entry"] == seq
        if seq != erasure:
            run = "earlier" if seq == sound else "marked"
            assert "damaged" in ask(marked, "runs", "show", run)["doubts"][0]
            assert "would hide that" in erase(marked, "--run", run).err
        marked.sql("update statewatch.entries set body = %s where seq = %s", [was, seq])
    assert ask(marked, "audit", "verify")["ok"]


def forge(app, seq, old, new):
    """As an owner would: rewrite an entry, and pass the first run's ending off as erased.

    Every hash from that ending on stays as it was.
    """
    rows = app.sql("select seq, body, hash, run, ending from statewatch.entries order by seq")
    previous, erasure = bytes(32), rows[-1][0] + 1
    for at, body, digest, run, ending in rows:
        assert at != seq or old in body
        body = body.replace(old, new) if at == seq else body
        if ending:
            query = "select statewatch.remains(%s, statewatch.erasure_plan(), '{}', %s)"
            [(body,)] = app.sql(query, [body, erasure])
        else:
            digest = previous = link(previous, at, body.encode())
        head = head_of(body.encode())
        update = "update statewatch.entries set body = %s, hash = %s, verdict = %s where seq = %s"
        app.sql(update, [body, digest, head.get("verdict"), at])
        if ending:
            bound = link(previous, at, digest + body.encode()).hex()
            data = json.dumps({"run_id": run, "entries": [[at, bound]]})
            query = "select statewatch.extend_chain(array[statewatch.entry('erasure', '{}', %s)])"
            return app.sql(query, [data])
    raise AssertionError("no run has ended")


@pytest.mark.parametrize(
    ("kind", "old", "new"), [("policies", "stay-open", "be-shut"), ("end", '"pass"', '"fail"')]
)
def test_an_erasure_is_no_cover_for_a_rewrite(
    marked, ask, command, tmp_path, logged, kind, old, new
):
    kept = ask(marked, "audit", "verify")["full_checkpoint"]
    [(seq,)] = marked.sql("select min(seq) from statewatch.entries where kind = %s", [kind])
    forge(marked, seq, old, new)
    command("audit", "export", "--ledger", marked.ledger_url, "-o", tmp_path / "export")
    last_logged = [line for line in logged if line["event"] == "checkpoint"][-1]
    for where in (("--ledger", marked.ledger_url), (tmp_path / "export",)):
        for given in (kept, last_logged["full_checkpoint"]):
            assert "rewritten" in command("audit", "verify", *where, "--checkpoint", given).out
        signed = command("audit", "verify", *where, "--public-key", marked.public_key)
        assert signed.status == 1 and "rewritten" in signed.out


def test_a_full_checkpoint_outlasts_erasing_and_pruning(app, store, ask, erase, command, tmp_path):
    verify = ("audit", "verify", "--json", "--checkpoint")
    for number in range(2):
        store.record(new_run(f"old-{number}"))
        store.flush()
        cutoff = now()
        for name in ("kept", "gone"):
            store.record(new_run(f"{name}-{number}\né"))
        store.flush()
        assert ask(app, "audit", "prune", "--before", cutoff.isoformat())["pruned"]
        before = ask(app, "audit", "verify")
        assert erase(app, "--run", f"gone-{number}\né").status == 0
        command("audit", "export", "--ledger", app.ledger_url, "-o", tmp_path / "export")
        for where in (("--ledger", app.ledger_url), (tmp_path / "export",)):
            after = command(*verify, before["full_checkpoint"], *where).json()
            assert after["ok"] and after["vouched_for"] == before["entries"]
    assert command(*verify, before["full_checkpoint"][:-1], *where).status == 2

    [(pruned, stored)] = app.sql("select pruned_seq, lineage from statewatch.chain")
    assert pruned and ask(app, "audit", "verify")["full_checkpoint"].endswith(stored.hex())


def stays(before, after):
    """Whether `after` is `before` with some things gone or blanked, and none altered."""
    if isinstance(after, dict) and isinstance(before, dict):
        return all(stays(before[key], after[key]) for key in after.keys() - ADDED_BY_ERASING)
    if isinstance(after, list) and after:
        return all(stays(*pair) for pair in zip(before, after, strict=True))
    return after in (before, "(erased)", [], {})


def test_whoever_may_erase_can_do_nothing_else(marked, ask):
    def entries():
        rows = marked.sql("select seq, body from statewatch.entries")
        return {seq: json.loads(body) for seq, body in rows}

    ask(marked, "runs", "list")
    before, query = entries(), "select statewatch.erase('marked', %s::json)"
    with psycopg.connect(marked.ledger_url, autocommit=True) as eraser:
        for who in (
            "{}",
            "null",
            '{"by": "a"}',
            '{"by": {}, "reason": "b"}',
            '{"by":" ","reason":""}',
        ):
            with pytest.raises(psycopg.Error, match="a name and a reason"):
                eraser.execute(query, [who])
        assert entries() == before
        story = {"by": ODD, "reason": ODD, "at": "1999-01-01", "changes": [], "login": "dana"}
        eraser.execute(query, [json.dumps(story, indent=1, ensure_ascii=False)])

    after = entries()
    record = after[max(after)]["data"]
    altered = [seq for seq in before if after[seq] != before[seq]]
    assert altered == [seq for seq, _ in record["entries"] if seq in before]
    assert all(stays(before[seq], after[seq]) for seq in altered)
    assert (record["login"], record["erasure"]["by"]) == ("statewatch_ledger", ODD)
    assert record["erasure"]["changes"] and record["erasure"]["at"] > "2000"
    assert ask(marked, "audit", "verify")["ok"]


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1"])
def test_any_text_is_erased_in_any_encoding(cluster, make_app, start, ask, encoding):
    app = make_app(install=False)
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute(f"drop database {app.name}")
        kind = f"encoding {encoding} locale 'C' template template0"
        admin.execute(f"create database {app.name} owner owner {kind}")
    app.install()
    store, odd = start(app), f"{ODD}\0\ud800{MARK}"
    run = new_run("é", params={odd: odd}, task=ODD)
    store.open_run(run)
    store.note_call(run, new_call(run, ODD, {odd: odd}))
    store.commit(run, decide(run, changes=[update(odd)]))
    store.note_end(end(run))
    store.close()
    kept = ask(app, "audit", "verify")["full_checkpoint"]
    ask(app, "audit", "erase", "--run", "é", "--by", ODD, "--reason", ODD)
    shown = ask(app, "runs", "show", "é")
    assert (shown["erased"]["by"], shown["calls"][0]["tool"]) == (ODD, ODD)
    assert app.sql("select from statewatch.entries where strpos(body, %s) > 0", [MARK]) == []
    assert ask(app, "audit", "verify", "--checkpoint", kept)["ok"]
    [(stored,)] = app.sql("select lineage from statewatch.chain")
    assert ask(app, "audit", "verify")["full_checkpoint"].endswith(stored.hex())


def test_a_right_that_was_revoked_stays_so(app):
    app.sql("revoke execute on function statewatch.erase, statewatch.prune from statewatch_ledger")
    app.install()
    held = "select has_function_privilege('statewatch_ledger', %s::regproc, 'execute')"
    assert [app.sql(held, [f"statewatch.{f}"]) for f in ("erase", "prune")] == [[(False,)]] * 2


def test_what_cannot_be_erased_is_refused_and_what_is_kept_can_be_listed(
    app, store, erase, command
):
    undone = new_run("undone", per_run=True)
    store.open_run(undone)
    store.note_decision(undone, decide(undone))
    undone.committed = False
    store.note_end(end(undone))
    still_open = new_run("open")
    store.open_run(still_open)
    store.commit(still_open, decide(still_open))
    store.flush()
    for what, cause in [
        (("--run", "undone", "--run", "open"), "still open"),
        (("--run", "undone", "--run", "nobody"), "has no run"),
        (("--record", "tickets"), "Say what to erase"),
    ]:
        result = erase(app, *what)
        assert result.status == 2 and cause in result.err
    assert app.sql("select from statewatch.entries where kind = 'erasure'") == []

    app.sql("revoke execute on function statewatch.erase from statewatch_ledger")
    assert "may not erase" in erase(app, "--run", "undone").err
    partly = erase(app, "--record", "tickets", "id=20", url=app.owner_url)
    assert partly.status == 1 and "Erased run undone" in partly.out and "still open" in partly.out
    listed = command("runs", "list", "--rolled-back", "--ledger", app.ledger_url).out
    assert "(rolled back) (erased)" in listed


def test_a_sidecar_forgets_an_erased_run(make_app, serve, erase):
    app = make_app("create table notes (id int primary key, said text)")
    sidecar = serve(app)
    wanted = {"table": "notes", "op": "insert", "key": {"id": 1}, "values": {"said": f"{MARK}!"}}
    run = sidecar.open(params={"who": MARK}, expect=[wanted])
    with sidecar.connect(run) as agent:
        agent.execute(f"insert into notes values (1, '{MARK}') -- {MARK}")
    sidecar.finish(run, reply=MARK, messages=[{"role": "user", "content": MARK}])
    assert MARK in json.dumps(sidecar.get(run))
    assert erase(app, "--run", run).status == 0
    app.sql("delete from notes")
    shown = sidecar.get(run)
    assert (shown["verdict"], shown["erased"]["by"]) == ("fail", "dana")
    assert MARK not in json.dumps(shown) and marks_in(app) == 0
