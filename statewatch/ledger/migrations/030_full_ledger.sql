-- Pruning a ledger that has no room left, not even for the record of the prune.

-- Room that is taken beforehand: a page for each row, on which its `piece` can change in place.
-- The pieces, in order, are the entries of prunes that wait to be sealed, one a line.
create table statewatch.reserve (
    place integer not null,
    padding bytea not null,  -- keeps a second row off the page, also after a restore
    piece bytea not null default ''
) with (fillfactor = 10, toast_tuple_target = 8160);
alter table statewatch.reserve
    alter padding set storage plain, alter piece set storage plain, replica identity full;
insert into statewatch.reserve select generate_series(0, 127), convert_to(repeat(' ', 450), 'UTF8');
alter table statewatch.chain add prune_waits boolean not null default false;

-- Only vacuum makes the room of pruned entries usable, and it would wait for a fifth to be dead.
alter table statewatch.entries set (autovacuum_vacuum_scale_factor = 0);

create function statewatch.waiting_entries() returns text[]
language sql stable
return (
    select string_to_array(convert_from(string_agg(piece, '' order by place), 'UTF8'), chr(10))
    from statewatch.reserve
);

-- Seals these entries, after those that wait. If there is no room, they all wait.
create function statewatch.seal_or_reserve(bodies text[]) returns void
language plpgsql as $$
declare
    piece_bytes constant integer := 3000;
    kept bytea := '';
begin
    perform from statewatch.chain for update;
    bodies := statewatch.waiting_entries() || bodies;
    begin
        perform statewatch.extend_chain(bodies);
    exception when disk_full then
        kept := convert_to(array_to_string(bodies, chr(10)), 'UTF8');
        if length(kept) > piece_bytes * (select count(*) from statewatch.reserve) then
            raise;
        end if;
    end;
    update statewatch.reserve set piece = substr(kept, place * piece_bytes + 1, piece_bytes)
    where piece <> substr(kept, place * piece_bytes + 1, piece_bytes);
    update statewatch.chain set prune_waits = kept <> '';
end $$;

create function statewatch.seal_prunes() returns void
language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
begin
    perform from statewatch.chain where prune_waits for update skip locked;
    if found then
        perform statewatch.seal_or_reserve('{}');
    end if;
end $$;

-- Removes the oldest entries, up to the first that is still needed, and seals a record of it.
-- Returns how many there were.
create or replace function statewatch.prune(before timestamptz, dry_run boolean) returns bigint
language plpgsql security definer
set search_path = pg_catalog, pg_temp set timezone = 'UTC' as $$
declare
    tip statewatch.chain;
    keep bigint;  -- the first entry that stays
    last_hash bytea;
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
    delete from statewatch.entries where seq < keep;

    update statewatch.chain set pruned_seq = keep - 1, pruned_hash = last_hash;
    delete from statewatch.approvals
    where not exists (select from statewatch.entries where ref = approvals.id);
    perform statewatch.seal_or_reserve(policies || statewatch.entry('prune', '{}', json_build_object(
        'seq', keep - 1, 'hash', encode(last_hash, 'hex'), 'before', before,
        'login', session_user
    )::text));
    return keep - 1 - tip.pruned_seq;
end $$;

grant select on statewatch.reserve to statewatch_ledger;
grant execute on function statewatch.waiting_entries, statewatch.seal_prunes to statewatch_ledger;
