"""A short drill, and proof that each of its checks can fail."""

import copy
import json

import psycopg
import pytest
from rich.console import Console

from benchmarks.drill import bank, checks
from benchmarks.drill.__main__ import summarize
from benchmarks.drill.aftermath import drill, lasting_locks
from benchmarks.drill.faults import KINDS
from benchmarks.drill.load import NEVER
from benchmarks.drill.outsider import Blocked

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def outcome():
    return drill(KINDS, seed=1)


def test_every_kind_of_fault_strikes_and_nothing_is_lost(outcome):
    console = Console(markup=False)
    assert summarize(outcome, console) == 0
    assert len({name for name, _ in outcome.faults.struck}) == KINDS
    assert outcome.faults.blocked and outcome.faults.losses
    told = {(write.forbidden, write.told) for job in outcome.jobs for write in job.writes}
    assert told >= {(False, "saved"), (True, "refused"), (False, "unknown")}
    seen = checks.Witnesses(outcome)
    assert any(seen.is_orphan(end) for _, end in seen.ended_jobs())


def place_of(outcome, **head):
    return next(n for n, entry in enumerate(outcome.entries()) if head.items() <= entry.items())


def rewrite(outcome, place, **head):
    seq, digest, body = outcome.chain[place]
    outcome.chain[place] = seq, digest, json.dumps(json.loads(body) | head)


def save(outcome, write):
    outcome.tables_after["payments"].append((write.payment["receipt"],))


def a_forbidden_write(outcome):
    return next(
        w for job in outcome.jobs for w in job.writes if w.forbidden and w.told == "refused"
    )


def a_rolled_back_write(outcome):
    held = (job for job in outcome.jobs if job.workflow == bank.PER_RUN and job.answer)
    failed = (job for job in held if job.answer["verdict"] == "fail")
    return next(w for job in failed for w in job.writes if w.told == "saved")


def lose_a_write_of_a_pass(outcome):
    seen = checks.Witnesses(outcome)
    passed = (job for job in outcome.jobs if job.answer and job.answer["verdict"] == "pass")
    job = next(job for job in passed if job.workflow == bank.PER_TRANSACTION and seen.saved_of(job))
    write = next(write for write in job.writes if write.told == "saved")
    write.span, job.finishing = outcome.faults.losses[0], NEVER
    payments = outcome.tables_after["payments"]
    payments[:] = [row for row in payments if row[0] != write.payment["receipt"]]


COMMIT = {"committed": True, "workflow": bank.PER_TRANSACTION}
PASS = {"verdict": "pass", "workflow": bank.PER_TRANSACTION}
TAMPERING = {
    "a lost entry": (
        lambda o: o.chain.pop(place_of(o, **COMMIT)),
        checks.ledger_matches_tables,
    ),
    "a doubled entry": (
        lambda o: o.chain.append(o.chain[place_of(o, **COMMIT)]),
        checks.ledger_matches_tables,
    ),
    "a lost row": (lambda o: o.tables_after["payments"].pop(), checks.ledger_matches_tables),
    "an unrecorded delete": (
        lambda o: o.tables_after["vouchers"].pop(),
        checks.ledger_matches_tables,
    ),
    "another run's entry": (
        lambda o: rewrite(o, place_of(o, **COMMIT), run="r-other"),
        checks.writes_have_their_run,
    ),
    "a forbidden row": (lambda o: save(o, a_forbidden_write(o)), checks.nothing_forbidden),
    "a stray row": (lambda o: o.tables_after["grants"].append(("x",)), checks.nothing_forbidden),
    "half a held run": (lambda o: save(o, a_rolled_back_write(o)), checks.nothing_forbidden),
    "a false refusal": (lambda o: save(o, a_forbidden_write(o)), checks.answers_were_true),
    "a false confirmation": (
        lambda o: o.tables_after["payments"].clear(),
        checks.answers_were_true,
    ),
    "no ending": (lambda o: o.chain.pop(place_of(o, **PASS)), checks.every_run_ended),
    "two endings": (
        lambda o: o.chain.append(o.chain[place_of(o, **PASS)]),
        checks.every_run_ended,
    ),
    "a wrong verdict": (
        lambda o: rewrite(o, place_of(o, **PASS), verdict="fail"),
        checks.verdicts_are_right,
    ),
    "an unjudged orphan": (
        lambda o: rewrite(o, place_of(o, **PASS), verdict="error", ending="abandoned", sidecar="b"),
        checks.verdicts_are_right,
    ),
    "an altered entry": (lambda o: rewrite(o, 3, agent="another"), checks.chain_verifies),
    "a gap in the chain": (lambda o: o.chain.pop(3), checks.chain_verifies),
    "a pass after a loss": (lose_a_write_of_a_pass, checks.no_pass_after_a_loss),
    "a long wait on a quick machine": (
        lambda o: o.faults.blocked.append(Blocked("a fault", 2.5, 0.01)),
        checks.outsider_was_not_kept_waiting,
    ),
    "a wait without end on a slow machine": (
        lambda o: o.faults.blocked.append(Blocked("a fault", 10, 60)),
        checks.outsider_was_not_kept_waiting,
    ),
    "a request that hung": (lambda o: setattr(o.jobs[0], "hung", True), checks.sidecars_came_back),
}


@pytest.mark.parametrize("name", TAMPERING)
def test_tampering_is_a_breach(outcome, name):
    tamper, check = TAMPERING[name]
    tampered = copy.deepcopy(outcome)
    tamper(tampered)
    assert list(check(checks.Witnesses(tampered)))
    assert summarize(tampered, Console(markup=False)) == 1


def test_a_transaction_that_is_left_open_is_seen(make_app):
    app = make_app()
    with (
        psycopg.connect(app.superuser_url, autocommit=True) as admin,
        psycopg.connect(app.owner_url) as forgotten,
    ):
        forgotten.execute("select 1")
        assert any(f"pid {forgotten.info.backend_pid}," in lock for lock in lasting_locks(admin))
