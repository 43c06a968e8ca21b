"""Each state in which the sidecar cannot work shows in /readyz, the metrics and `doctor`."""

import json
import signal
import subprocess
from contextlib import contextmanager, suppress

import psycopg
import pytest

from benchmarks.drill import space
from tests.limits.notes import EACH, SCHEMA, admin, is_ready, open_again, refused, write
from tests.support.sidecar import eventually, statewatch


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, serve_module):
    return serve_module(app, EACH, limits={"lease_seconds": 3})


def doctor(sidecar):
    done = statewatch("doctor", "--config", sidecar.config_file)
    return done.stdout + done.stderr if done.returncode else ""


def shows(sidecar, reason):
    eventually(lambda: sidecar.metric("statewatch_unready", reason=reason))
    return not is_ready(sidecar) and not sidecar.metric("statewatch_ready")


def audit(app, *arguments):
    done = statewatch("audit", *arguments, "--ledger", app.ledger_url, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@contextmanager
def changed(app, sidecar, change, repair):
    admin(app, change)
    try:
        yield
    finally:
        admin(app, f"set default_transaction_read_only = off; commit; {repair}")
    eventually(lambda: is_ready(sidecar))


def test_a_database_that_is_out_of_reach(app, sidecar):
    lock_out = (
        f"alter role {app.role} nologin; commit; "
        f"select pg_terminate_backend(pid) from pg_stat_activity where usename = '{app.role}'"
    )
    with changed(app, sidecar, lock_out, f"alter role {app.role} login"):
        assert shows(sidecar, "database") and "Cannot connect" in doctor(sidecar)


def test_a_database_that_is_read_only(app, sidecar):
    setting = f"alter database {app.name} set default_transaction_read_only = "
    with changed(app, sidecar, f"{setting} on", f"{setting} off"):
        assert shows(sidecar, "read_only") and "read-only" in doctor(sidecar)


@pytest.mark.long
def test_entries_that_wait_behind_a_lock(app, sidecar):
    with psycopg.connect(app.owner_url) as owner:
        owner.execute("select from statewatch.chain for update")
        write(sidecar, open_again(sidecar))
        assert shows(sidecar, "unsealed") and sidecar.metric("statewatch_unsealed_seconds") > 3
        assert "to be sealed" in doctor(sidecar)
    eventually(lambda: is_ready(sidecar))


@pytest.mark.long
def test_a_watchman_that_cannot_start(app, sidecar):
    right = "execute on procedure statewatch.end_turn(integer, integer[], interval, interval)"
    ending = "select pg_terminate_backend(pid) from pg_stat_activity where usename = '{}'"
    change = f"revoke {right} from public; commit; {ending.format(app.role)}"
    with changed(app, sidecar, change, f"grant {right} to public"):
        assert shows(sidecar, "watchman") and "end_turn" in doctor(sidecar)


@pytest.mark.long
def test_a_lease_that_is_lost(app, sidecar):
    open_again(sidecar)
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: "dead or frozen" in doctor(sidecar))
        app.sql("select statewatch.revoke_expired_leases()")
    finally:
        sidecar.process.send_signal(signal.SIGCONT)
    eventually(lambda: sidecar.metric("statewatch_lost_leases_total") and is_ready(sidecar))


def test_a_full_ledger(app, sidecar):
    sidecar.finish(open_again(sidecar))
    run = sidecar.open()
    eventually(lambda: not app.sql("select from statewatch.inbox"))
    with psycopg.connect(app.superuser_url, autocommit=True) as superuser:
        space.install(superuser)
        space.fill(superuser)
        for _ in range(3):
            refused(write, sidecar, run, error=psycopg.errors.DiskFull)
        assert shows(sidecar, "commits") and sidecar.metric("statewatch_failed_commits_total") == 3
        assert "No space left" in doctor(sidecar)
        assert audit(app, "prune", "--before", "2999-01-01")["pruned"]
        assert "not sealed yet" in str(audit(app, "verify")["notes"])
        space.free(superuser)
    write(sidecar, run)
    eventually(lambda: app.sql("select from statewatch.entries where kind = 'policies_kept'"))
    assert "not sealed yet" not in str(audit(app, "verify")["notes"])
    eventually(lambda: is_ready(sidecar) and sidecar.finish(run)["verdict"] == "pass")


@pytest.fixture
def small_disk(cluster):
    folder = cluster.folder / "small"
    folder.mkdir()
    owner = cluster.folder.stat()
    options = f"size=4m,mode=0700,uid={owner.st_uid},gid={owner.st_gid}"
    mounting = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
    if subprocess.run(mounting, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small filesystem")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.long
def test_pruning_frees_a_tablespace_that_is_really_full(small_disk, make_app, serve):
    app = make_app(SCHEMA)
    admin(app, f"create tablespace small owner owner location '{small_disk}'")
    for table in ("entries", "inbox", "chain", "reserve"):
        app.sql(f"alter table statewatch.{table} set tablespace small")
    sidecar, noise = serve(app, EACH), "(select string_agg(md5(random()::text), '') from {})"
    note = f"insert into notes values (%s, '', {noise.format('generate_series(1, 1000)')})"
    with sidecar.connect() as connection, suppress(psycopg.errors.DiskFull):
        for number in range(1000):
            connection.execute(note, [number])
            if number == 20:
                app.sql("select statewatch.seal()")
                app.sql("vacuum statewatch.entries")
            with suppress(psycopg.errors.DiskFull):
                app.sql("select statewatch.seal()")
        pytest.fail("it never became full")
    assert "No space left" in doctor(sidecar)
    assert audit(app, "prune", "--before", "2999-01-01")["pruned"] > 20
    audit(app, "verify")

    def has_room():
        app.sql("vacuum statewatch.entries")  # in vain while a snapshot predates the prune
        return is_ready(sidecar) and not app.sql("select from statewatch.chain where prune_waits")

    eventually(has_room)
    write(sidecar, open_again(sidecar))
    assert "not sealed yet" not in str(audit(app, "verify")["notes"])
