"""A ledger that is full on demand. It fails as a full tablespace does, and fills no disk."""

import psycopg

_LIMIT = """
create schema if not exists disk;
create table disk.is_full (since timestamptz default now());
create function disk.extend() returns trigger language plpgsql security definer as $$
begin
    if exists (select from disk.is_full) then
        raise disk_full using message = 'could not extend file: No space left on device';
    end if;
    return new;
end $$;
revoke all on function disk.extend from public;
create trigger extend before insert on statewatch.inbox for each row execute function disk.extend();
create trigger extend before insert on statewatch.entries
    for each row execute function disk.extend();
"""


def install(admin: psycopg.Connection) -> None:
    admin.execute(_LIMIT)


def fill(admin: psycopg.Connection) -> None:
    admin.execute("insert into disk.is_full default values")


def free(admin: psycopg.Connection) -> None:
    admin.execute("delete from disk.is_full")
