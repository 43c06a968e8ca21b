"""The stream breaks, lags or cannot begin. No run passes over that, and no slot stays behind."""

import signal

import pytest

from benchmarks.drill.proxy import Proxy
from benchmarks.drill.standby import Standby, promote
from statewatch.database.cluster import Cluster
from tests.database.support import run_sql
from tests.support.sidecar import Sidecar, eventually, statewatch
from tests.wal.shop import SCHEMA, cancel, cancelled, errors, transaction, write
from tests.wal.support import WatchedApplication

HELD = "name: held\nmode: enforce\ncommit: per_run\nexpect: []"
APPROVING = "name: approving\napprove: [{name: refunds, table: refunds}]"
ASKING = "name: asking\napprove: [{tool: refund}]"
SLOW = """
name: slow
workflows: [slow]
require: [{table: orders, check: (select true from pg_sleep(4))}]
"""


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture
def own_sidecar(app, tmp_path):
    """Makes a sidecar without starting it, so that a test may see it before it is ready."""
    made = []

    def make(*policies, **config):
        made.append(Sidecar(app, tmp_path / str(len(made)), *policies, **config))
        return made[-1]

    yield make
    for sidecar in made:
        sidecar.stop()
        assert "Traceback" not in (sidecar.log() if sidecar.process else "")
    eventually(lambda: not app.slots())


def readiness(sidecar):
    return sidecar.http.get(f"{sidecar.metrics_url}/readyz")


def until_reading_anew(sidecar):
    eventually(lambda: sidecar.log().count('"reading the WAL"') > 1)
    eventually(lambda: readiness(sidecar).is_success)


def right_run(sidecar, order):
    run = sidecar.open(expect=cancelled(order))
    write(sidecar.app, cancel(order), run)
    return run


@pytest.mark.by_version
def test_a_lost_connection_and_a_slot_that_waits(app, own_sidecar):
    sidecar = own_sidecar().start()
    spanning = right_run(sidecar, 10)
    with transaction(app) as long:
        long.execute(cancel(11))
        app.end_streams()
        eventually(lambda: "waits for older transactions" in readiness(sidecar).text)
        eventually(lambda: f'"pids":[{long.info.backend_pid}]' in sidecar.log().replace(" ", ""))
        assert sidecar.metric("statewatch_unready", reason="wal") == 1
        assert sidecar.metric("statewatch_wal_lag_seconds") >= 2
        opened_meanwhile, ended_meanwhile = right_run(sidecar, 12), right_run(sidecar, 13)
        assert "was not being read" in errors(sidecar.finish(ended_meanwhile))
    until_reading_anew(sidecar)
    assert "was not being read" in errors(sidecar.finish(spanning))
    assert "was not being read" in errors(sidecar.finish(opened_meanwhile))
    assert sidecar.finish(right_run(sidecar, 14))["verdict"] == "pass"


def test_it_holds_back_no_wal_and_a_stopping_sidecar_still_judges(app, own_sidecar):
    sidecar = own_sidecar().start()
    app.ledger_database.sql("create table noise as select generate_series(1, 10000)")
    [(position,)] = app.sql("select pg_current_wal_lsn()")
    confirmed = "select temporary from pg_replication_slots where confirmed_flush_lsn >= %s"
    eventually(lambda: app.sql(f"{confirmed} and database = %s", [position, app.name]) == [(True,)])
    run = right_run(sidecar, 20)
    sidecar.stop()
    shown = statewatch("runs", "show", run, "--ledger", app.ledger_url, check=True).stdout
    assert "orders id=20 (by tag)" in shown


@pytest.mark.parametrize(
    ("policy", "config", "said"),
    [
        (HELD, {}, "To hold a run needs the gate"),
        (APPROVING, {}, "0.yaml:2: rule refunds is an `approve` on rows"),
        (ASKING, {"unattributed": "block"}, "`unattributed: block` needs the gate"),
        (ASKING, {"database": None}, "needs --database"),
    ],
)
def test_what_needs_the_gate_is_refused_at_start_up(own_sidecar, policy, config, said):
    done = statewatch("serve", "--config", own_sidecar(policy, **config).config_file, timeout=60)
    assert (done.returncode, said in " ".join(done.stderr.split())) == (2, True), done.stderr


def test_a_role_that_may_not_replicate_is_told_so_at_start_up(app, own_sidecar):
    config = own_sidecar(database=app.owner_url).config_file
    done = statewatch("serve", "--config", config, timeout=60)
    assert (done.returncode, "walsender" in done.stderr.lower().replace(" ", "")) == (2, True)


