-- A resolution closes the alarms that its author saw. A run that turns suspect afterwards is in the
-- queue again.

create or replace function statewatch.index_alarm(run_id text) returns void
language plpgsql as $$
declare
    latest record;
    last statewatch.entries;
    is_suspect boolean;
    resolved json;
    resolved_for text[];
    is_reopened boolean;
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
    resolved_for := array(select json_array_elements_text(resolved -> 'raised_by'));
    is_reopened := resolved is not null and is_suspect and 'reviewer' <> all (resolved_for);
    if is_reopened then
        resolved := null;
    end if;
    new_cause := case
        when last.rehearse then null  -- it left nothing to repair
        when is_reopened then 'suspect_run'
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

    insert into statewatch.alarms as earlier (
        run, seq, at, agent, cause, raised_by, resolution, mistaken
    ) values (
        run_id, last.seq, last.at, last.agent, new_cause,
        case when resolved is null
            then coalesce(last.broken, '{}') || array(select 'reviewer'::text where is_suspect)
            else resolved_for
        end,
        resolved ->> 'resolution', array(select json_array_elements_text(resolved -> 'mistaken'))
    )
    on conflict (run) do update set cause = excluded.cause, raised_by = excluded.raised_by,
        resolution = excluded.resolution, mistaken = excluded.mistaken,
        raised_at = case when earlier.cause is null or earlier.resolution is not null
            then now() else earlier.raised_at
        end,
        announce_at = case when is_reopened and earlier.resolution is not null
            then now() else earlier.announce_at
        end;
end $$;

do $$
begin
    perform statewatch.index_alarm(run)
    from (select run from statewatch.alarms where resolution is not null) as resolved;
end $$;
