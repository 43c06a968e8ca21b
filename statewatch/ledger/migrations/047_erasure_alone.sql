-- The ledger's login may erase. So the database works out what is left of each entry, and the
-- caller has no say in it beyond naming the run, themselves and a reason.

drop function statewatch.erase;

-- As `defused`, and `restored` gives back the very text.
create function statewatch.parsed(json_text text) returns json
language sql immutable
return statewatch.defused(replace(json_text, E'\x7f', E'\x7fdel'))::json;

create function statewatch.restored(json_text text) returns text
language sql immutable
return replace(replace(replace(json_text, E'\x7fu005c', E'\\\\'), E'\x7fu', E'\\u'), E'\x7fdel', E'\x7f');

-- For each key that stays, a plan has `true`, the JSON text that takes the place of its value, or
-- the plan for the object or objects there.
create function statewatch.keeping(whole text, blank text default '') returns jsonb
language sql immutable
return (
    select jsonb_object_agg(name, plan)
    from (values (whole, jsonb 'true'), (blank, to_jsonb(text '"(erased)"'))) as lists (names, plan),
        regexp_split_to_table(names, '\s+') as name
    where name <> ''
);

-- All that is not listed here goes. Where a reader needs a key, its value is replaced, so that an
-- erased run is read as any other.
create function statewatch.erasure_plan() returns jsonb
language plpgsql immutable as $$
declare
    judged constant jsonb := jsonb_build_object(
        'findings', statewatch.keeping('kind policy rule table column tool irreversible', 'message'),
        'errors', statewatch.keeping('policy rule sqlstate', 'message')
    );
    call constant jsonb := judged || '{"arguments": "{}"}' || statewatch.keeping(
        'id seq tool started_at ended_at is_error outcome retryable decision sqlstates',
        'error refusal'
    );
begin
    return jsonb_build_object(
        'head', statewatch.keeping(
            'at kind agent run workflow ref decision rules ending verdict silent kinds broken origin
            task model rehearse started_at cost_usd calls last_call_failed records sidecar committed
            opens intents review resolution raised_by mistaken login'
        ),
        'data', statewatch.keeping('policies policy_digest') || jsonb_build_object(
            'run', statewatch.keeping(
                'id agent workflow origin started_at task model policies policy_digest policy_set
                rehearse per_run settle_seconds'
            ),
            'call', call,
            'decision', judged || statewatch.keeping(
                'id subject at decision kept committed policy_digest by_guest inexact_rules', 'told'
            ) || jsonb_build_object(
                'statements', '[]',
                'call', call,
                'needs', statewatch.keeping('policy rule', 'fingerprint summary'),
                'approvals', statewatch.keeping('id policy rule state', 'reason')
            ),
            'end', judged || statewatch.keeping('at committed') || jsonb_build_object(
                'warnings', statewatch.keeping('kind server tool', 'message')
            ),
            -- It has to match its row of `approvals`, as `erase` leaves that.
            'approval', statewatch.keeping(
                'id agent policy rule run workflow state used_by requested_at seconds expires_at
                decided_at decided_by',
                'fingerprint summary reason'
            ),
            'review', statewatch.keeping(
                'verdict model prompt_version p_wrong at messages shortened dialogue_hidden
                run_had_ended input_tokens output_tokens',
                'error'
            ) || jsonb_build_object('findings', statewatch.keeping('kind', 'message')),
            'undo', statewatch.keeping(
                'by login database records tables partial ignored triggers', 'reason'
            ),
            'resolution', statewatch.keeping('outcome by at raised_by mistaken', 'reason')
        )
    );
end $$;

