-- An erased entry no longer ties its hash to the one before, so a checkpoint's hash alone would not
-- pin what precedes it. The lineage is a second running hash, over only what erasing leaves: each
-- entry's hash and its verdict. `format.descend` computes the same.

create function statewatch.lineage(start bytea, after bigint, through bigint) returns bytea
language plpgsql stable set enable_seqscan = off set enable_sort = off set jit = off as $$
declare
    part bytea;
begin
    for part in
        select hash || convert_to(format(
            E'%s\n%s\n%s\n%s\n%s\n%s\n%s\n%s',
            kind, decision, ending, verdict, silent::text, agent, run, workflow
        ), 'UTF8')
        from statewatch.entries where seq > after and seq <= through order by seq
    loop
        start := sha256(start || part);
    end loop;
    return start;
end $$;

-- Where entries were pruned before now, it starts from the last one's hash.
alter table statewatch.chain add lineage bytea, add pruned_lineage bytea;
update statewatch.chain
set pruned_lineage = pruned_hash, lineage = statewatch.lineage(pruned_hash, pruned_seq, seq);

create function statewatch.extend_lineage() returns trigger
language plpgsql as $$
begin
    new.lineage := statewatch.lineage(old.lineage, old.seq, new.seq);
    return new;
end $$;
create trigger extend_lineage before update of seq on statewatch.chain
for each row execute function statewatch.extend_lineage();

-- Removes the oldest entries, up to the first that is still needed, and seals a record of it.
-- Returns how many there were.
create or replace function statewatch.prune(before timestamptz, dry_run boolean) returns bigint
language plpgsql security definer
set search_path = pg_catalog, pg_temp set timezone = 'UTC' as $$
declare
    tip statewatch.chain;
    keep bigint;  -- the first entry that stays
    last_hash bytea;
    last_lineage bytea;
    policies text[];
begin
    -- Keeps out another prune, but not sealing.
    lock table statewatch.entries in share update exclusive mode;
    select * into strict tip from statewatch.chain;
    select coalesce(min(seq), tip.seq + 1) into keep
    from statewatch.entries where at >= before and seq <= tip.seq;
    -- A run that reaches past that point or is open stays whole, and so does a live approval.
    select least(keep, min(seq)) into keep from statewatch.entries
    where seq < keep and run in (
        select run from statewatch.entries where seq >= keep
        union all select id from statewatch.open_runs
        union all select run from statewatch.approvals where expires_at > now() and state <> 'used'
    );
    -- If all that a signature covers goes, it stays to vouch for the point of the cut.
    if exists (select from statewatch.entries where seq = keep - 1 and kind = 'checkpoint') then
        keep := keep - 1;
    end if;
    if dry_run or keep - 1 <= tip.pruned_seq then
        return greatest(keep - 1 - tip.pruned_seq, 0);
    end if;

    -- Later decisions may have been made under any of these, so their texts are sealed again.
    policies := array(
        select distinct on (ref) statewatch.entry(
            'policies_kept', jsonb_build_object('ref', ref),
            left(substr(body, strpos(body, ',"data":') + length(',"data":')), -1)
        )
        from statewatch.entries as old
        where kind in ('policies', 'policies_kept') and run is null and seq < keep
            and not exists (select from statewatch.entries where ref = old.ref and seq >= keep)
    );
    select hash into strict last_hash from statewatch.entries where seq = keep - 1;
    last_lineage := statewatch.lineage(tip.pruned_lineage, tip.pruned_seq, keep - 1);
    delete from statewatch.entries where seq < keep;

    update statewatch.chain
    set pruned_seq = keep - 1, pruned_hash = last_hash, pruned_lineage = last_lineage;
    delete from statewatch.approvals
    where not exists (select from statewatch.entries where ref = approvals.id);
    perform statewatch.seal_or_reserve(policies || statewatch.entry('prune', '{}', json_build_object(
        'seq', keep - 1, 'hash', encode(last_hash, 'hex'), 'before', before,
        'login', session_user, 'lineage', encode(last_lineage, 'hex')
    )::text));
    return keep - 1 - tip.pruned_seq;
end $$;

grant execute on function statewatch.lineage to statewatch_ledger;

-- Statistics hold samples, which would outlast an erasure once the table is empty.
alter table statewatch.shared_runs alter calls set statistics 0;
