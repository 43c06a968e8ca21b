-- Undos. The rows are put back in another transaction, perhaps of another database. So an undo is
-- claimed here before that commits, and settled afterwards.

-- A row for each run whose undo is begun or done. The key keeps out a second one.
create table statewatch.undos (
    ending bigint primary key,  -- the entry that ended the run, whose id is free after a prune
    -- The transaction that puts the rows back. Its fate settles a claim whose maker has died.
    cluster bigint not null,
    xid xid8 not null,
    done boolean not null default false
);

create function statewatch.enter_undo(ending_seq bigint, entry_kind text, undo jsonb) returns void
language sql
begin atomic
    insert into statewatch.inbox (evidence)
    select convert_to(statewatch.entry(entry_kind, jsonb_build_object(
        'run', run, 'agent', agent, 'workflow', workflow
    ), '{"undo":' || undo::text || '}'), 'UTF8')
    from statewatch.entries where seq = ending_seq;
end;

-- Fails with a unique violation if the run has an undo already.
create function statewatch.begin_undo(ending_seq bigint, cluster_id bigint, writer xid8, undo jsonb)
returns void
language sql security definer set search_path = pg_catalog, pg_temp
begin atomic
    insert into statewatch.undos values (ending_seq, cluster_id, writer);
    select statewatch.enter_undo(ending_seq, 'undo_begun', undo);
end;

-- Does nothing if someone else has settled the claim.
create function statewatch.settle_undo(ending_seq bigint, writer xid8, committed boolean, undo jsonb)
returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if committed then
        update statewatch.undos set done = true where ending = ending_seq and xid = writer and not done;
    else
        delete from statewatch.undos where ending = ending_seq and xid = writer and not done;
    end if;
    if found then
        perform statewatch.enter_undo(
            ending_seq, case when committed then 'undo' else 'undo_failed' end, undo
        );
    end if;
end $$;

grant select on statewatch.undos to statewatch_ledger;
grant execute on function statewatch.begin_undo, statewatch.settle_undo to statewatch_ledger;