-- Keys keep their order and values their spelling, on which some conditions in SQL rest.
create function statewatch.pared(value json, plan jsonb) returns text
language plpgsql immutable as $$
begin
    if plan = 'true' or json_typeof(value) = 'null' and plan #>> '{}' <> '{}' then
        return value::text;
    elsif jsonb_typeof(plan) = 'string' then
        return plan #>> '{}';
    elsif json_typeof(value) = 'array' then
        return (
            select concat('[', string_agg(statewatch.pared(item, plan), ',' order by place), ']')
            from json_array_elements(value) with ordinality as items (item, place)
        );
    elsif json_typeof(value) = 'object' then
        return (
            select concat('{', string_agg(
                to_json(name)::text || ':' || statewatch.pared(item, plan -> name), ',' order by place
            ), '}')
            from json_each(value) with ordinality as items (name, item, place) where plan ? name
        );
    end if;
    return 'null';
end $$;

-- How often the rows in some entries' `data` were changed, by table and operation.
create function statewatch.change_counts(datas json[]) returns json
language sql immutable
return (
    select coalesce(array_to_json(array_agg(counted order by "table" collate "C", op)), '[]')
    from (
        select case when shape ->> 0 = 'public' or shape ->> 4 = '1' then '' else shape ->> 0 || '.' end
                || (shape ->> 1) as "table",
            op, sum(records) as records
        from (select data, (data -> 'tables')::jsonb as shapes from unnest(datas) as data offset 0) as entry,
            lateral (
                select shapes -> number as shape, op, count(*) as records
                from (
                    select (change ->> 0)::integer, case
                        when change ->> 1 is null then 'insert'
                        when change ->> 2 is null then 'delete'
                        else 'update'
                    end
                    from json_array_elements(data -> 'rows') as change
                ) as changes (number, op)
                group by number, op
            ) as of_entry
        group by 1, 2
    ) as counted
);

-- The new text of an entry, which the entry at `erasure_seq` is going to account for.
create function statewatch.remains(body text, plan jsonb, erasure text, erasure_seq bigint)
returns text
language plpgsql immutable as $$
declare
    head constant json := statewatch.parsed(split_part(body, ',"data":', 1) || '}');
    data constant json := statewatch.parsed(body) -> 'data';
    kept constant text := statewatch.pared(data, plan -> 'data');
begin
    return statewatch.restored(
        '{"format":3,' || left(substr(statewatch.pared(head, plan -> 'head'), 2), -1)
        || ',"erased":' || erasure_seq || ',"data":{' || concat_ws(
            ',',
            case when kept like '{"%' then left(substr(kept, 2), -1) end,
            '"erasure":' || erasure,
            case when data -> 'rows' is not null then
                '"counts":' || statewatch.change_counts(array[data])
            end
        ) || '}}'
    );
end $$;

-- An approval's entries repeat what it was about, whichever run they belong to.
create function statewatch.approvals_of(run_id text) returns text[]
language sql stable
return array(
    select ref from statewatch.entries where run = run_id and kind = 'approval'
    union
    select met ->> 'id' from statewatch.entries,
        json_array_elements(statewatch.parsed(body) #> '{data,decision,approvals}') as met
    where run = run_id and kind in ('decision', 'commit') and strpos(body, '"approvals":[') > 0
);

-- `who` holds the texts `by` and `reason`. Returns how many entries it erased.
create function statewatch.erase(run_id text, who json) returns bigint
language plpgsql security definer
set search_path = pg_catalog, pg_temp set timezone = 'UTC' set jit = off as $$
declare
    plan constant jsonb := statewatch.erasure_plan();
    said constant json := statewatch.parsed(who::text);
    named constant text := encode(convert_to('"run":' || to_json(run_id), 'UTF8'), 'hex');
    approval_ids text[];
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
    perform statewatch.decide_approval(id, false, who ->> 'by', null)
    from statewatch.approvals where id = any (approval_ids) and state = 'pending';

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

-- The planner's statistics hold samples of the old texts, and only the owner can replace them.
create function statewatch.renew_statistics() returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    analyze statewatch.entries, statewatch.approvals, statewatch.shared_runs, statewatch.entry_terms;
end $$;

grant execute on function statewatch.erase to statewatch_ledger;
grant execute on function statewatch.renew_statistics to statewatch_ledger;
