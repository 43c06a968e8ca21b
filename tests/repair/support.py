import itertools
import subprocess
from contextlib import contextmanager

from statewatch.ledger import reading
from statewatch.repair import undoing
from tests.support.sidecar import eventually, statewatch

_numbers = itertools.count()
TABLES = """
select oid::regclass::text from pg_class
where relkind = 'r' and relnamespace::regnamespace::text !~ '^(pg_|information_schema|statewatch)'
"""


class Scene:
    """An application with its sidecar, in which runs are made and undone."""

    def __init__(self, app, sidecar):
        self.app, self.sidecar, self.sql = app, sidecar, app.sql

    def run(self, *commits, **opening):
        """A commit is SQL through the gate, or else a function that acts for someone else."""
        run = self.sidecar.open(id=f"run-{next(_numbers)}", **opening)
        with self.sidecar.connect(run) as gate:
            for commit in commits:
                commit() if callable(commit) else gate.execute(commit)
        return self.finish(run)

    def finish(self, run):
        self.sidecar.finish(run)
        with reading.connect(self.app.ledger_url) as ledger:
            eventually(lambda: reading.catch_up(ledger) or reading.load_run(ledger, run).ending)
        return run

    def outsider(self, statement):
        return lambda: self.sql(statement)

    def state(self):
        """Each table's rows, as text."""
        query = " union all ".join(
            f"select {number}, whole::text from only {name} whole"
            for number, (name,) in enumerate(self.sql(f"{TABLES} order by 1"))
        )
        return sorted(self.sql(query))

    @contextmanager
    def undoer(self, run, *ignore, **options):
        with reading.connect(self.app.ledger_url) as ledger:  # noqa: SIM117
            with undoing.connect(self.app.owner_url) as database:
                yield undoing.Undoer(ledger, database, run, ignore, **options)

    def undo(self, run, *ignore, **options):
        """Previews and applies. The two must agree, and only a success may change anything."""
        before = self.state()
        with self.undoer(run, *ignore, **options) as undoer:
            preview = undoer.preview()
            assert self.state() == before
            report = undoer.apply("dana", "a mistake")
        assert report.conflicts == preview.conflicts
        assert report.state == "applied" or self.state() == before
        return report

    def command(self, run, *flags, database=None):
        urls = ("--ledger", self.app.ledger_url, "--database", database or self.app.owner_url)
        return statewatch("runs", "undo", run, *urls, *flags)


def psql(scene, script):
    command = [scene.app.cluster.programs / "psql", "-X", "-v", "ON_ERROR_STOP=1"]
    odd = {"PGOPTIONS": "-c standard_conforming_strings=off -c intervalstyle=sql_standard"}
    odd |= {"PGCLIENTENCODING": "LATIN1", "PGTZ": "Asia/Tokyo", "PGDATESTYLE": "German"}
    return subprocess.run(
        [*command, scene.app.owner_url], input=script, env=odd, text=True, capture_output=True
    )
