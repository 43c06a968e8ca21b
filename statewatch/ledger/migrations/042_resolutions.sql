-- What people made of runs that raised an alarm, and the queue of those that nobody has closed.

create index resolutions on statewatch.entries (run, seq) where kind = 'resolution';

-- Derived from the entries, so that the queue reads neither the runs that passed nor those that
-- were resolved. `index_alarm` makes a run's row anew.
create table statewatch.alarms (
    run text collate "C" primary key,
    seq bigint not null,  -- this and `at` are of the run's ending
    at timestamptz not null,
    agent text,
    cause text,  -- why it is in the queue, or would be if it were not resolved
    raised_by text[] not null,  -- each `policy/rule`, and `reviewer`
    resolution text,
    mistaken text[] not null,  -- those of `raised_by` whose alarm was false
    raised_at timestamptz not null default now(),
    announce_at timestamptz default now()  -- when the webhook is next tried; null once it was told
);
create index unresolved_alarms on statewatch.alarms (at, seq)
    where cause is not null and resolution is null;
create index alarms_to_announce on statewatch.alarms (agent, raised_at)
    where cause is not null and resolution is null and announce_at is not null;

create function statewatch.index_alarm(run_id text) returns void
language plpgsql as $$
declare
    latest record;
    last statewatch.entries;
    is_suspect boolean;
    resolved json;
    new_cause text;
begin
    select min(seq) filter (where ending is not null) as ending,
        max(seq) filter (where kind = 'review') as review,
        max(seq) filter (where kind = 'resolution') as resolution,
        bool_or(silent or verdict = 'fail' and ending = 'abandoned') as failed_unseen
    into latest from statewatch.entries where run = run_id;
    if latest.ending is null
        or not coalesce(latest.failed_unseen, false)
            and coalesce(latest.review, latest.resolution) is null
    then
        return;
    end if;

    select * into last from statewatch.entries where seq = latest.ending;
    is_suspect := exists (
        select from statewatch.entries
        where seq = latest.review and split_part(body, ',"data":', 1) like '%"review":"suspect"%'
    );
    select (split_part(body, ',"data":', 1) || '}')::json into resolved
    from statewatch.entries where seq = latest.resolution;
    new_cause := case
        when last.rehearse then null  -- it left nothing to repair
        when last.silent then 'silent_failure'
        when last.verdict = 'fail' and last.ending = 'abandoned' then 'abandoned_failure'
        when is_suspect then 'suspect_run'
    end;
    -- A row that is there stays, so that the webhook is not told of its run again.
    if new_cause is null and resolved is null
        and not exists (select from statewatch.alarms where run = run_id)
    then
        return;
    end if;

    insert into statewatch.alarms (run, seq, at, agent, cause, raised_by, resolution, mistaken)
    values (
        run_id, last.seq, last.at, last.agent, new_cause,
        case when resolved is null
            then coalesce(last.broken, '{}') || array(select 'reviewer'::text where is_suspect)
            else array(select json_array_elements_text(resolved -> 'raised_by'))
        end,
        resolved ->> 'resolution', array(select json_array_elements_text(resolved -> 'mistaken'))
    )
    on conflict (run) do update set cause = excluded.cause, raised_by = excluded.raised_by,
        resolution = excluded.resolution, mistaken = excluded.mistaken;
end $$;

create function statewatch.follow_alarms() returns trigger
language plpgsql as $$
begin
    if tg_table_name = 'chain' then
        delete from statewatch.alarms where seq <= new.pruned_seq;
    else
        perform statewatch.index_alarm(new.run);
    end if;
    return null;
end $$;

-- The ending of a whole job may follow its review. That of a lone write which passed costs nothing.
create trigger follow_alarms after insert on statewatch.entries for each row
when (
    new.kind in ('review', 'resolution') or new.verdict = 'fail'
    or new.origin in ('api', 'implicit')
)
execute function statewatch.follow_alarms();
create trigger follow_alarms after update of pruned_seq on statewatch.chain for each row
execute function statewatch.follow_alarms();

do $$
begin
    perform statewatch.index_alarm(run) from (
        select run from statewatch.entries where verdict = 'fail'
        union select run from statewatch.entries where kind = 'review'
    ) as earlier;
    update statewatch.alarms set announce_at = null;
end $$;

-- False if the run's ending is not in the chain, as after a prune.
create function statewatch.record_resolution(
    run_id text, outcome text, raised_by text[], mistaken text[], data text
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform statewatch.extend_chain(array[statewatch.entry('resolution', jsonb_build_object(
        'run', run, 'agent', agent, 'workflow', workflow, 'resolution', outcome,
        'raised_by', raised_by, 'mistaken', mistaken, 'login', session_user
    ), data)])
    from (
        select run, agent, workflow from statewatch.entries
        where run = run_id order by ending is null, seq limit 1
    ) as its
    where statewatch.has_ended(run_id);
    return found;
end $$;

grant select, update (announce_at) on statewatch.alarms to statewatch_ledger;
grant execute on function statewatch.record_resolution to statewatch_ledger;
