-- What the gate calls at every commit, with less work. The earlier form of `take` stays, since a
-- sidecar of the first release calls it.
--
-- Starting a query costs more than running it, and an aggregate, a sort or a call of a SQL function
-- makes that start dearer. So the queries here are few and plain, the sidecar does the sorting, and
-- what is rare has a branch of its own.

-- Nothing if the transaction wrote nothing. Otherwise a JSON head, then one row for each captured
-- change: the table's oid and both images, between NUL bytes. All is UTF-8, whatever the client's
-- encoding. A held run keeps its mark (`keep_guard`) until it has been judged as a whole.
-- `capture` is the name of the role's triggers.
create function statewatch.take(secret bytea, flushed boolean, keep_guard boolean, capture name)
returns setof bytea
language plpgsql security definer
set search_path = pg_catalog, pg_temp
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
set plan_cache_mode = force_generic_plan
as $$
declare
    me xid8 := pg_current_xact_id_if_assigned();
    isolation text := current_setting('transaction_isolation');
    written oid[];
    watched oid[];
    marked boolean;
    untouched boolean := false;
    unwatched text[];
    versions text[];
    prepared bigint;
    mark tid;
    places tid[];
begin
    if me is null and not keep_guard then
        -- Of all writes, just those to a foreign table take no transaction id.
        perform from pg_foreign_table where ftrelid > 0 limit 1;
        if not found then
            return;
        end if;
    end if;
    perform from statewatch.gate_keys where digest = sha256(secret);
    if not found then
        raise cannot_connect_now using message = 'statewatch: not called by a live sidecar';
    end if;

    -- Locks show every table that was written, with or without a trigger. The counters, which
    -- may include earlier transactions, rule out indexes and statements that matched no row.
    -- A foreign table has neither counters nor a file.
    written := array(
        select relation from pg_lock_status()
        where pid = pg_backend_pid() and mode = 'RowExclusiveLock' and relation is not null and (
            pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
                + pg_stat_get_xact_tuples_deleted(relation) > 0
            or pg_relation_filenode(relation) is null or current_setting('track_counts') = 'off'
        )
    );
    marked := 'statewatch.unjudged'::regclass = any (written);
    written := array_remove(array_remove(
        written, 'statewatch.captured'::regclass::oid), 'statewatch.unjudged'::regclass::oid);
    if current_setting('transaction_read_only') = 'on' then
        -- As in a read-only turn of a held run, whose earlier turns have left their locks.
        perform from statewatch.captured where xid = me;
        untouched := not found;
    end if;

    -- The tables that have capture, and a 0 for each trigger that can be deferred.
    watched := array(
        select case when tgdeferrable then 0 else tgrelid end from pg_trigger
        where tgrelid = any (written)
            and (tgdeferrable or tgenabled = 'A' and tgname = capture)
    );
    if 0 = any (watched) then
        -- Deferred triggers may still write. They must not fire from here, with the owner's rights.
        if not (flushed or untouched) then
            return next 'flush';
            return;
        end if;
        watched := array_remove(watched, 0);
    end if;
    if not written <@ watched then
        unwatched := statewatch.unwatched(written);
    end if;

    -- Of the columns and the key. With xmax, even a snapshot from before a migration shows it.
    versions := array(
        select concat_ws('-', attrelid, attnum, xmin, xmax) from pg_attribute
        where attrelid = any (watched) and attnum > 0
        union all
        select concat_ws('-', indrelid, 0, xmin, xmax) from pg_index
        where indrelid = any (watched) and indisprimary
    );
    -- The client can replace a prepared statement, but only by SQL, and that shows here.
    perform from pg_prepared_statement() where not from_sql and starts_with(name, 'statewatch_kept_');
    get diagnostics prepared = row_count;
    if keep_guard then
        me := pg_current_xact_id();
    end if;
    return next convert_to(json_build_object(
        'xid', me::text,
        'isolation', isolation,
        'shapes', array[watched::text, watched::regclass[]::text, versions::text],
        'unwatched', unwatched,
        'run', current_setting('statewatch.run', true),
        'prepared', prepared,
        'seconds', date_part('epoch', clock_timestamp() - statement_timestamp())
    )::text, 'UTF8');

    if untouched or not (marked or keep_guard) then
        return;
    end if;
    if isolation = 'serializable' then
        insert into statewatch.unjudged as m values (me, true)
        on conflict (xid, listed) do update set xid = me
        returning m.ctid, m.places into mark, places;
        delete from statewatch.unjudged where ctid = mark;
    else
        delete from statewatch.unjudged where xid = me;
    end if;
    if cardinality(places) < 256 then
        return query delete from statewatch.captured where ctid = any (places)
        returning statewatch.images(relid, before, after);
    else
        return query delete from statewatch.captured where xid = me
        returning statewatch.images(relid, before, after);
    end if;
    if keep_guard then
        insert into statewatch.unjudged values (me) on conflict do nothing;
    end if;
end $$;

-- `append_evidence` and the check of the secret, as one query. Its handler is explained there.
create or replace function statewatch.record(secret bytea, evidence bytea) returns void
language plpgsql security definer
set search_path = pg_catalog, pg_temp
as $$
begin
    insert into statewatch.inbox (evidence)
    select evidence from statewatch.gate_keys where digest = sha256(secret);
    if not found then
        raise cannot_connect_now using message = 'statewatch: not called by a live sidecar';
    end if;
exception when others then
    raise;
end $$;

-- In a held run a client's transaction is a savepoint. Undo what would have ended with it.
--
-- Some applications defer every foreign key, and naming them all would cost more with each table.
-- So all are deferred, and then those named that are deferrable but initially immediate. The caller
-- knows these, except for the session's temporary ones. Where they are the many, the form without
-- arguments is the cheaper one.
create function statewatch.end_turn(initially_immediate oid[]) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
set enable_seqscan = off
set jit = off
set plan_cache_mode = force_generic_plan
as $$
declare
    command text;
begin
    set constraints all deferred;
    if pg_my_temp_schema() <> 0 then
        initially_immediate := initially_immediate || array(
            select c.oid from pg_depend join pg_constraint c on conrelid = objid
            where (refclassid, refobjid) = ('pg_namespace'::regclass, pg_my_temp_schema())
                and classid = 'pg_class'::regclass
        );
    end if;
    foreach command in array array(
        select format('close %I', name) from pg_cursors where not is_holdable and name <> ''
        union all
        select format('set constraints %s.%I immediate', connamespace::regnamespace, conname)
        from pg_constraint c
        where oid = any (initially_immediate) and condeferrable and not condeferred
            and has_schema_privilege(connamespace, 'usage')
            -- SET CONSTRAINTS goes by name. To check too late is harmless, and too early is not.
            and not exists (
                select from pg_constraint namesake
                where (namesake.conname, namesake.connamespace) = (c.conname, c.connamespace)
                    and namesake.condeferred
                offset 0  -- one lookup for each, not a scan of all
            )
    ) loop
        execute command;
    end loop;
end $$;
