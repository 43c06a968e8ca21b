-- Erasing a run. Each of its entries keeps its hash and gets a shorter text, which names an entry
-- of kind `erasure`. That entry holds a hash of each new text with its place in the chain.

-- Statistics hold samples, and no plan needs these.
alter table statewatch.inbox alter evidence set statistics 0;

-- `bodies` are the new texts of the entries `seqs`, and `record` says who and why. Nobody is
-- granted this: the ledger's owner may call it, and whom the owner allows.
create function statewatch.erase(run_id text, seqs bigint[], bodies text[], record json)
returns bigint
language plpgsql security definer
set search_path = pg_catalog, pg_temp set timezone = 'UTC' as $$
declare
    tip statewatch.chain;
    old statewatch.entries;
    given record;
    previous bytea;
    head text;
    remains text;
    bindings json[] := '{}';
begin
    lock table statewatch.entries in share update exclusive mode;  -- as a prune does
    select * into strict tip from statewatch.chain for update;
    perform from statewatch.index_cursor for update;
    if exists (select from statewatch.open_runs where id = run_id) then
        raise 'the run is still open';
    end if;

    for given in select * from unnest(seqs, bodies) as line (seq, body) loop
        select * into old from statewatch.entries where seq = given.seq
            and (run = run_id or kind in ('approval', 'unreadable'));
        previous := coalesce(
            (select hash from statewatch.entries where seq = given.seq - 1), tip.pruned_hash
        );
        -- Or else erasing would hide that it was tampered with.
        if (old.hash = sha256(previous || int8send(old.seq) || convert_to(old.body, 'UTF8')))
            is not true
        then
            raise 'entry % is damaged, or has just been pruned or erased', given.seq;
        end if;
        head := split_part(given.body, ',"data":', 1);
        if not statewatch.defused(split_part(old.body, ',"data":', 1) || '}')::jsonb
            @> (statewatch.defused(head || '}')::jsonb - 'format')
        then
            raise 'the head of entry % would be altered', given.seq;
        end if;

        remains := head || ',"erased":' || tip.seq + 1 || substr(given.body, length(head) + 1);
        update statewatch.entries set body = remains where seq = old.seq;
        bindings := bindings || json_build_array(old.seq, encode(
            sha256(previous || int8send(old.seq) || old.hash || convert_to(remains, 'UTF8')), 'hex'
        ));
        -- As remains.py leaves the row's copy in the entry.
        update statewatch.approvals
        set fingerprint = '(erased)', summary = '(erased)',
            reason = case when reason is not null then '(erased)' end
        where id = old.ref and old.kind = 'approval';
    end loop;

    delete from statewatch.entry_terms where seq = any (seqs);
    delete from statewatch.review_queue where run = run_id;
    update statewatch.shared_runs set calls = null where id = run_id;
    delete from statewatch.shared_traces where run = run_id;
    -- Its head names no run, or a prune would have to keep that run for as long as this entry.
    perform statewatch.extend_chain(array[statewatch.entry('erasure', '{}', json_build_object(
        'run_id', run_id, 'erasure', record, 'login', session_user, 'entries', bindings
    )::text)]);
    return tip.seq + 1;
end $$;
