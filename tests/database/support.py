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
# As pg_net has it: a superuser's table in an extension, on which everybody has every right.
QUEUE = """
create schema net;
create unlogged table net.queue (id bigserial, url text);
alter extension plpgsql add table net.queue;
create function net.post(url text) returns void language sql
    as 'insert into net.queue (url) values (url)';
grant usage on schema net to public;
grant all on net.queue, net.queue_id_seq to public;
"""
# {admin} is the login that the customer gets, and {group} the service's role for such logins.
SERVICES = {
    "rds": """
        create role {group} in role pg_monitor, pg_signal_backend;
        alter database {database} owner to {admin};
        -- Aurora refuses these unless wal_level is logical.
        revoke all on function
            pg_current_wal_lsn, pg_current_wal_insert_lsn, pg_current_wal_flush_lsn from public;
    """,
    "cloud_sql": """
        create role {group} createdb createrole in role pg_monitor;
        alter database {database} owner to {group};
    """,
    "azure": """
        create role {group} in role pg_monitor;
        alter database {database} owner to {group};
        alter schema public owner to {group};
    """,
    "supabase": """
        create role {group} noinherit;
        alter role {admin} replication bypassrls;
        alter role {admin} set statement_timeout = '2min';
        alter database {database} owner to {admin};
        create schema auth; create table auth.users (id int); grant all on auth.users to {admin};
        alter default privileges for role {admin} in schema public grant all on tables to {group};
        alter default privileges for role {admin} in schema public grant all on routines to {group};
        create publication realtime;
    """,
    "neon": """
        create role {group} createdb createrole replication bypassrls
            in role pg_read_all_data, pg_write_all_data, pg_monitor;
        alter database {database} owner to {admin};
    """,
}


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
