-- Under serial attribution a sidecar shares its runs only once a guest has asked it to, so that
-- one which works alone pays nothing. Null for a sidecar that cannot share: a released one, or one
-- without a gate.
alter table statewatch.sidecars add asked_to_share boolean;

-- A call that is known by its turn has no trace that stands for its run.
create or replace function statewatch.share_call(run_id text, trace text, in_flight text)
returns boolean
language plpgsql as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    insert into statewatch.shared_runs as shared (id, calls) values (run_id, in_flight)
    on conflict (id) do update set calls = in_flight where shared.closed_at is null;
    if trace is null then
        return true;
    end if;
    insert into statewatch.shared_traces as known values (trace, run_id)
    on conflict (id) do update set run = run_id
    where known.run = run_id
        or not exists (select from statewatch.open_runs where id = known.run and not ended);
    return found;
end $$;

-- Only for a call that names no run. It has no entry from which a guest could learn its policies.
alter table statewatch.shared_runs add workflow text;
