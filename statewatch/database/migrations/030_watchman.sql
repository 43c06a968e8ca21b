-- PostgreSQL itself ends the sessions of a sidecar that has gone quiet. See gate/watchman.py.
-- Both routines run with their caller's rights, and talk through advisory locks, which need no
-- disk. Under the key `watch`, 0 is the watchman, a positive number is a process that the sidecar
-- answers for, and a negative one is its latest beat.
--
-- They overload names that are public already: a released sidecar refuses a role with any other.

-- The pulse. Says whether the watchman is on duty.
create function statewatch.take_locks(watch integer, beat integer, processes integer[])
returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    perform pg_advisory_unlock_all();
    perform pg_advisory_lock_shared(watch, process) from unnest(processes) as process;
    perform pg_advisory_lock_shared(watch, -beat);  -- last, so that the list is whole with it
    return not pg_try_advisory_xact_lock(watch, 0);
end $$;

-- The watchman. Returns once it has ended the processes, or they are gone. A procedure that commits
-- cannot set its own search path, so the caller does.
create procedure statewatch.end_turn(
    watch integer, processes integer[], patience interval, tick interval
)
language plpgsql
as $$
declare
    beats integer[];
    last_beats integer[];
    listed integer[];
    heard_at timestamptz := clock_timestamp();
begin
    perform pg_advisory_lock(watch, 0);
    loop
        select array_agg(number order by number) filter (where number < 0),
            array_agg(number) filter (where number > 0)
        into beats, listed
        from pg_lock_status(), cast(objid as integer) as number
        where locktype = 'advisory' and classid = watch::oid and objsubid = 2 and granted;
        if beats is not null and beats is distinct from last_beats then
            last_beats := beats;
            processes := listed;
            heard_at := clock_timestamp();
        elsif beats is null or clock_timestamp() > heard_at + patience then
            -- A later process may have been given the id of one that has ended.
            processes := array(
                select pid from pg_stat_activity
                where pid = any (processes) and usename = session_user and backend_start <= heard_at
            );
            exit when processes = '{}' or clock_timestamp() > heard_at + patience;
        end if;
        commit;  -- so that it never holds back vacuum
        perform pg_sleep_for(tick);
    end loop;
    perform pg_terminate_backend(process) from unnest(processes) as process;
    perform pg_advisory_unlock(watch, 0);
end $$;
