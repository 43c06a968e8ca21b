-- Reading the name out of `who` decoded the reason too, which may hold what the encoding lacks.

-- `who` holds the texts `by` and `reason`. Returns how many entries it erased.
create or replace function statewatch.erase(run_id text, who json) returns bigint
language plpgsql security definer
set search_path = pg_catalog, pg_temp set timezone = 'UTC' set jit = off as $$
declare
    plan constant jsonb := statewatch.erasure_plan();
    said constant json := statewatch.parsed(who::text);
    named constant text := encode(convert_to('"run":' || to_json(run_id), 'UTF8'), 'hex');
    approval_ids text[];
    waiting text;
    seqs bigint[];
    tip statewatch.chain;
    erasure text;
    old statewatch.entries;
    previous bytea;
    remains text;
    bindings json[] := '{}';
begin
    if (json_typeof(said -> 'by'), json_typeof(said -> 'reason')) is distinct from ('string', 'string')
        or btrim(said ->> 'by') = '' or btrim(said ->> 'reason') = ''
    then
        raise 'an erasure needs a name and a reason';
    end if;
    lock table statewatch.entries in share update exclusive mode;  -- as a prune does
    perform from statewatch.chain for update;
    perform from statewatch.index_cursor for update;
    while statewatch.seal(true, true) loop end loop;
    if exists (select from statewatch.open_runs where id = run_id) then
        raise 'the run is still open';
    end if;

    -- Nobody could see any more what a yes would be for.
    approval_ids := statewatch.approvals_of(run_id);
    for waiting in
        select id from statewatch.approvals where id = any (approval_ids) and state = 'pending'
    loop
        perform statewatch.decide_approval(
            waiting, false, statewatch.restored((said -> 'by')::text)::json #>> '{}', null
        );
    end loop;

    seqs := array(
        select seq from statewatch.entries
        where not starts_with(body, '{"format":3,') and seq = any (array(
            select seq from statewatch.entries where run = run_id
            union select seq from statewatch.entries
            where ref = any (approval_ids) and kind = 'approval'
            union select seq from statewatch.entries
            where run is null and kind = 'unreadable' and strpos(body, named) > 0
        ))
        order by seq
    );
    if seqs = '{}' then
        return 0;
    end if;
    -- A held run's decision is entered again when it commits.
    erasure := format(
        '{"by":%s,"reason":%s,"at":%s,"changes":%s}',
        said -> 'by', said -> 'reason', to_json(clock_timestamp()),
        statewatch.change_counts(array(
            select distinct on (data #>> '{decision,id}') data
            from (
                select statewatch.parsed(body) -> 'data' as data from statewatch.entries
                where run = run_id and kind in ('decision', 'commit') offset 0
            ) as decisions
            where data #>> '{decision,kept}' = 'true'
        ))
    );

    select * into strict tip from statewatch.chain;
    for old in select * from statewatch.entries where seq = any (seqs) order by seq loop
        previous := coalesce(
            (select hash from statewatch.entries where seq = old.seq - 1), tip.pruned_hash
        );
        -- Or else erasing would hide that it was tampered with.
        if old.hash <> sha256(previous || int8send(old.seq) || convert_to(old.body, 'UTF8')) then
            raise 'entry % is damaged', old.seq;
        end if;
        remains := statewatch.remains(old.body, plan, erasure, tip.seq + 1);
        update statewatch.entries set body = remains where seq = old.seq;
        bindings := array_append(bindings, json_build_array(old.seq, encode(
            sha256(previous || int8send(old.seq) || old.hash || convert_to(remains, 'UTF8')), 'hex'
        )));
    end loop;

    update statewatch.approvals
    set fingerprint = '(erased)', summary = '(erased)',
        reason = case when reason is not null then '(erased)' end
    where id = any (approval_ids);
    delete from statewatch.entry_terms where seq = any (seqs);
    delete from statewatch.review_queue where run = run_id;
    update statewatch.shared_runs set calls = null where id = run_id;
    delete from statewatch.shared_traces where run = run_id;
    -- Its head names no run, or a prune would have to keep that run for as long as this entry.
    perform statewatch.extend_chain(array[statewatch.entry('erasure', '{}', json_build_object(
        'run_id', run_id, 'erasure', statewatch.restored(erasure)::json, 'login', session_user,
        'entries', bindings
    )::text)]);
    return cardinality(seqs);
end $$;
