"""Live runs, printed by `policy case` and then played by `policy test`."""

import re
import shutil
from dataclasses import replace

import psycopg
import pytest

from benchmarks.corpus import read_corpus
from benchmarks.player import Options, replay
from statewatch.authoring.cases import find_suites
from statewatch.authoring.testing import run_cases
from statewatch.authoring.transcribing import transcribe
from statewatch.core.errors import BadInput
from statewatch.core.yamlfile import as_json, parse_documents
from statewatch.demo.screen import Screen
from statewatch.demo.stack import private_stack
from statewatch.demo.story import FILES, Demo
from statewatch.ledger import reading, resolutions
from tests.authoring.test_same_as_live import PACKS, LiveCases, write
from tests.support.sidecar import eventually, statewatch

SCHEMA = """
    create table orders (id int primary key, total numeric not null);
    create table refunds (
        id int generated always as identity primary key,
        order_id int not null references orders on delete cascade deferrable initially deferred,
        amount numeric not null check (amount > 0),
        doubled numeric generated always as (amount * 2) stored,
        pin int, note text, details jsonb, tags text[]
    );
    create table events (id int, year int, primary key (id, year)) partition by list (year);
    create table events_1 partition of events for values in (1);
    create table events_rest partition of events default;
    insert into events values (1, 1);
    create table log (line text, at point);
    create function log_it() returns trigger language plpgsql
        as $$ begin insert into log values (tg_op, '(1,2)'); return null; end $$;
    create trigger log_it after insert or delete on refunds for each row execute function log_it();
"""
POLICY = """
version: 1
name: refunds
require:
  - {name: small, table: refunds, op: [insert, update], check: new.amount <= 100}
  - name: within-total
    table: refunds
    op: insert
    check: new.amount <= (select total from orders where id = new.order_id)
  - {name: polite, check: "not exists (select from run.messages where text like '%no: #way%')"}
"""
NASTY = "no: #way\n- \"x\" 'y' \\n %s {0} $$ \u2028\x1b[2J\u202e\u00a0é😀"


def printed(ledger_url, database=None):
    with reading.connect(ledger_url) as ledger:
        runs = reading.list_runs(ledger, limit=10_000)
        return [transcribe(ledger, run.id, database).yaml for run in reversed(runs)]


def played(folder, texts, database):
    for number, text in enumerate(texts):
        (folder / f"run-{number:03}_test.yaml").write_text(text)
    cases = run_cases(sorted(folder.glob("run-*_test.yaml")), database)["cases"]
    failed = [(case["problems"], text) for case, text in zip(cases, texts, strict=True)]
    assert [each for each in failed if each[0]][:2] == []
    return cases


def test_awkward_rows_and_texts_and_a_false_alarm(make_app, serve, tmp_path):
    app = make_app(SCHEMA + "insert into orders select n, 50 from generate_series(1, 99) as n")
    sidecar = serve(app, POLICY)
    run = sidecar.open(id="r1", params={"note": NASTY, "code": "007", "flag": "true"})
    sidecar.post(f"/v1/runs/{run}/messages", messages=[{"role": "user", "content": NASTY}])
    call = sidecar.post(f"/v1/runs/{run}/calls", tool="refund", arguments={NASTY: [1.5, None, ""]})
    with sidecar.connect(run) as agent:
        agent.execute(
            "insert into refunds (order_id, amount, note, details, tags) "
            "values (1, 120, %s, '\"text\"', '{a,\"b c\"}'), (2, 5, 'null', 'null', null)",
            [NASTY],
        )
        sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)
        app.sql("update refunds set note = 'by another' where order_id = 1")
        agent.execute("update refunds set amount = 110 where order_id = 1")
        agent.execute("delete from orders where id = 2")
        agent.execute("update events set year = 2")
        agent.execute("delete from log where line = 'INSERT'")
    live = {finding["rule"] for finding in sidecar.finish(run, reply=NASTY)["findings"]}
    assert live == {"small", "within-total", "polite"}
    folder = write(tmp_path / "pack", schema=SCHEMA, policy=POLICY)
    empty = make_app(install=False).owner_url

    bare = statewatch("policy", "case", run, "--ledger", app.ledger_url, check=True).stdout
    [case] = as_json(parse_documents(bare, "case")[0].value)["cases"]
    assert case["params"] == {"note": NASTY, "code": "007", "flag": "true"}
    assert case["calls"][0]["arguments"] == {NASTY: [1.5, None, ""]}
    assert case["unsure"] == ["refunds/within-total"] and "reads rows of orders" in bare
    assert all(line.isprintable() for line in bare.split("\n"))
    [whole] = printed(app.ledger_url, app.owner_url)
    assert "unsure" not in whole and whole.count("total: ") < 9
    for database in (empty, app.owner_url):  # without the rows, and with them as the run left them
        result = played(folder, [bare, whole], database)[1]
        assert {finding["rule"] for finding in result["findings"]} == live
    # Without the schema, and without anything.
    for files, stand_ins in (({"policy": POLICY}, ["tables"]), ({}, ["policies", "tables"])):
        result = played(write(tmp_path / stand_ins[0], **files), [bare, whole], empty)[1]
        assert {finding["rule"] for finding in result["findings"]} == live
        assert result["stand_ins"] == stand_ins
    said = statewatch("policy", "test", tmp_path / "policies", "--database", empty, check=True)
    assert "the recorded ones, and not yours" in said.stdout
    (tmp_path / "policies/other.yaml").write_text(POLICY.replace("name: refunds", "name: renamed"))
    with pytest.raises(BadInput, match="has the policy `refunds`"):
        played(tmp_path / "policies", [bare, whole], empty)
    assert app.sql("select count(*) from pg_constraint where contype = 'f'") != [(0,)]

    with reading.connect(app.ledger_url) as ledger:
        resolutions.resolve(ledger, run, "false-alarm", by="ann", reason="It was agreed.")
    [right] = printed(app.ledger_url)
    with pytest.raises(AssertionError, match="found, but not due"):
        played(folder, [right, right], empty)
    lenient = POLICY.replace("check: new.amount", "check: 0").replace("0 <= (", "true or 0 <= (")
    (folder / "policy.yaml").write_text(lenient.replace("#way", "never"))
    assert played(folder, [right, right], empty)[0]["verdict"] == "pass"


