"""A database that is watched through its WAL, with its ledger in another."""

from statewatch.database import install as shared
from statewatch.wal import install as wal
from tests.database.support import run_sql
from tests.support.application import PASSWORD, Application
from tests.support.sidecar import statewatch


def init(app, *flags, url=None, code=0):
    arguments = ["--capture", "wal", "--database", url or app.owner_url, "--role", app.role]
    done = statewatch("init", *arguments, *flags, env={"STATEWATCH_ROLE_PASSWORD": PASSWORD})
    assert done.returncode == code, done.stderr
    return done


class WatchedApplication(Application):
    """`serve(app)` gives it `capture: wal`. The application writes as `owner_url`, or by `sql`."""

    def __init__(self, cluster, schema_sql="", *, install=True, schemas=("public",), **choice):
        super().__init__(cluster, schema_sql, install=False, schemas=schemas)
        self.role = f"{self.name}_watcher"
        self.watcher_url = cluster.url(self.name, self.role, PASSWORD)
        self.ledger_database = Application(cluster, install=False)
        self.ledger_url = self.ledger_database.ledger_url
        self.settings = {"capture": "wal", "database": self.watcher_url, "pg_listen": None}
        if install:
            self.install(**choice)
            self.install_ledger()

    def install(self, **choice):
        """`init --capture wal`, and the DBA's part. `choice` has fields of an `Installation`."""
        wanted = shared.Installation(self.role, self.schemas, role_password=PASSWORD, **choice)
        wal.install(self.owner_url, wanted)
        self.let_replicate()

    def let_replicate(self):
        run_sql(self.superuser_url, f"alter role {self.role} replication")

    def install_ledger(self):
        """`init --ledger-only`."""
        with shared.session(self.ledger_database.owner_url) as connection:
            shared.apply(connection, shared.plan_ledger(connection, PASSWORD))

    def slots(self):
        return self.sql(
            "select slot_name from pg_replication_slots where database = %s", [self.name]
        )

    def end_streams(self):
        run_sql(
            self.superuser_url,
            "select pg_terminate_backend(active_pid, 10000) from pg_replication_slots "
            "where database = current_database()",
        )

    def drop(self):
        self.end_streams()
        super().drop()
        self.ledger_database.drop()