@pytest.mark.long
def test_a_reload_that_needs_the_gate_is_not_taken(own_sidecar):
    sidecar = own_sidecar(ASKING).start()
    (sidecar.policy_folder / "0.yaml").write_text(APPROVING)
    eventually(lambda: sidecar.metric("statewatch_policies_stale"))
    assert "needs the gate" in sidecar.log()
    assert sidecar.get(sidecar.open())["policies"] == ["asking"]


@pytest.mark.long
def test_each_sidecar_takes_its_own_tags_and_a_dead_ones_run_is_an_error(app, own_sidecar):
    dying, heir = (own_sidecar(limits={"lease_seconds": 3}).start() for _ in range(2))
    orphan, own = right_run(dying, 30), right_run(heir, 31)
    assert dying.post(f"/v1/runs/{orphan}/check")["verdict"] == "pass"
    dying.process.kill()
    eventually(lambda: len(app.slots()) == 1)
    assert heir.finish(own)["verdict"] == "pass"
    eventually(lambda: heir.get(orphan).get("verdict"))
    assert "its place in the WAL" in errors(heir.get(orphan))


@pytest.mark.long
def test_a_frozen_sidecar_loses_its_slot(app, own_sidecar):
    sidecar = own_sidecar(limits={"lease_seconds": 3}).start()
    run = right_run(sidecar, 40)
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: not app.slots(), 10)
    finally:
        sidecar.process.send_signal(signal.SIGCONT)
    until_reading_anew(sidecar)
    assert sidecar.finish(run)["verdict"] == "error"


@pytest.mark.long
def test_a_sidecar_that_dies_while_its_slot_waits_leaves_none(app, own_sidecar):
    sidecar = own_sidecar().start()
    with transaction(app) as long:
        long.execute(cancel(41))
        app.end_streams()
        eventually(lambda: "waits for older transactions" in readiness(sidecar).text)
        sidecar.process.kill()
        eventually(lambda: not app.slots(), 10)


@pytest.mark.long
def test_too_much_lag_is_an_error_and_gives_up_the_slot(app, own_sidecar):
    sidecar = own_sidecar(SLOW, workflows=["support"], limits={"lag_seconds": 1}).start()
    [slot], slow = app.slots(), sidecar.open("slow")
    write(app, cancel(50), slow)
    assert sidecar.finish(right_run(sidecar, 51))["verdict"] == "error"
    until_reading_anew(sidecar)
    assert slot not in app.slots()
    assert sidecar.finish(slow)["verdict"] == "error"


@pytest.mark.long
def test_a_stream_that_goes_silent_is_noticed(app, cluster, own_sidecar):
    with Proxy(cluster.port) as proxy:
        limits = {"lag_seconds": 3, "lease_seconds": 6}
        sidecar = own_sidecar(database=proxy.instead_of(app.watcher_url), limits=limits).start()
        run = sidecar.open(expect=[])
        proxy.silence()
        write(app, cancel(60), run)
        assert sidecar.finish(run)["verdict"] == "error"
        until_reading_anew(sidecar)
        sidecar.stop()
        proxy.hang_up()


@pytest.mark.long
def test_a_failover_is_a_gap(app, tmp_path):
    with Cluster({"wal_level": "logical"}) as cluster:
        moving = WatchedApplication(cluster, SCHEMA)
        sidecar = Sidecar(moving, tmp_path, ledger=app.ledger_url)
        try:
            with Standby(cluster) as standby:
                run = right_run(sidecar.start(), 70)
                standby.catch_up()
                cluster.stop(signal.SIGQUIT)
                standby.take_the_primarys_place()
                promote(cluster)
                until_reading_anew(sidecar)
                assert "was not being read" in errors(sidecar.finish(run))
                assert sidecar.finish(right_run(sidecar, 71))["verdict"] == "pass"
        finally:
            sidecar.stop()


@pytest.mark.long
def test_it_is_never_taken_for_a_synchronous_standby(app, tmp_path):
    with Cluster({"wal_level": "logical"}) as cluster:
        strict = WatchedApplication(cluster, SCHEMA)
        sidecar = Sidecar(strict, tmp_path, ledger=app.ledger_url).start()
        try:
            run_sql(strict.superuser_url, "alter system set synchronous_standby_names = '*'")
            run_sql(strict.superuser_url, "select pg_reload_conf()")
            eventually(lambda: "name the standbys" in sidecar.log() and not strict.slots())
        finally:
            sidecar.stop()
        done = statewatch("serve", "--config", sidecar.config_file, timeout=60)
        assert (done.returncode, "synchronous_standby_names" in done.stderr) == (2, True)
        done = statewatch("doctor", "--config", sidecar.config_file, timeout=60)
        assert (done.returncode, "synchronous_standby_names" in done.stdout) == (1, True)
