import re
import shlex
import subprocess

import psycopg

TICKETS = "create table tickets (id serial primary key, status text);"
EVENTS = """
create table events (id int, region text, note text, primary key (id, region))
    partition by list (region);
create table events_eu partition of events for values in ('eu');
create table events_us (note text, region text not null, id int not null);
alter table events attach partition events_us for values in ('us');
"""


def run_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description is not None else []


def direct_write(url, statement):
    """What becomes of a write that does not go through a sidecar."""
    try:
        run_sql(url, statement)
    except psycopg.errors.CheckViolation as error:
        assert "were not judged" in str(error)
        return "guarded"
    except psycopg.errors.InsufficientPrivilege:
        return "denied"
    return "committed"


def advised_flags(text):
    """The flags of each `statewatch init` that a message advises, past --database and --role."""
    commands = re.findall(r"statewatch init --database OWNER_URL --role \w+([^`\n]*)", text)
    return [shlex.split(command) for command in commands]


def program(app, name, *arguments, **options):
    """Run one of PostgreSQL's programs, which has to succeed without a complaint."""
    done = subprocess.run([app.cluster.programs / name, *arguments], capture_output=True, **options)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout
