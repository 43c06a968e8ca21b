-- A model's reviews of runs, and the work that is waiting for one.

-- The expression is _REVIEW_VERDICT of filters.py, which explains it.
create index reviews_by_verdict on statewatch.entries (
    substring(split_part(body, ',"data":', 1) from '"review":"([a-z]+)"'), run
) where kind = 'review';

-- Does nothing for a run that is not in the chain, as after a prune.
create function statewatch.record_review(run_id text, outcome text, data text) returns void
language sql security definer set search_path = pg_catalog, pg_temp
begin atomic
    insert into statewatch.inbox (evidence)
    select convert_to(statewatch.entry('review', jsonb_build_object(
        'run', run, 'agent', agent, 'workflow', workflow, 'review', outcome
    ), data), 'UTF8')
    from statewatch.entries where run = run_id and kind <> 'approval' limit 1;
end;

-- The work is found by following the chain, so that a run's ending does nothing for it, and a
-- sidecar's death loses none. This is how far it has been followed for each agent.
create table statewatch.review_cursors (
    agent text primary key,
    seq bigint not null
) with (fillfactor = 10);

create table statewatch.review_queue (
    run text collate "C" primary key,
    agent text not null,
    seq bigint not null,  -- the latest entry that calls for the review
    due_at timestamptz not null,
    sidecar text  -- who is at it; the claim lasts as long as that lease
);
create index on statewatch.review_queue (agent, due_at);

-- Queues the sampled runs that have both ended and dialogue, whichever came last.
create function statewatch.queue_reviews(agent_name text, sample float8, span_wait float8)
returns void
language plpgsql as $$
declare
    most_entries constant integer := 20000;
    -- Review that was off for a month must not begin by paying for that month.
    oldest constant timestamptz := now() - interval '1 day';
    tip constant bigint := (select seq from statewatch.chain);
    after bigint;
    through bigint;
begin
    select seq into after from statewatch.review_cursors
    where agent = agent_name and seq <> tip for update skip locked;
    if not found then
        return;
    end if;
    through := least(tip, after + most_entries);
    insert into statewatch.review_queue as queued (run, agent, seq, due_at)
    select run, agent_name, latest, now() + make_interval(secs => span_wait * by_spans::integer)
    from (
        select run, max(seq) as latest from statewatch.entries
        where seq > after and seq <= through and at > oldest and agent = agent_name
            and (kind = 'messages' or (ending is not null and origin in ('api', 'implicit')))
        group by run
    ) as touched, lateral (
        select count(ending) > 0 as has_ended, bool_or(kind = 'messages') as has_dialogue,
            bool_or(kind = 'messages' and body ~ '"span":"[^"]') as by_spans,
            count(*) filter (where rehearse) > 0 as is_rehearsal
        from statewatch.entries where run = touched.run
    ) as its
    where has_ended and has_dialogue and not is_rehearsal
        -- By the id, so that a run is in or out once and for all.
        and ('x' || encode(sha256(convert_to(run, 'UTF8')), 'hex'))::bit(32)::bigint < sample * 2 ^ 32
    on conflict (run) do update set seq = excluded.seq, due_at = excluded.due_at;
    update statewatch.review_cursors set seq = through where agent = agent_name;
end $$;

-- `busy` are the runs that this sidecar is at. Another claim of its own is one that it forgot.
create function statewatch.claim_reviews(agent_name text, sidecar_id text, busy text[], most integer)
returns setof statewatch.review_queue
language sql
begin atomic
    with chosen as materialized (
        select run from statewatch.review_queue as queued
        where agent = agent_name and due_at <= now() and run <> all (busy) and not exists (
            select from statewatch.sidecars
            where id = queued.sidecar and id <> sidecar_id and not revoked and expires_at > now()
        )
        order by due_at limit most for update skip locked
    )
    update statewatch.review_queue set sidecar = sidecar_id
    where run in (select run from chosen) returning *;
end;

-- Ends a claim, with a review unless `outcome` is null. False if the claim is another's by now.
-- A run that has gained dialogue since the claim stays in the queue.
create function statewatch.finish_review(
    run_id text, claimed_seq bigint, sidecar_id text, outcome text, data text
) returns boolean
language plpgsql as $$
begin
    update statewatch.review_queue set sidecar = null where run = run_id and sidecar = sidecar_id;
    if not found then
        return false;
    end if;
    delete from statewatch.review_queue where run = run_id and seq = claimed_seq;
    if outcome is not null then
        perform statewatch.record_review(run_id, outcome, data);
    end if;
    return true;
end $$;

grant select, insert, update, delete on statewatch.review_cursors, statewatch.review_queue
    to statewatch_ledger;
grant execute on function statewatch.record_review, statewatch.queue_reviews,
    statewatch.claim_reviews, statewatch.finish_review to statewatch_ledger;