def test_a_redacted_lone_write_that_was_blocked(make_app, serve, tmp_path):
    app = make_app(SCHEMA + "insert into orders values (1, 500)")
    policy = POLICY + "mode: enforce\n"
    redact = {"columns": ["refunds.pin", "refunds.details"], "key": "k" * 32}
    sidecar = serve(app, policy, redact=redact)
    with sidecar.connect() as agent, pytest.raises(psycopg.errors.CheckViolation):
        agent.execute(
            "insert into refunds (order_id, amount, pin, details) values (1, 120, 7, '1')"
        )
    [text] = eventually(lambda: printed(app.ledger_url))
    assert "Redacted values" in text and "fate: refused" in text
    folder = write(tmp_path / "pack", schema=SCHEMA, policy=policy)
    [case] = played(folder, [text], make_app(install=False).owner_url)
    assert "small" in {finding["rule"] for finding in case["findings"]}

    sidecar.stop()
    rule = "{name: brief, at: end, check: 'length(:reply) < 9'}"
    talking = serve(app, f"{{version: 1, name: talk, require: [{rule}]}}")
    talking.finish(talking.open(), reply="A")  # it has no table at all
    text = eventually(lambda: printed(app.ledger_url)[1:])
    [case] = played(write(tmp_path / "alone"), text, make_app(install=False).owner_url)
    assert case["stand_ins"] == ["policies", "tables"]


@pytest.mark.long
def test_the_runs_of_the_demo(make_app, tmp_path):
    folder = shutil.copytree(FILES / "policies", tmp_path / "desk")
    shutil.copy(FILES / "desk.sql", folder / "schema.sql")
    with private_stack() as stack:
        demo = Demo(stack, Screen())
        demo.observe()
        demo.conclude()
        database = demo._database
        texts = printed(database.ledger_url) + printed(database.ledger_url, database.owner_url)
    cases = played(folder, texts, make_app(install=False).owner_url)
    assert [case["verdict"] for case in cases] == ["pass", *["fail"] * 4, "pass"] * 2


@pytest.mark.long
@pytest.mark.parametrize("path", sorted(PACKS.glob("*/*_test.yaml")), ids=lambda p: p.parent.name)
def test_the_runs_of_a_pack(path, make_app, serve, tmp_path):
    [suite] = find_suites([path])
    app = make_app(suite.schema_sql())
    policies = [policy.text for policy in suite.policies.policies]
    live = LiveCases(suite, app, serve(app, *policies, workflows=["chat"]))
    bare, whole, verdicts = [], [], []
    with live.owner, reading.connect(app.ledger_url) as ledger:
        for case in suite.spec.cases:
            verdicts.append(live.play(case)[1])
            reading.catch_up(ledger)
            [run] = reading.list_runs(ledger, limit=1)
            bare.append(transcribe(ledger, run.id).yaml)
            whole.append(transcribe(ledger, run.id, app.owner_url).yaml)
    folder = write(tmp_path / "pack", schema=suite.schema_sql(), policy="\n---\n".join(policies))
    bodies = [re.search(r"(?s)\ncases:\n(.*?\n)recorded_tables:", t)[1] for t in whole + bare]
    for start in range(0, len(bodies), 16):  # several to a file, since each loads the policies
        together = "".join(bodies[start : start + 16])
        (folder / f"{start:03}_test.yaml").write_text(f"policy: policy.yaml\ncases:\n{together}")
    cases = run_cases([folder], make_app(install=False).owner_url)["cases"]
    assert [(case["where"], case["problems"]) for case in cases if case["problems"]] == []
    assert [case["verdict"] for case in cases[: len(whole)]] == verdicts
    played(write(tmp_path / "alone"), whole[::20] + bare[::20], make_app(install=False).owner_url)


@pytest.mark.long
def test_a_sample_of_the_corpus(corpus, make_app, tmp_path):
    domains = [replace(domain, tasks=domain.tasks[::25]) for domain in read_corpus(corpus)]
    with replay(domains, Options()) as results:
        for number, result in enumerate(results):
            folder = write(tmp_path / str(number), schema=result.domain.schema)
            texts = printed(result.database.ledger_url)
            cases = played(folder, texts, make_app(install=False).owner_url)
            verdicts = {f"run {run.judged['id']}": run.judged["verdict"] for run in result.runs}
            assert {case["name"]: case["verdict"] for case in cases} == verdicts
