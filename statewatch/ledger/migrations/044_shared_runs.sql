-- Runs whose writes may pass the gate of a sidecar that does not own them, which is their guest.

-- Whether it looks for guests' commits before it judges a run. A released sidecar does not.
alter table statewatch.sidecars add shares_runs boolean not null default false;

create table statewatch.shared_runs (
    id text collate "C" primary key,
    calls text,  -- as JSON, those that may be in flight and so have no entry yet
    line xid8[] not null default '{}',  -- the transactions that came to be judged, and may be open
    guest_commits integer not null default 0,  -- how many were a guest's, committed or not
    closed_at timestamptz  -- from then on, no guest is let in
) with (fillfactor = 50);
create index on statewatch.shared_runs (closed_at);

-- The run that each call's trace stands for.
create table statewatch.shared_traces (
    id text collate "C" primary key,
    run text collate "C" not null references statewatch.shared_runs on delete cascade
);
create index on statewatch.shared_traces (run);

-- Neither function waits for the disk: a commit that relies on it comes later in the log.

-- False if the trace stands for another run that is open.
create function statewatch.share_call(run_id text, trace text, in_flight text) returns boolean
language plpgsql as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    insert into statewatch.shared_runs as shared (id, calls) values (run_id, in_flight)
    on conflict (id) do update set calls = in_flight where shared.closed_at is null;
    insert into statewatch.shared_traces as known values (trace, run_id)
    on conflict (id) do update set run = run_id
    where known.run = run_id
        or not exists (select from statewatch.open_runs where id = known.run and not ended);
    return found;
end $$;

-- Puts a transaction at the end of its run's line, and names those that it has to wait for.
-- Without a transaction it just looks. A guest that comes after the closing gets no row.
create function statewatch.line_up(run_id text, transaction xid8, is_guest boolean, closes boolean)
returns table (guests integer, earlier text[])
language plpgsql as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    return query
    insert into statewatch.shared_runs as shared (id, line, guest_commits, closed_at)
    values (
        run_id, array_remove(array[transaction], null), is_guest::integer,
        case when closes then now() end
    )
    on conflict (id) do update set
        line = array(
            select each_one from unnest(shared.line) as each_one
            where not pg_visible_in_snapshot(each_one, pg_current_snapshot())
        ) || excluded.line,
        guest_commits = shared.guest_commits + excluded.guest_commits,
        closed_at = coalesce(shared.closed_at, excluded.closed_at),
        calls = case when not closes then shared.calls end
    where shared.closed_at is null or not is_guest
    returning shared.guest_commits, array_remove(shared.line, transaction)::text[];
end $$;

grant select, insert, update, delete on statewatch.shared_runs, statewatch.shared_traces
    to statewatch_ledger;
grant execute on function statewatch.share_call, statewatch.line_up to statewatch_ledger;
