"""Servers that send `CREATE ... IF NOT EXISTS` when they start."""

import psycopg
import pytest

from tests.gate.shop import POLICY, SCHEMA, blocked

MORE = """
create index by_note on accounts (note);
create sequence numbers;
create schema other; create table other."Odd %s" (id int);
create table "Odd 100" ("2  b" int); create table "Odd ?" ();
"""
PRESENT = [
    "CREATE TABLE IF NOT EXISTS Accounts (\n id serial primary key, note text default 'a;$$b')",
    '/* start */ create unlogged table if not exists other . "Odd %s"(id int); -- done',
    "create unique index if not exists BY_NOTE on public.accounts using btree (note)",
    'create index if not exists "by_note" on "accounts"(note)',
    'create table if not exists "Odd 100" ("new\nline" int)',
    'alter table "Odd 100" add if not exists "2  b" int',
    "create sequence if not exists numbers start 7",
    "create schema if not exists other",
    "alter table accounts add column if not exists balance numeric(10, 2) not null default 0",
]
ABSENT = [
    "create table if not exists missing (id int)",
    'create table if not exists "Accounts" (id int)',
    'create table if not exists "Odd 200" (id int)',
    "create table if not exists other.accounts (id int)",
    "create index if not exists missing on accounts (note)",
    "create schema if not exists missing",
    "alter table accounts add column if not exists missing int",
    "alter table accounts add column if not exists note text, drop column balance",
]


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(SCHEMA + MORE, schemas=("public", "other")), POLICY)


@pytest.mark.parametrize("prepare", [False, True])
def test_what_exists_is_skipped_and_the_rest_refused(sidecar, prepare):
    with sidecar.connect() as connection:
        notices = []
        connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        for statement in PRESENT:
            connection.execute(statement, prepare=prepare)
        assert sum(notice.endswith("already exists, skipping") for notice in notices) == len(
            PRESENT
        )
        for statement in ABSENT:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement, prepare=prepare)


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_whole_script_is_judged_as_ever(sidecar, autocommit):
    script, run = "\n;".join(PRESENT) + "; insert into accounts values ({}, {})", sidecar.open()
    with sidecar.connect(run, autocommit=autocommit) as connection:
        connection.execute(script.format(int(autocommit), 1))
    assert sidecar.finish(run)["verdict"] == "pass"
    with blocked(), sidecar.connect(autocommit=autocommit) as connection:
        connection.execute(script.format(5, -1))


def test_a_table_that_the_role_may_create_is_created(sidecar):
    with sidecar.connect(options="-c search_path=pg_temp,public") as connection:
        for _ in range(2):
            connection.execute("create table if not exists accounts (mine int)")
        assert connection.execute("select mine from accounts").fetchall() == []
