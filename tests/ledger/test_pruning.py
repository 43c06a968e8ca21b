from statewatch.core.model import now
from statewatch.ledger import approvals, reading
from statewatch.ledger.checkpoints import write_key_pair
from statewatch.ledger.decoding import PRUNED
from statewatch.policy import parse_policies
from tests.ledger.recording import POLICY, as_superuser, decide, end, need, new_run


def prune(command, app, moment, *options):
    ledger = ("--ledger", app.ledger_url, "--json")
    return command("audit", "prune", *ledger, "--before", moment.isoformat(), *options)


def verify(command, app, *options):
    return command("audit", "verify", "--ledger", app.ledger_url, "--json", *options).json()


def test_what_remains_verifies_and_keeps_its_policies(app, store, command, tmp_path):
    store.note_policies(parse_policies([POLICY]))
    for _ in range(2):
        old = store.record(new_run())
        cutoff = now()
        recent = store.record(new_run(policies=["support"]))
        assert store.load_run(old.id)
        checkpoint = verify(command, app)["checkpoint"]
        count = prune(command, app, cutoff, "--dry-run").json()["pruned"]
        assert store.load_run(old.id)
        assert prune(command, app, cutoff).json()["pruned"] == count > 0
        assert store.load_run(old.id) is None
        assert verify(command, app, "--checkpoint", checkpoint)["vouched_for"] == 4
        with reading.connect(app.ledger_url) as connection:
            run = reading.load_run(connection, recent.id)
            assert reading.policy_texts(connection, run) == {"support": POLICY}
    command("audit", "export", "--ledger", app.ledger_url, "-o", tmp_path / "rest.jsonl")
    assert "were pruned" in command("audit", "verify", tmp_path / "rest.jsonl").out
    as_superuser(
        app, "delete from statewatch.entries using statewatch.chain where entries.seq=pruned_seq+1"
    )
    assert not verify(command, app)["ok"]
    assert prune(command, app, now()).status == 1


def test_an_open_run_stays_whole_and_one_that_is_cut_says_so(app, store, command):
    early, still_open = new_run(), new_run()
    store.open_run(early)
    store.open_run(still_open)
    store.note_end(end(early))
    store.flush()
    pruned = prune(command, app, now()).json()
    assert (pruned["pruned"], pruned["stopped"]["cause"]) == (1, "open_run")
    assert f"{still_open.id!r} is still open" in pruned["stopped"]["message"]
    assert store.load_run(still_open.id).errors == ()
    assert store.load_run(early.id).errors == [PRUNED]
    assert verify(command, app)["ok"]
    with reading.connect(app.ledger_url) as connection:
        assert list(reading.load_runs(connection)) == []


def test_it_says_why_it_stopped(app, store, command):
    def cause(moment):
        return prune(command, app, moment, "--dry-run").json()["stopped"]["cause"]

    store.record(new_run())
    between, run = now(), new_run()
    store.open_run(run)
    during = now()
    store.note_end(end(run))
    store.flush()
    assert list(map(cause, (between, during, now()))) == ["cutoff", "run_goes_on", "end"]


def test_an_approval_goes_only_once_it_is_over(app, store, command):
    run = new_run(origin="transaction")
    [asked] = store.claim_approvals(run, decide(run, "held"), [need()])
    pruned = prune(command, app, now()).json()
    assert (pruned["pruned"], pruned["stopped"]["cause"]) == (0, "live_approval")
    with reading.connect(app.ledger_url) as connection:
        approvals.decide(connection, asked.id, approve=True, by="dana", reason=None)
        store.claim_approvals(run, decide(run, "held"), [need()])
        assert prune(command, app, now()).json()["pruned"] == 3
        assert approvals.list_approvals(connection, None) == []
    assert verify(command, app)["ok"]


def test_a_signature_outlives_the_pruning_of_everything(app, start, command, tmp_path):
    public_key = write_key_pair(tmp_path / "key")
    store = start(app, signing_key=tmp_path / "key")
    store.record(new_run())
    store.close()
    assert prune(command, app, now()).json()["pruned"] >= 4
    assert verify(command, app, "--public-key", public_key)["ok"]
