-- Choosing tables, and telling which writes escape capture.

-- What `init` was told with --table, --exclude and --no-grant. It outlasts --remove.
create table statewatch.table_globs (
    role name,
    flag text check (flag in ('table', 'exclude', 'no-grant')),
    -- The glob's two halves, as regular expressions.
    schema_pattern text,
    table_pattern text,
    primary key (role, flag, schema_pattern, table_pattern)
);

-- False for a name that is left unwatched on purpose: by --exclude, or since --table chose others
-- of its schema.
create function statewatch.is_watched(role name, schema_name text, table_name text) returns boolean
language sql stable security definer
return (
    select coalesce(bool_or(table_name ~ table_pattern) filter (where flag = 'table'), true)
        and not coalesce(bool_or(table_name ~ table_pattern) filter (where flag = 'exclude'), false)
    from statewatch.table_globs g
    where g.role = is_watched.role and schema_name ~ schema_pattern
);

-- Of the relations that were written, the tables whose changes escape capture.
--
-- They are looked up through functions, since the transaction's snapshot may be older than they.
-- One that is gone was scratch, such as a dropped temporary table, and leaves no row behind.
create or replace function statewatch.unwatched(written oid[]) returns text[]
language sql stable
return array(
    select relid::regclass::text
    from unnest(written) as relid,
        pg_identify_object_as_address('pg_catalog.pg_class'::regclass, relid, 0) as own,
        pg_identify_object_as_address(
            'pg_catalog.pg_class'::regclass, coalesce(pg_partition_root(relid)::oid, relid), 0
        ) as root
    -- A partitioned table has no file, and no rows of its own.
    where (own.type = 'foreign table' or own.type = 'table' and pg_relation_filenode(relid) > 0)
        and (
            own.object_names[1] !~ '^(pg_temp(_[0-9]+)?|pg_catalog|statewatch)$'
            or relid = 'pg_catalog.pg_largeobject'::regclass
        )
        and not statewatch.is_watched(relid, session_user)
        and statewatch.is_watched(session_user, root.object_names[1], root.object_names[2])
);

-- `init` takes one table at a time, each in a transaction of its own.
drop procedure statewatch.watch, statewatch.unwatch, statewatch.add_triggers, statewatch.grant_rows;
drop function statewatch.relations_in;

-- Grants each of the relations that the role was not granted before.
create procedure statewatch.grant_rows(gated name, relations text[])
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    target record;
begin
    delete from statewatch.granted where not exists (select from pg_class where oid = relation);
    for target in
        select oid::regclass as relation, relkind, relispartition from pg_class c
        where oid in (select to_regclass(name) from unnest(relations) as name)
            and pg_has_role(relowner, 'usage')
            and not exists (select from statewatch.granted where (role, relation) = (gated, c.oid))
            -- A view has its owner's rights, which reach the ledger.
            and oid not in (
                with recursive revealing (relation) as (
                    select oid from pg_class where relnamespace = 'statewatch'::regnamespace
                    union
                    select ev_class from revealing
                    join pg_depend d on (refclassid, refobjid) = ('pg_class'::regclass, relation)
                    join pg_rewrite w on (classid, objid) = ('pg_rewrite'::regclass, w.oid)
                )
                table revealing
            )
        order by relispartition, oid
    loop
        insert into statewatch.granted values (gated, target.relation);
        -- A new partition must not give back what the operator revoked on its table.
        execute coalesce((
            select format('grant %s on %s to %I', string_agg(privilege, ', '), target.relation, gated)
            from unnest(case target.relkind
                when 'S' then '{usage, select}'
                when 'm' then '{select}'
                else '{select, insert, update, delete}'::text[]
            end) as privilege
            where not target.relispartition
                or has_table_privilege(gated, pg_partition_root(target.relation), privilege)
            having count(*) > 0
        ), '');
    end loop;
end $$;
