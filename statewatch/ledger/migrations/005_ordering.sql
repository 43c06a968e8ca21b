-- An inbox that works where every table is published, and where WAL positions are not to be had.

-- PostgreSQL refuses to delete from a published table that has no replica identity.
alter table statewatch.inbox replica identity full;

-- Entries are sealed in the order in which they were written, and a row's `xmin` tells that order:
-- transaction ids come from one counter, which never goes back as a clock can. A restore gives all
-- rows one `xmin`, and then `written_at` decides. Only rows from before this migration have a
-- `position`.
alter table statewatch.inbox
    alter position drop default,
    alter position drop not null,
    add written_at timestamptz;
alter table statewatch.inbox alter written_at set default pg_catalog.clock_timestamp();

-- The application's transaction took its id at its first write, which may be long ago. The handler
-- makes this a subtransaction, which takes a new one.
create or replace function statewatch.append_evidence(evidence bytea) returns void
language plpgsql as $$
begin
    insert into statewatch.inbox (evidence) values ($1);
exception when others then
    raise;
end $$;

-- Seals one batch, and says whether more is waiting. Without `wait` it leaves the work to a
-- sealer that is at it already. It skips the inbox's dead rows by looking only at transactions
-- that the last sealer could not see; `sweep` looks at all, as is needed after a restore.
create or replace function statewatch.seal(wait boolean default true, sweep boolean default false)
returns boolean
language plpgsql security definer
set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
    most_rows constant integer := 2000;
    most_bytes constant integer := 16 << 20;
    since pg_snapshot;
    snapshot pg_snapshot := pg_current_snapshot();
    newer xid8;
    running xid8[];
    places tid[];
    more boolean;
    batch bytea[];
    item bytea;
begin
    -- A snapshot from the future was restored from another cluster, and says nothing of this one.
    select seen into since from statewatch.chain
    where not sweep and pg_snapshot_xmax(seen) <= pg_snapshot_xmax(snapshot);
    newer := coalesce(pg_snapshot_xmax(since), '0');
    running := array(select pg_snapshot_xip(since));
    perform from statewatch.inbox where xid >= newer or xid = any (running) limit 1;
    if not found then
        return false;
    elsif wait then
        perform from statewatch.chain for update;
    else
        perform from statewatch.chain for update skip locked;
        if not found then
            return false;
        end if;
    end if;

    select array_agg(ctid) filter (where earlier < most_bytes),
        count(*) = most_rows or max(earlier) >= most_bytes
    into places, more
    from (
        select ctid, sum(size) over (order by turn) - size as earlier
        from (
            select ctid, octet_length(evidence) as size,
                row_number() over (order by position, age(xmin) desc, written_at) as turn
            from statewatch.inbox
            where xid >= newer or xid = any (running) order by turn limit most_rows
        ) as oldest
    ) as sized;
    if places is null then
        return false;
    end if;
    with taken as (delete from statewatch.inbox where ctid = any (places) returning xmin, *)
    select array_agg(evidence order by position, age(xmin) desc, written_at) into batch from taken;

    begin
        select string_agg(part, decode('0a', 'hex')) into item from unnest(batch) as part;
        perform statewatch.extend_chain(string_to_array(convert_from(item, 'UTF8'), chr(10)));
    exception when data_exception or integrity_constraint_violation or program_limit_exceeded
        or feature_not_supported
    then
        -- What is no entry must neither stop the chain nor vanish.
        foreach item in array batch loop
            begin
                perform statewatch.extend_chain(
                    string_to_array(convert_from(item, 'UTF8'), chr(10))
                );
            exception when data_exception or integrity_constraint_violation
                or program_limit_exceeded or feature_not_supported
            then
                perform statewatch.extend_chain(array[
                    statewatch.entry('unreadable', '{}', '{"hex":"' || encode(item, 'hex') || '"}')
                ]);
            end;
        end loop;
    end;
    update statewatch.chain set seen = case when more then since else snapshot end;
    return more;
end $$;
